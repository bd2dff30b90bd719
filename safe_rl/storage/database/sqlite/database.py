"""`SQLiteDatabase`: a record in a file or in memory, with SQLite's errors turned into our own."""

import os
import sqlite3
import time
from collections.abc import Hashable
from contextlib import AbstractContextManager
from pathlib import Path

from safe_rl.storage.database.base import DEFAULT_TIMEOUT, FORMAT_VERSION, Database
from safe_rl.storage.database.sqlite import header
from safe_rl.storage.database.sqlite.event_log import SQLiteEventLog, path_beside
from safe_rl.storage.database.sqlite.schema import SCHEMA
from safe_rl.storage.database.sqlite.transactions import InFile, InMemory, Transaction

# For how many nanoseconds two writes may share one time stamp, with room to spare. Kernels count in
# ticks of up to 16 ms, and some file systems in steps of up to 2 s.
_FINE_TICK = 50_000_000
_COARSE_TICK = 3_000_000_000


class SQLiteDatabase(Database):
    """A `Database` that SQLite runs.

    Args:
        path: The file. With None, the database lives in memory.
        timeout: The seconds to wait for another process's transaction.
        shared: Whether other processes may know the file's name.
    """

    schema = SCHEMA
    path: Path | None
    _engine_errors = (sqlite3.Error, UnicodeDecodeError)

    def __init__(
        self, path: Path | None, *, timeout: float = DEFAULT_TIMEOUT, shared: bool = True
    ) -> None:
        super().__init__(None if path is None else path.resolve())
        self._location: InFile | InMemory
        if self.path is None:
            self._location = InMemory()
        else:
            self._location = InFile(self.path, timeout=timeout, shared=shared)

    @classmethod
    def create(cls, path: Path | None) -> "SQLiteDatabase":
        """Return a database with no tables, in memory or at a scratch path that does not exist."""
        if path is not None:
            path.touch(exist_ok=False)
        database = cls(path, shared=False)
        with database.transaction():
            database.execute(f"PRAGMA application_id = {header.APPLICATION_ID}")
            database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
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

    def change_stamp(self) -> Hashable | None:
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

    def event_log(self, *, create: bool = False) -> SQLiteEventLog:
        path = None if self.path is None else path_beside(self.path)
        return SQLiteEventLog(path, create=create)

    def using_index(self, name: str) -> str:
        return f"INDEXED BY {name}"

    def _begin(self, *, writing: bool) -> AbstractContextManager[Transaction]:
        return self._location.transaction(writing=writing)

    def _translated(self, error: sqlite3.Error | UnicodeDecodeError) -> Exception:
        if isinstance(error, UnicodeDecodeError) or header.is_damage(error):
            return self.damage_error()
        return OSError(
            f"cannot use the record {self.path} ({error}), so nothing took effect; "
            "check its disk, its permissions and the processes that hold it"
        )
