"""The state of a Daedalus agent, and its stored form."""

from dataclasses import dataclass
from typing import Any

from safe_rl import identity
from safe_rl.data.episodes import Episodes
from safe_rl.gate import Decision, SafetyGate
from safe_rl.policies import Policy, storage


@dataclass(frozen=True)
class Iteration:
    """One round of collecting, searching and testing.

    Attributes:
        episodes, timesteps: Collected so far.
        mean_return: Of this round's episodes, which the policy before it ran.
        policy: What runs after it.
    """

    episodes: int
    timesteps: int
    mean_return: float
    policy: Policy
    decision: Decision

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON, with the policy as its fingerprint."""
        return vars(self) | {"policy": self.policy.fingerprint, "decision": self.decision.to_dict()}


@dataclass(frozen=True)
class Settings:
    """The options of an agent that its gate does not hold."""

    seed: int
    episodes_per_iteration: int
    search: str
    train_fraction: float
    keep_test_set: bool
    max_train_steps: int
    n_envs: int | None


@dataclass(frozen=True)
class Progress:
    """All that an iteration changes. It is replaced whole, so an interruption loses no part."""

    start: Policy
    policy: Policy
    gate: SafetyGate
    history: tuple[Iteration, ...] = ()
    train: Episodes | None = None
    test: Episodes | None = None
    trained_on: identity.Ledger = ()

    def to_state(self) -> dict[str, Any]:
        """Policies are stored once each, and named elsewhere by their fingerprints."""
        return {
            "policies": storage.to_shelf([self.start, *(r.policy for r in self.history)]),
            "start": self.start.fingerprint,
            "running": self.policy.fingerprint,
            "gate": self.gate.to_state(),
            "history": [record.to_dict() for record in self.history],
            "episodes": [None if x is None else x.to_state() for x in (self.train, self.test)],
            "trained_on": self.trained_on,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], custom_objects: dict[str, Any] | None) -> "Progress":
        """The inverse of `to_state`."""
        policies, history = storage.from_shelf(state["policies"], custom_objects), []
        for record in state["history"]:
            policy = policies[record["policy"]]
            decision = Decision.from_dict(record["decision"], policy)
            history.append(Iteration(**record | {"policy": policy, "decision": decision}))
        train, test = (part and Episodes.from_state(part) for part in state["episodes"])
        start, running = policies[state["start"]], policies[state["running"]]
        gate = SafetyGate.from_state(state["gate"])
        return cls(start, running, gate, tuple(history), train, test, tuple(state["trained_on"]))
