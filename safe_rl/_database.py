"""The container of a record: an SQLite file of checksummed JSON documents and their arrays.

It uses a rollback journal, so between commits the file alone is the whole record. Only SQLite may
open it: closing any other handle on it would drop this process's POSIX locks.
"""

import hashlib
import json
import os
import sqlite3
import threading
import time
import weakref
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

FORMAT_VERSION = 2
_APPLICATION_ID = int.from_bytes(b"SfRL")
_PART = 1 << 26  # bytes: SQLite limits the size of one value
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
_SCHEMA = (
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
    "CREATE TABLE documents (key TEXT PRIMARY KEY, body BLOB NOT NULL, checksum INTEGER NOT NULL)",
    "CREATE TABLE arrays (digest TEXT, part INTEGER, bytes BLOB, PRIMARY KEY (digest, part))",
)


def _connect(path: Path | None) -> sqlite3.Connection:
    name = "file::memory:" if path is None else f"{path.resolve().as_uri()}?mode=rw"
    return sqlite3.connect(name, 0.25, isolation_level=None, check_same_thread=False, uri=True)


def _code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF


def is_record(path: Path) -> bool:
    """Whether the file is a record of ours, or a database too busy or too damaged to tell."""
    if not path.is_file():
        return False
    try:
        with closing(_connect(path)) as connection:
            return connection.execute("PRAGMA application_id").fetchone()[0] == _APPLICATION_ID
    except sqlite3.Error as error:
        return _code(error) not in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CANTOPEN)


class Database:
    """One connection, for any thread. With no path it lives in memory.

    Attributes:
        patience: The seconds to wait for another process's transaction.
    """

    def __init__(self, path: Path | None, *, patience: float = 60) -> None:
        self.path, self.patience = path and path.resolve(), patience
        self._connections: dict[int, tuple[sqlite3.Connection, threading.RLock]] = {}
        self._arrays: Any = weakref.WeakValueDictionary()  # so that shared arrays stay shared
        weakref.finalize(self, _close, self._connections)

    @classmethod
    def create(cls, path: Path | None, kind: str) -> "Database":
        """A new record, at a path that does not exist."""
        if path is not None:
            path.touch(exist_ok=False)
        database = cls(path)
        with database.transaction():
            for statement in _SCHEMA:
                database.execute(statement)
            database.put("kind", kind)
        return database

    @classmethod
    def open(cls, path: Path, *, patience: float = 60) -> "Database":
        """An existing record, checked."""
        database = cls(path, patience=patience)
        ((version,),) = database.execute("PRAGMA user_version")
        if version > FORMAT_VERSION:
            raise ValueError(f"{path} has format version {version}; upgrade daedalus-rl to read it")
        if database.execute("PRAGMA quick_check(1)") != [("ok",)]:
            raise database.damaged()
        return database

    def close(self) -> None:
        """Let go of the file."""
        _close(self._connections)

    def damaged(self) -> ValueError:
        """The error for a record that fails a check."""
        return ValueError(f"the record {self.path} is damaged; restore it from a copy")

    @property
    def _own(self) -> tuple[sqlite3.Connection, threading.RLock]:
        """A forked child must not use its parent's connection, so each process has its own."""
        process = 0 if self.path is None else os.getpid()
        if process not in self._connections:
            self._connections.setdefault(process, (_connect(self.path), threading.RLock()))
        return self._connections[process]

    @property
    def lock(self) -> threading.RLock:
        """Held by the thread that is in a transaction."""
        return self._own[1]

    @property
    def in_transaction(self) -> bool:
        """Ask it while holding `lock`."""
        return self._own[0].in_transaction

    def execute(self, statement: str, *values: Any) -> list[Any]:
        """The rows of one statement. Damage is a ValueError, and a failed write an OSError."""
        deadline = time.monotonic() + self.patience
        while True:
            try:
                with self.lock:
                    return self._own[0].execute(statement, values).fetchall()
            except sqlite3.Error as error:
                if _code(error) in _DAMAGE:
                    raise self.damaged() from error
                if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise OSError(
                        f"cannot use the record {self.path} ({error}), so nothing took effect; "
                        "check its disk, its permissions and the processes that hold it"
                    ) from error

    @contextmanager
    def transaction(self, *, writing: bool = True) -> Iterator[None]:
        """All of the block is committed, or none, and no other process writes meanwhile."""
        with self.lock:
            if self.in_transaction:
                yield
                return
            try:
                self.execute("PRAGMA synchronous = EXTRA")
                self.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
                yield
                self.execute("COMMIT")
            finally:
                with suppress(sqlite3.Error):  # the journal undoes it at the next use anyway
                    self._own[0].rollback()

    def has(self, key: str) -> bool:
        """Whether there is such a document."""
        return bool(self.execute("SELECT 1 FROM documents WHERE key = ?", key))

    def keys(self, prefix: str) -> list[str]:
        """Those of the documents that begin so."""
        query = "SELECT key FROM documents WHERE key >= ? AND key < ?"
        return [key for (key,) in self.execute(query, prefix, f"{prefix}~")]

    def delete(self, key: str) -> None:
        """Remove a document."""
        self.execute("DELETE FROM documents WHERE key = ?", key)

    def put(self, key: str, content: Any) -> None:
        """Store nested dicts, lists, scalars and arrays. Equal arrays are stored once."""
        body = json.dumps(content, default=self._refer).encode()
        self.execute("REPLACE INTO documents VALUES (?, ?, ?)", key, body, _checksum(key, body))

    def get(self, key: str) -> Any:
        """A document that must exist."""
        match self.execute("SELECT body, checksum FROM documents WHERE key = ?", key):
            case [(bytes() as body, checksum)] if checksum == _checksum(key, body):
                return json.loads(body, object_hook=self._resolve)
        raise self.damaged()

    def _refer(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray) or value.dtype.hasobject:
            raise ValueError(f"cannot store a {type(value).__name__}; use numbers, text or arrays")
        content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        digest = hashlib.sha256(content.data).hexdigest()
        if not self.execute("SELECT 1 FROM arrays WHERE digest = ? AND part = 0", digest):
            for start in range(0, max(len(content), 1), _PART):
                part = content[start : start + _PART].data
                self.execute("INSERT INTO arrays VALUES (?, ?, ?)", digest, start, part)
        if not value.flags.writeable:
            self._arrays[digest, value.dtype.str, value.shape] = value
        return {"$array": digest, "dtype": value.dtype.str, "shape": value.shape}

    def _resolve(self, node: dict[str, Any]) -> Any:
        if "$array" not in node:
            return node
        digest, dtype, shape = key = (node["$array"], node["dtype"], tuple(node["shape"]))
        if (array := self._arrays.get(key)) is None:
            query = "SELECT CAST(bytes AS BLOB) FROM arrays WHERE digest = ? ORDER BY part"
            content = b"".join(part or b"" for (part,) in self.execute(query, digest))
            if hashlib.sha256(content).hexdigest() != digest:
                raise self.damaged()
            array = self._arrays[key] = np.frombuffer(content, dtype).reshape(shape)
        return array


def _checksum(key: str, body: bytes) -> int:
    return zlib.crc32(body, zlib.crc32(key.encode()))


def _close(connections: dict[int, tuple[sqlite3.Connection, threading.RLock]]) -> None:
    for process in (0, os.getpid()):
        if process in connections:
            connections.pop(process)[0].close()
