"""A policy on a log: whether it can be scored there, and whether it wrote it."""

import dataclasses
import hashlib
from collections.abc import Iterator
from typing import TypeVar

import numpy as np
from gymnasium import spaces

from safe_rl import _cells, _spaces
from safe_rl.data import labelled
from safe_rl.data.ragged import Ragged
from safe_rl.policies import point
from safe_rl.policies.base import Policy
from safe_rl.policies.distributions import Distribution, listed
from safe_rl.policies.tabular import probability_table
from safe_rl.policies.view import View

Data = TypeVar("Data", bound=Ragged)
_AGREEMENT = 2e-4  # nats: batch size alone moves a network's log-probabilities by about 2e-5
RESCORE = (
    "Log the clipped action with the chance of all the draws that are clipped to it, which the "
    "logging policy's act() and log_prob() give (see from_sb3), and declare clipped='mass' "
    "(--clipped mass) or pass that policy as behavior="
)


def tag(policy: Policy) -> np.uint64:
    """The policy's fingerprint as `Episodes.behaviors` holds it."""
    return np.uint64(int(policy.fingerprint, 16))


def tables(policy: Policy) -> dict[str, np.ndarray]:
    """The policy's entry in `Episodes.behavior_tables`, if it has one."""
    table = probability_table(policy)
    return {} if table is None else {policy.fingerprint: table}


def readable(policy: Policy, data: Data) -> Data:
    """`data` with observations shaped for `policy`, or an error that says why it cannot be."""
    policy.check_spaces(data.observation_space, data.action_space)
    if policy._is_a_point or np.isclose(data.log_probs.max(initial=0), point.LOG_DENSITY):
        raise ValueError(point.REFUSAL)
    if data.observations is None or data.actions is None:
        raise ValueError(
            "scoring a policy needs the log's obs and action columns; add them, "
            "or give the candidate as a column of probabilities"
        )
    if policy.needs_masks and data.masks is None:
        raise ValueError("this policy uses action masks, and the log has none; log action_masks")
    if data.action_space is None or data.clipped != "mass":
        _check_edges(policy.action_space, data)
        _check_masks(policy.action_space, data)
    if policy.action_labels is not None:
        data = labelled.renumbered(data, policy.action_labels)
    if isinstance(policy.observation_space, _cells.Rows):
        is_named = labelled.has_features(data)
        return data if is_named else dataclasses.replace(data, observations=labelled.rows_of(data))
    observations, shape = data.observations, policy.observation_space.shape
    if labelled.has_features(data) and shape is not None:
        observations = np.column_stack(list(labelled.rows_of(data).values()))
        data = dataclasses.replace(data, observations=observations)
    if isinstance(observations, np.ndarray) and shape is not None:
        if _cells.is_text(observations):
            raise ValueError(
                "the log's observations are text, and a policy reads numbers; number the "
                "categories, or say how numbers are written with decimal and thousands"
            )
        flat = observations.ndim <= 2 and observations[:1].size == np.prod(shape)
        if flat and observations.shape[1:] != shape:  # as a table gives them
            data = dataclasses.replace(data, observations=observations.reshape(-1, *shape))
    if not _spaces.batched(policy.observation_space, data.observations)[1]:
        raise ValueError("the log's observations do not fit the policy; use one built for them")
    return data


def _beyond(space: spaces.Space, actions: np.ndarray) -> np.ndarray:
    """For each step, 1 if its action lies outside a Box, 0 if on an edge, and otherwise −1."""
    numeric = actions.dtype.kind in "biuf"
    if not (isinstance(space, spaces.Box) and numeric and actions[:1].size == space.low.size):
        return np.full(len(actions), -1)
    values = actions.reshape(len(actions), -1).astype(np.float32)
    low, high = (limit.ravel().astype(np.float32) for limit in (space.low, space.high))
    return np.sign(np.maximum(low - values, values - high).max(axis=1))


def _check_edges(space: spaces.Space, data: Ragged) -> None:
    """A policy scores an edge by its mass, so a density in the log would give a false ratio."""
    if not isinstance(space, spaces.Box):
        return
    beyond, box = _beyond(space, data.actions), _spaces.one_line(space)
    if (beyond > 0).any():
        raise ValueError(
            f"the logged action {data.actions[beyond.argmax()]} lies outside {box}, as a raw draw "
            f"may, and clipping it alone would leave its probability wrong. {RESCORE}"
        )
    if data.clipped != "mass" and (beyond == 0).any():
        how = "has the raw draw's density" if data.clipped else "may have the raw draw's density"
        raise ValueError(
            f"the logged action {data.actions[beyond.argmax()]} lies on an edge of {box}, and "
            f"{how}, as SB3 gives it, which would cause false passes. {RESCORE}"
        )


