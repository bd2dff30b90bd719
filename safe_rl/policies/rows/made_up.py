"""Made-up rows that span a table's features, and that hold none of its own rows.

Each column is made apart from the others. It repeats only values that several rows share, and
otherwise takes numbers between the means of groups of rows.
"""

from typing import TYPE_CHECKING

import numpy as np

from safe_rl._cells import Table

if TYPE_CHECKING:
    import pandas as pd

_FEWEST_SHARING = 5  # rows behind each value that is kept: the usual rule for published statistics
_LONGEST_TEXT = 200  # characters; NumPy pads every cell of a column to its longest


def rows_like(frame: "pd.DataFrame", count: int) -> Table:
    """`count` rows in which each feature is spread as it is in `frame`."""
    rng = np.random.default_rng(0)
    rows = {}
    for name, series in frame.items():
        cells = series.to_numpy()
        if cells.dtype.kind in "biufmM":
            column = _numbers_like(cells, count)
        else:
            column = _texts_like(series.astype(object).fillna("").map(str).to_numpy(), count)
        rows[str(name)] = rng.permutation(column)
    return rows


def _texts_like(cells: np.ndarray, count: int) -> np.ndarray:
    levels, counts = np.unique(cells, return_counts=True)
    is_kept = (counts >= _FEWEST_SHARING) & [len(level) <= _LONGEST_TEXT for level in levels]
    if not is_kept.any():
        return np.array([f"text {number}" for number in range(count)])
    return _in_proportion(levels[is_kept], counts[is_kept], count).astype(str)


def _numbers_like(cells: np.ndarray, count: int) -> np.ndarray:
    levels, counts = np.unique(cells, return_counts=True)
    is_shared = (counts >= _FEWEST_SHARING) | ~np.isfinite(levels) | (cells.dtype.kind == "b")
    others = levels[~is_shared].repeat(counts[~is_shared])
    if not is_shared.any():
        return _between(others, count)
    count_between = 0
    if len(others) >= _FEWEST_SHARING:
        count_between = count * len(others) // len(cells)
    shared = _in_proportion(levels[is_shared], counts[is_shared], count - count_between)
    return np.append(shared, _between(others, count_between)) if count_between else shared


def _in_proportion(levels: np.ndarray, counts: np.ndarray, count: int) -> np.ndarray:
    """Each level once, as far as there is room, and then each as often as it occurs."""
    once = levels[np.argsort(-counts, kind="stable")[:count]]
    places = np.linspace(0, counts.sum(), count - len(once), endpoint=False)
    return np.append(once, levels[np.searchsorted(counts.cumsum(), places, side="right")])


def _between(ordered: np.ndarray, count: int) -> np.ndarray:
    """Numbers that are spread as these are, out to their extremes in two significant digits."""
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
    """`value` in two significant digits, moved towards `other` so that it stays in range."""
    if not value:
        return 0.0
    unit = 10.0 ** (np.floor(np.log10(abs(value))) - 1)
    return float(unit * (np.ceil if other > value else np.floor)(value / unit))
