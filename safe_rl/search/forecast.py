"""How a candidate would fare in the test, judged on the episodes that it was fitted to (§5.3).

Taken at face value those episodes flatter a search. It can raise their weights far above a mean of
1, or leave all the weight on one good episode, around which a bootstrap then sees no spread.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import log_ndtr

from safe_rl.bounds import cut
from safe_rl.bounds.classical import student
from safe_rl.estimators.base import Estimator
from safe_rl.estimators.samples import Samples
from safe_rl.estimators.self_normalised import WIS
from safe_rl.estimators.trace import Trace, capped
from safe_rl.estimators.weighted import effective_sample_size, relative_weights, weighted_mean
from safe_rl.search.goal import TestForecast

_LEAST_SUPPORT = 2.0  # episodes
_OPTIMISM = 0.5  # standard errors that an estimate is taken to owe to the search's choosing it
_HOPELESS = -1e100


@dataclass(frozen=True)
class Forecast:
    """A candidate's prospects, in normalised units above the threshold.

    Attributes:
        gain: Its estimated value.
        slack: The bound that the test is predicted to give.
        error: The standard error of that prediction.
        support: How many episodes speak for it.
        limits: The same for each further constraint.
    """

    gain: float
    slack: float
    error: float
    support: float
    limits: tuple["Forecast", ...] = ()

    @property
    def passes(self) -> bool:
        """Whether the test is likelier to pass than to fail."""
        likely = all(each.slack >= 0 for each in (self, *self.limits))
        return likely and self.support >= _LEAST_SUPPORT

    @property
    def score(self) -> float:
        """f of §5.4.2, smoothed: it orders candidates by their gain times their chance to pass.

        Those that gain nothing come after, by their predicted bound, and the unsupported last.
        """
        if self.support < _LEAST_SUPPORT or not np.isfinite(self.slack):
            return _HOPELESS * (1 + 1 / (1 + self.support))
        checks = (self, *self.limits)
        if self.gain <= 0:
            return max(self.slack + sum(min(each.slack, 0) for each in self.limits), _HOPELESS)
        log_chance = sum(log_ndtr(max(x.slack, -1e9) / max(x.error, 1e-12)) for x in checks)
        log_expected = np.log(self.gain) + log_chance
        return float(1 / (1 + np.logaddexp(0, -log_expected)))  # positive even where exp underflows


def support(log_weights: np.ndarray) -> float:
    """The effective sample size, or Σw if that is less: weights that all vanish are no evidence."""
    return min(effective_sample_size(log_weights), float(capped(log_weights).sum()))


def standard_error(log_weights: np.ndarray, outcomes: np.ndarray, count: float) -> float:
    """Of WIS (3.21) on `count` episodes, with one more of the log's own spread mixed in."""
    spread = weighted_mean(log_weights, (outcomes - weighted_mean(log_weights, outcomes)) ** 2)
    return float(np.sqrt(((count - 1) * spread + outcomes.var()) / count**2))


def levelled(trace: Trace, log_weights: np.ndarray) -> Trace:
    """The trace with its final weights, given as `log_weights`, scaled to their true mean of 1."""
    excess = log_weights.max() + np.log(relative_weights(log_weights).mean())
    taken, largest = trace.log_ratios.copy(), trace.log_max_ratios
    taken[trace.data.offsets[:-1]] -= excess
    if largest is not None:
        largest = largest.copy()
        largest[trace.data.offsets[:-1]] -= excess
    return Trace(trace.data, taken, largest, trace.tables)


def collapsed(x: np.ndarray, delta: float, size: int) -> tuple[float, float]:
    """(4.15) for the samples that Algorithm 4.11 tests, of `size`, and its standard error.

    Algorithm 5.1 takes c from a single sample of under 200, which cuts off whatever a better policy
    gains. The test chooses c far better than that, so here all the samples choose it.
    """
    x, tested = np.clip(x, 0, 1e100), max(size - size // 5, 2)
    c = cut.best_threshold(x, delta, tested)
    return cut.cut_at(x, delta, c, tested), float(np.minimum(x, c).std() / np.sqrt(tested))


def _predicted(samples: Samples, goal: TestForecast) -> tuple[float, float]:
    """The test's bound, and its standard error."""
    bound, delta, size = goal.plan.bound, goal.plan.delta, goal.tested
    if bound.collapses:
        lower, error = collapsed(samples.values - samples.low, delta, size)
        return samples.low + lower, error
    lower = goal.bound(samples) if bound.needs_floor else student(samples.values, delta, size)
    return lower, float(samples.values.std() / np.sqrt(size))


def forecast(trace: Trace, estimator: Estimator, goal: TestForecast) -> Forecast:
    """The prospects of the candidate with this trace on training episodes."""
    log_weights = np.add.reduceat(trace.log_ratios, trace.data.offsets[:-1])
    count = support(log_weights)
    if count < _LEAST_SUPPORT:
        return Forecast(-np.inf, -np.inf, 1.0, count)
    # A weighted estimator is forecast by WIS's normal limit, which needs no resamples.
    samples = goal.samples(levelled(trace, log_weights), estimator if estimator.exact else WIS)
    lower, noise = _predicted(samples, goal)
    doubt = standard_error(log_weights, samples.outcomes, count)
    value, needed = samples.steady, goal.threshold + _OPTIMISM * doubt
    lower -= max(float(samples.values.mean()) - value, 0)
    return Forecast(value - needed, lower - needed, float(np.hypot(noise, doubt)), count)


def for_limit(trace: Trace, estimator: Estimator, goal: TestForecast) -> Forecast:
    """The same against a constraint. Its error is capped, or noise would pass for a chance."""
    samples = goal.samples(goal.within(trace), estimator if estimator.exact else WIS)
    if (count := support(samples.log_weights)) < _LEAST_SUPPORT:
        return Forecast(-np.inf, -np.inf, 1.0, count)
    lower, noise = _predicted(samples, goal)
    doubt = standard_error(samples.log_weights, samples.outcomes, count)
    gain = samples.steady - goal.threshold - _OPTIMISM * doubt
    slack = gain - (float(samples.values.mean()) - lower)
    return Forecast(gain, slack, min(float(np.hypot(noise, doubt)), goal.room / 2), count)
