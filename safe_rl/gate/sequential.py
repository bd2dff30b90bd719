"""The on-policy test: a candidate runs episodes of its own until the test is settled either way.

The test is a value. `update` returns it after more episodes, `limits` gives its bounds, and
`conclude` asks the gate for its verdict. Whoever runs the episodes keeps it: a comparison in
memory, and a staged rollout in the record.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np
from scipy.optimize import brentq

from safe_rl._cells import Cell
from safe_rl.bounds.base import BoundMethod
from safe_rl.bounds.betting import BETTING
from safe_rl.data import ranges
from safe_rl.data.episodes import Episodes
from safe_rl.data.returns import ReturnSpec
from safe_rl.estimators.base import Quantity
from safe_rl.evaluation.results import Bound, Clipping
from safe_rl.gate.check import HIDDEN_LOSS, LOOKS_WORSE, TOO_LITTLE_EVIDENCE, Check, judge, refused
from safe_rl.gate.decision import Decision
from safe_rl.gate.gate import SafetyGate
from safe_rl.gate.running_mean import SKIPPED
from safe_rl.gate.tracks import CANDIDATE, Track
from safe_rl.policies import Policy

Outcomes: TypeAlias = Mapping[str, np.ndarray]
"""Each arm's normalised outcomes, with a row an episode and a column a constraint."""
GroupValues: TypeAlias = frozenset[tuple[str, Cell]]
"""Pairs of a column and a value that some subgroup lists for it."""

# Under a measured range, a loss that strikes 1% of episodes shows in so many with a chance of 95%.
EPISODES_FOR_A_LOSS_TO_SHOW = 300
_MOST_EPISODES = 10**9  # beyond this, a forecast of the episodes needed is no advice
_FORECAST_ROOM = 1.1  # a forecast is an average, which half of all tests would just miss
_LARGEST_OUTCOME = 1e290  # in units of the range, so that sums of outcomes stay finite


@dataclass(frozen=True)
class Runs:
    """What a comparison saw, in the env's units.

    Attributes:
        returns: The unclipped returns, a row an episode: the candidate's, then any incumbent's.
        looks: A row for each look: the episodes so far, and the return's lower and upper bound.
    """

    spec: ReturnSpec
    returns: np.ndarray
    looks: np.ndarray


def normalised(quantity: Quantity, outcomes: np.ndarray) -> np.ndarray:
    """Convert a quantity's outcomes from the env's units. They may lie outside [0, 1]."""
    with np.errstate(over="ignore"):
        values = quantity.outcome.spec.normalise(outcomes)
    return values.clip(-_LARGEST_OUTCOME, _LARGEST_OUTCOME)


def outcomes_of(quantities: Sequence[Quantity], data: Episodes) -> np.ndarray:
    """Return normalised outcomes, with a row an episode and a column a quantity."""
    columns = []
    for quantity in quantities:
        values = normalised(quantity, quantity.outcome.totals(data))
        if quantity.group is not None:
            values = np.where(quantity.group.members(data), values, SKIPPED)
        columns.append(values)
    return np.column_stack(columns)


def values_in(quantities: Sequence[Quantity], data: Episodes) -> GroupValues:
    """Return the values, of those that subgroups list, which these episodes have."""
    groups = [quantity.group for quantity in quantities if quantity.group is not None]
    return frozenset(value for group in groups for value in group.values_seen(data))


