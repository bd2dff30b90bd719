"""Policies that a search can move on a table's raw rows, such as a customer's country and income.

A linear policy on such features would miss thresholds and interactions. So random forests find
those in the training episodes, and the policy is linear in the forests' outputs.
"""

import dataclasses

import numpy as np

from safe_rl._cells import Cell, Table
from safe_rl.data import labelled
from safe_rl.data.episodes import Episodes
from safe_rl.data.offsets import sums_to_go
from safe_rl.data.scoring import readable
from safe_rl.policies import Policy
from safe_rl.policies.masks import Masked
from safe_rl.policies.parametric import Parametric
from safe_rl.policies.rows.encoding import Category, Encoding
from safe_rl.policies.rows.forest import Forest
from safe_rl.policies.rows.policy import RowPolicy
from safe_rl.policies.searchable import searchable
from safe_rl.search.tradeoff import as_rewards
from safe_rl.search.upcoming import UpcomingTest

# These are arbitrary limits on the time and memory that the forests take.
_MOST_ACTIONS = 200  # each leaf holds a number for every action
_MOST_ROWS = 200_000  # to fit on
_ROWS_FOR_SCALE = 5000  # on which the spread of a forest's output is measured

# These are tuned choices, which trade noise against bias.
_FEW_LEVELS = 6  # a tree can split a category this small by its flags, so it needs no scores
_SIGNIFICANCE = 3.0  # standard deviations by which a category's levels must differ to get scores
_MOST_WEIGHT = 20.0  # the cap on 1/probability, as a multiple of a uniform policy's
_PROBABILITY_FLOOR = 0.01  # added before a logarithm, for actions that a leaf has never seen


def uninformed(train: Episodes, *, table: bool, hidden: int) -> RowPolicy:
    """Return a uniform policy for the log's rows, whose encoding predicts the logged actions.

    Args:
        table: Give the policy one state for each combination of the features' values.
        hidden: The width of its hidden layer, or 0 for none.
    """
    labels = action_labels(train, None)
    train = labelled.renumbered(thinned(train), labels)
    rows = labelled.rows_of(train)
    encoding = Encoding.fitted(rows, labelled.categories_of(train))
    if table:
        cells = np.unique(encoding.joint(rows))
        if len(cells) > len(train.rewards) / 2:
            raise ValueError("few rows of the log share all their features; use 'LinearPolicy'")
        encoding = dataclasses.replace(encoding, cells=cells)
    else:
        one_hot_actions = 1.0 * (train.actions[:, None] == np.arange(len(labels)))
        encoding = _with_scores(encoding, rows, [one_hot_actions])
        forest = Forest.fitted(encoding.plain(rows), one_hot_actions)
        log_shares = np.log(one_hot_actions.mean(axis=0) + _PROBABILITY_FLOOR)
        logits = np.log(forest.values + _PROBABILITY_FLOOR) - log_shares
        forest = dataclasses.replace(forest, values=logits)
        encoding = dataclasses.replace(encoding, forests=[forest])

    n_inputs = encoding(encoding.examples(1)).shape[1]
    if hidden:
        first_layer = np.random.default_rng(0).normal(0, n_inputs**-0.5, (n_inputs, hidden))
        layers = [first_layer, np.zeros((hidden + 1, len(labels)))]
    else:
        layers = [np.zeros((n_inputs, len(labels)))]
    return RowPolicy(encoding, labels, layers)


def movable(policy: Policy, train: Episodes, upcoming: UpcomingTest) -> Parametric:
    """Return a policy that acts like `policy`, with a correction of 0 that a search can move.

    The correction is linear in forests' predictions of the advantages, one forest for each check.
    """
    if is_table(policy):
        return searchable(policy)  # a table can already express every interaction
    train = thinned(readable(policy, train))
    labels = action_labels(train, policy)
    rows = labelled.rows_of(train)
    encoding = Encoding.fitted(rows, labelled.categories_of(train))
    critic_inputs = np.column_stack([encoding.plain(rows), train.steps])
    targets_by_check = [
        _advantage_targets(as_rewards(check, train), critic_inputs, len(labels))
        for check in upcoming.checks
    ]
    encoding = with_forests(encoding, rows, targets_by_check)
    layer = np.zeros((len(labels) * len(targets_by_check) + 1, len(labels)))
    return RowPolicy(encoding, labels, [layer], policy)


