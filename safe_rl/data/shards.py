"""A log too large for memory."""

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
_Span = dict[str, tuple[Any, Any]]  # the first and last start, by time column
_NO_ROWS = "the log's files have no rows; check the export"


class Shards(Log[Episodes]):
    """A folder of log files, for `hcope`, `risk_curve` and `SafetyGate.test` to take as their data.

    Each file is read alone, by a worker if there are any, and reduced to a few numbers an episode.
    So an episode must lie whole in one file.

    Args:
        folder: Holds the files, in any of the formats of `read_episodes`.
        spec: The horizon and the limits of the rewards. "auto" is as in `read_episodes`, and reads
            every file once more.
        **options: Those of `read_episodes`. `max_rows` applies to each file.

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
        found = [file.resolved() for file in folders.find(folder)]
        for file in found:
            formats.check_size(folders.rough_rows([file]), self._reader.max_rows)
        self._files = self._reader.arrange(found)
        self.paths = [file.path for file in self._files]
        self._sizes: dict[str, int] = {}  # the episodes of each file that has any, once it is read
        self._opening: Episodes | None = None  # the first episode, once the log is settled
        self._has_action_chances = False
        if not isinstance(spec, ReturnSpec):
            spec = ranges.shared(list(self.map(operator.attrgetter("spec"))))
            self._reader = dataclasses.replace(self._reader, spec=spec)
        self.spec = spec

    def first(self) -> Episodes:
        """The first shard that has rows."""
        first = next(self._shards(), None)
        if first is None:
            raise ValueError(_NO_ROWS)
        if self._opening is None:
            day_first = self._day_first(first)
            self._opening = dataclasses.replace(
                first[:1], action_chances=implied.action_chances(first)
            )
            if day_first is not None:
                self._reader = dataclasses.replace(self._reader, day_first=day_first)
                return self.first()
        return first

    def _settled_opening(self) -> Episodes:
        """The first episode, after settling how every file's dates are to be read."""
        if self._opening is None:
            self.first()
        return cast(Episodes, self._opening)

    def prepare_for(self, candidate: Policy | str) -> None:
        """Find out whether every action's probability is implied, if this candidate could use it.

        That holds for the whole log or not at all, so it takes one more reading of every file.

        Args:
            candidate: A policy, or the name of a column of its probabilities.
        """
        opening = self._settled_opening()
        is_wanted = implied.declared_actions(candidate, opening) is not None
        if is_wanted and opening.action_chances is not None and not self._has_action_chances:
            chances = implied.joined(list(self.map(implied.action_chances)))
            self._reader = dataclasses.replace(self._reader, action_chances=chances)
            self._has_action_chances = True

    def _shards(self) -> Iterator[Episodes]:
        """The shards that have rows, read in this process."""
        for file in self._files:
            if (data := self._reader.read([file])) is not None:
                yield data

    def _day_first(self, first: Episodes) -> bool | None:
        """Whether dates such as 01/02/2026 have the day first; None if the log has none such."""
        if first.start_times is None or self._reader.time_format is not None:
            return None
        named = [name for name, role in first.roles.items() if role == "time"]
        name = named[0] if named else starts.find(first.columns, None)
        if name is None or not times.dates_of(first.columns[name]):
            return None
        dates: set[times.Date] = set()
        for shard in self._shards():
            if (key := find(name, shard.columns)) is not None:
                dates |= times.dates_of(shard.columns[key])
            if times.shown_day_first(dates) is not None:
                break
        return starts.settle_day_first(name, dates, dates)

    def map(self, function: Callable[[Episodes], T], n_jobs: int | None = None) -> Iterator[T]:
        """A function of each shard that has rows, in order.

        Args:
            function: Is given a shard's episodes.
            n_jobs: Worker processes; -1 for one a core.
        """
        self._settled_opening()
        apply = functools.partial(_apply, self._reader, function)
        suspects = []
        labels: dict[str, None] = {}  # a set that keeps its order
        sizes: dict[str, int] = {}
        before: _Span = {}
        for index, found in enumerate(_parallel.imap(apply, self._files, n_jobs)):
            if found is not None:
                sizes[str(self.paths[index])] = found.size
                suspects.append(found.suspects)
                _check_spellings(labels, found.labels, self.paths[index])
                span = found.span
                early = [span[name][0] < before[name][1] for name in span if name in before]
                if early and all(early):
                    raise ValueError(
                        f"{self.paths[index]} starts earlier than the file before it ends, against "
                        "in_start_order; name the files in the order of time, or leave that out"
                    )
                before = span
                yield found.result
        if not sizes:
            raise ValueError(_NO_ROWS)
        unused.refuse(unused.joined(suspects))
        self._sizes = sizes

    def in_memory(self) -> None:
        """None: shards are read one at a time."""

    def check_identities(self, identities: np.ndarray) -> None:
        """Refuse an episode that occurs in two files.

        Args:
            identities: Those of every shard's episodes, joined in order.
        """
        if identity.has_repeated_labels(identities[:, identity.LABEL]):
            raise ValueError(
                "an episode id is repeated across shards; remove any copy of a file, and keep each "
                "episode whole in one file, under an id of its own. Ones that span files need "
                "read_episodes and a step column"
            )
        if sum(self._sizes.values()) != len(identities):
            list(self.map(len))
        ends = np.cumsum(list(self._sizes.values()))
        identity.check_files(dict(zip(self._sizes, np.split(identities, ends[:-1]), strict=True)))


@dataclasses.dataclass(frozen=True)
class _Reduced(Generic[T]):
    """A function's result on one shard, with what the checks across shards need to know."""

    result: T
    size: int
    span: _Span
    suspects: list[unused.Suspect]
    labels: list[str]


def _apply(
    reader: Reader, function: Callable[[Episodes], T], file: folders.LogFile
) -> _Reduced[T] | None:
    if (data := reader.read([file])) is None:
        return None
    try:
        return _Reduced(
            result=function(data),
            size=len(data),
            span=_span(reader, data) if reader.in_start_order else {},
            suspects=reader.suspects(data),
            labels=_text_actions(data),
        )
    except ValueError as error:
        raise ValueError(f"{file.path}: {error}") from error


def _text_actions(data: Episodes) -> list[str]:
    """A shard's distinct actions, if they are text and are few enough to be labels."""
    if not (isinstance(data.actions, np.ndarray) and is_text(data.actions)):
        return []
    labels = pd.unique(data.actions.ravel().astype(object)).tolist()
    return labels if len(labels) <= actions.MOST_LABELS else []


def _check_spellings(known: dict[str, None], labels: list[str], path: Path) -> None:
    """Add a file's actions to those of the files before it, of which none may be spelt alike."""
    new = [label for label in labels if label not in known]
    known.update(dict.fromkeys(new))
    if new and (pair := actions.alike_spellings(known)) is not None:
        usual, odd = pair
        raise ValueError(f"{path}: {odd!r:.60} {actions.misspelt(usual)}")


def _span(reader: Reader, data: Episodes) -> _Span:
    """When a shard's episodes started. Of two readings of a date, the lenient one counts."""
    firsts = {fold(name): column[data.offsets[:-1]] for name, column in data.columns.items()}
    if "time" in reader.named:
        names = [name for name in reader.named["time"] if name in firsts]
        clocks = [c for name in names for c in times.named(name, firsts[name], reader.time_format)]
    else:
        clocks = times.of_steps(firsts, reader.time_format)
    span: _Span = {}
    for name, values in clocks:
        if len(known := values[~pd.isna(values)]):
            first, last = span.get(name, (known[0], known[-1]))
            span[name] = max(first, known[0]), min(last, known[-1])
    return span
