"""The record: a durable list of entries that any number of processes append to and follow.

A process changes its state in memory only by following committed entries. So whatever has taken
effect is on disk, and a failed write has no effect. If the file is restored from a copy, its
entries are followed again from the first.
"""

import shutil
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from filelock import FileLock

from safe_rl._types import CustomObjects
from safe_rl.gate.stored_policies import StoredPolicies
from safe_rl.policies import Policy
from safe_rl.storage import archive
from safe_rl.storage.database import (
    DEFAULT_TIMEOUT,
    Database,
    Documents,
    Entries,
    Entry,
    Location,
    Projection,
    Url,
    connect,
    forks,
    is_record,
    open_database,
)
from safe_rl.storage.database.documents import KIND_KEY, RUNNING_KEY
from safe_rl.storage.database.entries import NONCE
from safe_rl.storage.database.postgres.database import PostgresDatabase
from safe_rl.storage.database.sqlite.database import SQLiteDatabase
from safe_rl.storage.database.sqlite.event_log import path_beside

T = TypeVar("T")
Fill: TypeAlias = Callable[["Record", Any], None]
"""A function that writes a state, such as the content of a saved zip, into a new record."""


class Taken(ValueError):
    """A file exists already at the path of a new record."""


class _CommittedCount(threading.local):
    """How many entries had been committed when the calling thread's transaction began."""

    committed = 0


