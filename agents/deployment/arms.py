"""The episodes of a staged rollout, and the evidence on one constraint, as a record keeps them.

No step reads more than a few rows, however many episodes came before.
"""

import dataclasses
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from safe_rl.bounds import betting
from safe_rl.gate.running_mean import MeanBounds, Sums, clipped
from safe_rl.gate.tracks import ARMS
from safe_rl.storage.database import Database

SCHEMA = (
    "CREATE TABLE episodes (trial INTEGER, arm TEXT, position INTEGER, ticket TEXT, value REAL, "
    "checksum INTEGER, PRIMARY KEY (trial, arm, position)) WITHOUT ROWID",
    "CREATE INDEX unfinished ON episodes (trial, ticket) WHERE value IS NULL",
)


@dataclass(frozen=True)
class Arm:
    """The stored row of one policy. The order of its fields is part of the format.

    The fields after `counted` are those of `Sums` and `MeanBounds`.

    Attributes:
        started: How many episodes have begun.
        finished: How many of them come before the first unfinished one. The rest must wait, since
            finishing order would favour short episodes.
        counted: How many the test has been given.
    """

    started: int = 0
    finished: int = 0
    counted: int = 0
    total: float = 0.0
    lower: float = 0.0
    upper: float = 1.0
    below: int = 0
    above: int = 0
    excess: float = 0.0
    lost: int = 0
    skipped: int = 0


class Arms:
    """Both arms of one constraint of a trial. Call whatever writes inside a transaction.

    Args:
        widened: Keep the evidence under the widened range, which has no episodes of its own.
    """

    def __init__(
        self, database: Database, trial: int, constraint: int = 0, *, widened: bool = False
    ) -> None:
        self._database = database
        self._trial = f"{trial}/{constraint}" if constraint else trial
        self._prefix = f"trial/{self._trial}/widened" if widened else f"trial/{self._trial}"

    def __getitem__(self, name: str) -> Arm:
        return Arm(*self._database.get(self._key(name)))

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}"

    def _put(self, name: str, arm: Arm) -> None:
        self._database.put(self._key(name), list(vars(arm).values()))

    def evidence(self, name: str) -> tuple[Sums, MeanBounds]:
        """Return what the test knows of an arm."""
        arm = self[name]
        cells, counts = self._database.get(f"{self._key(name)}/tally")
        tally = np.zeros(len(betting.GRID))
        tally[cells] = counts
        sums = Sums(
            episodes=arm.counted,
            total=arm.total,
            excess=arm.excess,
            below=arm.below,
            above=arm.above,
            lost=arm.lost,
            skipped=arm.skipped,
        )
        return sums, MeanBounds(lower=arm.lower, upper=arm.upper, tally=tally)

    def keep_evidence(self, name: str, sums: Sums, bounds: MeanBounds, progress: Arm) -> None:
        """Store what the test knows of an arm, beside the counts of its episodes in `progress`."""
        arm = Arm(
            started=progress.started,
            finished=progress.finished,
            counted=sums.episodes,
            total=sums.total,
            lower=bounds.lower,
            upper=bounds.upper,
            below=sums.below,
            above=sums.above,
            excess=sums.excess,
            lost=sums.lost,
            skipped=sums.skipped,
        )
        self._put(name, arm)
        cells = np.flatnonzero(bounds.tally)
        tally = [cells.tolist(), bounds.tally[cells].tolist()]
        self._database.put(f"{self._key(name)}/tally", tally)

    def _write(self, name: str, position: int, ticket: str, value: float | None) -> None:
        row = (self._trial, name, position, ticket, value)
        self._database.execute("REPLACE INTO episodes VALUES (?, ?, ?, ?, ?, ?)", *row, _sum(row))

    def _read(self, source: str, condition: str, *values: Any) -> list[tuple[Any, ...]]:
        """(arm, position, ticket, value) of some episodes."""
        query = f"SELECT * FROM {source} WHERE trial = ? AND {condition}"
        rows = self._database.execute(query, self._trial, *values)
        if any(row[-1] != _sum(row[:-1]) for row in rows):
            raise self._database.damaged()
        return [row[1:-1] for row in rows]

    def between(self, name: str, start: int, stop: int) -> list[float | None]:
        """Return the outcomes of an arm's episodes from `start` up to `stop`."""
        span = "arm = ? AND position >= ? AND position < ? ORDER BY position"
        rows = self._read("episodes", span, name, start, stop)
        if len(rows) != stop - start:
            raise self._database.damaged()
        return [value for *_, value in rows]

    def _unfinished(self, condition: str = "1", *values: Any) -> list[tuple[Any, ...]]:
        source = "episodes INDEXED BY unfinished"
        return self._read(source, f"value IS NULL AND {condition}", *values)

    def open(self) -> dict[str, list[Any]]:
        """Each unfinished episode's arm and position by its ticket, each arm's oldest first."""
        return {ticket: [arm, at] for arm, at, ticket, _ in sorted(self._unfinished())}

    def is_open(self, ticket: str) -> bool:
        """Whether that episode has begun and not been reported."""
        return bool(self._unfinished("ticket = ?", ticket))

    def returns(self, name: str) -> list[float | None]:
        """Every episode's return, in starting order; None while it runs."""
        return self.between(name, 0, self[name].started)

    def start(self, name: str, ticket: str) -> None:
        """Open an episode."""
        arm = self[name]
        self._write(name, arm.started, ticket, None)
        self._put(name, dataclasses.replace(arm, started=arm.started + 1))

    def finish(self, ticket: str, value: float) -> str | None:
        """Close an episode, and name its arm; None if it is not open."""
        for name, position, *_ in self._unfinished("ticket = ?", ticket):
            self._write(name, position, ticket, value)
            arm = self[name]
            finished = arm.finished
            while finished < arm.started and self.between(name, finished, finished + 1) != [None]:
                finished += 1
            self._put(name, dataclasses.replace(arm, finished=finished))
            return name
        return None

    def to_state(self) -> dict[str, Any]:
        """For a portable file."""
        kept = ("finished", "counted", "lower", "upper")
        arms = {
            name: {key: getattr(self[name], key) for key in kept} | {"returns": self.returns(name)}
            for name in ARMS
        }
        return {"arms": arms, "open": self.open()}

    def fill(self, state: dict[str, Any]) -> None:
        """The inverse of `to_state`. With no arms in `state`, both begin empty."""
        tickets = {tuple(place): ticket for ticket, place in state.get("open", {}).items()}
        for name in ARMS:
            fields = dict(state.get("arms", {}).get(name, {}))
            returns = fields.pop("returns", [])
            for position, value in enumerate(returns):
                self._write(name, position, tickets.get((name, position), ""), value)
            arm = Arm(started=len(returns), **fields)
            counted = np.array(returns[: arm.counted], dtype=float)
            tally = betting.tally(clipped(counted))
            bounds = MeanBounds(lower=arm.lower, upper=arm.upper, tally=tally)
            self.keep_evidence(name, Sums().update(counted), bounds, progress=arm)


def _sum(row: tuple[Any, ...]) -> int:
    *place, value = row
    return zlib.crc32(repr([place, value if value is None else f"{value + 0.0!r}"]).encode())
