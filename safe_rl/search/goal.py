"""The test that a search aims at, and forecasts of how a candidate would fare in it."""

import functools
from dataclasses import dataclass

import numpy as np

from safe_rl.bounds import methods
from safe_rl.diagnosis import recentred
from safe_rl.estimators import auto, samples, weighted
from safe_rl.estimators.samples import Estimator
from safe_rl.estimators.trace import Trace
from safe_rl.evidence import BOUNDS, WEIGHTED, Method, linearised
from safe_rl.gate import Rung, SafetyGate
from safe_rl.returns import ReturnSpec

_RESAMPLES = 200  # a search compares thousands of forecasts, and needs less precision than a test
_LARGEST_RESAMPLE = 2000
_MOST_TO_RESAMPLE = 500  # episodes; beyond this the bootstrap's normal limit is forecast enough


@dataclass(frozen=True)
class Proposal:
    """Candidates in the order in which to test them, and whether the first is predicted to pass."""

    rungs: list[Rung]
    promising: bool


@dataclass(frozen=True)
class Goal:
    """All that a search knows of the test: its settings, size and logging policies, but no episode.

    Attributes:
        threshold: In normalised units.
        behaviors: The fingerprints of the policies that logged the test episodes.
    """

    method: Method
    threshold: float
    delta: float
    size: int
    behaviors: np.ndarray

    @classmethod
    def of(cls, gate: SafetyGate, spec: ReturnSpec, behaviors: np.ndarray) -> "Goal":
        """The gate's next test, on one episode for each entry of `behaviors`."""
        threshold = gate.normalised_threshold(spec)
        return cls(gate.method, threshold, gate.next_delta, len(behaviors), np.unique(behaviors))

    def estimator(self, trace: Trace) -> Estimator:
        """The estimator to test this candidate with, chosen on training episodes."""
        if self.method.estimator != "auto":
            return self.method.estimator
        if self.method.bound == "gaffke":
            return auto.choose(trace, self.delta, self.size, self.method.relative)
        return auto.from_size(self.method.bound, trace.data.spec, self.size)

    def value(self, trace: Trace) -> float:
        """The candidate's estimated value, or gain, by CWPDIS."""
        own = samples.normalised_returns(trace) * self.method.relative
        return weighted.Weighted.per_decision(trace, own).estimate()

    def bound(self, trace: Trace, estimator: Estimator, value: float | None = None) -> float:
        """The predicted bound (§5.3), re-centred on `value` if one is given.

        Its random choices are the same at every call, so that a search sees a fixed function.
        """
        returns, bound = samples.normalised_returns(trace), self.method.bound
        own, n = returns * self.method.relative, len(returns)
        if estimator in WEIGHTED and n > _MOST_TO_RESAMPLE:
            terms = linearised(trace.final_log_weights, returns) - own
            return methods.predict(terms, self.delta, "ttest", self.size, 0)
        if estimator in WEIGHTED:
            if estimator == "wis":
                statistic = weighted.Weighted.whole(trace.final_log_weights, returns, own)
            else:
                statistic = weighted.Weighted.per_decision(trace, own)
            return statistic.bca(self.delta, _recounts(n, self.size))
        # PDIS's floor, and the bounds that need a ceiling, are forecast through their tighter kin.
        estimator = "npdis" if estimator == "pdis" and BOUNDS[bound].exact else estimator
        values = samples.samples(trace, estimator) - own
        low = samples.floor(estimator, trace.data.spec) - self.method.relative
        low = values.min() if bound in ("ttest", "bca") else low
        shifted = np.maximum(values - low, 0)
        predicted = low + methods.predict(shifted, self.delta, bound, self.size, 0, _RESAMPLES)
        return predicted if value is None else predicted + recentred(values, value)


@functools.lru_cache(maxsize=2)
def _recounts(n: int, size: int) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    if size > _LARGEST_RESAMPLE:  # drawing the counts directly is then the cheaper way
        return [rng.multinomial(size, np.full(n, 1 / n), _RESAMPLES).astype(float)]
    return [np.concatenate(list(weighted.recounts(n, size, rng, _RESAMPLES)))]
