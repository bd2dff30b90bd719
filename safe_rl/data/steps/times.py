"""Finding and reading the columns that say when a step happened.

Arrow and pandas read the date-times, and work out their format. Whether a column is meant as
date-times at all is decided here, by the shape of its cells, because the libraries' own guesses
fail both ways. They take the id 20260301 or the version 1.2.3 for a date, and would sort by it.
They see no date in 15 janvier 2026 or 0000-00-00, which must be refused and not ignored.
"""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.tseries.api import guess_datetime_format

from safe_rl._cells import is_text, text_array

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
# How a date begins. Whatever follows it, such as a time of day, is left to the libraries.
_DATE_SHAPE = re.compile(
    rf"""
      (?P<year_first>
          \d{{4}} (?P<mark>[-/.]) \d{{1,2}} (?P=mark) \d{{1,2}} (?![\d.])       # 2026-03-01
        | \d{{8}} (?: T\d | [ ]\d\d:\d\d )                                     # 20260301T09
      )
    | (?P<year_last>
          \d{{1,2}} (?P<slash>[-/]) \d{{1,2}} (?P=slash) (?:\d\d){{1,2}} \b     # 1/3/26
        | \d{{1,2}} \. \d{{1,2}} \. (?: \d{{4}} (?![\d.]) | \d\d,?[ ]\d )       # 1.3.2026
      )
    | (?P<month_name>
          (?: [a-z]+,?[ ] )?                                                 # Sunday,
          (?: \d{{1,2}} \.? [ /-]? {_MONTH} [ ,/-]* \d\d                       # 1 Mar 2026
            | {_MONTH} [ ]+ \d{{1,2}} \w* ,? [ ] \d\d                          # March 1st, 2026
          )
      )
    """,
    re.IGNORECASE | re.VERBOSE,
)
_FULL_YEAR = re.compile(r"\b(19|20)\d\d")
_YEAR_FIRST = re.compile(r"\d{4}[-/.]")
_YEAR_LAST_FIELDS = r"^\s*(\d{1,2})[-/.](\d{1,2})[-/.](\d{2,4})"
# A zone's name after a time of day. Names are ambiguous (CST is three zones), so pandas 3 refuses
# them. pandas 2 drops them, which puts 01:10 PST before 01:50 PDT.
_ZONE_NAME = r"(:\d\d(?:\.\d+)?(?: ?[AP]M)?) ?(?!UTC|GMT|[AP]M\b)[A-Z]{2,5}\b"
# Forms that pandas does not read, each with a replacement that it does.
_LOOSER_FORMS = (
    (_ZONE_NAME, r"\1"),
    (r"(/\d{4}):(\d\d:)", r"\1 \2"),  # a web server's 01/Mar/2026:09:30:00
    (r"(\d)[_T ](\d\d)[-.](\d\d)[-.](\d\d)\b", r"\1 \2:\3:\4"),  # 2026-03-01_09-30-00
)
_BLANKS = ("", "nan", "none", "nat", "<na>", "null")
_LONGEST_TIME = 100  # characters; a longer cell is no date-time, and would be slow to try
_SAMPLE_SIZE = 100  # cells by which a column is judged; a round number that is quick to examine
_MONTHS = 12


class Date(NamedTuple):
    """A `Date` holds the fields of a date such as 01/02/2026, whose day may be first or second."""

    first: int
    second: int
    year: int


class TimeReading(NamedTuple):
    """A `TimeReading` is one way to read a column as times, with NaT where a cell has none."""

    column: str
    times: np.ndarray


def of_steps(columns: Mapping[str, np.ndarray], time_format: str | None) -> list[TimeReading]:
    """Return the readings of all date-time columns, or only of the one called "time" if any is."""
    readings = [
        TimeReading(name, times)
        for name, values in flat_columns(columns)
        for times in _read_date_times(values, time_format)
    ]
    return [reading for reading in readings if reading.column.lower() == "time"] or readings


