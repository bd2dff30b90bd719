"""The durable record: a list of entries that any number of processes append to and follow.

Nothing changes in a process's memory but by following committed entries. So whatever has taken
effect is on disk, and a failed write has no effect. If the file is restored from a copy, its
entries are followed again from the first.
"""

import os
import shutil
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from safe_rl._types import CustomObjects, PathLike
from safe_rl.gate.shelf import Shelf
from safe_rl.policies import Policy
from safe_rl.storage import archive, database
from safe_rl.storage.database import Database, forks
from safe_rl.storage.database.views import NONCE, Entry, View, entry_key

T = TypeVar("T")
Fill = Callable[["Record", Any], None]  # writes what a portable file holds into a new record
# How long two writes can share one time stamp, in nanoseconds. Kernels count in ticks of up to
# 16 ms, and some file systems in steps of up to 2 s.
_FINE_TICK = 50_000_000
_COARSE_TICK = 3_000_000_000


class Taken(ValueError):
    """A new record's path holds a file already."""


class Record:
    """Opens, locks, checks and appends to one record. With no path it lives in memory.

    Attributes:
        shelf: Its policies.
        before_writing: Called as each transaction begins. It may raise, to prevent the write.
    """

    def __init__(
        self, database: Database, fill: Fill, custom_objects: CustomObjects | None = None
    ) -> None:
        self.database = database
        self.path = database.path
        self.kind = database.get("kind")
        self.shelf = Shelf(database, custom_objects)
        self.before_writing: Callable[[], None] = lambda: None
        self._fill = fill
        self._views: list[View[Any]] = []
        self._views_lock = threading.Lock()  # held only while forks are postponed
        self._thread = threading.local()  # `committed` counts the entries as its transaction began
        self._read_at: tuple[int, ...] | None = None  # the file's stamp when it was last followed

    @classmethod
    def create(
        cls,
        path: PathLike | None,
        kind: str,
        fill: Fill,
        state: Any,
        custom_objects: CustomObjects | None = None,
    ) -> "Record":
        """Return a new record. It appears whole or not at all, and never in another's place."""
        if path is None:
            return cls._filled(None, kind, fill, state, custom_objects)
        with _exclusive(Path(path)):
            if Path(path).exists():
                raise Taken(f"{path} exists; name a new file")
            return cls._install(Path(path), kind, fill, state)

    @classmethod
    def open(
        cls,
        path: Path,
        kind: str,
        fill: Fill,
        *,
        custom_objects: CustomObjects | None = None,
        patience: float = 60,
    ) -> "Record":
        """Return an existing record. A zip becomes one, and is kept as `<name>.original`."""
        if read_zip(path, kind) is not None:
            cls._migrate(path, kind, fill)
        record = cls(Database.open(path, patience=patience), fill, custom_objects)
        record._require_kind(kind)
        return record

    @classmethod
    def _migrate(cls, path: Path, kind: str, fill: Fill) -> None:
        def replace_the_zip(state: Any) -> None:
            kept = path.with_name(f"{path.name}.original")
            while kept.exists() and kept.read_bytes() != path.read_bytes():
                kept = kept.with_name(f"{kept.name}.original")
            with archive.atomic(kept) as scratch:
                shutil.copy(path, scratch)
            cls._install(path, kind, fill, state)

        with _exclusive(path):
            if not database.is_record(path):  # else another process was quicker
                archive.load(path, {kind: replace_the_zip})

    @classmethod
    def _install(cls, path: Path, kind: str, fill: Fill, state: Any) -> "Record":
        with archive.atomic(path.resolve()) as scratch:
            draft = cls._filled(scratch, kind, fill, state)
            draft.database.close()
            if path.exists():
                shutil.copymode(path, scratch)
        record = cls(Database(path), fill)
        record.shelf = draft.shelf  # with the very policies that were handed in
        record.shelf.database = record.database
        return record

    @classmethod
    def _filled(
        cls, path: Path | None, kind: str, fill: Fill, state: Any, custom_objects: Any = None
    ) -> "Record":
        record = cls(Database.create(path, kind), fill, custom_objects)
        with record.database.transaction():
            record.database.put("entries", 0)
            fill(record, state)
        return record

    def _require_kind(self, kind: str) -> None:
        if (found := self.database.get("kind")) != kind:
            raise ValueError(f"{self.path} is the record of a {found}; pass that of a {kind}")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Catch up with other processes, keep them from writing, and commit the block whole."""
        if self.database.in_transaction:
            with self.database.transaction():
                yield
            return
        with self._begin(writing=True):
            self.before_writing()
            yield
            self._mark_if_of_format_2()
            has_appended = self.database.get("entries") != self._thread.committed
        if has_appended:
            self._read_at = None
            self._follow_or_warn()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Catch up with other processes, and see nothing change during the block."""
        if self.database.in_transaction:
            yield
            return
        with self._begin(writing=False):
            yield

    def _begin(self, *, writing: bool) -> AbstractContextManager[Any]:
        """Return an open transaction, with every view brought up to date."""
        stamp = None if writing else _stamp(self.path)
        with ExitStack() as stack:
            try:
                stack.enter_context(self.database.transaction(writing=writing))
            except ValueError:
                if self.path is None or archive.kind(self.path) != self.kind:
                    raise
                self._migrate(self.path, self.kind, self._fill)  # restored from a saved zip
                stack.enter_context(self.database.transaction(writing=writing))
            self._thread.committed = self.database.get("entries")
            self._advance_views(stamp)
            return stack.pop_all()

    def _advance_views(self, stamp: tuple[int, ...] | None) -> None:
        with forks.postponed, self._views_lock:
            is_file = self.path is not None
            if is_file and not all(view.matches(self.database) for view in self._views):
                self._require_kind(self.kind)
                self.database.check()
                for view in self._views:
                    view.forget()
            for view in self._views:
                view.advance(self.database, self._thread.committed)
            self._read_at = stamp

    def _mark_if_of_format_2(self) -> None:
        """End the entries with one that has a nonce, so that a restored file is told cheaply."""
        count = self._thread.committed
        if self.path is None or not self.database.has_changes:
            return
        if self.database.get("entries") == count and NONCE not in self.entry(count - 1):
            self.append({"type": "mark"})

    def refresh(self) -> None:
        """Catch up with whatever has been committed. This waits for no thread that is writing.

        If the file cannot be read, what was last read stays in force, and so can be served.
        """
        if self.path is None:
            return
        stamp = _stamp(self.path)
        if stamp is None or stamp != self._read_at:
            self._follow_or_warn()

    def _follow_or_warn(self) -> None:
        try:
            with self.reading():
                pass
        except (OSError, ValueError) as error:
            warnings.warn(f"going on from the last state read: {error}", stacklevel=3)

    def add_view(self, view: View[T]) -> View[T]:
        """Bring a view up to date and return it. From now on it follows the record."""
        with self.reading(), forks.postponed, self._views_lock:
            view.advance(self.database, self._thread.committed)
            self._views.append(view)
            self._read_at = None
        return view

    def follow(self, follower: Callable[[Entry], None]) -> None:
        """Call `follower` for every committed entry, in order, from the first.

        After the file is restored from a copy, the calls begin again at the first entry.
        """
        self.add_view(View(None, lambda _, entry: follower(entry)))

    def entry(self, index: int) -> Entry:
        """Return an entry, with its index."""
        return self.database.get(entry_key(index)) | {"index": index}

    def append(self, entry: Entry) -> int:
        """Add an entry to the transaction, and return its index. It takes effect at the commit."""
        index = self.database.get("entries")
        self.database.put(entry_key(index), entry | {NONCE: uuid.uuid4().hex})
        self.database.put("entries", index + 1)
        return index

    def keep(self, policy: Policy) -> str:
        """Store a policy, inside a transaction, and return the key for entries to name it by."""
        return self.shelf.keep(policy)

    def policy(self, key: str) -> Policy:
        """Return a stored policy."""
        return self.shelf.get(key)

    def fingerprint(self, key: str) -> str:
        """Return a stored policy's fingerprint, which needs none of the user's classes."""
        return self.shelf.fingerprint(key)

    @property
    def running_key(self) -> str:
        """The key that `mark_running` was last given, in this transaction too."""
        return self.database.get("running")

    def mark_running(self, key: str) -> None:
        """Name the policy that `load_policy` finds in this record."""
        self.database.put("running", key)


def read_zip(path: Path, kind: str) -> dict[str, Any] | None:
    """Return a portable file's content, or None if the file is a record or has just become one."""
    try:
        return None if database.is_record(path) else archive.load(path, {kind: dict})
    except ValueError:
        if database.is_record(path):
            return None
        raise


def _stamp(path: Path | None) -> tuple[int, ...] | None:
    """Return what any later write will change, which is far cheaper to ask for than a query is.

    It is None if the last change was so recent that the next could fall in the same clock tick.
    """
    if path is None:
        return None
    try:
        found = os.stat(path)
    except OSError:
        return None
    changed = max(found.st_mtime_ns, found.st_ctime_ns)  # `cp -p` sets the first one back
    tick = _FINE_TICK if changed % 10**9 else _COARSE_TICK
    if time.time_ns() - changed < tick:
        return None
    return (found.st_ino, found.st_mtime_ns, found.st_ctime_ns, found.st_size)


def _exclusive(path: Path) -> FileLock:
    """Return the lock that is held while a record is made, when there is no database to lock."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(f"{path.resolve()}.lock")
