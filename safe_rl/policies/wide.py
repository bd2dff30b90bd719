"""Products with a table of features that is too large to hold."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator

from safe_rl import _trees

_AT_ONCE = 1 << 18  # numbers: a block stays in the processor's cache
_LEAST_ROWS = 16


class Wide(LinearOperator):
    """`features(observations) * gains`, made a block of rows at a time in each product."""

    def __init__(
        self, features: Callable[[_trees.Tree], Any], observations: _trees.Tree, gains: np.ndarray
    ) -> None:
        super().__init__(float, (len(_trees.leaves(observations)[0]), len(gains)))
        self._features, self._observations, self._gains = features, observations, gains[:, None]

    def _blocks(self) -> Iterator[tuple[slice, Any]]:
        size = max(_AT_ONCE // self.shape[1], _LEAST_ROWS)
        for start in range(0, self.shape[0], size):
            rows = slice(start, start + size)
            yield rows, self._features(_trees.take(self._observations, rows))

    def _matmat(self, weights: np.ndarray) -> np.ndarray:
        weights = (weights * self._gains).astype(np.float32)
        return np.concatenate([block @ weights for _, block in self._blocks()], dtype=float)

    def _rmatmat(self, values: np.ndarray) -> np.ndarray:
        total, values = np.zeros((values.shape[1], self.shape[1])), values.astype(np.float32)
        for rows, block in self._blocks():
            total += values[rows].T @ block
        return total.T * self._gains
