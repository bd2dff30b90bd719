"""Improving a tree one node at a time, on finer splits and under limits, and pruning it."""

from collections.abc import Sequence

import numpy as np

from safe_rl._cells import Table
from safe_rl.policies.rules.tree import Condition, Leaf, OneOf, Split, Tree
from safe_rl.search.one_step.splits import Splits

_PASSES = 3  # over all the nodes; more seldom change anything
_SHORTFALL_PENALTY = 1e4  # arbitrary, but large enough that needs come before the return
# The standard errors that a split must gain to be kept. On pure noise, the best of a thousand
# splits gains about the first, and the best of fifty about the second. Few splits name few values.
_LEAST_Z = 3.0
_LEAST_Z_FOR_FEW_VALUES = 2.2
_FEW_VALUES = 2
_ROUNDING = 1e-12


def merit(values: np.ndarray, needs: np.ndarray) -> np.ndarray:
    """Return the return less a penalty for each limit's shortfall. Checks are the last axis."""
    shortfalls = np.maximum(needs - values[..., 1:], 0).sum(axis=-1)
    return np.asarray(values[..., 0] - _SHORTFALL_PENALTY * shortfalls)


class Polisher:
    """A `Polisher` evaluates and improves trees on training rows.

    Args:
        table: The rows' features.
        splits: Each feature's splits.
        scores: The scores, with shape (checks, rows, actions).
        least_rows: The fewest rows that a split may leave on either side.
    """

    def __init__(
        self, table: Table, splits: Sequence[Splits], scores: np.ndarray, least_rows: int
    ) -> None:
        self._table = table
        self._splits = splits
        self._scores = scores / scores.shape[1]  # so that sums are values
        self._least_rows = least_rows
        self._all_rows = np.arange(scores.shape[1])
        self._met: dict[Condition, np.ndarray] = {}

    def meets(self, condition: Condition, rows: np.ndarray) -> np.ndarray:
        """Flag those of some rows that meet a condition."""
        if condition not in self._met:
            self._met[condition] = condition.holds(self._table)
        return self._met[condition][rows]

    def actions(self, tree: Tree, rows: np.ndarray) -> np.ndarray:
        """Return the number of the action that a tree gives each of some rows."""
        if isinstance(tree, Leaf):
            return np.full(len(rows), tree.action)
        then = self.actions(tree.then, rows)
        return np.where(self.meets(tree.condition, rows), then, self.actions(tree.otherwise, rows))

    def _row_scores(self, tree: Tree, rows: np.ndarray) -> np.ndarray:
        return self._scores[:, rows, self.actions(tree, rows)]

    def values(self, tree: Tree) -> np.ndarray:
        """Return a tree's value in each check."""
        return np.asarray(self._row_scores(tree, self._all_rows).sum(axis=1))

    def polished(self, tree: Tree, needs: np.ndarray, depth: int, *, may_grow: bool) -> Tree:
        """Return the tree after changes to single nodes, each of which raises its `merit`.

        Args:
            needs: The value that each limit's check must reach.
            depth: The most levels that the tree may have.
            may_grow: Whether a leaf may become a split.
        """
        for _ in range(_PASSES):
            before = tree
            elsewhere = np.zeros(len(self._scores))
            tree = self._visited(tree, self._all_rows, elsewhere, needs, depth, may_grow)
            if tree == before:
                break
        return tree

    def _visited(
        self,
        tree: Tree,
        rows: np.ndarray,
        elsewhere: np.ndarray,
        needs: np.ndarray,
        depth: int,
        may_grow: bool,
    ) -> Tree:
        """Improve a node, and then those below it. `elsewhere` is the value of all other rows."""
        if depth == 0 or (isinstance(tree, Leaf) and not may_grow):
            return tree
        tree = self._with_best_condition(tree, rows, elsewhere, needs)
        if isinstance(tree, Leaf):
            return tree
        is_met = self.meets(tree.condition, rows)
        rest = elsewhere + self._row_scores(tree.otherwise, rows[~is_met]).sum(axis=1)
        then = self._visited(tree.then, rows[is_met], rest, needs, depth - 1, may_grow)
        rest = elsewhere + self._row_scores(then, rows[is_met]).sum(axis=1)
        otherwise = self._visited(tree.otherwise, rows[~is_met], rest, needs, depth - 1, may_grow)
        return then if then == otherwise else Split(tree.condition, then, otherwise)

    def _with_best_condition(
        self, tree: Tree, rows: np.ndarray, elsewhere: np.ndarray, needs: np.ndarray
    ) -> Tree:
        """Return the best node that joins two options: its own branches, or single actions."""
        options: list[Tree] = [Leaf(action) for action in range(self._scores.shape[2])]
        if isinstance(tree, Split):
            options += [each for each in (tree.then, tree.otherwise) if isinstance(each, Split)]
        by_option = np.array([self._row_scores(option, rows) for option in options])
        totals = by_option.sum(axis=2)  # (options, checks)
        columns = np.vstack([np.ones(len(rows)), by_option.reshape(totals.size, len(rows))])

        best = tree
        best_merit = merit(elsewhere + self._row_scores(tree, rows).sum(axis=1), needs) + _ROUNDING
        for splits in self._splits:
            counts, *sums = splits.sums(columns, rows)
            met = np.transpose(sums).reshape(len(counts), *totals.shape)
            # The axes are: condition, option if it is met, option if it is not, check.
            merits = merit(elsewhere + met[:, :, None] + (totals - met)[:, None], needs)
            merits[np.minimum(counts, len(rows) - counts) < self._least_rows] = -np.inf
            place, then, otherwise = np.unravel_index(merits.argmax(), merits.shape)
            if merits[place, then, otherwise] > best_merit:
                best_merit = merits[place, then, otherwise] + _ROUNDING
                best = Split(splits.conditions[int(place)], options[then], options[otherwise])
        return best.then if isinstance(best, Split) and best.then == best.otherwise else best

    def pruned(self, tree: Tree, prices: np.ndarray, rows: np.ndarray | None = None) -> Tree:
        """Return the tree without the splits whose gain, at some prices, could well be noise."""
        if isinstance(tree, Leaf):
            return tree
        rows = self._all_rows if rows is None else rows
        is_met = self.meets(tree.condition, rows)
        then = self.pruned(tree.then, prices, rows[is_met])
        otherwise = self.pruned(tree.otherwise, prices, rows[~is_met])
        tree = Split(tree.condition, then, otherwise)
        one_action = Leaf(int((prices @ self._scores[:, rows].sum(axis=1)).argmax()))
        simpler = max(
            (one_action, then, otherwise),
            key=lambda each: (prices @ self._row_scores(each, rows)).sum(),
        )
        is_simple = isinstance(tree.condition, OneOf) and len(tree.condition.values) <= _FEW_VALUES
        least_z = _LEAST_Z_FOR_FEW_VALUES if is_simple else _LEAST_Z
        return tree if self._beats(tree, simpler, prices, rows, least_z) else simpler

    def earns_plainly_more(self, tree: Tree, other: Tree) -> bool:
        """Return whether a tree's lead in return is too large to be noise."""
        only_return = np.eye(len(self._scores))[0]
        return self._beats(tree, other, only_return, self._all_rows, _LEAST_Z)

    def _beats(
        self, tree: Tree, other: Tree, prices: np.ndarray, rows: np.ndarray, least_z: float
    ) -> bool:
        gains = prices @ (self._row_scores(tree, rows) - self._row_scores(other, rows))
        noise = np.sqrt(len(rows)) * gains.std() if len(rows) else 0.0
        return bool(gains.sum() > least_z * noise + _ROUNDING)
