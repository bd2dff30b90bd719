"""The ledger, which is the only part of a gate that ever changes."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from safe_rl.gate.decision import Decision
from safe_rl.gate.memory import Memory
from safe_rl.gate.record import Entry, Record, Taken
from safe_rl.policies import Policy
from safe_rl.storage.database import Location, is_taken

_KIND = "gate"  # the kind of a record that holds a gate alone, and no deployment
# How long to wait for a record that another process has locked. The hour is a generous guess at
# how long that process's test of a large log may take.
_PATIENCE_SECONDS = 3600


class GateLedger:
    """A `GateLedger` keeps a gate's `Memory`, and changes it only by entries.

    With a record, each entry is stored before it takes effect, and the entries of other processes
    take effect here too. Without a record, the memory lives only in this process.
    """

    def __init__(self, memory: Memory | None = None, record: Record | None = None) -> None:
        self._memory = memory or Memory()
        self.record = record
        if record is not None:
            record.follow(self._apply)

    @classmethod
    def open(cls, path: Location) -> "GateLedger":
        """Return the ledger that a file keeps, and create the file if there is none."""
        if not is_taken(path):
            with suppress(Taken):  # another process was quicker
                Record.create(path, _KIND, cls.fill, Memory().to_state())
        return cls(record=Record.open(path, _KIND, cls.fill, patience=_PATIENCE_SECONDS))

    @staticmethod
    def fill(record: Record, state: dict[str, Any]) -> None:
        """Start a new record with the memory of a stored gate."""
        record.append({"type": "memory"} | Memory.from_state(state).to_state())

    def _apply(self, entry: Entry) -> None:
        self._memory = self._memory.after(entry)

    @property
    def memory(self) -> Memory:
        """The memory as of the latest commit by any process."""
        if self.record is not None:
            self.record.refresh()
        return self._memory

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Open a block whose entries are all undone if it fails.

        A verdict that was reached in a failed block must not be acted on: its δ is not on record.
        """
        if self.record is not None:
            with self.record.transaction():
                yield
            return
        before = self._memory
        try:
            yield
        except BaseException:
            self._memory = before
            raise

    def enter(self, entry: Entry) -> None:
        """Make an entry. Call this inside a transaction."""
        if self.record is None:
            self._apply(entry)
        else:
            self.record.append(entry)

    def enter_decision(self, entry: Entry, decision: Decision) -> None:
        """Make the entry that ends a test. A record also keeps the decision and its policy."""
        record = self.record
        if record is not None:
            entry = entry | {"decision": decision.to_dict()}
            if isinstance(decision.policy, Policy):
                entry["policy"] = record.keep(decision.policy)
                if record.kind == _KIND:  # a deployment says for itself which policy runs
                    record.mark_running(entry["policy"])
        self.enter(entry)

    def remember_span(self, low: float, high: float) -> None:
        """Remember the least and the greatest of some returns seen under a measured range."""
        seen = self.memory.seen
        if seen is None or low < seen[0] or high > seen[1]:
            with self.transaction():
                self.enter({"type": "seen", "low": float(low), "high": float(high)})

    def remember_return(self, value: float) -> None:
        """Remember an episode's return, if it is the lowest so far."""
        with self.transaction():
            lowest = self.memory.lowest_return
            if lowest is None or value < lowest:
                self.enter({"type": "lowest return", "return": float(value)})

    def forget_episodes(self) -> None:
        """Allow tested episodes to be tested again, as the thesis does. The δ spent stays spent."""
        kept = dataclasses.replace(self.memory, tested=(), looks={})
        self.enter({"type": "memory"} | kept.to_state())


class DraftLedger(GateLedger):
    """A `DraftLedger` keeps its entries, so that they can be made in a record afterwards.

    Slow work can then test without holding the record's lock. Nobody may see a verdict until its
    entries are in the record, and they may go there only if that has had no other test meanwhile.
    """

    def __init__(self, memory: Memory) -> None:
        super().__init__(memory)
        self._entries: list[Entry] = []

    def enter(self, entry: Entry) -> None:
        super().enter(entry)
        self._entries.append(entry)

    def commit_to(self, ledger: GateLedger) -> None:
        """Make the same entries in another ledger, inside its transaction."""
        for entry in self._entries:
            ledger.enter(entry)
