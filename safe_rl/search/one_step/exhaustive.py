"""The best tree of depth 2, among all that some splits allow, as policytree finds it.

See Sverdrup and others, *policytree* (2020). The rows enter only through a two-way table of summed
scores for each pair of features, so the tables serve any number of searches.

In the trees of this module and of `polishing.py`, a leaf holds the number of its action.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from safe_rl.policies.rules.tree import Leaf, Split, Tree
from safe_rl.search.one_step.splits import Splits


class PairTables:
    """`PairTables` sum some rows' scores over the bins of each pair of features.

    Args:
        splits: Each feature's splits.
        scores: The scores of all rows, with shape (checks, rows, actions).
        rows: The rows to sum.
        least_rows: The fewest rows that a leaf may have.
    """

    def __init__(
        self, splits: Sequence[Splits], scores: np.ndarray, rows: np.ndarray, least_rows: int
    ) -> None:
        self._splits = splits
        self._least_rows = least_rows
        self._shape = (len(scores), scores.shape[2])
        columns = np.ascontiguousarray(scores[:, rows].transpose(0, 2, 1)).reshape(-1, len(rows))
        codes = [each.codes[rows] for each in splits]
        self._counts = {}
        self._sums = {}
        for first, second in itertools.combinations_with_replacement(range(len(splits)), 2):
            shape = (splits[first].bins.shape[1], splits[second].bins.shape[1])
            cells = codes[first] * shape[1] + codes[second]
            size = shape[0] * shape[1]
            sums = [np.bincount(cells, column, size) for column in columns]
            self._sums[first, second] = np.reshape(sums, (*self._shape, *shape))
            self._counts[first, second] = np.bincount(cells, minlength=size).reshape(1, *shape)

    def best_tree(self, prices: np.ndarray) -> Tree:
        """Return the tree with the greatest sum of scores, each check's weighted by its price."""
        total = np.tensordot(prices, self._sums[0, 0], 1).sum(axis=(1, 2))
        # For each feature at the root, the best continuation of each condition on each side.
        sides = [[_Children(len(each.conditions)) for _ in range(2)] for each in self._splits]
        for first, second in self._sums:
            values, actions = self._quadrants(first, second, prices)
            for side in range(2):
                sides[first][side].offer(second, values[side], actions[side])
                turned = (0, 2, 1)
                sides[second][side].offer(
                    first, values[:, side].transpose(turned), actions[:, side].transpose(turned)
                )
        best_value = total.max()
        best: Tree = Leaf(int(total.argmax()))
        for splits, (then, otherwise) in zip(self._splits, sides, strict=True):
            values = then.values + otherwise.values
            place = int(values.argmax())
            if values[place] > best_value:
                best_value = values[place]
                best = Split(
                    splits.conditions[place],
                    then.tree(place, self._splits),
                    otherwise.tree(place, self._splits),
                )
        return best

    def _quadrants(self, first: int, second: int, prices: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the best action's sum, and that action, in the four parts that two splits make.

        Both have the shape (2, 2, first's conditions, second's conditions), where 0 stands for
        meeting a condition. A part with too few rows gets −inf, unless it has none.
        """
        table = np.concatenate(
            [self._counts[first, second], np.tensordot(prices, self._sums[first, second], 1)]
        )
        first_bins = self._splits[first].bins
        second_bins = self._splits[second].bins
        by_second_bin = np.concatenate([first_bins, 1 - first_bins]) @ table
        parts = by_second_bin @ np.concatenate([second_bins, 1 - second_bins]).T
        parts = parts.reshape(len(table), 2, len(first_bins), 2, len(second_bins))
        counts, *sums = parts.transpose(0, 1, 3, 2, 4)
        values = sums[0].copy()
        actions = np.zeros(values.shape, dtype=int)
        for action, action_sums in enumerate(sums[1:], start=1):
            actions[action_sums > values] = action
            np.maximum(values, action_sums, out=values)
        values[counts < self._least_rows] = -np.inf
        is_empty = counts < 0.5
        # A split that leaves one part empty stands for no split, if the other part is large enough.
        values[is_empty] = 0
        return values, np.where(is_empty, -1, actions)


@dataclass
class _Children:
    """`_Children` keep the best split so far of the rows on one side of each of some conditions."""

    size: int

    def __post_init__(self) -> None:
        self.values = np.full(self.size, -np.inf)
        self._choices = np.zeros((self.size, 4), dtype=int)  # feature, condition and two actions

    def offer(self, feature: int, values: np.ndarray, actions: np.ndarray) -> None:
        """Consider one feature's splits, given arrays of shape (2, root conditions, its own)."""
        totals = values[0] + values[1]
        roots = np.arange(self.size)
        best = totals.argmax(axis=1)
        is_better = totals[roots, best] > self.values
        self.values[is_better] = totals[roots, best][is_better]
        choices = np.column_stack([np.full(self.size, feature), best, *actions[:, roots, best]])
        self._choices[is_better] = choices[is_better]

    def tree(self, place: int, splits: Sequence[Splits]) -> Tree:
        """Return the best tree for one of the root's conditions."""
        feature, condition, then, otherwise = self._choices[place].tolist()
        if min(then, otherwise) < 0 or then == otherwise:
            return Leaf(max(then, otherwise, 0))
        return Split(splits[feature].conditions[condition], Leaf(then), Leaf(otherwise))
