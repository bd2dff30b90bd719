"""The row of totals or averages that a spreadsheet or a report adds to a table."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

_LABEL = re.compile(
    r"all|(\w+ )?(totals?|sub-?totals?|sums?|overall|average|avg|mean|summe|gesamt\w*|"
    r"(teil)?ergebnis|mittelwert|totale|totaal|totalt|suma|somme|moyenne|promedio|"
    r"итого|合计|总计|合計)([ :(].{0,20})?",
    re.IGNORECASE,
)
_LAST_ROWS = 3  # a sum, an average and a count may stand under one another
_SHOWN_DIGITS = 0.02  # the relative error of a total that was exported as its cell showed it
_MOST_SUBTOTALS = 0.01  # the share of the rows that may bear one label
_LEAST_SUMMED = 3  # with fewer rows, one may equal the sum of the others by accident


def refuse(
    log: pd.DataFrame, file_rows: range, found: dict[str, list[Any]], place: Callable[[int], str]
) -> None:
    """Refuse a row that sums up the others, before it is read as a step or blamed for a cell.

    Args:
        log: The rows of all the files.
        file_rows: Those of the file to look at.
        found: The columns of each role.
        place: Describes a row, given its index.
    """
    frame = log.iloc[file_rows.start : file_rows.stop]
    if len(frame) <= _LEAST_SUMMED:
        return
    rewards = frame[found["reward"][0]]
    chance_columns = found.get("action_prob") or found.get("action_log_prob")
    chances = frame[chance_columns[0]] if chance_columns else None
    rows = {0, *range(len(frame) - _LAST_ROWS, len(frame))}
    if chances is not None and chances.dtype.kind in "iuf":
        rows.add(int((~(chances <= 1)).fillna(True).argmax()))
    for row in sorted(rows):
        if _is_summary(frame, row, rewards, chances):
            raise ValueError(
                f"{place(file_rows[row])} is a row of totals or averages, and no step; "
                "delete that row"
            )


def _is_summary(
    frame: pd.DataFrame, row: int, rewards: pd.Series, chances: pd.Series | None
) -> bool:
    """Two signs must agree, of a label such as "Total", a summed reward and an odd chance."""
    has_label = _has_label(frame, row)
    chance = 0.5 if chances is None else _numbers(chances.iloc[[row]])[0]
    if has_label:
        return not chance <= 1 or _sums_up(_numbers(rewards), row, or_averages=True)
    if chances is None or abs(chance) <= 1 or 0 < row < len(frame) - _LAST_ROWS:
        return False
    is_summed = _sums_up(_numbers(rewards), row)
    return is_summed and (np.isnan(chance) or _sums_up(_numbers(chances), row))


def _has_label(frame: pd.DataFrame, row: int) -> bool:
    """Whether a row's first filled cell is a word such as "Total", and is not an ordinary value.

    The segment "all", for instance, is in many rows.
    """
    place = int(frame.iloc[row].notna().argmax())
    cell = frame.iat[row, place]
    if not (isinstance(cell, str) and _LABEL.fullmatch(cell.strip())):
        return False
    return (frame.iloc[:, place] == cell).sum() <= max(1, _MOST_SUBTOTALS * len(frame))


def _numbers(column: pd.Series) -> np.ndarray:
    return pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)


def _sums_up(values: np.ndarray, row: int, *, or_averages: bool = False) -> bool:
    """Whether a cell is the sum of the cells above it, or of those below if it is the first."""
    others = values[:row] if row else values[1:]
    others = others[np.isfinite(others)]
    if np.count_nonzero(others) < 2 or others.min() == others.max() == values[row]:
        return False
    summaries = [others.sum(), others.mean()] if or_averages else [others.sum()]
    return bool(np.isclose(values[row], summaries, rtol=_SHOWN_DIGITS, atol=0).any())
