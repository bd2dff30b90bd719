"""`StagedRollout`: gives live episodes to the gate's on-policy test, and acts on its verdict."""

import dataclasses
import uuid
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from safe_rl import _random
from safe_rl.agents.deployment import reports, succession
from safe_rl.agents.deployment.state import TrialSettings, TrialStart
from safe_rl.agents.deployment.store import Store
from safe_rl.agents.deployment.trial.arms import StoredArms
from safe_rl.agents.deployment.trial.stored_test import StoredTest
from safe_rl.data.returns import ReturnSpec
from safe_rl.gate.arm_outcomes import GroupValues
from safe_rl.gate.record import Record
from safe_rl.gate.running_mean import LOST
from safe_rl.gate.sequential import OnPolicyTest
from safe_rl.gate.tracks import ARMS, CANDIDATE, INCUMBENT

RUNNING = "running"
PROMOTED = "promoted"
WITHDRAWN = "withdrawn"
_AFTER = "-after"  # ends the id of an episode that began after the verdict, and is not stored
# The bounds cost far more than a report does, so they are recomputed only when an arm's episodes
# have grown by this share, or by this number. A stale bound is still valid, so both are choices
# that trade the time per report against how soon the share grows and the verdict comes.
_GROWTH = 0.03
_MOST_UNCOUNTED = 128
_SEED_RANGE = 2**62  # `_random.derive` is uniform below this
_NOTE = "The candidate ran these episodes itself, in a staged rollout."


@dataclass(frozen=True)
class StartedEpisode:
    """An episode that has just been assigned.

    Attributes:
        number: How many episodes of either arm began before it.
        waiting: How many of those cannot count yet: each arm's first unreported episode, and all
            that began after it.
    """

    ticket: str
    arm: str
    number: int
    waiting: int


@dataclass(frozen=True)
class EpisodeReport:
    """How an episode ended.

    Attributes:
        value: Its return in the env's units, or None if the episode was lost.
        outcomes: Its normalised outcome for each constraint.
        group_values: The values that it has, of those that subgroups list.
    """

    value: float | None
    outcomes: list[float]
    group_values: GroupValues = frozenset()


def append_trial(
    record: Record, *, incumbent: str, candidate: str, state: dict[str, Any]
) -> TrialStart:
    """Begin a staged rollout, inside a transaction.

    Args:
        incumbent: The running policy's key.
        candidate: The candidate's key.
        state: The fields of `TrialSettings`; or all that `StagedRollout.to_state` gave, to go on
            with the episodes in it.
    """
    settings = TrialSettings.from_state(state)
    index = record.append(
        {
            "type": "trial",
            "incumbent": incumbent,
            "candidate": candidate,
            "settings": dataclasses.asdict(settings),
        }
    )
    StoredArms(record.documents, trial=index, constraint=0).fill(state)
    for constraint in range(1, len(settings.pivots)):
        own_state = state["others"][constraint - 1] if "others" in state else {}
        StoredArms(record.documents, trial=index, constraint=constraint).fill(own_state)
    return TrialStart.from_entry(record.entry(index))


def ticket_after_the_verdict() -> str:
    """Return an id that a finished rollout accepts, although it stores nothing of the episode."""
    return uuid.uuid4().hex + _AFTER


