"""From a table's raw cells to the numbers that a `RowPolicy` reads. It is fitted on training rows.

The field names of these dataclasses are keys of the stored format, and their order is hashed.
"""

import functools
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from safe_rl import _cells
from safe_rl._cells import Table
from safe_rl.policies.rows.forest import Forest
from safe_rl.policies.view import blocks

# These three are arbitrary. Larger values of the first two describe a feature more finely, and make
# the policy larger.
_KNOTS = 65  # quantiles of a number, at every 64th
_MOST_FLAGS = 32  # levels of a category that get a column of their own
_LEAST_COUNT = 5  # rows; a rarer level is treated as one that was never seen
_SEPARATOR = "\x1f"  # ASCII's unit separator, between the cells of a row that is joined into a text
_SHORTENED = np.dtype(f"U{_cells.LONGEST_CATEGORY}")


def feature_column(rows: Table, name: str) -> np.ndarray:
    """Return the cells of the feature that has this name."""
    key = _cells.find(name, rows)
    if key is None:
        raise ValueError(
            f"the policy reads {name!r}, which is not among {list(rows)!s:.200}; name it in the "
            "log's features=, or give it in the row, as None if it is missing"
        )
    return rows[key]


@dataclass(frozen=True)
class Number:
    """A `Number` encodes a feature in two columns: its rank in [−1, 1], and a flag for a gap.

    No scale, skew or outlier upsets a rank.

    Attributes:
        knots: Some quantiles of the training values.
        ranks: The rank of each knot. A value between two knots is interpolated.
    """

    name: str
    knots: np.ndarray
    ranks: np.ndarray

    @classmethod
    def fitted(cls, name: str, cells: np.ndarray) -> "Number":
        """Return the encoding of a feature that has these training values."""
        values = cells.astype(float)
        is_finite = np.isfinite(values)
        known = np.sort(values[is_finite]) if is_finite.any() else np.zeros(1)
        knots = np.unique(np.quantile(known, np.linspace(0, 1, _KNOTS), method="nearest"))
        # Equal values take the middle of the ranks that they span.
        twice_rank = np.searchsorted(known, knots) + np.searchsorted(known, knots, "right")
        return cls(name, knots=knots, ranks=twice_rank / len(known) - 1)

    def __call__(self, rows: Table) -> np.ndarray:
        values = _cells.numbers(self.name, feature_column(rows, self.name))
        ranks = np.interp(values, self.knots, self.ranks)
        is_gap = np.isnan(values)
        return np.column_stack([np.where(is_gap, 0, ranks), is_gap])

    @property
    def examples(self) -> np.ndarray:
        """About ten values and a gap, for the probe. Stored probes depend on this choice."""
        return np.append(self.knots[::7], np.nan)


@dataclass(frozen=True)
class Category:
    """A `Category` encodes a feature as a flag for each of its commonest levels.

    A level that was never seen gets zeros.

    Attributes:
        levels: The known levels, sorted. A missing cell is a level too.
        flags: The places in `levels` of those that have a flag.
        scores: Further columns for each level, which tell many levels apart in a few numbers.
    """

    name: str
    levels: np.ndarray
    flags: np.ndarray
    scores: np.ndarray

    @classmethod
    def fitted(cls, name: str, cells: np.ndarray) -> "Category":
        """Return the encoding, without scores, of a feature that has these training values."""
        levels, counts = np.unique(_cells.texts(cells), return_counts=True)
        is_common = counts >= _LEAST_COUNT
        levels = levels[is_common]
        if len(levels):
            flags = np.argsort(-counts[is_common], kind="stable")[:_MOST_FLAGS]
        else:
            flags = np.array([-1])  # never set, but it leaves the feature a column
        return cls(name, levels=levels, flags=flags, scores=np.zeros((len(levels), 0)))

    def places(self, rows: Table) -> np.ndarray:
        """Return the place in `levels` of each row's level, or one past the last if unknown."""
        return _places(self.levels, _cells.texts(feature_column(rows, self.name)))

    def __call__(self, rows: Table) -> np.ndarray:
        places = self.places(rows)
        scores = np.pad(self.scores, ((0, 1), (0, 0)))[places]  # zeros for an unknown level
        return np.column_stack([places[:, None] == self.flags, scores])

    @property
    def examples(self) -> np.ndarray:
        """Up to nine levels and a gap, for the probe. Stored probes depend on this choice."""
        return np.append(self.levels[:9], "")


