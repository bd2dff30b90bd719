"""A log too large for memory."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, Unpack

import numpy as np
import pandas as pd

from safe_rl import _parallel, identity
from safe_rl._cells import fold
from safe_rl._types import PathLike
from safe_rl.data import ranges
from safe_rl.data.episodes import Episodes
from safe_rl.data.log import Log
from safe_rl.data.steps import times
from safe_rl.data.tables import folders, formats
from safe_rl.data.tables.reader import Reader, ReadOptions
from safe_rl.returns import ReturnSpec, SpecLike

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
        self._reader = Reader(spec=spec, **options)
        found = [file.resolved() for file in folders.find(folder)]
        for file in found:
            formats.check_size(folders.rough_rows([file]), self._reader.max_rows)
        self._files = self._reader.arrange(found)
        self.paths = [file.path for file in self._files]
        self._sizes: dict[str, int] = {}  # the episodes of each file that has any, once it is read
        if not isinstance(spec, ReturnSpec):
            spec = ranges.shared(list(self.map(operator.attrgetter("spec"))))
            self._reader = dataclasses.replace(self._reader, spec=spec)
        self.spec = spec

    def first(self) -> Episodes:
        """The first shard that has rows."""
        for file in self._files:
            if (data := self._reader.read([file])) is not None:
                return data
        raise ValueError(_NO_ROWS)

    def map(self, function: Callable[[Episodes], T], n_jobs: int | None = None) -> Iterator[T]:
        """A function of each shard that has rows, in order.

        Args:
            function: Is given a shard's episodes.
            n_jobs: Worker processes; -1 for one a core.
        """
        apply = functools.partial(_apply, self._reader, function)
        sizes: dict[str, int] = {}
        before: _Span = {}
        for index, found in enumerate(_parallel.imap(apply, self._files, n_jobs)):
            if found is not None:
                result, sizes[str(self.paths[index])], span = found
                early = [span[name][0] < before[name][1] for name in span if name in before]
                if early and all(early):
                    raise ValueError(
                        f"{self.paths[index]} starts earlier than the file before it ends, against "
                        "in_start_order; name the files in the order of time, or leave that out"
                    )
                before = span
                yield result
        if not sizes:
            raise ValueError(_NO_ROWS)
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


def _apply(
    reader: Reader, function: Callable[[Episodes], T], file: folders.LogFile
) -> tuple[T, int, _Span] | None:
    if (data := reader.read([file])) is None:
        return None
    try:
        return function(data), len(data), _span(reader, data) if reader.in_start_order else {}
    except ValueError as error:
        raise ValueError(f"{file.path}: {error}") from error


def _span(reader: Reader, data: Episodes) -> _Span:
    """When a shard's episodes started. Of two readings of a date, the lenient one counts."""
    starts = {fold(name): column[data.offsets[:-1]] for name, column in data.columns.items()}
    if "time" in reader.named:
        names = [name for name in reader.named["time"] if name in starts]
        clocks = [c for name in names for c in times.named(name, starts[name], reader.time_format)]
    else:
        clocks = times.of_steps(starts, reader.time_format)
    span: _Span = {}
    for name, values in clocks:
        if len(known := values[~pd.isna(values)]):
            first, last = span.get(name, (known[0], known[-1]))
            span[name] = max(first, known[0]), min(last, known[-1])
    return span
