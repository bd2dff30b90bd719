"""A lock on a record's name, which a writer holds in addition to SQLite's locks on the file.

SQLite finds a journal by the database's name. If a copy is moved into place during a commit, the
old file's locks say nothing about the new one, and the commit's journal would be played back into
the copy. So only the holder of this lock may write a journal, or play one back.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path

from safe_rl.storage.database import forks

if sys.platform != "win32":
    import fcntl


class WriteLock:
    """An `flock` on the file `<name>.lock` beside a record.

    If that file cannot be created or locked, SQLite's own locks still keep writers apart. Windows
    needs no such lock, because it does not let an open file be replaced.
    """

    def __init__(self, record: Path) -> None:
        self._path = f"{record}.lock"
        self._descriptor: int | None = None

    def acquire(self) -> None:
        """Take the lock, or raise BlockingIOError if another writer holds it."""
        if sys.platform == "win32":
            return
        with forks.postponed:
            try:
                # Opened for reading, so that it does not matter which user made the file.
                self._descriptor = os.open(self._path, os.O_RDONLY | os.O_CREAT, 0o666)
                forks.child_cleanups.add(self.release)
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                self.release()
                if isinstance(error, BlockingIOError):
                    raise

    def release(self) -> None:
        """Close the lock's file. In a forked child, the parent then still holds the lock."""
        with forks.postponed:
            forks.child_cleanups.discard(self.release)
            if self._descriptor is not None:
                with suppress(OSError):
                    os.close(self._descriptor)
                self._descriptor = None
