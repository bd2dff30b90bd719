"""A record's append-only list of entries, and values that are computed from that list."""

import uuid
from collections.abc import Callable
from typing import Any, Generic, TypeAlias, TypeVar

from safe_rl.storage.database.documents import Documents

T = TypeVar("T")
Entry: TypeAlias = dict[str, Any]
"""Something that happened, as JSON. Its key "type" says what the other keys are."""

# The key of an entry's random text, which no other entry of any record has. Format 2 wrote none.
NONCE = "nonce"
COUNT_KEY = "entries"


class Entries:
    """The entries of a record, numbered from 0. Call the methods that write in a transaction."""

    def __init__(self, documents: Documents) -> None:
        self._documents = documents

    def create(self) -> None:
        """Start an empty list in a new database."""
        self._documents.put(COUNT_KEY, 0)

    def count(self) -> int:
        """Return how many entries there are, with any that this transaction has appended."""
        return self._documents.get(COUNT_KEY)

    def get(self, index: int) -> Entry:
        """Return an entry, with its index under the key "index"."""
        return self._documents.get(_key(index)) | {"index": index}

    def checksum(self, index: int) -> int | None:
        """Return an entry's stored checksum, or None if there is no such entry."""
        return self._documents.checksum(_key(index))

    def append(self, entry: Entry) -> int:
        """Add an entry, and return its index."""
        index = self.count()
        self._documents.put(_key(index), entry | {NONCE: uuid.uuid4().hex})
        self._documents.put(COUNT_KEY, index + 1)
        return index


def _key(index: int) -> str:
    return f"entry/{index}"


class Projection(Generic[T]):
    """A value that results from applying a record's entries in order, and keeps up with them.

    Args:
        initial: The value before any entry.
        after: Returns the new value, given the old one and the next entry.
        is_checkpoint: Returns whether an entry fixes the whole value, so that earlier entries need
            not be read.

    Attributes:
        value: The value as of the last entry read. It is never one from halfway through a replay.
    """

    def __init__(
        self,
        initial: T,
        after: Callable[[T, Entry], T],
        is_checkpoint: Callable[[Entry], bool] = lambda entry: False,
    ) -> None:
        self.value = initial
        self._initial = initial
        self._after = after
        self._is_checkpoint = is_checkpoint
        self._applied = 0  # how many entries the value reflects
        self._checksums: dict[int, int | None] = {}  # by index, enough to recognise those entries

    def matches(self, entries: Entries) -> bool:
        """Return whether the record still holds the entries applied. A restored copy may not."""
        return all(entries.checksum(index) == known for index, known in self._checksums.items())

    def rewind(self) -> None:
        """Make the next `advance` start from the first entry. The value stays until then."""
        self._applied = 0
        self._checksums = {}

    def advance(self, entries: Entries, count: int) -> None:
        """Apply those of the first `count` entries that have not been applied yet."""
        if count <= self._applied:
            return
        newest_first = []
        for index in reversed(range(self._applied, count)):
            newest_first.append(entries.get(index))
            if self._is_checkpoint(newest_first[-1]):
                break
        # An entry with a nonce identifies all before it too. Without one, each must be compared.
        first = count - 1 if NONCE in newest_first[0] else 0
        checksums = {index: entries.checksum(index) for index in range(first, count)}

        value = self.value if self._applied else self._initial
        self.rewind()  # so that no entry is applied twice if one of them fails
        for entry in reversed(newest_first):
            value = self._after(value, entry)
        self.value = value
        self._applied = count
        self._checksums = checksums
