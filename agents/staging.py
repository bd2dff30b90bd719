"""Staged rollout: slack above `rho_minus`, or a margin, pays for trying the candidate."""

import uuid
import warnings
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from safe_rl import _checks, _random
from safe_rl.agents.arms import ARMS, CANDIDATE, INCUMBENT, LOST, Arms
from safe_rl.agents.outcomes import Signals, normalised, totals
from safe_rl.agents.tracks import Track
from safe_rl.data.episodes import Episodes
from safe_rl.gate import Decision, SafetyGate
from safe_rl.gate.check import LOOKS_WORSE, TOO_LITTLE_EVIDENCE, judge
from safe_rl.gate.record import Entry, Record
from safe_rl.policies import Policy
from safe_rl.returns import ReturnSpec

RUNNING, PROMOTED, WITHDRAWN = "running", "promoted", "withdrawn"
_AFTER = "-after"  # ends the id of an episode that began after the verdict, and is not kept
_HELD_UP = 1000  # episodes behind an unfinished one that draw a warning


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


class Host(Protocol):
    """What a trial needs of its deployment."""

    gate: SafetyGate
    _record: Record

    @property
    def policy(self) -> Policy: ...

    def _verdict_of(self, trial: int) -> Decision | None: ...

    def _settle(self, action: str, candidate: Policy, decision: Decision) -> None: ...

    def _check_env(self, policy: Policy) -> None: ...

    def _play(self, policy: Policy, episodes: int, seed: int, spec: ReturnSpec) -> Episodes: ...


