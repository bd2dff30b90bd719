"""The row of totals or averages that a spreadsheet or a report adds to a table."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

_LABEL = re.compile(
    r"(.* )?(totals?|sub-?totals?|sums?|overall|all|average|avg|mean|summe|gesamt\w*|"
    r"(teil)?ergebnis|mittelwert|totale|totaal|totalt|suma|somme|moyenne|promedio|"
    r"итого|合计|总计|合計)\b.{0,20}",
    re.IGNORECASE,
)
_LAST_ROWS = 3  # a sum, an average and a count may stand under one another
_SHOWN_DIGITS = 0.02  # the relative error of a total that was exported as its cell showed it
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
    labelled = [
        place
        for place, cell in enumerate(frame.iloc[row])
        if isinstance(cell, str) and len(cell) < 100 and _LABEL.fullmatch(cell.strip())
    ]
    chance = 0.5 if chances is None else _numbers(chances.iloc[[row]])[0]
    if not labelled and abs(chance) <= 1:
        return False
    # A word that other rows have too, such as the segment "all", is a value and not a label.
    has_label = any(
        (frame.iloc[:, place] == frame.iat[row, place]).sum() == 1 for place in labelled
    )
    is_summed = _sums_up(_numbers(rewards), row, or_averages=has_label)
    if has_label:
        return is_summed or not chance <= 1
    return (
        is_summed and chances is not None and (np.isnan(chance) or _sums_up(_numbers(chances), row))
    )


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
