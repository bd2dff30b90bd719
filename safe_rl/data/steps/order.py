"""Putting the rows of each episode in order by their times, or refusing times that cannot.

The order decides which rewards are discounted and which weight each gets, so it is never guessed.
A log may have several date-time columns, and a column of dates such as 01/02/2026 can be read in
two ways. Each way to read each column is a `TimeReading`, and they must all agree on the order.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from safe_rl.data.steps import times
from safe_rl.data.steps.cells import Steps, as_arrays
from safe_rl.data.steps.grouping import Grouping
from safe_rl.data.steps.times import TimeReading

_NOT_THE_TIME = "If this is not the time of a step, pass columns={'time': None} (--columns time:)"


def time_readings(
    steps: Steps, others: Mapping[str, np.ndarray], time_format: str | None
) -> list[TimeReading]:
    """Return the readings of the column named as the time, or else of date-times in `others`."""
    if "time" not in steps.roles:
        return times.of_steps(others, time_format)
    readings = times.named("time", as_arrays(steps.roles["time"]), time_format)
    problem = "is not a time or a number; fix it, or set time_format (--time-format)"
    steps.refuse("time", pd.isna(readings[0].times), problem)
    return readings


def sorted_by_time(steps: Steps, episodes: Grouping, readings: list[TimeReading]) -> Grouping:
    """Return the episodes with their rows oldest first, or refuse times that leave that in doubt.

    A step column has settled the order already, and the times are then only checked against it.
    """
    # A column that is constant within each episode, such as a birthday, says nothing of the order.
    changing = [reading for reading in readings if _changes(reading, episodes)[1].any()]
    if "step" in steps.roles:
        backward = [_backward_rows(reading, episodes) for reading in changing]
        if backward and all(len(rows) for rows in backward):
            problem = "is earlier than the step before it; fix the times or the steps"
            _refuse(steps, changing[0], backward[0], f"{problem}. {_NOT_THE_TIME}")
        return episodes

    complete = [reading for reading in changing if not pd.isna(reading.times).any()]
    if complete:
        return _sorted(steps, episodes, complete=complete, changing=changing)

    # No reading can sort the rows. They stay as they are, unless something speaks against that.
    for reading in changing:
        if len(_backward_rows(reading, episodes)):
            problem = (
                "is not a date-time, so the rows cannot be sorted; fix it, or set time_format "
                f"(--time-format). {_NOT_THE_TIME}"
            )
            _refuse(steps, reading, np.flatnonzero(pd.isna(reading.times)), problem)
    if readings and all(_is_newest_first(steps, reading) for reading in readings):
        _refuse_ties(steps, readings[0], episodes)
    return episodes


def _sorted(
    steps: Steps, episodes: Grouping, *, complete: list[TimeReading], changing: list[TimeReading]
) -> Grouping:
    """Sort by the complete reading with the fewest ties. No changing reading may contradict it."""
    options = [
        replace(episodes, order=np.lexsort((reading.times, episodes.episode_of_row)))
        for reading in complete
    ]
    ties = [len(_tied_rows(each, option)) for each, option in zip(complete, options, strict=True)]
    best = int(np.argmin(ties))
    chosen = complete[best]
    result = options[best]

    for other in changing:
        if other.column == chosen.column:
            problem = (
                "may have its day or its month first, and the order of the steps depends on which; "
                "set time_format (--time-format), such as '%d/%m/%Y %H:%M'"
            )
        else:
            problem = (
                f"orders its episode's rows otherwise than {chosen.column!r} does; name the time "
                "of a step with columns={'time': ...} (--columns time:NAME)"
            )
        _refuse(steps, other, _backward_rows(other, result), problem)

    # Tied rows keep the order of the log, which can be trusted only if the log is oldest first.
    has_ties = ties[best] > 0
    if has_ties and ((result.order != episodes.order).any() or _is_newest_first(steps, chosen)):
        _refuse_ties(steps, chosen, result)
    return replace(result, order_is_assumed=has_ties)


def check_unreadable_times(
    steps: Steps, episodes: Grouping, others: Mapping[str, np.ndarray], time_format: str | None
) -> None:
    """Refuse date-times of an unknown form whose text runs backwards within an episode."""
    problem = (
        "looks like a date-time of an unknown form, and the rows may not be oldest first; "
        f"set time_format (--time-format), or add a step column. {_NOT_THE_TIME}"
    )
    for reading in times.unreadable(others, time_format):
        _refuse(steps, reading, _backward_rows(reading, episodes), problem)


def check_start_order(steps: Steps, episodes: Grouping, readings: list[TimeReading]) -> None:
    """Refuse `in_start_order=True` if every reading of the times contradicts it."""
    contradictions = []
    for reading in readings:
        first_rows = episodes.first_rows
        first_rows = first_rows[~pd.isna(reading.times[first_rows])]
        signs = _signs(reading.times[first_rows])
        if not signs.any():
            continue
        too_early = first_rows[1:][signs < 0]
        if not len(too_early):
            return
        contradictions.append((reading, too_early))

    if contradictions:
        reading, too_early = contradictions[0]
        problem = (
            "starts an episode earlier than the one before it, against in_start_order; "
            f"sort the log oldest first, or leave that out. {_NOT_THE_TIME}"
        )
        _refuse(steps, reading, too_early, problem)


def _signs(values: np.ndarray) -> np.ndarray:
    """Return 1, 0 or −1 as each value after the first lies above, at or below the one before."""
    return (values[1:] > values[:-1]).astype(np.int8) - (values[1:] < values[:-1])


def _changes(reading: TimeReading, episodes: Grouping) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that follow another of their episode, and the sign of the change in time.

    Rows without a time are passed over.
    """
    has_time = ~pd.isna(reading.times)
    order = episodes.order[has_time[episodes.order]]
    in_same_episode = np.diff(episodes.episode_of_row[order]) == 0
    return order[1:][in_same_episode], _signs(reading.times[order])[in_same_episode]


def _backward_rows(reading: TimeReading, episodes: Grouping) -> np.ndarray:
    """Return the rows whose time is earlier than that of the step before."""
    rows, signs = _changes(reading, episodes)
    return rows[signs < 0]


def _tied_rows(reading: TimeReading, episodes: Grouping) -> np.ndarray:
    """Return the rows whose time equals that of the step before."""
    rows, signs = _changes(reading, episodes)
    return rows[signs == 0]


def _is_newest_first(steps: Steps, reading: TimeReading) -> bool:
    """Return whether time mostly falls down the log, and rises no oftener than a file begins."""
    signs = _signs(reading.times)
    rises = int((signs > 0).sum())
    falls = int((signs < 0).sum())
    n_files = max(len(steps.file_ends), 1)
    return rises < falls and rises < n_files


def _refuse_ties(steps: Steps, reading: TimeReading, episodes: Grouping) -> None:
    problem = (
        "is also the time of another row of its episode, and the log is not oldest first, so "
        f"their order is unknown; add a step column, or log finer times. {_NOT_THE_TIME}"
    )
    _refuse(steps, reading, _tied_rows(reading, episodes), problem)


def _refuse(steps: Steps, reading: TimeReading, rows: np.ndarray, problem: str) -> None:
    """Raise an error for the time in the first of these rows, if there is any."""
    steps.refuse(reading.column, np.ones(len(rows), dtype=bool), problem, rows)
