"""A value that is worked out from a record's entries, and kept up to date with them."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from safe_rl.storage.database.documents import Database

T = TypeVar("T")
Entry = dict[str, Any]
NONCE = "nonce"  # the key of an entry's random text, which no other entry of any record has


def entry_key(index: int) -> str:
    """Return the key of the document that holds an entry."""
    return f"entry/{index}"


class View(Generic[T]):
    """The result of applying a record's entries in order.

    Args:
        initial: The value before any entry.
        after: Returns the value once an entry has taken effect.
        starts_afresh: Tells the entries that fix the whole value. Earlier ones need not be read.

    Attributes:
        value: The value as of the last entry read. It is never one from halfway through a replay.
    """

    def __init__(
        self,
        initial: T,
        after: Callable[[T, Entry], T],
        starts_afresh: Callable[[Entry], bool] = lambda entry: False,
    ) -> None:
        self.value = initial
        self._initial = initial
        self._after = after
        self._starts_afresh = starts_afresh
        self._seen = 0
        self._checksums: dict[int, int | None] = {}  # of the entries that identify those seen

    def matches(self, database: Database) -> bool:
        """Return whether the file still holds the entries seen. A restored copy may not."""
        return all(
            database.checksum(entry_key(index)) == checksum
            for index, checksum in self._checksums.items()
        )

    def forget(self) -> None:
        """Make the next `advance` start from the first entry. The value stays until then."""
        self._seen = 0
        self._checksums = {}

    def advance(self, database: Database, count: int) -> None:
        """Apply those of the first `count` entries that have not been seen."""
        if count <= self._seen:
            return
        entries = []
        for index in reversed(range(self._seen, count)):
            entries.append(database.get(entry_key(index)) | {"index": index})
            if self._starts_afresh(entries[-1]):
                break
        # An entry with a nonce stands for all before it. Format 2 wrote none, so each one counts.
        first = count - 1 if NONCE in entries[0] else 0
        checksums = {index: database.checksum(entry_key(index)) for index in range(first, count)}

        value = self.value if self._seen else self._initial
        self.forget()  # so that no entry is applied twice if one of them fails
        for entry in reversed(entries):
            value = self._after(value, entry)
        self.value = value
        self._seen = count
        self._checksums = checksums
