"""Ordering growing steps along one direction, for the gate to test in sequence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from safe_rl.data.episodes import Episodes
from safe_rl.estimators.samples import Estimator
from safe_rl.estimators.trace import Trace, trace
from safe_rl.estimators.weighted import effective_sample_size
from safe_rl.gate import Rung
from safe_rl.policies import Mixture, Policy
from safe_rl.search.goal import Goal, Proposal

_WEIGHTS = (0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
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
        bound = min(goal.bound(scored, estimator, value), value - 1e-9)
        found.append(_Forecast(step, value, bound, estimator))
        if climbing and effective_sample_size(scored.final_log_weights) < _LEAST_ESS:
            break
    first = max(found, key=lambda rung: rung.assurance(goal.threshold))
    rungs = [Rung(build(rung.step), rung.estimator) for rung in found if rung.step >= first.step]
    return Proposal(rungs, first.bound >= goal.threshold and first.value > standing)


def blend_ladder(incumbent: Policy, candidate: Policy, train: Episodes, goal: Goal) -> Proposal:
    """Mixtures that move from the incumbent towards the candidate, ending at the candidate."""
    ends = [trace(policy, train) for policy in (incumbent, candidate)]

    def forecast(weight: float) -> Trace:
        def mix(first: np.ndarray, second: np.ndarray) -> np.ndarray:
            return np.logaddexp(first + np.log1p(-weight), second + np.log(weight))

        if weight == 1:
            return ends[1]
        first, second = (end.log_max_ratios for end in ends)
        largest = None if first is None or second is None else mix(first, second)
        return Trace(train, mix(*(end.log_ratios for end in ends)), largest)

    def build(weight: float) -> Policy:
        return candidate if weight == 1 else Mixture(incumbent, candidate, weight)

    rungs = lay(_WEIGHTS, forecast, build, goal, climbing=False)
    weights = _WEIGHTS[-len(rungs.rungs) :]
    labelled = [Rung(r.policy, r.estimator, w) for r, w in zip(rungs.rungs, weights, strict=True)]
    return Proposal(labelled, rungs.promising)
