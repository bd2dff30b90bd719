"""The bias-corrected and accelerated bootstrap (thesis Algorithms 4.6, 4.9, 5.2). Approximate."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
from scipy.special import ndtri

from safe_rl.bounds.base import RESAMPLES, BoundMethod, Resamplable, Shifted

_CACHED = 1 << 15  # samples that fit in the processor's cache
_BLOCK = 1 << 17  # indices drawn at once: bounds memory and stays in cache


def resample(
    n: int, size: int, rng: np.random.Generator, resamples: int = RESAMPLES
) -> Iterator[np.ndarray]:
    """Yield indices below `n` in blocks of the shape (rows, size), `resamples` rows in all."""
    rows = max(1, _BLOCK // size)
    for start in range(0, resamples, rows):
        yield rng.integers(n, size=(min(rows, resamples - start), size))


def bca_quantile(
    estimate: float, resampled: np.ndarray, jackknife: np.ndarray, delta: float
) -> float:
    """Return the BCa lower bound, given the resampled and the leave-one-out estimates.

    This is Algorithm 4.6, lines 6 to 16. It interpolates between resamples on the normal scale.
    """
    count = len(resampled)
    below = np.mean(resampled < estimate)
    bias = ndtri(np.clip(below, 0.5 / count, 1 - 0.5 / count))
    deviation = jackknife.mean() - jackknife
    skew = 0.0
    if deviation.any():
        deviation = deviation / np.abs(deviation).max()
        skew = np.sum(deviation**3) / (6 * np.sum(deviation**2) ** 1.5)
    z = bias + ndtri(delta)
    level = bias + z / max(1 - skew * z, 1e-9)
    scores = ndtri(np.arange(1, count + 1) / (count + 1))
    return float(np.interp(level, scores, np.sort(resampled)))


def bca(x: Shifted, delta: float, size: int | None = None) -> float:
    """Return BCa's bound on the mean or, given `size`, the prediction of Algorithm 5.2."""
    values = x.values
    n = len(values)
    means = _resampled_means(values, size or n, x.rng, x.resamples)
    jackknife = (values.sum() - values) / (n - 1)
    return bca_quantile(values.mean(), resampled=means, jackknife=jackknife, delta=delta)


def bca_of(statistic: Resamplable, delta: float, recounts: Iterable[np.ndarray]) -> float:
    """Return BCa's bound on a statistic (Algorithms 4.9, 5.2), given blocks of resample counts."""
    resampled = np.concatenate([statistic.recounted(counts) for counts in recounts])
    return bca_quantile(statistic.estimate(), resampled, statistic.jackknife(), delta)


def _resampled_means(
    x: np.ndarray, size: int, rng: np.random.Generator, resamples: int
) -> np.ndarray:
    if len(x) <= _CACHED:
        return np.concatenate(
            [x.take(i).mean(axis=1) for i in resample(len(x), size, rng, resamples)]
        )
    # Share each resample's draws among pieces that fit the cache, which keeps the time linear.
    pieces = np.array_split(x, math.ceil(len(x) / _CACHED))
    totals = np.zeros(resamples)
    shares = rng.multinomial(size, [len(piece) / len(x) for piece in pieces], resamples)
    for piece, draws in zip(pieces, shares.T, strict=True):
        totals += [piece.take(rng.integers(len(piece), size=count)).sum() for count in draws]
    return totals / size


BOUNDS = [
    BoundMethod(
        name="bca",
        lower=bca,
        predict=bca,
        of_statistic=bca_of,
        needs_floor=False,
    )
]