def _check_masks(space: spaces.Space, data: Ragged) -> None:
    """Masks of several choices lie side by side, so only a space can say which is whose."""
    if data.masks is None or not isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary):
        return
    sizes = np.broadcast_to(getattr(space, "nvec", 2), space.shape).ravel()
    if data.actions[:1].size == len(sizes) and data.masks[:1].size == sizes.sum():
        chosen = _spaces.indices(data.actions.reshape(-1, len(sizes)), sizes, "action")
        masks = data.masks.reshape(len(chosen), -1)
        allowed = np.take_along_axis(masks, chosen + np.cumsum(sizes) - sizes, axis=1).all(axis=1)
        if not allowed.all():
            raise ValueError(
                f"the logged action {chosen[allowed.argmin()]} is forbidden by its own mask; "
                "log the mask that the policy was given, with 1 for an allowed action"
            )


def replay(policy: Policy, data: Ragged) -> Iterator[tuple[slice, Distribution]]:
    """The policy's distributions at the logged steps, a block of rows at a time."""
    data = readable(policy, data)
    for rows in policy.row_blocks(data.observations):
        yield rows, policy.at(view(policy, data, rows))


def view(policy: Policy, data: Ragged, rows: slice = slice(None)) -> View:
    """What the policy sees at some logged steps, with any recurrent state replayed."""
    steps = data.steps if policy._has_state else None
    return policy._replaying(data.observations, data.masks, steps, rows)


def is_own_point(policy: Policy | str, data: Ragged) -> bool:
    """Whether a deterministic continuous policy wrote the log, which then tests that one alone."""
    is_point = isinstance(policy, Policy) and policy._is_a_point
    return is_point and bool((data.behaviors == tag(policy)).all())  # type: ignore[arg-type]


def declare(data: Data, behavior: Policy | str) -> Data:
    """Mark episodes as one policy's: a name is taken on trust, a `Policy` is checked."""
    if isinstance(behavior, str):
        name = np.frombuffer(hashlib.sha256(behavior.encode()).digest(), np.uint64)[0]
        claim = f"One policy, {behavior!r}, wrote the whole log, as declared."
        return dataclasses.replace(
            data, behaviors=np.full(len(data), name), assumptions=(*data.assumptions, claim)
        )
    if not isinstance(behavior, Policy):
        raise ValueError(f"behavior is {behavior!r}; pass a Policy, or a name for the logging one")
    if isinstance(behavior.action_space, spaces.Box) and data.clipped is None:
        data = dataclasses.replace(data, clipped="mass")  # the comparison below bears it out
    elif (data.behaviors == tag(behavior)).all() and not behavior._is_custom:
        return data
    if behavior.action_labels is not None:
        data = labelled.renumbered(data, behavior.action_labels)
    scored = [(d.log_prob(data.actions[rows]), listed(d)) for rows, d in replay(behavior, data)]
    log_probs = np.concatenate([log_prob for log_prob, _ in scored])
    _check_agreement(behavior, log_probs, data)
    blocks = [table for _, table in scored if table is not None]
    return dataclasses.replace(
        data,
        log_probs=log_probs,
        all_log_probs=np.concatenate(blocks) if blocks else None,
        behaviors=np.full(len(data), tag(behavior)),
        behavior_tables=tables(behavior),
        prob_decimals=None,
    )


def _check_agreement(behavior: Policy, log_probs: np.ndarray, data: Ragged) -> None:
    close = np.abs(log_probs - data.log_probs) <= _AGREEMENT
    if data.prob_decimals is not None:
        gap = np.abs(np.exp(log_probs) - np.exp(data.log_probs))
        close |= (gap <= 1.001 * 10.0**-data.prob_decimals) & np.isfinite(log_probs)
    if close.all():
        return
    row = np.argmin(close)
    found = (
        f"it gives probability {np.exp(log_probs[row]):.6g} to an action logged with "
        f"{np.exp(data.log_probs[row]):.6g}"
    )
    if (_beyond(behavior.action_space, data.actions[~close]) == 0).all():
        raise ValueError(
            f"the log's policy scores an edge of the Box otherwise: {found}. {RESCORE}"
        )
    raise ValueError(
        f"these episodes are not all the incumbent's: {found}; "
        "pass its own episodes, or a numeric rho_minus"
    )