class Trial:
    """A candidate on a share of the traffic. `SafeDeployment.stage` starts one.

    With probability 1−δ, the traffic's expected return is at least `rho_minus` whenever the share
    is above 0, and a promoted candidate's is too. Against "incumbent", both are at least the
    incumbent's less the margin. The same holds of every constraint. The candidate's own episodes
    carry no guarantee.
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
        self._owner, self._record, self._entry = owner, owner._record, entry
        self._settings, self._spec = entry["settings"], ReturnSpec(**entry["settings"]["spec"])
        pairs = zip(owner.gate._demands, self._settings.get("pivots", [None]), strict=True)
        self._tracks = [
            Track(
                each,
                each.quantity(self._spec, pivot),
                Arms(self._record.database, entry["index"], at),
            )
            for at, (each, pivot) in enumerate(pairs)
        ]
        self._arms = self._tracks[0].arms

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
        return {
            "candidate": self._record.fingerprint(self._entry[CANDIDATE]),
            "share": self.share,
            "lower_bounds": self.lower_bounds,
            "upper_bounds": self.upper_bounds,
            "started": {name: self._arms[name].started for name in ARMS},
            "unreported": len(self.unfinished),
        }

    def to_state(self) -> dict[str, object]:
        """What a portable file holds of a running trial."""
        with self._record.reading():
            others = [track.arms.to_state() for track in self._tracks[1:]]
            return self._settings | self._arms.to_state() | {"others": others}

    @property
    def decision(self) -> Decision | None:
        """The verdict, once there is one."""
        return self._owner._verdict_of(self._entry["index"])

    @property
    def status(self) -> str:
        """One of "running", "promoted" and "withdrawn"."""
        decision = self.decision
        return RUNNING if decision is None else PROMOTED if decision else WITHDRAWN

    @property
    def lower_bounds(self) -> dict[str, float]:
        """Each arm's lower bound, in the env's units."""
        return {name: self._in_units(self._arms[name].lower) for name in ARMS}

    @property
    def upper_bounds(self) -> dict[str, float]:
        """Each arm's upper bound, in the env's units."""
        return {name: self._in_units(self._arms[name].upper) for name in ARMS}

    @property
    def returns(self) -> dict[str, list[float | None]]:
        """Each arm's returns in the order in which they were assigned; None if not yet reported."""
        return {
            name: [
                x if x is None else self._in_units(0 if x == LOST else x)
                for x in self._arms.returns(name)
            ]
            for name in ARMS
        }

    @property
    def unfinished(self) -> list[str]:
        """The ids of the episodes that have not been reported, each arm's oldest first."""
        return list(self._arms.open())

    @property
    def share(self) -> float:
        """The chance that the next episode goes to the candidate."""
        if (status := self.status) != RUNNING:
            return float(status == PROMOTED)
        return self._share()

    def _share(self) -> float:
        if self._arms[CANDIDATE].started >= self._settings["max_episodes"]:
            return 0.0
        return min(self._settings["max_share"], *(track.share for track in self._tracks))

    def _in_units(self, value: float) -> float:
        return self._tracks[0].in_units(value)

    def assign(self) -> Assignment:
        """Toss the coin for an episode that is about to start. Run its policy to the end."""
        return self._assign()[0]

    def _assign(self) -> tuple[Assignment, int]:
        """The assignment, and how many came before it."""
        ticket = uuid.uuid4().hex
        with self._record.transaction():
            arms = {name: self._arms[name] for name in ARMS}
            number = sum(arm.started for arm in arms.values())
            if self.status != RUNNING:
                policy = self._owner.policy
                name = CANDIDATE if policy is self.candidate else INCUMBENT
                return Assignment(ticket + _AFTER, name, policy), number
            coin = _random.derive(self._settings["seed"], "coin", number) / 2**62
            name = CANDIDATE if coin < self._share() else INCUMBENT
            for track in self._tracks:
                track.arms.start(name, ticket)
        waiting = sum(arm.started - arm.finished for arm in arms.values())
        if waiting >= _HELD_UP and number % _HELD_UP == 0:
            _warn_of_unfinished(f"{waiting:,} episodes are")
        policy = self.candidate if name == CANDIDATE else self.incumbent
        return Assignment(ticket, name, policy), number

    def record(
        self, assignment: Assignment | str, outcome: ArrayLike, *, signals: Signals | None = None
    ) -> str:
        """Report an episode, exactly once, and return the status.

        Args:
            assignment: What `assign` gave, or its id.
            outcome: The episode's return, or the list of its rewards.
            signals: For constraints, each signal's sum or values, and what defines any subgroup.
        """
        value, others = normalised(outcome, self._spec), self._tracks[1:]
        found = totals([track.quantity for track in others], outcome, signals, self._spec)
        return self._finish(assignment, [value, *map(Track.value, others, found)])

    def _close(self, ticket: str, values: list[float] | None) -> str | None:
        """The episode's arm, if it was open. Without values it is lost."""
        pairs = zip(self._tracks, values or [LOST] * len(self._tracks), strict=True)
        return {track.arms.finish(ticket, value) for track, value in pairs}.pop()

    def _takes(self, ticket: object) -> bool:
        if str(ticket).endswith(_AFTER):
            return self.status != RUNNING
        return self._arms.is_open(str(ticket))

    def _finish(self, assignment: Assignment | str, values: list[float] | None) -> str:
        if not isinstance(assignment, Assignment | str):
            raise ValueError("pass an assignment, then its return or at least one reward")
        ticket = assignment.id if isinstance(assignment, Assignment) else assignment
        with self._record.transaction():
            name, running = self._close(ticket, values), self.status == RUNNING
            if name is None and (running or not ticket.endswith(_AFTER)):
                raise ValueError(
                    "that episode is unknown or has been reported; record each assignment "
                    "exactly once"
                )
            if name and running:
                self._update({name})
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
            return self._finish(assignment, None)
        with self._record.transaction():
            names = {self._close(ticket, None) for ticket in self.unfinished}
            if self.status == RUNNING:
                self._update(names)
        return self.status

    def cancel(self) -> None:
        """Withdraw the candidate now."""
        with self._record.transaction():
            if self.status == RUNNING:
                self._end()

    def run(self, episodes: int) -> str:
        """Play episodes in the deployment's env, one by one, and return the status.

        An episode that the env fails in is abandoned, and its error is raised.

        Args:
            episodes: The most to play.
        """
        episodes = _checks.count("episodes", episodes)
        self._owner._check_env(self.candidate)
        if self.status == RUNNING and self.unfinished:
            _warn_of_unfinished("These episodes will be")
        for _ in range(episodes):
            if self.status != RUNNING:
                break
            assignment, number = self._assign()
            seed, values = _random.derive(self._settings["seed"], "run", number), None
            try:
                played = self._owner._play(assignment.policy, 1, seed, self._spec)
                others = [track.of(played) for track in self._tracks[1:]]
                values = [normalised(played.returns[0], self._spec), *others]
            finally:
                self._finish(assignment, values)
        return self.status

    @property
    def _delta(self) -> float:
        """Of each bound. The share rests on two of them for each constraint."""
        return self._settings["delta"] / (2 * len(self._tracks))

    def _update(self, names: set[str | None]) -> None:
        budget = self._settings["max_episodes"]
        for name in (name for name in ARMS if name in names):
            all_in = name == CANDIDATE and self._arms[name].started >= budget
            for track in self._tracks:
                track.arms.recount(name, self._delta, force=all_in)
        if not (counted := self._arms[CANDIDATE].counted):
            return
        lower, upper = np.array([np.subtract(t.limits, t.demand.floor) for t in self._tracks]).T
        if (upper < 0).any() or (lower >= 0).all() or counted >= budget:
            self._end()

    def _end(self) -> None:
        checks = (
            judge(
                track.demand,
                track.bound(self._delta),
                self._spec if at else None,
                LOOKS_WORSE if track.limits[1] < track.demand.floor else TOO_LITTLE_EVIDENCE,
            )
            for at, track in enumerate(self._tracks)
        )
        decision = self._owner.gate._conclude(self.candidate, tuple(checks))
        self._owner._settle("stage", self.candidate, decision)


def _warn_of_unfinished(subject: str) -> None:
    warnings.warn(
        f"{subject} held up by one that began earlier and has not been reported; record it, or if "
        "it is lost, pass its id from trial.unfinished to trial.abandon",
        stacklevel=3,
    )
