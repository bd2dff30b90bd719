"""The file `<record>.episodes`, which takes a deployment's live traffic.

It is apart from the record because it needs the opposite things. The record is written seldom, and
must be whole in one file. Traffic is written at every step, so it uses SQLite's write-ahead log: a
commit then takes one sync, and no reader waits for it.
"""

import sqlite3
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from safe_rl.storage.database import forks
from safe_rl.storage.database.base import DEFAULT_TIMEOUT, FORMAT_VERSION
from safe_rl.storage.database.sqlite import header
from safe_rl.storage.database.sqlite.schema import EVENT_TABLES
from safe_rl.storage.database.sqlite.transactions import when_free

T = TypeVar("T")
# The longest pause between attempts to write, in seconds. A commit takes a fraction of a
# millisecond, and a process that paused for longer would lose its turn again and again.
_LONGEST_PAUSE = 0.0004


def path_beside(record: Path) -> Path:
    """Return the file that takes the live traffic of a record."""
    return record.with_name(f"{record.name}.episodes")


class SQLiteEventLog:
    """An `EventLog` in a file or in memory. A process's threads take turns on one connection.

    Args:
        path: The file, or None for a log in memory.
        create: Whether the file may be missing.
    """

    def __init__(self, path: Path | None, *, create: bool) -> None:
        if path is not None and not create and not path.exists():
            raise ValueError(
                f"{path} is missing, and holds the deployment's episodes; put it back beside the "
                "record, and move a record with safe-rl copy"
            )
        self._path = path
        self._inode: int | None = None  # of the file that was first opened
        self._mode = "rwc" if create else "rw"
        self._lock = forks.ProcessLock()
        self._open: list[sqlite3.Connection] = []  # at most one
        weakref.finalize(self, _close_all, self._open)
        if path is not None:
            forks.closed_before_a_fork.add(self)

    def close(self) -> None:
        """Close the file until its next use. A child must not inherit its locks."""
        _close_all(self._open)

    def create_tables(self) -> None:
        for statement in ("PRAGMA journal_mode = WAL", *EVENT_TABLES):
            self.read(statement)
        self.read(f"PRAGMA application_id = {header.APPLICATION_ID}")
        self.read(f"PRAGMA user_version = {FORMAT_VERSION}")

    def read(self, statement: str, *values: Any) -> list[Any]:
        return self._run(lambda connection: connection.execute(statement, values).fetchall())

    def write(self, statement: str, rows: Sequence[Sequence[Any]]) -> int:
        def commit(connection: sqlite3.Connection) -> int:
            if len(rows) == 1:
                return connection.execute(statement, rows[0]).rowcount
            connection.execute("BEGIN IMMEDIATE")
            with connection:
                return connection.executemany(statement, rows).rowcount

        return self._run(commit)

    def last_final_number(self) -> int:
        # Writers take turns, so events are committed in the order of their numbers.
        [(number,)] = self.read("SELECT MAX(number) FROM events")
        return number or 0

    def continue_numbers(self) -> None:
        """Do nothing, because SQLite goes on after the greatest number by itself."""

    def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        def attempt() -> T:
            with self._lock.of_this_process(), forks.postponed:
                return work(self._connection())

        try:
            return when_free(attempt, time.monotonic() + DEFAULT_TIMEOUT, _LONGEST_PAUSE)
        except sqlite3.Error as error:
            if header.is_damage(error):
                raise ValueError(f"{self._path} is damaged; restore it from a copy") from error
            raise OSError(
                f"cannot use {self._path} ({error}), so nothing took effect; check its disk, its "
                "permissions and the processes that hold it"
            ) from error

    def _connection(self) -> sqlite3.Connection:
        if not self._open:
            name = "file::memory:"
            if self._path is not None:
                name = f"{header.uri(self._path)}?mode={self._mode}"
            connection = header.connect(name)
            try:
                connection.execute("PRAGMA synchronous = FULL")  # a commit survives a power cut
            except BaseException:
                connection.close()
                raise
            self._open.append(connection)
        if self._path is not None:
            self._require_same_file(self._path)
        return self._open[0]

    def _require_same_file(self, path: Path) -> None:
        """Refuse to go on in a file that has lost its name, where nobody would find the steps."""
        inode = path.stat().st_ino
        self._inode = self._inode or inode
        if inode != self._inode:
            raise OSError(f"{path} was replaced; stop every process that uses it, and start again")


def _close_all(connections: list[sqlite3.Connection]) -> None:
    while connections:
        connections.pop().close()
