"""The episodes of a staged rollout, and the bounds on each policy, as a record keeps them.

No step reads more than a few rows, however many episodes came before.
"""

import dataclasses
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from safe_rl._database import Database
from safe_rl.bounds import betting

INCUMBENT, CANDIDATE = ARMS = ("incumbent", "candidate")
# Bounds are recomputed when the episodes have grown by this factor or this number. A stale one is
# still valid.
_GROWTH, _MOST_UNCOUNTED = 1.03, 128
LOST = -np.inf  # in place of the return of an episode that was abandoned
SKIPPED = np.inf  # and of one outside the subgroup that the arms concern
SCHEMA = (
    "CREATE TABLE episodes (trial INTEGER, arm TEXT, position INTEGER, ticket TEXT, value REAL, "
    "checksum INTEGER, PRIMARY KEY (trial, arm, position)) WITHOUT ROWID",
    "CREATE INDEX unfinished ON episodes (trial, ticket) WHERE value IS NULL",
)


@dataclass(frozen=True)
class Arm:
    """One policy's episodes, in the order in which they started. Returns are normalised.

    Attributes:
        finished: Up to the first unfinished one: finishing order would favour short episodes.
        counted: How many the bounds rest on.
        total: The sum of those returns, clipped to [0, 1].
        below, above: How many of them were clipped.
        excess: What that took off their sum.
        lost: How many of them were abandoned. They count as 0.
        skipped: How many of them are outside the subgroup, and so do not count.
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

    @property
    def members(self) -> int:
        """How many episodes its sums hold."""
        return self.counted - self.skipped

    def summing(self, returns: np.ndarray) -> "Arm":
        """With more returns in its sums."""
        skipped, returns = int((returns == SKIPPED).sum()), returns[returns != SKIPPED]
        lost = returns == LOST
        returns = np.where(lost, 0, returns)
        clipped = returns.clip(0, 1)
        return dataclasses.replace(
            self,
            total=self.total + float(clipped.sum()),
            below=self.below + int((returns < 0).sum()),
            above=self.above + int((returns > 1).sum()),
            skipped=self.skipped + skipped,
            lost=self.lost + int(lost.sum()),
            excess=self.excess + float((returns - clipped).sum()),
        )


class Arms:
    """Both arms of one trial. Call whatever writes inside a transaction."""

    def __init__(self, database: Database, trial: int, constraint: int = 0) -> None:
        self._database, self._trial = database, f"{trial}/{constraint}" if constraint else trial

    def __getitem__(self, name: str) -> Arm:
        return Arm(*self._database.get(self._key(name)))

    def _key(self, name: str) -> str:
        return f"trial/{self._trial}/{name}"

    def _put(self, name: str, arm: Arm) -> Arm:
        self._database.put(self._key(name), list(vars(arm).values()))
        return arm

    def _put_tally(self, name: str, counts: np.ndarray) -> None:
        cells = np.flatnonzero(counts)
        self._database.put(f"{self._key(name)}/tally", [cells.tolist(), counts[cells].tolist()])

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

    def _returns(self, name: str, start: int, stop: int) -> list[float | None]:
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
        return self._returns(name, 0, self[name].started)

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
            while finished < arm.started and self._returns(name, finished, finished + 1) != [None]:
                finished += 1
            self._put(name, dataclasses.replace(arm, finished=finished))
            return name
        return None

    def recount(self, name: str, delta: float, *, force: bool) -> Arm:
        """Bring an arm's bounds, each at `delta`, up to date if it has grown enough."""
        arm = self[name]
        spare = 0 if force else min((_GROWTH - 1) * arm.counted, _MOST_UNCOUNTED)
        if arm.finished <= arm.counted + spare:
            return arm
        x = np.array(self._returns(name, arm.counted, arm.finished))
        counts = betting.tally(x[x != SKIPPED].clip(0, 1)).astype(float)
        cells, before = self._database.get(f"{self._key(name)}/tally")
        counts[cells] += before
        self._put_tally(name, counts)
        # The bounds hold at every moment, so the best of them so far does too.
        lower = max(arm.lower, betting.from_counts(betting.GRID, counts, delta))
        arm = arm.summing(x)
        if name == INCUMBENT:  # its upper bound is what the candidate must match
            counts[[0, -1]] += -arm.lost, arm.lost
        upper = min(arm.upper, 1 - betting.from_counts(1 - betting.GRID, counts, delta))
        arm = dataclasses.replace(arm, counted=arm.finished, lower=lower, upper=upper)
        return self._put(name, arm)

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
            x = np.array(returns[: fields.get("counted", 0)], dtype=float)
            self._put_tally(name, betting.tally(x[x != SKIPPED].clip(0, 1)))
            self._put(name, Arm(started=len(returns), **fields).summing(x))


def _sum(row: tuple[Any, ...]) -> int:
    *place, value = row
    return zlib.crc32(repr([place, value if value is None else f"{value + 0.0!r}"]).encode())
