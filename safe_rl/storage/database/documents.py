"""Checksummed JSON documents and their arrays, in an SQLite database."""

import hashlib
import json
import sqlite3
import threading
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from safe_rl.storage.database import header
from safe_rl.storage.database.transactions import InFile, InMemory, Transaction

_PART = 1 << 26  # bytes: SQLite limits the size of one value
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
_SCHEMA = (
    f"PRAGMA application_id = {header.APPLICATION_ID}",
    f"PRAGMA user_version = {header.FORMAT_VERSION}",
    "CREATE TABLE documents (key TEXT PRIMARY KEY, body BLOB NOT NULL, checksum INTEGER NOT NULL)",
    "CREATE TABLE arrays (digest TEXT, part INTEGER, bytes BLOB, PRIMARY KEY (digest, part))",
)


class _OfThisThread(threading.local):
    transaction: Transaction | None = None


class Database:
    """A record's documents, for any thread. Damage is a ValueError, and a failed write an OSError.

    Args:
        path: The file. With none, the database lives in memory.
        patience: The seconds to wait for another process's transaction.
        shared: Whether other processes may know the file's name.
    """

    def __init__(self, path: Path | None, *, patience: float = 60, shared: bool = True) -> None:
        self.path = path and path.resolve()
        self._place: InFile | InMemory = (
            InMemory() if self.path is None else InFile(self.path, patience=patience, shared=shared)
        )
        self._thread = _OfThisThread()
        self._arrays: Any = weakref.WeakValueDictionary()  # so that shared arrays stay shared

    @classmethod
    def create(cls, path: Path | None, kind: str) -> "Database":
        """Return a new database, in memory or at a scratch path that does not exist."""
        if path is not None:
            path.touch(exist_ok=False)
        database = cls(path, shared=False)
        with database.transaction():
            for statement in _SCHEMA:
                database.execute(statement)
            database.put("kind", kind)
        return database

    @classmethod
    def open(cls, path: Path, *, patience: float = 60) -> "Database":
        """Return an existing database, checked."""
        database = cls(path, patience=patience)
        database.check()
        return database

    def close(self) -> None:
        """Let go of the file until it is next used."""
        if isinstance(self._place, InFile):
            self._place.close()

    def check(self) -> None:
        """Raise if SQLite finds the structure of the file damaged."""
        if self.execute("PRAGMA quick_check(1)") != [("ok",)]:
            raise self.damaged()

    def damaged(self) -> ValueError:
        """Return the error for a record that fails a check."""
        return ValueError(
            f"the record {self.path} is damaged; restore it from a copy, by moving that into place"
        )

    def _explained(self, error: sqlite3.Error | UnicodeDecodeError) -> Exception:
        # Damaged text, in a value or quoted in SQLite's own message, fails to decode.
        if isinstance(error, UnicodeDecodeError) or str(error).startswith("Could not decode"):
            return self.damaged()
        if header.primary_code(error) in _DAMAGE:
            return self.damaged()
        return OSError(
            f"cannot use the record {self.path} ({error}), so nothing took effect; "
            "check its disk, its permissions and the processes that hold it"
        )

    @property
    def _transaction(self) -> Transaction | None:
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
        """Return the rows of one statement. One that writes must be inside a transaction."""
        transaction = self._transaction
        if transaction is None:
            with self.transaction(writing=False):
                return self.execute(statement, *values)
        try:
            return transaction.execute(statement, values)
        except (sqlite3.Error, UnicodeDecodeError) as error:
            raise self._explained(error) from error

    @contextmanager
    def transaction(self, *, writing: bool = True) -> Iterator[None]:
        """Commit all of the block or none of it, while no other process commits.

        Inside another transaction of the same thread, the block becomes part of that one.
        """
        if (outer := self._transaction) is not None:
            if writing and not outer.writing:
                raise RuntimeError("a transaction that only reads cannot hold one that writes")
            yield
            return
        from_the_block = None  # the user's code may run there, with databases of its own
        try:
            with self._place.transaction(writing=writing) as transaction:
                self._thread.transaction = transaction
                try:
                    yield
                except Exception as error:
                    from_the_block = error
                    raise
                finally:
                    self._thread.transaction = None
        except (sqlite3.Error, UnicodeDecodeError) as error:
            if error is from_the_block:
                raise
            raise self._explained(error) from error

    def has(self, key: str) -> bool:
        """Return whether there is such a document."""
        return bool(self.execute("SELECT 1 FROM documents WHERE key = ?", key))

    def keys(self, prefix: str) -> list[str]:
        """Return the keys that begin with a prefix."""
        query = "SELECT key FROM documents WHERE key >= ? AND key < ?"
        return [key for (key,) in self.execute(query, prefix, f"{prefix}~")]

    def keys_of(self, prefix: str, text: str) -> list[str]:
        """Return the keys that begin with a prefix, and whose document is just that text."""
        query = "SELECT key FROM documents WHERE key >= ? AND key < ? AND body = ?"
        rows = self.execute(query, prefix, f"{prefix}~", json.dumps(text).encode())
        return [key for (key,) in rows]

    def delete(self, key: str) -> None:
        """Remove a document."""
        self.execute("DELETE FROM documents WHERE key = ?", key)

    def put(self, key: str, content: Any) -> None:
        """Store nested dicts, lists, scalars and arrays. Equal arrays are stored once."""
        body = json.dumps(content, default=self._refer).encode()
        self.execute("REPLACE INTO documents VALUES (?, ?, ?)", key, body, _checksum(key, body))

    def get(self, key: str) -> Any:
        """Return a document that must exist."""
        if self._transaction is None:  # so that its arrays come from the same file
            with self.transaction(writing=False):
                return self.get(key)
        match self.execute("SELECT body, checksum FROM documents WHERE key = ?", key):
            case [(bytes() as body, checksum)] if checksum == _checksum(key, body):
                return json.loads(body, object_hook=self._resolve)
        raise self.damaged()

    def checksum(self, key: str) -> int | None:
        """Return a document's stored checksum, or None if there is no such document."""
        rows = self.execute("SELECT checksum FROM documents WHERE key = ?", key)
        return rows[0][0] if rows else None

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
