"""The closed-form inequalities of the thesis's §4.3 and §4.4. Samples have the floor 0."""

import numpy as np
from scipy.special import stdtrit


def chernoff_hoeffding(x: np.ndarray, delta: float, width: float | np.ndarray) -> float:
    """Theorem 17: mean − √(ln(1/δ)·Σ widthᵢ² / 2n²)."""
    widths = np.broadcast_to(width, x.shape)
    largest = widths.max() or 1.0
    spread = largest * np.sqrt(np.mean((widths / largest) ** 2))
    return float(x.mean() - spread * np.sqrt(np.log(1 / delta) / (2 * len(x))))


def bernstein(
    mean: np.ndarray, variance: np.ndarray, width: float | np.ndarray, n: float, delta: float
) -> np.ndarray:
    """Theorem 18 from moments: mean − 7·width·ln(2/δ)/3(n−1) − √(2·variance·ln(2/δ)/n)."""
    log = np.log(2 / delta)
    return mean - 7 * width * log / (3 * (n - 1)) - np.sqrt(2 * variance * log / n)


def maurer_pontil(x: np.ndarray, delta: float, width: float) -> float:
    """Theorem 18, the empirical Bernstein bound (MPeB)."""
    return float(bernstein(x.mean(), x.var(ddof=1), width, len(x), delta))


def anderson_massart(x: np.ndarray, delta: float) -> float:
    """Theorem 19, summed by parts so that a huge largest sample cannot cancel."""
    n = len(x)
    survival = np.maximum(1 - np.arange(n) / n - np.sqrt(np.log(2 / delta) / (2 * n)), 0)
    return float(np.diff(np.sort(x), prepend=0) @ survival)


def bubeck_maurer(x: np.ndarray, delta: float, width: float) -> float:
    """Theorem 20, the median of means. Half of δ bounds the variance of the rescaled samples."""
    n = len(x)
    log = np.log(2 / delta) + 1 / 8
    groups = int(min(8 * log, n / 2))
    means = x[: groups * (n // groups)].reshape(groups, -1).mean(axis=1)
    deviation = x.std(ddof=1) + width * np.sqrt(2 * np.log(2 / delta) / (n - 1))
    return float(np.median(means) - deviation * np.sqrt(192 * log / n))


def student(x: np.ndarray, delta: float, size: int | None = None) -> float:
    """Theorem 22, the t-test, as if there were `size` samples. Approximate."""
    n = size or len(x)
    return float(x.mean() + x.std(ddof=1) / np.sqrt(n) * stdtrit(n - 1, delta))


def bottou(weights: np.ndarray, returns: np.ndarray, delta: float) -> float:
    """Algorithm 4.10 (BEA): drop weights from the fifth largest up, then MPeB. Approximate.

    Only weights above the threshold are dropped, as in the text of §4.7. The pseudocode drops ties
    too, which would discard every episode of an on-policy log.
    """
    threshold = np.partition(weights, -5)[-5]
    return maurer_pontil(np.where(weights > threshold, 0, weights) * returns, delta, threshold)
