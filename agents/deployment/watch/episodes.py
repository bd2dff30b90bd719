"""Keeping a watch's detectors up to date as episodes begin, report and get lost."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from safe_rl.agents.deployment.watch.alarms import Alarm, Stretch
from safe_rl.agents.deployment.watch.state import (
    BLOCK_SIZE,
    FAILED,
    Block,
    Slot,
    WatchDocuments,
    WatchTerms,
)
from safe_rl.agents.deployment.watch.timeline import Timeline
from safe_rl.data.returns import ReturnSpec
from safe_rl.gate import detector
from safe_rl.gate.mean_floor import MeanFloor
from safe_rl.objectives.constraints import Constraint, from_state


class WatchedEpisodes:
    """The episodes of a watch during one transaction. Its methods change the timeline in place.

    The methods that return an `Alarm` do so if that alarm now sounds, and otherwise return None.

    Attributes:
        alarms: One alarm for each constraint. The floor's comes first.
    """

    def __init__(
        self, documents: WatchDocuments, timeline: Timeline, terms: WatchTerms, spec: ReturnSpec
    ) -> None:
        self._documents = documents
        self._timeline = timeline
        self._terms = terms
        self.alarms = _alarms_for(terms, spec, timeline.lowest_return)

    def start_afresh(self) -> None:
        """Stop counting the episodes so far, and begin a period in a block of its own."""
        index = math.ceil(self._timeline.next / BLOCK_SIZE)
        self._timeline.restart_at(index * BLOCK_SIZE)
        at_rest = [alarm.at_rest.tolist() for alarm in self.alarms]
        self._documents.put_block(index, Block(at_rest, slots=[]))

    def begin(self, ticket: str) -> Alarm | None:
        """Add an episode that has just begun. An earlier one may thereby become overdue."""
        number = self._timeline.next
        filled_its_block = self._append(ticket)
        if not filled_its_block:
            return self._advance(changed=None)
        sounding = self._advance(changed=number)  # this gives the next block its true statistic
        self._drop_old_blocks()
        return sounding

    def extend(self, slots: Sequence[Slot]) -> Alarm | None:
        """Add episodes whose totals are already known."""
        first = self._timeline.next
        while slots:
            room = BLOCK_SIZE - self._timeline.next % BLOCK_SIZE
            self._append(*slots[:room])
            slots = slots[room:]
        sounding = self._advance(changed=first)
        self._drop_old_blocks()
        return sounding

    def begin_uncounted(self, ticket: str) -> None:
        """Add an episode that begins during an alarm, only so that its ticket is kept."""
        filled_its_block = self._append(ticket)
        if filled_its_block:
            self._drop_old_blocks()

    def _append(self, *slots: Slot) -> bool:
        """Add slots that fit into the latest block, and return whether they filled it."""
        index = self._timeline.next // BLOCK_SIZE
        block = self._documents.block(index)
        block.slots.extend(slots)
        self._documents.put_block(index, block)
        self._timeline.next += len(slots)
        is_full = len(block.slots) == BLOCK_SIZE
        if is_full:
            self._documents.put_block(index + 1, Block(block.log_r, slots=[]))
        return is_full

    def change(self, number: int, slot: Slot) -> Alarm | None:
        """Store what is now known of an episode, and recompute the statistics from it onwards."""
        self._documents.put_slot(number, slot)
        return self._advance(changed=number)

    @property
    def has_lost_episodes(self) -> bool:
        """Whether any episode counts as the worst because it is overdue."""
        overdue = range(self._timeline.counted_from, self._timeline.overdue)
        return self._first_unreported(overdue) is not None

    def _advance(self, changed: int | None) -> Alarm | None:
        """Recompute the statistics from the first episode that has changed or become overdue."""
        passed = self._timeline.move_overdue(self._terms.patience)
        changes = [changed, self._first_unreported(passed)]
        first = min((number for number in changes if number is not None), default=None)
        return None if first is None else self.replay(first)

    def _first_unreported(self, numbers: range) -> int | None:
        """Return the first of these episodes' numbers that has not been reported, if any."""
        if not numbers:
            return None
        first_block = max(numbers.start // BLOCK_SIZE, self._timeline.oldest_block)
        for index in range(first_block, numbers[-1] // BLOCK_SIZE + 1):
            slots = self._documents.block(index).slots
            for number, slot in enumerate(slots, start=index * BLOCK_SIZE):
                if isinstance(slot, str) and number in numbers:
                    return number
        return None

    def replay(self, first: int) -> Alarm | None:
        """Run the detectors from the block of episode number `first` to the latest episode."""
        timeline = self._timeline
        indices = range(first // BLOCK_SIZE, timeline.next // BLOCK_SIZE + 1)
        numbers = range(indices.start * BLOCK_SIZE, timeline.next)
        if not numbers:
            return None
        blocks = [self._documents.block(index) for index in indices]
        stretches = _stretches(
            [slot for block in blocks for slot in block.slots],
            constraints=len(self.alarms),
            overdue=timeline.overdue - numbers.start,
        )
        period_starts = timeline.period_starts(numbers, self._terms.episodes)
        statistics = [
            alarm.run(np.array(log_r), stretch, period_starts)
            for alarm, log_r, stretch in zip(self.alarms, blocks[0].log_r, stretches, strict=True)
        ]
        for index, block in zip(indices[1:], blocks[1:], strict=True):
            last_before = index * BLOCK_SIZE - 1 - numbers.start
            block.log_r = [log_r[:, last_before].tolist() for log_r in statistics]
            self._documents.put_block(index, block)
        delta = self._terms.delta / len(self.alarms)  # the alarms share the period's δ
        for alarm, log_r in zip(self.alarms, statistics, strict=True):
            if detector.progress(log_r, self._terms.episodes, delta) >= 1:
                return alarm
        return None

    def _drop_old_blocks(self) -> None:
        """Remove the oldest blocks, up to the first with a ticket that may yet be reported."""
        timeline = self._timeline
        while timeline.oldest_block < timeline.next // BLOCK_SIZE:
            block = self._documents.block(timeline.oldest_block)
            end = (timeline.oldest_block + 1) * BLOCK_SIZE
            if block.tickets:
                if not timeline.should_give_up(end - 1, self._terms.patience):
                    return
                timeline.given_up = end
            self._documents.drop_block(timeline.oldest_block, block)
            timeline.oldest_block += 1


@functools.lru_cache
def _alarms_for(terms: WatchTerms, spec: ReturnSpec, lowest_return: float) -> tuple[Alarm, ...]:
    """Return an alarm for the floor, and one for each limit. Every episode needs them."""
    constraints = [Constraint("return", at_least=terms.rho_minus)]
    constraints += [from_state(stored) for stored in terms.constraints]
    return tuple(Alarm.of(MeanFloor(each), spec, lowest_return) for each in constraints)


def _stretches(slots: Sequence[Slot], *, constraints: int, overdue: int) -> list[Stretch]:
    """Return the episodes as each constraint sees them.

    Args:
        constraints: How many constraints there are.
        overdue: How many of these episodes, from the first, began longer ago than the patience.
    """
    unreported = np.array([isinstance(slot, str) for slot in slots])
    blank = [None] * constraints
    totals = np.array([blank if isinstance(slot, str) else slot for slot in slots], dtype=float)
    failed = np.array([isinstance(slot, str) and slot.startswith(FAILED) for slot in slots])
    lost = failed | (unreported & (np.arange(len(slots)) < overdue))
    pending = unreported & ~lost
    return [Stretch(totals=column, pending=pending, lost=lost) for column in totals.T]
