"""Ordering growing steps along one direction, for the gate to test in sequence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from safe_rl.estimators.base import Estimator
from safe_rl.estimators.trace import Trace
from safe_rl.gate import Rung
from safe_rl.policies import Policy
from safe_rl.search.goal import EXPLORE, Goal, Proposal

_LEAST_ESS = 3  # beyond this the training episodes say nothing about a longer step


@dataclass(frozen=True)
class _Forecast:
    step: float
    value: float
    bound: float
    estimator: Estimator

    def assurance(self, threshold: float) -> float:
        """The value's slack in widths of the bound, which orders rungs by their chance to pass."""
        if self.value <= threshold:
            return min(self.bound - threshold, 0)
        return (self.value - threshold) / max(self.value - self.bound, 1e-12)


def lay(
    steps: Sequence[float],
    forecast: Callable[[float], Trace],
    build: Callable[[float], Policy],
    goal: Goal,
    *,
    climbing: bool,
) -> Proposal:
    """From the step likeliest to pass, upwards.

    Args:
        forecast: The trace of a step's policy on training episodes.
        climbing: Keep only steps that are each predicted to improve on the one before.
    """
    found: list[_Forecast] = []
    standing = goal.value(forecast(0)) if climbing else -np.inf
    for step in steps:
        scored = forecast(step)
        value = goal.value(scored)
        if climbing and found and value <= max(standing, found[-1].value):
            break
        estimator = goal.estimator(scored)
        samples = goal.samples(scored, estimator)
        bound = min(goal.bound(samples) + samples.recentring(value), value - 1e-9)
        found.append(_Forecast(step, value, bound, estimator))
        if climbing and samples.effective_size < _LEAST_ESS:
            break
    first = max(found, key=lambda rung: rung.assurance(goal.threshold))
    kept = [rung for rung in found if rung.step >= first.step]
    rungs = [Rung(build(rung.step), rung.estimator, if_uncovered=EXPLORE) for rung in kept]
    return Proposal(rungs, first.bound >= goal.threshold and first.value > standing)