def _places(levels: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Return each cell's place among sorted levels, or one past the last if it is none of them."""
    if levels.dtype.itemsize <= _SHORTENED.itemsize:
        return _exact_places(levels, cells)
    # A file of format 2 holds long categories in full, where `cells` has them shortened.
    shortened = [
        _SEPARATOR.join(map(_cells.shortened, level.split(_SEPARATOR))) for level in levels
    ]
    order = np.argsort(shortened)
    return np.append(order, len(levels))[_exact_places(np.array(shortened)[order], cells)]


def _exact_places(levels: np.ndarray, cells: np.ndarray) -> np.ndarray:
    places = np.searchsorted(levels, cells)
    is_known = np.append(levels, "")[places] == cells
    return np.where(is_known, places, len(levels))


@dataclass(frozen=True)
class Encoding:
    """An `Encoding` gives each feature's own columns, then the forests' outputs, then a constant.

    Attributes:
        features: The encoding of each feature.
        forests: Forests that read all the features' own columns.
        forests_only: Whether the features' own columns are left out of the result.
        cells: For a tabular policy, the known combinations of values, as `joint` writes them. The
            result is then one-hot instead, with a column for each and one for all others.
    """

    features: list[Number | Category]
    forests: list[Forest] = field(default_factory=list)
    forests_only: bool = False
    cells: np.ndarray | None = None

    @classmethod
    def fitted(cls, rows: Table, categories: Collection[str] = ()) -> "Encoding":
        """Return the encoding, without forests, of some training rows.

        Args:
            categories: The features whose numbers are codes, and are to be taken as text.
        """
        features: list[Number | Category] = []
        for name, cells in rows.items():
            if _cells.is_text(cells) or name in categories:
                features.append(Category.fitted(name, cells))
            else:
                features.append(Number.fitted(name, cells))
        return cls(features)

    @property
    def names(self) -> list[str]:
        """The names of the features."""
        return [feature.name for feature in self.features]

    def joint(self, rows: Table) -> np.ndarray:
        """Return each row's features joined into one text."""

        def join(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            return np.char.add(np.char.add(left, _SEPARATOR), right)

        columns = (_cells.texts(feature_column(rows, name)) for name in self.names)
        return functools.reduce(join, columns)

    def plain(self, rows: Table) -> np.ndarray:
        """Return the features' own columns."""
        return np.column_stack([feature(rows) for feature in self.features]).astype(float)

    def __call__(self, rows: Table) -> Any:
        """Return all the columns for some rows. With `cells`, that is a SciPy sparse array."""
        if self.cells is not None:
            from scipy import sparse

            places = _places(self.cells, self.joint(rows))
            n = len(places)
            shape = (n, len(self.cells) + 1)
            return sparse.csr_array((np.ones(n), places, np.arange(n + 1)), shape)
        plain = self.plain(rows)
        columns = [] if self.forests_only else [plain]
        for forest in self.forests:
            outputs = [forest(plain[block]) for block in blocks(plain, memory=1)]
            columns.append(np.concatenate(outputs))
        return np.column_stack([*columns, np.ones(len(plain))])

    def examples(self, n: int) -> Table:
        """Return n fixed rows. Each feature cycles through its examples at a stride of its own."""
        rows = {}
        for index, feature in enumerate(self.features):
            cells = feature.examples
            rows[feature.name] = cells[(np.arange(n) * (index + 1) + index) % len(cells)]
        return rows

    def to_state(self) -> dict[str, Any]:
        """Return the encoding as plain values and arrays."""
        return {
            "features": [vars(feature) for feature in self.features],
            "forests": [vars(forest) for forest in self.forests],
            "only": self.forests_only,
            "cells": self.cells,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Encoding":
        """Return the encoding that `to_state` described."""
        return cls(
            features=[
                Number(**fields) if "knots" in fields else Category(**fields)
                for fields in state["features"]
            ],
            forests=[Forest(**fields) for fields in state["forests"]],
            forests_only=state["only"],
            cells=state["cells"],
        )
