"""A watch's detectors, kept up to date as episodes begin, report and get lost."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from safe_rl.agents.deployment.alarms import Alarm
from safe_rl.agents.deployment.backlog import BLOCK, Backlog, Block, Slot, stretches
from safe_rl.agents.deployment.timeline import Timeline
from safe_rl.data.returns import ReturnSpec
from safe_rl.gate import detector
from safe_rl.objectives.constraints import Constraint, MeanFloor, from_state


@dataclass(frozen=True)
class Terms:
    """The arguments of `SafeDeployment.watch`."""

    rho_minus: float
    episodes: int
    delta: float
    rollback: bool
    patience: int
    constraints: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class Rules:
    """What a watch's terms demand, and an alarm for each demand. The floor comes first."""

    terms: Terms
    spec: ReturnSpec
    demands: list[MeanFloor]
    alarms: list[Alarm]

    @classmethod
    def of(cls, terms: Terms, spec: ReturnSpec, lowest_return: float) -> "Rules":
        """Return the rules under which a lost episode counts as `lowest_return`."""
        floor = Constraint("return", at_least=terms.rho_minus)
        demands = [MeanFloor(each) for each in (floor, *map(from_state, terms.constraints))]
        alarms = [Alarm.of(demand, spec, lowest_return) for demand in demands]
        return cls(terms=terms, spec=spec, demands=demands, alarms=alarms)


@dataclass(frozen=True)
class WatchedEpisodes:
    """The episodes of a watch during one transaction. Its methods change the timeline in place.

    Those that return a `MeanFloor` do so if its alarm sounds.
    """

    backlog: Backlog
    timeline: Timeline
    rules: Rules

    def start_afresh(self) -> None:
        """Stop counting the episodes so far, and begin a period in a block of its own."""
        index = math.ceil(self.timeline.next / BLOCK)
        self.timeline.restart_at(index * BLOCK)
        at_rest = [alarm.at_rest.tolist() for alarm in self.rules.alarms]
        self.backlog.put_block(index, Block(at_rest, slots=[]))

    def begin(self, ticket: str) -> MeanFloor | None:
        """Add an episode that has just begun. An earlier one may thereby become overdue."""
        number = self.timeline.next
        if not self._append(ticket):
            return self._advance(changed=None)
        broken = self._advance(changed=number)  # this gives the next block its true statistic
        self._drop_old_blocks()
        return broken

    def begin_uncounted(self, ticket: str) -> None:
        """Add an episode that begins during an alarm, only so that its ticket is kept."""
        if self._append(ticket):
            self._drop_old_blocks()

    def _append(self, ticket: str) -> bool:
        """Give a ticket the next slot, and return whether that filled its block."""
        index = self.timeline.next // BLOCK
        block = self.backlog.block(index)
        block.slots.append(ticket)
        self.backlog.put_block(index, block)
        self.timeline.next += 1
        is_full = len(block.slots) == BLOCK
        if is_full:
            self.backlog.put_block(index + 1, Block(block.log_r, slots=[]))
        return is_full

    def change(self, number: int, slot: Slot) -> MeanFloor | None:
        """Take in what is now known of an episode."""
        self.backlog.put_slot(number, slot)
        return self._advance(changed=number)

    @property
    def has_lost_episodes(self) -> bool:
        """Whether any episode counts as the worst because it is overdue."""
        overdue = range(self.timeline.counted_from, self.timeline.overdue)
        return self._first_unreported(overdue) is not None

    def _advance(self, changed: int | None) -> MeanFloor | None:
        """Work out the statistic anew from the first episode that has changed or become overdue."""
        passed = self.timeline.move_overdue(self.rules.terms.patience)
        changes = [changed, self._first_unreported(passed)]
        first = min((number for number in changes if number is not None), default=None)
        return None if first is None else self.replay(first)

    def _first_unreported(self, episodes: range) -> int | None:
        if not episodes:
            return None
        first_block = max(episodes.start // BLOCK, self.timeline.oldest_block)
        for index in range(first_block, episodes[-1] // BLOCK + 1):
            for number, slot in enumerate(self.backlog.block(index).slots, index * BLOCK):
                if isinstance(slot, str) and number in episodes:
                    return number
        return None

    def replay(self, first: int) -> MeanFloor | None:
        """Run the detectors from the block of episode number `first` to the latest episode."""
        terms = self.rules.terms
        alarms = self.rules.alarms
        indices = range(first // BLOCK, self.timeline.next // BLOCK + 1)
        episodes = range(indices.start * BLOCK, self.timeline.next)
        if not episodes:
            return None
        blocks = [self.backlog.block(index) for index in indices]
        seen = stretches(
            [slot for block in blocks for slot in block.slots],
            constraints=len(alarms),
            overdue=self.timeline.overdue - episodes.start,
        )
        period_starts = self.timeline.period_starts(episodes, terms.episodes)
        statistics = [
            alarm.run(np.array(log_r), stretch, period_starts)
            for alarm, log_r, stretch in zip(alarms, blocks[0].log_r, seen, strict=True)
        ]
        for index, block in zip(indices[1:], blocks[1:], strict=True):
            last_before = index * BLOCK - 1 - episodes.start
            block.log_r = [log_r[:, last_before].tolist() for log_r in statistics]
            self.backlog.put_block(index, block)
        delta = terms.delta / len(alarms)  # the alarms share the period's δ
        for demand, log_r in zip(self.rules.demands, statistics, strict=True):
            if detector.progress(log_r, terms.episodes, delta) >= 1:
                return demand
        return None

    def _drop_old_blocks(self) -> None:
        """Remove the oldest blocks, up to the first with a ticket that may yet be reported."""
        timeline = self.timeline
        while timeline.oldest_block < timeline.next // BLOCK:
            block = self.backlog.block(timeline.oldest_block)
            end = (timeline.oldest_block + 1) * BLOCK
            if block.tickets:
                if not timeline.is_past_hope(end - 1, self.rules.terms.patience):
                    return
                timeline.given_up = end
            self.backlog.drop_block(timeline.oldest_block, block)
            timeline.oldest_block += 1
