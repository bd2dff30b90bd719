"""Transactions on an SQLite database, in a file or in memory.

Each transaction on a file begins with the file that then has its name, and with no page cached.
So nothing is remembered from a file that has since been restored from a copy.
"""

import os
import sqlite3
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from safe_rl.storage.database import forks
from safe_rl.storage.database.base import FORMAT_VERSION
from safe_rl.storage.database.sqlite import header
from safe_rl.storage.database.sqlite.write_lock import WriteLock

T = TypeVar("T")
# The seconds between attempts to get a lock, which double from the first to the longest. A commit
# holds its lock for about a millisecond, so the first pauses are shorter than that. The longest is
# the most delay that waiting adds once the lock is free.
_FIRST_PAUSE = 0.0002
_LONGEST_PAUSE = 0.004


class _FileState(NamedTuple):
    """What changes if a file is written to, or if another file takes its name."""

    inode: int
    size: int
    modified: int


class Transaction:
    """A connection that has begun a transaction. Create it while forks are postponed.

    Args:
        connection: The connection.
        writing: Whether the transaction has the right to write.
        undo: Undoes whatever has not been committed, and lets go of the connection's locks.

    Attributes:
        inherited: Whether this process is a child that was forked during the transaction.
    """

    def __init__(
        self, connection: sqlite3.Connection, *, writing: bool, undo: Callable[[], None]
    ) -> None:
        self.writing = writing
        self.inherited = False
        self._connection = connection
        self._undo = undo
        self._changes_before = connection.total_changes
        self._may_have_a_journal = False
        self._postpones_forks = False
        forks.child_cleanups.add(self._leave_to_parent)
        if not writing:  # a commit that a fork waits for may itself be waiting for this reader
            self._postpone_forks()

    @property
    def has_changes(self) -> bool:
        """Whether any row has been written."""
        return self._connection.total_changes != self._changes_before

    def execute(self, statement: str, values: Sequence[Any] = ()) -> list[Any]:
        """Run one statement, and return its rows."""
        if self.inherited:
            raise sqlite3.OperationalError("the transaction belongs to the parent process")
        if self.writing and not statement.startswith("SELECT"):
            self._postpone_forks()
            self._may_have_a_journal = True
        if self._postpones_forks:
            return self._connection.execute(statement, values).fetchall()
        with forks.postponed:
            return self._connection.execute(statement, values).fetchall()

    def end(self) -> None:
        """Undo whatever has not been committed, and let waiting forks go ahead."""
        self._postpone_forks()
        try:
            if not self.inherited:
                forks.child_cleanups.discard(self._leave_to_parent)
                with suppress(sqlite3.Error):  # the journal undoes it at the next use anyway
                    self._undo()
        finally:
            forks.postponed.__exit__()

    def _postpone_forks(self) -> None:
        """Make forks wait from now until the transaction ends."""
        if not self._postpones_forks:
            forks.postponed.__enter__()
            self._postpones_forks = True

    def _leave_to_parent(self) -> None:
        """Give up a forked child's copy of the transaction.

        If it has written, its connection stays open, or it would delete the parent's journal.
        """
        self.inherited = True
        if not self._may_have_a_journal:
            forks.child_cleanups.discard(self._leave_to_parent)
            self._undo()


class InMemory:
    """A database in memory: one connection, which threads take in turn."""

    def __init__(self) -> None:
        self._connection = header.connect("file::memory:")
        self._lock = forks.ProcessLock()
        weakref.finalize(self, self._connection.close)

    @contextmanager
    def transaction(self, *, writing: bool) -> Iterator[Transaction]:
        """Yield a transaction, and commit it if the block ends well."""
        with self._lock.of_this_process():
            with forks.postponed:
                if writing:
                    self._connection.execute("BEGIN")
                undo = self._connection.rollback
                transaction = Transaction(self._connection, writing=writing, undo=undo)
            try:
                yield transaction
                if writing:
                    transaction.execute("COMMIT")
            finally:
                transaction.end()


