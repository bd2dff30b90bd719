"""Every action's probability, where a log gives only that of the action taken.

The stopped and budgeted estimators need each policy's *table*: its probability of every action at
every step. The logging policy's table follows from its one column if there are two actions, or if
each action always has the same probability and those sum to 1. Whether that is so is settled once
on the whole log, and never on a part of it.

A candidate's table follows from one column only if two actions were declared. A log that shows two
does not prove that the candidate has no third.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np
from gymnasium import spaces

from safe_rl import _cells
from safe_rl._cells import Cell
from safe_rl.data import labelled
from safe_rl.data.labelled import Data
from safe_rl.data.ragged import ActionChances, Ragged
from safe_rl.policies.base import Policy

_MOST_ACTIONS = 32  # with more, a table would take many times the memory of the log itself
_TOLERANCE = 1e-6  # relative; room for probabilities that were stored as float32
_FIRST_ROWS = 1000  # are looked at first, and usually show at once if there are too many actions


def action_chances(data: Ragged) -> ActionChances | None:
    """Return each logged action with its probability, or with None if that varies by row.

    The result is None for a log whose table is given, or cannot follow from its probabilities.
    """
    actions = data.actions
    if not isinstance(actions, np.ndarray) or actions[:1].size != 1 or data.has_densities:
        return None
    if data.all_log_probs is not None or data.masks is not None or data.prob_decimals is not None:
        return None
    if len(set(actions[:_FIRST_ROWS].ravel().tolist())) > _MOST_ACTIONS:
        return None
    labels, codes = labelled.labels_of(data)
    if len(labels) > _MOST_ACTIONS:
        return None
    chances = []
    for code, label in enumerate(labels):
        log_probs = data.log_probs[codes == code]
        if len(log_probs):
            is_constant = np.ptp(log_probs) <= _TOLERANCE
            chances.append((label, float(np.exp(log_probs[0])) if is_constant else None))
    return tuple(chances)


def joined(parts: Iterable[ActionChances | None]) -> ActionChances | None:
    """Return the `action_chances` of several sets of episodes together."""
    labels: list[Cell] = []
    chances: list[float | None] = []
    for part in parts:
        if part is None:
            return None
        for label, chance in part:
            place = _cells.places([label], labels)[0]
            if place < 0:
                labels.append(label)
                chances.append(chance)
            elif not _agree(chances[place], chance):
                chances[place] = None
    return tuple(zip(labels, chances, strict=True)) if len(labels) <= _MOST_ACTIONS else None


def _agree(first: float | None, second: float | None) -> bool:
    return first is not None and second is not None and abs(first / second - 1) <= _TOLERANCE


def logger_table(data: Ragged, labels: Sequence[Cell]) -> np.ndarray | None:
    """Return the logging policy's log-probabilities, with shape (steps, actions), if implied.

    `labels` are all the actions that were declared, and `data.actions` must be numbered by them.
    """
    if not _is_implied(data.action_chances, labels):
        return None
    if len(labels) == 2:
        return table_of_two(data.log_probs, data.actions)
    row = np.full(len(labels), -np.inf)
    for label, chance in data.action_chances or ():
        row[_cells.places([label], labels)[0]] = math.log(cast(float, chance))
    table = np.tile(row, (len(data.log_probs), 1))
    table[np.arange(len(table)), data.actions.ravel().astype(int)] = data.log_probs
    return table


def _is_implied(chances: ActionChances | None, labels: Sequence[Cell]) -> bool:
    """Return whether the logged actions' probabilities settle those of all the `labels`."""
    if not chances:
        return False
    places = _cells.places([label for label, _ in chances], labels)
    each_has_its_own_label = min(places) >= 0 and len(set(places)) == len(places)
    if not each_has_its_own_label:
        return False
    constants = [chance for _, chance in chances if chance is not None]
    if len(labels) == 2:
        # Two constant probabilities that fall short of 1 show that there was a third action.
        return not (len(constants) == 2 and sum(constants) < 1 - _TOLERANCE)
    return are_constant_and_complete(chances)


