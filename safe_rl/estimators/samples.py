"""Estimators that give one sample an episode, normalised so that returns lie in [0, 1].

Each sample's mean is at most the candidate's value. Each estimator comes with its floor: the least
value that a sample could have taken, known before any outcome is seen.
"""

from dataclasses import dataclass

import numpy as np

from safe_rl import _checks
from safe_rl.estimators.trace import Trace, capped, running_sum
from safe_rl.returns import ReturnSpec


@dataclass(frozen=True)
class Stopped:
    """The stopped estimator, X = M·G − centre·(M − 1). Choose it without the tested episodes.

    M is the episode's weight, stopped before the first step at which some action could take it past
    `cap`. It is a martingale, so E[M] = 1 and the second term removes noise but no value.
    """

    cap: float
    centre: float

    def __post_init__(self) -> None:
        _checks.fraction("centre", self.centre, closed=True)
        if _checks.finite("cap", self.cap) <= 1:
            raise ValueError(f"cap is {self.cap}; pass a number above 1")

    def __str__(self) -> str:
        return f"stopped(cap={self.cap:.3g}, centre={self.centre:.3g})"


Estimator = str | Stopped


def normalised_returns(trace: Trace) -> np.ndarray:
    """G of (2.5)."""
    return np.clip(trace.data.spec.normalise(trace.data.returns), 0, 1)


def importance(trace: Trace) -> np.ndarray:
    """IS (§3.5): the whole weight times the normalised return."""
    return capped(trace.final_log_weights) * normalised_returns(trace)


def per_decision(trace: Trace) -> np.ndarray:
    """PDIS (§3.6): each reward times the weight so far."""
    data = trace.data
    terms = capped(trace.log_weights) * data.discounted_rewards
    return data.spec.normalise(np.add.reduceat(terms, data.offsets[:-1]))


def normalised_per_decision(trace: Trace) -> np.ndarray:
    """NPDIS (3.17). The steps after an episode's end, at reward 0, enter in closed form."""
    data, spec = trace.data, trace.data.spec
    least = spec.reward_range[0]
    terms = np.maximum(data.rewards - least, 0)
    terms *= capped(trace.log_weights)
    if spec.gamma < 1:
        terms *= spec.discounts[data.steps]
    padding = -least * spec.remaining[data.lengths] * capped(trace.final_log_weights)
    return (np.add.reduceat(terms, data.offsets[:-1]) + padding) / spec.span + floor("npdis", spec)


def stop(trace: Trace, cap: float) -> tuple[np.ndarray, np.ndarray]:
    """M, and the least normalised return that each episode could still have had when M stopped."""
    data, spec = trace.data, trace.data.spec
    log_m, least = trace.final_log_weights.copy(), normalised_returns(trace)
    rows = np.flatnonzero(trace.log_reach > np.log(cap))
    if len(rows):
        first = np.searchsorted(rows, data.offsets)
        stopped = np.flatnonzero(np.diff(first))
        rows, starts = rows[first[stopped]], data.offsets[stopped]
        earned = running_sum(data.discounted_rewards.copy(), data.offsets)
        worst = spec.reward_range[0] * spec.remaining[rows - starts]
        worst += np.where(rows > starts, earned[rows - 1], 0)
        log_m[stopped] = trace.log_weights_before[rows]
        least[stopped] = np.clip(spec.normalise(worst), 0, least[stopped])
    return np.minimum(capped(log_m), cap), least


def centred(m: np.ndarray, least: np.ndarray, centre: float) -> np.ndarray:
    """The samples of `Stopped`, from the results of `stop`."""
    return m * least - centre * (m - 1)


def samples(trace: Trace, estimator: Estimator) -> np.ndarray:
    """One sample an episode."""
    if isinstance(estimator, Stopped):
        return centred(*stop(trace, estimator.cap), estimator.centre)
    by_name = {"is": importance, "pdis": per_decision, "npdis": normalised_per_decision}
    return by_name[estimator](trace)


def floor(estimator: Estimator, spec: ReturnSpec, max_ratio: float = np.inf) -> float:
    """The least sample possible: (3.16) for PDIS, §3.7.1 for NPDIS with any return range."""
    if isinstance(estimator, Stopped):
        return -estimator.centre * (estimator.cap - 1)
    if estimator == "is":
        return 0.0
    steps = _weighted_steps(spec, max_ratio) if estimator == "pdis" else spec.remaining[0]
    return float(spec.normalise(spec.reward_range[0] and spec.reward_range[0] * steps))


def ceiling(estimator: Estimator, spec: ReturnSpec, max_ratio: float) -> float:
    """The greatest sample possible: (3.8), (3.15) and (3.19). Infinite if it overflows."""
    low, high = spec.reward_range
    if isinstance(estimator, Stopped):
        return estimator.cap * (1 - estimator.centre) + estimator.centre
    if estimator == "is":
        with np.errstate(over="ignore"):
            return float(np.float64(max_ratio) ** spec.horizon)
    if estimator == "pdis":
        return float(spec.normalise(high and high * _weighted_steps(spec, max_ratio)))
    return (high - low) * _weighted_steps(spec, max_ratio) / spec.span + floor("npdis", spec)


def _weighted_steps(spec: ReturnSpec, max_ratio: float) -> float:
    """Σ γᵗ⁻¹·ςᵗ."""
    with np.errstate(over="ignore"):
        return float(max_ratio * np.sum((spec.gamma * max_ratio) ** np.arange(spec.horizon)))
