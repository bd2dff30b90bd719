"""Everything that the record holds of a watch, as typed values.

A watch numbers its episodes in the order in which they began, and stores them in blocks. Each block
holds the detectors' statistics from before its first episode. So after a report, only the blocks
from its own onwards are recomputed, and a ticket lost long ago costs later episodes nothing.
"""

import dataclasses
import functools
import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from safe_rl.agents.deployment.watch.timeline import Timeline
from safe_rl.data.returns import ReturnSpec
from safe_rl.storage.database import Documents

# The episodes in a block: few enough to rewrite at each report, and enough to keep the blocks few.
# It is part of the format.
BLOCK_SIZE = 64
_PREFIX = "watch/"
_STATE_KEY = f"{_PREFIX}current"
_TIMELINE_KEY = f"{_PREFIX}timeline"
_TICKETS = f"{_PREFIX}open/"

Slot: TypeAlias = str | list[float | None]
"""An unreported episode's ticket; or else its total for each constraint, None outside a group."""
FAILED = "!"  # precedes the ticket of an episode that counts as the worst without any wait


@dataclass(frozen=True)
class WatchTerms:
    """The arguments of `SafeDeployment.watch`. The field names are keys of the stored form.

    Attributes:
        constraints: The stored form of each limit that is watched beside the floor.
    """

    rho_minus: float
    episodes: int
    delta: float
    rollback: bool
    patience: int
    constraints: list[dict[str, Any]] = field(default_factory=list, hash=False)


@dataclass(frozen=True)
class WatchState:
    """The part of a watch's state that changes only now and then.

    Attributes:
        terms: What is watched, or None if no watch has begun or the last was cancelled.
        spec: The range of the returns, or None if no watch has begun.
        period: The number of the period that is running. The first is 1.
        alarm: Whether the alarm has sounded.
        rolled_back: Whether a rollback has answered the alarm.
    """

    terms: WatchTerms | None = None
    spec: ReturnSpec | None = None
    period: int = 0
    alarm: bool = False
    rolled_back: bool = False

    @property
    def is_listening(self) -> bool:
        """Whether a watch has begun and has not sounded, so that it takes more episodes."""
        return self.terms is not None and not self.alarm


@dataclass
class PeriodCounts:
    """How many episodes have counted towards a period, and how many of its tickets are open."""

    started: int = 0
    unreported: int = 0


class OpenTicket(NamedTuple):
    """The period in which an unreported episode began, and the episode's number."""

    period: int
    number: int


@dataclass
class Block:
    """Up to `BLOCK_SIZE` consecutive episodes. The field names are keys of the stored form.

    Attributes:
        log_r: For each alarm, its statistic before these episodes.
        slots: What is known of each episode.
    """

    log_r: list[list[list[float]]]
    slots: list[Slot]

    @property
    def tickets(self) -> list[str]:
        """The tickets of the block's unreported episodes."""
        return [slot.removeprefix(FAILED) for slot in self.slots if isinstance(slot, str)]


class WatchDocuments:
    """Reads and writes a watch's documents. Call the methods that write inside a transaction."""

    def __init__(self, documents: Documents) -> None:
        self._documents = documents

    def all_by_key(self) -> dict[str, Any]:
        """Return every document of the watch as it is stored, for a saved zip."""
        return {key: self._documents.get(key) for key in self._documents.keys(_PREFIX)}

    def state(self) -> WatchState:
        """Return the watch's state."""
        if not self._documents.has(_STATE_KEY):
            return WatchState()
        stored = self._documents.get(_STATE_KEY)
        return WatchState(
            terms=WatchTerms(**stored["terms"]) if stored["terms"] else None,
            spec=_spec_from_json(json.dumps(stored["spec"])),
            period=stored["period"],
            alarm=stored["alarm"],
            rolled_back=stored.get("rolled_back", False),
        )

    def put_state(self, state: WatchState) -> None:
        """Store the state of a watch that has begun."""
        self._documents.put(_STATE_KEY, dataclasses.asdict(state))

    def timeline(self) -> Timeline | None:
        """Return the timeline, or None if no watch has begun or the watch is in format 2."""
        if not self._documents.has(_TIMELINE_KEY):
            return None
        return Timeline(**self._documents.get(_TIMELINE_KEY))

    def put_timeline(self, timeline: Timeline) -> None:
        """Store the timeline."""
        self._documents.put(_TIMELINE_KEY, vars(timeline))

    # Periods

    def stored_period(self, period: int) -> dict[str, Any]:
        """Return a period's document. In format 2 it holds the period's episodes too."""
        return self._documents.get(f"{_PREFIX}{period}")

    def counts(self, period: int) -> PeriodCounts:
        """Return a period's counts. They are zero for period 0, before any watch."""
        stored = self.stored_period(period) if period else {}
        return PeriodCounts(
            started=stored.get("started", 0), unreported=stored.get("unreported", 0)
        )

    def put_counts(self, period: int, counts: PeriodCounts) -> None:
        """Store a period's counts."""
        self._documents.put(f"{_PREFIX}{period}", vars(counts))

    # Blocks

    def block(self, index: int) -> Block:
        """Return the block whose first episode has the number `index * BLOCK_SIZE`."""
        return Block(**self._documents.get(f"{_PREFIX}block/{index}"))

    def put_block(self, index: int, block: Block) -> None:
        """Store a block."""
        self._documents.put(f"{_PREFIX}block/{index}", vars(block))

    def put_slot(self, number: int, slot: Slot) -> None:
        """Store what is now known of an episode that has begun."""
        index, place = divmod(number, BLOCK_SIZE)
        block = self.block(index)
        block.slots[place] = slot
        self.put_block(index, block)

    def drop_block(self, index: int, block: Block) -> None:
        """Remove a block, and any tickets of its episodes."""
        for ticket in block.tickets:
            self.close_ticket(ticket)
        self._documents.delete(f"{_PREFIX}block/{index}")

    # Tickets

    def open_ticket(self, ticket: str, *, period: int, number: int) -> None:
        """Note an episode that has begun."""
        self._documents.put(_TICKETS + ticket, [period, number])

    def is_open(self, ticket: str) -> bool:
        """Return whether a ticket's episode has begun, and has not been reported or given up."""
        return self._documents.has(_TICKETS + ticket)

    def place_of(self, ticket: str) -> OpenTicket:
        """Return the period and the number of an open ticket's episode."""
        period, number = self._documents.get(_TICKETS + ticket)
        return OpenTicket(period, number)

    def close_ticket(self, ticket: str) -> None:
        """Forget a ticket."""
        self._documents.delete(_TICKETS + ticket)

    def open_tickets(self) -> list[str]:
        """Return every open ticket."""
        return [key.removeprefix(_TICKETS) for key in self._documents.keys(_TICKETS)]


@functools.lru_cache
def _spec_from_json(text: str) -> ReturnSpec:
    """Return a stored spec. It is read for every episode, and a long horizon is slow to build."""
    return ReturnSpec(**json.loads(text))
