"""`Database`: transactions for any thread, with SQLite's errors turned into the package's own."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from safe_rl.storage.database.sqlite import header
from safe_rl.storage.database.sqlite.transactions import InFile, InMemory, Transaction

ChangeStamp: TypeAlias = tuple[int, ...]
"""A value that differs after any write to a database's file."""

# The seconds to wait for another process's transaction. It is a choice: far longer than a commit
# takes, and short enough for a server to notice that another process hangs.
DEFAULT_TIMEOUT = 60
# SQLITE_ERROR is among these because our statements are fixed, so only a damaged schema fails them.
_CODES_OF_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
# For how many nanoseconds two writes may share one time stamp, with room to spare. Kernels count in
# ticks of up to 16 ms, and some file systems in steps of up to 2 s.
_FINE_TICK = 50_000_000
_COARSE_TICK = 3_000_000_000


class _ThreadState(threading.local):
    """The transaction that the calling thread has open, if any."""

    transaction: Transaction | None = None


class Database:
    """An SQLite database that any number of threads and processes may use at once.

    A damaged file raises `ValueError`, and a file that cannot be used raises `OSError`.

    Args:
        path: The file. With None, the database lives in memory.
        timeout: The seconds to wait for another process's transaction.
        shared: Whether other processes may know the file's name.
    """

    def __init__(
        self, path: Path | None, *, timeout: float = DEFAULT_TIMEOUT, shared: bool = True
    ) -> None:
        self.path = None if path is None else path.resolve()
        self._location: InFile | InMemory
        if self.path is None:
            self._location = InMemory()
        else:
            self._location = InFile(self.path, timeout=timeout, shared=shared)
        self._thread = _ThreadState()

    @classmethod
    def create(cls, path: Path | None) -> "Database":
        """Return a database with no tables, in memory or at a scratch path that does not exist."""
        if path is not None:
            path.touch(exist_ok=False)
        database = cls(path, shared=False)
        with database.transaction():
            database.execute(f"PRAGMA application_id = {header.APPLICATION_ID}")
            database.execute(f"PRAGMA user_version = {header.FORMAT_VERSION}")
        return database

    @classmethod
    def open(cls, path: Path, *, timeout: float = DEFAULT_TIMEOUT) -> "Database":
        """Return an existing database, after checking it for damage."""
        database = cls(path, timeout=timeout)
        database.check()
        return database

    def close(self) -> None:
        """Close the file. The next transaction opens it again."""
        if isinstance(self._location, InFile):
            self._location.close()

    def forbid_writing(self) -> None:
        """Make every later write to a database in memory raise `OSError`."""
        self.execute("PRAGMA query_only = ON")

    def check(self) -> None:
        """Raise if SQLite finds the structure of the file damaged."""
        if self.execute("PRAGMA quick_check(1)") != [("ok",)]:
            raise self.damage_error()

    def damage_error(self) -> ValueError:
        """Return the error for a record that fails a check."""
        return ValueError(
            f"the record {self.path} is damaged; restore it from a copy, by moving that into place"
        )

    def change_stamp(self) -> ChangeStamp | None:
        """Return a value that any later write will change. That is far cheaper than a query.

        It is None if there is no file, or if the last write was so recent that the next could get
        the same time stamp.
        """
        if self.path is None:
            return None
        try:
            found = os.stat(self.path)
        except OSError:
            return None
        changed = max(found.st_mtime_ns, found.st_ctime_ns)  # `cp -p` sets the first one back
        counts_whole_seconds = changed % 10**9 == 0
        tick = _COARSE_TICK if counts_whole_seconds else _FINE_TICK
        if time.time_ns() - changed < tick:
            return None
        return (found.st_ino, found.st_mtime_ns, found.st_ctime_ns, found.st_size)

    @property
    def _transaction(self) -> Transaction | None:
        """The calling thread's transaction. One that was open at a fork is the parent's alone."""
        transaction = self._thread.transaction
        return None if transaction is None or transaction.inherited else transaction

    @property
    def in_transaction(self) -> bool:
        """Whether the calling thread is in a transaction."""
        return self._transaction is not None

    @property
    def has_changes(self) -> bool:
        """Whether the calling thread's transaction has written any row."""
        return self._transaction is not None and self._transaction.has_changes

    def execute(self, statement: str, *values: Any) -> list[Any]:
        """Run one statement for a table's class, and return its rows.

        A statement that writes must be inside a transaction.
        """
        transaction = self._transaction
        if transaction is None:
            with self.transaction(writing=False):
                return self.execute(statement, *values)
        try:
            return transaction.execute(statement, values)
        except (sqlite3.Error, UnicodeDecodeError) as error:
            raise self._translated(error) from error

    @contextmanager
    def transaction(self, *, writing: bool = True) -> Iterator[None]:
        """Commit all of the block or none of it, while no other process commits.

        Inside another transaction of the same thread, the block becomes part of the outer one.
        """
        outer = self._transaction
        if outer is not None:
            if writing and not outer.writing:
                raise RuntimeError("a transaction that only reads cannot hold one that writes")
            yield
            return
        # The user's code may run in the block and use other databases. Their errors pass unchanged.
        error_of_the_block = None
        try:
            with self._location.transaction(writing=writing) as transaction:
                self._thread.transaction = transaction
                try:
                    yield
                except Exception as error:
                    error_of_the_block = error
                    raise
                finally:
                    self._thread.transaction = None
        except (sqlite3.Error, UnicodeDecodeError) as error:
            if error is error_of_the_block:
                raise
            raise self._translated(error) from error

    def _translated(self, error: sqlite3.Error | UnicodeDecodeError) -> Exception:
        """Return the `ValueError` or `OSError` that stands for an error of SQLite's."""
        # Damaged text, in a value or quoted in SQLite's own message, fails to decode.
        if isinstance(error, UnicodeDecodeError) or str(error).startswith("Could not decode"):
            return self.damage_error()
        if header.primary_code(error) in _CODES_OF_DAMAGE:
            return self.damage_error()
        return OSError(
            f"cannot use the record {self.path} ({error}), so nothing took effect; "
            "check its disk, its permissions and the processes that hold it"
        )
