"""Staged rollout: the incumbent's slack above `rho_minus` pays for trying the candidate."""

import uuid
import warnings
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from safe_rl import _checks, _random
from safe_rl.agents.arms import ARMS, CANDIDATE, INCUMBENT, Arm, Arms
from safe_rl.data.episodes import Episodes, outside
from safe_rl.gate import Decision, SafetyGate
from safe_rl.gate.decision import LOOKS_WORSE, TOO_LITTLE_EVIDENCE
from safe_rl.gate.record import Entry, Record
from safe_rl.policies import Policy
from safe_rl.results import Bound, Clipping
from safe_rl.returns import ReturnSpec

RUNNING, PROMOTED, WITHDRAWN = "running", "promoted", "withdrawn"
_NOTE = "The candidate ran these episodes itself, in a staged rollout."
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


class Host(Protocol):
    """What a trial needs of its deployment."""

    gate: SafetyGate
    _record: Record

    @property
    def policy(self) -> Policy: ...

    def _verdict_of(self, trial: int) -> Decision | None: ...

    def _settle(self, action: str, candidate: Policy, decision: Decision) -> None: ...

    def _env(self) -> object: ...

    def _play(self, policy: Policy, episodes: int, seed: int, spec: ReturnSpec) -> Episodes: ...


class Trial:
    """A candidate on a share of the traffic. `SafeDeployment.stage` starts one.

    With probability 1−δ, the traffic's expected return is at least `rho_minus` whenever the share
    is above 0, and a promoted candidate's is too. The candidate's own episodes carry no guarantee.
    Every assignment and return is committed to the deployment's record before the call returns.

    Args:
        owner: The deployment.
        entry: The entry of its record that began the trial.

    Attributes:
        incumbent: The policy that ran when the trial began.
        candidate: The policy on trial.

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
        self.incumbent, self.candidate = (self._record.policy(entry[name]) for name in ARMS)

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
    def returns(self) -> dict[str, list[float | None]]:
        """Each arm's returns in the order in which they were assigned; None if not yet reported."""
        return {
            name: [x if x is None else self._in_units(x) for x in self._arms.returns(name)]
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
        old, new = (self._in_units(arm.lower) for arm in (incumbent, candidate))
        return min(safe_share(old, new, self._owner.gate.threshold), self._settings["max_share"])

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
                return Assignment(ticket, name, policy), number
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
        if not isinstance(assignment, Assignment | str) or not np.size(outcome):
            raise ValueError("pass an assignment, then its return or at least one reward")
        ticket = assignment.id if isinstance(assignment, Assignment) else assignment
        value = _normalised(np.asarray(outcome, dtype=float), self._spec)
        with self._record.transaction():
            name = self._arms.finish(ticket, value)
            if self.status == RUNNING:
                if name is None:
                    raise ValueError(
                        "that episode is not open; record each assignment exactly once"
                    )
                self._update(name)
        return self.status

    def abandon(self, assignment: Assignment | str | None = None) -> str:
        """Count a lost episode as the worst return, since dropping it would be biased.

        Args:
            assignment: What `assign` gave, or its id; by default every unfinished episode.

        Returns:
            The status.
        """
        if assignment is not None:
            return self.record(assignment, self._spec.low)
        with self._record.transaction():
            names = {self._arms.finish(ticket, 0.0) for ticket in self.unfinished}
            for name in ARMS if self.status == RUNNING else ():
                if name in names:
                    self._update(name)
        return self.status

    def cancel(self) -> None:
        """Withdraw the candidate now."""
        with self._record.transaction():
            if self.status == RUNNING:
                self._end(self._arms[CANDIDATE], TOO_LITTLE_EVIDENCE)

    def run(self, episodes: int) -> str:
        """Play episodes in the deployment's env, one by one, and return the status.

        An episode that the env fails in counts as the worst return, and its error is raised.

        Args:
            episodes: The most to play.
        """
        episodes = _checks.count("episodes", episodes)
        self._owner._env()
        if self.status == RUNNING and self.unfinished:
            _warn_of_unfinished("These episodes will be")
        for _ in range(episodes):
            if self.status != RUNNING:
                break
            assignment, number = self._assign()
            seed, outcome = _random.derive(self._settings["seed"], "run", number), self._spec.low
            try:
                outcome = self._owner._play(assignment.policy, 1, seed, self._spec).returns[0]
            finally:
                self.record(assignment, outcome)
        return self.status

    @property
    def _delta(self) -> float:
        """Of each bound. The share rests on two of them."""
        return self._settings["delta"] / 2

    def _update(self, name: str) -> None:
        budget, threshold = self._settings["max_episodes"], self._owner.gate.threshold
        all_in = name == CANDIDATE and self._arms[name].started >= budget
        arm = self._arms.recount(name, self._delta, force=all_in)
        if name != CANDIDATE or not arm.counted:
            return
        if self._in_units(arm.upper) < threshold:
            self._end(arm, LOOKS_WORSE)
        elif self._in_units(arm.lower) >= threshold or arm.counted >= budget:
            self._end(arm, TOO_LITTLE_EVIDENCE)

    def _end(self, arm: Arm, reason_to_refuse: str) -> None:
        mean = self._in_units(arm.total / max(arm.counted, 1))
        bound = Bound(
            lower=self._in_units(arm.lower),
            estimate=mean,
            weighted_estimate=mean,
            exact=True,
            delta=self._delta,
            estimator="on-policy",
            method="betting",
            episodes=arm.counted,
            effective_sample_size=float(arm.counted),
            mean_weight=1.0,
            notes=(_NOTE,),
            clipping=self._clipping(arm) if self._spec.clip else None,
        )
        decision = self._owner.gate.conclude(self.candidate, bound, reason_to_refuse)
        self._owner._settle("stage", self.candidate, decision)

    def _clipping(self, arm: Arm) -> Clipping:
        spec, raw = self._spec, self._in_units((arm.total + arm.excess) / max(arm.counted, 1))
        return Clipping(spec.low, spec.high, arm.below, arm.above, spec.automatic, raw)


def _normalised(values: np.ndarray, spec: ReturnSpec) -> float:
    """A return, or an episode's rewards, as a checked number in [0, 1], or beyond it if clipped."""
    if values.ndim == 1:
        values = values[: spec.horizon]
        if outside(values, *spec.step_limits).any():
            raise ValueError(f"a reward is NaN or outside {spec.step_limits}; fix the env or spec")
        values = np.asarray(values @ spec.discounts[: len(values)])
    if spec.clip and not values.ndim and np.isfinite(values):
        return float(spec.normalise(values))
    if values.ndim or outside(values, spec.low, spec.high):
        raise ValueError(f"the return {values} is outside {spec.return_range}; fix the env or spec")
    return float(np.clip(spec.normalise(values), 0, 1))


def _warn_of_unfinished(subject: str) -> None:
    warnings.warn(
        f"{subject} held up by one that began earlier and has not been reported; record it, or if "
        "it is lost, pass its id from trial.unfinished to trial.abandon",
        stacklevel=3,
    )
