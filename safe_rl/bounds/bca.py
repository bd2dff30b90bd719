"""The bias-corrected and accelerated bootstrap (thesis Algorithms 4.6, 4.9, 5.2). Approximate."""

from collections.abc import Iterator

import numpy as np
from scipy.special import ndtri

RESAMPLES = 2000
_BLOCK = 1 << 17  # indices drawn at once: bounds memory and stays in cache


def resample(
    n: int, size: int, rng: np.random.Generator, resamples: int = RESAMPLES
) -> Iterator[np.ndarray]:
    """Blocks (rows, size) of indices below n, `resamples` rows in all."""
    rows = max(1, _BLOCK // size)
    for start in range(0, resamples, rows):
        yield rng.integers(n, size=(min(rows, resamples - start), size))


def bca_quantile(
    estimate: float, resampled: np.ndarray, jackknife: np.ndarray, delta: float
) -> float:
    """Algorithm 4.6, lines 6 to 16, interpolating between resamples on the normal scale."""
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


def bca(
    x: np.ndarray,
    delta: float,
    rng: np.random.Generator,
    size: int | None = None,
    resamples: int = RESAMPLES,
) -> float:
    """BCa for a mean; with `size`, the prediction of Algorithm 5.2."""
    n = len(x)
    means = [x.take(rows).mean(axis=1) for rows in resample(n, size or n, rng, resamples)]
    return bca_quantile(x.mean(), np.concatenate(means), (x.sum() - x) / (n - 1), delta)
