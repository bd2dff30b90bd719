"""Live traffic on PostgreSQL, in tables beside the record's and outside its locks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from safe_rl.storage.database.locations import Url
from safe_rl.storage.database.postgres.connections import (
    Connections,
    driver,
    in_own_style,
    translated,
)
from safe_rl.storage.database.postgres.schema import EVENT_TABLES


class PostgresEventLog:
    """An `EventLog` on a PostgreSQL server."""

    def __init__(self, url: Url, connections: Connections) -> None:
        self._url = url
        self._connections = connections

    def create_tables(self) -> None:
        with self._connection() as connection, connection.transaction():
            connection.execute("LOCK TABLE record_format IN SHARE ROW EXCLUSIVE MODE")
            if connection.execute("SELECT to_regclass('events')").fetchone() == (None,):
                for statement in EVENT_TABLES:
                    connection.execute(statement)

    def read(self, statement: str, *values: Any) -> list[Any]:
        with self._connection() as connection:
            return self._executed(connection, statement, values).fetchall()

    def write(self, statement: str, rows: Sequence[Sequence[Any]]) -> int:
        with self._connection() as connection:
            if len(rows) == 1:
                return self._executed(connection, statement, rows[0]).rowcount
            cursor = connection.cursor()
            cursor.executemany(in_own_style(statement), rows)  # one pipeline, which commits whole
            return cursor.rowcount

    def last_final_number(self) -> int:
        # A number is taken before its commit, so events may appear out of order. This lock waits
        # for the inserts under way. It is given up within the same message, so a client that hangs
        # or dies cannot keep it.
        with self._connection() as connection:
            cursor = connection.execute(
                "SELECT pg_advisory_xact_lock('events'::regclass::oid::bigint); "
                "SELECT MAX(number) FROM events"
            )
            cursor.nextset()
            [(number,)] = cursor.fetchall()
        return number or 0

    def continue_numbers(self) -> None:
        self.read(
            "SELECT setval(pg_get_serial_sequence('events', 'number'), MAX(number)) FROM events"
        )

    def _executed(self, connection: Any, statement: str, values: Sequence[Any]) -> Any:
        """Run a statement on the cursor that ran it last, which has its types worked out."""
        cursors = vars(connection).setdefault("cursors_by_statement", {})
        if statement not in cursors:
            cursors[statement] = connection.cursor(binary=True)
        return cursors[statement].execute(in_own_style(statement), values)

    @contextmanager
    def _connection(self) -> Iterator[Any]:
        try:
            with self._connections.lent() as connection:
                yield connection
        except driver().Error as error:
            raise translated(error, self._url) from None  # its message may hold a password
