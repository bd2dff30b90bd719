"""What a search is told of the test that its candidates will face. It sees no test episode."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from safe_rl.data.returns import ReturnSpec
from safe_rl.estimators.auto import AUTO
from safe_rl.estimators.base import Estimator, Plan
from safe_rl.estimators.importance import IS
from safe_rl.estimators.samples import Samples
from safe_rl.estimators.self_normalised import steadiest
from safe_rl.estimators.trace import Trace
from safe_rl.gate import TestPlan
from safe_rl.gate.ladder import Tuning
from safe_rl.objectives.comparators import OtherSubgroup
from safe_rl.search.constraint_estimate import ConstraintEstimate

# How many widths of its bound inside a limit a candidate is meant to be. At one width, about half
# of the tests would fail. It is a tuned choice: more passes more often, and gives up more return.
WIDTHS_OF_SLACK = 1.6


@dataclass(frozen=True)
class UpcomingCheck:
    """An `UpcomingCheck` is one bound of the test: that on the return, or that on a constraint.

    All its numbers are in normalised units, in which more is better.

    Attributes:
        plan: The quantity that will be bounded, with the bound's method and δ.
        estimator: The gate's estimator, which may be "auto" and leave the choice to the search.
        threshold: What the bound must reach.
        size: The number of test episodes.
        running: How the running policy stands to the threshold. It is estimated only where the
            test has constraints.
        eased: Whether the check asks only for a step towards its limit.
    """

    plan: Plan
    estimator: Estimator
    threshold: float
    size: int
    running: ConstraintEstimate | None = None
    eased: bool = False

    @property
    def subgroup_size(self) -> int:
        """How many of the test episodes the check is expected to concern."""
        share = 1 if self.running is None else self.running.share
        return max(round(self.size * share), 2)

    @property
    def wanted_slack(self) -> float:
        """How far inside the limit a candidate must be, to be likely to pass."""
        is_gain = self.plan.quantity.comparator.is_policy
        return self._likely_margin(relative=is_gain and not self.eased)

    @property
    def needed_change(self) -> float:
        """How much a candidate must raise the outcome to have that slack. It is often below 0."""
        slack = np.inf if self.running is None else self.running.slack
        change = self.wanted_slack - slack
        if self.eased:  # the step must also be large enough for a comparison to show it
            return max(change, self._likely_margin(relative=True))
        return change

    @property
    def looks_broken(self) -> bool:
        """Whether the running policy seems to be outside this limit."""
        if self.eased:
            return True
        return self.running is not None and self.running.slack < -self.running.standard_error

    def _likely_margin(self, *, relative: bool) -> float:
        if self.running is None:
            return 0.0
        width = self.running.bound_width(self.size, self.plan.delta, relative=relative)
        return WIDTHS_OF_SLACK * width

    def in_subgroup(self, trace: Trace) -> Trace:
        """Return the trace within the check's subgroup, or whole if that has hardly come up."""
        is_member = self.plan.quantity.members(trace.data)
        return trace if is_member is None or is_member.sum() < 2 else trace.of(is_member)

    def choose_estimator(self, trace: Trace) -> Estimator:
        """Return the estimator to test a candidate with, given its trace on training episodes."""
        return self.estimator.chosen_on(trace, self.plan, self.size)

    def estimate(self, trace: Trace) -> float:
        """Return a candidate's estimated value, or its gain, by CWPDIS where that applies."""
        quantity = self.plan.quantity
        if isinstance(quantity.comparator, OtherSubgroup):
            return self.samples(trace, IS).steady
        return quantity.samples(steadiest(quantity.outcome.spec), trace).estimate

    def samples(self, trace: Trace, estimator: Estimator) -> Samples:
        """Return the samples from which to predict a candidate's bound."""
        quantity = self.plan.quantity
        samples = quantity.samples(estimator.for_forecasts(self.plan.bound), trace)
        if not isinstance(quantity.comparator, OtherSubgroup):
            return samples
        matched = quantity.design(trace.data).independent(samples)
        return matched if len(matched) > 1 else samples  # a subgroup may hardly have come up

    def predicted_bound(self, samples: Samples) -> float:
        """Return the bound that the test would give, on samples like these (§5.3).

        The seed is the same at every call, so that a search sees a fixed function.
        """
        return samples.predict(self.plan.bound, self.plan.delta, self.subgroup_size, 0, quick=True)


@dataclass(frozen=True)
class UpcomingTest:
    """An `UpcomingTest` holds all that a search knows of the test.

    Attributes:
        on_return: The check of the return.
        on_limits: The check of each further constraint.
        behaviors: The fingerprints of the policies that logged the test episodes.
        is_recovering: Whether the running policy was deployed as a step towards a limit, and has
            yet to pass that limit.
    """

    on_return: UpcomingCheck
    on_limits: tuple[UpcomingCheck, ...]
    behaviors: np.ndarray
    is_recovering: bool = False

    @classmethod
    def of(
        cls,
        test_plan: TestPlan,
        spec: ReturnSpec,
        behaviors: np.ndarray,
        estimates: Sequence[ConstraintEstimate] = (),
        *,
        is_recovering: bool = False,
    ) -> "UpcomingTest":
        """Describe a planned test to a search.

        Args:
            test_plan: The gate's plan.
            spec: The spec of the test episodes.
            behaviors: For each test episode, the fingerprint of the policy that logged it.
            estimates: What `estimate_constraints` gives for the running policy.
            is_recovering: As the attribute.
        """
        return_demand, *limit_demands = test_plan.demands
        plan = Plan(return_demand.quantity(spec), test_plan.method.bound, test_plan.delta)
        on_return = UpcomingCheck(
            plan=plan,
            estimator=test_plan.method.estimator,
            threshold=test_plan.normalised_threshold(spec),
            size=len(behaviors),
            running=estimates[0] if estimates else None,
        )
        on_limits = []
        for demand, estimate in zip(limit_demands, estimates[1:], strict=True):
            quantity = demand.compared(estimate.quantity)
            check = UpcomingCheck(
                plan=dataclasses.replace(plan, quantity=quantity),
                estimator=AUTO,
                threshold=demand.level(quantity),
                size=len(behaviors),
                running=estimate,
                eased=demand.eased,
            )
            on_limits.append(check)
        return cls(on_return, tuple(on_limits), np.unique(behaviors), is_recovering)

    @property
    def checks(self) -> tuple[UpcomingCheck, ...]:
        """Every check, the return's first."""
        return (self.on_return, *self.on_limits)

    @property
    def may_lose_return(self) -> bool:
        """Whether the running policy may be outside a limit, so that return may have to fall."""
        return self.is_recovering or any(check.looks_broken for check in self.on_limits)

    def choose_limit_estimators(self, trace: Trace) -> list[Estimator]:
        """Return an estimator for each constraint, given a candidate's training trace."""
        return [check.choose_estimator(trace) for check in self.on_limits]

    def tunings(self, estimators: Sequence[Estimator]) -> tuple[Tuning, ...]:
        """Return how the gate is to test each constraint, given the estimator chosen for each."""
        return tuple(
            Tuning(estimator, pivot=getattr(check.plan.quantity.outcome, "pivot", None))
            for check, estimator in zip(self.on_limits, estimators, strict=True)
        )
