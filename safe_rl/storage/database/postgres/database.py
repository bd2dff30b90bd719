"""`PostgresDatabase`: a record in one schema of a PostgreSQL server.

Two advisory locks give it the rules of SQLite. A writer holds the first for its whole transaction.
Readers share the second, and a writer takes that one alone just before it commits.
"""

import os
import zlib
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from safe_rl.storage.database.base import DEFAULT_TIMEOUT, FORMAT_VERSION, Database
from safe_rl.storage.database.entries import COUNT_KEY
from safe_rl.storage.database.locations import Url
from safe_rl.storage.database.postgres.connections import (
    Connections,
    driver,
    in_own_style,
    translated,
)
from safe_rl.storage.database.postgres.event_log import PostgresEventLog
from safe_rl.storage.database.postgres.schema import SCHEMA

_WRITER_LOCK = 1
_COMMIT_LOCK = 2
# A writer whose host has vanished keeps its lock until the server notices. These settings have it
# notice within about half a minute, where the system's defaults take hours.
_WATCH_THE_WRITER = "SET LOCAL tcp_keepalives_idle = 15; SET LOCAL tcp_keepalives_interval = 2"


class _Transaction:
    """A connection that has begun a transaction."""

    def __init__(self, connection: Any, *, writing: bool) -> None:
        self.writing = writing
        self.has_changes = False
        self._connection = connection
        self._process = os.getpid()

    @property
    def inherited(self) -> bool:
        return os.getpid() != self._process

    def execute(self, statement: str, values: Sequence[Any] = ()) -> list[Any]:
        cursor = self._connection.execute(in_own_style(statement), values, binary=True)
        if cursor.description is not None:
            return cursor.fetchall()
        self.has_changes |= cursor.rowcount > 0
        return []


class PostgresDatabase(Database):
    """A `Database` on a PostgreSQL server.

    Args:
        url: The server and the schema.
        timeout: The seconds to wait for another process's transaction.
    """

    schema = SCHEMA

    def __init__(self, url: Url, *, timeout: float = DEFAULT_TIMEOUT) -> None:
        super().__init__(url)
        self._engine_errors = (driver().Error,)
        self._url = url
        self._connections = Connections(url, timeout)
        self._log = PostgresEventLog(url, self._connections)
        self._lock_number = zlib.crc32(url.schema.encode()) >> 1  # within PostgreSQL's integer

    def holds_a_record(self) -> bool:
        """Return whether the schema has a record's tables."""
        [(table,)] = self.execute("SELECT to_regclass('record_format')::text")
        return table is not None

    def create(self) -> None:
        """Mark the schema as a record's, inside a transaction, and create it if it is missing."""
        if not self.execute("SELECT 1 FROM pg_namespace WHERE nspname = ?", self._url.schema):
            self.execute(f'CREATE SCHEMA "{self._url.schema}"')  # `Url` has checked the name
        self.execute(f"CREATE TABLE record_format AS SELECT {FORMAT_VERSION} AS version")

    def close(self) -> None:
        self._connections.close()

    def check(self) -> None:
        [(version,)] = self.execute("SELECT version FROM record_format")
        if version > FORMAT_VERSION:
            raise ValueError(
                f"{self.path} has format version {version}; upgrade daedalus-rl to read it"
            )

    def change_stamp(self) -> Hashable | None:
        # A row's `xmin` is the transaction that last wrote it.
        query = "SELECT xmin::text, checksum FROM documents WHERE key = ?"
        try:
            return tuple(self._log.read(query, COUNT_KEY))
        except (OSError, ValueError):
            return None

    def event_log(self, *, create: bool = False) -> PostgresEventLog:
        return self._log

    @contextmanager
    def _begin(self, *, writing: bool) -> Iterator[_Transaction]:
        with self._connections.lent() as connection:
            transaction = _Transaction(connection, writing=writing)
            if writing:
                connection.execute(f"BEGIN; {_WATCH_THE_WRITER}; {self._take(_WRITER_LOCK)}")
            else:
                connection.execute(f"BEGIN READ ONLY; {self._take(_COMMIT_LOCK, shared=True)}")
            yield transaction
            if transaction.inherited:
                raise OSError("the transaction belongs to the parent process")
            connection.execute(f"{self._take(_COMMIT_LOCK)}; COMMIT" if writing else "COMMIT")

    def _take(self, lock: int, *, shared: bool = False) -> str:
        """Return the statement that takes one of the two locks, until the transaction ends."""
        function = "pg_advisory_xact_lock_shared" if shared else "pg_advisory_xact_lock"
        return f"SELECT {function}({self._lock_number}, {lock})"

    def _translated(self, error: Any) -> Exception:
        return translated(error, self._url)
