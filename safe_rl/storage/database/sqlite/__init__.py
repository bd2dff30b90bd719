"""Running a record's transactions on SQLite.

The file uses a rollback journal, so between commits the file alone is the whole record. Only SQLite
may open the file: closing any other handle on it would drop this process's POSIX locks.
"""
