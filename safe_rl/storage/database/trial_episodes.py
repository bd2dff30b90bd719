"""The table `episodes`: a checksummed row for each episode of a staged rollout."""

import zlib
from typing import Any, NamedTuple

from safe_rl.storage.database.base import Database

_PUT = (
    "INSERT INTO episodes VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (trial, arm, position) "
    "DO UPDATE SET ticket = excluded.ticket, value = excluded.value, checksum = excluded.checksum"
)
_BETWEEN = (
    "SELECT * FROM episodes WHERE trial = ? AND arm = ? AND position >= ? AND position < ? "
    "ORDER BY position"
)


class EpisodeRow(NamedTuple):
    """One episode of a staged rollout.

    Attributes:
        arm: "incumbent" or "candidate".
        position: How many episodes of the same arm began before this one.
        ticket: The id under which the episode is reported.
        outcome: The episode's normalised outcome, or None until it has been reported.
    """

    arm: str
    position: int
    ticket: str
    outcome: float | None


class TrialEpisodes:
    """One constraint's outcomes in the episodes of one staged rollout.

    Args:
        database: The database of a deployment's record.
        trial: The index of the entry that began the rollout.
        constraint: The constraint's place among the gate's. The return's is 0.

    Attributes:
        series: The name under which these rows are stored, in the column `trial`.
    """

    def __init__(self, database: Database, *, trial: int, constraint: int) -> None:
        self._database = database
        self.series = f"{trial}/{constraint}" if constraint else trial
        # The index is named so that SQLite cannot choose to read all of the trial's episodes.
        table = f"episodes {database.using_index('unfinished')}"
        self._unfinished = f"SELECT * FROM {table} WHERE trial = ? AND value IS NULL"

    def put(self, episode: EpisodeRow) -> None:
        """Store an episode, inside a transaction, in place of any at the same arm and position."""
        checksum = _checksum((self.series, *episode))
        self._database.execute(_PUT, str(self.series), *episode, checksum)

    def outcomes(self, arm: str, start: int, stop: int) -> list[float | None]:
        """Return the outcomes of an arm's episodes at the positions from `start` up to `stop`."""
        episodes = self._select(_BETWEEN, arm, start, stop)
        if len(episodes) != stop - start:
            raise self._database.damage_error()
        return [episode.outcome for episode in episodes]

    def unfinished(self) -> list[EpisodeRow]:
        """Return the episodes that have not been reported, by arm and then oldest first."""
        return sorted(self._select(self._unfinished))

    def find_unfinished(self, ticket: str) -> EpisodeRow | None:
        """Return the episode with a ticket, or None if it is unknown or has been reported."""
        episodes = self._select(f"{self._unfinished} AND ticket = ?", ticket)
        return episodes[0] if episodes else None

    def _select(self, query: str, *values: Any) -> list[EpisodeRow]:
        """Return the rows of a query whose first parameter is the series, after checking each."""
        episodes = []
        for row in self._database.execute(query, str(self.series), *values):
            if row[-1] != _checksum((self.series, *row[1:-1])):
                raise self._database.damage_error()
            episodes.append(EpisodeRow._make(row[1:-1]))
        return episodes


def _checksum(columns: tuple[Any, ...]) -> int:
    """Return the CRC of a row's other columns. What is hashed is part of the format."""
    *identity, outcome = columns
    # SQLite gives back 1 as 1.0, and -0.0 as 0.0. Adding 0.0 does the same.
    text = None if outcome is None else repr(outcome + 0.0)
    return zlib.crc32(repr([identity, text]).encode())
