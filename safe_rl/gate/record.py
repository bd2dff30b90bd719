"""The durable record: a list of entries that any number of processes append to and follow.

Nothing changes in a process's memory but by following committed entries. So whatever has taken
effect is on disk, and a failed write has no effect.
"""

import os
import shutil
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from safe_rl import _archive, _database
from safe_rl._database import Database
from safe_rl._types import CustomObjects, PathLike
from safe_rl.policies import Policy, storage

Entry = dict[str, Any]
Fill = Callable[["Record", Any], None]  # writes what a portable file holds into a new record


class Taken(ValueError):
    """A new record's path holds a file already."""


class Record:
    """Opens, locks, checks and appends to one record. With no path it lives in memory."""

    def __init__(self, database: Database, custom_objects: CustomObjects | None = None) -> None:
        self.database, self.path, self.kind = database, database.path, database.get("kind")
        self._followers: dict[Callable[[Entry], None], int] = {}  # and the entries each has seen
        self._custom_objects = custom_objects or {}
        self._policies: dict[str, Policy] = {}
        self._read_at: tuple[int, ...] | None = None  # the file's stamp at the last refresh

    @classmethod
    def create(
        cls,
        path: PathLike | None,
        kind: str,
        fill: Fill,
        state: Any,
        custom_objects: CustomObjects | None = None,
    ) -> "Record":
        """A new record. It appears whole or not at all, and never in place of another file."""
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
        """An existing record. A zip becomes one, and stays beside it as `<name>.original`."""
        if read_zip(path, kind) is not None:
            with _exclusive(path):
                if not _database.is_record(path):  # else another process was quicker
                    _archive.load(path, {kind: lambda state: cls._migrate(path, kind, fill, state)})
        record = cls(Database.open(path, patience=patience), custom_objects)
        if record.kind != kind:
            raise ValueError(f"{path} is the record of a {record.kind}; pass that of a {kind}")
        return record

    @classmethod
    def _migrate(cls, path: Path, kind: str, fill: Fill, state: Any) -> None:
        kept = path.with_name(f"{path.name}.original")
        while kept.exists() and kept.read_bytes() != path.read_bytes():
            kept = kept.with_name(f"{kept.name}.original")
        with _archive.atomic(kept) as scratch:
            shutil.copy(path, scratch)
        cls._install(path, kind, fill, state)

    @classmethod
    def _install(cls, path: Path, kind: str, fill: Fill, state: Any) -> "Record":
        with _archive.atomic(path.resolve()) as scratch:
            draft = cls._filled(scratch, kind, fill, state)
            draft.database.close()
            if path.exists():
                shutil.copymode(path, scratch)
        record = cls(Database(path))
        record._policies = draft._policies
        return record

    @classmethod
    def _filled(
        cls, path: Path | None, kind: str, fill: Fill, state: Any, custom_objects: Any = None
    ) -> "Record":
        record = cls(Database.create(path, kind), custom_objects)
        with record.database.transaction():
            record.database.put("entries", 0)
            fill(record, state)
        return record

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Catch up with other processes, keep them out of the block, and commit it whole."""
        with self.database.lock:
            outermost = not self.database.in_transaction
            with self.database.transaction():
                if outermost:
                    self._follow()
                yield
            if outermost:
                self._follow()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Catch up with other processes, and see nothing change during the block."""
        with self.database.transaction(writing=False):
            self._follow()
            yield

    def refresh(self) -> None:
        """Catch up with other processes, unless a transaction here is keeping them out.

        If the file cannot be read, what was last committed stays in force, and so can be served.
        """
        if self.path is not None and self.database.lock.acquire(blocking=False):
            try:
                stamp = _stamp(self.path)
                if (stamp is None or stamp != self._read_at) and not self.database.in_transaction:
                    self._follow()
                    self._read_at = stamp
            except (OSError, ValueError) as error:
                warnings.warn(f"going on from the last state read: {error}", stacklevel=2)
            finally:
                self.database.lock.release()

    def follow(self, follower: Callable[[Entry], None]) -> None:
        """Call `follower` once for every committed entry, in order, from the first."""
        with self.database.lock:
            self._followers[follower] = 0
            self._follow()

    def _follow(self) -> None:
        for index in range(min(self._followers.values(), default=0), self.database.get("entries")):
            entry = self.database.get(f"entry/{index}") | {"index": index}
            for follower in [f for f, seen in self._followers.items() if seen == index]:
                follower(entry)
                self._followers[follower] = index + 1

    def append(self, entry: Entry) -> int:
        """Add an entry to the transaction, and return its index. It takes effect at the commit."""
        index = self.database.get("entries")
        self.database.put(f"entry/{index}", entry)
        self.database.put("entries", index + 1)
        return index

    def keep(self, policy: Policy) -> str:
        """Store a policy, inside a transaction, and return the key for entries to name it by."""
        known = (key for key, other in self._policies.copy().items() if other is policy)
        key = next(known, None) or f"policy/{uuid.uuid4().hex}"
        if self.path is not None and not self.database.has(key):
            self.database.put(key, policy.to_state())
        self.database.put(f"fingerprint/{key}", policy.fingerprint)
        self._policies[key] = policy
        return key

    def fingerprint(self, key: str) -> str:
        """A stored policy's, which needs none of the classes that it was built from."""
        if self.database.has(f"fingerprint/{key}"):
            return self.database.get(f"fingerprint/{key}")
        return key if "/" not in key else self.policy(key).fingerprint  # format 1's keys are those

    def write_policy(self, key: str, path: PathLike) -> None:
        """Write a stored policy to a file of its own."""
        _archive.save(path, "policy", self.stored(key))

    def mark_running(self, key: str) -> None:
        """Name the policy that `load_policy` finds in this record."""
        self.database.put("running", key)

    def policy(self, key: str) -> Policy:
        """A stored policy. It is built once, when it is first asked for."""
        if key not in self._policies:
            built = storage.from_state(self.database.get(key), self._custom_objects)
            self._policies.setdefault(key, built)
        return self._policies[key]

    def stored(self, key: str) -> dict[str, Any]:
        """A policy's stored form, for a portable file."""
        return self.database.get(key) if self.database.has(key) else self._policies[key].to_state()


def read_zip(path: Path, kind: str) -> dict[str, Any] | None:
    """The content of a portable file; None if the file is a record, or has just become one."""
    try:
        return None if _database.is_record(path) else _archive.load(path, {kind: dict})
    except ValueError:
        if _database.is_record(path):
            return None
        raise


def _stamp(path: Path) -> tuple[int, ...] | None:
    """What any later write will change, which is far cheaper to ask for than a query is.

    None if the last write was so recent that the next could fall in the same tick of the clock.
    """
    try:
        found = os.stat(path)
    except OSError:
        return None
    tick = 5 * 10**7 if found.st_mtime_ns % 10**9 else 3 * 10**9  # some disks count in seconds
    recent = time.time_ns() - found.st_mtime_ns < tick
    return None if recent else (found.st_mtime_ns, found.st_ctime_ns, found.st_size)


def _exclusive(path: Path) -> FileLock:
    """Held while a record is made, when there is no database yet to lock."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(f"{path.resolve()}.lock")
