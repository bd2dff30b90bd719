"""The episodes of a watch whose part in its statistic may still change, as a record keeps them.

Episodes are numbered in the order in which they began, and stored in blocks. Each block holds the
detectors' state before its first episode. So a report is followed only by the blocks from its own
onwards, and one ticket that is lost long ago costs later episodes nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from safe_rl.agents.deployment.alarms import Stretch
from safe_rl.storage.database import Database

PREFIX = "watch/"
BLOCK = 64  # episodes: few enough to rewrite at each report, and enough to keep the blocks few

Slot: TypeAlias = str | list[float | None]
"""An unreported episode's ticket; or else its total for each constraint, None outside a group."""
FAILED = "!"  # precedes the ticket of an episode that counts as the worst without any wait


@dataclass
class Block:
    """Up to `BLOCK` consecutive episodes.

    Attributes:
        log_r: For each alarm, its statistic before these episodes.
    """

    log_r: list[list[list[float]]]
    slots: list[Slot]

    @property
    def tickets(self) -> list[str]:
        """The tickets of its unreported episodes."""
        return [slot.removeprefix(FAILED) for slot in self.slots if isinstance(slot, str)]


class Backlog:
    """Reads and writes the blocks and the open tickets. Call it inside a transaction."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def block(self, index: int) -> Block:
        """Return the block of the episodes from number `index * BLOCK`."""
        return Block(**self._database.get(f"{PREFIX}block/{index}"))

    def put_block(self, index: int, block: Block) -> None:
        """Store a block."""
        self._database.put(f"{PREFIX}block/{index}", vars(block))

    def put_slot(self, number: int, slot: Slot) -> None:
        """Store what is now known of an episode that has begun."""
        block = self.block(number // BLOCK)
        block.slots[number % BLOCK] = slot
        self.put_block(number // BLOCK, block)

    def drop_block(self, index: int, block: Block) -> None:
        """Remove a block, and any tickets of its episodes."""
        for ticket in block.tickets:
            self.close(ticket)
        self._database.delete(f"{PREFIX}block/{index}")

    def open(self, ticket: str, *, period: int, number: int) -> None:
        """Note an episode that has begun."""
        self._database.put(f"{PREFIX}open/{ticket}", [period, number])

    def is_open(self, ticket: str) -> bool:
        """Return whether that episode has begun, and has not been reported or given up."""
        return self._database.has(f"{PREFIX}open/{ticket}")

    def place_of(self, ticket: str) -> tuple[int, int]:
        """Return an open episode's period and number."""
        period, number = self._database.get(f"{PREFIX}open/{ticket}")
        return period, number

    def close(self, ticket: str) -> None:
        """Forget a ticket."""
        self._database.delete(f"{PREFIX}open/{ticket}")

    def open_tickets(self) -> list[str]:
        """Return every open ticket."""
        prefix = f"{PREFIX}open/"
        return [key.removeprefix(prefix) for key in self._database.keys(prefix)]


def stretches(slots: Sequence[Slot], constraints: int, overdue: int) -> list[Stretch]:
    """Return the episodes as each constraint sees them. The first `overdue` are past patience."""
    unreported = np.array([isinstance(slot, str) for slot in slots])
    blank = [None] * constraints
    totals = np.array([blank if isinstance(slot, str) else slot for slot in slots], dtype=float)
    failed = np.array([isinstance(slot, str) and slot.startswith(FAILED) for slot in slots])
    lost = failed | (unreported & (np.arange(len(slots)) < overdue))
    pending = unreported & ~lost
    return [Stretch(totals=column, pending=pending, lost=lost) for column in totals.T]
