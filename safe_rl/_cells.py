"""Rows of a table as people hand them over, and their cells as numbers or as text."""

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
GAPS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "?", "-", "\\n")  # among numbers
# NumPy pads every text in an array to the longest, at four bytes a character. Up to this length,
# which holds a date-time with its zone, that costs about as much as a Python string does.
_WIDEST_PADDED = 32
LONGEST_CATEGORY = 64  # characters, past which a category is known by its start and a hash
_GLIMPSE = 1000  # cells at the top of a column, which usually show all its levels
_FEW_LEVELS = 8  # up to here, a pass over the column for each level is quicker than a sort
_TRUTH = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


class Rows(Space):
    """The space of rows with named cells. Each policy picks the cells that it reads."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rows)

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "rows with named features"


def fold(name: object) -> str:
    """A column's name, whatever its letter case, and with spaces and dashes as underscores."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def find(name: str, names: Iterable[str]) -> str | None:
    """That name among others, as written or else folded."""
    names = list(names)
    return name if name in names else next((x for x in names if fold(x) == fold(name)), None)


def named(observations: _trees.Tree, names: Sequence[str] = (), stem: str = "obs") -> Table:
    """Any batch of observations as columns: by those names, or as obs_0, obs_1 and so on."""
    if not isinstance(observations, np.ndarray):
        parts = observations if isinstance(observations, dict) else dict(enumerate(observations))
        stems = {key: key if isinstance(key, str) else f"{stem}_{key}" for key in parts}
        return {k: x for key in parts for k, x in named(parts[key], (), stems[key]).items()}
    columns = observations.reshape(len(observations), -1).T
    if len(names) != len(columns):
        names = [stem] if observations.ndim == 1 else [f"{stem}_{i}" for i in range(len(columns))]
    return dict(zip(names, columns, strict=True))


def batched(rows: Any) -> tuple[Table, bool]:
    """Columns, and whether they came as a batch: a DataFrame, a list of rows or a dict of lists."""
    if isinstance(rows, list | tuple) and rows and all(isinstance(x, Mapping) for x in rows):
        rows = {key: [row.get(key) for row in rows] for key in {k: 0 for x in rows for k in x}}
    if not hasattr(rows, "items") or not len(items := list(rows.items())):
        raise ValueError(
            f"this policy reads named features, and got {rows!r:.60}; pass a row as a dict or a "
            "pandas Series, or a DataFrame of them"
        )
    sizes = {len(x) if hasattr(x, "__len__") and not isinstance(x, str) else -1 for _, x in items}
    was_batch = len(sizes) == 1 and min(sizes) >= 0
    return {str(key): _column(x if was_batch else [x]) for key, x in items}, was_batch


def _column(cells: Any) -> np.ndarray:
    if isinstance(cells, list | tuple):  # NumPy would turn a NaN among text into "nan"
        return np.fromiter(cells, object, len(cells))
    return np.asarray(cells)


def text(cell: object) -> str:
    """A cell as a category. A missing one is empty, and 7.0 is 7."""
    if isinstance(cell, str):
        return unicodedata.normalize("NFC", cell.strip())
    if isinstance(cell, float | np.floating) and float(cell).is_integer():
        return str(int(cell))
    return "" if (written := str(cell)).lower() in (*GAPS, "nat") else written


def number(cell: object) -> float | None:
    """A cell as a number: NaN if it is missing, and None if it is something else."""
    written = str(cell).strip().lower()
    if written in GAPS or written in _TRUTH:
        return _TRUTH.get(written, np.nan)
    try:
        return float(written)
    except ValueError:
        return None


def matches(cell: object, other: object) -> bool:
    """Text equals text as it is written. Otherwise they are compared as numbers."""
    if text(cell) == text(other):
        return True
    both_text = isinstance(cell, str) and isinstance(other, str)
    return not both_text and number(cell) is not None and number(cell) == number(other)


def places(labels: Sequence[Cell], among: Sequence[Cell]) -> list[int]:
    """−1 for a label that is not there. One written alike goes before one of equal value."""
    written = {text(label): at for at, label in enumerate(among)}

    def equal(label: Cell) -> int:
        return next((at for at, other in enumerate(among) if matches(label, other)), -1)

    return [written[key] if (key := text(x)) in written else equal(x) for x in labels]


def distinct(cells: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """The distinct cells of a column, and each cell's place among them."""
    if not cells.dtype.hasobject:
        if len(cells) > _GLIMPSE and (few := _few_levels(cells)) is not None:
            return few
        seen, codes = np.unique(cells, return_inverse=True)
        return seen.tolist(), codes
    listed = cells.tolist()
    if not all(isinstance(cell, str) for cell in listed):
        return listed, np.arange(len(cells))
    place_of = {cell: place for place, cell in enumerate(sorted(set(listed)))}
    return list(place_of), np.array([place_of[cell] for cell in listed], dtype=np.intp)


def _few_levels(cells: np.ndarray) -> tuple[list[Any], np.ndarray] | None:
    """The result of `distinct` without a sort, if the column's top shows all of its few levels."""
    levels = np.unique(cells[:_GLIMPSE])
    if len(levels) > _FEW_LEVELS:
        return None
    codes = np.full(cells.shape, -1)
    for code, level in enumerate(levels):
        np.putmask(codes, cells == level, code)
    return (levels.tolist(), codes) if codes.min() >= 0 else None


def is_text(cells: np.ndarray) -> bool:
    """Whether a log's column is text, in either of the forms that `text_array` gives."""
    return cells.dtype.kind in "UO"


def text_array(cells: Iterable[object]) -> np.ndarray:
    """Cells as text, in memory that follows their total length and not their longest one.

    Short texts make a NumPy string array. If any is long, the array holds Python strings.
    """
    written = list(map(str, cells))
    is_short = max(map(len, written), default=0) <= _WIDEST_PADDED
    return np.array(written, dtype=str if is_short else object)


def shortened(category: str) -> str:
    """A category under a name of bounded length, which no other category has."""
    if len(category) <= LONGEST_CATEGORY:
        return category
    digest = hashlib.sha256(category.encode(errors="surrogatepass")).hexdigest()[:16]
    return category[: LONGEST_CATEGORY - len(digest)] + digest


def texts(cells: np.ndarray) -> np.ndarray:
    """A column as categories, with the long ones shortened."""
    seen, codes = distinct(cells)
    return np.array([shortened(text(cell)) for cell in seen], dtype=str)[codes]


def numbers(name: str, cells: np.ndarray) -> np.ndarray:
    """A column as floats, with NaN for gaps."""
    if cells.dtype.kind in "biuf":
        return cells.astype(float, copy=False)
    seen, codes = distinct(cells)
    if None in (values := list(map(number, seen))):
        raise ValueError(f"{name} is {seen[values.index(None)]!r:.60}; pass a number, or None")
    return np.array(values, dtype=float)[codes]
