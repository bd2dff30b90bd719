"""Large tables, in which most pairs of a state and an action are seldom seen."""

from typing import Any

import numpy as np
from gymnasium.spaces import Discrete
from scipy import sparse
from scipy.sparse.linalg import bicgstab

from safe_rl.data.episodes import Episodes
from safe_rl.policies.parametric import Parametric

_LARGE = 2000  # pairs
_PAIR_PRIOR, _STATE_PRIOR = 30.0, 2.0  # in visits
_NEVER = 1e-300


def states_of(policy: Parametric, inputs: Any, train: Episodes) -> np.ndarray | None:
    """Each step's state, if the policy is a large table: one-hot inputs and a single layer."""
    one_hot = sparse.issparse(inputs) and (np.diff(inputs.indptr) == 1).all()
    is_table = one_hot and len(policy.layers) == 1 and isinstance(policy.action_space, Discrete)
    fits = is_table and train.actions.max() < policy.layers[0].shape[1]
    return inputs.indices.astype(int) if fits and policy.n_parameters > _LARGE else None


def copied(policy: Parametric, train: Episodes) -> Parametric | None:
    """A large table with the logged probabilities, in place of a uniform one.

    An action that was never logged in a state stays impossible there, unless its chance is known.
    """
    near = (
        policy.neighbourhood(train.view(slice(None), 1)) if policy.n_parameters > _LARGE else None
    )
    if near is None or (states := states_of(policy, near.inputs, train)) is None:
        return None
    probs = np.zeros(policy.layers[0].shape)
    if train.all_log_probs is not None:
        np.add.at(probs, states, np.exp(train.all_log_probs))
    else:
        pairs, counts = (states, train.actions.astype(int)), np.zeros(probs.shape)
        np.add.at(probs, pairs, np.exp(train.log_probs))
        np.add.at(counts, pairs, 1)
        probs /= np.maximum(counts, 1)
    probs[~probs.any(axis=1)] = probs.sum(axis=0)
    return policy.moved(np.log(np.maximum(probs, _NEVER)).ravel())


def errors(states: np.ndarray, data: Episodes, weights: np.ndarray) -> np.ndarray:
    """Each step's temporal difference, under the state values that make them sum to 0.

    A state's value is shrunk towards the mean by a few imagined visits.
    """
    size, following = int(states.max()) + 1, np.roll(states, -1)
    carry = np.full(len(states), data.spec.gamma)
    carry[data.offsets[1:] - 1] = 0
    usual = data.rewards.mean() / (1 - carry.mean())
    visits = np.bincount(states, weights, size) + _STATE_PRIOR
    moves = sparse.csr_array((weights * carry / visits[states], (states, following)), (size, size))
    earned = (np.bincount(states, weights * data.rewards, size) + _STATE_PRIOR * usual) / visits
    values = bicgstab(sparse.eye_array(size) - moves, earned, rtol=1e-8, maxiter=2000)[0]
    return data.rewards + carry * values[following] - values[states]


def tilt(pairs: np.ndarray, size: int, errors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each pair's advantage, shrunk where it is rare. A step adds a multiple to the logits."""
    return np.bincount(pairs, weights * errors, size) / (
        np.bincount(pairs, weights, size) + _PAIR_PRIOR
    )
