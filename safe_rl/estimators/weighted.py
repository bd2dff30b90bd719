"""The arithmetic of self-normalised (weighted) importance sampling, and of its bootstrap."""

import copy
import functools
from collections.abc import Iterable

import numpy as np
from scipy import sparse

from safe_rl.bounds import bca
from safe_rl.bounds.base import RESAMPLES
from safe_rl.data.offsets import step_indices
from safe_rl.estimators.trace import Trace
from safe_rl.objectives.outcomes import Outcome

_LOG_ZERO = -1e300  # stands for log 0 where one would be subtracted, since −inf − (−inf) is NaN
_BLOCK = 1 << 18  # cells of the dense (episodes, steps) arrays that the jackknife holds at once
# An episode that has more than this share of a step's weight dominates that step. Subtracting its
# weight from the total would lose six or more of float64's sixteen digits.
_DOMINANT_SHARE = 1 - 1e-6
# For a resample larger than this, drawing counts is faster than drawing episodes. The value is a
# rough crossover point, and both ways draw from the same distribution.
_MAX_SIZE_TO_DRAW_EPISODES = 2000


def relative_weights(log_weights: np.ndarray) -> np.ndarray:
    """Return the weights divided by the largest one, or all zeros if every weight is 0.

    The result cannot overflow. Its sum is at least 1 unless it is 0, so the functions below guard
    their divisions with `max(..., 1)`.
    """
    return np.exp(log_weights - max(log_weights.max(), _LOG_ZERO))


def weighted_mean(log_weights: np.ndarray, values: np.ndarray) -> float:
    """Return Σwx / Σw, which is WIS (3.21), or 0 if every weight is 0."""
    weights = relative_weights(log_weights)
    return float(weights @ values / max(weights.sum(), 1))


def effective_sample_size(log_weights: np.ndarray) -> float:
    """Return the effective sample size, (Σw)² / Σw²."""
    weights = relative_weights(log_weights)
    return float(weights.sum() ** 2 / max(weights @ weights, 1))


