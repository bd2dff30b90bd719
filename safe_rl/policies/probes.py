"""Fixed inputs, on which a policy shows whether it is still the same."""

from typing import Any

import numpy as np
from gymnasium import spaces

from safe_rl import _spaces, _trees
from safe_rl.policies.acting import Actor
from safe_rl.policies.distributions import Distribution
from safe_rl.policies.point import Point
from safe_rl.policies.view import View

COUNT = 32
_AT_ONCE = 1 << 19  # numbers


def probe_inputs(policy: Actor) -> tuple[View, np.ndarray]:
    """Fixed situations and actions. Made by arithmetic, so that no library can alter them."""
    observations = _trees.map(_spread, policy.observation_space)
    width = _spaces.choices(policy.action_space)
    masks = np.ones((COUNT, width), dtype=bool) if policy.needs_masks else None
    view = policy.view_of_rows(observations, masks=masks, steps=np.arange(COUNT), rows=slice(None))
    return view, _spread(policy.action_space)


def probe(policy: Actor, *, in_one_batch: bool) -> np.ndarray:
    """The log-probabilities of those actions, from one batch if `whole`, else from several."""
    view, actions = probe_inputs(policy)
    pieces = [slice(None)] if in_one_batch else _pieces(probe_bytes(policy) // COUNT)
    return np.concatenate([_shown(policy.at(view[rows]), actions[rows]) for rows in pieces])


def _shown(distribution: Distribution, actions: np.ndarray) -> np.ndarray:
    """Any two points would give those actions the same probability, 0, so they show their own."""
    if isinstance(distribution, Point):
        return distribution.actions.astype(float).ravel()
    return distribution.log_prob(actions)


def probe_bytes(policy: Actor) -> int:
    """Roughly what the inputs and one table of their probabilities take."""
    parts = _trees.leaves(policy.observation_space)
    frame = sum(_spaces.values(p) * (p.dtype.itemsize if _is_box(p) else 8) for p in parts)
    return COUNT * (int(policy.memory) * frame + 8 * _spaces.choices(policy.action_space))


def _is_box(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box)


def _pieces(width: int) -> list[slice]:
    size = max(_AT_ONCE // max(width, 1), 1)
    return [slice(start, min(start + size, COUNT)) for start in range(0, COUNT, size)]


def _spread(space: Any) -> np.ndarray:
    width = _spaces.values(space)

    def piece(rows: slice) -> np.ndarray:
        counts = np.arange(rows.start * width + 1, rows.stop * width + 1)
        u = (counts.reshape(rows.stop - rows.start, *space.shape) ** 2 * 0.6180339887498949) % 1
        if _is_box(space):
            with np.errstate(over="ignore"):  # 1e30 is infinite in float16
                low = np.where(space.low > -1e30, space.low, np.minimum(space.high, 1) - 2.0)
                high = np.where(space.high < 1e30, space.high, low + 2.0)
            return (low + u * (high - low)).astype(space.dtype)
        size = 2 if isinstance(space, spaces.MultiBinary) else getattr(space, "nvec", None)
        return (u * (space.n if size is None else size)).astype(int) + getattr(space, "start", 0)

    return np.concatenate([piece(rows) for rows in _pieces(width)])
