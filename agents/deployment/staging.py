"""Staged rollout: slack above `rho_minus`, or a margin, pays for trying the candidate."""

import uuid
import warnings
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from safe_rl import _checks, _random
from safe_rl.agents.deployment import outcomes
from safe_rl.agents.deployment.outcomes import Signals
from safe_rl.agents.deployment.simulator import Simulator
from safe_rl.agents.deployment.trial_store import TrialStore
from safe_rl.data.returns import ReturnSpec
from safe_rl.gate import Decision, SafetyGate
from safe_rl.gate.record import Entry, Record
from safe_rl.gate.running_mean import LOST, SKIPPED
from safe_rl.gate.sequential import GroupValues, OnPolicyTest, normalised, outcomes_of, values_in
from safe_rl.gate.tracks import ARMS, CANDIDATE, INCUMBENT
from safe_rl.policies import Policy

RUNNING = "running"
PROMOTED = "promoted"
WITHDRAWN = "withdrawn"
_AFTER = "-after"  # ends the id of an episode that began after the verdict, and is not kept
_HELD_UP = 1000  # episodes behind an unfinished one that draw a warning
# The bounds cost far more than a report does, so they are recomputed only when an arm's episodes
# have grown by this share or this number. A stale bound is still valid.
_GROWTH = 0.03
_MOST_UNCOUNTED = 128
_NOTE = "The candidate ran these episodes itself, in a staged rollout."


@dataclass(frozen=True)
class Assignment:
    """One episode's policy, from `Trial.assign`.

    Attributes:
        id: Under which to record its return, from any process.
        arm: "incumbent" or "candidate".
        policy: What to run, to the episode's end.

    Examples:
        >>> import safe_rl as srl
        >>> policy = srl.baseline_policy("CartPole-v1")
        >>> trial = srl.SafeDeployment(policy, "CartPole-v1", rho_minus=10).stage(policy)
        >>> assignment = trial.assign()
        >>> assignment.arm, trial.record(assignment.id, 22)
        ('incumbent', 'running')
    """

    id: str
    arm: str
    policy: Policy


@dataclass(frozen=True)
class _Report:
    """How an episode ended.

    Attributes:
        value: Its return in the env's units, or None if the episode was lost.
        outcomes: Its normalised outcome for each constraint.
        group_values: What it has of the values that subgroups list.
    """

    value: float | None
    outcomes: list[float]
    group_values: GroupValues = frozenset()


class Host(Protocol):
    """What a trial needs of its deployment."""

    record: Record
    simulator: Simulator

    @property
    def gate(self) -> SafetyGate: ...

    @property
    def policy(self) -> Policy: ...

    def is_running(self, trial: Entry) -> bool: ...

    def has_trial(self, trial: Entry) -> bool: ...

    def was_promoted(self, trial: Entry) -> bool: ...

    def verdict_of(self, trial: Entry) -> Decision | None: ...

    def settle(self, action: str, candidate: Policy, decision: Decision) -> None: ...


