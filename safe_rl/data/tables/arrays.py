"""The columns of a DataFrame as NumPy arrays."""

from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from safe_rl._cells import text_array
from safe_rl.data.steps.cells import Steps


def of_role(
    frame: pd.DataFrame,
    role: str,
    names: list[Any],
    describe_row: Callable[[int], str],
    decimal: str,
) -> Any:
    """Return the cells of a role's columns, with a row for each step.

    Episode ids, and actions that are text, stay pandas arrays. The code that reads them next can
    then do without a Python string for each cell, which would take as long as parsing the file.
    """
    series = frame[names[0]]
    if role == "episode":
        is_text = pd.api.types.infer_dtype(series) == "string"
        return series.str.strip().array if is_text else series.array
    if len(names) == 1:
        is_text_action = role == "action" and isinstance(series.dtype, pd.StringDtype)
        return series.array if is_text_action else _as_array(series)

    # Each column stands as a role of its own here, so that an error names the column at fault.
    parts = Steps(
        roles={name: _as_array(frame[name]) for name in names},
        others={},
        describe_row=describe_row,
        decimal=decimal,
    )
    read = parts.flags if role == "action_masks" else parts.numbers
    # The same as `column_stack`, but each column is written in one piece, which is twice as fast.
    return np.array([read(name) for name in names]).T


def of_others(frame: pd.DataFrame, names: list[Any]) -> dict[str, np.ndarray]:
    """Return the columns without a role, except those that no array of numbers or text can hold."""
    kept = {}
    for name in names:
        series = frame[name]
        if isinstance(first_filled(series), bytes | dict):
            continue
        try:
            cells = _as_text(series) if series.dtype == "str" else _as_array(series)
        except ValueError:
            continue  # lists of unequal length
        holds_lists_of_bytes = cells.ndim > 1 and cells.size and isinstance(cells.flat[0], bytes)
        if not holds_lists_of_bytes:
            kept[str(name).strip()] = cells
    return kept


def first_filled(series: pd.Series) -> object:
    """Return the first filled cell of a column of Python objects, and None for other columns."""
    if series.dtype != object:
        return None
    is_filled = series.notna().to_numpy()
    return series.iloc[is_filled.argmax()] if is_filled.any() else None


def decoded(series: pd.Series) -> pd.Series:
    """Return a column of bytes as text. Bytes that are not UTF-8 are escaped, so ids stay apart."""
    return series.str.decode("utf-8", "backslashreplace")


def _as_text(series: pd.Series) -> np.ndarray:
    """Return a column of text as an array, making a Python string only of each distinct cell."""
    codes, levels = pd.factorize(series, use_na_sentinel=False)
    return text_array(levels.to_numpy(object))[codes]


def _as_array(series: pd.Series) -> Any:
    """Return a column as an array. Lists become its rows, and records become a dict of arrays."""
    first = first_filled(series)
    if isinstance(first, list | tuple | np.ndarray | dict):
        try:
            return _stack(series.tolist())
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(
                f"column {series.name!r} holds lists of unequal length, or has an empty cell; "
                "pad them"
            ) from error
    if isinstance(first, bytes):
        return decoded(series).to_numpy()
    if isinstance(series.dtype, pd.DatetimeTZDtype):
        return series.dt.tz_convert(None).to_numpy()
    if isinstance(first, Decimal) or (pd.api.types.is_numeric_dtype(series) and series.hasnans):
        return series.to_numpy(float, na_value=np.nan)
    return series.to_numpy()


def _stack(cells: list[Any]) -> Any:
    """Return cells that are lists as one array, and cells that are records as a dict of arrays."""
    if isinstance(cells[0], dict):
        return {key: _stack([cell[key] for cell in cells]) for key in cells[0]}

    innermost = cells
    while isinstance(innermost, list | tuple) and innermost:
        innermost = innermost[0]
    if isinstance(innermost, str):  # NumPy would pad every text to the longest
        array = np.array(cells, dtype=object)
        if any(isinstance(cell, list | tuple) for cell in array.flat):
            raise ValueError("the lists differ in length")
        return text_array(array.flat).reshape(array.shape)

    array = np.array(cells)
    # Parquet gives a nested list as an array of arrays.
    if array.dtype == object and array.size and isinstance(array.flat[0], np.ndarray):
        inner = _stack(array.ravel().tolist())
        return inner.reshape(*array.shape, *inner.shape[1:])
    return array
