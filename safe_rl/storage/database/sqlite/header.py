"""Opening an SQLite file, and telling a record from other files by its header."""

import sqlite3
from contextlib import closing
from pathlib import Path

from safe_rl.storage.database import forks

APPLICATION_ID = int.from_bytes(b"SfRL")  # marks an SQLite file as one of ours
# From section 1.3 of SQLite's "Database File Format".
_MAGIC = b"SQLite format 3\0"
_APPLICATION_ID_BYTES = slice(68, 72)
# SQLITE_ERROR is among these because our statements are fixed, so only a damaged schema fails them.
_CODES_OF_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


def uri(path: Path) -> str:
    """Return the URI by which SQLite opens an absolute path.

    SQLite refuses a host in a URI, so the server of a Windows share goes into the path.
    """
    standard = path.as_uri()
    if standard.startswith("file:///"):
        return standard
    return standard.replace("file://", "file:////", 1)


def connect(name: str) -> sqlite3.Connection:
    """Open a connection that never waits for a lock, and begins no transaction by itself."""
    return sqlite3.connect(name, timeout=0, isolation_level=None, check_same_thread=False, uri=True)


def primary_code(error: sqlite3.Error) -> int | None:
    """Return SQLite's primary result code, or None for an error that Python's module raised."""
    code = getattr(error, "sqlite_errorcode", None)
    return None if code is None else code & 0xFF  # the higher bits only refine it


def is_damage(error: sqlite3.Error) -> bool:
    """Return whether an error means a damaged file. Damaged text fails to decode."""
    return primary_code(error) in _CODES_OF_DAMAGE or str(error).startswith("Could not decode")


def is_record(path: Path) -> bool:
    """Return whether the file is a record of ours, or an SQLite database too damaged to tell.

    SQLite reads the header, because only it can close the file without dropping this process's
    locks. `immutable` makes it take no lock itself, so this never waits and works on any disk.
    """
    if not path.is_file():
        return False
    try:
        with forks.postponed, closing(connect(f"{uri(path.resolve())}?immutable=1")) as connection:
            return connection.execute("PRAGMA application_id").fetchone()[0] == APPLICATION_ID
    except sqlite3.Error as error:
        code = primary_code(error)
    if code in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
        return code == sqlite3.SQLITE_CORRUPT
    return _has_our_header(path)  # SQLite cannot use this file, so it holds no lock on it


def _has_our_header(path: Path) -> bool:
    """Return whether the file's first bytes are those of a record."""
    try:
        with path.open("rb") as file:
            header = file.read(_APPLICATION_ID_BYTES.stop)
    except OSError:
        return False
    application_id = int.from_bytes(header[_APPLICATION_ID_BYTES])
    return header.startswith(_MAGIC) and application_id == APPLICATION_ID
