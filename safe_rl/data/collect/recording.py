"""Recording the steps of envs that run side by side, and sorting those steps into episodes.

A *tick* is one step of all the envs together. Steps arrive tick by tick, with the episodes
interleaved, and `Episodes` needs each episode's rows together.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from safe_rl import _trees
from safe_rl.data.offsets import offsets_of
from safe_rl.policies import heap

# About this many rows are moved into place at a time. More would make fewer NumPy calls, and would
# keep more rows in memory twice.
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class Played:
    """A `Played` object holds whole episodes as the envs gave them, before any check.

    Attributes:
        numbers: Each episode's number among those that were asked for.
        offsets: Episode i has the rows `offsets[i]:offsets[i + 1]`.
        columns: The episodes' arrays, under the names of the fields of `Episodes`.
        infos: Each step's whole info, or None if that was not asked for.
        successes: The `info["is_success"]` of the last episodes' last steps, if that was asked for.
    """

    numbers: np.ndarray
    offsets: np.ndarray
    columns: dict[str, Any]
    infos: np.ndarray | None
    successes: tuple[Any, ...] = ()


class Ending(NamedTuple):
    """An `Ending` describes the episodes that ended at one tick, with a row for each.

    Attributes:
        episodes: Their numbers.
        first_ticks: The tick of each one's first step.
        end_tick: The tick after their last step.
        terminated: Whether each reached a terminal state.
        truncated: Whether the env truncated each.
    """

    episodes: np.ndarray
    first_ticks: np.ndarray
    end_tick: int
    terminated: np.ndarray
    truncated: np.ndarray


# The steps of one tick: the episode that each row belongs to, the tick, and the rows' columns.
# This is a plain tuple because one is built at every tick.
TickSteps = tuple[np.ndarray, int, dict[str, Any]]


def sort_into_episodes(
    ticks: list[TickSteps], endings: list[Ending], groups: dict[str, np.ndarray], *, all_ended: bool
) -> Played:
    """Return the episodes that have ended. To save memory, this may empty the list `ticks`.

    Args:
        ticks: The steps of every tick so far.
        endings: The endings so far, of which there must be at least one.
        groups: For each key that defines subgroups, its value in each episode, by number.
        all_ended: Whether every episode has ended. If not, the unfinished ones are dropped.
    """
    numbers = np.sort(np.concatenate([ending.episodes for ending in endings]))
    if not all_ended:
        ticks, endings = _only_episodes(numbers, ticks, endings)

    order = np.argsort(np.concatenate([ending.episodes for ending in endings]))
    first_ticks = np.concatenate([ending.first_ticks for ending in endings])[order]
    end_ticks = np.repeat(
        [ending.end_tick for ending in endings], [len(ending.episodes) for ending in endings]
    )[order]
    lengths = end_ticks - first_ticks
    offsets = offsets_of(lengths)

    columns = _gather_rows(ticks, offsets, first_ticks)
    columns["terminated"] = np.concatenate([ending.terminated for ending in endings])[order]
    columns["truncated"] = np.concatenate([ending.truncated for ending in endings])[order]
    if columns["log_probs"] is None:
        columns["log_probs"] = _of_actions_taken(columns["all_log_probs"], columns["actions"])
    group_columns = {
        name: _as_plain_array(name, values[numbers]).repeat(lengths)
        for name, values in groups.items()
    }
    columns["columns"] = (columns["columns"] or {}) | group_columns
    infos = columns.pop("infos")
    return Played(numbers=numbers, offsets=offsets, columns=columns, infos=infos)


def _only_episodes(
    numbers: np.ndarray, ticks: list[TickSteps], endings: list[Ending]
) -> tuple[list[TickSteps], list[Ending]]:
    """Return the steps and endings of the episodes `numbers` alone, renumbered from 0."""
    kept_ticks = []
    for episodes, tick, columns in ticks:
        kept = np.flatnonzero(np.isin(episodes, numbers))
        if len(kept):
            new_numbers = numbers.searchsorted(episodes[kept])
            kept_ticks.append((new_numbers, tick, _trees.take(columns, kept)))
    renumbered = [
        ending._replace(episodes=numbers.searchsorted(ending.episodes)) for ending in endings
    ]
    return kept_ticks, renumbered


def _gather_rows(
    ticks: list[TickSteps], offsets: np.ndarray, first_ticks: np.ndarray
) -> dict[str, Any]:
    """Move every step out of `ticks` into its row of the episodes' columns, and return those."""
    total = offsets[-1]
    # The first tick shows each column's shape and type. Rewards are always kept as float64.
    columns = _trees.map(lambda part: np.empty((total, *part.shape[1:]), part.dtype), ticks[0][2])
    columns["rewards"] = np.empty(total)
    # The step that episode e took at tick t goes into the row `row_at_tick_0[e] + t`.
    row_at_tick_0 = offsets[:-1] - first_ticks
    ticks_at_once = max(1, _ROWS_AT_ONCE // len(ticks[0][0]))
    while ticks:
        episodes, tick_numbers, parts = zip(*ticks[-ticks_at_once:], strict=True)
        del ticks[-ticks_at_once:]
        sizes = [len(of_tick) for of_tick in episodes]
        rows = row_at_tick_0[np.concatenate(episodes)] + np.repeat(tick_numbers, sizes)
        for column, *values in _trees.leaves(columns, *parts):
            column[rows] = np.concatenate(values)
            heap.note_garbage(len(rows) * column[:1].nbytes)
    return columns


def _of_actions_taken(table: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Return `table[t, actions[t]]` for each step t, by flat indices, which are quicker."""
    return table.take(np.arange(len(actions)) * table.shape[1] + actions)


def _as_plain_array(name: str, values: np.ndarray) -> np.ndarray:
    """Turn an object array of a subgroup's values into an array of numbers or of text."""
    if any(np.ndim(value) for value in values):
        raise ValueError(f"{name!r} holds several values; a subgroup needs text or one number")
    plain = np.array(values.tolist())
    return plain.astype(str) if plain.dtype.hasobject else plain
