"""The test that a search aims at, and forecasts of how a candidate would fare in it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from safe_rl.estimators.base import Estimator, Plan
from safe_rl.estimators.samples import Samples
from safe_rl.estimators.self_normalised import steadiest
from safe_rl.estimators.trace import Trace
from safe_rl.gate import Rung, SafetyGate
from safe_rl.returns import ReturnSpec

EXPLORE = "More episodes, or a logging policy that explores more, would help."


@dataclass(frozen=True)
class Proposal:
    """Candidates in the order in which to test them, and whether the first is predicted to pass.

    Attributes:
        memory: What the search wants back next time, as numbers and arrays.
        figures: For the logger.
        obstacle: Why there are no rungs, if there are none.
    """

    rungs: list[Rung]
    promising: bool
    memory: dict[str, Any] | None = None
    figures: dict[str, float] = field(default_factory=dict)
    obstacle: str = ""


@dataclass(frozen=True)
class Goal:
    """All that a search knows of the test: its settings, size and logging policies, but no episode.

    Attributes:
        asked: The gate's own estimator, which may leave the choice to the search.
        threshold: In normalised units.
        behaviors: The fingerprints of the policies that logged the test episodes.
    """

    plan: Plan
    asked: Estimator
    threshold: float
    size: int
    behaviors: np.ndarray

    @classmethod
    def of(cls, gate: SafetyGate, spec: ReturnSpec, behaviors: np.ndarray) -> "Goal":
        """The gate's next test, on one episode for each entry of `behaviors`."""
        plan = Plan(gate.constraints[0].quantity(spec), gate.method.bound, gate.next_delta)
        threshold = gate.normalised_threshold(spec)
        return cls(plan, gate.method.estimator, threshold, len(behaviors), np.unique(behaviors))

    def estimator(self, trace: Trace) -> Estimator:
        """The estimator to test this candidate with, chosen on training episodes."""
        return self.asked.chosen_on(trace, self.plan, self.size)

    def value(self, trace: Trace) -> float:
        """The candidate's estimated value, or gain, by CWPDIS where that applies."""
        quantity = self.plan.quantity
        return quantity.samples(steadiest(quantity.outcome.spec), trace).estimate

    def samples(self, trace: Trace, estimator: Estimator) -> Samples:
        """The samples to forecast from."""
        return self.plan.quantity.samples(estimator.for_forecasts(self.plan.bound), trace)

    def bound(self, samples: Samples) -> float:
        """The predicted bound (§5.3).

        Its random choices are the same at every call, so that a search sees a fixed function.
        """
        return samples.predict(self.plan.bound, self.plan.delta, self.size, 0, quick=True)
