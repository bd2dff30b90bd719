"""The stored state of a staged rollout's two arms, under one constraint.

Starting or finishing an episode reads only a few rows, however many episodes came before.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from safe_rl.bounds import betting
from safe_rl.gate.running_mean import MeanBounds, Sums, clipped
from safe_rl.gate.tracks import ARMS
from safe_rl.storage.database import Documents, EpisodeRow, TrialEpisodes


@dataclass(frozen=True)
class ArmState:
    """The counts and the evidence of one arm. The order of the fields is part of the format.

    The fields after `counted` are those of `Sums` and `MeanBounds`.

    Attributes:
        started: How many episodes have begun.
        finished: How many episodes come before the first unreported one. The rest must wait, since
            counting them in the order in which they end would favour short episodes.
        counted: How many episodes the test has been given.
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


class StoredArms:
    """Both arms under one constraint. Call the methods that write inside a transaction.

    Args:
        documents: The record's documents.
        trial: The index of the entry that began the rollout.
        constraint: The constraint's place among the gate's. The return's is 0.
        widened: Whether this is the evidence under a widened range. It shares its episodes with
            the evidence under the first range.

    Attributes:
        episodes: The row of each episode.
    """

    def __init__(
        self, documents: Documents, *, trial: int, constraint: int, widened: bool = False
    ) -> None:
        self._documents = documents
        self.episodes = TrialEpisodes(documents.database, trial=trial, constraint=constraint)
        self._prefix = f"trial/{self.episodes.series}"
        if widened:
            self._prefix += "/widened"

    def get(self, arm: str) -> ArmState:
        """Return an arm's counts and evidence."""
        return ArmState(*self._documents.get(f"{self._prefix}/{arm}"))

    def _put(self, arm: str, state: ArmState) -> None:
        self._documents.put(f"{self._prefix}/{arm}", list(vars(state).values()))

    def evidence(self, arm: str) -> tuple[Sums, MeanBounds]:
        """Return what the test knows of an arm."""
        state = self.get(arm)
        cells, counts = self._documents.get(f"{self._prefix}/{arm}/tally")
        tally = np.zeros(len(betting.GRID))
        tally[cells] = counts
        sums = Sums(
            episodes=state.counted,
            total=state.total,
            excess=state.excess,
            below=state.below,
            above=state.above,
            lost=state.lost,
            skipped=state.skipped,
        )
        return sums, MeanBounds(lower=state.lower, upper=state.upper, tally=tally)

    def put_evidence(self, arm: str, sums: Sums, bounds: MeanBounds, *, counts: ArmState) -> None:
        """Store what the test knows of an arm, with `started` and `finished` from `counts`."""
        state = ArmState(
            started=counts.started,
            finished=counts.finished,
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
        self._put(arm, state)
        cells = np.flatnonzero(bounds.tally)  # most of the grid is empty, and is left out
        tally = [cells.tolist(), bounds.tally[cells].tolist()]
        self._documents.put(f"{self._prefix}/{arm}/tally", tally)

    def all_outcomes(self, arm: str) -> list[float | None]:
        """Return an arm's outcomes in the order in which they began. An unreported one is None."""
        return self.episodes.outcomes(arm, 0, self.get(arm).started)

    def start_episode(self, arm: str, ticket: str) -> None:
        """Store an episode that has just begun."""
        state = self.get(arm)
        self.episodes.put(EpisodeRow(arm, position=state.started, ticket=ticket, outcome=None))
        self._put(arm, replace(state, started=state.started + 1))

    def finish_episode(self, ticket: str, outcome: float) -> str | None:
        """Store an episode's outcome. Return its arm, or None if the episode is not open."""
        episode = self.episodes.find_unfinished(ticket)
        if episode is None:
            return None
        self.episodes.put(episode._replace(outcome=outcome))
        state = self.get(episode.arm)
        finished = state.finished
        while finished < state.started and self._is_reported(episode.arm, finished):
            finished += 1
        self._put(episode.arm, replace(state, finished=finished))
        return episode.arm

    def _is_reported(self, arm: str, position: int) -> bool:
        (outcome,) = self.episodes.outcomes(arm, position, position + 1)
        return outcome is not None

    def to_state(self) -> dict[str, Any]:
        """Return what a saved zip holds. The rest of the evidence follows from the outcomes."""
        arms = {}
        for arm in ARMS:
            state = self.get(arm)
            arms[arm] = {
                "finished": state.finished,
                "counted": state.counted,
                "lower": state.lower,
                "upper": state.upper,
                "returns": self.all_outcomes(arm),
            }
        unfinished = {row.ticket: [row.arm, row.position] for row in self.episodes.unfinished()}
        return {"arms": arms, "open": unfinished}

    def fill(self, saved: dict[str, Any]) -> None:
        """Store what `to_state` gave. If `saved` has no arms, both begin empty."""
        tickets = {tuple(place): ticket for ticket, place in saved.get("open", {}).items()}
        for arm in ARMS:
            fields = dict(saved.get("arms", {}).get(arm, {}))
            outcomes = fields.pop("returns", [])
            for position, outcome in enumerate(outcomes):
                ticket = tickets.get((arm, position), "")  # a reported episode needs none
                self.episodes.put(EpisodeRow(arm, position, ticket, outcome))
            state = ArmState(started=len(outcomes), **fields)
            counted = np.array(outcomes[: state.counted], dtype=float)
            tally = betting.tally(clipped(counted))
            bounds = MeanBounds(lower=state.lower, upper=state.upper, tally=tally)
            self.put_evidence(arm, Sums().update(counted), bounds, counts=state)
