"""A log too large for memory."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from safe_rl import _archive, _parallel, identity
from safe_rl.data import files
from safe_rl.data.episodes import Episodes
from safe_rl.data.log import Log
from safe_rl.data.tables import Reader
from safe_rl.returns import ReturnSpec


class Shards(Log):
    """A folder of log files, for `hcope`, `risk_curve` and `SafetyGate.test` to take as their data.

    Each file is read alone, by a worker if there are any, and reduced to a few numbers an episode.
    So an episode must lie whole in one file. The options are those of `read_episodes`.
    """

    def __init__(self, folder: _archive.PathLike, *, spec: ReturnSpec, **options: Any) -> None:
        self.spec, self._reader = spec, Reader(spec=spec, **options)
        self.paths = [path.resolve() for path in files.shards(folder)]
        for path in self.paths:
            files.check_size(files.rough_rows([path]), self._reader.max_rows)

    def first(self) -> Episodes:
        """The first shard."""
        return self._reader.read(self.paths[:1])

    def map(self, function: Callable[[Episodes], Any], n_jobs: int | None = None) -> Iterator[Any]:
        """`function` of each shard's episodes, in order."""
        apply = functools.partial(_apply, self._reader, function)
        return _parallel.imap(apply, enumerate(self.paths), n_jobs)

    def in_memory(self) -> None:
        """None: shards are read one at a time."""

    def check_identities(self, identities: np.ndarray) -> None:
        """Refuse an id that occurs in two files."""
        if identity.has_repeated_labels(identities[:, identity.LABEL]):
            raise ValueError(
                "an episode id is repeated across shards; keep each episode whole in one file, "
                "under an id of its own. Ones that span files need read_episodes and a step column"
            )


def _apply(reader: Reader, function: Callable[[Episodes], Any], shard: tuple[int, Path]) -> Any:
    index, path = shard
    data = reader.read([path], index)
    try:
        return function(data)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
