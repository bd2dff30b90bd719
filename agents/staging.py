"""Staged rollout: the incumbent's slack above `rho_minus` pays for trying the candidate."""

import uuid
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from safe_rl import _checks, _random, diagnosis
from safe_rl.bounds.betting import betting
from safe_rl.data.episodes import outside
from safe_rl.evaluation import Bound
from safe_rl.policies import Policy
from safe_rl.returns import ReturnSpec

if TYPE_CHECKING:
    from safe_rl.agents.deployment import SafeDeployment

INCUMBENT, CANDIDATE = "incumbent", "candidate"
RUNNING, PROMOTED, WITHDRAWN = "running", "promoted", "withdrawn"
_GROWTH = 1.03  # bounds are recomputed as the data grows by this factor; a stale one is still valid
_NOTE = "The candidate ran these episodes itself, in a staged rollout."


@dataclass(frozen=True)
class Assignment:
    """One episode's policy, and the `id` under which to record its return."""

    id: str
    arm: str
    policy: Policy


def safe_share(incumbent: float, candidate: float, rho_minus: float) -> float:
    """The largest ε with (1 − ε)·incumbent + ε·candidate ≥ ρ₋, for two lower bounds."""
    if incumbent < rho_minus:
        return 0.0
    return 1.0 if candidate >= rho_minus else (incumbent - rho_minus) / (incumbent - candidate)


@dataclass
class _Arm:
    """One policy's normalised returns in the order in which they started; None while running."""

    returns: list[float | None]
    finished: int = 0  # up to the first unfinished one: finishing order would favour short episodes
    counted: int = 0
    lower: float = 0.0
    upper: float = 1.0

    def refresh(self, delta: float, force: bool) -> None:
        while self.finished < len(self.returns) and self.returns[self.finished] is not None:
            self.finished += 1
        if self.finished > self.counted * (1 if force else _GROWTH):
            x = np.array(self.returns[: self.finished])
            self.counted, self.lower, self.upper = (
                len(x),
                betting(x, delta),
                1 - betting(1 - x, delta),
            )


