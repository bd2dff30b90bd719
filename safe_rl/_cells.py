"""The names and cells of tables, as logs and policies both read them.

A policy must read a cell exactly as the log that it was fitted on was read, so the rules for
numbers, categories and gaps are all here. This module does not need pandas.

A column's *levels* are its distinct cells, and a cell's *code* is its position among the levels.
"""

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium import Space

from safe_rl import _trees

Cell: TypeAlias = str | int | float | bool
Table: TypeAlias = dict[str, np.ndarray]
"""Columns of equal length, by name."""

# How exports write a missing number, in lower case. The last is the \N of SQL dumps.
GAPS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "?", "-", "\\n")
# NumPy pads every text in an array to the longest, at four bytes a character. Up to this length,
# which holds a date-time with its zone, that costs about as much as a Python string does.
_WIDEST_PADDED = 32
# A category with more characters is known by its start and a hash. The figure is arbitrary, but
# stored policies depend on it.
LONGEST_CATEGORY = 64
_FIRST_CELLS = 1000  # cells at the top of a column, which usually show all its levels
_FEW_LEVELS = 8  # up to here, a pass over the column for each level is quicker than a sort
_TRUTH = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


class Rows(Space):
    """`Rows` is the space of rows with named cells. Each policy picks the cells that it reads."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rows)

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "rows with named features"


def fold(name: object) -> str:
    """Return a column's name in lower case, with spaces and dashes as underscores."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def find(name: str, names: Iterable[str]) -> str | None:
    """Return the one of `names` that equals `name`, as written or else folded, or None."""
    names = list(names)
    if name in names:
        return name
    return next((other for other in names if fold(other) == fold(name)), None)


def named(observations: _trees.Tree, names: Sequence[str] = (), stem: str = "obs") -> Table:
    """Return a batch of observations as named columns.

    The columns of an array take `names` if there is one for each, and are otherwise called
    `obs_0`, `obs_1` and so on. Those of a dict are named after its keys.
    """
    if not isinstance(observations, np.ndarray):
        parts = observations.items() if isinstance(observations, dict) else enumerate(observations)
        table: Table = {}
        for key, part in parts:
            table |= named(part, stem=key if isinstance(key, str) else f"{stem}_{key}")
        return table

    columns = observations.reshape(len(observations), -1).T
    if len(names) != len(columns):
        names = [stem] if observations.ndim == 1 else [f"{stem}_{i}" for i in range(len(columns))]
    return dict(zip(names, columns, strict=True))


def batched(rows: Any) -> tuple[Table, bool]:
    """Return one row or many as columns, and whether they came as a batch.

    A single row is a dict or a Series. A batch is a DataFrame, a list of rows or a dict of lists.
    """
    if isinstance(rows, list | tuple) and rows and all(isinstance(row, Mapping) for row in rows):
        keys = dict.fromkeys(key for row in rows for key in row)
        rows = {key: [row.get(key) for row in rows] for key in keys}
    items = list(rows.items()) if hasattr(rows, "items") else []
    if not items:
        raise ValueError(
            f"this policy reads named features, and got {rows!r:.60}; pass a row as a dict or a "
            "pandas Series, or a DataFrame of them"
        )

    lengths = {
        len(value) if hasattr(value, "__len__") and not isinstance(value, str) else None
        for _, value in items
    }
    was_batch = len(lengths) == 1 and None not in lengths
    table = {str(key): _column(value if was_batch else [value]) for key, value in items}
    return table, was_batch


def _column(cells: Any) -> np.ndarray:
    if isinstance(cells, list | tuple):  # NumPy would turn a NaN among text into "nan"
        return np.fromiter(cells, object, len(cells))
    return np.asarray(cells)


def text(cell: object) -> str:
    """Return a cell as the name of a category. A missing cell gives "", and 7.0 gives "7"."""
    if isinstance(cell, str):
        return unicodedata.normalize("NFC", cell.strip())
    if isinstance(cell, float | np.floating) and float(cell).is_integer():
        return str(int(cell))
    written = str(cell)
    return "" if written.lower() in (*GAPS, "nat") else written


