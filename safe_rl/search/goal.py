"""The test that a search aims at, and forecasts of how a candidate would fare in it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from safe_rl.data.returns import ReturnSpec
from safe_rl.estimators.auto import AUTO
from safe_rl.estimators.base import Estimator, Plan
from safe_rl.estimators.samples import Samples
from safe_rl.estimators.self_normalised import steadiest
from safe_rl.estimators.trace import Trace
from safe_rl.gate import Rung, SafetyGate
from safe_rl.gate.ladder import Tuning
from safe_rl.search.standing import ConstraintEstimate

EXPLORE = "More episodes, or a logging policy that explores more, would help."
_ROOM = 1.6  # widths of its bound by which a search aims inside a limit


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
class TestForecast:
    """All that a search knows of the test: its settings, size and logging policies, but no episode.

    Attributes:
        asked: The gate's own estimator, which may leave the choice to the search.
        threshold: In normalised units.
        behaviors: The fingerprints of the policies that logged the test episodes.
        limits: The same for each further constraint.
        standing: With those, how the running policy stands to this one.
        eased: Whether the test asks only for a step towards the limit.
        is_recovering: Whether the running policy was such a step, and has yet to pass.
    """

    plan: Plan
    asked: Estimator
    threshold: float
    size: int
    behaviors: np.ndarray
    limits: tuple["TestForecast", ...] = ()
    standing: ConstraintEstimate | None = None
    eased: bool = False
    is_recovering: bool = False

    @classmethod
    def of(
        cls,
        gate: SafetyGate,
        spec: ReturnSpec,
        behaviors: np.ndarray,
        standings: Sequence[ConstraintEstimate] = (),
    ) -> "TestForecast":
        """The gate's next test, on one episode for each entry of `behaviors`."""
        first, *others = gate._demands
        plan = Plan(first.quantity(spec), gate.method.bound, gate.next_delta)
        threshold = gate.normalised_threshold(spec)
        goal = cls(plan, gate.method.estimator, threshold, len(behaviors), np.unique(behaviors))
        limits = []
        for demand, standing in zip(others, standings[1:], strict=True):
            quantity = standing.quantity
            quantity = replace(quantity, relative=True) if demand.eased else quantity
            how = (replace(plan, quantity=quantity), AUTO, demand.level(quantity), goal.size)
            limits.append(cls(*how, goal.behaviors, (), standing, demand.eased))
        return replace(goal, limits=tuple(limits), standing=standings[0] if standings else None)

    @property
    def recovering(self) -> bool:
        """Whether the running policy looks outside a limit, so that the return may have to fall."""
        return self.is_recovering or any(
            limit.eased or (limit.standing and limit.standing.slack < -limit.standing.error)
            for limit in self.limits
        )

    @property
    def room(self) -> float:
        """The slack that a candidate needs to be likely to pass."""
        relative = self.plan.quantity.relative and not self.eased
        return _ROOM * self._width(relative=relative)

    @property
    def need(self) -> float:
        """By how much a candidate must raise the outcome to have that slack; often below 0."""
        need = self.room - (self.standing.slack if self.standing else np.inf)
        return max(need, _ROOM * self._width(relative=True)) if self.eased else need

    def _width(self, *, relative: bool) -> float:
        standing = self.standing
        return standing.width(self.size, self.plan.delta, relative=relative) if standing else 0.0

    @property
    def tested(self) -> int:
        """How many of the test's episodes it concerns."""
        return max(round(self.size * (self.standing.share if self.standing else 1)), 2)

    def within(self, trace: Trace) -> Trace:
        """The trace in its subgroup; as it is, if that has hardly come up."""
        group = self.plan.quantity.group
        if group is None or (inside := group.members(trace.data)).sum() < 2:
            return trace
        return trace.of(inside)

    def tunings(self, trace: Trace, estimators: Sequence[Estimator] = ()) -> tuple[Tuning, ...]:
        """How to test this candidate against each further constraint."""
        estimators = estimators or [limit.estimator(trace) for limit in self.limits]
        pivots = (getattr(limit.plan.quantity.outcome, "pivot", None) for limit in self.limits)
        return tuple(map(Tuning, estimators, pivots))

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
        return samples.predict(self.plan.bound, self.plan.delta, self.tested, 0, quick=True)