class StagedRollout:
    """The state of one staged rollout, all of which is in the record. It needs no env.

    Attributes:
        spec: The spec that was fixed when the rollout began.
        quantities: What each constraint bounds, the return's first.
        lost_episode: The report of an episode that will never report by itself.
    """

    def __init__(self, store: Store, start: TrialStart) -> None:
        self._store = store
        self._record = store.record
        self._start = start
        self._settings = start.settings
        self.spec = ReturnSpec(**self._settings.spec)
        empty = OnPolicyTest.start(
            store.gate.plan(),
            self.spec,
            delta=self._settings.delta,
            max_episodes=self._settings.max_episodes,
            paired=False,
            pivots=self._settings.pivots,
        )
        seen = frozenset((name, value) for name, value in self._settings.group_values)
        self._empty = empty.having_seen(seen)
        self._stored = StoredTest(self._record.documents, trial=start.index, empty=self._empty)
        self._arms = self._stored.return_arms
        self.quantities = self._empty.quantities
        self.lost_episode = EpisodeReport(value=None, outcomes=[LOST] * len(self.quantities))

    # Reading

    @property
    def is_running(self) -> bool:
        """Whether the rollout has no verdict yet."""
        return self._store.is_running(self._start)

    @property
    def _is_in_the_record(self) -> bool:
        """Whether the record holds this rollout. A copy that was restored may be older."""
        return self._store.has_trial(self._start)

    @property
    def status(self) -> str:
        """One of "running", "promoted" and "withdrawn"."""
        if self.is_running:
            return RUNNING
        return PROMOTED if self._store.was_promoted(self._start) else WITHDRAWN

    def limits(self) -> dict[str, tuple[float, float]]:
        """Return the lower and upper bound on each arm's expected return, in the env's units."""
        with self._record.reading():
            test = self._load_test()
        return {arm: test.limits_of_arm(arm) for arm in ARMS}

    def share(self) -> float:
        """Return the chance that the next episode goes to the candidate."""
        with self._record.reading():
            if not self.is_running:
                return float(self.status == PROMOTED)
            return self._share_under(self._load_test())

    def returns(self) -> dict[str, list[float | None]]:
        """Return each arm's returns, in the env's units. An unreported episode's is None."""
        with self._record.reading():
            if not self._is_in_the_record:
                return {arm: [] for arm in ARMS}
            outcomes = {arm: self._arms.all_outcomes(arm) for arm in ARMS}
        return {arm: [self._in_units(outcome) for outcome in outcomes[arm]] for arm in ARMS}

    def _in_units(self, outcome: float | None) -> float | None:
        if outcome is None:
            return None
        return self.spec.low if outcome == LOST else self._empty.tracks[0].in_units(outcome)

    def unfinished(self) -> list[str]:
        """Return the tickets of the unreported episodes, each arm's oldest first."""
        if not self._is_in_the_record:
            return []
        return [episode.ticket for episode in self._arms.episodes.unfinished()]

    def takes(self, ticket: str) -> bool:
        """Return whether `finish_episode` would accept a ticket."""
        if ticket.endswith(_AFTER):
            return not self.is_running
        return self._is_in_the_record and self._arms.episodes.find_unfinished(ticket) is not None

    def summary(self) -> dict[str, object]:
        """Return the share, the bounds and the counts, as JSON."""
        with self._record.reading():
            limits = self.limits()
            started = dict.fromkeys(ARMS, 0)
            if self._is_in_the_record:
                started = {arm: self._arms.get(arm).started for arm in ARMS}
            return {
                "candidate": self._store.candidate_fingerprint(self._start),
                "share": self.share(),
                "lower_bounds": {arm: lower for arm, (lower, _) in limits.items()},
                "upper_bounds": {arm: upper for arm, (_, upper) in limits.items()},
                "started": started,
                "unreported": len(self.unfinished()),
            }

    def to_state(self) -> dict[str, object]:
        """Return the settings and the episodes, from which `append_trial` can go on."""
        with self._record.reading():
            return dataclasses.asdict(self._settings) | self._stored.to_state()

    def _load_test(self) -> OnPolicyTest:
        """Return the stored test. While it runs, any loss that the gate remembers widens it too."""
        if not self._is_in_the_record:
            return self._empty
        test = self._stored.load()
        if not (self.spec.automatic and self.is_running):
            return test
        # A trial must stay readable after a report has broken the worst return.
        as_measured = replace(self.spec, worst_return=None)
        low, high = self._store.gate.widened(as_measured).seen or (0.0, 0.0)
        return test.covering(low, high, self._stored.counted_outcomes)

    def _share_under(self, test: OnPolicyTest) -> float:
        if self._arms.get(CANDIDATE).started >= test.max_episodes:
            return 0.0
        return min(self._settings.max_share, test.share)

    # Writing

    def start_episode(self) -> StartedEpisode:
        """Toss the coin for a new episode and store it. Call this in a transaction, if running."""
        test = self._load_test()
        if not self._stored.has_range_of(test):
            self._stored.save(test)
        arms = [self._arms.get(arm) for arm in ARMS]
        number = sum(arm.started for arm in arms)
        coin = _random.derive(self._settings.seed, "coin", number) / _SEED_RANGE
        episode = StartedEpisode(
            ticket=uuid.uuid4().hex,
            arm=CANDIDATE if coin < self._share_under(test) else INCUMBENT,
            number=number,
            waiting=sum(arm.started - arm.finished for arm in arms),
        )
        self._stored.start_episode(episode.arm, episode.ticket)
        return episode

    def finish_episode(self, ticket: str, report: EpisodeReport) -> None:
        """Store how an episode ended, and end the rollout if that settles the test.

        A return that no measured range can hold is committed first, and then raises.
        """
        violation = "" if report.value is None else reports.range_violation(report.value, self.spec)
        with self._record.transaction():
            arm = None
            if self._is_in_the_record:
                arm = self._stored.finish_episode(ticket, report.outcomes)
            was_running = self.is_running
            if arm is None and (was_running or not ticket.endswith(_AFTER)):
                raise ValueError(
                    "that episode is unknown or has been reported; record each assignment "
                    "exactly once"
                )
            if report.value is not None:
                reports.remember_if_outside(self._store.gate, report.value, self.spec)
            if arm is not None and report.group_values:
                self._stored.add_group_values(report.group_values)
            if was_running and violation:
                test = self._with_new_episodes(self._load_test(), ARMS)
                self._end(test, void=f"The trial was given up: {violation}.")
            elif was_running and arm is not None:
                self._update_test([arm], report.value)
        if violation:
            consequence = "; the candidate was withdrawn" if was_running else ""
            raise ValueError(f"{violation}. The episode has been recorded{consequence}")

    def abandon_all(self) -> None:
        """Count every unreported episode as lost."""
        with self._record.transaction():
            affected = set()
            for ticket in self.unfinished():
                affected.add(self._stored.finish_episode(ticket, self.lost_episode.outcomes))
            if self.is_running:
                self._update_test([arm for arm in ARMS if arm in affected])

    def cancel(self) -> None:
        """End the rollout with a refusal, if it is still running."""
        with self._record.transaction():
            if self.is_running:
                self._end(self._load_test(), cancelled=True)

    def _update_test(self, arms: Collection[str], value: float | None = None) -> None:
        """Bring the test up to date after episodes of these arms have ended, and act on it.

        Args:
            value: The return that was just reported. It widens a measured range at once, even if
                its episode must wait for an earlier one before it is counted.
        """
        due = [arm for arm in arms if self._is_due(arm)]
        if not (due or self.spec.automatic):
            return
        test = self._load_test()
        if value is not None:
            test = test.covering(value, value, self._stored.counted_outcomes)
        if not self._stored.has_range_of(test):
            due = list(ARMS)
        if not due:
            return
        test = self._with_new_episodes(test, due)
        if test.is_settled:
            self._end(test)
        else:
            self._stored.save(test)

    def _is_due(self, arm: str) -> bool:
        """Return whether enough episodes of an arm have finished to recompute its bounds."""
        state = self._arms.get(arm)
        no_more_will_start = arm == CANDIDATE and state.started >= self._settings.max_episodes
        may_wait = 0 if no_more_will_start else min(_GROWTH * state.counted, _MOST_UNCOUNTED)
        return state.finished > state.counted + may_wait

    def _with_new_episodes(self, test: OnPolicyTest, arms: Collection[str]) -> OnPolicyTest:
        """Return the test after the finished episodes of these arms that it has not had yet."""
        return test.update({arm: self._stored.uncounted_outcomes(arm) for arm in arms})

    def _end(self, test: OnPolicyTest, *, void: str = "", cancelled: bool = False) -> None:
        """Get the gate's verdict and apply it. The keywords are `OnPolicyTest.conclude`'s."""
        self._stored.save(test)
        candidate = self._record.policies.get(self._start.candidate)
        decision = test.conclude(
            self._store.gate, candidate, notes=[_NOTE], void=void, cancelled=cancelled
        )
        succession.apply_decision(
            self._store, decision, action="stage", candidate=candidate.fingerprint
        )
