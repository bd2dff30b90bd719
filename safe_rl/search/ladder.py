"""Ordering growing steps along one direction into a ladder, for the gate to test in sequence.

The gate stops at a ladder's first failure. So the ladder begins at the step that is likeliest to
pass, which need not be the shortest.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from safe_rl.estimators.base import Estimator
from safe_rl.estimators.trace import Trace
from safe_rl.gate import Rung
from safe_rl.policies import Policy
from safe_rl.search.proposal import EXPLORE, Proposal
from safe_rl.search.upcoming import UpcomingCheck, UpcomingTest

# Once a step leaves fewer effective episodes than this, they say nothing about a longer step.
_LEAST_EFFECTIVE_SIZE = 3


@dataclass(frozen=True)
class _Prediction:
    """A `_Prediction` says how one step would fare in one check, in normalised units."""

    value: float
    bound: float
    threshold: float
    estimator: Estimator
    effective_size: float

    @classmethod
    def of(cls, check: UpcomingCheck, scored: Trace, value: float | None = None) -> "_Prediction":
        """Predict the check from a step's trace, and from an estimate of its value if given."""
        estimator = check.choose_estimator(scored)
        scored = check.in_subgroup(scored)
        if value is None:
            value = check.estimate(scored)
        samples = check.samples(scored, estimator)
        bound = check.predicted_bound(samples) + samples.recentring(value)
        return cls(
            value=value,
            bound=min(bound, value - 1e-9),  # so that the bound has a width to divide by
            threshold=check.threshold,
            estimator=estimator,
            effective_size=samples.effective_size,
        )

    @property
    def assurance(self) -> float:
        """The value's slack in widths of the bound, which orders steps by their chance to pass."""
        if self.value <= self.threshold:
            return min(self.bound - self.threshold, 0)
        return (self.value - self.threshold) / max(self.value - self.bound, 1e-12)


def lay(
    sizes: Sequence[float],
    upcoming: UpcomingTest,
    *,
    trace_at: Callable[[float], Trace],
    policy_at: Callable[[float], Policy],
    only_gains: bool,
    estimate: Callable[[Trace], float] | None = None,
) -> Proposal:
    """Return a ladder that starts at the step likeliest to pass, and goes upwards.

    Args:
        sizes: The sizes of the steps to consider, in rising order.
        upcoming: The test.
        trace_at: Gives the trace, on training episodes, of the step of some size.
        policy_at: Gives the policy after the step of some size.
        only_gains: End the ladder before the first step that is not predicted to gain on the last.
        estimate: Estimates a step's return from its trace, in place of the usual way.
    """
    estimate = estimate or upcoming.on_return.estimate
    must_gain = only_gains and not upcoming.may_lose_return
    value_to_beat = estimate(trace_at(0)) if must_gain else -np.inf

    by_step: list[list[_Prediction]] = []  # for each step, the return's and then each limit's
    for size in sizes:
        scored = trace_at(size)
        value = estimate(scored)
        if must_gain and by_step and value <= max(value_to_beat, by_step[-1][0].value):
            break
        on_limits = [_Prediction.of(check, scored) for check in upcoming.on_limits]
        on_return = _Prediction.of(upcoming.on_return, scored, value)
        by_step.append([on_return, *on_limits])
        is_blind = on_return.effective_size < _LEAST_EFFECTIVE_SIZE
        if is_blind and (only_gains or upcoming.may_lose_return):
            break

    weakest_assurances = [min(check.assurance for check in checks) for checks in by_step]
    first = int(np.argmax(weakest_assurances))
    rungs = []
    for index in range(first, len(by_step)):
        on_return, *on_limits = by_step[index]
        rung = Rung(
            policy_at(sizes[index]),
            on_return.estimator,
            if_uncovered=EXPLORE,
            tunings=upcoming.tunings([check.estimator for check in on_limits]),
        )
        rungs.append(rung)
    passes = all(check.bound >= check.threshold for check in by_step[first])
    return Proposal(rungs, promising=passes and by_step[first][0].value > value_to_beat)
