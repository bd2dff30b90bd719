"""A random forest as arrays, so that a policy is stored without pickles and served by NumPy."""

from dataclasses import dataclass

import numpy as np

_TREES, _DEPTH, _MOST_ROWS = 32, 8, 30_000
_PRUNING = 8.0  # a split must explain this many times what noise alone would


@dataclass(frozen=True)
class Forest:
    """The nodes of all the trees, one after another.

    Attributes:
        children: Where a node leads at or below its threshold, and above. A leaf leads to itself.
        values: A row a node.
    """

    roots: np.ndarray
    columns: np.ndarray
    thresholds: np.ndarray
    children: np.ndarray
    values: np.ndarray

    @classmethod
    def fitted(cls, inputs: np.ndarray, targets: np.ndarray, seed: int = 0) -> "Forest":
        """By scikit-learn, for targets of shape (rows, outputs)."""
        from sklearn.ensemble import RandomForestRegressor

        n, outputs = max(min(int(0.6 * len(inputs)), _MOST_ROWS), 1), targets.shape[1]
        model = RandomForestRegressor(
            _TREES,
            max_depth=_DEPTH,
            min_samples_leaf=max(int(n**0.5 / 2), 5),
            max_features=0.8,
            max_samples=n,
            ccp_alpha=_PRUNING
            * (1 + 3 * outputs**-0.5)
            / 2.7
            * float(targets.var(axis=0).mean())
            / n,
            random_state=seed,
        ).fit(inputs, targets if outputs > 1 else targets[:, 0])
        trees = [each.tree_ for each in model.estimators_]
        roots = np.cumsum([0] + [tree.node_count for tree in trees])[:-1]
        children = [
            root + np.where(side < 0, np.arange(tree.node_count)[:, None], side)
            for root, tree in zip(roots, trees, strict=True)
            for side in [np.column_stack([tree.children_left, tree.children_right])]
        ]
        parts = ([t.feature.clip(0) for t in trees], [t.threshold for t in trees], children)
        return cls(roots, *map(np.concatenate, (*parts, [t.value[..., 0] for t in trees])))

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """The mean of the trees' values, shape (rows, outputs)."""
        inputs, rows = inputs.astype(np.float32), np.arange(len(inputs))[:, None]
        nodes = np.broadcast_to(self.roots, (len(inputs), len(self.roots)))
        for _ in range(_DEPTH):
            above = inputs[rows, self.columns[nodes]] > self.thresholds[nodes]
            nodes, before = self.children[nodes, above.view(np.int8)], nodes
            if np.array_equal(nodes, before):
                break
        return np.asarray(sum(self.values[leaves] for leaves in nodes.T)) / len(self.roots)
