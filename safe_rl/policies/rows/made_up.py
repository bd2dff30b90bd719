"""Made-up rows that span a table's features, and that hold none of its own rows.

Each column is made apart from the others. It repeats only values that several rows share, and
otherwise takes numbers between the means of groups of rows.
"""

from typing import TYPE_CHECKING

import numpy as np

from safe_rl._cells import Table

if TYPE_CHECKING:
    import pandas as pd

# How many rows must lie behind each value that is kept: the usual rule for published statistics.
_FEWEST_SHARING = 5
_LONGEST_TEXT = 200  # characters; NumPy pads every cell of a column to its longest


def rows_like(frame: "pd.DataFrame", count: int) -> Table:
    """Return `count` rows in which each feature is spread as it is in `frame`."""
    rng = np.random.default_rng(0)
    rows = {}
    for name, series in frame.items():
        cells = series.to_numpy()
        if cells.dtype.kind in "biufmM":  # booleans, numbers, durations and dates
            column = _numbers_like(cells, count)
        else:
            texts = series.astype(object).fillna("").map(str).to_numpy()
            column = _texts_like(texts, count)
        rows[str(name)] = rng.permutation(column)
    return rows


def _texts_like(cells: np.ndarray, count: int) -> np.ndarray:
    """Return `count` of the texts that several rows share, or invented ones if there are none."""
    levels, counts = np.unique(cells, return_counts=True)
    is_kept = (counts >= _FEWEST_SHARING) & [len(level) <= _LONGEST_TEXT for level in levels]
    if not is_kept.any():
        return np.array([f"text {number}" for number in range(count)])
    return _in_proportion(levels[is_kept], counts[is_kept], count).astype(str)


def _numbers_like(cells: np.ndarray, count: int) -> np.ndarray:
    """Return `count` numbers: those that several rows share, and stand-ins for the others."""
    levels, counts = np.unique(cells, return_counts=True)
    is_shared = (counts >= _FEWEST_SHARING) | ~np.isfinite(levels) | (cells.dtype.kind == "b")
    others = levels[~is_shared].repeat(counts[~is_shared])
    if not is_shared.any():
        return _stand_ins(others, count)
    n_stand_ins = 0
    if len(others) >= _FEWEST_SHARING:
        n_stand_ins = count * len(others) // len(cells)
    shared = _in_proportion(levels[is_shared], counts[is_shared], count - n_stand_ins)
    return np.append(shared, _stand_ins(others, n_stand_ins)) if n_stand_ins else shared


def _in_proportion(levels: np.ndarray, counts: np.ndarray, count: int) -> np.ndarray:
    """Return `count` levels: each once as far as there is room, then each as often as it occurs."""
    once = levels[np.argsort(-counts, kind="stable")[:count]]
    places = np.linspace(0, counts.sum(), count - len(once), endpoint=False)
    return np.append(once, levels[np.searchsorted(counts.cumsum(), places, side="right")])


def _stand_ins(ordered: np.ndarray, count: int) -> np.ndarray:
    """Return `count` numbers that are spread as some sorted ones are, without repeating those.

    They run through the means of groups of rows, out to the extremes in two significant digits.
    """
    values = ordered.astype(float)
    groups = np.array_split(values, max(len(values) // _FEWEST_SHARING, 1))
    means = [group.mean() for group in groups]
    low = min(_rounded_towards(values[0], means[0]), means[0])
    high = max(_rounded_towards(values[-1], means[-1]), means[-1])
    knots = [low, *means, high]
    spread = np.interp(np.linspace(0, len(knots) - 1, count), np.arange(len(knots)), knots)
    if ordered.dtype.kind != "f":
        return spread.round().astype(np.int64).astype(ordered.dtype)
    is_whole = (values == values.round()).all()  # a gap turns a column of integers into floats
    return (spread.round() if is_whole else spread).astype(ordered.dtype)


def _rounded_towards(value: float, other: float) -> float:
    """Return `value` in two significant digits, rounded towards `other` to stay in range."""
    if not value:
        return 0.0
    unit = 10.0 ** (np.floor(np.log10(abs(value))) - 1)
    to_whole = np.ceil if other > value else np.floor
    return float(unit * to_whole(value / unit))