@dataclass(frozen=True)
class OnPolicyTest:
    """Betting bounds on each constraint, which may be looked at after any episode.

    Under a measured range, a return outside it widens the range. Every bound is then required on
    both ranges: on the first for the guarantee, and on the wider so that a loss counts in full.

    Attributes:
        spec: The spec that was fixed before the first episode.
        delta: The δ that the gate has spent on this test.
        max_episodes: The most episodes that the candidate may run.
        paired: Whether the policies run from the same seeds. Otherwise they share live traffic.
        tracks: The evidence on each constraint, the return's first.
        final_bound: A bound that is tighter than betting, but valid only once all the episodes
            have run. Each of the two then gets half of δ.
        seed: For the final bound, if it draws.
        widened_spec: The spec that covers every return seen, if `spec` does not.
        widened_tracks: The evidence under that spec, by the place of each constraint that it
            concerns.
        group_values: The values that episodes have had. A limit on several countries must not
            pass on one of them alone, as it would if another were misspelt.
    """

    spec: ReturnSpec
    delta: float
    max_episodes: int
    paired: bool
    tracks: tuple[Track, ...]
    final_bound: BoundMethod | None = None
    seed: int | None = None
    widened_spec: ReturnSpec | None = None
    widened_tracks: Mapping[int, Track] = field(default_factory=dict)
    group_values: GroupValues = frozenset()

    @classmethod
    def start(
        cls,
        gate: SafetyGate,
        spec: ReturnSpec,
        *,
        delta: float,
        max_episodes: int,
        paired: bool,
        pivots: Sequence[float | None] | None = None,
    ) -> "OnPolicyTest":
        """Return a test of the gate's constraints that has seen no episode.

        Args:
            pivots: For each constraint, any pivot that other episodes chose.
        """
        demands = gate._demands
        tracks = tuple(
            Track.start(demand, demand.quantity(spec, pivot), paired=paired)
            for demand, pivot in zip(demands, pivots or [None] * len(demands), strict=True)
        )
        own = gate.method.bound
        usable = own.exact and not own.anytime and max_episodes >= max(own.least_samples, 2)
        return cls(
            spec=spec,
            delta=delta,
            max_episodes=max_episodes,
            paired=paired,
            tracks=tracks,
            final_bound=own if paired and usable else None,
            seed=gate.method.seed,
        )

    @property
    def quantities(self) -> list[Quantity]:
        """What each constraint bounds."""
        return [track.quantity for track in self.tracks]

    @property
    def episodes(self) -> int:
        """How many of the candidate's episodes it has seen."""
        return self.tracks[0].sums[CANDIDATE].episodes

    @property
    def delta_each(self) -> float:
        """The δ of each bound.

        A false pass needs one false constraint to pass, so in a comparison each constraint has the
        whole δ. A share of live traffic rests on both arms' bounds on every constraint at once.
        """
        if not self.paired:
            return self.delta / (2 * len(self.tracks))
        return self.delta if self.final_bound is None else self.delta / 2

    def update(self, outcomes: Outcomes) -> "OnPolicyTest":
        """Return the test after more episodes, in the order in which they began."""
        tracks = tuple(
            self._updated(track, place, outcomes) for place, track in enumerate(self.tracks)
        )
        widened = {
            place: self._updated(track, place, outcomes)
            for place, track in self.widened_tracks.items()
        }
        return replace(self, tracks=tracks, widened_tracks=widened)

    def _updated(self, track: Track, place: int, outcomes: Outcomes) -> Track:
        first = self.tracks[place].spec
        columns = {arm: rows[:, place] for arm, rows in outcomes.items()}
        if track.spec != first:
            scale = first.span / track.spec.span
            shift = track.spec.normalise(first.low)
            columns = {arm: column * scale + shift for arm, column in columns.items()}
        track = track.update(columns, self.delta_each)
        if self.final_bound is not None and track.sums[CANDIDATE].episodes == self.max_episodes:
            return track.with_final_bound(self.final_bound, self.delta_each, self.seed)
        return track

    def having_seen(self, values: GroupValues) -> "OnPolicyTest":
        """Return the test, knowing that episodes have had these values."""
        return replace(self, group_values=self.group_values | values)

    def _absent_value(self, track: Track) -> str:
        """Name a value that the track's subgroup lists among others, and no episode has had."""
        group = track.quantity.group
        for name, listed in group.terms if group else ():
            for value in listed:
                if len(listed) > 1 and (name, value) not in self.group_values:
                    return f"{name} is {value!r}"
        return ""

    def covering(self, low: float, high: float, history: Callable[[], Outcomes]) -> "OnPolicyTest":
        """Return the test with its range widened to returns that have been seen, if need be.

        Args:
            low: The lowest return seen, from any policy and in any episode.
            high: The highest.
            history: Gives all that `update` has been given so far.
        """
        current = self.widened_spec or self.spec
        if not current.conditional:
            low = np.inf  # a declared lower end stays where it is
        # A large win matters only where cutting it down flatters the candidate.
        wins_matter = any(
            track.spec.automatic and (track.quantity.relative or track.demand.sign < 0)
            for track in self.tracks
        )
        wider = ranges.covering(current, low, high if wins_matter else -np.inf)
        if wider == current:
            return self
        test = self.widened_to(wider)
        outcomes = history()
        widened = {
            place: self._updated(track, place, outcomes)
            for place, track in test.widened_tracks.items()
        }
        return replace(test, widened_tracks=widened)

    def widened_to(self, spec: ReturnSpec) -> "OnPolicyTest":
        """Return the test with tracks under a wider spec, which have seen no episode yet."""
        widened = {
            place: Track.start(track.demand, track.demand.quantity(spec), paired=self.paired)
            for place, track in enumerate(self.tracks)
            if track.spec.automatic
        }
        return replace(self, widened_spec=spec, widened_tracks=widened)

    def _tracks_of(self, place: int) -> list[Track]:
        """Return a constraint's track, and then its widened one if there is one."""
        if place in self.widened_tracks:
            return [self.tracks[place], self.widened_tracks[place]]
        return [self.tracks[place]]

    @property
    def _all_tracks(self) -> list[Track]:
        return [*self.tracks, *self.widened_tracks.values()]

    def limits(self, place: int = 0) -> tuple[float, float]:
        """Return the lower and upper bound on a constraint's quantity, in the env's units."""
        tracks = self._tracks_of(place)
        lower = min(track.limits[0] for track in tracks)
        upper = min(track.limits[1] for track in tracks)
        return lower, upper

    def limits_of_arm(self, arm: str) -> tuple[float, float]:
        """Return the lower and upper bound on one staged policy's return, in the env's units."""
        tracks = self._tracks_of(0)
        lower = min(track.in_units(track.bounds[arm].lower) for track in tracks)
        upper = max(track.in_units(track.bounds[arm].upper) for track in tracks)
        return lower, upper

    @property
    def share(self) -> float:
        """The most live traffic that the candidate may have."""
        return min(track.share for track in self._all_tracks)

    @property
    def is_too_early(self) -> bool:
        """Whether a loss below a measured range has not yet had its chance to show."""
        if not self.spec.conditional or self.episodes >= self.max_episodes:
            return False
        reported = self.episodes - self.tracks[0].sums[CANDIDATE].lost
        return reported < EPISODES_FOR_A_LOSS_TO_SHOW

    @property
    def is_settled(self) -> bool:
        """Whether it is time for the verdict."""
        if any(self._is_out_of_reach(place) for place in self.widened_tracks):
            return True
        if not self.episodes:
            return False
        if self.episodes >= self.max_episodes:
            return True
        if any(track.is_refuted for track in self._all_tracks):
            return True
        if self.is_too_early or any(self._absent_value(track) for track in self.tracks):
            return False
        return all(track.is_cleared for track in self._all_tracks)

    def _is_out_of_reach(self, place: int) -> bool:
        """Whether the widened range is too wide for the episodes that a staged candidate has left.

        Such a trial would otherwise go on for ever, at a share of nearly nothing.
        """
        track = self.widened_tracks.get(place)
        if self.paired or track is None or track.spec.seen is None:
            return False
        best = track.spec.seen[1]
        return not track.could_clear(best, self.max_episodes, self.delta_each)

    def conclude(
        self,
        gate: SafetyGate,
        policy: Policy,
        notes: Sequence[str] = (),
        *,
        void: str = "",
        cancelled: bool = False,
    ) -> Decision:
        """Return the gate's verdict on the episodes so far.

        Args:
            gate: The gate that spent this test's δ.
            policy: The candidate.
            notes: What the verdict must say of how the episodes were run.
            void: If a return has broken what the bounds rest on, a sentence that says so. The
                verdict is then a refusal.
            cancelled: Whether the test was stopped from outside. That too makes it a refusal.
        """
        next_delta = self.delta_each * gate.delta_for(policy) / self.delta
        checks = [self._check(place, notes, next_delta) for place in range(len(self.tracks))]
        remedy = self._remedy()
        if void:
            checks[0] = replace(refused(checks[0], HIDDEN_LOSS), episodes_needed=None)
            remedy = void
        elif self.is_too_early and checks[0].passed:
            too_early = refused(checks[0], TOO_LITTLE_EVIDENCE)
            checks[0] = replace(too_early, episodes_needed=EPISODES_FOR_A_LOSS_TO_SHOW)
            remedy = (
                f"Under a measured range nothing passes before {EPISODES_FOR_A_LOSS_TO_SHOW} "
                "episodes of the candidate, so that a rare loss can show."
            )
        elif cancelled and all(check.passed for check in checks):
            checks[0] = refused(checks[0], TOO_LITTLE_EVIDENCE)
            remedy = "The test was cancelled before its verdict."
        passed = all(check.passed for check in checks)
        return gate._conclude(
            policy,
            tuple(checks),
            certifies_nothing=passed and all(track.is_trivial for track in self._all_tracks),
            remedy=remedy,
        )

    def _remedy(self) -> str:
        for place, track in enumerate(self.tracks):
            if self._is_out_of_reach(place):
                wide = self.widened_tracks[place].spec
                return (
                    f"On the range that has now been seen, [{wide.low:.5g}, {wide.high:.5g}], no "
                    f"candidate could pass within max_episodes={self.max_episodes:,}."
                )
            if track.quantity.group is not None and not track.sums[CANDIDATE].members:
                return f"The subgroup where {track.quantity.group} is empty."
            if absent := self._absent_value(track):
                return f"The subgroup where {absent} is empty; check how that value is spelt."
        return ""

    def _check(self, place: int, notes: Sequence[str], next_delta: float) -> Check:
        track = self.tracks[place]
        bound = self._bound(place, notes)
        clipping = bound.clipping
        floor = track.demand.floor
        if track.is_refuted:
            reason = LOOKS_WORSE
        elif bound.episodes and clipping and clipping.hides_a_loss(floor, bound.relative):
            reason = HIDDEN_LOSS
        else:
            reason = TOO_LITTLE_EVIDENCE
        check = judge(track.demand, bound, spec=self.spec if place else None, reason=reason)
        if check.passed and self._absent_value(track):
            return refused(check, TOO_LITTLE_EVIDENCE)
        if check.reason != TOO_LITTLE_EVIDENCE or bound.estimate <= floor:
            return check
        return replace(check, episodes_needed=self._episodes_needed(place, next_delta))

    def _bound(self, place: int, notes: Sequence[str]) -> Bound:
        track = self.tracks[place]
        members = track.sums[CANDIDATE].members
        lower, _ = self.limits(place)
        in_full = self._tracks_of(place)[-1]
        own_notes = list(track.quantity.notes)
        clipping = None
        if track.spec.clip:
            sums = [track.sums[arm] for arm in track.arms]
            clipping = Clipping.of(
                track.spec,
                below=sum(each.below for each in sums),
                above=sum(each.above for each in sums),
                unclipped_estimate=track.estimate(clip=False),
                widened=in_full.spec,
            )
            own_notes.append(clipping.note(max(sum(each.members for each in sums), 1)))
        method = BETTING.name
        if self.final_bound is not None and self.episodes == self.max_episodes:
            method += f" and {self.final_bound.name}"
        return Bound.on_policy(
            lower=lower,
            mean=in_full.estimate(clip=True) if members else lower,
            episodes=members,
            delta=self.delta if self.paired else self.delta_each * len(track.arms),
            relative=track.quantity.relative,
            notes=(*own_notes, *notes),
            clipping=clipping,
            method=method,
        )

    def _episodes_needed(self, place: int, delta: float) -> int | None:
        """Forecast how many episodes of the candidate a new test would need, to two digits."""
        tracks = self._tracks_of(place)

        def surplus(log_episodes: float) -> float:
            growth = np.exp(log_episodes) / self.episodes
            lower = min(track.forecast(growth, delta).limits[0] for track in tracks)
            return lower - tracks[0].demand.floor

        if not self.episodes:
            return None
        needed = np.log(self.episodes)
        if surplus(np.log(_MOST_EPISODES)) < 0:
            return None
        if surplus(needed) < 0:
            needed = brentq(surplus, needed, np.log(_MOST_EPISODES), xtol=0.01)
        rounded = int(float(f"{_FORECAST_ROOM * np.exp(needed):.2g}"))
        return max(rounded, self.episodes + 1)
