"""Checks on the action labels of a policy that reads rows."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import spaces

from safe_rl import _cells
from safe_rl._cells import Cell, Rows


def checked_labels(name: str, labels: Any) -> tuple[Cell, ...]:
    """Return the labels in a user's argument as plain values, if it lists each action once."""
    listed = labels if isinstance(labels, Iterable) and not isinstance(labels, str) else ()
    plain = tuple(label.item() if isinstance(label, np.generic) else label for label in listed)
    are_cells = all(isinstance(label, Cell) for label in plain)
    if not (plain and are_cells and len(set(map(_cells.text, plain))) == len(plain)):
        raise ValueError(f"{name} is {labels!r:.100}; list each action once, as text or a number")
    return plain


def check_env_actions(
    labels: tuple[Cell, ...] | None,
    observation_space: spaces.Space | None,
    action_space: spaces.Space | None,
) -> None:
    """Refuse an env whose actions are not the labels. Any observations can be read as rows."""
    if action_space is None or isinstance(observation_space, Rows):
        return
    if isinstance(action_space, spaces.Discrete):
        numbers = tuple(range(int(action_space.n)))
        if not labels or labels == numbers:
            return
    raise ValueError(
        f"the policy's labels {labels} are not the env's actions, {action_space}; give a label for "
        "each of those, in order"
    )
