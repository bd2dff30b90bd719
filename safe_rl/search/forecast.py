"""How a CMA-ES candidate would fare in the test, judged on the episodes it was fitted to (§5.3).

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
from safe_rl.search.upcoming import UpcomingCheck

_LEAST_SUPPORT = 2.0  # episodes: fewer have no spread from which to judge an error
# The standard errors that an estimate is taken to owe to the search's having chosen it. It is a
# tuned choice: more wastes fewer tests, and passes up more real gains.
_OPTIMISM = 0.5
_HOPELESS = -1e100  # a score below all others, but finite so that CMA-ES can rank it


@dataclass(frozen=True)
class Forecast:
    """A `Forecast` holds a candidate's prospects in one check, in normalised units.

    Attributes:
        gain: How far the candidate's estimated value is above the threshold.
        slack: How far the bound that the test is predicted to give is above the threshold.
        error: The standard error of `slack`.
        support: How many episodes the forecast effectively rests on.
        limits: In the return's forecast, a forecast for each further constraint.
    """

    gain: float
    slack: float
    error: float
    support: float
    limits: tuple["Forecast", ...] = ()

    @property
    def passes(self) -> bool:
        """Whether each check is likelier to pass than to fail."""
        is_likely = all(check.slack >= 0 for check in (self, *self.limits))
        return is_likely and self.support >= _LEAST_SUPPORT

    @property
    def score(self) -> float:
        """The objective f of §5.4.2, smoothed. It ranks candidates in three tiers.

        First come those that gain, by their gain times their chance to pass. Then come those that
        gain nothing, by their predicted bound. Last are those with too little support.
        """
        if self.support < _LEAST_SUPPORT or not np.isfinite(self.slack):
            return _HOPELESS * (1 + 1 / (1 + self.support))
        if self.gain <= 0:
            shortfall = sum(min(limit.slack, 0) for limit in self.limits)
            return max(self.slack + shortfall, _HOPELESS)
        log_chance = sum(_log_chance_to_pass(check) for check in (self, *self.limits))
        log_expected_gain = np.log(self.gain) + log_chance
        # This rises with the expected gain, and stays above 0 even where that would underflow.
        return float(1 / (1 + np.logaddexp(0, -log_expected_gain)))


def _log_chance_to_pass(check: Forecast) -> float:
    """Return log Φ(slack/error), kept finite."""
    return log_ndtr(max(check.slack, -1e9) / max(check.error, 1e-12))


def for_return(trace: Trace, estimator: Estimator, check: UpcomingCheck) -> Forecast:
    """Return the prospects in the return's check of a candidate with this training trace."""
    log_weights = np.add.reduceat(trace.log_ratios, trace.data.offsets[:-1])
    count = support(log_weights)
    if count < _LEAST_SUPPORT:
        return _unsupported(count)
    samples = check.samples(_with_mean_weight_of_one(trace, log_weights), _stand_in(estimator))
    lower, test_error = _predicted_bound(samples, check)
    training_error = standard_error(log_weights, samples.outcomes, count)
    value = samples.steady
    needed = check.threshold + _OPTIMISM * training_error
    # Whatever the samples' mean has above the steadier estimate is luck that the test will lack.
    lower -= max(float(samples.values.mean()) - value, 0)
    error = float(np.hypot(test_error, training_error))
    return Forecast(gain=value - needed, slack=lower - needed, error=error, support=count)


def for_limit(trace: Trace, estimator: Estimator, check: UpcomingCheck) -> Forecast:
    """Return the prospects in a constraint's check of a candidate with this training trace."""
    samples = check.samples(check.in_subgroup(trace), _stand_in(estimator))
    count = support(samples.log_weights)
    if count < _LEAST_SUPPORT:
        return _unsupported(count)
    lower, test_error = _predicted_bound(samples, check)
    training_error = standard_error(samples.log_weights, samples.outcomes, count)
    gain = samples.steady - check.threshold - _OPTIMISM * training_error
    bound_width = float(samples.values.mean()) - lower
    # Without a cap, a candidate outside the limit could buy a chance to pass by being noisy.
    error = min(float(np.hypot(test_error, training_error)), check.wanted_slack / 2)
    return Forecast(gain=gain, slack=gain - bound_width, error=error, support=count)


def _unsupported(count: float) -> Forecast:
    return Forecast(gain=-np.inf, slack=-np.inf, error=1.0, support=count)


def _stand_in(estimator: Estimator) -> Estimator:
    """Forecast a weighted estimator by the normal limit of WIS, which needs no resamples."""
    return estimator if estimator.exact else WIS


def support(log_weights: np.ndarray) -> float:
    """Return the effective sample size, or Σw if that is less: vanished weights are no evidence."""
    return min(effective_sample_size(log_weights), float(capped(log_weights).sum()))


def standard_error(log_weights: np.ndarray, outcomes: np.ndarray, count: float) -> float:
    """Return the standard error of WIS (3.21) on `count` effective episodes.

    One of them is given the variance of the whole log, so that a few which agree are not trusted.
    """
    mean = weighted_mean(log_weights, outcomes)
    variance = weighted_mean(log_weights, (outcomes - mean) ** 2)
    return float(np.sqrt(((count - 1) * variance + outcomes.var()) / count**2))


def _with_mean_weight_of_one(trace: Trace, log_weights: np.ndarray) -> Trace:
    """Return the trace with its final weights, `log_weights`, scaled to their true mean of 1."""
    log_mean = log_weights.max() + np.log(relative_weights(log_weights).mean())
    first_rows = trace.data.offsets[:-1]
    log_ratios = trace.log_ratios.copy()
    log_ratios[first_rows] -= log_mean
    log_max_ratios = trace.log_max_ratios
    if log_max_ratios is not None:
        log_max_ratios = log_max_ratios.copy()
        log_max_ratios[first_rows] -= log_mean
    return Trace(trace.data, log_ratios, log_max_ratios, trace.tables)


def _predicted_bound(samples: Samples, check: UpcomingCheck) -> tuple[float, float]:
    """Return the bound that the test is predicted to give, and that bound's standard error."""
    bound = check.plan.bound
    delta = check.plan.delta
    size = check.subgroup_size
    if bound.collapses:
        lower, error = predicted_cut(samples.values - samples.low, delta, size)
        return samples.low + lower, error
    if bound.needs_floor:
        lower = check.predicted_bound(samples)
    else:
        lower = student(samples.values, delta, size)
    return lower, float(samples.values.std() / np.sqrt(size))


def predicted_cut(x: np.ndarray, delta: float, size: int) -> tuple[float, float]:
    """Predict the CUT bound (4.15) on `size` samples like `x`, and return its standard error too.

    Algorithm 5.1 takes c from a single sample of under 200, which cuts off whatever a better policy
    gains. The test chooses c far better than that, so here all the samples choose it.
    """
    x = np.clip(x, 0, 1e100)  # so that squares stay finite
    tested = max(size - size // 5, 2)  # Algorithm 4.11 spends a fifth of the samples on choosing c
    c = cut.best_threshold(x, delta, tested)
    return cut.cut_at(x, delta, c, tested), float(np.minimum(x, c).std() / np.sqrt(tested))