class _ReadOnlyConnection:
    """A connection that is kept between transactions, since opening one costs more than a read."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # At most one connection, by the process that opened it and the inode of its file.
        self._open: dict[tuple[int, int | None], sqlite3.Connection] = {}
        weakref.finalize(self, _close_all, self._open)

    def get(self) -> sqlite3.Connection:
        """Return the connection, to the file that now has the name and with an empty cache."""
        state = _file_state(self._path)
        key = (os.getpid(), None if state is None else state.inode)
        if key not in self._open:
            self.close()
            self._open[key] = header.connect(f"{header.uri(self._path)}?mode=ro")
        # SQLite trusts its cache if the count of commits is the same, as a copy's may well be.
        self._open[key].execute("PRAGMA shrink_memory")
        return self._open[key]

    def close(self) -> None:
        """Close the connection, so that the next transaction opens another."""
        with forks.postponed:
            _close_all(self._open)


def _close_all(connections: dict[Any, sqlite3.Connection]) -> None:
    while connections:
        _, connection = connections.popitem()
        connection.close()


class InFile:
    """A database in a file.

    Readers do not queue behind a thread that writes, or that waits to. They do queue behind each
    other: SQLite lets the readers of one process share a lock, and if they overlapped without a
    pause, no other process could ever commit.

    Args:
        path: The file's absolute path.
        timeout: The seconds to wait for another process.
        shared: Whether other processes may know the file's name. If not, no `WriteLock` is taken.
    """

    def __init__(self, path: Path, *, timeout: float, shared: bool) -> None:
        self._path = path
        self._uri = header.uri(path)
        self._timeout = timeout
        self._shared = shared
        self._reader = _ReadOnlyConnection(path)
        self._reader_lock = forks.ProcessLock()
        self._writer_lock = forks.ProcessLock()

    def transaction(self, *, writing: bool) -> AbstractContextManager[Transaction]:
        """Return a context that yields a transaction, and commits it if the block ends well."""
        return self._writing() if writing else self._reading()

    def close(self) -> None:
        """Close the file until the next transaction. Windows cannot rename an open file."""
        with self._reader_lock.of_this_process():
            self._reader.close()

    @contextmanager
    def _reading(self) -> Iterator[Transaction]:
        deadline = time.monotonic() + self._timeout
        with self._reader_lock.of_this_process():
            transaction = when_free(self._begin_reading, deadline)
            try:
                yield transaction
            except BaseException:
                transaction.end()
                self._reader.close()  # it may have read the schema of a file that was half copied
                raise
            transaction.end()

    def _begin_reading(self) -> Transaction:
        """Make one attempt to begin a transaction that only reads."""
        with forks.postponed:
            try:
                connection = self._reader.get()
                connection.execute("BEGIN")
                self._checked_version(connection)  # the first read takes the lock
            except BaseException as error:
                self._reader.close()
                if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_READONLY_ROLLBACK:
                    self._recover()
                    raise BlockingIOError("a commit was left unfinished") from error
                raise
            return Transaction(connection, writing=False, undo=connection.rollback)

    def _recover(self) -> None:
        """Let SQLite undo the commit of a process that died, which a read-only connection can't."""
        lock = WriteLock(self._path)
        lock.acquire()
        try:
            with closing(header.connect(f"{self._uri}?mode=rw")) as connection:
                connection.execute("PRAGMA user_version")
        finally:
            lock.release()

    @contextmanager
    def _writing(self) -> Iterator[Transaction]:
        with self._writer_lock.of_this_process(), ExitStack() as held:
            deadline = time.monotonic() + self._timeout
            if self._shared:
                lock = WriteLock(self._path)
                when_free(lock.acquire, deadline)
                held.callback(lock.release)
            transaction, version, began_on = when_free(self._begin_writing, deadline)
            held.callback(transaction.end)
            try:
                yield transaction
            except Exception:
                self._require_unchanged(began_on)  # a replaced file is the likelier cause
                raise
            if version < FORMAT_VERSION and transaction.has_changes:
                transaction.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

            def commit() -> None:
                self._require_unchanged(began_on)
                transaction.execute("COMMIT")

            when_free(commit, time.monotonic() + self._timeout)

    def _begin_writing(self) -> tuple[Transaction, int, _FileState | None]:
        """Make one attempt to begin a transaction that writes.

        Returns:
            The transaction, the file's format version, and the state of the file as it began.
        """
        began_on = _file_state(self._path)
        with forks.postponed:
            connection = header.connect(f"{self._uri}?mode=rw")
            try:
                # A commit then survives a power cut, since the journal's removal is synced too.
                connection.execute("PRAGMA synchronous = EXTRA")
                # Until the commit, the file then stays as it is, and others can read it.
                connection.execute("PRAGMA cache_spill = OFF")
                connection.execute("BEGIN IMMEDIATE")
                version = self._checked_version(connection)
                if _file_state(self._path) != began_on:  # it may have opened one that is now gone
                    raise BlockingIOError("the file keeps changing")
            except BaseException:
                connection.close()
                raise
            return Transaction(connection, writing=True, undo=connection.close), version, began_on

    def _checked_version(self, connection: sqlite3.Connection) -> int:
        """Return the file's format version, or raise if it is later than this package's."""
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise ValueError(
                f"{self._path} has format version {version}; upgrade daedalus-rl to read it"
            )
        return version

    def _require_unchanged(self, began_on: _FileState | None) -> None:
        """Raise if the file has been overwritten or replaced since a transaction began."""
        if _file_state(self._path) != began_on:
            raise OSError(
                f"the record {self._path} was replaced during this call, so nothing took effect; "
                "call again to go on from the file that is there now"
            )


def _file_state(path: Path) -> _FileState | None:
    """Return the state of a file, or None if it cannot be found."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return _FileState(inode=found.st_ino, size=found.st_size, modified=found.st_mtime_ns)


def when_free(
    attempt: Callable[[], T], deadline: float, longest_pause: float = _LONGEST_PAUSE
) -> T:
    """Repeat an attempt for as long as it finds a lock held, up to the deadline."""
    pause = _FIRST_PAUSE
    while True:
        try:
            return attempt()
        except BlockingIOError as error:
            if time.monotonic() > deadline:
                raise sqlite3.OperationalError("database is locked") from error
        except sqlite3.Error as error:
            if header.primary_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, longest_pause)
