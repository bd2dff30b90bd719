"""The probe: a policy's log-probabilities on fixed inputs, which show whether it has changed.

Files store a policy's probe, and a custom policy's fingerprint hashes it. So the inputs must not
change, and they are made by arithmetic alone, which no new version of a library can alter.
"""

from typing import Any

import numpy as np
from gymnasium import spaces

from safe_rl import _spaces, _trees
from safe_rl.policies.acting import Actor
from safe_rl.policies.distributions import Distribution
from safe_rl.policies.point import PointMass
from safe_rl.policies.view import View

COUNT = 32  # how many inputs there are; an arbitrary number, which stored files depend on
# The inputs are made and scored in pieces of about this many numbers or bytes, so that images take
# little memory. The size is arbitrary.
_PIECE_SIZE = 1 << 19
# The golden ratio less 1. Its multiples by 1, 4, 9 and so on, modulo 1, spread evenly over [0, 1).
_GOLDEN = 0.6180339887498949
_INDEX_BYTES = 8  # of an int64 or a float64


def probe_inputs(policy: Actor) -> tuple[View, np.ndarray]:
    """Return the fixed situations for a policy's spaces, and one fixed action for each."""
    observations = _trees.map(_points_in, policy.observation_space)
    masks = None
    if policy.needs_masks:
        masks = np.ones((COUNT, _spaces.choices(policy.action_space)), dtype=bool)
    view = policy.view_of_rows(observations, masks=masks, steps=np.arange(COUNT), rows=slice(None))
    return view, _points_in(policy.action_space)


def probe(policy: Actor, *, in_one_batch: bool) -> np.ndarray:
    """Return a policy's log-probabilities of the fixed actions in the fixed situations."""
    view, actions = probe_inputs(policy)
    pieces = [slice(None)] if in_one_batch else _pieces(probe_bytes(policy) // COUNT)
    return np.concatenate([_answers(policy.at(view[rows]), actions[rows]) for rows in pieces])


def probe_bytes(policy: Actor) -> int:
    """Return roughly the memory that the inputs and one table of their probabilities take."""
    frame_bytes = 0
    for part in _trees.leaves(policy.observation_space):
        item_bytes = part.dtype.itemsize if _is_box(part) else _INDEX_BYTES
        frame_bytes += _spaces.values(part) * item_bytes
    table_bytes = _INDEX_BYTES * _spaces.choices(policy.action_space)
    return COUNT * (int(policy.memory) * frame_bytes + table_bytes)


def _answers(distribution: Distribution, actions: np.ndarray) -> np.ndarray:
    """Return the log-probabilities of `actions`, or a point mass's own actions.

    Every point mass gives the fixed actions the probability 0, which would tell none apart.
    """
    if isinstance(distribution, PointMass):
        return distribution.actions.astype(float).ravel()
    return distribution.log_prob(actions)


def _is_box(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box)


def _pieces(row_size: int) -> list[slice]:
    rows = max(_PIECE_SIZE // max(row_size, 1), 1)
    return [slice(start, min(start + rows, COUNT)) for start in range(0, COUNT, rows)]


def _points_in(space: Any) -> np.ndarray:
    """Return `COUNT` fixed points, spread over a space that is neither a Dict nor a Tuple."""
    width = _spaces.values(space)
    pieces = []
    for rows in _pieces(width):
        counts = np.arange(rows.start * width + 1, rows.stop * width + 1)
        counts = counts.reshape(rows.stop - rows.start, *space.shape)
        pieces.append(_scaled_into(space, (counts**2 * _GOLDEN) % 1))
    return np.concatenate(pieces)


def _scaled_into(space: Any, fractions: np.ndarray) -> np.ndarray:
    """Return the points of a space that lie at some fractions of its range."""
    if _is_box(space):
        # A dimension without both limits gets a range of width 2, which is [−1, 1] if it has none.
        with np.errstate(over="ignore"):  # UNBOUNDED is infinite in float16
            has_low = space.low > -_spaces.UNBOUNDED
            has_high = space.high < _spaces.UNBOUNDED
            low = np.where(has_low, space.low, np.minimum(space.high, 1) - 2.0)
            high = np.where(has_high, space.high, low + 2.0)
        return (low + fractions * (high - low)).astype(space.dtype)
    if isinstance(space, spaces.MultiBinary):
        return (fractions * 2).astype(int)
    sizes = space.nvec if isinstance(space, spaces.MultiDiscrete) else space.n
    return (fractions * sizes).astype(int) + space.start
