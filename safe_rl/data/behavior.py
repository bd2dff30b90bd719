"""Which policy wrote a log."""

import dataclasses
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from safe_rl import _spaces
from safe_rl.data.episodes import Episodes
from safe_rl.policies.base import Policy
from safe_rl.policies.distributions import Distribution
from safe_rl.policies.tabular import probability_table

_AGREEMENT = 2e-4  # nats: batch size alone moves a network's log-probabilities by about 2e-5


def tag(policy: Policy) -> np.uint64:
    """The policy's fingerprint as `Episodes.behaviors` holds it."""
    return np.uint64(int(policy.fingerprint, 16))


def tables(policy: Policy) -> dict[str, np.ndarray]:
    """The policy's entry in `Episodes.behavior_tables`, if it has one."""
    table = probability_table(policy)
    return {} if table is None else {policy.fingerprint: table}


def readable(policy: Policy, data: Episodes) -> Episodes:
    """`data` with observations shaped for `policy`, or an error that says why it cannot be."""
    policy.check_spaces(data.observation_space, data.action_space)
    if data.observations is None or data.actions is None:
        raise ValueError(
            "scoring a policy needs the log's obs and action columns; add them, "
            "or give the candidate as a column of probabilities"
        )
    if policy.needs_masks and data.masks is None:
        raise ValueError("this policy uses action masks, and the log has none; log action_masks")
    observations, shape = data.observations, policy.observation_space.shape
    if isinstance(observations, np.ndarray) and shape is not None:
        flat = observations.ndim <= 2 and observations[:1].size == np.prod(shape)
        if flat and observations.shape[1:] != shape:  # as a table gives them
            data = dataclasses.replace(data, observations=observations.reshape(-1, *shape))
    if not _spaces.batched(policy.observation_space, data.observations)[1]:
        raise ValueError("the log's observations do not fit the policy; use one built for them")
    return data


def replay(policy: Policy, data: Episodes) -> Iterator[tuple[slice, Distribution]]:
    """The policy's distributions at the logged steps, a block of rows at a time."""
    data = readable(policy, data)
    for rows in policy.row_blocks(data.observations):
        yield rows, policy.at(data.view(rows, policy.memory))


def declare(data: Episodes, behavior: Any) -> Episodes:
    """Mark episodes as one policy's: a name is taken on trust, a `Policy` is checked."""
    if isinstance(behavior, str):
        name = np.frombuffer(hashlib.sha256(behavior.encode()).digest(), np.uint64)[0]
        claim = f"One policy, {behavior!r}, wrote the whole log, as declared."
        return dataclasses.replace(
            data, behaviors=np.full(len(data), name), assumptions=(*data.assumptions, claim)
        )
    if not isinstance(behavior, Policy):
        raise ValueError(f"behavior is {behavior!r}; pass a Policy, or a name for the logging one")
    if (data.behaviors == tag(behavior)).all() and not behavior._is_custom:
        return data
    scored = [(d.log_prob(data.actions[rows]), d.table()) for rows, d in replay(behavior, data)]
    log_probs = np.concatenate([log_prob for log_prob, _ in scored])
    close = np.abs(log_probs - data.log_probs) <= _AGREEMENT
    if data.prob_decimals is not None:
        gap = np.abs(np.exp(log_probs) - np.exp(data.log_probs))
        close |= (gap <= 1.001 * 10.0**-data.prob_decimals) & np.isfinite(log_probs)
    if not close.all():
        row = np.argmin(close)
        raise ValueError(
            f"these episodes are not all the incumbent's: it gives probability "
            f"{np.exp(log_probs[row]):.6g} to an action logged with "
            f"{np.exp(data.log_probs[row]):.6g}; pass its own episodes, or a numeric rho_minus"
        )
    listed = [table for _, table in scored if table is not None]
    return dataclasses.replace(
        data,
        log_probs=log_probs,
        all_log_probs=np.concatenate(listed) if listed else None,
        behaviors=np.full(len(data), tag(behavior)),
        behavior_tables=tables(behavior),
        prob_decimals=None,
    )
