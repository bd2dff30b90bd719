"""Refusing the row of totals or averages that a spreadsheet or a report adds to a table."""

import re
from collections.abc import Callable

import numpy as np
import pandas as pd

from safe_rl.data.tables import roles

# "Total", "Average" and the like in several languages, with perhaps a word before or after.
_LABEL = re.compile(
    r"all|(\w+ )?(totals?|sub-?totals?|sums?|overall|average|avg|mean|summe|gesamt\w*|"
    r"(teil)?ergebnis|mittelwert|totale|totaal|totalt|suma|somme|moyenne|promedio|"
    r"итого|合计|总计|合計)([ :(].{0,20})?",
    re.IGNORECASE,
)
# These four are judgements, which trade a missed row of totals against a refused real step.
_LAST_ROWS = 3  # a sum, an average and a count may stand under one another
_SUM_TOLERANCE = 0.02  # the relative error of a total that was exported as its cell showed it
_MOST_SUBTOTALS = 0.01  # a label in a larger share of the rows is an ordinary value
_LEAST_SUMMED = 3  # with fewer other rows, one may equal their sum by accident


def refuse(
    log: pd.DataFrame, file_rows: range, found: roles.Found, describe_row: Callable[[int], str]
) -> None:
    """Refuse a row that sums up the others, before it is read as a step or blamed for a cell.

    Only a few rows are examined: the first, the last ones, and the first whose probability is
    missing or above 1, which may be a subtotal.

    Args:
        log: The rows of all the files.
        file_rows: The positions of the rows of the file to examine.
        found: The columns of each role.
        describe_row: Names a row for the user, given its position in `log`.
    """
    frame = log.iloc[file_rows.start : file_rows.stop]
    if len(frame) <= _LEAST_SUMMED:
        return
    rewards = frame[found["reward"][0]]
    prob_columns = found.get("action_prob") or found.get("action_log_prob")
    probs = frame[prob_columns[0]] if prob_columns else None

    rows = {0, *range(len(frame) - _LAST_ROWS, len(frame))}
    if probs is not None and probs.dtype.kind in "iuf":
        is_probability = (probs <= 1).fillna(False)
        rows.add(int(is_probability.argmin()))
    for row in sorted(rows):
        if _is_summary(frame, row, rewards=rewards, probs=probs):
            raise ValueError(
                f"{describe_row(file_rows[row])} is a row of totals or averages, and no step; "
                "delete that row"
            )


def _is_summary(
    frame: pd.DataFrame, row: int, *, rewards: pd.Series, probs: pd.Series | None
) -> bool:
    """Return whether a row shows at least two signs of being a summary.

    The signs are a label such as "Total", a reward that sums up the others, and a probability that
    is missing or impossible.
    """
    prob = None if probs is None else _numbers(probs.iloc[[row]])[0]
    if _has_label(frame, row):
        is_impossible = prob is not None and (np.isnan(prob) or prob > 1)
        return is_impossible or _sums_up(_numbers(rewards), row, or_averages=True)

    is_at_an_end = row == 0 or row >= len(frame) - _LAST_ROWS
    if prob is None or abs(prob) <= 1 or not is_at_an_end:
        return False
    # A density or a logarithm may lie beyond ±1, so it is a sign only if it is a sum as well.
    return _sums_up(_numbers(rewards), row) and (np.isnan(prob) or _sums_up(_numbers(probs), row))


def _has_label(frame: pd.DataFrame, row: int) -> bool:
    """Return whether a row's first filled cell is a word such as "Total", and a rare one.

    A segment called "all", for instance, is in many rows, and so is no label.
    """
    column = int(frame.iloc[row].notna().argmax())
    cell = frame.iat[row, column]
    if not (isinstance(cell, str) and _LABEL.fullmatch(cell.strip())):
        return False
    return (frame.iloc[:, column] == cell).sum() <= max(1, _MOST_SUBTOTALS * len(frame))


def _numbers(column: pd.Series) -> np.ndarray:
    return pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)


def _sums_up(values: np.ndarray, row: int, *, or_averages: bool = False) -> bool:
    """Return whether a cell is the sum of the cells above it, or of those below if it is first."""
    others = values[:row] if row else values[1:]
    others = others[np.isfinite(others)]
    # One value is its own sum, and a constant column is its own average.
    if np.count_nonzero(others) < 2 or others.min() == others.max() == values[row]:
        return False
    summaries = [others.sum(), others.mean()] if or_averages else [others.sum()]
    return bool(np.isclose(values[row], summaries, rtol=_SUM_TOLERANCE, atol=0).any())
