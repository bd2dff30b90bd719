"""The columns that say when a step happened."""

import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.tseries.api import guess_datetime_format

from safe_rl._cells import is_text, text_array

_YEAR_FIRST = r"\d{4}([-/.])\d{1,2}\1\d{1,2}(?![\d.])|\d{8}(?:T\d| \d\d:\d\d)"
_YEAR_LAST = r"\d{1,2}([-/])\d{1,2}\2(\d\d){1,2}\b|\d{1,2}\.\d{1,2}\.(\d{4}(?![\d.])|\d\d,? \d)"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_WORDED = rf"([a-z]+,? )?(\d{{1,2}}\.?[ /-]?{_MONTH}[ ,/-]*\d\d|{_MONTH} +\d{{1,2}}\w*,? \d\d)"
_DATE = re.compile(f"{_YEAR_FIRST}|{_YEAR_LAST}|{_WORDED}", re.IGNORECASE)
_YEAR = re.compile(r"\b(19|20)\d\d")
_BLANK = ("", "nan", "none", "nat", "<na>", "null")
_DAY_AND_MONTH = r"^\s*(\d{1,2})[-/.](\d{1,2})[-/.](\d{2,4})"
# A zone's name after a time of day. Names are ambiguous (CST is three zones), so pandas 3 refuses
# them. pandas 2 drops them, which puts 01:10 PST before 01:50 PDT.
_ZONE_NAME = r"(:\d\d(?:\.\d+)?(?: ?[AP]M)?) ?(?!UTC|GMT|[AP]M\b)[A-Z]{2,5}\b"
_LOOSER_FORMS = (
    (_ZONE_NAME, r"\1"),
    (r"(/\d{4}):(\d\d:)", r"\1 \2"),  # a web server's 01/Mar/2026:09:30:00
    (r"(\d)[_T ](\d\d)[-.](\d\d)[-.](\d\d)\b", r"\1 \2:\3:\4"),  # 2026-03-01_09-30-00
)
_LONGEST_TIME = 100  # characters; a longer cell is no date-time, and would be slow to try


class Date(NamedTuple):
    """The fields of a date such as 01/02/2026, either of whose first two may be the day."""

    first: int
    second: int
    year: int


class Clock(NamedTuple):
    """One way to read a column as times, with NaT where a cell has none."""

    column: str
    times: np.ndarray


def of_steps(columns: Mapping[str, np.ndarray], time_format: str | None) -> list[Clock]:
    """The readings of a date-time column called time, or without one, of all date-time columns."""
    found = _clocks(columns, time_format)
    return [clock for clock in found if clock.column.lower() == "time"] or found


def _clocks(columns: Mapping[str, np.ndarray], time_format: str | None) -> list[Clock]:
    """Every reading of the columns that hold date-times. 01/02/2026 has two."""
    return [
        Clock(name, times)
        for name, values in columns.items()
        if isinstance(values, np.ndarray) and values.ndim == 1
        for times in _date_times(values, time_format)
    ]


def named(name: str, values: np.ndarray, time_format: str | None) -> list[Clock]:
    """The readings of a column that was named as the time: date-times, numbers or durations."""
    if values.dtype.kind in "iufm" and time_format is None:
        return [Clock(name, values)]
    cells = values if values.dtype.kind == "M" or is_text(values) else text_array(values)
    if found := _clocks({name: cells}, time_format):
        return found
    numbers = pd.to_numeric(values, errors="coerce")
    if pd.isna(numbers).all():  # such as 12:30:05
        return [Clock(name, pd.to_timedelta(cells, errors="coerce").to_numpy())]
    return [Clock(name, numbers)]


def unread(columns: Mapping[str, np.ndarray], time_format: str | None) -> list[Clock]:
    """The columns that look like date-times and cannot be read, as the ranks of their text."""
    found = []
    for name, values in columns.items():
        if isinstance(values, np.ndarray) and values.ndim == 1 and is_text(values):
            sample = _sample(values)
            dates = [cell for cell in sample if _DATE.match(cell) and _YEAR.search(cell)]
            if 2 * len(dates) > len(sample) and not _date_times(np.array(dates), time_format):
                found.append(Clock(name, np.unique(values, return_inverse=True)[1]))
    return found


def share_of_dates(values: np.ndarray, time_format: str | None) -> float:
    """The share of a column's cells that look like date-times; 0 if most filled ones do not."""
    if values.dtype.kind == "M":
        return float(1 - np.isnat(values).mean())
    if not is_text(values):
        return 0.0
    sample = _sample(values)
    is_date = np.array([bool(_DATE.match(cell)) for cell in sample], dtype=bool)
    if time_format is not None:
        is_date |= _parse(pd.Series(sample, dtype=object), format=time_format).notna().to_numpy()
    return is_date.sum() / len(_spread(values)) if 2 * is_date.sum() > len(sample) else 0.0


