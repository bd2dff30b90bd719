"""Scoring a policy on a log: computing its distribution over actions at each logged step.

A log that was read from a table has no spaces, and may number its actions in its own way. So the
log is first checked against the policy, and reshaped into what the policy reads.
"""

import dataclasses
from collections.abc import Iterator
from typing import TypeVar

import numpy as np
from gymnasium import spaces

from safe_rl import _cells, _spaces
from safe_rl.data import labelled
from safe_rl.data.ragged import Ragged
from safe_rl.policies import point
from safe_rl.policies.base import Policy
from safe_rl.policies.distributions import Distribution
from safe_rl.policies.view import View

Data = TypeVar("Data", bound=Ragged)

# The way out of every error about an action that was clipped to its Box.
RESCORE = (
    "Log the clipped action with the chance of all the draws that are clipped to it, which the "
    "logging policy's act() and log_prob() give (see from_sb3), and declare clipped='mass' "
    "(--clipped mass) or pass that policy as behavior="
)
INSIDE, ON_EDGE, OUTSIDE = -1, 0, 1  # the values that `place_in_box` returns


def replay(policy: Policy, data: Ragged) -> Iterator[tuple[slice, Distribution]]:
    """Yield the policy's distributions at the logged steps, one block of rows at a time."""
    data = readable(policy, data)
    for rows in policy.row_blocks(data.observations):
        yield rows, policy.at(view(policy, data, rows))


def view(policy: Policy, data: Ragged, rows: slice = slice(None)) -> View:
    """Return what the policy sees at some logged steps, with any recurrent state replayed."""
    steps = data.steps if policy.traits.has_state else None
    return policy.view_of_rows(data.observations, masks=data.masks, steps=steps, rows=rows)


def readable(policy: Policy, data: Data) -> Data:
    """Return the episodes with their observations and actions in the form that `policy` reads.

    Raises:
        ValueError: If the policy cannot be scored on these episodes.
    """
    _check_can_score(policy, data)
    if policy.action_labels is not None:
        data = labelled.renumbered(data, policy.action_labels)
    if isinstance(policy.observation_space, _cells.Rows):
        if labelled.has_features(data):
            return data
        return labelled.reshaped(data, observations=labelled.rows_of(data))

    shape = policy.observation_space.shape
    if shape is not None:
        data = _with_observations_of_shape(data, shape)
    _, is_batch = _spaces.batched(policy.observation_space, data.observations)
    if not is_batch:
        raise ValueError("the log's observations do not fit the policy; use one built for them")
    return data


def place_in_box(space: spaces.Space, actions: np.ndarray) -> np.ndarray:
    """Return `INSIDE`, `ON_EDGE` or `OUTSIDE` for each action.

    Every action counts as inside if the space is not a Box, or if the actions do not fit the Box.
    """
    is_numeric = actions.dtype.kind in "biuf"
    if not (isinstance(space, spaces.Box) and is_numeric and actions[:1].size == space.low.size):
        return np.full(len(actions), INSIDE)
    # A float32 action on an edge equals that edge only when both are compared as float32.
    values = actions.reshape(len(actions), -1).astype(np.float32)
    low = space.low.ravel().astype(np.float32)
    high = space.high.ravel().astype(np.float32)
    overshoot = np.maximum(low - values, values - high).max(axis=1)
    return np.sign(overshoot)


def _check_can_score(policy: Policy, data: Ragged) -> None:
    """Refuse a log that lacks what the policy needs, or would give false importance weights."""
    policy.check_spaces(data.observation_space, data.action_space)
    behavior_is_deterministic = np.isclose(data.log_probs.max(initial=0), point.LOG_DENSITY)
    if policy.traits.is_point_mass or behavior_is_deterministic:
        raise ValueError(point.REFUSAL)
    if data.observations is None or data.actions is None:
        raise ValueError(
            "scoring a policy needs the log's obs and action columns; add them, "
            "or give the candidate as a column of probabilities"
        )
    if policy.needs_masks and data.masks is None:
        raise ValueError("this policy uses action masks, and the log has none; log action_masks")
    # Episodes from `collect` have an action space and score edges by mass. They need no more.
    if data.action_space is None or data.clipped != "mass":
        _check_edges(policy.action_space, data)
        _check_masks(policy.action_space, data)


def _with_observations_of_shape(data: Data, shape: tuple[int, ...]) -> Data:
    """Return the episodes with each observation as an array of that shape, where it can be one."""
    if labelled.has_features(data):
        stacked = np.column_stack(list(labelled.rows_of(data).values()))
        data = labelled.reshaped(data, observations=stacked)
    observations = data.observations
    if not isinstance(observations, np.ndarray):
        return data
    if _cells.is_text(observations):
        raise ValueError(
            "the log's observations are text, and a policy reads numbers; number the "
            "categories, or say how numbers are written with decimal and thousands"
        )
    # A table gives each observation as one flat row.
    is_flat = observations.ndim <= 2 and observations[:1].size == np.prod(shape)
    if is_flat and observations.shape[1:] != shape:
        return dataclasses.replace(data, observations=observations.reshape(-1, *shape))
    return data


def _check_edges(space: spaces.Space, data: Ragged) -> None:
    """Refuse actions outside a Box, and actions on its edge that may have been scored by density.

    A policy scores an action on an edge by its probability mass. Dividing that by a logged density
    would give a false importance weight.
    """
    if not isinstance(space, spaces.Box):
        return
    places = place_in_box(space, data.actions)
    box = _spaces.one_line(space)
    if (places == OUTSIDE).any():
        raise ValueError(
            f"the logged action {data.actions[places.argmax()]} lies outside {box}, as a raw draw "
            f"may, and clipping it alone would leave its probability wrong. {RESCORE}"
        )
    if data.clipped != "mass" and (places == ON_EDGE).any():
        has = "has" if data.clipped else "may have"
        raise ValueError(
            f"the logged action {data.actions[places.argmax()]} lies on an edge of {box}, and "
            f"{has} the raw draw's density, as SB3 gives it, which would cause false passes. "
            f"{RESCORE}"
        )


def _check_masks(space: spaces.Space, data: Ragged) -> None:
    """Refuse an action of several choices that its own logged mask forbids.

    The masks of the choices lie side by side in one row. Only an action space says where each
    choice's mask begins, so this could not be checked when the log was read.
    """
    if data.masks is None or not isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary):
        return
    sizes = np.broadcast_to(getattr(space, "nvec", 2), space.shape).ravel()
    if data.actions[:1].size != len(sizes) or data.masks[:1].size != sizes.sum():
        return
    chosen = _spaces.indices(data.actions.reshape(-1, len(sizes)), sizes, "action")
    masks = data.masks.reshape(len(chosen), -1)
    mask_columns = chosen + np.cumsum(sizes) - sizes
    allowed = np.take_along_axis(masks, mask_columns, axis=1).all(axis=1)
    if not allowed.all():
        raise ValueError(
            f"the logged action {chosen[allowed.argmin()]} is forbidden by its own mask; "
            "log the mask that the policy was given, with 1 for an allowed action"
        )
