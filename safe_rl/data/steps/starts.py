"""When each episode began, as a number that can be compared across the files of a log."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from safe_rl._cells import fold, is_text
from safe_rl.data.steps import column_names, times

_NOT_THE_TIME = "If it is not the time of a step, pass columns={'time': None} (--columns time:)"
# A date that many rows lack, such as that of a purchase, may depend on the outcome.
_LEAST_FILLED = 0.99  # a judgement, which allows about one gap among the cells that are examined
_YEARS_IN_SECONDS = (6.3e8, 4.1e9)  # the years 1990 to 2100, as seconds since 1970
_EPOCH_UNITS = (1, 1e3, 1e6, 1e9)  # seconds, milliseconds, microseconds and nanoseconds
_YEARS_AS_DIGITS = (1990_01_01, 2100_01_01)  # the same years, written as yyyymmdd
_YEARS_AS_DAYS = (32_874, 73_051)  # and as a spreadsheet's days since 1900
_MOMENT = re.compile(r"stamp|date|(^|_)ts($|_)|_at$")  # names that a duration would not have
_COUNTERS = ("day", "week", "period")  # numbers that are times if they never fall


def find(columns: Mapping[str, Any], time_format: str | None) -> str | None:
    """Return the name of the column that says when the episodes happened, or None.

    A column whose name says so goes first. Next comes the first full column of date-times that is
    not a birthday or the like, and last a counter such as `day` that never falls.
    """
    flat = dict(times.flat_columns(columns))
    by_name = sorted(filter(column_names.is_step_time, flat), key=lambda name: fold(name) != "time")
    for name in by_name:
        if times.share_of_dates(flat[name], time_format) > 0 or _is_numeric_time(name, flat[name]):
            return name
    for name, cells in flat.items():
        is_full = times.share_of_dates(cells, time_format) >= _LEAST_FILLED
        if is_full and not column_names.is_other_date(name):
            return name
    counters = (name for name in flat if fold(name) in _COUNTERS)
    return next((name for name in counters if _never_falls(flat[name])), None)


def _is_numeric_time(name: str, cells: np.ndarray) -> bool:
    """Return whether a column of numbers holds moments. A column `time` may hold durations."""
    if cells.dtype.kind not in "iuf" or not np.isfinite(cells).any():
        return False
    if _MOMENT.search(fold(name)) or _never_falls(cells):
        return True
    spans = [np.multiply(_YEARS_IN_SECONDS, unit) for unit in _EPOCH_UNITS]
    spans += [np.array(_YEARS_AS_DIGITS), np.array(_YEARS_AS_DAYS)]
    least = np.nanmin(cells)
    greatest = np.nanmax(cells)
    return any(low <= least and greatest <= high for low, high in spans)


def _never_falls(cells: np.ndarray) -> bool:
    return cells.dtype.kind in "iuf" and bool((cells[1:] >= cells[:-1]).all())


def read(
    name: str,
    cells: np.ndarray,
    first_rows: np.ndarray,
    *,
    time_format: str | None,
    day_first: bool | None,
    required: bool,
) -> np.ndarray | None:
    """Return each episode's start, or None if the column turns out to hold no times.

    Date-times become seconds since 1970, and an episode whose first row has no time gets NaN.

    Args:
        name: The column's name.
        cells: The whole column.
        first_rows: Each episode's first row.
        time_format: How date-times are written, if the user said so.
        day_first: How to read 01/02/2026, if other files of the log have settled that.
        required: Whether the user named the column as the time.
    """
    starts = cells[first_rows]
    if is_text(starts) and time_format is None:
        starts = times.loosened(starts)  # an error of some hours does the test for drift no harm
    readings = [_seconds(reading.times) for reading in times.named(name, starts, time_format)]
    if len(readings) > 1:
        if day_first is None:
            day_first = settle_day_first(name, times.dates_of(cells), times.dates_of(starts))
        by_month_first, by_day_first = readings
        return by_day_first if day_first else by_month_first
    if not np.isnan(readings[0]).all():
        return readings[0]
    if times.is_blank(starts) or not (required or column_names.is_step_time(name)):
        return None
    raise ValueError(
        f"the column {name!r} holds times of an unknown form, such as {str(starts[0])!r:.60}, so "
        f"the log cannot be checked for drift; set time_format (--time-format). {_NOT_THE_TIME}"
    )


def _seconds(values: np.ndarray) -> np.ndarray:
    """Return date-times as seconds since 1970, durations as seconds, and numbers as they are."""
    if values.dtype.kind == "M":
        values = values.astype("datetime64[us]") - np.datetime64(0, "us")
    if values.dtype.kind == "m":
        return values / np.timedelta64(1, "s")
    numbers = values.astype(float)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def settle_day_first(name: str, dates: set[times.Date], starts: set[times.Date]) -> bool:
    """Return whether dates such as 01/02/2026 have the day first.

    A field above 12 settles it. Otherwise either reading serves, provided that both put the
    episodes in the same order.

    Args:
        name: The column's name, for an error message.
        dates: All the dates in the column.
        starts: The dates on which episodes start.
    """
    shown = times.shown_day_first(dates)
    if shown is not None:
        return shown
    by_day_first = sorted(starts, key=lambda date: (date.year, date.second, date.first))
    by_month_first = sorted(starts, key=lambda date: (date.year, date.first, date.second))
    if by_day_first != by_month_first:
        raise ValueError(
            f"the column {name!r} may have its day or its month first, and the order of the "
            "episodes depends on which; set time_format (--time-format), such as '%d/%m/%Y'. "
            + _NOT_THE_TIME
        )
    # The field that takes more values is more likely to be the day.
    return len({date.first for date in starts}) > len({date.second for date in starts})
