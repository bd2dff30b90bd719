"""What a gate remembers: the δ spent, the episodes and candidates tested, and the returns seen.

The memory is a frozen value. Each change is described by an *entry*, a plain dict that a record
can store, so that any process can rebuild the memory by replaying the entries in order.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from safe_rl import identity
from safe_rl.data import ranges
from safe_rl.data.returns import ReturnSpec, Span
from safe_rl.gate.mean_floor import MeanFloor
from safe_rl.gate.record import Entry
from safe_rl.gate.tries import Tries


@dataclass(frozen=True)
class Look:
    """A `Look` is the latest test of a question that may be asked again on a longer log.

    Attributes:
        block: The index, in `Memory.tested`, of the episodes that the test used.
        samples: A hash of the samples that those episodes gave.
        delta: The δ that the first look spent, which every further look shares.
    """

    block: int
    samples: int
    delta: float


@dataclass(frozen=True)
class Memory:
    """A `Memory` holds all that a gate knows of its past tests.

    Attributes:
        tests: How many tests δ has been spent on.
        spent: The sum of the δ of those tests.
        tested: The identities of the tested episodes, in one block for each test.
        unsettled: The δ of each test that has been paid for and has no verdict yet.
        looks: The tests that may be continued, by the hash that `looks.key` gives.
        tries: How often each candidate has been tested, by the candidate's name.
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
        """Return the memory once an entry has taken effect.

        A record also holds the entries of a deployment. Those leave the memory unchanged.
        """
        match entry["type"]:
            case "memory":  # the whole memory is replaced
                return self.from_state(entry)
            case "test":  # an off-policy test is paid for and decided at once
                return self._after_test(entry)
            case "spend":  # a test is paid for, and its verdict will come later
                unsettled = (*self.unsettled, entry["delta"])
                return dataclasses.replace(self._charged(entry), unsettled=unsettled)
            case "settle":  # that verdict has come
                remaining = list(self.unsettled)
                remaining.remove(entry["delta"])
                return dataclasses.replace(self, unsettled=tuple(remaining))
            case "seen":
                seen = (entry["low"], entry["high"])
                return dataclasses.replace(self, seen=ranges.hull(self.seen or seen, seen))
            case "lowest return":
                return dataclasses.replace(self, lowest_return=entry["return"])
        return self

    def _charged(self, entry: Entry) -> "Memory":
        """Return the memory after one more test, which is a try of each candidate that it names."""
        delta = entry["delta"]
        names = entry.get("candidates", ())
        tried = {name: self.tries_of(name).after(delta / len(names)) for name in names}
        return dataclasses.replace(
            self, tests=self.tests + 1, spent=self.spent + delta, tries=self.tries | tried
        )

    def _after_test(self, entry: Entry) -> "Memory":
        """Return the memory after an off-policy test. A further look costs no δ."""
        key = entry["key"]
        tested = list(self.tested)
        if entry["further"]:
            memory = self
            block = self.looks[key].block
            tested[block] = entry["identities"]  # the longer log holds all of the earlier one
        else:
            memory = self._charged(entry)
            block = len(tested)
            tested.append(entry["identities"])
        looks = self.looks
        if key is not None:
            looks = looks | {key: Look(block=block, samples=entry["samples"], delta=entry["delta"])}
        return dataclasses.replace(memory, tested=tuple(tested), looks=looks)

    def tries_of(self, candidate: str) -> Tries:
        """Return the tries so far of the candidate with this name."""
        return self.tries.get(candidate, Tries())

    def widened(self, spec: ReturnSpec, demands: Sequence[MeanFloor]) -> ReturnSpec:
        """Return a measured range, widened to the remembered returns that matter to the demands.

        A declared range stays as it is. A `worst_return` above a remembered return is an error.
        """
        if self.lowest_return is not None:
            spec.check_worst(self.lowest_return)
        if self.seen is None:
            return spec
        low, high = self.seen
        wins_count = any(demand.counts_large_wins for demand in demands)
        return ranges.covering(
            spec,
            low=low if spec.conditional else math.inf,
            high=high if wins_count else -math.inf,
        )

    def compacted(self) -> "Memory":
        """Return the memory with all the tested episodes in one block, where that loses nothing.

        Blocks stay apart if a look refers to one, or if any episodes were imported from a table.
        """
        is_collected = not any(block[:, identity.SOURCE].any() for block in self.tested)
        if self.tested and is_collected and not self.looks:
            return dataclasses.replace(self, tested=(identity.join(self.tested),))
        return self

    def to_state(self) -> dict[str, Any]:
        """Return the memory in its stored form."""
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
        """Rebuild the memory from what `to_state` returned. Older files lack some of the keys."""
        tests, spent, tested = state["memory"]
        looks = {
            key: Look(block=block, samples=samples, delta=delta)
            for key, (block, samples, delta) in state.get("looks", {}).items()
        }
        tries = {
            name: Tries(count=count, delta=delta)
            for name, (count, delta) in state.get("tries", {}).items()
        }
        seen = state.get("seen")
        return cls(
            tests=tests,
            spent=spent,
            tested=tuple(tested),
            unsettled=tuple(state.get("unsettled", ())),
            looks=looks,
            tries=tries,
            seen=None if seen is None else (seen[0], seen[1]),
            lowest_return=state.get("lowest_return"),
        )
