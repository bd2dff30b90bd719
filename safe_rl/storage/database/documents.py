"""The tables `documents` and `arrays`: checksummed JSON by key, and the arrays that are in it."""

import hashlib
import json
import weakref
import zlib
from typing import Any

import numpy as np

from safe_rl.storage.database.base import Database

# Every record has these two documents, which are read even where the record is not opened as one.
KIND_KEY = "kind"  # "gate" or "deployment"
RUNNING_KEY = "running"  # the key of the policy that `load_policy` gives, once there is one

# SQLite refuses a value above 1 GB, so an array is stored in parts. Any size well below will do.
_BYTES_PER_PART = 64 * 2**20
# The last printable ASCII character, which sorts after every character that our keys use.
_AFTER_EVERY_KEY = "~"
_PUT = (
    "INSERT INTO documents VALUES (?, ?, ?) "
    "ON CONFLICT (key) DO UPDATE SET body = excluded.body, checksum = excluded.checksum"
)


class Documents:
    """A record's documents. A document is nested dicts, lists, scalars and arrays, under a key.

    Call the methods that write inside a transaction of the database.
    """

    def __init__(self, database: Database) -> None:
        self.database = database
        # The arrays in memory, by digest, dtype and shape. Policies that shared an array when they
        # were stored thereby share it again when they are read.
        self._arrays: weakref.WeakValueDictionary[tuple[str, str, tuple[int, ...]], np.ndarray] = (
            weakref.WeakValueDictionary()
        )

    def has(self, key: str) -> bool:
        """Return whether there is a document under a key."""
        return bool(self.database.execute("SELECT 1 FROM documents WHERE key = ?", key))

    def keys(self, prefix: str) -> list[str]:
        """Return the keys that begin with a prefix."""
        query = "SELECT key FROM documents WHERE key >= ? AND key < ?"
        rows = self.database.execute(query, prefix, prefix + _AFTER_EVERY_KEY)
        return [key for (key,) in rows]

    def keys_holding(self, text: str, *, prefix: str) -> list[str]:
        """Return the keys that begin with a prefix, and whose whole document is the given text."""
        query = "SELECT key FROM documents WHERE key >= ? AND key < ? AND body = ?"
        body = json.dumps(text).encode()
        rows = self.database.execute(query, prefix, prefix + _AFTER_EVERY_KEY, body)
        return [key for (key,) in rows]

    def get(self, key: str) -> Any:
        """Return a document. One that is missing or fails its checksum means a damaged record."""
        if not self.database.in_transaction:  # its arrays must come from the same file
            with self.database.transaction(writing=False):
                return self.get(key)
        match self.database.execute("SELECT body, checksum FROM documents WHERE key = ?", key):
            case [(bytes() as body, checksum)] if checksum == _checksum(key, body):
                return json.loads(body, object_hook=self._read_array)
        raise self.database.damage_error()

    def checksum(self, key: str) -> int | None:
        """Return a document's stored checksum, or None if there is no such document."""
        rows = self.database.execute("SELECT checksum FROM documents WHERE key = ?", key)
        return rows[0][0] if rows else None

    def put(self, key: str, content: Any) -> None:
        """Store a document, in place of any under the same key. Equal arrays are stored once."""
        body = json.dumps(content, default=self._write_array).encode()
        self.database.execute(_PUT, key, body, _checksum(key, body))

    def delete(self, key: str) -> None:
        """Remove a document."""
        self.database.execute("DELETE FROM documents WHERE key = ?", key)

    def put_bytes(self, key: str, content: bytes) -> None:
        """Store bytes of any size. Unlike a document's arrays, they go when they are replaced."""
        self.delete_bytes(key)
        self._write_parts(key, memoryview(content))
        self.put(key, hashlib.sha256(content).hexdigest())

    def get_bytes(self, key: str) -> bytes:
        """Return what `put_bytes` stored, inside a transaction."""
        return self._read_parts(key, digest=self.get(key))

    def delete_bytes(self, key: str) -> None:
        """Remove what `put_bytes` stored."""
        self.database.execute("DELETE FROM arrays WHERE digest = ?", key)
        self.delete(key)

    def _write_parts(self, name: str, content: memoryview) -> None:
        for start in range(0, max(len(content), 1), _BYTES_PER_PART):
            part = content[start : start + _BYTES_PER_PART]
            self.database.execute("INSERT INTO arrays VALUES (?, ?, ?)", name, start, part)

    def _read_parts(self, name: str, *, digest: str) -> bytes:
        query = "SELECT bytes FROM arrays WHERE digest = ? ORDER BY part"
        parts = self.database.execute(query, name)
        content = b"".join(part for (part,) in parts if isinstance(part, bytes))
        if hashlib.sha256(content).hexdigest() != digest:
            raise self.database.damage_error()
        return content

    def _write_array(self, value: Any) -> Any:
        """Store an array, and return the JSON that refers to it. A NumPy scalar needs no row."""
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray) or value.dtype.hasobject:
            raise ValueError(f"cannot store a {type(value).__name__}; use numbers, text or arrays")
        content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        digest = hashlib.sha256(content.data).hexdigest()
        if not self.database.execute("SELECT 1 FROM arrays WHERE digest = ? AND part = 0", digest):
            self._write_parts(digest, content.data)
        if not value.flags.writeable:
            self._arrays[digest, value.dtype.str, value.shape] = value
        return {"$array": digest, "dtype": value.dtype.str, "shape": value.shape}

    def _read_array(self, node: dict[str, Any]) -> Any:
        """Return the array that a JSON object refers to, or the object if it refers to none."""
        if "$array" not in node:
            return node
        digest = node["$array"]
        dtype = node["dtype"]
        shape = tuple(node["shape"])
        array = self._arrays.get((digest, dtype, shape))
        if array is None:
            array = np.frombuffer(self._read_parts(digest, digest=digest), dtype).reshape(shape)
            self._arrays[digest, dtype, shape] = array
        return array


def _checksum(key: str, body: bytes) -> int:
    """Return a CRC that covers the key too, so that a body under the wrong key is noticed."""
    return zlib.crc32(body, zlib.crc32(key.encode()))
