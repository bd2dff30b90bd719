"""Connections to a PostgreSQL server, which a process keeps for its next calls.

psycopg's own pool runs threads, which a forked worker of a web server would not inherit.
"""

import functools
import os
import select
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from safe_rl.storage.database.locations import Url

# libpq's settings, unless the URL has its own. Together they notice within about ten seconds that
# a server has gone silent. libpq would otherwise wait for minutes, and a request with it.
_DEFAULTS = {
    "connect_timeout": 3,
    "tcp_user_timeout": 10_000,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
}
# After a failed attempt to connect, none is made for this many times as long as it took. So a
# server that never answers can take up only a small share of the callers' time.
_REST_AFTER_FAILURE = 5
_SLOW_FAILURE = 1.0  # seconds; a quicker failure is cheap enough to try again at once


@functools.cache
def driver() -> ModuleType:
    """Return psycopg, or say how to install it."""
    try:
        import psycopg
    except ImportError as error:
        raise ValueError(
            "a record on PostgreSQL needs psycopg; run pip install 'daedalus-rl[postgres]'"
        ) from error
    return psycopg


def translated(error: Any, url: Url) -> Exception:
    """Return the `ValueError` or `OSError` that stands for an error of psycopg's."""
    message = " ".join(url.hiding_secrets(str(error)).split())
    if isinstance(error, driver().errors.UndefinedTable):
        return ValueError(f"{url} holds no record, or only a part of one; check the URL")
    if isinstance(error, driver().DataError):
        return ValueError(f"the record {url} cannot take this value: {message}")
    return OSError(
        f"cannot use the record {url} ({message}); check the server and the URL. If the connection "
        "broke during a commit, the call may have taken effect"
    )


@functools.lru_cache(maxsize=256)
def in_own_style(statement: str) -> str:
    """Return a statement with psycopg's placeholders in place of the question marks."""
    return statement.replace("?", "%s")


class Connections:
    """`Connections` lends a connection to each caller, and opens another when all are lent.

    Args:
        url: The server and the schema.
        timeout: The seconds to wait for a lock.
    """

    def __init__(self, url: Url, timeout: float) -> None:
        self._url = url
        self._timeout = timeout
        self._idle: dict[int, list[Any]] = {}  # by process, since a child must not use its parent's
        self._resting_until = 0.0
        weakref.finalize(self, _close_all, self._idle)

    def close(self) -> None:
        """Close the connections that are not lent."""
        _close_all(self._idle)

    @contextmanager
    def lent(self) -> Iterator[Any]:
        """Yield a connection on which each statement commits by itself, outside a transaction."""
        process = os.getpid()
        idle = self._idle.setdefault(process, [])
        connection = _first_alive(idle) or self._new()
        try:
            yield connection
        finally:
            if os.getpid() == process:
                if connection.pgconn.transaction_status == driver().pq.TransactionStatus.IDLE:
                    idle.append(connection)
                else:
                    connection.close()  # which also undoes its transaction

    def _new(self) -> Any:
        psycopg = driver()
        began = time.monotonic()
        if began < self._resting_until:
            raise psycopg.OperationalError("the server did not answer a moment ago")
        try:
            settings = _DEFAULTS | psycopg.conninfo.conninfo_to_dict(self._url.for_driver)
        except psycopg.Error:  # its message quotes a part of the URL, which may be the password's
            raise ValueError(
                f"libpq cannot read the URL of {self._url}; check its parameters, and "
                "percent-encode any space, % or & in the password"
            ) from None
        try:
            connection = psycopg.connect(autocommit=True, **settings)
        except psycopg.Error:
            waited = time.monotonic() - began
            if waited > _SLOW_FAILURE:
                self._resting_until = time.monotonic() + _REST_AFTER_FAILURE * waited
            raise
        # Our locks take effect only if each statement sees the latest commit. And an action may be
        # handed out only once it is on disk, whatever the server's own default is.
        connection.execute(
            "SELECT set_config('search_path', quote_ident(%s), false), "
            "set_config('lock_timeout', %s, false), "
            "set_config('default_transaction_isolation', 'read committed', false), "
            "set_config('synchronous_commit', "
            "replace(current_setting('synchronous_commit'), 'off', 'on'), false)",
            (self._url.schema, f"{self._timeout:.0f}s"),
        )
        return connection


def _first_alive(idle: list[Any]) -> Any:
    """Take an idle connection that the server has not closed, as it does at a restart."""
    while True:
        try:
            connection = idle.pop()
        except IndexError:
            return None
        if not _has_unread_data(connection.pgconn.socket):  # it could only be a goodbye
            return connection
        connection.close()


def _has_unread_data(socket: int) -> bool:
    if not hasattr(select, "poll"):  # Windows; elsewhere `select` fails on high descriptors
        return bool(select.select([socket], [], [], 0)[0])
    poll = select.poll()
    poll.register(socket, select.POLLIN)
    return bool(poll.poll(0))


def _close_all(idle: dict[int, list[Any]]) -> None:
    for connection in idle.pop(os.getpid(), []):
        connection.close()
