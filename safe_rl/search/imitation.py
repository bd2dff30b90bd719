"""A starting policy for a log whose own policy is not at hand."""

from typing import Any

import numpy as np
from gymnasium import spaces

from safe_rl.data.behavior import readable
from safe_rl.data.episodes import Episodes
from safe_rl.data.labelled import has_features
from safe_rl.policies import LinearPolicy, MlpPolicy, TabularPolicy
from safe_rl.policies.parametric import Parametric, searchable
from safe_rl.search import rows as by_rows
from safe_rl.search import tables
from safe_rl.search.fisher import Fisher, Slopes, pieces

NAMED = {"TabularPolicy": TabularPolicy, "LinearPolicy": LinearPolicy, "MlpPolicy": MlpPolicy}
_ROUNDS, _HIDDEN = 12, 32
_SCALES = (0.1, 0.3, 1)
_MOST_STATES = 10_000  # greater whole numbers are quantities, unless a table is asked for
_MOST_IN_A_TABLE, _MOST_ACTIONS, _MOST_PAIRS = 1_000_000, 100_000, 100_000_000
_STEPS_A_PARAMETER = 20
_CLOSE = 1e-3  # the mean square of a gap in log-probability


def imitate(name: str, train: Episodes) -> Parametric:
    """A policy of the named class that acts like the logging one.

    It is fitted to the logged actions by maximum likelihood. With few steps for each parameter
    that would learn their noise, so it is then fitted to their log-probabilities by least squares.
    """
    policy = searchable(_uninformed(NAMED[name], train), masked=train.masks is not None)
    train = readable(policy, train)
    if NAMED[name] is TabularPolicy and (table := tables.copied(policy, train)) is not None:
        return table
    ones, cuts = np.ones(len(train.rewards)), pieces(policy, train)
    scarce = policy.n_parameters * _STEPS_A_PARAMETER > len(ones)

    def slopes(rows: slice) -> Slopes:
        near = policy.neighbourhood(train.view(rows, 1))
        return Slopes(near, near.at().score(train.actions[rows]))

    def gaps(steps: list[np.ndarray]) -> np.ndarray:
        """How far each step's policy falls short of the logged log-probabilities."""
        found = np.empty((len(steps), len(ones)))
        for rows in cuts:
            near = policy.neighbourhood(train.view(rows, 1))
            found[:, rows] = [near.at(step).log_prob(train.actions[rows]) for step in steps]
        return np.where(found > -np.inf, train.log_probs - found, 0)  # a forbidden action is moot

    def loss(gap: np.ndarray) -> float:
        return float(np.mean(gap**2 if scarce else gap))

    gap = gaps([np.zeros(policy.n_parameters)])[0]
    for _ in range(_ROUNDS):
        if scarce and loss(gap) < _CLOSE:
            break
        fisher = Fisher([slopes(rows) for rows in cuts])
        direction = fisher.natural_gradient(gap if scarce else ones, ones)
        steps = [direction * scale for scale in _SCALES]
        step, tried = min(zip(steps, gaps(steps), strict=True), key=lambda pair: loss(pair[1]))
        if not loss(tried) < loss(gap):
            break
        policy, gap = policy.moved(step), tried
    return policy


def _uninformed(kind: Any, train: Episodes) -> Parametric:
    """For the log's spaces. A table's are read off these episodes, and so are left open-ended."""
    if has_features(train):
        hidden = _HIDDEN * (kind is MlpPolicy)
        return by_rows.uninformed(train, table=kind is TabularPolicy, hidden=hidden)
    options: dict[str, Any] = {}
    observations, actions = train.observation_space, train.action_space
    if actions is None:
        most = _MOST_IN_A_TABLE if kind is TabularPolicy else _MOST_STATES
        observations, actions = _observed(train.observations, most), _chosen(train)
        options["open_ended"] = True
        if spaces.flatdim(observations) * spaces.flatdim(actions) > _MOST_PAIRS:
            raise ValueError(
                f"the log's observations and actions, {observations} and {actions}, make over "
                f"{_MOST_PAIRS:,} pairs; number them from 0 without gaps, or pass a policy"
            )
    if isinstance(observations, spaces.Box) and kind is not TabularPolicy:
        seen = train.observations.reshape(-1, *observations.shape)
        options |= {"input_range": (seen.min(axis=0), seen.max(axis=0)), "fourier_order": 0}
    return kind(observations, actions, **options)


def _observed(observations: Any, most: int) -> spaces.Space:
    if not isinstance(observations, np.ndarray) or observations.dtype.kind not in "biuf":
        raise ValueError(
            "building a policy from a log needs numeric obs columns; map them with columns, "
            "name columns of any kind in features, or pass a policy"
        )
    if observations.ndim == 1 and _numbered(observations, most):
        return spaces.Discrete(int(observations.max()) + 1)
    return spaces.Box(-np.inf, np.inf, observations.shape[1:] or (1,))


def _chosen(train: Episodes) -> spaces.Space:
    actions, listed = train.actions, train.masks if train.masks is not None else train.all_log_probs
    if actions is not None and _numbered(actions, _MOST_ACTIONS):
        sizes = actions.max(axis=0).astype(int) + 1
        if actions.ndim == 1:
            return spaces.Discrete(sizes if listed is None else listed.shape[1])
        if actions.ndim == 2 and train.masks is not None and sizes.sum() == train.masks.shape[1]:
            return spaces.MultiDiscrete(sizes)
    raise ValueError(
        f"building a policy from a log needs one column of actions numbered below "
        f"{_MOST_ACTIONS:,}; map them with columns and action_labels, or pass a policy"
    )


def _numbered(values: np.ndarray, most: int) -> bool:
    if values.dtype.kind not in "biuf":
        return False
    return bool(values.min() >= 0 and values.max() < most and not (values % 1).any())
