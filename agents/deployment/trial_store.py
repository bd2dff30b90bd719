"""A staged rollout's on-policy test, kept in the record so that any process can go on with it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from safe_rl.agents.deployment.arms import Arms
from safe_rl.data.returns import Span
from safe_rl.gate.sequential import GroupValues, OnPolicyTest, Outcomes
from safe_rl.gate.tracks import ARMS, Track
from safe_rl.storage.database import Database

_LARGEST_RETURN = 1e100  # a measured range reaches no further


class TrialStore:
    """Reads and writes one trial. Call whatever writes inside a transaction.

    Args:
        trial: The index of the entry that began it.
        empty: Its test before any episode.

    Attributes:
        arms: The episodes of the return's constraint. Every constraint has the same ones.
    """

    def __init__(self, database: Database, trial: int, empty: OnPolicyTest) -> None:
        self._database = database
        self._trial = trial
        self._empty = empty
        self._constraints = [Arms(database, trial, place) for place in range(len(empty.tracks))]
        self._seen_key = f"trial/{trial}/seen"
        self._values_key = f"trial/{trial}/group values"
        self.arms = self._constraints[0]

    def start(self, arm: str, ticket: str) -> None:
        """Open an episode."""
        for arms in self._constraints:
            arms.start(arm, ticket)

    def finish(self, ticket: str, outcomes: Sequence[float]) -> str | None:
        """Close an episode with an outcome for each constraint. Return its arm, if it was open."""
        names = [
            arms.finish(ticket, outcome)
            for arms, outcome in zip(self._constraints, outcomes, strict=True)
        ]
        return names[0]

    def outcomes(self, arm: str, start: int, stop: int) -> np.ndarray:
        """Return finished episodes of an arm, with a row an episode and a column a constraint."""
        columns = [arms.between(arm, start, stop) for arms in self._constraints]
        return np.array(columns, dtype=float).T

    def to_state(self) -> dict[str, object]:
        """Return what a portable file holds of the episodes and their bounds."""
        others = [arms.to_state() for arms in self._constraints[1:]]
        return self.arms.to_state() | {"others": others, "group_values": _listed(self._values())}

    def _values(self) -> GroupValues:
        if not self._database.has(self._values_key):
            return self._empty.group_values
        return frozenset((name, value) for name, value in self._database.get(self._values_key))

    def add_group_values(self, values: GroupValues) -> None:
        """Note values that subgroups list, and that an episode has had."""
        known = self._values()
        if not values <= known:
            self._database.put(self._values_key, _listed(known | values))

    def history(self) -> Outcomes:
        """Return every outcome that the stored test has been given."""
        return {arm: self.outcomes(arm, 0, self.arms[arm].counted) for arm in ARMS}

    def load(self) -> OnPolicyTest:
        """Return the test as it was last saved."""
        test = self._empty
        tracks = tuple(map(_loaded, test.tracks, self._constraints))
        test = replace(test, tracks=tracks)
        if any(quantity.group for quantity in test.quantities):
            test = test.having_seen(self._values())
        if not test.spec.automatic:
            return test
        if not self._database.has(self._seen_key):
            # Portable files, and records in format 2, hold the returns but no widened range.
            low, high = self._extremes()
            return test.covering(low, high, self.history)
        seen = self._database.get(self._seen_key)
        if seen is None:
            return test
        test = test.widened_to(replace(test.spec, seen=tuple(seen)))
        widened = {
            place: _loaded(track, self._widened(place))
            for place, track in test.widened_tracks.items()
        }
        return replace(test, widened_tracks=widened)

    def _extremes(self) -> Span:
        """Return the lowest and the highest return that has been reported, in the env's units."""
        values = np.array([x for arm in ARMS for x in self.arms.returns(arm)], dtype=float)
        values = values[np.isfinite(values)]
        track = self._empty.tracks[0]
        low = track.in_units(float(values.min(initial=0.5)))
        high = track.in_units(float(values.max(initial=0.5)))
        return max(low, -_LARGEST_RETURN), min(high, _LARGEST_RETURN)

    def holds_range_of(self, test: OnPolicyTest) -> bool:
        """Return whether the stored test has been widened just as far as this one."""
        if not test.spec.automatic:
            return True
        key = self._seen_key
        return self._database.has(key) and self._database.get(key) == _widened_span(test)

    def save(self, test: OnPolicyTest) -> None:
        """Store the test."""
        kept = list(zip(self._constraints, test.tracks, strict=True))
        kept += [(self._widened(place), track) for place, track in test.widened_tracks.items()]
        for arm in ARMS:
            progress = self.arms[arm]
            for arms, track in kept:
                arms.keep_evidence(arm, track.sums[arm], track.bounds[arm], progress)
        if test.spec.automatic:
            self._database.put(self._seen_key, _widened_span(test))

    def _widened(self, place: int) -> Arms:
        return Arms(self._database, self._trial, place, widened=True)


def _listed(values: GroupValues) -> list[list[object]]:
    return [[name, value] for name, value in sorted(values, key=str)]


def _widened_span(test: OnPolicyTest) -> list[float] | None:
    spec = test.widened_spec
    return None if spec is None or spec.seen is None else list(spec.seen)


def _loaded(track: Track, arms: Arms) -> Track:
    sums = {}
    bounds = {}
    for arm in ARMS:
        sums[arm], bounds[arm] = arms.evidence(arm)
    return replace(track, sums=sums, bounds=bounds)