class Trial:
    """A candidate on a share of the traffic. `SafeDeployment.stage` starts one.

    With probability 1−δ, the traffic's expected return is at least `rho_minus` whenever the share
    is above 0, and a promoted candidate's is too. The candidate's own episodes carry no guarantee.

    Attributes:
        status: "running", "promoted" or "withdrawn".
        decision: The verdict, once there is one.
    """

    def __init__(self, owner: "SafeDeployment", candidate: Policy, state: dict[str, Any]) -> None:
        self._owner, self.incumbent, self.candidate = owner, owner.policy, candidate
        self._spec, self._settings = ReturnSpec(**state["spec"]), state
        self._arms = {
            arm: _Arm(**state["arms"].get(arm, {"returns": []})) for arm in (INCUMBENT, CANDIDATE)
        }
        self._open: dict[str, Any] = dict(state["open"])
        self.status, self.decision = RUNNING, None

    def to_state(self) -> dict[str, Any]:
        """What a deployment saves of a running trial."""
        arms = {name: vars(arm) for name, arm in self._arms.items()}
        return self._settings | {"arms": arms, "open": self._open}

    @property
    def lower_bounds(self) -> dict[str, float]:
        """Each arm's lower bound, in the env's units."""
        return {
            name: self._spec.low + arm.lower * self._spec.span for name, arm in self._arms.items()
        }

    @property
    def share(self) -> float:
        """The chance that the next episode goes to the candidate."""
        if self.status != RUNNING:
            return float(self.status == PROMOTED)
        if len(self._arms[CANDIDATE].returns) >= self._settings["max_episodes"]:
            return 0.0
        bounds = self.lower_bounds
        safe = safe_share(bounds[INCUMBENT], bounds[CANDIDATE], self._owner.gate.threshold)
        return min(safe, self._settings["max_share"])

    def assign(self) -> Assignment:
        """Toss the coin for an episode that is about to start. Run its policy to the end."""
        with self._owner._lock:
            ticket = uuid.uuid4().hex
            if self.status != RUNNING:
                policy = self._owner.policy
                return Assignment(
                    ticket, CANDIDATE if policy is self.candidate else INCUMBENT, policy
                )
            started = sum(len(arm.returns) for arm in self._arms.values())
            coin = _random.derive(self._settings["seed"], "coin", started) / 2**62
            name = CANDIDATE if coin < self.share else INCUMBENT
            self._open[ticket] = [name, len(self._arms[name].returns)]
            self._arms[name].returns.append(None)
            return Assignment(ticket, name, self.candidate if name == CANDIDATE else self.incumbent)

    def record(self, assignment: Assignment | str, outcome: Any) -> str:
        """Report an episode's return, or the list of its rewards. Returns the status."""
        if not isinstance(assignment, Assignment | str) or not np.size(outcome):
            raise ValueError("pass an assignment, then its return or at least one reward")
        spec, values = self._spec, np.asarray(outcome, dtype=float)
        if values.ndim == 1:
            values = values[: spec.horizon]
            if outside(values, *spec.reward_range).any():
                raise ValueError(
                    f"a reward is NaN or outside {spec.reward_range}; fix the env or spec"
                )
            values = np.asarray(values @ spec.discounts[: len(values)])
        if values.ndim or outside(values, spec.low, spec.high):
            raise ValueError(
                f"the return {values} is outside {spec.return_range}; fix the env or spec"
            )
        ticket = assignment.id if isinstance(assignment, Assignment) else assignment
        with self._owner._lock:
            if self.status == RUNNING:
                if ticket not in self._open:
                    raise ValueError(
                        "that episode is not open; record each assignment exactly once"
                    )
                name, position = self._open.pop(ticket)
                self._arms[name].returns[position] = float(np.clip(spec.normalise(values), 0, 1))
                self._update(name)
            return self.status

    def abandon(self, assignment: Assignment | str | None = None) -> str:
        """Count a lost episode, or all open ones, as the worst return: dropping would be biased."""
        with self._owner._lock:
            for ticket in list(self._open) if assignment is None else [assignment]:
                self.record(ticket, self._spec.low)
            return self.status

    def cancel(self) -> None:
        """Withdraw the candidate now."""
        with self._owner._lock:
            if self.status == RUNNING:
                self._end(diagnosis.TOO_LITTLE_EVIDENCE)

    def run(self, episodes: int) -> str:
        """Play up to that many episodes in the deployment's env, one by one. Returns the status."""
        for _ in range(_checks.count("episodes", episodes)):
            if self.status != RUNNING:
                break
            assignment = self.assign()
            self.record(assignment, self._owner._collect(assignment.policy, 1).returns[0])
        return self.status

    def _update(self, name: str) -> None:
        arm, budget = self._arms[name], self._settings["max_episodes"]
        counted, all_in = arm.counted, name == CANDIDATE and len(arm.returns) >= budget
        arm.refresh(self._settings["delta"] / 2, all_in)
        threshold = self._owner.gate.threshold
        if name == CANDIDATE and arm.counted > counted:
            if arm.upper < self._spec.normalise(threshold):
                return self._end(diagnosis.LOOKS_WORSE)
            if self.lower_bounds[CANDIDATE] >= threshold or arm.counted >= budget:
                return self._end(diagnosis.TOO_LITTLE_EVIDENCE)
        return self._owner._autosave() if arm.counted > counted else None

    def _end(self, reason_to_refuse: str) -> None:
        arm, spec = self._arms[CANDIDATE], self._spec
        mean = spec.low + spec.span * float(np.mean(np.array(arm.returns[: arm.counted] or [0.0])))
        bound = Bound(
            lower=self.lower_bounds[CANDIDATE],
            estimate=mean,
            weighted_estimate=mean,
            exact=True,
            delta=self._settings["delta"] / 2,
            estimator="on-policy",
            method="betting",
            episodes=arm.counted,
            effective_sample_size=float(arm.counted),
            mean_weight=1.0,
            notes=(_NOTE,),
        )
        decision = self._owner.gate.conclude(self.candidate, bound, reason_to_refuse)
        self.status, self.decision = PROMOTED if decision else WITHDRAWN, decision  # type: ignore[assignment]
        self._owner._settle("stage", self.candidate, decision)