def number(cell: object) -> float | None:
    """Return a cell as a number: NaN if it is missing, and None if it is something else."""
    written = str(cell).strip().lower()
    if written in GAPS:
        return np.nan
    if written in _TRUTH:
        return _TRUTH[written]
    try:
        return float(written)
    except ValueError:
        return None


def matches(cell: object, other: object) -> bool:
    """Return whether two cells are equal. Two texts must be written alike, but "007" equals 7."""
    if text(cell) == text(other):
        return True
    both_text = isinstance(cell, str) and isinstance(other, str)
    return not both_text and number(cell) is not None and number(cell) == number(other)


def places(labels: Sequence[Cell], among: Sequence[Cell]) -> list[int]:
    """Return each label's position in `among`, or −1 if it is not there.

    A label that is written alike goes before one that only has an equal value.
    """
    by_text = {text(other): place for place, other in enumerate(among)}

    def place_of(label: Cell) -> int:
        written = text(label)
        if written in by_text:
            return by_text[written]
        return next((place for place, other in enumerate(among) if matches(label, other)), -1)

    return [place_of(label) for label in labels]


def distinct(cells: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """Return a column's levels in sorted order, and each cell's code.

    Python objects that are not all text cannot be sorted, so each is then a level of its own.
    """
    if not cells.dtype.hasobject:
        if len(cells) > _FIRST_CELLS and (few := _few_levels(cells)) is not None:
            return few
        levels, codes = np.unique(cells, return_inverse=True)
        return levels.tolist(), codes
    listed = cells.tolist()
    if not all(isinstance(cell, str) for cell in listed):
        return listed, np.arange(len(cells))
    code_of = {cell: code for code, cell in enumerate(sorted(set(listed)))}
    return list(code_of), np.array([code_of[cell] for cell in listed], dtype=np.intp)


def _few_levels(cells: np.ndarray) -> tuple[list[Any], np.ndarray] | None:
    """Return what `distinct` does without a sort, if the column's top shows all its few levels."""
    levels = np.unique(cells[:_FIRST_CELLS])
    if len(levels) > _FEW_LEVELS:
        return None
    codes = np.full(cells.shape, -1)
    for code, level in enumerate(levels):
        np.putmask(codes, cells == level, code)
    return (levels.tolist(), codes) if codes.min() >= 0 else None


def is_text(cells: np.ndarray) -> bool:
    """Return whether a log's column is text, in either of the forms that `text_array` gives."""
    return cells.dtype.kind in "UO"


def text_array(cells: Iterable[object]) -> np.ndarray:
    """Return cells as text, in memory that follows their total length and not their longest one.

    Short texts make a NumPy string array. If any is long, the array holds Python strings.
    """
    written = list(map(str, cells))
    is_short = max(map(len, written), default=0) <= _WIDEST_PADDED
    return np.array(written, dtype=str if is_short else object)


def shortened(category: str) -> str:
    """Return a category under a name of bounded length, which no other category has."""
    if len(category) <= LONGEST_CATEGORY:
        return category
    digest = hashlib.sha256(category.encode(errors="surrogatepass")).hexdigest()[:16]
    return category[: LONGEST_CATEGORY - len(digest)] + digest


def texts(cells: np.ndarray) -> np.ndarray:
    """Return a column as categories, with the long ones shortened."""
    levels, codes = distinct(cells)
    return np.array([shortened(text(cell)) for cell in levels], dtype=str)[codes]


def numbers(name: str, cells: np.ndarray) -> np.ndarray:
    """Return a column as floats, with NaN for gaps. `name` is for an error message."""
    if cells.dtype.kind in "biuf":
        return cells.astype(float, copy=False)
    levels, codes = distinct(cells)
    values = [number(level) for level in levels]
    if None in values:
        raise ValueError(f"{name} is {levels[values.index(None)]!r:.60}; pass a number, or None")
    return np.array(values, dtype=float)[codes]
