"""`Shards`: a log that is too large for memory, and is read one file at a time."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar, Unpack, cast

import numpy as np
import pandas as pd

from safe_rl import _parallel, identity
from safe_rl._cells import find, fold, is_text
from safe_rl._types import PathLike
from safe_rl.data import implied, ranges
from safe_rl.data.episodes import Episodes
from safe_rl.data.log import Log
from safe_rl.data.returns import ReturnSpec, SpecLike
from safe_rl.data.steps import actions, starts, times, unused
from safe_rl.data.tables import folders, formats
from safe_rl.data.tables.reader import Reader, ReadOptions
from safe_rl.policies.base import Policy

T = TypeVar("T")
_Period = dict[str, tuple[Any, Any]]  # a file's first and last start of an episode, by time column
_NO_ROWS = "the log's files have no rows; check the export"


class Shards(Log[Episodes]):
    """`Shards` is a folder of log files that `hcope`, `risk_curve` and `SafetyGate.test` can take.

    Each file, or *shard*, is read on its own, by a worker if there are any, and is reduced to a few
    numbers for each episode. So the log need not fit into memory, but every episode must lie whole
    in one file.

    Args:
        folder: The folder of files, which may be in any format that `read_episodes` reads.
        spec: The horizon and the limits of the rewards, or "auto" as in `read_episodes`. "auto"
            takes one more reading of every file.
        **options: The options of `read_episodes`. `max_rows` applies to each file.

    Examples:
        >>> import pathlib
        >>> import safe_rl as srl
        >>> env = "SafeRL/SimpleGridworld-v0"
        >>> data = srl.collect(env, srl.baseline_policy(env), 40, seed=0)
        >>> pathlib.Path("days").mkdir(exist_ok=True)
        >>> data[:25].to_frame().to_parquet("days/monday.parquet")
        >>> data[25:].to_frame().to_csv("days/tuesday.csv.gz", index=False)
        >>> list(srl.Shards("days", spec=data.spec).map(len))
        [25, 15]
    """

    def __init__(self, folder: PathLike, *, spec: SpecLike, **options: Unpack[ReadOptions]) -> None:
        self._reader = Reader(spec=spec, is_whole_log=False, **options)
        files = [file.resolved() for file in folders.find(folder)]
        for file in files:
            formats.check_size(folders.rough_rows([file]), self._reader.max_rows)
        self._files = self._reader.arrange(files)
        self.paths = [file.path for file in self._files]
        self._episodes_by_file: dict[str, int] = {}  # known once every file has been read
        self._first_episode: Episodes | None = None  # known once `first` has been called
        self._has_action_chances = False
        if not isinstance(spec, ReturnSpec):
            spec = ranges.shared(list(self.map(operator.attrgetter("spec"))))
            self._reader = dataclasses.replace(self._reader, spec=spec)
        self.spec = spec

    def first(self) -> Episodes:
        """Return the episodes of the first shard that has rows."""
        shard = next(self._shards(), None)
        if shard is None:
            raise ValueError(_NO_ROWS)
        if self._first_episode is not None:
            return shard

        # This is the first reading, so it must be settled how all the files write their dates.
        day_first = self._day_first(shard)
        self._first_episode = dataclasses.replace(
            shard[:1], action_chances=implied.action_chances(shard)
        )
        if day_first is None:
            return shard
        self._reader = dataclasses.replace(self._reader, day_first=day_first)
        return self.first()

    def map(self, function: Callable[[Episodes], T], n_jobs: int | None = None) -> Iterator[T]:
        """Apply a function to each shard that has rows, and yield the results in order.

        Args:
            function: The function to call with each shard's episodes.
            n_jobs: How many worker processes to use, or -1 for one on each core.
        """
        self._settle()
        reduce_file = functools.partial(_reduce_file, self._reader, function)
        suspects = []
        known_actions: dict[str, None] = {}  # a set that keeps its order
        episodes_by_file: dict[str, int] = {}
        previous_period: _Period = {}
        for index, shard in enumerate(_parallel.imap(reduce_file, self._files, n_jobs)):
            if shard is None:
                continue
            path = self.paths[index]
            _check_spellings(known_actions, shard.text_actions, path)
            _check_follows(previous_period, shard.period, path)
            previous_period = shard.period
            episodes_by_file[str(path)] = shard.n_episodes
            suspects.append(shard.suspects)
            yield shard.result
        if not episodes_by_file:
            raise ValueError(_NO_ROWS)
        unused.refuse(unused.joined(suspects))
        self._episodes_by_file = episodes_by_file

    def in_memory(self) -> None:
        """Return None, because the shards are never in memory together."""

    def check_identities(self, identities: np.ndarray) -> None:
        """Refuse a log in which an episode occurs in two files.

        Args:
            identities: The identities of every shard's episodes, joined in order.
        """
        if identity.has_repeated_labels(identities[:, identity.LABEL]):
            raise ValueError(
                "an episode id is repeated across shards; remove any copy of a file, and keep each "
                "episode whole in one file, under an id of its own. Ones that span files need "
                "read_episodes and a step column"
            )
        if sum(self._episodes_by_file.values()) != len(identities):
            list(self.map(len))  # a full reading counts each file's episodes
        ends = np.cumsum(list(self._episodes_by_file.values()))
        by_file = zip(self._episodes_by_file, np.split(identities, ends[:-1]), strict=True)
        identity.check_files(dict(by_file))

    def prepare_for(self, candidate: Policy | str) -> None:
        """Find out whether the log implies every action's probability, if the candidate can use it.

        A log that gives only the probability of the action taken may imply the others, for example
        if each action always has the same probability. That must hold across all the files, so
        finding out takes one more reading of each.

        Args:
            candidate: A policy, or the name of a column of its probabilities.
        """
        first_episode = self._settle()
        knows_actions = implied.declared_actions(candidate, first_episode) is not None
        is_useful = knows_actions or first_episode.actions_declared
        if is_useful and first_episode.action_chances is not None and not self._has_action_chances:
            chances = implied.joined(list(self.map(implied.action_chances)))
            self._reader = dataclasses.replace(self._reader, action_chances=chances)
            self._has_action_chances = True

    def _settle(self) -> Episodes:
        """Settle how the files' dates are read, if not yet done. Return the first episode."""
        if self._first_episode is None:
            self.first()
        return cast(Episodes, self._first_episode)

    def _shards(self) -> Iterator[Episodes]:
        """Yield the episodes of each shard that has rows, read in this process."""
        for file in self._files:
            shard = self._reader.read([file])
            if shard is not None:
                yield shard

    def _day_first(self, first: Episodes) -> bool | None:
        """Return whether dates such as 01/02/2026 have the day first, or None if there are none.

        One file may not show it, so the files are read until some date does.
        """
        if first.start_times is None or self._reader.time_format is not None:
            return None
        named = [name for name, role in first.roles.items() if role == "time"]
        time_column = named[0] if named else starts.find(first.columns, None)
        if time_column is None or not times.dates_of(first.columns[time_column]):
            return None
        dates: set[times.Date] = set()
        for shard in self._shards():
            key = find(time_column, shard.columns)
            if key is not None:
                dates |= times.dates_of(shard.columns[key])
            if times.shown_day_first(dates) is not None:
                break
        return starts.settle_day_first(time_column, dates, dates)


