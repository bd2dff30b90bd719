"""Searching a large tabular policy, where most pairs of a state and an action are seldom seen.

Such pairs are too rare for the natural gradient. The direction is instead each pair's mean temporal
difference, shrunk towards 0.
"""

from typing import Any

import numpy as np
from gymnasium.spaces import Discrete
from scipy import sparse
from scipy.sparse.linalg import bicgstab

from safe_rl.data.episodes import Episodes
from safe_rl.policies.parametric import Parametric
from safe_rl.search.critic import discounts_to_next

# A table with more pairs than this counts as large. The line is arbitrary: ICU-Sepsis, which this
# method was made for, has 17,900 pairs, and the gridworlds have under a hundred.
_LARGE = 2000
# Imagined visits that shrink a pair's advantage, and a state's value. More of them give less noise
# and more bias. The first was chosen on ICU-Sepsis, and the second is arbitrary.
_PAIR_PRIOR = 30.0
_STATE_PRIOR = 2.0
_NEVER = 1e-300  # stands for a probability of 0, whose logit would not be finite


def states_of(policy: Parametric, inputs: Any, train: Episodes) -> np.ndarray | None:
    """Return each step's state if the policy is a large table, and otherwise None.

    A table is a policy with one-hot inputs, a single layer and a `Discrete` action.
    """
    if not sparse.issparse(inputs) or not (np.diff(inputs.indptr) == 1).all():
        return None
    if len(policy.layers) != 1 or not isinstance(policy.action_space, Discrete):
        return None
    has_every_action = train.actions.max() < policy.layers[0].shape[1]
    if not has_every_action or policy.n_parameters <= _LARGE:
        return None
    return inputs.indices.astype(int)


def copied(policy: Parametric, train: Episodes) -> Parametric | None:
    """Give a uniform large table the logged probabilities. Return None for any other policy.

    An action that was never logged in a state stays impossible there, unless its chance is known.
    """
    if policy.n_parameters <= _LARGE:
        return None
    inputs = policy.neighbourhood(train.view(slice(None), 1)).inputs
    states = states_of(policy, inputs, train)
    if states is None:
        return None
    probs = np.zeros(policy.layers[0].shape)
    if train.all_log_probs is not None:
        np.add.at(probs, states, np.exp(train.all_log_probs))
    else:
        pairs = (states, train.actions.astype(int))
        counts = np.zeros(probs.shape)
        np.add.at(probs, pairs, np.exp(train.log_probs))
        np.add.at(counts, pairs, 1)
        probs /= np.maximum(counts, 1)
    is_unseen = ~probs.any(axis=1)
    probs[is_unseen] = probs.sum(axis=0)  # such a state acts as the others do on average
    return policy.moved(np.log(np.maximum(probs, _NEVER)).ravel())


def errors(states: np.ndarray, data: Episodes, weights: np.ndarray) -> np.ndarray:
    """Return each step's temporal difference, under the state values that make them sum to 0.

    Those values solve V = r + γPV, for the rewards r and transitions P that the log shows. A few
    imagined visits shrink each state's value towards the mean.
    """
    n_states = int(states.max()) + 1
    next_states = np.roll(states, -1)
    discounts = discounts_to_next(data)
    mean_value = data.rewards.mean() / (1 - discounts.mean())

    visits = np.bincount(states, weights, n_states) + _STATE_PRIOR
    shares = weights * discounts / visits[states]
    transitions = sparse.csr_array((shares, (states, next_states)), (n_states, n_states))
    earned = np.bincount(states, weights * data.rewards, n_states)
    rewards = (earned + _STATE_PRIOR * mean_value) / visits
    values, _ = bicgstab(sparse.eye_array(n_states) - transitions, rewards, rtol=1e-8, maxiter=2000)
    return data.rewards + discounts * values[next_states] - values[states]


def tilt(pairs: np.ndarray, size: int, errors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each pair's advantage, shrunk where it is rare. A step adds a multiple to the logits.

    Args:
        pairs: The number of each step's pair of a state and an action.
        size: How many pairs the table has.
        errors: Each step's temporal difference.
        weights: Each step's importance ratio.
    """
    totals = np.bincount(pairs, weights * errors, size)
    visits = np.bincount(pairs, weights, size)
    return totals / (visits + _PAIR_PRIOR)
