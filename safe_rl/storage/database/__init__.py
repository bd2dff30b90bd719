"""The container of a record: an SQLite file of checksummed JSON documents and their arrays.

It uses a rollback journal, so between commits the file alone is the whole record. Only SQLite may
open it: closing any other handle on it would drop this process's POSIX locks.
"""

from safe_rl.storage.database.documents import Database
from safe_rl.storage.database.header import FORMAT_VERSION, is_record

__all__ = ["FORMAT_VERSION", "Database", "is_record"]
