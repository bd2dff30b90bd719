"""Encodings of raw features for a search, with the interactions that training episodes show."""

import dataclasses

import numpy as np

from safe_rl._cells import Cell, Table
from safe_rl.data import labelled
from safe_rl.data.behavior import readable
from safe_rl.data.episodes import Episodes
from safe_rl.policies import Policy
from safe_rl.policies.masks import Masked
from safe_rl.policies.parametric import Parametric, searchable
from safe_rl.policies.rows.encoding import Category, Encoding
from safe_rl.policies.rows.forest import Forest
from safe_rl.policies.rows.policy import RowPolicy
from safe_rl.search.goal import TestForecast
from safe_rl.search.tradeoff import as_rewards

_MOST_ACTIONS, _MOST_ROWS = 200, 200_000
_FEW_LEVELS, _SURE = 6, 3.0  # standard deviations by which levels must differ to get scores
_LARGEST_WEIGHT = 20.0


def _labels(train: Episodes, start: Policy | None) -> list[Cell]:
    if start is not None and start.action_labels is None:
        return list(range(np.asarray(start.at(train.view(slice(1), 1)).table()).shape[1]))
    labels = list((start and start.action_labels) or labelled.labels_of(train)[0])
    if len(labels) > _MOST_ACTIONS:
        raise ValueError(
            f"the log has {len(labels):,} distinct actions, and a policy on features chooses among "
            f"at most {_MOST_ACTIONS}; group them"
        )
    return labels


def _sample(train: Episodes) -> Episodes:
    return train[:: 1 + len(train.rewards) // _MOST_ROWS]


def uninformed(train: Episodes, *, table: bool, hidden: int) -> RowPolicy:
    """A uniform policy for the log's rows, whose encoding can tell which actions were logged."""
    labels = _labels(train, None)
    train = labelled.renumbered(_sample(train), labels)
    rows = labelled.rows_of(train)
    encoding = Encoding.fitted(rows, labelled.categories_of(train))
    if table:
        cells = np.unique(encoding.joint(rows))
        if len(cells) > len(train.rewards) / 2:
            raise ValueError("few rows of the log share all their features; use 'LinearPolicy'")
        encoding = dataclasses.replace(encoding, cells=cells)
    else:
        taken = 1.0 * (train.actions[:, None] == np.arange(len(labels)))
        encoding = _with_scores(encoding, rows, [taken])
        usual = Forest.fitted(encoding.plain(rows), taken)
        logits = np.log(usual.values + 0.01) - np.log(taken.mean(axis=0) + 0.01)
        encoding = dataclasses.replace(
            encoding, forests=[dataclasses.replace(usual, values=logits)]
        )
    size, rng = encoding(encoding.examples(1)).shape[1], np.random.default_rng(0)
    layers = [rng.normal(0, size**-0.5, (size, hidden))] if hidden else []
    return RowPolicy(
        encoding, labels, [*layers, np.zeros((hidden + 1 if hidden else size, len(labels)))]
    )


def movable(policy: Policy, train: Episodes, goal: TestForecast) -> Parametric:
    """A policy that acts alike, and is linear in forests' predictions of the advantages."""
    inner = policy.original if isinstance(policy, Masked) else policy
    if isinstance(inner, RowPolicy) and inner.encoding.cells is not None:
        return searchable(policy)
    train = _sample(readable(policy, train))
    labels, rows = _labels(train, policy), labelled.rows_of(train)
    encoding = Encoding.fitted(rows, labelled.categories_of(train))
    timed = np.column_stack([encoding.plain(rows), train.steps])
    gains = [_gains(as_rewards(each, train), timed, len(labels)) for each in (goal, *goal.limits)]
    encoding = _with_scores(encoding, rows, gains)
    plain, forests = encoding.plain(rows), []
    for forest in (Forest.fitted(plain, each) for each in gains):
        scale = float(forest(plain[:5000]).std()) or 1
        forests.append(dataclasses.replace(forest, values=forest.values / scale))
    encoding = dataclasses.replace(encoding, forests=forests, forests_only=True)
    layer = np.zeros((len(labels) * len(forests) + 1, len(labels)))
    return RowPolicy(encoding, labels, [layer], policy)


def _gains(train: Episodes, inputs: np.ndarray, size: int) -> np.ndarray:
    """Numbers whose means, given the row, are the actions' advantages up to a constant."""
    earned = np.cumsum(train.discounted_rewards) - train.discounted_rewards
    to_come = (earned[train.offsets[:-1]] + train.returns).repeat(train.lengths) - earned
    surprise = to_come[:, None] - Forest.fitted(inputs, to_come[:, None])(inputs)
    weights = np.minimum(np.exp(-train.log_probs), _LARGEST_WEIGHT * size)[:, None]
    gains = surprise * weights * (train.actions[:, None] == np.arange(size))
    return gains - gains.mean(axis=1, keepdims=True)


def _with_scores(encoding: Encoding, rows: Table, targets: list[np.ndarray]) -> Encoding:
    def scored(category: Category) -> Category:
        places, k = category.places(rows), len(category.levels)
        return dataclasses.replace(
            category, scores=np.hstack([_scores(k, places, x) for x in targets])
        )

    features = [scored(x) if isinstance(x, Category) else x for x in encoding.features]
    return dataclasses.replace(encoding, features=features)


def _scores(k: int, places: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The mean targets of k levels, shrunk by empirical Bayes; none unless many plainly differ."""
    counts = np.bincount(places, minlength=k + 1)[:k, None]
    if k <= _FEW_LEVELS or not (noise := float(targets.var(axis=0).mean())):
        return np.zeros((k, 0))
    sums = np.column_stack([np.bincount(places, x - x.mean(), k + 1)[:k] for x in targets.T])
    excess = float(np.mean(sums**2 / counts)) / noise - 1
    if excess < _SURE * np.sqrt(2 / (k * max(targets.shape[1] - 1, 1))):
        return np.zeros((k, 0))
    means = sums / (counts + counts.mean() / excess)
    return means / (2 * means.std())