def named(name: str, values: np.ndarray, time_format: str | None) -> list[TimeReading]:
    """Return the readings of a column known to be the time: date-times, numbers or durations."""
    if values.dtype.kind in "iufm" and time_format is None:
        return [TimeReading(name, values)]
    cells = values if values.dtype.kind == "M" or is_text(values) else text_array(values)
    date_times = of_steps({name: cells}, time_format)
    if date_times:
        return date_times
    numbers = pd.to_numeric(values, errors="coerce")
    if pd.isna(numbers).all():  # such as 12:30:05
        return [TimeReading(name, pd.to_timedelta(cells, errors="coerce").to_numpy())]
    return [TimeReading(name, numbers)]


def unreadable(columns: Mapping[str, np.ndarray], time_format: str | None) -> list[TimeReading]:
    """Return the columns that look like date-times and cannot be read, as their cells' ranks."""
    readings = []
    for name, values in flat_columns(columns):
        if not is_text(values):
            continue
        sample = _sample(values)
        dates = [cell for cell in sample if _DATE_SHAPE.match(cell) and _FULL_YEAR.search(cell)]
        if _is_most(len(dates), sample) and not _read_date_times(np.array(dates), time_format):
            _, ranks = np.unique(values, return_inverse=True)
            readings.append(TimeReading(name, ranks))
    return readings


