"""The stopped estimator, which subtracts the weights' own noise and stays exact."""

from dataclasses import dataclass

import numpy as np

from safe_rl import _checks
from safe_rl.bounds.base import BoundMethod
from safe_rl.data.returns import ReturnSpec
from safe_rl.estimators.base import Estimator
from safe_rl.estimators.samples import Samples
from safe_rl.estimators.trace import Trace, capped, running_sum
from safe_rl.objectives.outcomes import Outcome


@dataclass(frozen=True)
class Stop:
    """Where a cap leaves each episode.

    Attributes:
        weights: M, the weight at the stop or else at the end.
        least: The least normalised outcome that the episode could still have had by then.
        stopped: Whether it was stopped.
    """

    weights: np.ndarray
    least: np.ndarray
    stopped: np.ndarray
    log_weights: np.ndarray
    outcomes: np.ndarray


def stop(trace: Trace, outcome: Outcome, cap: float, outcomes: np.ndarray | None = None) -> Stop:
    """Stop each weight before the first step at which some action could take it past `cap`."""
    data, spec = trace.data, outcome.spec
    outcomes = outcome.normalised(data) if outcomes is None else outcomes
    if ("stopped", cap) not in trace.memo:
        trace.memo["stopped", cap] = _stops(trace, cap)
    weights, stopped, rows = trace.memo["stopped", cap]
    least = np.where(stopped, 0, outcomes)
    if len(rows) and spec.reward_range is not None:
        if outcome not in trace.memo:
            trace.memo[outcome] = running_sum(outcome.discounted(data).copy(), data.offsets)
        steps = rows - data.offsets[:-1][stopped]
        worst = spec.step_limits[0] * spec.remaining[steps]
        worst += np.where(steps > 0, trace.memo[outcome][rows - 1], 0)
        least[stopped] = np.minimum(np.fmax(spec.normalise(worst), 0), outcomes[stopped])
    return Stop(weights, least, stopped, trace.final_log_weights, outcomes)


def _stops(trace: Trace, cap: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """M, which episodes are stopped, and at which rows. No outcome plays a part."""
    log_m, first = trace.final_log_weights.copy(), trace.first_risk(cap)
    stopped = first < trace.data.offsets[1:]
    rows = first[stopped]
    log_m[stopped] = trace.log_weights_at(rows)
    return np.minimum(capped(log_m), cap), stopped, rows


@dataclass(frozen=True)
class Corrected(Estimator):
    """Takes the weights' noise off, at the price of a floor of −centre·(cap − 1)."""

    cap: float
    centre: float

    exact, needs_support, needs_every_action = True, False, True

    def __post_init__(self) -> None:
        _checks.fraction("centre", self.centre, closed=True)
        if _checks.finite("cap", self.cap) <= 1:
            raise ValueError(f"cap is {self.cap}; pass a number above 1")

    def __str__(self) -> str:
        return f"{self.name}(cap={self.cap:.3g}, centre={self.centre:.3g})"

    def needs_max_ratio(self, bound: BoundMethod, spec: ReturnSpec) -> bool:
        return False


@dataclass(frozen=True)
class Stopped(Corrected):
    """The stopped estimator, X = M·G − centre·(M − 1). Choose it without the tested episodes.

    M is the episode's weight, stopped before the first step at which some action could take it past
    `cap`. It is a martingale, so E[M] = 1 and the second term removes noise but no value.

    Args:
        cap: The largest weight, above 1.
        centre: A guess at the candidate's return, as a share of the return range.

    Examples:
        >>> import safe_rl as srl
        >>> policy = srl.envs.gridworld_policy(2)
        >>> data = srl.collect("SafeRL/Gridworld-v0", policy, 200, seed=0)
        >>> srl.hcope(policy, data, estimator=srl.estimators.Stopped(5, 0.9)).estimator
        'stopped(cap=5, centre=0.9)'
    """

    name = "stopped"

    def samples(self, trace: Trace, outcome: Outcome, max_ratio: float = np.inf) -> Samples:
        return self.centred(stop(trace, outcome, self.cap))

    def centred(self, at: Stop) -> Samples:
        """The samples, from a stop at this cap."""
        cap, centre = self.cap, self.centre
        values = at.weights * at.least - centre * (at.weights - 1)
        limits = (-centre * (cap - 1), cap * (1 - centre) + centre)
        return Samples(values, *limits, at.log_weights, at.outcomes)

    def to_state(self) -> dict[str, float]:
        return {"cap": self.cap, "centre": self.centre}
