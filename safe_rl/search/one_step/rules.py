"""The search behind `improve("RulePolicy", ...)`. Its constants are tuned choices."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from safe_rl import _checks, _parallel
from safe_rl._cells import Cell
from safe_rl.data import labelled
from safe_rl.data.episodes import Episodes
from safe_rl.data.scoring import readable
from safe_rl.objectives.comparators import OtherPolicy
from safe_rl.policies import Policy
from safe_rl.policies.rules import RulePolicy
from safe_rl.policies.rules.tree import Leaf, Split, Tree, to_state
from safe_rl.search.base import Search
from safe_rl.search.one_step import aiming
from safe_rl.search.one_step.exhaustive import PairTables
from safe_rl.search.one_step.polishing import Polisher, merit
from safe_rl.search.one_step.scores import Scores
from safe_rl.search.one_step.splits import Splits, features_of
from safe_rl.search.proposal import Proposal
from safe_rl.search.upcoming import UpcomingTest

NAME = "RulePolicy"  # what a user passes in place of a starting policy
_DEEPEST = 4
_MOST_ACTIONS = 20
_MOST_FEATURES = 1000
_MOST_ROWS = 400_000  # to search on
_MOST_PAIRED_FEATURES = 30  # the exhaustive search's time grows with the square of this
_COARSE_BINS = 16  # of a number, in the exhaustive search
_FINE_BINS = 200  # and when its thresholds are refined
_LEAST_LEAF_SHARE = 0.005  # of the training rows
_LEAST_LEAF_ROWS = 10
_HALVINGS = 10  # in the search for each limit's price


class RuleSearch(Search):
    """A `RuleSearch` proposes the decision tree with the best doubly robust scores.

    Args:
        depth: The most questions that the rules may ask of a row.
        exploration: The share of rows that get a random action.
    """

    train_fraction = 0.5

    def __init__(self, *, depth: int = 2, exploration: float = 0.0) -> None:
        self.depth = _checks.count("depth", depth)
        if self.depth > _DEEPEST:
            raise ValueError(f"depth is {depth}; pass at most {_DEEPEST}, or use 'LinearPolicy'")
        if not 0 <= _checks.finite("exploration", exploration) < 1:
            raise ValueError(f"exploration is {exploration!r}; pass a share below 1, such as 0.1")
        self.exploration = float(exploration)

    @_parallel.one_thread()
    def propose(
        self, policy: Policy, train: Episodes, upcoming: UpcomingTest, seed: int, n_jobs: int | None
    ) -> Proposal:
        train = readable(policy, train[:: 1 + len(train) // _MOST_ROWS])
        trees = _Trees(train, upcoming, policy.action_labels or (), self.depth, self.exploration)
        if upcoming.on_limits:
            first_guess = trees.best_for(aiming.first_needs(trees.thresholds, upcoming))
        else:
            first_guess = trees.best(unlike=_action_to_beat(upcoming))
        precision = aiming.Precision.of(first_guess.policy, train, upcoming)
        return aiming.ladder(trees.best_for, first_guess, precision, trees.thresholds, upcoming)


def uniform_rules(train: Episodes) -> RulePolicy:
    """Return the policy that takes each of a log's actions evenly, if rules suit that log."""
    if train.spec.horizon > 1 or train.masks is not None:
        raise ValueError(
            "rules are searched on episodes of one step, without action masks; use 'LinearPolicy'"
        )
    if train.observations is None or train.has_densities:
        raise ValueError("rules need features= (--features), and a choice among actions")
    labels, _ = labelled.labels_of(train)
    n_features = len(labelled.rows_of(train))
    if len(labels) > _MOST_ACTIONS or n_features > _MOST_FEATURES:
        raise ValueError(
            f"the log has {len(labels):,} actions and {n_features:,} features, and rules take at "
            f"most {_MOST_ACTIONS} and {_MOST_FEATURES:,}; group them, or use 'LinearPolicy'"
        )
    return RulePolicy({"action": labels[0]}, labels, exploration=1)


def _action_to_beat(upcoming: UpcomingTest) -> Cell | None:
    """Return the action that the comparator always takes, if matching it could not pass."""
    check = upcoming.on_return
    comparator = check.plan.quantity.comparator
    if check.threshold < 0 or not isinstance(comparator, OtherPolicy):
        return None
    return comparator.given.only_action if isinstance(comparator.given, RulePolicy) else None