def flat_columns(columns: Mapping[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and the cells of each column that has a single value in each row."""
    for name, values in columns.items():
        if isinstance(values, np.ndarray) and values.ndim == 1:
            yield name, values


def share_of_dates(values: np.ndarray, time_format: str | None) -> float:
    """Return the share of cells that look like date-times, or 0 if most filled cells do not."""
    if values.dtype.kind == "M":
        return float(1 - np.isnat(values).mean())
    if not is_text(values):
        return 0.0
    sample = _sample(values)
    is_date = np.array([bool(_DATE_SHAPE.match(cell)) for cell in sample], dtype=bool)
    if time_format is not None:
        is_date |= _fits(sample, time_format)
    n_dates = int(is_date.sum())
    return n_dates / len(_evenly_spaced(values)) if _is_most(n_dates, sample) else 0.0


def holds_dates(values: np.ndarray) -> bool:
    """Return whether most of the filled cells in a column of text are dates, readable or not."""
    sample = {"cells": np.array(_sample(values), dtype=object)}
    return bool(of_steps(sample, None) or unreadable(sample, None))


def is_blank(values: np.ndarray) -> bool:
    """Return whether a column seems to hold nothing."""
    return not _sample(values) if is_text(values) else bool(pd.isna(values).all())


def loosened(values: np.ndarray) -> np.ndarray:
    """Rewrite date-times in forms that pandas reads. Dropping a zone's name may shift them."""
    for pattern, replacement in _LOOSER_FORMS:
        if any(re.search(pattern, cell) for cell in _sample(values)):
            values = text_array(re.sub(pattern, replacement, cell) for cell in values.tolist())
    return values


def dates_of(values: np.ndarray) -> set[Date]:
    """Return the distinct dates in a column of text that have the year last."""
    if not is_text(values) or not any(re.match(_YEAR_LAST_FIELDS, x) for x in _sample(values)):
        return set()
    beginnings = {cell[:12] for cell in values.tolist()}  # a date's ten characters, and some spaces
    matches = (re.match(_YEAR_LAST_FIELDS, beginning) for beginning in beginnings)
    return {
        Date(first=int(match[1]), second=int(match[2]), year=int(match[3]))
        for match in matches
        if match
    }


def shown_day_first(dates: set[Date]) -> bool | None:
    """Return whether the day comes first if a field above 12 shows that, and otherwise None."""
    if any(date.first > _MONTHS for date in dates):
        return True
    if any(date.second > _MONTHS for date in dates):
        return False
    return None


def _evenly_spaced(values: np.ndarray) -> np.ndarray:
    return values[:: max(1, len(values) // _SAMPLE_SIZE)]


def _sample(values: np.ndarray) -> list[str]:
    """Return some cells from all over a column of text, without the blank ones."""
    cells = (cell.strip()[:_LONGEST_TIME] for cell in _evenly_spaced(values).tolist())
    return [cell for cell in cells if cell.lower() not in _BLANKS]


def _is_most(count: int, sample: list[str]) -> bool:
    return 2 * count > len(sample)


def _fits(cells: list[str], time_format: str) -> np.ndarray:
    """Return which cells are written in a format."""
    return _parse(pd.Series(cells, dtype=object), time_format).notna().to_numpy()


def _read_date_times(values: np.ndarray, time_format: str | None) -> list[np.ndarray]:
    """Return each way to read a column as date-times. There are none, one, or for 01/02/26 two."""
    if not is_text(values):
        return [values] if values.dtype.kind == "M" else []
    sample = _sample(values)
    dates = [cell for cell in sample if _DATE_SHAPE.match(cell)]
    is_given = time_format is not None and _fits(sample, time_format).any()
    given_format = time_format if is_given else None
    if given_format is None and not _is_most(len(dates), sample):
        return []

    if time_format is None and _read_iso(np.array(dates[:1])) is not None:
        iso_times = _read_iso(values)
        if iso_times is not None:
            return [iso_times]

    codes, distinct = pd.factorize(values.astype(object))
    text = pd.Series(distinct, dtype=object).str.strip()
    if given_format is None:
        readings = _read_unknown_format(text, dates)
    else:
        readings = [_parse(text, given_format)]
    return [times.to_numpy()[codes] for times in readings if times.notna().any()]


def _read_iso(values: np.ndarray) -> np.ndarray | None:
    """Return the times if every cell is ISO 8601, which Arrow reads ten times as fast as pandas."""
    cells = pa.array(values)
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            return np.asarray(cells.cast(pa.timestamp("us", zone)).cast(pa.timestamp("us")))
    return None


def _read_unknown_format(text: pd.Series, dates: list[str]) -> list[pd.Series]:
    """Return each way to read a column, given some of its cells that have the shape of dates."""
    if any(re.search(_ZONE_NAME, cell) for cell in dates):
        return []
    example = dates[0]
    shape = _DATE_SHAPE.match(example)
    if shape and shape["year_first"]:
        return [_parse_mixed(text, "ISO8601", day_first=False)]
    field_orders = _possible_day_first(text) if shape and shape["year_last"] else [False]
    return [_parse_like(text, example, day_first=day_first) for day_first in field_orders]


def _possible_day_first(text: pd.Series) -> list[bool]:
    """Return the values of `day_first` under which no month is above 12, or both if neither is."""
    first, second, _year = text.str.extract(_YEAR_LAST_FIELDS).astype(float).max()
    possible = []
    if first <= _MONTHS:
        possible.append(False)
    if second <= _MONTHS:
        possible.append(True)
    return possible or [False, True]


def _parse_like(text: pd.Series, example: str, *, day_first: bool) -> pd.Series:
    """Parse a column by the format that pandas finds in one of its cells."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        usual_format = guess_datetime_format(example, dayfirst=day_first) or "mixed"
    return _parse_mixed(text, usual_format, day_first=day_first)


def _parse_mixed(text: pd.Series, usual_format: str, *, day_first: bool) -> pd.Series:
    """Parse a column by its usual format, which is fast, and then any other cells one by one."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        times = _parse(text, usual_format, day_first=day_first)
        rest = text[times.isna()]
        rest = rest[[len(x) <= _LONGEST_TIME and not re.search(_ZONE_NAME, x) for x in rest]]
        # Told that the day comes first, pandas would read 2026-04-05 as the fourth of May.
        is_year_first = np.array([bool(_YEAR_FIRST.match(cell)) for cell in rest], dtype=bool)
        if is_year_first.any():
            times = times.fillna(_parse(rest[is_year_first], "mixed"))
        if not is_year_first.all():
            times = times.fillna(_parse(rest[~is_year_first], "mixed", day_first=day_first))
    return times


def _parse(text: pd.Series, time_format: str, *, day_first: bool = False) -> pd.Series:
    """Return cells as times in UTC, with NaT for each that does not fit the format."""
    times = pd.to_datetime(text, format=time_format, dayfirst=day_first, errors="coerce", utc=True)
    return times.dt.tz_localize(None)
