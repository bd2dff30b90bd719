"""The conditions that rules may put to each feature, worked out from training rows."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from safe_rl import _cells
from safe_rl._cells import Cell, Table
from safe_rl.policies.rules.tree import AtMost, Condition, OneOf

# These limits trade the time of a search against how finely it can split.
_MOST_LEVELS = 40  # of a category, the commonest; the others always go to "else"
_LEVELS_FOR_EVERY_SUBSET = 7
_PRIOR_ROWS = 20  # imagined rows that shrink a level's mean score, before levels are ordered


@dataclass(frozen=True)
class Splits:
    """`Splits` hold one feature's conditions. Each is met by the rows of some of its bins.

    Attributes:
        codes: The number of each row's bin.
        conditions: The conditions.
        bins: Whether each condition takes each bin, as 1 or 0, with shape (conditions, bins).
    """

    codes: np.ndarray
    conditions: Sequence[Condition]
    bins: np.ndarray

    def sums(self, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Sum columns of shape (columns, some rows) over the rows that meet each condition."""
        codes = self.codes[rows]
        by_bin = [np.bincount(codes, column, self.bins.shape[1]) for column in columns]
        return np.asarray(np.array(by_bin) @ self.bins.T)


@dataclass(frozen=True)
class Feature:
    """A `Feature` is a column of training rows, read once for splits of any fineness.

    Attributes:
        levels: A category's commonest values, with None for a gap. A number has none.
        cells: A number's values, or the position of each row among `levels`, or past them.
        ordered: A number's known values, in order.
    """

    name: str
    levels: Sequence[Cell | None] | None
    cells: np.ndarray
    ordered: np.ndarray

    @classmethod
    def of(cls, name: str, cells: np.ndarray, *, is_category: bool) -> "Feature":
        """Read a column of a log."""
        if _cells.is_text(cells):
            written, codes = _cells.distinct(cells)
            texts, merged = np.unique(
                _cells.text_array(map(_cells.text, written)), return_inverse=True
            )
            return cls._category(name, [str(text) or None for text in texts], merged[codes])
        numbers = cells.astype(float)
        ordered = np.sort(numbers[~np.isnan(numbers)])
        is_flag = bool(((ordered == 0) | (ordered == 1)).all())
        if not (is_category or is_flag):
            return cls(name, None, numbers, ordered)
        values, codes = np.unique(numbers, return_inverse=True)
        # A log holds booleans with gaps as floats, and a database may not.
        kind = bool if is_flag and cells.dtype.kind in "bf" else float
        return cls._category(name, [None if np.isnan(x) else kind(x) for x in values], codes)

    @classmethod
    def _category(cls, name: str, levels: Sequence[Cell | None], codes: np.ndarray) -> "Feature":
        commonest = np.sort(np.argsort(-np.bincount(codes), kind="stable")[:_MOST_LEVELS])
        places = np.full(len(levels), len(commonest))
        places[commonest] = np.arange(len(commonest))
        return cls(name, [levels[level] for level in commonest], places[codes], np.empty(0))

    def codes(self, n_bins: int) -> np.ndarray:
        """Return each row's bin, with about `n_bins` for a number. A number's gaps are the last."""
        if self.levels is not None:
            return self.cells
        thresholds = round_thresholds(self.ordered, n_bins)
        codes = np.searchsorted(thresholds, self.cells)
        return np.where(np.isnan(self.cells), len(thresholds) + 1, codes)

    def splits(self, n_bins: int, scores: np.ndarray) -> Splits:
        """Return the conditions to try. The scores (rows, actions) group a category's levels."""
        if self.levels is not None:
            subsets = _subsets(self.cells, len(self.levels), scores)
            conditions = [self._one_of(subset) for subset in subsets]
            bins = [np.isin(np.arange(len(self.levels) + 1), subset) for subset in subsets]
            return Splits(self.cells, conditions, np.array(bins, dtype=float))

        thresholds = round_thresholds(self.ordered, n_bins).tolist()
        numbers = np.arange(len(thresholds) + 2)
        is_gap = numbers == numbers[-1]
        has_gaps = len(self.ordered) < len(self.cells)
        found: dict[Condition, np.ndarray] = {}
        for missing in (False, True) if has_gaps else (False,):
            for place, threshold in enumerate(thresholds):
                found[AtMost(self.name, threshold, missing)] = (numbers <= place) | (
                    missing & is_gap
                )
        if has_gaps:
            found[OneOf(self.name, (), missing=True)] = is_gap
        return Splits(self.codes(n_bins), list(found), np.array(list(found.values()), dtype=float))

    def _one_of(self, subset: Sequence[int]) -> OneOf:
        assert self.levels is not None
        values = [self.levels[place] for place in subset]
        known = tuple(value for value in values if value is not None)
        return OneOf(self.name, known, missing=len(known) < len(values))


def features_of(rows: Table, categories: Collection[str]) -> list[Feature]:
    """Return a log's features. `categories` names those whose numbers are only codes."""
    return [Feature.of(name, cells, is_category=name in categories) for name, cells in rows.items()]


def round_thresholds(ordered: np.ndarray, n_bins: int) -> np.ndarray:
    """Return round numbers that cut sorted values into about `n_bins` equal parts."""
    distinct = ordered[np.append(True, np.diff(ordered) > 0)]
    if len(distinct) > n_bins:
        quantiles = ordered[np.arange(1, n_bins) * len(ordered) // n_bins]
        distinct = np.unique(np.append(quantiles, ordered[-1]))
    if len(distinct) < 2:
        return distinct
    # Each is rounded up, by less than the distance to either neighbour.
    distances = np.diff(distinct)
    nearest = np.minimum(distances, np.append(np.inf, distances[:-1]))
    units = 10.0 ** np.floor(np.log10(nearest))
    rounded = np.ceil((distinct[:-1] / units).round(6)) * units
    return np.unique([float(f"{value:.15g}") + 0.0 for value in rounded])


def _subsets(codes: np.ndarray, n_levels: int, scores: np.ndarray) -> list[tuple[int, ...]]:
    """Return sets of a category's levels. A set and all the other levels make the same split."""
    if n_levels <= 2:
        return [(n_levels - 1,)]  # the later one, so that rules read "is True" and not "is False"
    sizes = range(1, n_levels // 2 + 1)
    subsets: list[tuple[int, ...]] = [(level,) for level in range(n_levels)]
    if n_levels <= _LEVELS_FOR_EVERY_SUBSET:
        subsets += [
            each for size in sizes for each in itertools.combinations(range(n_levels), size)
        ]
        return list(dict.fromkeys(subsets))
    counts = np.bincount(codes, minlength=n_levels + 1)
    advantages = scores - scores.mean(axis=1, keepdims=True)
    for column in (advantages - advantages.mean(axis=0)).T:
        order = np.argsort((np.bincount(codes, column, n_levels + 1) / (counts + _PRIOR_ROWS))[:-1])
        for levels in (order.tolist(), order[::-1].tolist()):
            subsets += [tuple(sorted(levels[:size])) for size in sizes]
    return list(dict.fromkeys(subsets))
