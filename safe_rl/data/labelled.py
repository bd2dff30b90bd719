"""A log as a policy with named features and action labels needs it."""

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
FEATURE, CATEGORY = "feature", "category"


def has_features(data: Ragged) -> bool:
    """Whether its observations are raw cells by name."""
    return isinstance(data.observations, dict) and not {FEATURE, CATEGORY}.isdisjoint(
        data.roles.values()
    )


def rows_of(data: Ragged) -> Table:
    """The observations as named columns."""
    return _cells.named(data.observations, [k for k, role in data.roles.items() if role == "obs"])


def categories_of(data: Ragged) -> list[str]:
    """The features that were declared as categories, though they may be numbers."""
    return [name for name, role in data.roles.items() if role == CATEGORY]


def labels_of(data: Ragged) -> tuple[list[Cell], np.ndarray]:
    """The log's action labels, and each step's place among them."""
    if data.actions is None or data.actions[:1].size > 1:
        raise ValueError("action labels need one column of actions; name it with columns")
    actions = data.actions.ravel()
    listed = data.masks if data.all_log_probs is None else data.all_log_probs
    if data.action_labels is not None or listed is not None:
        return list(data.action_labels or range(listed.shape[1])), actions.astype(int)
    return _cells.distinct(actions)


def renumbered(data: Data, labels: Sequence[Cell]) -> Data:
    """With the actions numbered by these labels. Any others come after them."""
    if data.action_labels is not None and data.action_labels[: len(labels)] == tuple(labels):
        unlisted = len(data.action_labels) > len(labels) and data.all_log_probs is not None
        if not unlisted:
            return data
    own, codes = labels_of(data)
    places = np.array(_cells.places(own, labels), dtype=int)
    others = [label for label, place in zip(own, places, strict=True) if place < 0]
    known, places[places < 0] = places >= 0, len(labels) + np.arange(len(others))

    def moved(table: Any, absent: Any) -> np.ndarray:
        result = np.full((len(table), len(labels)), absent)
        result[:, places[known]] = table[:, known]
        return result

    listed = data.all_log_probs is not None and not others
    return dataclasses.replace(
        data,
        actions=places[codes],
        action_labels=(*labels, *others),
        all_log_probs=moved(data.all_log_probs, -np.inf) if listed else None,
        masks=None if data.masks is None else moved(data.masks, False),
        behavior_policy=None,
    )


def check_labels(policy: Policy | str, data: Ragged, *, whole: bool) -> None:
    """Refuse labels that seem to be meant for another log, or to be spelt otherwise."""
    if isinstance(policy, str) or policy.action_labels is None or data.actions is None:
        return
    ours, theirs = policy.action_labels, labels_of(data)[0]
    unlogged, unknown = -1 in _cells.places(ours, theirs), -1 in _cells.places(theirs, ours)
    if unlogged and (unknown or (whole and isinstance(policy, FunctionPolicy))):
        raise ValueError(
            f"the policy's labels {list(ours)!s:.200} do not match the log's actions "
            f"{theirs!s:.200}; spell them alike, and list any that was never logged in the log's "
            "action_labels"
        )