def are_constant_and_complete(chances: ActionChances) -> bool:
    """Return whether each logged action always has one probability, and those sum to 1."""
    constants = [chance for _, chance in chances if chance is not None]
    return len(constants) == len(chances) and abs(sum(constants) - 1) <= _TOLERANCE


def table_of_two(log_probs: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Return the log-probabilities of actions 0 and 1: the one taken has p, the other 1 − p."""
    with np.errstate(divide="ignore"):
        others = np.log(np.abs(np.expm1(np.minimum(log_probs, 0))))
    is_taken = actions.reshape(-1, 1) == np.arange(2)
    return np.where(is_taken, log_probs[:, None], others[:, None])


def declared_actions(candidate: Policy | str, data: Ragged) -> Sequence[Cell] | None:
    """Return all the actions that a candidate may take, if its probability of each is known.

    A policy gives them itself. A column needs a column for each action, or two declared actions.
    """
    if isinstance(candidate, Policy):
        if candidate.action_labels is not None:
            return candidate.action_labels
        if not isinstance(candidate.action_space, spaces.Discrete):
            return None
        n_actions = int(candidate.action_space.n)
    else:
        n_actions = len(columns_for_each_action(candidate, data))
        if n_actions < 2:
            if not has_two_declared_actions(data):
                return None
            n_actions = 2
    if data.action_labels is not None and len(data.action_labels) != n_actions:
        return None
    return data.action_labels or range(n_actions)


def listed_actions(data: Ragged) -> Sequence[Cell] | None:
    """Return the actions, if the user or the env has said that there are these and no others."""
    if data.actions is None or data.column_decimals is not None:
        return None
    if isinstance(data.action_space, spaces.Discrete):
        return data.action_labels or range(int(data.action_space.n))
    return data.action_labels if data.actions_declared else None


def has_two_declared_actions(data: Ragged) -> bool:
    """Return whether the user or the env has said that there are two actions and no others."""
    return len(listed_actions(data) or ()) == 2


def columns_for_each_action(name: str, data: Ragged) -> list[np.ndarray]:
    """Return the columns `name_0`, `name_1` and so on, in any letter case, as far as they go."""
    columns = {_cells.fold(key): values for key, values in data.columns.items()}
    numbered = (f"{_cells.fold(name)}_{action}" for action in itertools.count())
    return [columns[key] for key in itertools.takewhile(columns.__contains__, numbered)]


def with_logger_table(candidate: Policy | str, data: Data) -> Data:
    """Return the episodes with `all_log_probs`, if it is implied and the candidate can use it."""
    if data.all_log_probs is not None or data.action_chances is None:
        return data
    labels = declared_actions(candidate, data)
    if labels is None or not _is_implied(data.action_chances, labels):
        return data
    if isinstance(candidate, Policy) and candidate.action_labels is not None:
        data = labelled.renumbered(data, labels)
    elif data.actions.dtype.kind not in "biuf":
        return data
    return dataclasses.replace(data, all_log_probs=logger_table(data, labels))


def advice(candidate: Policy | str, data: Ragged) -> str | None:
    """Return what to declare so that a tighter estimator applies, if nothing else is missing."""
    if isinstance(candidate, Policy) or declared_actions(candidate, data) is not None:
        return None
    if data.actions is None or data.column_decimals is not None:
        return None
    chances = data.action_chances or action_chances(data) or ()
    labels = list(data.action_labels or [label for label, _ in chances])
    if data.all_log_probs is not None:
        labels = labels or list(range(data.all_log_probs.shape[1]))
    elif not _is_implied(chances, labels):
        return None
    if len(labels) == 2:
        return (
            f"If the candidate takes no action but these two, declare them with action_labels="
            f"{labels!r} (--action-labels): a tighter estimator then applies."
        )
    return (
        f"Give the candidate's probability of every action, in columns {candidate}_0 to "
        f"{candidate}_{len(labels) - 1}, numbered as in action_labels: a tighter estimator then "
        "applies."
    )
