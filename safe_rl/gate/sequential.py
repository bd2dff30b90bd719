"""The on-policy test: a candidate runs episodes of its own until the test is settled either way.

The test is a frozen value, and needs no env and no storage. Whoever runs the episodes keeps it: a
comparison in memory, and a staged rollout in the record. To drive one:

    delta = gate.spend(candidate)
    test = OnPolicyTest.start(gate.plan(), spec, delta=delta, max_episodes=1000, paired=True)
    while not test.is_settled:
        episodes = ...  # the candidate's next episodes, in the order in which they began
        test = test.update({CANDIDATE: outcomes_of(test.quantities, episodes)})
    decision = test.conclude(gate, candidate)

Against "incumbent", give `update` the incumbent's outcomes too. Where a constraint has a subgroup,
also call `having_seen`, and under a measured range, `covering`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from safe_rl.bounds.base import BoundMethod
from safe_rl.bounds.betting import BETTING
from safe_rl.data import ranges
from safe_rl.data.returns import ReturnSpec
from safe_rl.estimators.quantity import Quantity
from safe_rl.gate import track_bounds
from safe_rl.gate.arm_outcomes import GroupValues, Outcomes
from safe_rl.gate.check import (
    CLEARED,
    HIDDEN_LOSS,
    LOOKS_WORSE,
    TOO_LITTLE_EVIDENCE,
    Check,
    hides_a_loss,
    judge,
    refused,
)
from safe_rl.gate.decision import Decision
from safe_rl.gate.gate import SafetyGate
from safe_rl.gate.plan import TestPlan
from safe_rl.gate.tracks import CANDIDATE, Track
from safe_rl.gate.verdict import Findings, settle
from safe_rl.policies import Policy

# Under a measured range, nothing passes before this many episodes. A loss that strikes 1% of
# episodes shows among them with a chance of 1 − 0.99³⁰⁰, which is 95%.
EPISODES_FOR_A_LOSS_TO_SHOW = 300


@dataclass(frozen=True)
class OnPolicyTest:
    """An `OnPolicyTest` holds betting bounds on each constraint, valid after every episode.

    Under a measured range, a return outside it widens the range. Every bound is then required on
    both ranges: on the first for the guarantee, and on the wider so that a loss counts in full.

    Attributes:
        spec: The spec that was fixed before the first episode.
        delta: The δ that the gate has spent on this test.
        max_episodes: The episodes after which the test is settled. Only the betting bounds move
            on any later ones, and they stay valid.
        paired: Whether the policies run from the same seeds. Otherwise they share live traffic.
        tracks: The evidence on each constraint, the return's first. An index into them is called
            a place.
        final_bound: A bound that is tighter than betting, but valid only once all the episodes
            have run. Each of the two then gets half of δ.
        seed: For the final bound, if that draws random numbers.
        widened_spec: The spec that covers every return seen, if `spec` does not.
        widened_tracks: The evidence under `widened_spec`, by place. Only the constraints whose
            range is measured have any.
        group_values: The subgroup values that episodes have had. A limit on several countries must
            not pass on one of them alone, as it would if another were misspelt.
        least_episodes: Under a measured range, how many episodes the candidate must run before it
            may pass, unless `max_episodes` is fewer.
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
    least_episodes: int = EPISODES_FOR_A_LOSS_TO_SHOW

    @classmethod
    def start(
        cls,
        plan: TestPlan,
        spec: ReturnSpec,
        *,
        delta: float,
        max_episodes: int,
        paired: bool,
        pivots: Sequence[float | None] | None = None,
        least_episodes: int = EPISODES_FOR_A_LOSS_TO_SHOW,
    ) -> "OnPolicyTest":
        """Return a test of the plan's demands that has seen no episode.

        Args:
            plan: The demands to test, and the method.
            spec: The spec of the episodes, fixed before the first of them.
            delta: The δ that `gate.spend` returned for this test.
            max_episodes: The most episodes that the candidate may run.
            paired: Whether the policies run from the same seeds.
            pivots: For each constraint, any pivot that other episodes chose.
            least_episodes: Under a measured range, the episodes before which nothing passes.
        """
        pivots = pivots or [None] * len(plan.demands)
        tracks = tuple(
            Track.start(demand, demand.quantity(spec, pivot), paired=paired)
            for demand, pivot in zip(plan.demands, pivots, strict=True)
        )
        bound = plan.method.bound
        has_enough = max_episodes >= plan.method.least_samples
        adds_to_betting = paired and bound.exact and not bound.anytime and has_enough
        return cls(
            spec=spec,
            delta=delta,
            max_episodes=max_episodes,
            paired=paired,
            tracks=tracks,
            final_bound=bound if adds_to_betting else None,
            seed=plan.method.seed,
            least_episodes=least_episodes,
        )

    @property
    def quantities(self) -> list[Quantity]:
        """The quantity that is bounded for each constraint."""
        return [track.quantity for track in self.tracks]

    @property
    def episodes(self) -> int:
        """How many of the candidate's episodes the test has seen."""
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
        """Return one track after more outcomes, which are normalised by the first range."""
        first = self.tracks[place].spec
        columns = {arm: rows[:, place] for arm, rows in outcomes.items()}
        if track.spec != first:  # a widened track has units of its own
            scale = first.span / track.spec.span
            shift = track.spec.normalise(first.low)
            columns = {arm: column * scale + shift for arm, column in columns.items()}
        track = track.update(columns, self.delta_each)
        if self.final_bound is not None and track.sums[CANDIDATE].episodes == self.max_episodes:
            return track.with_final_bound(self.final_bound, self.delta_each, self.seed)
        return track

    def having_seen(self, values: GroupValues) -> "OnPolicyTest":
        """Return the test, knowing that episodes have had these subgroup values."""
        return replace(self, group_values=self.group_values | values)

    def _absent_value(self, track: Track) -> str:
        """Name a value that the track's subgroup lists among others, and no episode has had."""
        group = track.quantity.group
        if group is None:
            return ""
        for name, listed in group.listed:
            for value in listed:
                if len(listed) > 1 and (name, value) not in self.group_values:
                    return f"{name} is {value!r}"
        return ""

    def covering(self, low: float, high: float, history: Callable[[], Outcomes]) -> "OnPolicyTest":
        """Return the test with its range widened to returns that have been seen, if need be.

        Args:
            low: The lowest return seen, from any policy and in any episode.
            high: The highest such return.
            history: A function that returns all the outcomes that `update` has been given so far.
                It is called only if the range widens.
        """
        current = self.widened_spec or self.spec
        if not current.conditional:
            low = np.inf  # a declared lower end stays where it is
        # A large win matters only where cutting it down flatters the candidate.
        wins_matter = any(
            track.spec.automatic and (track.compares or track.demand.sign < 0)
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
        return track_bounds.limits(self._tracks_of(place))

    def limits_of_arm(self, arm: str) -> tuple[float, float]:
        """Return the lower and upper bound on one staged policy's return, in the env's units."""
        tracks = self._tracks_of(0)
        lower = min(track.in_units(track.bounds[arm].lower) for track in tracks)
        upper = max(track.in_units(track.bounds[arm].upper) for track in tracks)
        return lower, upper

    @property
    def share(self) -> float:
        """The largest share of live traffic that the candidate may have."""
        return min(track.share for track in self._all_tracks)

    @property
    def is_too_early(self) -> bool:
        """Whether a loss below a measured range has not yet had its chance to show."""
        if not self.spec.conditional or self.episodes >= self.max_episodes:
            return False
        reported = self.episodes - self.tracks[0].sums[CANDIDATE].lost
        return reported < self.least_episodes

    @property
    def is_settled(self) -> bool:
        """Whether the test has passed, has failed or has run out of episodes."""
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
        """Return whether the widened range is too wide for a staged candidate's episodes left.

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
        remedy: str = "",
    ) -> Decision:
        """Return the gate's verdict on the episodes so far, and enter it in the gate's ledger.

        Args:
            gate: The gate that spent this test's δ.
            policy: The candidate.
            notes: What the verdict must say of how the episodes were run.
            void: If a return has broken what the bounds rest on, a sentence that says so. The
                verdict is then a refusal.
            cancelled: Whether the test was stopped from outside. That too makes it a refusal.
            remedy: A sentence for the decision's `remedy`, in place of the test's own advice.
        """
        next_delta = self.delta_each * gate.delta_for(policy) / self.delta
        findings = self._findings(notes, next_delta=next_delta, void=void, cancelled=cancelled)
        if remedy and not void:
            findings = replace(findings, remedy=remedy)
        return settle(findings, policy, options=gate.options, ledger=gate.ledger)

    def _findings(
        self, notes: Sequence[str], *, next_delta: float, void: str, cancelled: bool
    ) -> Findings:
        """Judge every constraint, and refuse a pass that came too early or cannot be trusted."""
        checks = [self._check(place, notes, next_delta) for place in range(len(self.tracks))]
        remedy = self._remedy()
        if void:
            checks[0] = replace(refused(checks[0], HIDDEN_LOSS), episodes_needed=None)
            remedy = void
        elif self.is_too_early and checks[0].passed:
            too_early = refused(checks[0], TOO_LITTLE_EVIDENCE)
            checks[0] = replace(too_early, episodes_needed=self.least_episodes)
            remedy = (
                f"Under a measured range nothing passes before {self.least_episodes} "
                "episodes of the candidate, so that a rare loss can show."
            )
        elif cancelled and all(check.reason in CLEARED for check in checks):
            checks[0] = refused(checks[0], TOO_LITTLE_EVIDENCE)
            remedy = "The test was cancelled before its verdict."
        passed = all(check.passed for check in checks)
        return Findings(
            checks=tuple(checks),
            certifies_nothing=passed and all(track.is_trivial for track in self._all_tracks),
            remedy=remedy,
        )

    def _remedy(self) -> str:
        """Name an obstacle that more episodes would not remove, if there is one."""
        for place, track in enumerate(self.tracks):
            if self._is_out_of_reach(place):
                wide = self.widened_tracks[place].spec
                return (
                    f"On the range that has now been seen, [{wide.low:.5g}, {wide.high:.5g}], no "
                    f"candidate could pass within max_episodes={self.max_episodes:,}."
                )
            if track.quantity.group is not None and not track.sums[CANDIDATE].members:
                return f"The subgroup where {track.quantity.group} is empty."
            absent = self._absent_value(track)
            if absent:
                return f"The subgroup where {absent} is empty; check how that value is spelt."
        return ""

    def _check(self, place: int, notes: Sequence[str], next_delta: float) -> Check:
        """Judge one constraint. If it needs more evidence, forecast how much at `next_delta`."""
        tracks = self._tracks_of(place)
        track = tracks[0]
        floor = track.demand.floor
        delta = self.delta if self.paired else self.delta_each * len(track.arms)
        bound = track_bounds.bound(tracks, delta=delta, method=self._method_name, notes=notes)
        if track.is_refuted:
            reason = LOOKS_WORSE
        elif bound.episodes and hides_a_loss(bound, floor):
            reason = HIDDEN_LOSS
        else:
            reason = TOO_LITTLE_EVIDENCE
        check = judge(track.demand, bound, spec=self.spec if place else None, reason=reason)
        if check.reason in CLEARED and self._absent_value(track):
            return refused(check, TOO_LITTLE_EVIDENCE)
        if check.reason != TOO_LITTLE_EVIDENCE or bound.estimate <= floor:
            return check
        needed = track_bounds.episodes_needed(tracks, episodes=self.episodes, delta=next_delta)
        return replace(check, episodes_needed=needed)

    @property
    def _method_name(self) -> str:
        if self.final_bound is not None and self.episodes >= self.max_episodes:
            return f"{BETTING.name} and {self.final_bound.name}"
        return BETTING.name