def holds_dates(values: np.ndarray) -> bool:
    """Whether most of the filled cells in a column of text are dates or date-times."""
    sample = {"cells": np.array(_sample(values), dtype=object)}
    return bool(_clocks(sample, None) or unread(sample, None))


def is_blank(values: np.ndarray) -> bool:
    """Whether a column seems to hold nothing."""
    return not _sample(values) if is_text(values) else bool(pd.isna(values).all())


def loosened(values: np.ndarray) -> np.ndarray:
    """Date-times in forms that pandas reads, for a use that can bear an error of some hours."""
    for pattern, plain in _LOOSER_FORMS:
        if any(re.search(pattern, cell) for cell in _sample(values)):
            values = text_array(re.sub(pattern, plain, cell) for cell in values.tolist())
    return values


def dates_of(values: np.ndarray) -> set[Date]:
    """The distinct dates in a column of text that have the year last."""
    if not is_text(values) or not any(re.match(_DAY_AND_MONTH, x) for x in _sample(values)):
        return set()
    starts = {cell[:12] for cell in values.tolist()}
    matches = (re.match(_DAY_AND_MONTH, start) for start in starts)
    return {
        Date(first=int(match[1]), second=int(match[2]), year=int(match[3]))
        for match in matches
        if match
    }


def shown_day_first(dates: set[Date]) -> bool | None:
    """Whether the day comes first, if a field above 12 shows that."""
    if any(date.first > 12 for date in dates):
        return True
    return False if any(date.second > 12 for date in dates) else None


def _spread(values: np.ndarray) -> np.ndarray:
    """About a hundred cells from all over a column."""
    return values[:: max(1, len(values) // 100)]


def _sample(values: np.ndarray) -> list[str]:
    cells = (cell.strip()[:_LONGEST_TIME] for cell in _spread(values).tolist())
    return [cell for cell in cells if cell.lower() not in _BLANK]


def _date_times(values: np.ndarray, time_format: str | None) -> list[np.ndarray]:
    if not is_text(values):
        return [values] if values.dtype.kind == "M" else []
    sample = _sample(values)
    dates = [cell for cell in sample if _DATE.match(cell)]
    if time_format is not None:
        fits = _parse(pd.Series(sample, dtype=object), format=time_format).notna()
        dates = sample if fits.any() else dates
    if 2 * len(dates) <= len(sample):
        return []
    if time_format is None and re.match(r"\d{4}-", dates[0]):
        # Arrow reads ISO 8601 ten times as fast as pandas, and refuses anything else.
        for zone in (None, "UTC"):
            with suppress(pa.ArrowInvalid):
                times = pa.array(values).cast(pa.timestamp("us", zone))
                return [np.asarray(times.cast(pa.timestamp("us")))]
    codes, cells = pd.factorize(values.astype(object))
    text = pd.Series(cells, dtype=object).str.strip()
    if time_format is not None and fits.any():
        readings = [_parse(text, format=time_format)]
    elif any(re.search(_ZONE_NAME, cell) for cell in dates):
        return []
    elif re.match(r"\d{4}", dates[0]):
        readings = [_like(text, dates[0], False, "ISO8601")]
    elif not re.match(r"\d+[-/.]\d", dates[0]):
        readings = [_like(text, dates[0], False)]
    else:
        fields = text.str.extract(r"^(\d+)[-/.](\d+)").astype(float).max()
        possible = [dayfirst for dayfirst in (False, True) if fields[int(dayfirst)] <= 12]
        readings = [_like(text, dates[0], dayfirst) for dayfirst in possible or (False, True)]
    return [times.to_numpy()[codes] for times in readings if times.notna().any()]


def _like(text: pd.Series, example: str, dayfirst: bool, form: str | None = None) -> pd.Series:
    """Parse by the form of one cell, which is fast, and the cells of other forms one by one."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        form = form or guess_datetime_format(example, dayfirst=dayfirst) or "mixed"
        times = _parse(text, format=form, dayfirst=dayfirst)
        rest = text[times.isna()]
        rest = rest[[len(x) <= _LONGEST_TIME and not re.search(_ZONE_NAME, x) for x in rest]]
        return times.fillna(_parse(rest, format="mixed", dayfirst=dayfirst)) if len(rest) else times


def _parse(text: pd.Series, **options: object) -> pd.Series:
    return pd.to_datetime(text, errors="coerce", utc=True, **options).dt.tz_localize(None)
