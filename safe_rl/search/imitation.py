"""A starting policy for a log whose behaviour policy is not at hand."""

from typing import Any

import numpy as np
from gymnasium import spaces

from safe_rl.data.episodes import Episodes
from safe_rl.data.labelled import has_features
from safe_rl.data.scoring import readable
from safe_rl.policies import LinearPolicy, MlpPolicy, TabularPolicy
from safe_rl.policies.parametric import Parametric
from safe_rl.policies.searchable import searchable
from safe_rl.search import rows as raw_rows
from safe_rl.search import tables
from safe_rl.search.fisher import Fisher, ScoreMatrix, pieces

# The classes that a user may name in place of a starting policy.
NAMED = {"TabularPolicy": TabularPolicy, "LinearPolicy": LinearPolicy, "MlpPolicy": MlpPolicy}

# These are tuned choices. A closer fit costs time, and leaves the test less noisy weights.
_ROUNDS = 12  # of natural-gradient steps
_STEP_SCALES = (0.1, 0.3, 1)  # the line search of each round
_CLOSE_ENOUGH = 1e-3  # the mean squared gap in log-probability: about 3% in probability
_STEPS_PER_PARAMETER = 20  # with fewer, maximum likelihood would learn the actions' noise
_HIDDEN_UNITS = 32  # of an "MlpPolicy" on raw features

# These are arbitrary limits. They keep a column of ids or amounts from becoming a huge table.
_MOST_STATES = 10_000  # greater whole numbers are taken for quantities
_MOST_STATES_IN_A_TABLE = 1_000_000  # the same, when the user asks for a "TabularPolicy"
_MOST_ACTIONS = 100_000
_MOST_PAIRS = 100_000_000  # of an input and an action: 800 MB of weights


def imitate(name: str, train: Episodes) -> Parametric:
    """Return a policy of the named class that acts like the behaviour policy.

    The policy is fitted to the logged actions by maximum likelihood. With few steps for each
    parameter that would learn their noise, so it is then fitted to their logged log-probabilities
    by least squares.
    """
    policy = searchable(_uninformed(NAMED[name], train), masked=train.masks is not None)
    train = readable(policy, train)
    if NAMED[name] is TabularPolicy:
        table = tables.copied(policy, train)
        if table is not None:
            return table

    ones = np.ones(len(train.rewards))
    by_least_squares = policy.n_parameters * _STEPS_PER_PARAMETER > len(train.rewards)

    def loss(gap: np.ndarray) -> float:
        return float(np.mean(gap**2 if by_least_squares else gap))

    gap = _gaps(policy, [np.zeros(policy.n_parameters)], train)[0]
    for _ in range(_ROUNDS):
        if by_least_squares and loss(gap) < _CLOSE_ENOUGH:
            break
        direction = _fisher(policy, train).natural_gradient(gap if by_least_squares else ones, ones)
        steps = [direction * scale for scale in _STEP_SCALES]
        gaps = _gaps(policy, steps, train)
        best = min(range(len(steps)), key=lambda index: loss(gaps[index]))
        if not loss(gaps[best]) < loss(gap):
            break
        policy = policy.moved(steps[best])
        gap = gaps[best]
    return policy


def _fisher(policy: Parametric, train: Episodes) -> Fisher:
    slopes = []
    for rows in pieces(policy, train):
        near = policy.neighbourhood(train.view(rows, 1))
        slopes.append(ScoreMatrix(near, near.at().score(train.actions[rows])))
    return Fisher(slopes)


def _gaps(policy: Parametric, steps: list[np.ndarray], train: Episodes) -> np.ndarray:
    """Return the logged log-probabilities less the policy's, with a row for each of `steps`."""
    log_probs = np.empty((len(steps), len(train.rewards)))
    for rows in pieces(policy, train):
        near = policy.neighbourhood(train.view(rows, 1))
        log_probs[:, rows] = [near.at(step).log_prob(train.actions[rows]) for step in steps]
    is_possible = log_probs > -np.inf  # no move can help an action that a mask forbids
    return np.where(is_possible, train.log_probs - log_probs, 0)


def _uninformed(kind: Any, train: Episodes) -> Parametric:
    """Return an untrained policy of the class `kind`, for the log's spaces."""
    if has_features(train):
        hidden = _HIDDEN_UNITS if kind is MlpPolicy else 0
        return raw_rows.uninformed(train, table=kind is TabularPolicy, hidden=hidden)

    options: dict[str, Any] = {}
    observation_space = train.observation_space
    action_space = train.action_space
    if action_space is None:
        # A table declares no spaces. The test episodes may hold values that these ones do not.
        options["open_ended"] = True
        most_states = _MOST_STATES_IN_A_TABLE if kind is TabularPolicy else _MOST_STATES
        observation_space = _observation_space(train.observations, most_states)
        action_space = _action_space(train)
        if spaces.flatdim(observation_space) * spaces.flatdim(action_space) > _MOST_PAIRS:
            raise ValueError(
                f"the log's observations and actions, {observation_space} and {action_space}, make "
                f"over {_MOST_PAIRS:,} pairs; number them from 0 without gaps, or pass a policy"
            )
    if isinstance(observation_space, spaces.Box) and kind is not TabularPolicy:
        seen = train.observations.reshape(-1, *observation_space.shape)
        options["input_range"] = (seen.min(axis=0), seen.max(axis=0))
        options["fourier_order"] = 0
    return kind(observation_space, action_space, **options)


def _observation_space(observations: Any, most_states: int) -> spaces.Space:
    """Return a space for a table's observations: numbered states, or else real numbers."""
    if not isinstance(observations, np.ndarray) or observations.dtype.kind not in "biuf":
        raise ValueError(
            "building a policy from a log needs numeric obs columns; map them with columns, "
            "name columns of any kind in features, or pass a policy"
        )
    if observations.ndim == 1 and _are_whole_numbers_below(most_states, observations):
        return spaces.Discrete(int(observations.max()) + 1)
    return spaces.Box(-np.inf, np.inf, observations.shape[1:] or (1,))


def _action_space(train: Episodes) -> spaces.Space:
    """Return a space for a table's actions, which must be numbered."""
    actions = train.actions
    if actions is not None and _are_whole_numbers_below(_MOST_ACTIONS, actions):
        sizes = actions.max(axis=0).astype(int) + 1
        if actions.ndim == 1:
            # Masks and full probabilities have a column even for an action that was never taken.
            by_action = train.masks if train.masks is not None else train.all_log_probs
            return spaces.Discrete(sizes if by_action is None else by_action.shape[1])
        if actions.ndim == 2 and train.masks is not None and sizes.sum() == train.masks.shape[1]:
            return spaces.MultiDiscrete(sizes)
    raise ValueError(
        f"building a policy from a log needs one column of actions numbered below "
        f"{_MOST_ACTIONS:,}; map them with columns and action_labels, or pass a policy"
    )


def _are_whole_numbers_below(limit: int, values: np.ndarray) -> bool:
    if values.dtype.kind not in "biuf":
        return False
    return bool(values.min() >= 0 and values.max() < limit and not (values % 1).any())
