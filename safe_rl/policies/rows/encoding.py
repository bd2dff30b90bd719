"""From raw cells to the numbers that a policy is linear in. It is fitted on training rows."""

import functools
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from safe_rl import _cells
from safe_rl._cells import Table
from safe_rl.policies.rows.forest import Forest
from safe_rl.policies.view import blocks

_KNOTS, _MOST_FLAGS, _LEAST_COUNT = 65, 32, 5
_JOINT = "\x1f"
_SHORTENED = np.dtype(f"U{_cells.LONGEST_CATEGORY}")


def pick(rows: Table, name: str) -> np.ndarray:
    """The column of a feature."""
    if (key := _cells.find(name, rows)) is None:
        raise ValueError(
            f"the policy reads {name!r}, which is not among {list(rows)!s:.200}; name it in the "
            "log's features=, or give it in the row, as None if it is missing"
        )
    return rows[key]


@dataclass(frozen=True)
class Number:
    """A number as its rank in [−1, 1], which no scale, skew or outlier upsets; and a gap's flag."""

    name: str
    knots: np.ndarray
    ranks: np.ndarray

    @classmethod
    def fitted(cls, name: str, cells: np.ndarray) -> "Number":
        """From its quantiles."""
        finite = np.isfinite(values := cells.astype(float))
        known = np.sort(values[finite]) if finite.any() else np.zeros(1)
        knots = np.unique(np.quantile(known, np.linspace(0, 1, _KNOTS), method="nearest"))
        below = np.searchsorted(known, knots) + np.searchsorted(known, knots, "right")
        return cls(name, knots, below / len(known) - 1)

    def __call__(self, rows: Table) -> np.ndarray:
        values = _cells.numbers(self.name, pick(rows, self.name))
        ranks = np.interp(values, self.knots, self.ranks)
        return np.column_stack([np.where(gaps := np.isnan(values), 0, ranks), gaps])

    @property
    def examples(self) -> np.ndarray:
        """Cells to probe with."""
        return np.append(self.knots[::7], np.nan)


@dataclass(frozen=True)
class Category:
    """A flag for each of the commonest levels. A level that was never seen gets zeros.

    Attributes:
        levels: In order. A missing cell is a level too.
        flags: The places of the levels that have one.
        scores: Further numbers for each level, which tell many levels apart in few columns.
    """

    name: str
    levels: np.ndarray
    flags: np.ndarray
    scores: np.ndarray

    @classmethod
    def fitted(cls, name: str, cells: np.ndarray) -> "Category":
        """Without scores."""
        levels, counts = np.unique(_cells.texts(cells), return_counts=True)
        levels, counts = levels[counts >= _LEAST_COUNT], counts[counts >= _LEAST_COUNT]
        flags = np.argsort(-counts, kind="stable")[:_MOST_FLAGS] if len(counts) else np.array([-1])
        return cls(name, levels, flags, np.zeros((len(levels), 0)))

    def places(self, rows: Table) -> np.ndarray:
        """Each row's level; one past the last if it has none."""
        return _places(self.levels, _cells.texts(pick(rows, self.name)))

    def __call__(self, rows: Table) -> np.ndarray:
        places = self.places(rows)
        scores = np.pad(self.scores, ((0, 1), (0, 0)))[places]
        return np.column_stack([places[:, None] == self.flags, scores])

    @property
    def examples(self) -> np.ndarray:
        """Cells to probe with."""
        return np.append(self.levels[:9], "")


def _places(levels: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Each cell's place among the sorted levels, or one past the last if it is none of them."""
    if levels.dtype.itemsize > _SHORTENED.itemsize:
        # A file of format 2 holds long categories in full, where `cells` has them shortened.
        names = [_JOINT.join(map(_cells.shortened, level.split(_JOINT))) for level in levels]
        order = np.argsort(names)
        return np.append(order, len(levels))[_found(np.array(names)[order], cells)]
    return _found(levels, cells)


def _found(levels: np.ndarray, cells: np.ndarray) -> np.ndarray:
    at = np.searchsorted(levels, cells)
    return np.where(np.append(levels, "")[at] == cells, at, len(levels))


@dataclass(frozen=True)
class Encoding:
    """Each feature's own columns, then what forests make of them all, then a constant.

    Attributes:
        forests_only: Whether the features' own columns are left out.
        cells: In place of all that, the rows that each have a one-hot column, as in a table.
    """

    features: list[Number | Category]
    forests: list[Forest] = field(default_factory=list)
    forests_only: bool = False
    cells: np.ndarray | None = None

    @classmethod
    def fitted(cls, rows: Table, categories: Collection[str] = ()) -> "Encoding":
        """Without forests. Numbers that are named in `categories` are taken as text."""
        kinds: dict[str, Any] = {
            name: Category if _cells.is_text(x) or name in categories else Number
            for name, x in rows.items()
        }
        return cls([kind.fitted(name, rows[name]) for name, kind in kinds.items()])

    @property
    def names(self) -> list[str]:
        """Of the features that it reads."""
        return [feature.name for feature in self.features]

    def joint(self, rows: Table) -> np.ndarray:
        """Each row as one text."""
        columns = (_cells.texts(pick(rows, name)) for name in self.names)
        return functools.reduce(lambda a, b: np.char.add(np.char.add(a, _JOINT), b), columns)

    def plain(self, rows: Table) -> np.ndarray:
        """The features' own columns."""
        return np.column_stack([feature(rows) for feature in self.features]).astype(float)

    def __call__(self, rows: Table) -> Any:
        """Shape (rows, size); with `cells`, a SciPy sparse array."""
        if self.cells is not None:
            from scipy import sparse

            places = _places(self.cells, self.joint(rows))
            n = len(places)
            return sparse.csr_array(
                (np.ones(n), places, np.arange(n + 1)), (n, len(self.cells) + 1)
            )
        plain = self.plain(rows)
        found = [np.concatenate([f(plain[at]) for at in blocks(plain, 1)]) for f in self.forests]
        return np.column_stack([*[plain] * (not self.forests_only), *found, np.ones(len(plain))])

    def examples(self, n: int) -> Table:
        """Fixed rows."""
        cells = (feature.examples for feature in self.features)
        picked = (x[(np.arange(n) * (at + 1) + at) % len(x)] for at, x in enumerate(cells))
        return dict(zip(self.names, picked, strict=True))

    def to_state(self) -> dict[str, Any]:
        """Plain values and arrays."""
        features, forests = ([vars(x) for x in part] for part in (self.features, self.forests))
        return {
            "features": features,
            "forests": forests,
            "only": self.forests_only,
            "cells": self.cells,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Encoding":
        """The inverse of `to_state`."""
        features = [Number(**x) if "knots" in x else Category(**x) for x in state["features"]]
        return cls(features, [Forest(**x) for x in state["forests"]], state["only"], state["cells"])