class Trial:
    """A candidate on a share of the traffic. `SafeDeployment.stage` starts one.

    With probability 1−δ, the traffic's expected return is at least `rho_minus` whenever the share
    is above 0, and a promoted candidate's is too. Against "incumbent", both are at least the
    incumbent's less the margin. The same holds of every constraint. The candidate's own episodes
    carry no guarantee.

    Under a measured range, nothing is promoted before 300 episodes of the candidate. A return below
    that range widens it at once, and the share is worked out anew.

    Every assignment and return is committed to the deployment's record before the call returns.

    Args:
        owner: The deployment.
        entry: The entry of its record that began the trial.

    Examples:
        >>> import safe_rl as srl
        >>> old, new = (
        ...     srl.TabularPolicy.from_probs([[p, 0.5 - p, p, 0.5 - p]] * 16) for p in (0.05, 0.01)
        ... )
        >>> live = srl.SafeDeployment(old, "SafeRL/SimpleGridworld-v0", rho_minus=-9.5, seed=0)
        >>> live.stage(new).run(500), live.policy is new
        ('promoted', True)
    """

    def __init__(self, owner: Host, entry: Entry) -> None:
        self._owner = owner
        self._record = owner.record
        self._entry = entry
        self._settings = entry["settings"]
        self._spec = ReturnSpec(**self._settings["spec"])
        self._empty = OnPolicyTest.start(
            owner.gate,
            self._spec,
            delta=self._settings["delta"],
            max_episodes=self._settings["max_episodes"],
            paired=False,
            pivots=self._settings.get("pivots"),
        )
        # A trial that goes on from a portable file brings the values that it has seen.
        seen = frozenset((name, value) for name, value in self._settings.get("group_values", ()))
        self._empty = self._empty.having_seen(seen)
        self._store = TrialStore(self._record.database, entry["index"], self._empty)
        self._arms = self._store.arms
        self._lost = _Report(value=None, outcomes=[LOST] * len(self._empty.tracks))

    @property
    def incumbent(self) -> Policy:
        """The policy that ran when the trial began."""
        return self._record.policy(self._entry[INCUMBENT])

    @property
    def candidate(self) -> Policy:
        """The policy on trial."""
        return self._record.policy(self._entry[CANDIDATE])

    def summary(self) -> dict[str, object]:
        """Its share, its bounds and its counts, as `safe-rl status` shows them."""
        with self._record.reading():
            return {
                "candidate": self._record.fingerprint(self._entry[CANDIDATE]),
                "share": self.share,
                "lower_bounds": self.lower_bounds,
                "upper_bounds": self.upper_bounds,
                "started": {arm: self._arms[arm].started if self._is_kept else 0 for arm in ARMS},
                "unreported": len(self.unfinished),
            }

    def to_state(self) -> dict[str, object]:
        """What a portable file holds of a running trial."""
        with self._record.reading():
            return self._settings | self._store.to_state()

    @property
    def decision(self) -> Decision | None:
        """The verdict, once there is one."""
        return self._owner.verdict_of(self._entry)

    @property
    def status(self) -> str:
        """One of "running", "promoted" and "withdrawn"."""
        if self._is_running:
            return RUNNING
        return PROMOTED if self._owner.was_promoted(self._entry) else WITHDRAWN

    @property
    def _is_running(self) -> bool:
        return self._owner.is_running(self._entry)

    @property
    def _is_kept(self) -> bool:
        """Whether the record holds this trial. A copy that was restored may be older than it."""
        return self._owner.has_trial(self._entry)

    @property
    def lower_bounds(self) -> dict[str, float]:
        """Each arm's lower bound, in the env's units."""
        with self._record.reading():
            test = self._test()
        return {arm: test.limits_of_arm(arm)[0] for arm in ARMS}

    @property
    def upper_bounds(self) -> dict[str, float]:
        """Each arm's upper bound, in the env's units."""
        with self._record.reading():
            test = self._test()
        return {arm: test.limits_of_arm(arm)[1] for arm in ARMS}

    @property
    def returns(self) -> dict[str, list[float | None]]:
        """Each arm's returns in the order in which they were assigned; None if not yet reported."""

        def in_units(outcome: float | None) -> float | None:
            if outcome is None:
                return None
            return self._spec.low if outcome == LOST else self._empty.tracks[0].in_units(outcome)

        with self._record.reading():
            stored = {arm: self._arms.returns(arm) if self._is_kept else [] for arm in ARMS}
        return {arm: [in_units(outcome) for outcome in stored[arm]] for arm in ARMS}

    @property
    def unfinished(self) -> list[str]:
        """The ids of the episodes that have not been reported, each arm's oldest first."""
        return list(self._arms.open()) if self._is_kept else []

    @property
    def share(self) -> float:
        """The chance that the next episode goes to the candidate."""
        with self._record.reading():
            if not self._is_running:
                return float(self.status == PROMOTED)
            return self._share(self._test())

    def _share(self, test: OnPolicyTest) -> float:
        if self._arms[CANDIDATE].started >= test.max_episodes:
            return 0.0
        return min(self._settings["max_share"], test.share)

    def _test(self) -> OnPolicyTest:
        """Return the stored test. While it runs, losses that others have seen widen it too."""
        if not self._is_kept:
            return self._empty
        test = self._store.load()
        if not (self._spec.automatic and self._is_running):
            return test
        # A trial must stay readable after a report has broken the worst return.
        as_measured = replace(self._spec, worst_return=None)
        low, high = self._owner.gate.widened(as_measured).seen or (0.0, 0.0)
        return test.covering(low, high, self._store.history)

    def assign(self) -> Assignment:
        """Toss the coin for an episode that is about to start. Run its policy to the end."""
        return self._assign()[0]

    def _assign(self) -> tuple[Assignment, int]:
        """Return the assignment, and how many came before it."""
        ticket = uuid.uuid4().hex
        with self._record.transaction():
            if not self._is_running:
                policy = self._owner.policy
                promoted = self.status == PROMOTED and policy is self.candidate
                return Assignment(ticket + _AFTER, CANDIDATE if promoted else INCUMBENT, policy), 0
            test = self._test()
            if not self._store.holds_range_of(test):
                self._store.save(test)
            progress = [self._arms[arm] for arm in ARMS]
            number = sum(each.started for each in progress)
            coin = _random.derive(self._settings["seed"], "coin", number) / 2**62
            arm = CANDIDATE if coin < self._share(test) else INCUMBENT
            self._store.start(arm, ticket)
        waiting = sum(each.started - each.finished for each in progress)
        if waiting >= _HELD_UP and number % _HELD_UP == 0:
            _warn_of_unfinished(f"{waiting:,} episodes are")
        policy = self.candidate if arm == CANDIDATE else self.incumbent
        return Assignment(ticket, arm, policy), number

    def takes(self, ticket: str) -> bool:
        """Return whether `record` would accept an id.

        Args:
            ticket: The id of an assignment of this or another trial.
        """
        if str(ticket).endswith(_AFTER):
            return not self._is_running
        return self._is_kept and self._arms.is_open(str(ticket))

    def record(
        self, assignment: Assignment | str, outcome: ArrayLike, *, signals: Signals | None = None
    ) -> str:
        """Report an episode, exactly once, and return the status.

        A return below a declared `worst_return` is an error. It voids the bounds, so the candidate
        is withdrawn before the error is raised.

        Args:
            assignment: What `assign` gave, or its id.
            outcome: The episode's return, or the list of its rewards.
            signals: For constraints, each signal's sum or values, and what defines any subgroup.
        """
        value = outcomes.episode_return(outcome, self._spec)
        quantities = self._empty.quantities
        totals = [value, *outcomes.totals(quantities[1:], outcome, signals, self._spec)]
        found = [
            SKIPPED
            if total is None
            else float(normalised(quantity, quantity.outcome.of_total(np.array([total])))[0])
            for quantity, total in zip(quantities, totals, strict=True)
        ]
        values = outcomes.group_values(quantities, signals)
        return self._finish(assignment, _Report(value=value, outcomes=found, group_values=values))

    def _finish(self, assignment: Assignment | str, report: _Report) -> str:
        if not isinstance(assignment, Assignment | str):
            raise ValueError("pass an assignment, then its return or at least one reward")
        ticket = assignment.id if isinstance(assignment, Assignment) else assignment
        objection = "" if report.value is None else outcomes.objection(report.value, self._spec)
        with self._record.transaction():
            arm = self._store.finish(ticket, report.outcomes) if self._is_kept else None
            running = self._is_running
            if arm is None and (running or not ticket.endswith(_AFTER)):
                raise ValueError(
                    "that episode is unknown or has been reported; record each assignment "
                    "exactly once"
                )
            if report.value is not None:
                outcomes.remember_if_outside(self._owner.gate, report.value, self._spec)
            if arm is not None and report.group_values:
                self._store.add_group_values(report.group_values)
            if running and objection:
                test = self._counted(self._test(), ARMS)
                self._end(test, void=f"The trial was given up: {objection}.")
            elif running and arm is not None:
                self._update([arm], report.value)
        if objection:
            consequence = "; the candidate was withdrawn" if running else ""
            raise ValueError(f"{objection}. The episode has been recorded{consequence}")
        return self.status

    def abandon(self, assignment: Assignment | str | None = None) -> str:
        """Count a lost episode as the worst in every respect, since dropping it would be biased.

        In the incumbent's upper bound it counts as the best.

        Args:
            assignment: What `assign` gave, or its id; by default every unfinished episode.

        Returns:
            The status.
        """
        if assignment is not None:
            return self._finish(assignment, self._lost)
        with self._record.transaction():
            closed = {self._store.finish(ticket, self._lost.outcomes) for ticket in self.unfinished}
            if self._is_running:
                self._update([arm for arm in ARMS if arm in closed])
        return self.status

    def cancel(self) -> None:
        """Withdraw the candidate now."""
        with self._record.transaction():
            if self._is_running:
                self._end(self._test(), cancelled=True)

    def run(self, episodes: int) -> str:
        """Play episodes in the deployment's env, one by one, and return the status.

        An episode that the env fails in is abandoned, and its error is raised.

        Args:
            episodes: The most to play.
        """
        episodes = _checks.count("episodes", episodes)
        simulator = self._owner.simulator
        simulator.source(self.candidate)  # raises if there is no env, before any episode is lost
        if self._is_running and self.unfinished:
            _warn_of_unfinished("These episodes will be")
        # A return below the worst must reach `_finish`, and not be lost in an error of the env's.
        spec = replace(self._spec, worst_return=None)
        for _ in range(episodes):
            if not self._is_running:
                break
            assignment, number = self._assign()
            seed = _random.derive(self._settings["seed"], "run", number)
            report = self._lost
            try:
                played = simulator.play(assignment.policy, 1, seed, spec, n_jobs=None)
                report = _Report(
                    value=outcomes.episode_return(played.returns[0], self._spec),
                    outcomes=outcomes_of(self._empty.quantities, played)[0].tolist(),
                    group_values=values_in(self._empty.quantities, played),
                )
            finally:
                self._finish(assignment, report)
        return self.status

    def _update(self, arms: Collection[str], value: float | None = None) -> None:
        """Bring the test up to date after episodes of these arms have ended, and act on it.

        Args:
            value: The return that was just reported. It widens a measured range at once, even if
                its episode must wait for an earlier one before it is counted.
        """
        due = [arm for arm in arms if self._is_due(arm)]
        if not (due or self._spec.automatic):
            return
        test = self._test()
        if value is not None:
            test = test.covering(value, value, self._store.history)
        if not self._store.holds_range_of(test):
            due = list(ARMS)
        if not due:
            return
        test = self._counted(test, due)
        if test.is_settled:
            self._end(test)
        else:
            self._store.save(test)

    def _is_due(self, arm: str) -> bool:
        """Return whether enough episodes of an arm have finished to recompute its bounds."""
        progress = self._arms[arm]
        all_started = arm == CANDIDATE and progress.started >= self._empty.max_episodes
        spare = 0 if all_started else min(_GROWTH * progress.counted, _MOST_UNCOUNTED)
        return progress.finished > progress.counted + spare

    def _counted(self, test: OnPolicyTest, arms: Collection[str]) -> OnPolicyTest:
        """Return the test after the finished episodes of these arms that it has not had yet."""
        new = {}
        for arm in arms:
            progress = self._arms[arm]
            new[arm] = self._store.outcomes(arm, progress.counted, progress.finished)
        return test.update(new)

    def _end(self, test: OnPolicyTest, *, void: str = "", cancelled: bool = False) -> None:
        self._store.save(test)
        decision = test.conclude(
            self._owner.gate, self.candidate, notes=[_NOTE], void=void, cancelled=cancelled
        )
        self._owner.settle("stage", self.candidate, decision)


def _warn_of_unfinished(subject: str) -> None:
    warnings.warn(
        f"{subject} held up by one that began earlier and has not been reported; record it, or if "
        "it is lost, pass its id from trial.unfinished to trial.abandon",
        stacklevel=3,
    )
