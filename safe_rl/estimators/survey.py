"""Sets aside a few of a log's episodes, the *pilot*, to choose how the other episodes are tested.

Whatever is tuned, such as the estimator, must not see the tested episodes. Each episode has a fixed
pseudo-random position in [0, 1), which comes from its identity. The pilot is the episodes with the
lowest positions, so it is the same however the log is ordered or split into files.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from safe_rl import identity
from safe_rl.data.behavior import tag
from safe_rl.data.episodes import Episodes
from safe_rl.data.joining import concatenate
from safe_rl.data.log import Log
from safe_rl.estimators.trace import Candidate, Trace, trace

# The pilot's size is a judgement. A larger one chooses better, but is slower and leaves fewer
# episodes to test.
_PILOT_SHARE = 0.1
MAX_PILOT_EPISODES = 2000
_SPLIT_NUMBER = 1  # each use of `identity.position` has its own number, so splits are unrelated
_ASSUMED_SIZE_ON_DISK = 10**6  # episodes, for a log that is too large to count without reading it


def pilot_size(episodes: int) -> int:
    """Return how many episodes the usual pilot takes from a log."""
    return min(int(_PILOT_SHARE * episodes), MAX_PILOT_EPISODES)


def _positions(identities: np.ndarray) -> np.ndarray:
    return identity.position(identities, _SPLIT_NUMBER)


@dataclass(frozen=True, order=True)
class Pilot:
    """A `Pilot` is the set of episodes whose position is at most `cutoff`. By default it is empty.

    Pilots are nested, so the greatest of several contains all the others.
    """

    cutoff: float = -1.0

    def left_to_test(self, identities: np.ndarray) -> np.ndarray | None:
        """Return a mask of the episodes that are left to test, or None if the pilot is empty."""
        return None if self.cutoff < 0 else _positions(identities) > self.cutoff


NO_PILOT = Pilot()


class Survey:
    """A `Survey` answers questions about a log and a candidate, for choosing how to test them.

    Each answer is computed on first use, because finding the pilot takes a pass over the whole log.
    """

    def __init__(self, candidate: Candidate, data: Log, n_jobs: int | None) -> None:
        data.prepare_for(candidate)
        self._candidate = candidate
        self._data = data
        self._n_jobs = n_jobs

    @property
    def rough_size(self) -> int:
        """The number of episodes if the log is in memory, and otherwise a large number."""
        episodes = self._data.in_memory()
        return _ASSUMED_SIZE_ON_DISK if episodes is None else len(episodes)

    @property
    def size(self) -> int:
        """The exact number of episodes in the log."""
        size, _shortlist = self._size_and_shortlist
        return size

    @cached_property
    def on_policy(self) -> bool:
        """Whether the candidate itself is known to have run every episode of the log."""
        episodes = self._data.in_memory()
        if not episodes or isinstance(self._candidate, str):
            return False
        return bool((episodes.behaviors == tag(self._candidate)).all())

    @cached_property
    def first_episode_trace(self) -> Trace:
        """The candidate's trace on one episode, which shows what probabilities are available."""
        return trace(self._candidate, self._first_part[:1])

    @cached_property
    def pilot(self) -> Pilot:
        """The pilot: a tenth of the log, but at least one episode and at most the limit above."""
        return self.pilot_of(pilot_size(self.size))

    def pilot_of(self, episodes: int) -> Pilot:
        """Return the pilot of so many episodes, but at least one and at most the limit above."""
        _size, shortlist = self._size_and_shortlist
        positions = np.sort(_positions(shortlist.identities))
        return Pilot(cutoff=positions[np.clip(episodes, 1, len(positions)) - 1])

    @cached_property
    def trace(self) -> Trace:
        """The candidate's trace on the pilot's episodes."""
        return self.trace_on(self.pilot)

    def trace_on(self, pilot: Pilot) -> Trace:
        """Return the candidate's trace on the episodes of any pilot."""
        _size, shortlist = self._size_and_shortlist
        positions = _positions(shortlist.identities)
        in_pilot = np.argsort(positions)[: np.sum(positions <= pilot.cutoff)]
        return trace(self._candidate, shortlist[in_pilot])

    @cached_property
    def _first_part(self) -> Episodes:
        return self._data.first()

    @cached_property
    def _size_and_shortlist(self) -> tuple[int, Episodes]:
        """The number of episodes in the log, and those that the largest pilot would hold."""
        total = 0
        shortlist = self._first_part[:0]
        for size, part_shortlist in self._data.map(_count_and_shortlist, self._n_jobs):
            total += size
            shortlist = _lowest_positions(concatenate([shortlist, part_shortlist]))
        return total, shortlist


def _count_and_shortlist(part: Episodes) -> tuple[int, Episodes]:
    return len(part), _lowest_positions(part)


def _lowest_positions(data: Episodes) -> Episodes:
    """Return as many episodes as a pilot can hold, choosing those with the lowest positions."""
    if len(data) <= MAX_PILOT_EPISODES:
        return data
    positions = _positions(data.identities)
    last = MAX_PILOT_EPISODES - 1
    return data[positions <= np.partition(positions, last)[last]]
