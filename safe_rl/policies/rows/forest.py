"""A random forest as arrays, so that a policy is stored without pickles and served by NumPy."""

from dataclasses import dataclass
from typing import Any

import numpy as np

# These are tuned values, not derived ones. Larger forests fit finer patterns, at a cost in time, in
# the file's size and in noise that the policy would then follow.
_TREES = 32
_DEPTH = 8  # stored forests are walked this far, so it must never be lowered
_SHARE_OF_ROWS = 0.6  # that each tree sees
_MOST_ROWS = 30_000  # that each tree sees
_SHARE_OF_COLUMNS = 0.8  # that each split considers
_SMALLEST_LEAF = 5  # rows
_PRUNING = 8.0  # a split must explain about this many times what noise alone would


@dataclass(frozen=True)
class Forest:
    """A `Forest` holds the nodes of all its regression trees, one tree after another.

    Attributes:
        roots: The number of each tree's first node.
        columns: The input that each node tests.
        thresholds: The value that each node compares its input with.
        children: Where each node leads up to its threshold, and above. A leaf leads to itself.
        values: Each node's prediction, shape (nodes, outputs).
    """

    roots: np.ndarray
    columns: np.ndarray
    thresholds: np.ndarray
    children: np.ndarray
    values: np.ndarray

    @classmethod
    def fitted(cls, inputs: np.ndarray, targets: np.ndarray, seed: int = 0) -> "Forest":
        """Return the forest that scikit-learn fits to targets of shape (rows, outputs)."""
        from sklearn.ensemble import RandomForestRegressor

        rows_per_tree = max(min(int(_SHARE_OF_ROWS * len(inputs)), _MOST_ROWS), 1)
        model = RandomForestRegressor(
            _TREES,
            max_depth=_DEPTH,
            min_samples_leaf=max(int(rows_per_tree**0.5 / 2), _SMALLEST_LEAF),
            max_features=_SHARE_OF_COLUMNS,
            max_samples=rows_per_tree,
            ccp_alpha=_pruning_cost(targets, rows_per_tree),
            random_state=seed,
        )
        model.fit(inputs, targets if targets.shape[1] > 1 else targets[:, 0])
        trees = [estimator.tree_ for estimator in model.estimators_]
        roots = np.cumsum([0] + [tree.node_count for tree in trees])[:-1]
        children = [root + _children(tree) for root, tree in zip(roots, trees, strict=True)]
        return cls(
            roots=roots,
            columns=np.concatenate([tree.feature.clip(0) for tree in trees]),  # a leaf's is −2
            thresholds=np.concatenate([tree.threshold for tree in trees]),
            children=np.concatenate(children),
            values=np.concatenate([tree.value[..., 0] for tree in trees]),
        )

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """Return the mean of the trees' predictions, shape (rows, outputs)."""
        inputs = inputs.astype(np.float32)  # as scikit-learn compares them
        rows = np.arange(len(inputs))[:, None]
        nodes = np.broadcast_to(self.roots, (len(inputs), len(self.roots)))
        for _ in range(_DEPTH):
            is_above = inputs[rows, self.columns[nodes]] > self.thresholds[nodes]
            next_nodes = self.children[nodes, is_above.view(np.int8)]
            if np.array_equal(next_nodes, nodes):  # every row is at a leaf of every tree
                break
            nodes = next_nodes
        return np.asarray(sum(self.values[leaves] for leaves in nodes.T)) / len(self.roots)


def _pruning_cost(targets: np.ndarray, n_rows: int) -> float:
    """Return the drop in squared error that a split must reach to be kept.

    On pure noise, one split gains about variance / n_rows. That gain scatters less when it is a
    mean over many outputs, so the margin falls with their number. The margin's form is tuned.
    """
    n_outputs = targets.shape[1]
    margin = _PRUNING * (1 + 3 * n_outputs**-0.5) / 2.7
    return margin * float(targets.var(axis=0).mean()) / n_rows


def _children(tree: Any) -> np.ndarray:
    """Return the two children of each node of a scikit-learn tree, which gives a leaf −1."""
    children = np.column_stack([tree.children_left, tree.children_right])
    return np.where(children < 0, np.arange(tree.node_count)[:, None], children)
