"""What a gate remembers: the δ spent, the episodes and candidates tested, and the returns seen."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from safe_rl import identity
from safe_rl.data import ranges
from safe_rl.data.returns import Span
from safe_rl.gate.record import Entry, Record
from safe_rl.gate.tries import Tries


@dataclass(frozen=True)
class Look:
    """The last look at a bound that holds at every moment, which a longer log may go on from.

    Attributes:
        block: Its episodes' place in the ledger.
        samples: A hash of its samples.
    """

    block: int
    samples: int
    delta: float


@dataclass(frozen=True)
class Memory:
    """What a gate remembers.

    Attributes:
        unsettled: The δ that was spent on tests which have no verdict yet.
        looks: By a hash of what was tested, and how.
        tries: How often each candidate has been tested, by its name.
        seen: Under measured ranges, the span of the returns and running totals that tests saw.
        lowest_return: The least return logged or reported, which no `worst_return` may exceed.
    """

    tests: int = 0
    spent: float = 0.0
    tested: identity.Ledger = ()
    unsettled: tuple[float, ...] = ()
    looks: dict[str, Look] = field(default_factory=dict)
    tries: dict[str, Tries] = field(default_factory=dict)
    seen: Span | None = None
    lowest_return: float | None = None

    def after(self, entry: Entry) -> "Memory":
        """The memory once an entry has taken effect. Entries of other types leave it as it is."""
        match entry["type"]:
            case "memory":
                return self.from_state(entry)
            case "spend":
                return self._charged(entry, unsettled=(*self.unsettled, entry["delta"]))
            case "seen":
                seen = (entry["low"], entry["high"])
                return dataclasses.replace(self, seen=ranges.hull(self.seen or seen, seen))
            case "settle":
                left = list(self.unsettled)
                left.remove(entry["delta"])
                return dataclasses.replace(self, unsettled=tuple(left))
            case "lowest return":
                return dataclasses.replace(self, lowest_return=entry["return"])
            case "test":
                return self._after_test(entry)
        return self

    def tries_of(self, candidate: str) -> Tries:
        """Return the tries so far of the candidate with this name."""
        return self.tries.get(candidate, Tries())

    def _charged(self, entry: Entry, **changes: Any) -> "Memory":
        """Return the memory after one more test, which is a try of each candidate that it names."""
        delta = entry["delta"]
        names = entry.get("candidates", ())
        tried = {name: self.tries_of(name).after(delta / len(names)) for name in names}
        return dataclasses.replace(
            self,
            tests=self.tests + 1,
            spent=self.spent + delta,
            tries=self.tries | tried,
            **changes,
        )

    def _after_test(self, entry: Entry) -> "Memory":
        at = self.looks[entry["key"]].block if entry["further"] else len(self.tested)
        changes: dict[str, Any] = {
            "tested": (*self.tested[:at], entry["identities"], *self.tested[at + 1 :])
        }
        if entry["key"] is not None:
            changes["looks"] = self.looks | {
                entry["key"]: Look(at, entry["samples"], entry["delta"])
            }
        if entry["further"]:
            return dataclasses.replace(self, **changes)
        return self._charged(entry, **changes)

    def to_state(self) -> dict[str, Any]:
        """The stored form."""
        return {
            "memory": [self.tests, self.spent, self.tested],
            "unsettled": self.unsettled,
            "looks": {
                key: [look.block, look.samples, look.delta] for key, look in self.looks.items()
            },
            "tries": {name: [tries.count, tries.delta] for name, tries in self.tries.items()},
            "seen": self.seen,
            "lowest_return": self.lowest_return,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Memory":
        """The inverse of `to_state`."""
        tests, spent, tested = state["memory"]
        looks = {key: Look(*look) for key, look in state.get("looks", {}).items()}
        seen = state.get("seen")
        return cls(
            tests=tests,
            spent=spent,
            tested=tuple(tested),
            unsettled=tuple(state.get("unsettled", ())),
            looks=looks,
            tries={name: Tries(*tries) for name, tries in state.get("tries", {}).items()},
            seen=seen and (seen[0], seen[1]),
            lowest_return=state.get("lowest_return"),
        )


class Budget:
    """A gate's memory, which changes only by entries; through a record, if it has one."""

    def __init__(self, memory: Memory | None = None, record: Record | None = None) -> None:
        self._memory, self.record = memory or Memory(), record
        if record is not None:
            record.follow(self._follow)

    @staticmethod
    def fill(record: Record, state: dict[str, Any]) -> None:
        """Start a record with the memory of a stored gate."""
        record.append({"type": "memory"} | Memory.from_state(state).to_state())

    def _follow(self, entry: Entry) -> None:
        self._memory = self._memory.after(entry)

    @property
    def memory(self) -> Memory:
        """As of the last commit, by any process."""
        if self.record is not None:
            self.record.refresh()
        return self._memory

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """If the block fails, nothing that it entered counts. Its verdicts must not get out."""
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
        """Make an entry, inside a transaction."""
        if self.record is None:
            self._follow(entry)
        else:
            self.record.append(entry)

    def forget_episodes(self) -> None:
        """For the thesis's rule of testing the same episodes again. The δ spent stays."""
        kept = dataclasses.replace(self.memory, tested=(), looks={})
        self.enter({"type": "memory"} | kept.to_state())
