"""Unpacking a table that has a row for each episode, with lists in its cells, as RLlib writes."""

import ast
import json
from typing import Any

import numpy as np
import pandas as pd

from safe_rl._cells import fold
from safe_rl.data.tables import roles

# The role of each of RLlib's column names. They count only in a table of lists.
_RLLIB_ROLES = {
    "rewards": "reward",
    "actions": "action",
    "observations": "obs",
    "action_logp": "action_log_prob",
    "eps_id": "episode",
    "t": "step",
    "dones": "done",
    "terminateds": "terminated",
    "truncateds": "truncated",
}
_ENDING_ROLES = ("done", "terminated", "truncated")  # a single cell of these is the last step's
_LISTS = (list, tuple, np.ndarray)
_NOT_A_LIST = -1  # the size of a cell that holds a single value


def as_steps(frame: pd.DataFrame, named: roles.Named, source: str, first_id: int) -> pd.DataFrame:
    """Return a table with a row for each step. One whose rewards are not lists is so already.

    Args:
        frame: The table.
        named: The columns that the user named.
        source: The name of the file, for error messages.
        first_id: The id for the first episode, if the table has no ids.
    """
    reward = _column_of_reward_lists(frame, named)
    if reward is None:
        return frame
    new_names = _rllib_renames(frame, named)
    frame = frame.rename(columns=new_names)
    reward = new_names.get(reward, reward)

    columns = {name: [_parse_list(cell) for cell in frame[name]] for name in frame}
    lengths = [len(cell) if isinstance(cell, _LISTS) else 0 for cell in columns[reward]]
    if 0 in lengths:
        raise ValueError(
            f"{source}, row {frame.index[lengths.index(0)]}: {reward!r} holds no list of rewards, "
            "unlike the first row; give every episode one"
        )

    role_of = {name: role for role, names in named.items() for name in names}
    steps: dict[Any, Any] = {}
    for name, cells in columns.items():
        steps[name] = _unpack(
            cells,
            lengths,
            role=role_of.get(fold(name), fold(name)),
            where=f"{source}, column {name!r}",
            row_numbers=frame.index,
        )

    present = set(map(fold, steps)) | {role for role, names in named.items() if names}
    if "episode" not in present:
        steps["episode"] = np.repeat(first_id + np.arange(len(frame)), lengths)
        if "step" not in present:
            steps["step"] = np.concatenate([np.arange(length) for length in lengths])
    return pd.DataFrame(steps, index=np.repeat(frame.index, lengths))


def _column_of_reward_lists(frame: pd.DataFrame, named: roles.Named) -> Any:
    """Return the name of the reward column if its first cell is a list, and otherwise None."""
    if frame.empty or frame.columns.has_duplicates:
        return None
    header = {fold(name): name for name in frame}
    reward = next((header[name] for name in roles.reward_names(named) if name in header), None)
    if reward is None or not isinstance(_parse_list(frame[reward].iloc[0]), _LISTS):
        return None
    return reward


def _rllib_renames(frame: pd.DataFrame, named: roles.Named) -> dict[Any, str]:
    """Return our name for each of RLlib's columns, where the role and the column are both free."""
    header = {fold(name): name for name in frame}
    named_columns = roles.named_columns(named)
    return {
        header[rllib_name]: role
        for rllib_name, role in _RLLIB_ROLES.items()
        if rllib_name in header and rllib_name not in named_columns
        if role not in header and role not in named
    }


def _parse_list(cell: Any) -> Any:
    """Return the list that a text spells in JSON or in Python. Any other cell is left as it is."""
    if not (isinstance(cell, str) and cell.lstrip().startswith("[")):
        return cell
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(cell)
        except (ValueError, SyntaxError, RecursionError, MemoryError):
            continue
    return cell


def _unpack(
    cells: list[Any], lengths: list[int], *, role: str, where: str, row_numbers: pd.Index
) -> list[Any]:
    """Return a column with a cell for each step, given its cell for each episode.

    A list with an item for each step is unpacked, and any other cell is repeated. Observations may
    have one more item, for the final state, which is left out.
    """
    sizes = np.array([len(cell) if isinstance(cell, _LISTS) else _NOT_A_LIST for cell in cells])
    fits = sizes == lengths
    if role == "obs":
        fits |= sizes == np.add(lengths, 1)
    episodes = zip(cells, lengths, strict=True)
    if fits.all():
        return [item for cell, length in episodes for item in cell[:length]]

    # Lists of one size may be a vector that describes the whole episode, but actions cannot be.
    is_action_list = sizes[0] != _NOT_A_LIST and role.startswith("action")
    if len(set(sizes)) > 1 or is_action_list:
        row = int(fits.argmin())
        raise ValueError(
            f"{where}, row {row_numbers[row]}: there are {max(sizes[row], 0)} values for "
            f"{lengths[row]} rewards; give one for each step"
        )

    unpacked = []
    for cell, length in episodes:
        before_the_end = False if role in _ENDING_ROLES else cell
        unpacked += [before_the_end] * (length - 1) + [cell]
    return unpacked
