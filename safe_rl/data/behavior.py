"""The behaviour policy of a log: recording which policy wrote the log, and checking that it did."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from gymnasium import spaces

from safe_rl import _cells
from safe_rl._cells import Cell
from safe_rl.data import labelled
from safe_rl.data.ragged import Ragged
from safe_rl.data.scoring import ON_EDGE, RESCORE, place_in_box, replay
from safe_rl.policies.base import Policy
from safe_rl.policies.distributions import listed
from safe_rl.policies.tabular import probability_table

Data = TypeVar("Data", bound=Ragged)

# A recomputed log-probability may differ from the logged one by this many nats. A change of batch
# size alone moves a network's log-probabilities by about 2e-5.
_TOLERANCE = 2e-4


def tag(policy: Policy) -> np.uint64:
    """Return the policy's fingerprint as the number that `Episodes.behaviors` holds."""
    return np.uint64(int(policy.fingerprint, 16))


def tables(policy: Policy) -> dict[str, np.ndarray]:
    """Return the `Episodes.behavior_tables` of a policy's episodes: empty unless it is tabular."""
    table = probability_table(policy)
    return {} if table is None else {policy.fingerprint: table}


def is_deterministic_behavior(policy: Policy | str, data: Ragged) -> bool:
    """Return whether `policy` is deterministic, has continuous actions, and wrote the whole log.

    Such a log shows no other action, so it can test that one policy and no other.
    """
    if not (isinstance(policy, Policy) and policy.traits.is_point_mass):
        return False
    return bool((data.behaviors == tag(policy)).all())


def declare(data: Data, behavior: Policy | str) -> Data:
    """Return the episodes, marked as all written by one behaviour policy.

    A name is taken on trust, and the result states that assumption. A `Policy` must reproduce the
    logged probabilities, and its own unrounded probabilities then replace them.
    """
    if isinstance(behavior, str):
        return _declare_by_name(data, behavior)
    if not isinstance(behavior, Policy):
        raise ValueError(f"behavior is {behavior!r}; pass a Policy, or a name for the logging one")
    if isinstance(behavior.action_space, spaces.Box) and data.clipped is None:
        # If the log scored its edges in another way, the comparison below will show it.
        data = dataclasses.replace(data, clipped="mass")
    elif (data.behaviors == tag(behavior)).all() and not behavior.traits.is_custom:
        return data  # our own policies are immutable, so an equal fingerprint is proof enough
    labels = behavior.action_labels
    log_probs, all_log_probs = _recomputed(
        behavior, data if labels is None else labelled.renumbered(data, labels)
    )
    if labels is not None:
        order = _order_of_actions(data, labels)
        data = labelled.renumbered(data, order)
        if all_log_probs is not None:  # the place −1 is that of an action which the policy lacks
            padded = np.pad(all_log_probs, ((0, 0), (0, 1)), constant_values=-np.inf)
            all_log_probs = padded[:, _cells.places(order, labels)]
    _check_agreement(behavior, log_probs, data)
    return dataclasses.replace(
        data,
        log_probs=log_probs,
        all_log_probs=all_log_probs,
        behaviors=np.full(len(data), tag(behavior)),
        behavior_tables=tables(behavior),
        prob_decimals=None,
        unscored=None,
    )


def _order_of_actions(data: Ragged, labels: Sequence[Cell]) -> list[Cell]:
    """Return the actions in the log's own order if it has one, and otherwise in the policy's.

    Columns such as `new_0`, and policies without labels, go by the numbers that the log gives.
    """
    logged, _ = labelled.labels_of(data)
    if data.action_labels is None and data.all_log_probs is None and data.masks is None:
        are_numbers = -1 not in _cells.places(range(len(labels)), labels)
        logged = list(range(len(labels))) if are_numbers else []
    places = _cells.places(labels, logged)
    return [*logged, *(label for label, place in zip(labels, places, strict=True) if place < 0)]


def reproduced_by(policy: Policy, data: Ragged) -> np.ndarray:
    """Flag each episode in which the policy gives every action its logged probability."""
    if isinstance(policy.action_space, spaces.Box) and data.clipped is None:
        data = dataclasses.replace(data, clipped="mass")
    if policy.action_labels is not None:
        data = labelled.renumbered(data, policy.action_labels)
    log_probs, _ = _recomputed(policy, data)
    return np.logical_and.reduceat(_agrees(log_probs, data), data.offsets[:-1])


def _declare_by_name(data: Data, name: str) -> Data:
    """Mark the episodes with a hash of the name, in place of a policy's fingerprint."""
    hashed_name = np.frombuffer(hashlib.sha256(name.encode()).digest(), np.uint64)[0]
    assumption = f"One policy, {name!r}, wrote the whole log, as declared."
    return dataclasses.replace(
        data,
        behaviors=np.full(len(data), hashed_name),
        assumptions=(*data.assumptions, assumption),
    )


def _recomputed(behavior: Policy, data: Ragged) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the policy's log-probabilities of the actions taken, and of all actions if listed."""
    of_taken = []
    of_all = []
    for rows, distribution in replay(behavior, data):
        of_taken.append(distribution.log_prob(data.actions[rows]))
        table = listed(distribution)
        if table is not None:
            of_all.append(table)
    return np.concatenate(of_taken), np.concatenate(of_all) if of_all else None


def _agrees(log_probs: np.ndarray, data: Ragged) -> np.ndarray:
    """Flag each step whose logged probability equals the recomputed one."""
    agrees = np.abs(log_probs - data.log_probs) <= _TOLERANCE
    if data.prob_decimals is not None:
        # A rounded probability may be off by one unit of its last decimal, and by float error.
        allowed_gap = 1.001 * 10.0**-data.prob_decimals
        gap = np.abs(np.exp(log_probs) - np.exp(data.log_probs))
        agrees |= (gap <= allowed_gap) & np.isfinite(log_probs)
    return agrees


def _check_agreement(behavior: Policy, log_probs: np.ndarray, data: Ragged) -> None:
    """Refuse a log whose probabilities differ from the policy's recomputed `log_probs`."""
    agrees = _agrees(log_probs, data)
    if agrees.all():
        return

    row = np.argmin(agrees)
    example = (
        f"it gives probability {np.exp(log_probs[row]):.6g} to an action logged with "
        f"{np.exp(data.log_probs[row]):.6g}"
    )
    if (place_in_box(behavior.action_space, data.actions[~agrees]) == ON_EDGE).all():
        raise ValueError(
            f"the log's policy scores an edge of the Box otherwise: {example}. {RESCORE}"
        )
    raise ValueError(
        f"these episodes are not all the incumbent's: {example}; "
        "pass its own episodes, or a numeric rho_minus"
    )
