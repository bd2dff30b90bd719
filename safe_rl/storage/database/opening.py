"""Opening the database at a location, with the engine that the location calls for."""

from safe_rl.storage.database.base import DEFAULT_TIMEOUT, Database
from safe_rl.storage.database.locations import Location, Url
from safe_rl.storage.database.postgres.database import PostgresDatabase
from safe_rl.storage.database.sqlite import header
from safe_rl.storage.database.sqlite.database import SQLiteDatabase


def connect(location: Location, *, timeout: float = DEFAULT_TIMEOUT) -> Database:
    """Return the database at a location, without looking into it."""
    if isinstance(location, Url):
        return PostgresDatabase(location, timeout=timeout)
    return SQLiteDatabase(location, timeout=timeout)


def open_database(location: Location, *, timeout: float = DEFAULT_TIMEOUT) -> Database:
    """Return an existing database, after checking it for damage."""
    database = connect(location, timeout=timeout)
    database.check()
    return database


def is_record(location: Location) -> bool:
    """Return whether there is a record at a location, and not another kind of file or nothing."""
    if isinstance(location, Url):
        return PostgresDatabase(location).holds_a_record()
    return header.is_record(location)


def is_taken(location: Location) -> bool:
    """Return whether a new record at a location would replace something."""
    return is_record(location) if isinstance(location, Url) else location.exists()
