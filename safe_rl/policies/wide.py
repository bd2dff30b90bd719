"""Products with a table of features that is too large to hold, such as one of images."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator

from safe_rl import _trees
from safe_rl.policies.view import FEWEST_BLOCK_ROWS

_BLOCK_NUMBERS = 1 << 18  # 1 MB of float32, so that a block stays in the processor's cache


class WideTable(LinearOperator):
    """A `WideTable` multiplies as `features(observations) * column_scales` does.

    It makes the features afresh in each product, a block of rows at a time.
    """

    def __init__(
        self,
        features: Callable[[_trees.Tree], Any],
        observations: _trees.Tree,
        column_scales: np.ndarray,
    ) -> None:
        super().__init__(float, (_trees.length(observations), len(column_scales)))
        self._features = features
        self._observations = observations
        self._column_scales = column_scales[:, None]

    def _blocks(self) -> Iterator[tuple[slice, Any]]:
        n_rows, n_columns = self.shape
        size = max(_BLOCK_NUMBERS // n_columns, FEWEST_BLOCK_ROWS)
        for start in range(0, n_rows, size):
            rows = slice(start, start + size)
            yield rows, self._features(_trees.take(self._observations, rows))

    def _matmat(self, weights: np.ndarray) -> np.ndarray:
        """Return `table @ weights`. SciPy calls this."""
        weights = (weights * self._column_scales).astype(np.float32)
        return np.concatenate([block @ weights for _, block in self._blocks()], dtype=float)

    def _rmatmat(self, values: np.ndarray) -> np.ndarray:
        """Return `table.T @ values`. SciPy calls this."""
        values = values.astype(np.float32)
        total = np.zeros((values.shape[1], self.shape[1]))
        for rows, block in self._blocks():
            total += values[rows].T @ block
        return total.T * self._column_scales
