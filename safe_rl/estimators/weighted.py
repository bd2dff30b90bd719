"""Self-normalised means, and their resamples."""

import copy
import functools
from collections.abc import Iterable

import numpy as np
from scipy import sparse

from safe_rl.bounds import bca
from safe_rl.bounds.base import RESAMPLES
from safe_rl.data.episodes import step_indices
from safe_rl.estimators.trace import Trace
from safe_rl.objectives.outcomes import Outcome

_LOG_ZERO = -1e300
_BLOCK = 1 << 18
_LARGEST_RESAMPLE = 2000


def relative_weights(log_weights: np.ndarray) -> np.ndarray:
    """Weights over the largest of them; all 0 if that is 0."""
    return np.exp(log_weights - max(log_weights.max(), _LOG_ZERO))


def weighted_mean(log_weights: np.ndarray, values: np.ndarray) -> float:
    """WIS (3.21); 0 if every weight is 0."""
    weights = relative_weights(log_weights)
    return float(weights @ values / max(weights.sum(), 1))


def effective_sample_size(log_weights: np.ndarray) -> float:
    """(Σw)² / Σw²."""
    weights = relative_weights(log_weights)
    return float(weights.sum() ** 2 / max(weights @ weights, 1))


def linearised(log_weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Per-episode terms whose mean is WIS, and whose spread gives its standard error."""
    weights, centre = relative_weights(log_weights), weighted_mean(log_weights, values)
    return centre + weights * (values - centre) * len(weights) / max(weights.sum(), 1)


class Weighted:
    """Σₜ (Σᵢ wᵢₜ·rᵢₜ / Σᵢ wᵢₜ), CWPDIS (3.26), under any recount of the episodes.

    Finished episodes stay in the sums, with their last weight and reward 0. With one step an
    episode this is WIS. A step at which every weight is 0 is given its `worst` reward.

    Args:
        worst: The least discounted reward of each step.
        less: A number an episode whose plain mean is subtracted.
    """

    def __init__(
        self,
        log_weights: np.ndarray,
        rewards: np.ndarray,
        offsets: np.ndarray,
        worst: np.ndarray,
        less: np.ndarray | float = 0.0,
    ) -> None:
        self._inputs, self.n = (log_weights, rewards, offsets), len(offsets) - 1
        self._lengths, steps = np.diff(offsets), step_indices(offsets)
        longest = self._lengths.max()
        self._worst, self._less = worst[:longest], np.broadcast_to(less, self.n)
        self._final = log_weights[offsets[1:] - 1]
        # Weights are scaled by the largest of their step, and last weights by that of their length.
        self._scale, self._end_scale = np.full(longest, _LOG_ZERO), np.full(longest + 1, _LOG_ZERO)
        np.maximum.at(self._scale, steps, log_weights)
        np.maximum.at(self._end_scale, self._lengths, self._final)
        self._scale = np.maximum(self._scale, np.maximum.accumulate(self._end_scale)[:-1])
        weights, shape = np.exp(log_weights - self._scale[steps]), (self.n, longest)
        self._weights = sparse.csr_array((weights, steps, offsets), shape)
        self._earnings = sparse.csr_array((weights * rewards, steps, offsets), shape)
        ends = np.exp(self._final - self._end_scale[self._lengths])
        self._ends = sparse.csr_array((ends, self._lengths, np.arange(self.n + 1)))

    @classmethod
    def per_decision(cls, trace: Trace, outcome: Outcome) -> "Weighted":
        """CWPDIS, normalised."""
        data, spec = trace.data, outcome.spec
        worst = spec.step_limits[0] * spec.discounts / spec.span
        rewards = outcome.discounted(data) / spec.span
        return cls(trace.log_weights, rewards, data.offsets, worst, spec.low / spec.span)

    @classmethod
    def whole(cls, log_weights: np.ndarray, outcomes: np.ndarray) -> "Weighted":
        """WIS of normalised outcomes."""
        return cls(log_weights, outcomes, np.arange(len(outcomes) + 1), np.zeros(1))

    def less(self, more: np.ndarray | float) -> "Weighted":
        """The same estimate, less the plain mean of one more number an episode."""
        other = copy.copy(self)
        other._less = self._less + more
        return other

    def _sums(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with np.errstate(divide="ignore"):
            ended = np.log(counts @ self._ends) + self._end_scale
        ended = np.logaddexp.accumulate(ended, axis=1)[:, :-1]
        return counts @ self._earnings, counts @ self._weights + np.exp(ended - self._scale)

    def _total(self, earnings: np.ndarray, weights: np.ndarray) -> np.ndarray:
        means = np.broadcast_to(self._worst, weights.shape).copy()
        return np.divide(earnings, weights, out=means, where=weights > 0).sum(axis=1)

    def recounted(self, counts: np.ndarray) -> np.ndarray:
        """The estimate for each row of `counts` (rows, episodes)."""
        return self._total(*self._sums(counts)) - counts @ self._less / counts.sum(axis=1)

    def estimate(self) -> float:
        """The estimate itself."""
        return float(self.recounted(np.ones((1, self.n)))[0])

    def jackknife(self) -> np.ndarray:
        """The estimates with each episode left out, in linear time from the full sums."""
        earnings, weights = self._sums(np.ones((1, self.n)))
        result, steps = np.empty(self.n), np.arange(len(self._scale))
        dominant = np.zeros(self.n, dtype=bool)
        size = max(1, _BLOCK // len(steps))
        for rows in (slice(start, start + size) for start in range(0, self.n, size)):
            ended = steps >= self._lengths[rows, None]
            own = self._weights[rows].toarray()
            own += np.exp(np.where(ended, self._final[rows, None] - self._scale, -np.inf))
            result[rows] = self._total(earnings - self._earnings[rows].toarray(), weights - own)
            dominant[rows] = (own > (1 - 1e-6) * weights).any(axis=1)
        for episode in np.flatnonzero(dominant):  # subtracting its weight would cancel every digit
            result[episode] = self._without(int(episode))
        return result - (self._less.sum() - self._less) / (self.n - 1)

    def _without(self, episode: int) -> float:
        log_weights, rewards, offsets = self._inputs
        log_weights = log_weights.copy()
        log_weights[offsets[episode] : offsets[episode + 1]] = -np.inf
        return Weighted(log_weights, rewards, offsets, self._worst).estimate()


def recounts(
    n: int, size: int, rng: np.random.Generator, resamples: int = RESAMPLES
) -> Iterable[np.ndarray]:
    """Blocks (rows, n) of how often each episode comes up in a resample of `size`."""
    for picks in bca.resample(n, size, rng, resamples):
        cells = picks + n * np.arange(len(picks))[:, None]
        yield np.bincount(cells.ravel(), minlength=n * len(picks)).reshape(-1, n).astype(float)


@functools.lru_cache(maxsize=2)
def fixed_recounts(n: int, size: int, resamples: int) -> list[np.ndarray]:
    """`recounts` that are the same at every call, so that a search sees a fixed function."""
    rng = np.random.default_rng(0)
    if size > _LARGEST_RESAMPLE:  # drawing the counts directly is then the cheaper way
        return [rng.multinomial(size, np.full(n, 1 / n), resamples).astype(float)]
    return [np.concatenate(list(recounts(n, size, rng, resamples)))]