class Record:
    """The record of a gate or of a deployment, in a file, on a PostgreSQL server or in memory.

    Get one from `create` or `open`. To change it, `append` an entry inside `transaction`. To learn
    of entries, whichever process appended them, use `follow` or `add_projection`.

    Attributes:
        path: The file or the URL, or None for a record in memory.
        kind: "gate" or "deployment".
        documents: The record's documents, for state that is updated in place.
        policies: The policies that entries name by their keys.
        before_writing: A function that is called as each transaction begins. It may raise, to
            prevent the write.
    """

    def __init__(
        self, documents: Documents, fill: Fill, custom_objects: CustomObjects | None = None
    ) -> None:
        self.database = documents.database
        self.documents = documents
        self.path = self.database.path
        self.kind = documents.get(KIND_KEY)
        self.policies = StoredPolicies(documents, custom_objects)
        self.before_writing: Callable[[], None] = lambda: None
        self._entries = Entries(documents)
        self._fill = fill
        self._projections: list[Projection[Any]] = []
        self._projections_lock = threading.Lock()  # held only while forks are postponed
        self._thread = _CommittedCount()
        self._stamp_when_read: Hashable | None = None

    @classmethod
    def create(
        cls,
        path: Location | None,
        kind: str,
        fill: Fill,
        state: Any,
        custom_objects: CustomObjects | None = None,
    ) -> "Record":
        """Return a new record. Its file appears whole or not at all, and never replaces another.

        Args:
            path: The new file or schema, or None for a record in memory.
            kind: "gate" or "deployment".
            fill: Writes `state` into the empty record.
            state: What the record starts from.
            custom_objects: As in `load_policy`, for a record in memory.
        """
        if path is None:
            return cls._filled(SQLiteDatabase.create(None), kind, fill, state, custom_objects)
        if isinstance(path, Url):
            database = PostgresDatabase(path)
            with database.transaction():
                if database.holds_a_record():
                    raise Taken(f"{path} holds a record; name another database, or add ?schema=")
                database.create()
                return cls._filled(database, kind, fill, state)
        with _creation_lock(path):
            if path.exists():
                raise Taken(f"{path} exists; name a new file")
            if path_beside(path).exists():
                raise ValueError(
                    f"{path_beside(path)} holds the episodes of another deployment; name a new "
                    "file, or delete that one"
                )
            return cls._install(path, kind, fill, state)

    @classmethod
    def open(
        cls,
        path: Location,
        kind: str,
        fill: Fill,
        *,
        custom_objects: CustomObjects | None = None,
        patience: float = DEFAULT_TIMEOUT,
    ) -> "Record":
        """Return an existing record. A saved zip is converted to one first.

        Args:
            path: The file or the URL.
            kind: The kind that the record must have.
            fill: Writes the content of a saved zip into an empty record.
            custom_objects: As in `load_policy`.
            patience: The seconds to wait for another process's transaction.
        """
        cls.convert_zip(path, kind, fill)
        record = cls(Documents(open_database(path, timeout=patience)), fill, custom_objects)
        record.require_kind(kind)
        return record

    @classmethod
    def convert_zip(cls, path: Location, kind: str, fill: Fill) -> None:
        """If `path` is a saved zip, replace it by a record, and keep it as `<name>.original`."""
        if isinstance(path, Url):
            return

        def replace_the_zip(state: Any) -> None:
            kept = path.with_name(f"{path.name}.original")
            while kept.exists() and kept.read_bytes() != path.read_bytes():
                kept = kept.with_name(f"{kept.name}.original")
            with archive.atomic(kept) as scratch:
                shutil.copy(path, scratch)
            cls._install(path, kind, fill, state)

        if read_zip(path, kind) is None:
            return
        with _creation_lock(path):
            if not is_record(path):  # else another process was quicker
                archive.load(path, {kind: replace_the_zip})

    @classmethod
    def _install(cls, path: Path, kind: str, fill: Fill, state: Any) -> "Record":
        """Write a record beside `path`, move it into place, and return it."""
        with archive.atomic(path.resolve()) as scratch:
            draft = cls._filled(SQLiteDatabase.create(scratch), kind, fill, state)
            draft.database.close()
            if path.exists():
                shutil.copymode(path, scratch)
        record = cls(Documents(connect(path)), fill)
        # The caller gets back the very policy objects that it handed in, and not rebuilt copies.
        record.policies = draft.policies
        record.policies.documents = record.documents
        return record

    @classmethod
    def _filled(
        cls,
        database: Database,
        kind: str,
        fill: Fill,
        state: Any,
        custom_objects: CustomObjects | None = None,
    ) -> "Record":
        """Return a new record that holds `state`, in a database that has no tables yet."""
        documents = Documents(database)
        with database.transaction():
            database.create_tables("documents")
            documents.put(KIND_KEY, kind)
            Entries(documents).create()
            record = cls(documents, fill, custom_objects)
            fill(record, state)
        return record

    def require_kind(self, kind: str) -> None:
        """Raise unless the file now holds a record of the given kind."""
        found = self.documents.get(KIND_KEY)
        if found != kind:
            raise ValueError(f"{self.path} is the record of a {found}; pass that of a {kind}")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Catch up with other processes, keep them from writing, and commit the block whole.

        Entries that the block appends reach the projections only after the commit.
        """
        if self.database.in_transaction:
            with self.database.transaction():
                yield
            return
        with self._begin(writing=True):
            self.before_writing()
            yield
            self._ensure_last_entry_has_a_nonce()
            has_appended = self._entries.count() != self._thread.committed
        if has_appended:
            self._stamp_when_read = None
            self._catch_up_or_warn()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Catch up with other processes, and see nothing change during the block."""
        if self.database.in_transaction:
            yield
            return
        with self._begin(writing=False):
            yield

    def _begin(self, *, writing: bool) -> AbstractContextManager[Any]:
        """Return an open transaction, with every projection brought up to date."""
        stamp = None if writing else self.database.change_stamp()
        with ExitStack() as stack:
            try:
                stack.enter_context(self.database.transaction(writing=writing))
            except ValueError:
                # The file is not damaged if it was restored from a saved zip of the same kind.
                if not isinstance(self.path, Path) or archive.kind(self.path) != self.kind:
                    raise
                self.convert_zip(self.path, self.kind, self._fill)
                stack.enter_context(self.database.transaction(writing=writing))
            self._thread.committed = self._entries.count()
            self._advance_projections(stamp)
            return stack.pop_all()

    def _advance_projections(self, stamp: Hashable | None) -> None:
        with forks.postponed, self._projections_lock:
            if self._was_restored():
                self.require_kind(self.kind)
                self.database.check()
                for projection in self._projections:
                    projection.rewind()
            for projection in self._projections:
                projection.advance(self._entries, self._thread.committed)
            self._stamp_when_read = stamp

    def _was_restored(self) -> bool:
        """Return whether the file no longer holds the entries that this process has followed."""
        if self.path is None:
            return False
        return not all(projection.matches(self._entries) for projection in self._projections)

    def _ensure_last_entry_has_a_nonce(self) -> None:
        """At the first write to a record of format 2, append an entry that has a nonce.

        A restored file can then be told from that one entry, without comparing all the others.
        """
        committed = self._thread.committed
        if self.path is None or not self.database.has_changes:
            return
        if self._entries.count() == committed and NONCE not in self.entry(committed - 1):
            self.append({"type": "mark"})

    def refresh(self) -> None:
        """Catch up with whatever has been committed. This waits for no thread that is writing.

        If the file cannot be read, what was last read stays in force, and so can be served.
        """
        if self.path is None:
            return
        stamp = self.database.change_stamp()
        if stamp is None or stamp != self._stamp_when_read:
            self._catch_up_or_warn()

    def _catch_up_or_warn(self) -> None:
        try:
            with self.reading():
                pass
        except (OSError, ValueError) as error:
            warnings.warn(f"going on from the last state read: {error}", stacklevel=3)

    def add_projection(self, projection: Projection[T]) -> Projection[T]:
        """Bring a projection up to date and return it. From now on it follows the record."""
        with self.reading(), forks.postponed, self._projections_lock:
            projection.advance(self._entries, self._thread.committed)
            self._projections.append(projection)
            self._stamp_when_read = None
        return projection

    def follow(self, follower: Callable[[Entry], None]) -> None:
        """Call `follower` for every committed entry, in order, from the first.

        After the file is restored from a copy, the calls begin again at the first entry.
        """
        self.add_projection(Projection(None, lambda _, entry: follower(entry)))

    def entry(self, index: int) -> Entry:
        """Return an entry, with its index under the key "index"."""
        return self._entries.get(index)

    def entries(self) -> list[Entry]:
        """Return every entry so far, oldest first."""
        with self.reading():
            return [self._entries.get(index) for index in range(self._entries.count())]

    def append(self, entry: Entry) -> int:
        """Add an entry to the transaction, and return its index. It takes effect at the commit."""
        return self._entries.append(entry)

    def keep(self, policy: Policy) -> str:
        """Store a policy, inside a transaction, and return the key for entries to name it by."""
        return self.policies.keep(policy)

    @property
    def running_key(self) -> str:
        """The key that `mark_running` was last given, even earlier in this transaction."""
        return self.documents.get(RUNNING_KEY)

    def mark_running(self, key: str) -> None:
        """Name the policy that `load_policy` finds in this record."""
        self.documents.put(RUNNING_KEY, key)


def read_zip(path: Location, kind: str) -> dict[str, Any] | None:
    """Return a saved zip's content, or None if the file is a record."""
    if isinstance(path, Url) or is_record(path):
        return None
    try:
        return archive.load(path, {kind: dict})
    except ValueError:
        if is_record(path):  # another process has just converted it
            return None
        raise


def _creation_lock(path: Path) -> FileLock:
    """Return the lock that is held while a record is made, when there is no database to lock."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(f"{path.resolve()}.lock")
