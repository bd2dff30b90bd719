"""Checking what a server passes to `act` and `reward`, before any of it is stored.

A stored episode cannot be corrected, and every later test reads it. So whatever could stop the
agent from learning must be refused here. The limits are choices, which keep an event small.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from safe_rl import _cells, _checks, _spaces, _trees
from safe_rl._cells import Cell
from safe_rl.agents.learning.arrivals.forms import observations_in
from safe_rl.data.collect.rollout import MAX_REWARD

LONGEST_ID = 200  # characters, of an episode, a key, a unit or a name
LONGEST_TEXT = 1000  # characters, of a cell
MOST_NAMES = 1000  # of a deployment's features, groups and signals together
MOST_OBSERVATION_BYTES = 4_000_000

Row = dict[str, Cell | None]


def checked_id(name: str, value: Any) -> str:
    """Return an id as text. It may be given as text or as a whole number."""
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        value = str(value)
    if not (isinstance(value, str) and 0 < len(value) <= LONGEST_ID and value.isprintable()):
        raise ValueError(
            f"{name} is {value!r:.60}; pass a whole number, or printable text of 1 to "
            f"{LONGEST_ID} characters"
        )
    return value


def checked_amount(name: str, value: Any) -> float:
    """Return a reward, or a signal's value, as a float. True counts as 1."""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if isinstance(value, bool | np.bool_):
        return float(value)
    if isinstance(value, int | float) and abs(value) > MAX_REWARD:
        raise ValueError(f"{name} is past the limit of ±{MAX_REWARD:g}; report its real size")
    return _checks.finite(name, value)


def checked_signals(signals: Any) -> dict[str, float]:
    """Return one report's signals, each as a float."""
    named = _checked_names("signals", {} if signals is None else signals)
    return {name: checked_amount(f"the signal {name!r}", value) for name, value in named.items()}


def checked_row(name: str, row: Any) -> Row:
    """Return named cells as text, numbers and booleans, with None for each gap."""
    return {key: _checked_cell(key, cell) for key, cell in _checked_names(name, row).items()}


def _checked_names(name: str, mapping: Any) -> dict[str, Any]:
    if not hasattr(mapping, "items") or len(mapping) > MOST_NAMES:
        raise ValueError(
            f"{name} is {mapping!r:.60}; pass a dict of at most {MOST_NAMES:,} values by name"
        )
    return {checked_id(f"a name in {name}", key): value for key, value in mapping.items()}


def _checked_cell(name: str, cell: Any) -> Cell | None:
    if isinstance(cell, np.generic):
        cell = cell.item()
    if isinstance(cell, str) and len(cell) <= LONGEST_TEXT:
        if "\0" not in cell and cell == cell.encode(errors="replace").decode():
            return _cells.text(cell) or None
    elif isinstance(cell, int | float):
        if isinstance(cell, float) and math.isnan(cell):
            return None
        if abs(cell) < (2**63 if isinstance(cell, int) else MAX_REWARD):
            return cell
    elif cell is None or type(cell).__name__ == "NAType":  # pandas's gap
        return None
    raise ValueError(
        f"{name} is {cell!r:.60}; pass a finite number, a boolean, None, or text of at most "
        f"{LONGEST_TEXT:,} characters"
    )


def as_table(rows: list[Mapping[str, Cell | None]]) -> _cells.Table:
    """Return checked rows as the columns that a table with those cells would be read into."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: _as_column([row.get(name) for row in rows]) for name in names}


def _as_column(cells: list[Cell | None]) -> np.ndarray:
    if any(isinstance(cell, str) for cell in cells):
        return _cells.text_array(_cells.text(cell) for cell in cells)
    return np.array(cells, dtype=float if None in cells else None)


def checked_arrays(space: Space, observation: Any) -> _trees.Tree:
    """Return one observation as a batch of one, in the space's own types."""
    batch, was_batch = _spaces.batched(space, observation)
    if was_batch:
        raise ValueError(
            f"an episode takes one observation of {_spaces.one_line(space)} at a time, and this is "
            "a batch; call act for each episode"
        )
    return observations_in(space, batch)


def check_observation_size(space: Space) -> None:
    """Refuse a space whose observations are too large to store at every step."""
    if isinstance(space, _cells.Rows):
        return
    size = sum(_spaces.values(part) * part.dtype.itemsize for part in _trees.leaves(space))
    if size > MOST_OBSERVATION_BYTES:
        raise ValueError(
            f"an observation has {size:,} bytes, and a deployment logs at most "
            f"{MOST_OBSERVATION_BYTES:,} a step; make it smaller"
        )
