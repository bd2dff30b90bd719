"""The closed-form inequalities of the thesis's §4.3 and §4.4. Samples have the floor 0."""

import numpy as np
from scipy.special import stdtrit

from safe_rl.bounds.base import BoundMethod


def chernoff_hoeffding(x: np.ndarray, delta: float, width: float | np.ndarray) -> float:
    """Return the bound of Theorem 17 (CH): mean − √(ln(1/δ)·Σ widthᵢ² / 2n²)."""
    widths = np.broadcast_to(width, x.shape)
    largest = widths.max() or 1.0
    spread = largest * np.sqrt(np.mean((widths / largest) ** 2))
    return float(x.mean() - spread * np.sqrt(np.log(1 / delta) / (2 * len(x))))


def bernstein(
    mean: np.ndarray, variance: np.ndarray, width: float | np.ndarray, n: float, delta: float
) -> np.ndarray:
    """Return Theorem 18's bound: mean − 7·width·ln(2/δ)/3(n−1) − √(2·variance·ln(2/δ)/n)."""
    log = np.log(2 / delta)
    return mean - 7 * width * log / (3 * (n - 1)) - np.sqrt(2 * variance * log / n)


def maurer_pontil(x: np.ndarray, delta: float, width: float) -> float:
    """Return the bound of Theorem 18, the empirical Bernstein bound (MPeB)."""
    return float(bernstein(x.mean(), x.var(ddof=1), width, len(x), delta))


def anderson_massart(x: np.ndarray, delta: float) -> float:
    """Return the bound of Theorem 19 (AM), summed by parts so that a huge sample cannot cancel."""
    n = len(x)
    survival = np.maximum(1 - np.arange(n) / n - np.sqrt(np.log(2 / delta) / (2 * n)), 0)
    return float(np.diff(np.sort(x), prepend=0) @ survival)


def bubeck_maurer(x: np.ndarray, delta: float, width: float) -> float:
    """Return the bound of Theorem 20 (BM), a median of means. Half of δ bounds the variance."""
    n = len(x)
    log = np.log(2 / delta) + 1 / 8
    groups = int(min(8 * log, n / 2))
    means = x[: groups * (n // groups)].reshape(groups, -1).mean(axis=1)
    deviation = x.std(ddof=1) + width * np.sqrt(2 * np.log(2 / delta) / (n - 1))
    return float(np.median(means) - deviation * np.sqrt(192 * log / n))


def student(x: np.ndarray, delta: float, size: int | None = None) -> float:
    """Return the t-test's approximate bound (Theorem 22), as if there were `size` samples."""
    n = size or len(x)
    return float(x.mean() + x.std(ddof=1) / np.sqrt(n) * stdtrit(n - 1, delta))


def bottou(x: np.ndarray, weights: np.ndarray, delta: float) -> float:
    """Return the approximate bound of Algorithm 4.10 (BEA): MPeB without the largest weights.

    Weights above the fifth largest are dropped, as in the text of §4.7. The pseudocode drops ties
    too, which would discard every episode of an on-policy log.
    """
    threshold = np.partition(weights, -5)[-5]
    return maurer_pontil(np.where(weights > threshold, 0, x), delta, threshold)


STUDENT = BoundMethod(
    name="ttest",
    lower=lambda x, delta: student(x.values, delta),
    predict=lambda x, delta, size: student(x.values, delta, size),
    needs_floor=False,
)
BOUNDS = [
    STUDENT,
    BoundMethod(
        name="ch",
        lower=lambda x, delta: chernoff_hoeffding(x.values, delta, x.width),
        exact=True,
        least_samples=1,
        needs_ceiling=True,
    ),
    BoundMethod(
        name="mpeb",
        lower=lambda x, delta: maurer_pontil(x.values, delta, x.width.max()),
        exact=True,
        needs_ceiling=True,
    ),
    BoundMethod(
        name="am",
        lower=lambda x, delta: anderson_massart(x.values, delta),
        exact=True,
        least_samples=1,
        needs_identical=True,
    ),
    BoundMethod(
        name="bm",
        lower=lambda x, delta: bubeck_maurer(x.values, delta, x.width.max()),
        exact=True,
        needs_ceiling=True,
        needs_identical=True,
        needs_mixing=True,
    ),
    BoundMethod(
        name="bea",
        lower=lambda x, delta: bottou(x.values, x.weights, delta),
        least_samples=5,
        needs_identical=True,
        needs_weights=True,
    ),
]