@dataclasses.dataclass(frozen=True)
class _ReducedShard(Generic[T]):
    """This holds a function's result on one shard, and what the checks across shards need.

    Attributes:
        result: What the function returned.
        n_episodes: How many episodes the shard has.
        period: When its episodes started, if the log is declared to be in start order.
        suspects: Its columns that were given no role, and may be units, weights or counts.
        text_actions: Its distinct actions, if they are labels in text.
    """

    result: T
    n_episodes: int
    period: _Period
    suspects: list[unused.Suspect]
    text_actions: list[str]


def _reduce_file(
    reader: Reader, function: Callable[[Episodes], T], file: folders.LogFile
) -> _ReducedShard[T] | None:
    """Read one file and apply `function` to its episodes. Return None if the file has no rows."""
    data = reader.read([file])
    if data is None:
        return None
    try:
        return _ReducedShard(
            result=function(data),
            n_episodes=len(data),
            period=_period(reader, data) if reader.in_start_order else {},
            suspects=reader.suspects(data),
            text_actions=_text_actions(data),
        )
    except ValueError as error:
        raise ValueError(f"{file.path}: {error}") from error


def _text_actions(data: Episodes) -> list[str]:
    """Return a shard's distinct actions, if they are text and are few enough to be labels."""
    if not (isinstance(data.actions, np.ndarray) and is_text(data.actions)):
        return []
    labels = pd.unique(data.actions.ravel().astype(object)).tolist()
    return labels if len(labels) <= actions.MOST_LABELS else []


def _check_spellings(known: dict[str, None], labels: list[str], path: Path) -> None:
    """Add a file's actions to `known`, and refuse one that is another spelling of a known one."""
    new = [label for label in labels if label not in known]
    if not new:
        return
    known.update(dict.fromkeys(new))
    pair = actions.alike_spellings(known)
    if pair is not None:
        usual, odd = pair
        raise ValueError(f"{path}: {odd!r:.60} {actions.misspelt(usual)}")


def _period(reader: Reader, data: Episodes) -> _Period:
    """Return when a shard's first and last episodes started, by each of its time columns.

    If a column's dates can be read in two ways, the narrower period is returned, so that an order
    is refused only if it is wrong under both readings.
    """
    first_rows = {fold(name): column[data.offsets[:-1]] for name, column in data.columns.items()}
    if "time" in reader.named:
        readings = [
            reading
            for name in reader.named["time"]
            if name in first_rows
            for reading in times.named(name, first_rows[name], reader.time_format)
        ]
    else:
        readings = times.of_steps(first_rows, reader.time_format)

    period: _Period = {}
    for name, values in readings:
        known = values[~pd.isna(values)]
        if len(known):
            first, last = period.get(name, (known[0], known[-1]))
            period[name] = (max(first, known[0]), min(last, known[-1]))
    return period


def _check_follows(previous: _Period, period: _Period, path: Path) -> None:
    """Refuse a file that, by every time column, starts before the previous file's last episode."""
    is_early = [
        first < previous[name][1] for name, (first, _) in period.items() if name in previous
    ]
    if is_early and all(is_early):
        raise ValueError(
            f"{path} starts earlier than the file before it ends, against "
            "in_start_order; name the files in the order of time, or leave that out"
        )
