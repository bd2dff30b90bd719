"""The episodes that choose how a log's other episodes are tested."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from safe_rl import identity
from safe_rl.data.behavior import tag
from safe_rl.data.episodes import Episodes, concatenate
from safe_rl.data.log import Log
from safe_rl.estimators.trace import Candidate, Trace, trace

_SHARE, _LARGEST = 0.1, 2000
MANY = 10**6  # stands for the size of a log that is too large to hold


@dataclass(frozen=True, order=True)
class Pilot:
    """The episodes set aside for such choices: those whose place is at most `cutoff`."""

    cutoff: float = -1.0

    @staticmethod
    def places(identities: np.ndarray) -> np.ndarray:
        """Each episode's place in line, unrelated to its outcome and to the permanent split."""
        return identity.position(identities, 1)

    def spares(self, identities: np.ndarray) -> np.ndarray | None:
        """Which of these episodes are left to test; None if all are."""
        return None if self.cutoff < 0 else self.places(identities) > self.cutoff


NO_PILOT = Pilot()


class Survey:
    """A candidate on a log's pilot, which is found and scored once, and only if it is asked for."""

    def __init__(self, candidate: Candidate, data: Log, n_jobs: int | None) -> None:
        data.prepare_for(candidate)
        self._candidate, self._data, self._n_jobs = candidate, data, n_jobs

    @property
    def rough_size(self) -> int:
        """The log's episodes, without reading it."""
        whole = self._data.in_memory()
        return MANY if whole is None else len(whole)

    @cached_property
    def on_policy(self) -> bool:
        """Whether the candidate itself wrote the log."""
        whole, candidate = self._data.in_memory(), self._candidate
        known = whole and not isinstance(candidate, str)
        return bool(known and (whole.behaviors == tag(candidate)).all())  # type: ignore[union-attr, arg-type]

    @cached_property
    def glimpse(self) -> Trace:
        """Of one episode, to show what the log and the candidate can tell of each step."""
        return trace(self._candidate, self._first[:1])

    @cached_property
    def _first(self) -> Episodes:
        return self._data.first()

    @cached_property
    def _front(self) -> tuple[int, Episodes]:
        total, front = 0, self._first[:0]
        for size, part in self._data.map(_earliest, self._n_jobs):
            total, front = total + size, _earliest(concatenate([front, part]))[1]
        return total, front

    @property
    def size(self) -> int:
        """The log's episodes."""
        return self._front[0]

    @cached_property
    def pilot(self) -> Pilot:
        """A tenth of the log, within limits."""
        places = np.sort(Pilot.places(self._front[1].identities))
        return Pilot(places[np.clip(int(_SHARE * self.size), 1, len(places)) - 1])

    @cached_property
    def trace(self) -> Trace:
        """The candidate on the pilot's episodes."""
        front = self._front[1]
        places = Pilot.places(front.identities)
        picked = np.argsort(places)[: np.sum(places <= self.pilot.cutoff)]
        return trace(self._candidate, front[picked])


def _earliest(data: Episodes) -> tuple[int, Episodes]:
    """The number of episodes, and those first in line for the pilot."""
    if len(data) <= _LARGEST:
        return len(data), data
    places = Pilot.places(data.identities)
    return len(data), data[places <= np.partition(places, _LARGEST - 1)[_LARGEST - 1]]
