"""Staged rollout: slack above `rho_minus`, or a margin, pays for trying the candidate."""

import uuid
import warnings
from dataclasses import dataclass
from typing import Protocol

from numpy.typing import ArrayLike

from safe_rl import _checks, _random
from safe_rl.agents.arms import ARMS, CANDIDATE, INCUMBENT, LOST, Arm, Arms
from safe_rl.agents.outcomes import normalised
from safe_rl.data.episodes import Episodes
from safe_rl.gate import Decision, SafetyGate
from safe_rl.gate.decision import LOOKS_WORSE, TOO_LITTLE_EVIDENCE
from safe_rl.gate.record import Entry, Record
from safe_rl.policies import Policy
from safe_rl.results import Bound, Clipping
from safe_rl.returns import ReturnSpec

RUNNING, PROMOTED, WITHDRAWN = "running", "promoted", "withdrawn"
_NOTE = "The candidate ran these episodes itself, in a staged rollout."
_AFTER = "-after"  # ends the id of an episode that began after the verdict, and is not kept
_EVEN = 0.5  # against "incumbent" both bounds matter, so neither side should go short of episodes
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


def safe_share(incumbent: float, candidate: float, rho_minus: float) -> float:
    """The largest ε with (1 − ε)·incumbent + ε·candidate ≥ ρ₋, for two lower bounds."""
    if incumbent < rho_minus:
        return 0.0
    return 1.0 if candidate >= rho_minus else (incumbent - rho_minus) / (incumbent - candidate)


def affordable_share(incumbent: float, candidate: float, margin: float) -> float:
    """The largest ε with ε·(incumbent − candidate) ≤ margin, for an upper and a lower bound."""
    return margin / max(incumbent - candidate, margin)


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
    incumbent's less the margin. The candidate's own episodes carry no guarantee.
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
        self._arms = Arms(self._record.database, entry["index"])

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
            return self._settings | self._arms.to_state()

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
        return self._share(self._arms[INCUMBENT], self._arms[CANDIDATE])

    def _share(self, incumbent: Arm, candidate: Arm) -> float:
        if candidate.started >= self._settings["max_episodes"]:
            return 0.0
        gate, new = self._owner.gate, self._in_units(candidate.lower)
        if gate.relative:
            share = min(
                affordable_share(self._in_units(incumbent.upper), new, -gate.threshold), _EVEN
            )
        else:
            share = safe_share(self._in_units(incumbent.lower), new, gate.threshold)
        return min(share, self._settings["max_share"])

    def _in_units(self, value: float) -> float:
        return self._spec.low + value * self._spec.span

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
            name = CANDIDATE if coin < self._share(*arms.values()) else INCUMBENT
            self._arms.start(name, ticket)
        waiting = sum(arm.started - arm.finished for arm in arms.values())
        if waiting >= _HELD_UP and number % _HELD_UP == 0:
            _warn_of_unfinished(f"{waiting:,} episodes are")
        policy = self.candidate if name == CANDIDATE else self.incumbent
        return Assignment(ticket, name, policy), number

    def record(self, assignment: Assignment | str, outcome: ArrayLike) -> str:
        """Report an episode, exactly once, and return the status.

        Args:
            assignment: What `assign` gave, or its id.
            outcome: The episode's return, or the list of its rewards.
        """
        return self._finish(assignment, normalised(outcome, self._spec))

    def _takes(self, ticket: object) -> bool:
        if str(ticket).endswith(_AFTER):
            return self.status != RUNNING
        return self._arms.is_open(str(ticket))

    def _finish(self, assignment: Assignment | str, value: float) -> str:
        if not isinstance(assignment, Assignment | str):
            raise ValueError("pass an assignment, then its return or at least one reward")
        ticket = assignment.id if isinstance(assignment, Assignment) else assignment
        with self._record.transaction():
            name, running = self._arms.finish(ticket, value), self.status == RUNNING
            if name is None and (running or not ticket.endswith(_AFTER)):
                raise ValueError(
                    "that episode is unknown or has been reported; record each assignment "
                    "exactly once"
                )
            if name and running:
                self._update({name})
        return self.status

    def abandon(self, assignment: Assignment | str | None = None) -> str:
        """Count a lost episode as the worst return, since dropping it would be biased.

        In the incumbent's upper bound it counts as the best.

        Args:
            assignment: What `assign` gave, or its id; by default every unfinished episode.

        Returns:
            The status.
        """
        if assignment is not None:
            return self._finish(assignment, LOST)
        with self._record.transaction():
            names = {self._arms.finish(ticket, LOST) for ticket in self.unfinished}
            if self.status == RUNNING:
                self._update(names)
        return self.status

    def cancel(self) -> None:
        """Withdraw the candidate now."""
        with self._record.transaction():
            if self.status == RUNNING:
                self._end(TOO_LITTLE_EVIDENCE)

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
            seed, value = _random.derive(self._settings["seed"], "run", number), LOST
            try:
                played = self._owner._play(assignment.policy, 1, seed, self._spec)
                value = normalised(played.returns[0], self._spec)
            finally:
                self._finish(assignment, value)
        return self.status

    @property
    def _delta(self) -> float:
        """Of each bound. The share rests on two of them."""
        return self._settings["delta"] / 2

    def _update(self, names: set[str | None]) -> None:
        budget, gate = self._settings["max_episodes"], self._owner.gate
        for name in (name for name in ARMS if name in names):
            all_in = name == CANDIDATE and self._arms[name].started >= budget
            self._arms.recount(name, self._delta, force=all_in)
        new = self._arms[CANDIDATE]
        if not new.counted:
            return
        lower, upper = self._limits(new, self._arms[INCUMBENT])
        if upper < gate.threshold:
            self._end(LOOKS_WORSE)
        elif lower >= gate.threshold or new.counted >= budget:
            self._end(TOO_LITTLE_EVIDENCE)

    def _limits(self, new: Arm, old: Arm) -> tuple[float, float]:
        """The bounds on what must reach the threshold: the candidate's return, or its gain."""
        if not self._owner.gate.relative:
            return self._in_units(new.lower), self._in_units(new.upper)
        return (new.lower - old.upper) * self._spec.span, (new.upper - old.lower) * self._spec.span

    def _end(self, reason_to_refuse: str) -> None:
        gate, spec, new, old = self._owner.gate, self._spec, *(self._arms[n] for n in ARMS[::-1])
        arms, clipping = (new, old) if gate.relative else (new,), None

        def estimate(*, clipped: bool) -> float:
            sums = [(arm.total + (0 if clipped else arm.excess), arm.counted) for arm in arms]
            first, *rest = (self._in_units(total / max(count, 1)) for total, count in sums)
            return first - sum(rest)

        if spec.clip:
            counts = sum(arm.below for arm in arms), sum(arm.above for arm in arms)
            clipping = Clipping(
                spec.low, spec.high, *counts, spec.automatic, estimate(clipped=False)
            )
        figures = (self._limits(new, old)[0], estimate(clipped=True), new.counted)
        bound = Bound.on_policy(
            *figures, self._delta * len(arms), gate.relative, (_NOTE,), clipping
        )
        self._owner._settle(
            "stage", self.candidate, gate.conclude(self.candidate, bound, reason_to_refuse)
        )


def _warn_of_unfinished(subject: str) -> None:
    warnings.warn(
        f"{subject} held up by one that began earlier and has not been reported; record it, or if "
        "it is lost, pass its id from trial.unfinished to trial.abandon",
        stacklevel=3,
    )