class _Trees:
    """`_Trees` finds the best tree for one set of training rows, with or without limits."""

    def __init__(
        self,
        train: Episodes,
        upcoming: UpcomingTest,
        labels: Sequence[Cell],
        depth: int,
        exploration: float,
    ) -> None:
        self._labels = labels
        self._depth = depth
        self._exploration = exploration
        table = labelled.rows_of(train)
        features = features_of(table, labelled.categories_of(train))
        codes = [feature.codes(_COARSE_BINS) for feature in features]
        scores = Scores.of(train, upcoming, codes, len(labels))
        self.thresholds = scores.thresholds
        total = scores.total
        self._scores = (1 - exploration) * total + exploration * total.mean(axis=2, keepdims=True)

        self._all_rows = np.arange(len(train))
        self._least_rows = max(round(_LEAST_LEAF_SHARE * len(train)), _LEAST_LEAF_ROWS)
        coarse = [feature.splits(_COARSE_BINS, total[0]) for feature in features]
        self._coarse = sorted(coarse, key=self._lack_of_promise)[:_MOST_PAIRED_FEATURES]
        fine = [feature.splits(_FINE_BINS, total[0]) for feature in features]
        self._polisher = Polisher(table, fine, self._scores, self._least_rows)
        self._tables = self._tables_of(self._all_rows) if depth > 1 else None
        self._prices = np.ones(len(self.thresholds))
        self._priced: list[Tree] = []  # the trees that were best at those prices, or near them

    def _lack_of_promise(self, splits: Splits) -> float:
        """Return minus the most that an action's advantage differs across any of some splits."""
        advantages = self._scores[0] - self._scores[0].mean(axis=1, keepdims=True)
        centred = (advantages - advantages.mean(axis=0)).T
        return -float(np.abs(splits.sums(centred, self._all_rows)).max())

    def _tables_of(self, rows: np.ndarray) -> PairTables:
        return PairTables(self._coarse, self._scores, rows, self._least_rows)

    def _at_prices(self, prices: np.ndarray) -> Tree:
        """Return the best tree at some prices, which polishing then refines."""
        if self._tables is None:
            return Leaf(int((prices @ self._scores.sum(axis=1)).argmax()))
        return self._deepened(self._tables.best_tree(prices), self._all_rows, self._depth, prices)

    def _deepened(self, tree: Tree, rows: np.ndarray, depth: int, prices: np.ndarray) -> Tree:
        """Keep the root of the best tree of depth 2, and search below it to the full depth."""
        if depth <= 2 or isinstance(tree, Leaf):
            return tree
        is_met = self._polisher.meets(tree.condition, rows)
        then, otherwise = (
            self._deepened(self._tables_of(part).best_tree(prices), part, depth - 1, prices)
            if len(part)
            else Leaf(0)
            for part in (rows[is_met], rows[~is_met])
        )
        return Split(tree.condition, then, otherwise)

    def best(self, *, unlike: Cell | None) -> aiming.Found:
        """Return the best rules without limits. If possible, they do not always take `unlike`."""
        no_needs = np.empty(0)
        polish = self._polisher.polished
        tree = polish(self._at_prices(np.ones(1)), no_needs, self._depth, may_grow=True)
        tree = self._polisher.pruned(tree, np.ones(1))
        if isinstance(tree, Leaf) and self._labels[int(tree.action)] == unlike:
            return self._found(polish(tree, no_needs, 1, may_grow=True))
        return self._found(polish(tree, no_needs, self._depth, may_grow=False))

    def best_for(self, needs: np.ndarray) -> aiming.Found:
        """Return the rules with the most return among those that meet each limit's need."""
        polisher = self._polisher
        if not self._priced:
            self._find_prices(needs)

        def its_merit(tree: Tree) -> float:
            return float(merit(polisher.values(tree), needs))

        trees = (
            polisher.polished(each, needs, self._depth, may_grow=True) for each in self._priced
        )
        tree = max(trees, key=its_merit)
        simpler = polisher.pruned(tree, self._prices)
        simpler = polisher.polished(simpler, needs, self._depth, may_grow=False)
        will_do = isinstance(simpler, Split) and (polisher.values(simpler)[1:] >= needs).all()
        if will_do and not polisher.earns_plainly_more(tree, simpler):
            tree = simpler
        return self._found(tree)

    def _find_prices(self, needs: np.ndarray) -> None:
        """Find the prices at which the best tree meets some needs, and the trees near those."""
        visited = []

        def values_at(prices: np.ndarray) -> np.ndarray:
            visited.append(self._at_prices(prices))
            return self._polisher.values(visited[-1])

        self._prices = aiming.prices_for(values_at, needs, _HALVINGS)
        # The bisection closed in from both sides, and polishing can bridge the rest.
        self._priced = list(dict.fromkeys([self._at_prices(self._prices), *visited[-3:]]))

    def _found(self, tree: Tree) -> aiming.Found:
        rules = to_state(self._with_labels(tree))
        policy = RulePolicy(rules, self._labels, exploration=self._exploration)
        actions = self._polisher.actions(tree, self._all_rows)
        return aiming.Found.of(policy, self._scores[:, self._all_rows, actions])

    def _with_labels(self, tree: Tree) -> Tree:
        if isinstance(tree, Leaf):
            return Leaf(self._labels[int(tree.action)])
        then = self._with_labels(tree.then)
        return dataclasses.replace(tree, then=then, otherwise=self._with_labels(tree.otherwise))
