"""Dividing a log's episodes into segments, by a feature or by when they began."""

import datetime
import itertools
from typing import NamedTuple

import numpy as np

from safe_rl.data import labelled
from safe_rl.data.episodes import Episodes
from safe_rl.policies.rules.tree import written
from safe_rl.search.one_step.splits import Feature, features_of, round_thresholds

# These keep the page short.
_MOST_FEATURES = 100  # with more, as an image has, there are no segments
_BINS = 4  # of a number
_MOST_LEVELS = 6  # of a category
_PERIODS = 8
_LONGEST_NAME = 60
_YEARS_IN_SECONDS = (6.3e8, 4.1e9)  # from 1990 to 2100; other times are shown as numbers
_SECONDS_A_DAY = 86_400


class Segment(NamedTuple):
    """A `Segment` has a name, and flags the episodes that it holds."""

    name: str
    members: np.ndarray


def by_feature(data: Episodes) -> dict[str, list[Segment]]:
    """Return the segments of each feature that has several, by the episodes' first rows."""
    rows = {} if data.observations is None else labelled.rows_of(data)
    if len(rows) > _MOST_FEATURES:
        return {}
    first_rows = {name: cells[data.offsets[:-1]] for name, cells in rows.items()}
    found = {}
    for feature in features_of(first_rows, labelled.categories_of(data)):
        segments = _of_number(feature) if feature.levels is None else _of_category(feature)
        segments = [segment for segment in segments if segment.members.any()]
        if len(segments) > 1:
            found[feature.name] = segments
    return found


def _of_number(feature: Feature) -> list[Segment]:
    ends = [written(end) for end in round_thresholds(feature.ordered, _BINS).tolist()]
    if not ends:
        return []
    middle = [f"over {low}, up to {high}" for low, high in itertools.pairwise(ends)]
    names = [f"up to {ends[0]}", *middle, f"over {ends[-1]}", "missing"]
    codes = feature.codes(_BINS)
    return [Segment(name, codes == code) for code, name in enumerate(names)]


def _of_category(feature: Feature) -> list[Segment]:
    levels = feature.levels or ()
    counts = np.bincount(feature.cells, minlength=len(levels))[: len(levels)]
    commonest = np.sort(np.argsort(-counts, kind="stable")[:_MOST_LEVELS])
    segments = []
    for code in commonest:
        level = levels[code]
        name = level if isinstance(level, str) else "missing" if level is None else written(level)
        segments.append(Segment(name[:_LONGEST_NAME], feature.cells == code))
    return [*segments, Segment("all others", ~np.isin(feature.cells, commonest))]


def by_time(data: Episodes) -> list[Segment]:
    """Return consecutive periods of about equal size, each named by its start."""
    times = data.start_times
    if times is None or np.isnan(times).all():
        return []
    shares = np.arange(_PERIODS) / _PERIODS
    starts = np.unique(np.nanquantile(times, shares, method="lower"))
    periods = np.where(np.isnan(times), -1, np.searchsorted(starts, times, "right") - 1)
    is_short = np.nanmax(times) - starts[0] < _PERIODS * _SECONDS_A_DAY
    with_hour = bool(is_short and np.nanmax(times % _SECONDS_A_DAY))
    return [
        Segment(time_in_words(start, with_hour=with_hour), periods == period)
        for period, start in enumerate(starts)
    ]


def period_in_words(times: np.ndarray | None) -> str:
    """Return from when to when some episodes began."""
    if times is None or np.isnan(times).all():
        return "not known: the log has no times"
    first, last = (time_in_words(each(times), with_hour=False) for each in (np.nanmin, np.nanmax))
    return first if first == last else f"{first} to {last}"


def time_in_words(time: float, *, with_hour: bool) -> str:
    """Return a start time as a date, or as the log's own number if it is not seconds since 1970."""
    if not _YEARS_IN_SECONDS[0] <= time <= _YEARS_IN_SECONDS[1]:
        return f"{time:.15g}"
    moment = datetime.datetime.fromtimestamp(time, datetime.UTC)
    return moment.strftime("%Y-%m-%d %H:%M" if with_hour else "%Y-%m-%d")
