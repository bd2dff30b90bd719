"""Viewing a log by the names of its features and the labels of its actions.

A policy for a table reads columns such as "age", and takes actions such as "email". The functions
here give a log's observations and actions in those terms.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from safe_rl import _cells
from safe_rl._cells import Cell, Table
from safe_rl.data.ragged import Ragged
from safe_rl.policies.base import Policy
from safe_rl.policies.rows.function import FunctionPolicy

Data = TypeVar("Data", bound=Ragged)
# The roles of feature columns in `Episodes.roles`.
FEATURE = "feature"
CATEGORY = "category"  # a feature that was declared categorical, even if its cells are numbers
_RESHAPED = ("observations", "actions", "all_log_probs", "masks")  # the fields that a policy reads


def has_features(data: Ragged) -> bool:
    """Return whether a log's observations are feature columns, held by name."""
    has_feature_roles = not {FEATURE, CATEGORY}.isdisjoint(data.roles.values())
    return has_feature_roles and isinstance(data.observations, dict)


def rows_of(data: Ragged) -> Table:
    """Return a log's observations as named columns."""
    names = [name for name, role in data.roles.items() if role == "obs"]
    return _cells.named(data.observations, names)


def categories_of(data: Ragged) -> list[str]:
    """Return the features that were declared as categories, though they may be numbers."""
    return [name for name, role in data.roles.items() if role == CATEGORY]


def labels_of(data: Ragged) -> tuple[list[Cell], np.ndarray]:
    """Return a log's action labels, and the position among them of each step's action."""
    if data.actions is None or data.actions[:1].size > 1:
        raise ValueError("action labels need one column of actions; name it with columns")
    actions = data.actions.ravel()
    # A table with a column for each action shows actions that were never taken, too.
    table = data.masks if data.all_log_probs is None else data.all_log_probs
    if data.action_labels is not None or table is not None:
        return list(data.action_labels or range(table.shape[1])), actions.astype(int)
    return _cells.distinct(actions)


def renumbered(data: Data, labels: Sequence[Cell]) -> Data:
    """Return the episodes with their actions numbered by `labels`.

    Logged actions that are not among the labels get the numbers after them. The table of every
    action's probability is then dropped, since its columns for the labels would not sum to 1.
    """
    if data.action_labels is not None and data.action_labels[: len(labels)] == tuple(labels):
        must_drop_table = len(data.action_labels) > len(labels) and data.all_log_probs is not None
        if not must_drop_table:
            return data

    logged_labels, old_actions = labels_of(data)
    new_numbers = np.array(_cells.places(logged_labels, labels), dtype=int)
    is_listed = new_numbers >= 0
    unlisted = [logged_labels[old] for old in np.flatnonzero(~is_listed)]
    new_numbers[~is_listed] = len(labels) + np.arange(len(unlisted))

    def with_columns_moved(table: Any, absent: Any) -> np.ndarray:
        moved = np.full((len(table), len(labels)), absent)
        moved[:, new_numbers[is_listed]] = table[:, is_listed]
        return moved

    keeps_table = data.all_log_probs is not None and not unlisted
    return reshaped(
        data,
        actions=new_numbers[old_actions],
        action_labels=(*labels, *unlisted),
        all_log_probs=with_columns_moved(data.all_log_probs, -np.inf) if keeps_table else None,
        masks=None if data.masks is None else with_columns_moved(data.masks, False),
        behavior_policy=None,
    )


def reshaped(data: Data, **changes: Any) -> Data:
    """Return the episodes with some fields as a policy reads them, and their own form set aside."""
    if data.unscored is None:
        changes["unscored"] = {name: getattr(data, name) for name in _RESHAPED}
        changes["unscored_labels"] = data.action_labels
    return dataclasses.replace(data, **changes)


def as_logged(data: Data) -> Data:
    """Return a copy of the episodes as they were before `reshaped`."""
    if data.unscored is None:
        return dataclasses.replace(data)
    own_form: dict[str, Any] = {**data.unscored, "action_labels": data.unscored_labels}
    return dataclasses.replace(data, **own_form, unscored=None)


def check_labels(policy: Policy | str, data: Ragged, *, whole: bool) -> None:
    """Refuse a policy whose labels seem to be meant for another log, or to be spelt otherwise.

    The sign is that each side has a label which the other lacks. A policy that wraps the user's
    function is also refused if it has a label that the whole log never shows.

    Args:
        policy: The candidate. The name of a column has no labels to check.
        data: The episodes.
        whole: Whether these episodes are the whole log, and not one shard of it.
    """
    if isinstance(policy, str) or policy.action_labels is None or data.actions is None:
        return
    logged_labels, _ = labels_of(data)
    policy_has_others = -1 in _cells.places(policy.action_labels, logged_labels)
    log_has_others = -1 in _cells.places(logged_labels, policy.action_labels)
    if policy_has_others and (log_has_others or (whole and isinstance(policy, FunctionPolicy))):
        raise ValueError(
            f"the policy's labels {list(policy.action_labels)!s:.200} do not match the log's "
            f"actions {logged_labels!s:.200}; spell them alike, and list any that was never logged "
            "in the log's action_labels"
        )
