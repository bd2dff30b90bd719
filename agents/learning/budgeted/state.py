"""All that a `SafeLearner` knows beside its model, and the stored form of that."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from safe_rl.agents.learning.budgeted.budget import Budget, Conditions
from safe_rl.agents.learning.budgeted.ledger import Ledger
from safe_rl.agents.learning.budgeted.refills import Restarts
from safe_rl.agents.learning.iteration import Iteration, drop_old_networks, read_iteration
from safe_rl.data.returns import ReturnSpec
from safe_rl.policies import Policy, storage

# Beside the starting policy, so many certified ones are kept to go back to.
_MOST_KEPT = 3


@dataclass(frozen=True)
class Certified:
    """A policy that may play without being paid for: one that passed, or the starting one.

    Attributes:
        policy: The policy as it is served.
        weights: What the learner is restarted from. They are empty in an agent without its learner.
        floor: The floor that it was certified at, or None until the first is measured.
        level: The mean of its own returns less two standard errors.
        learner_level: The same for the learner, which explores, when this policy was frozen.
        has_passed: False for the starting policy.
    """

    policy: Policy
    weights: bytes
    floor: float | None = None
    level: float = float("-inf")
    learner_level: float = float("-inf")
    has_passed: bool = False


@dataclass
class LearnerState:
    """What lasts from one call of `learn` to the next, and through a save.

    Attributes:
        conditions: The range, the floor and the budgets.
        ledger: Every episode, and the debt.
        lineage: The starting policy and the latest that passed. The last one is the certified one.
        multipliers: For each constraint, the reward that one unit of its outcome is worth.
        starts_untrained: Whether the model was as SB3 built it.
        history: A record of each decision.
        restarts: The count towards the next restart.
        steps: The steps in the env so far, whoever took them.
        steps_in_tests: How many of those went to tests.
        certificates: How often `certify` has been called.
    """

    conditions: Conditions
    ledger: Ledger
    lineage: list[Certified]
    multipliers: list[float]
    starts_untrained: bool
    history: list[Iteration] = field(default_factory=list)
    restarts: Restarts = field(default_factory=Restarts)
    steps: int = 0
    steps_in_tests: int = 0
    certificates: int = 0

    def promote(self, certified: Certified) -> None:
        """Make a policy the certified one, and let go of those too old to go back to."""
        start, *passed = self.lineage
        self.lineage = [start, *[*passed, certified][-_MOST_KEPT:]]
        self.history = list(drop_old_networks(self.history, certified.policy))

    def to_state(self) -> dict[str, Any]:
        """Return the stored form, without the learner's weights. `load_policy` can read it too."""
        conditions = self.conditions
        return {
            "policies": storage.to_shelf([each.policy for each in self.lineage]),
            "running": self.lineage[-1].policy.fingerprint,
            "lineage": [
                {
                    "policy": each.policy.fingerprint,
                    "floor": each.floor,
                    "level": each.level,
                    "learner_level": each.learner_level,
                    "has_passed": each.has_passed,
                }
                for each in self.lineage
            ],
            "spec": dataclasses.asdict(conditions.spec),
            "budgets": [dataclasses.asdict(budget) for budget in conditions.budgets],
            "seen": conditions.seen,
            "floor": conditions.floor,
            "suspended": sorted(conditions.suspended),
            "ledger": self.ledger.to_state(),
            "multipliers": self.multipliers,
            "starts_untrained": self.starts_untrained,
            "history": [record.stored_form for record in self.history],
            "restarts": dataclasses.asdict(self.restarts),
            "steps": self.steps,
            "steps_in_tests": self.steps_in_tests,
            "certificates": self.certificates,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], policies: dict[str, Policy]) -> "LearnerState":
        """Rebuild it from what `to_state` returned, given its policies by fingerprint."""
        conditions = Conditions(
            spec=ReturnSpec(**state["spec"]),
            budgets=tuple(Budget(**budget) for budget in state["budgets"]),
            seen=(state["seen"][0], state["seen"][1]),
            floor=state["floor"],
            suspended=frozenset(state["suspended"]),
        )
        ledger = Ledger(accounts=len(conditions.budgets))
        ledger.restore(state["ledger"])
        lineage = [
            Certified(**each | {"policy": policies[each["policy"]], "weights": b""})
            for each in state["lineage"]
        ]
        return cls(
            conditions=conditions,
            ledger=ledger,
            lineage=lineage,
            multipliers=state["multipliers"],
            starts_untrained=state["starts_untrained"],
            history=[read_iteration(each, policies) for each in state["history"]],
            restarts=Restarts(**state["restarts"]),
            steps=state["steps"],
            steps_in_tests=state["steps_in_tests"],
            certificates=state["certificates"],
        )