def linearised(log_weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return one term per episode, such that the terms' mean is WIS (the delta method).

    The standard error of the terms' mean approximates that of WIS.
    """
    weights = relative_weights(log_weights)
    mean = weighted_mean(log_weights, values)
    return mean + weights * (values - mean) * len(weights) / max(weights.sum(), 1)


class SelfNormalisedSum:
    """A `SelfNormalisedSum` computes CWPDIS (3.26), Σₜ (Σᵢ wᵢₜ·rᵢₜ / Σᵢ wᵢₜ), on any resample.

    Here i is an episode and t a step. An episode that has ended stays in the later sums, with its
    final weight and a reward of 0. If every episode has one step, the sum is WIS.

    Args:
        log_weights: The logarithm of wᵢₜ, for the steps of all episodes end to end.
        rewards: The discounted rewards rᵢₜ, in the same layout.
        offsets: The row at which each episode begins, followed by the number of rows.
        worst: The least discounted reward possible at each t. It is used where every weight is 0.
        baseline: A number, or one for each episode, whose plain mean is subtracted from the sum.
    """

    def __init__(
        self,
        log_weights: np.ndarray,
        rewards: np.ndarray,
        offsets: np.ndarray,
        worst: np.ndarray,
        baseline: np.ndarray | float = 0.0,
    ) -> None:
        self._log_weights = log_weights
        self._rewards = rewards
        self._offsets = offsets
        self._n = len(offsets) - 1
        self._lengths = np.diff(offsets)
        self._final_log_weights = log_weights[offsets[1:] - 1]
        longest = self._lengths.max()
        self._worst = worst[:longest]
        self.baseline = np.broadcast_to(baseline, self._n)

        # To avoid overflow, each weight is divided by the largest one that it is summed with. For
        # the final weights, that is the largest among the episodes of the same length.
        self._log_scale_by_length = np.full(longest + 1, _LOG_ZERO)
        np.maximum.at(self._log_scale_by_length, self._lengths, self._final_log_weights)
        # For step t, it is the largest among the running episodes and those that have ended.
        steps = step_indices(offsets)
        largest_running = np.full(longest, _LOG_ZERO)
        np.maximum.at(largest_running, steps, log_weights)
        largest_ended = np.maximum.accumulate(self._log_scale_by_length)[:-1]
        self._log_scale_by_step = np.maximum(largest_running, largest_ended)

        # Each matrix has a row per episode, so `counts @ matrix` sums over a resample.
        weights = np.exp(log_weights - self._log_scale_by_step[steps])
        shape = (self._n, longest)
        self._weights = sparse.csr_array((weights, steps, offsets), shape)
        self._weighted_rewards = sparse.csr_array((weights * rewards, steps, offsets), shape)
        final_weights = np.exp(self._final_log_weights - self._log_scale_by_length[self._lengths])
        self._final_weights_by_length = sparse.csr_array(
            (final_weights, self._lengths, np.arange(self._n + 1))
        )

    def minus(self, baseline: np.ndarray | float) -> "SelfNormalisedSum":
        """Return the same sum with the plain mean of `baseline` subtracted too."""
        other = copy.copy(self)
        other.baseline = self.baseline + baseline
        return other

    def estimate(self) -> float:
        """Return the estimate on the episodes as they are."""
        return float(self.recounted(np.ones((1, self._n)))[0])

    def recounted(self, counts: np.ndarray) -> np.ndarray:
        """Return the estimate on each resample. `counts` has the shape (resamples, episodes)."""
        numerators, denominators = self._sums_by_step(counts)
        mean_baseline = counts @ self.baseline / counts.sum(axis=1)
        return self._sum_of_ratios(numerators, denominators) - mean_baseline

    def jackknife(self) -> np.ndarray:
        """Return the estimates that leave out one episode each.

        Each episode's terms are subtracted from the full sums, so the time is linear in n.
        """
        numerators, denominators = self._sums_by_step(np.ones((1, self._n)))
        steps = np.arange(len(self._log_scale_by_step))
        estimates = np.empty(self._n)
        is_dominant = np.zeros(self._n, dtype=bool)
        block_size = max(1, _BLOCK // len(steps))
        for start in range(0, self._n, block_size):
            block = slice(start, start + block_size)
            has_ended = steps >= self._lengths[block, None]
            scaled_final = self._final_log_weights[block, None] - self._log_scale_by_step
            own_weights = self._weights[block].toarray()
            own_weights += np.exp(np.where(has_ended, scaled_final, -np.inf))
            own_terms = self._weighted_rewards[block].toarray()
            estimates[block] = self._sum_of_ratios(
                numerators - own_terms, denominators - own_weights
            )
            is_dominant[block] = (own_weights > _DOMINANT_SHARE * denominators).any(axis=1)
        for episode in np.flatnonzero(is_dominant):
            estimates[episode] = self._recomputed_without(int(episode))
        return estimates - (self.baseline.sum() - self.baseline) / (self._n - 1)

    def _sums_by_step(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return Σᵢ wᵢₜ·rᵢₜ and Σᵢ wᵢₜ, scaled alike, each of the shape (resamples, steps)."""
        with np.errstate(divide="ignore"):
            log_ending = np.log(counts @ self._final_weights_by_length) + self._log_scale_by_length
        log_ended = np.logaddexp.accumulate(log_ending, axis=1)[:, :-1]
        denominators = counts @ self._weights + np.exp(log_ended - self._log_scale_by_step)
        return counts @ self._weighted_rewards, denominators

    def _sum_of_ratios(self, numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
        ratios = np.broadcast_to(self._worst, denominators.shape).copy()
        np.divide(numerators, denominators, out=ratios, where=denominators > 0)
        return ratios.sum(axis=1)

    def _recomputed_without(self, episode: int) -> float:
        """Return the sum with one episode's weights set to 0, and with no baseline."""
        log_weights = self._log_weights.copy()
        log_weights[self._offsets[episode] : self._offsets[episode + 1]] = -np.inf
        return SelfNormalisedSum(
            log_weights, rewards=self._rewards, offsets=self._offsets, worst=self._worst
        ).estimate()


def wis(log_weights: np.ndarray, outcomes: np.ndarray) -> SelfNormalisedSum:
    """Return WIS (3.21) of normalised outcomes, in the form that can be resampled."""
    one_step_each = np.arange(len(outcomes) + 1)
    return SelfNormalisedSum(log_weights, outcomes, offsets=one_step_each, worst=np.zeros(1))


def cwpdis(trace: Trace, outcome: Outcome) -> SelfNormalisedSum:
    """Return CWPDIS (3.26) of the normalised outcome, in the form that can be resampled."""
    spec = outcome.spec
    return SelfNormalisedSum(
        trace.log_weights,
        rewards=outcome.discounted(trace.data) / spec.span,
        offsets=trace.data.offsets,
        worst=spec.step_limits[0] * spec.discounts / spec.span,
        baseline=spec.low / spec.span,
    )


def resample_counts(
    n: int, size: int, rng: np.random.Generator, resamples: int = RESAMPLES
) -> Iterable[np.ndarray]:
    """Yield how often each of `n` episodes comes up in resamples of `size` episodes.

    The resamples come in blocks of the shape (some resamples, n), which limits the memory used.
    """
    for picks in bca.resample(n, size, rng, resamples):
        # Giving each resample its own n bins lets one `bincount` count them all.
        bins = picks + n * np.arange(len(picks))[:, None]
        yield np.bincount(bins.ravel(), minlength=n * len(picks)).reshape(-1, n).astype(float)


@functools.lru_cache(maxsize=2)
def fixed_resample_counts(n: int, size: int, resamples: int) -> list[np.ndarray]:
    """Return the same `resample_counts` at every call, so that a search sees no sampling noise."""
    rng = np.random.default_rng(0)
    if size > _MAX_SIZE_TO_DRAW_EPISODES:
        return [rng.multinomial(size, np.full(n, 1 / n), resamples).astype(float)]
    return [np.concatenate(list(resample_counts(n, size, rng, resamples)))]
