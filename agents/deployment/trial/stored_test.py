"""Saving and loading a staged rollout's `OnPolicyTest`, with the episodes that it is given."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from safe_rl.agents.deployment.trial.arms import StoredArms
from safe_rl.data.returns import Span
from safe_rl.gate.arm_outcomes import GroupValues, Outcomes
from safe_rl.gate.sequential import OnPolicyTest
from safe_rl.gate.tracks import ARMS, Track
from safe_rl.storage.database import Documents

_LARGEST_RETURN = 1e100  # `ReturnSpec` refuses a measured range that reaches further


class StoredTest:
    """One rollout's test in the record. Call the methods that write inside a transaction.

    Args:
        documents: The record's documents.
        trial: The index of the entry that began the rollout.
        empty: The rollout's test before any episode.

    Attributes:
        return_arms: The arms under the return's constraint. Every constraint has the same episodes,
            so their counts hold for all.
    """

    def __init__(self, documents: Documents, *, trial: int, empty: OnPolicyTest) -> None:
        self._documents = documents
        self._trial = trial
        self._empty = empty
        self._arms_by_constraint = [
            StoredArms(documents, trial=trial, constraint=place)
            for place in range(len(empty.tracks))
        ]
        self._widened_range_key = f"trial/{trial}/seen"
        self._group_values_key = f"trial/{trial}/group values"
        self.return_arms = self._arms_by_constraint[0]

    def start_episode(self, arm: str, ticket: str) -> None:
        """Store an episode that has just begun."""
        for arms in self._arms_by_constraint:
            arms.start_episode(arm, ticket)

    def finish_episode(self, ticket: str, outcomes: Sequence[float]) -> str | None:
        """Store an episode's outcome for each constraint. Return its arm, or None if not open."""
        arm = None
        for arms, outcome in zip(self._arms_by_constraint, outcomes, strict=True):
            arm = arms.finish_episode(ticket, outcome)
        return arm

    def counted_outcomes(self) -> Outcomes:
        """Return every outcome that the stored test has been given, by arm."""
        return {arm: self._outcomes(arm, 0, self.return_arms.get(arm).counted) for arm in ARMS}

    def uncounted_outcomes(self, arm: str) -> np.ndarray:
        """Return the outcomes of an arm that are ready, and that the test has not been given."""
        state = self.return_arms.get(arm)
        return self._outcomes(arm, state.counted, state.finished)

    def _outcomes(self, arm: str, start: int, stop: int) -> np.ndarray:
        """Return an arm's outcomes, with a row for each episode and a column a constraint."""
        columns = [arms.episodes.outcomes(arm, start, stop) for arms in self._arms_by_constraint]
        return np.array(columns, dtype=float).T

    def _group_values(self) -> GroupValues:
        if not self._documents.has(self._group_values_key):
            return self._empty.group_values
        stored = self._documents.get(self._group_values_key)
        return frozenset((name, value) for name, value in stored)

    def add_group_values(self, values: GroupValues) -> None:
        """Note values that subgroups list, and that an episode has had."""
        known = self._group_values()
        if not values <= known:
            self._documents.put(self._group_values_key, _as_json(known | values))

    def load(self) -> OnPolicyTest:
        """Return the test as it was last saved."""
        tracks = tuple(map(_with_stored_evidence, self._empty.tracks, self._arms_by_constraint))
        test = replace(self._empty, tracks=tracks)
        if any(quantity.group for quantity in test.quantities):
            test = test.having_seen(self._group_values())
        if not test.spec.automatic:
            return test
        if not self._documents.has(self._widened_range_key):
            # Saved zips, and records in format 2, hold the returns but no widened range.
            low, high = self._extreme_returns()
            return test.covering(low, high, self.counted_outcomes)
        seen = self._documents.get(self._widened_range_key)
        if seen is None:
            return test
        test = test.widened_to(replace(test.spec, seen=tuple(seen)))
        widened = {
            place: _with_stored_evidence(track, self._widened_arms(place))
            for place, track in test.widened_tracks.items()
        }
        return replace(test, widened_tracks=widened)

    def _extreme_returns(self) -> Span:
        """Return the lowest and the highest return that has been reported, in the env's units."""
        stored = [outcome for arm in ARMS for outcome in self.return_arms.all_outcomes(arm)]
        outcomes = np.array(stored, dtype=float)
        outcomes = outcomes[np.isfinite(outcomes)]  # unreported and lost episodes drop out
        track = self._empty.tracks[0]
        middle = 0.5  # of the normalised range, so that with no reports nothing is widened
        low = track.in_units(float(outcomes.min(initial=middle)))
        high = track.in_units(float(outcomes.max(initial=middle)))
        return max(low, -_LARGEST_RETURN), min(high, _LARGEST_RETURN)

    def has_range_of(self, test: OnPolicyTest) -> bool:
        """Return whether the stored test has been widened just as far as the given one."""
        if not test.spec.automatic:
            return True
        key = self._widened_range_key
        return self._documents.has(key) and self._documents.get(key) == _widened_range(test)

    def save(self, test: OnPolicyTest) -> None:
        """Store the test."""
        places = list(zip(self._arms_by_constraint, test.tracks, strict=True))
        for place, track in test.widened_tracks.items():
            places.append((self._widened_arms(place), track))
        for arm in ARMS:
            counts = self.return_arms.get(arm)
            for arms, track in places:
                arms.put_evidence(arm, track.sums[arm], track.bounds[arm], counts=counts)
        if test.spec.automatic:
            self._documents.put(self._widened_range_key, _widened_range(test))

    def _widened_arms(self, place: int) -> StoredArms:
        return StoredArms(self._documents, trial=self._trial, constraint=place, widened=True)

    def to_state(self) -> dict[str, object]:
        """Return what a saved zip holds of the episodes and their bounds."""
        return self.return_arms.to_state() | {
            "others": [arms.to_state() for arms in self._arms_by_constraint[1:]],
            "group_values": _as_json(self._group_values()),
        }


def _as_json(values: GroupValues) -> list[list[object]]:
    return [[name, value] for name, value in sorted(values, key=str)]


def _widened_range(test: OnPolicyTest) -> list[float] | None:
    """Return the returns to which a test has been widened, as JSON, or None if it has not been."""
    spec = test.widened_spec
    return None if spec is None or spec.seen is None else list(spec.seen)


def _with_stored_evidence(track: Track, arms: StoredArms) -> Track:
    sums = {}
    bounds = {}
    for arm in ARMS:
        sums[arm], bounds[arm] = arms.evidence(arm)
    return replace(track, sums=sums, bounds=bounds)