def is_table(policy: Policy) -> bool:
    """Return whether a policy on rows has a state for each combination of its features' values."""
    unmasked = policy.original if isinstance(policy, Masked) else policy
    return isinstance(unmasked, RowPolicy) and unmasked.encoding.cells is not None


def with_forests(encoding: Encoding, rows: Table, targets_by_check: list[np.ndarray]) -> Encoding:
    """Return the encoding that gives a forest's predictions of each table of targets, scaled."""
    encoding = _with_scores(encoding, rows, targets_by_check)
    inputs = encoding.plain(rows)
    forests = []
    for targets in targets_by_check:
        forest = Forest.fitted(inputs, targets)
        scale = float(forest(inputs[:_ROWS_FOR_SCALE]).std()) or 1
        forests.append(dataclasses.replace(forest, values=forest.values / scale))
    return dataclasses.replace(encoding, forests=forests, forests_only=True)


def action_labels(train: Episodes, start: Policy | None) -> list[Cell]:
    """Return the actions to choose among: the starting policy's, or else the log's."""
    if start is not None and start.action_labels is None:
        first_row_table = np.asarray(start.at(train.view(slice(1), 1)).table())
        return list(range(first_row_table.shape[1]))
    own_labels = None if start is None else start.action_labels
    labels = list(own_labels or labelled.labels_of(train)[0])
    if len(labels) > _MOST_ACTIONS:
        raise ValueError(
            f"the log has {len(labels):,} distinct actions, and a policy on features chooses among "
            f"at most {_MOST_ACTIONS}; group them"
        )
    return labels


def thinned(train: Episodes) -> Episodes:
    """Return evenly spaced episodes, with at most about `_MOST_ROWS` steps in all."""
    return train[:: 1 + len(train.rewards) // _MOST_ROWS]


def _advantage_targets(train: Episodes, inputs: np.ndarray, n_actions: int) -> np.ndarray:
    """Return a number for each step and action, whose mean given the row is the advantage.

    The action taken gets the return to come, less a forest's prediction of that, over the action's
    probability. The other actions get 0. Each step's numbers are then centred.
    """
    to_come = sums_to_go(train.discounted_rewards, train.offsets)[:, None]
    residuals = to_come - Forest.fitted(inputs, to_come)(inputs)
    weights = np.minimum(np.exp(-train.log_probs), _MOST_WEIGHT * n_actions)[:, None]
    targets = residuals * weights * (train.actions[:, None] == np.arange(n_actions))
    return targets - targets.mean(axis=1, keepdims=True)


def _with_scores(encoding: Encoding, rows: Table, targets: list[np.ndarray]) -> Encoding:
    """Return the encoding with scores for each category's levels, from each table of targets."""
    features = []
    for feature in encoding.features:
        if isinstance(feature, Category):
            places = feature.places(rows)
            scores = [_level_scores(len(feature.levels), places, each) for each in targets]
            feature = dataclasses.replace(feature, scores=np.hstack(scores))
        features.append(feature)
    return dataclasses.replace(encoding, features=features)


def _level_scores(n_levels: int, places: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return each level's mean targets, shrunk by empirical Bayes (a target encoding).

    The result has no columns unless there are many levels, and they plainly differ.

    Args:
        places: Each row's level, or `n_levels` for a value that is none of them.
        targets: An array of shape (rows, columns).
    """
    no_scores = np.zeros((n_levels, 0))
    if n_levels <= _FEW_LEVELS:
        return no_scores
    noise = float(targets.var(axis=0).mean())
    if not noise:
        return no_scores

    def sum_by_level(values: np.ndarray | None) -> np.ndarray:
        return np.bincount(places, values, minlength=n_levels + 1)[:n_levels]

    counts = sum_by_level(None)[:, None]
    sums = np.column_stack([sum_by_level(column - column.mean()) for column in targets.T])
    # If the levels did not differ, this would be a χ² over its degrees of freedom, less 1.
    excess_variance = float(np.mean(sums**2 / counts)) / noise - 1
    degrees_of_freedom = n_levels * max(targets.shape[1] - 1, 1)
    if excess_variance < _SIGNIFICANCE * np.sqrt(2 / degrees_of_freedom):
        return no_scores
    means = sums / (counts + counts.mean() / excess_variance)
    return means / (2 * means.std())  # about the spread of a flag
