"""Ordering growing steps along one direction, for the gate to test in sequence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from safe_rl.estimators.base import Estimator
from safe_rl.estimators.trace import Trace
from safe_rl.gate import Rung
from safe_rl.policies import Policy
from safe_rl.search.goal import EXPLORE, Proposal, TestForecast

_LEAST_ESS = 3  # beyond this the training episodes say nothing about a longer step


@dataclass(frozen=True)
class _Forecast:
    value: float
    bound: float
    estimator: Estimator
    threshold: float
    effective_size: float

    @classmethod
    def of(cls, goal: TestForecast, scored: Trace, value: float | None = None) -> "_Forecast":
        estimator, scored = goal.estimator(scored), goal.within(scored)
        value, samples = (
            goal.value(scored) if value is None else value,
            goal.samples(scored, estimator),
        )
        bound = min(goal.bound(samples) + samples.recentring(value), value - 1e-9)
        return cls(value, bound, estimator, goal.threshold, samples.effective_size)

    @property
    def assurance(self) -> float:
        """The value's slack in widths of the bound, which orders rungs by their chance to pass."""
        threshold = self.threshold
        if self.value <= threshold:
            return min(self.bound - threshold, 0)
        return (self.value - threshold) / max(self.value - self.bound, 1e-12)


def lay(
    steps: Sequence[float],
    forecast: Callable[[float], Trace],
    build: Callable[[float], Policy],
    goal: TestForecast,
    *,
    climbing: bool,
    value_of: Callable[[Trace], float] | None = None,
) -> Proposal:
    """From the step likeliest to pass, upwards.

    Args:
        forecast: The trace of a step's policy on training episodes.
        climbing: Keep only steps that are each predicted to improve on the one before.
        value_of: Estimates a step's value, in place of the goal's own way.
    """
    found: list[list[_Forecast]] = []  # for each step, the return's and then each limit's
    tunings, climbing = [], climbing and not goal.recovering
    value_of = value_of or goal.value
    standing = value_of(forecast(0)) if climbing else -np.inf
    for step in steps:
        scored = forecast(step)
        value = value_of(scored)
        if climbing and found and value <= max(standing, found[-1][0].value):
            break
        others = [_Forecast.of(limit, scored) for limit in goal.limits]
        found.append([_Forecast.of(goal, scored, value), *others])
        tunings.append(goal.tunings(scored, [other.estimator for other in others]))
        if (climbing or goal.recovering) and found[-1][0].effective_size < _LEAST_ESS:
            break
    first = int(np.argmax([min(check.assurance for check in checks) for checks in found]))
    rungs = [
        Rung(build(steps[at]), found[at][0].estimator, if_uncovered=EXPLORE, tunings=tunings[at])
        for at in range(first, len(found))
    ]
    passes = all(check.bound >= check.threshold for check in found[first])
    return Proposal(rungs, passes and found[first][0].value > standing)
