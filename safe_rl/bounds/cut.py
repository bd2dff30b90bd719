"""The collapsed upper tail (CUT) inequality of the thesis's §4.8, for samples ≥ 0.

It truncates the samples at a threshold c, and applies the empirical Bernstein bound.
"""

import numpy as np

from safe_rl.bounds.base import BoundMethod, Shifted
from safe_rl.bounds.classical import anderson_massart, bernstein

_LEAST_THRESHOLD = 1.0  # c_min of Algorithm 4.11, in the samples' units


def cut_at(x: np.ndarray, delta: float, c: float | np.ndarray, size: int | None = None) -> float:
    """Return Theorem 23's bound for thresholds fixed beforehand, or (4.15) given a `size`."""
    z = np.minimum(x, c) / c
    return float(bernstein(z.mean(), z.var(ddof=1), 1, size or len(x), delta) / np.mean(1 / c))


def confidence_at(x: np.ndarray, value: float, c: float | np.ndarray) -> float:
    """Return the confidence with which Theorem 23 gives the lower bound `value` (Corollary 7)."""
    n = len(x)
    z = np.minimum(x, c) / c
    k1 = 7 * n / (3 * (n - 1))
    k2 = np.sqrt(2 * n * z.var(ddof=1))
    k3 = value * n * np.mean(1 / c) - z.sum()
    if k3 >= 0:
        return 0.0
    k4 = (np.sqrt(k2**2 - 4 * k1 * k3) - k2) / (2 * k1)
    return float(max(0.0, 1 - 2 * np.exp(-(k4**2))))


def best_threshold(x: np.ndarray, delta: float, size: int) -> float:
    """Return the c ≥ c_min that maximises (4.15), among the samples and a fine geometric grid."""
    n = len(x)
    x = np.sort(x)
    if n < 2:
        return float(x.max(initial=_LEAST_THRESHOLD))
    grid = np.geomspace(_LEAST_THRESHOLD, max(x[-1], _LEAST_THRESHOLD), 200)
    c = np.concatenate([grid, x[x > _LEAST_THRESHOLD]])
    kept = np.searchsorted(x, c)
    total = np.append(0, np.cumsum(x))[kept] + (n - kept) * c
    squares = np.append(0, np.cumsum(x**2))[kept] + (n - kept) * c**2
    variance = np.maximum(squares - total**2 / n, 0) / (n - 1)
    return float(c[np.argmax(bernstein(total / n, variance, c, size, delta))])


def split_threshold(
    x: np.ndarray, delta: float, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """Return the samples left to test, and c from the other fifth (Algorithm 4.11, lines 1–3)."""
    pre, post = np.split(rng.permutation(np.minimum(x, 1e100)), [len(x) // 5])
    return post, best_threshold(pre, delta, len(post))


def cut(x: Shifted, delta: float) -> float:
    """Return CUT's lower bound (Algorithm 4.11)."""
    if x.thresholds is not None:
        return cut_at(x.values, delta, x.thresholds)
    post, c = split_threshold(x.values, delta, x.rng)
    return cut_at(post, delta, c)


def cut_or_am(x: Shifted, delta: float) -> float:
    """Return the better of CUT and AM, each at half of δ (§4.11)."""
    return max(cut(x, delta / 2), anderson_massart(x.values, delta / 2))


def confidence(x: Shifted, value: float) -> float:
    """Return Corollary 7's confidence, by default with the threshold that δ = 0.05 would choose."""
    if x.thresholds is not None:
        return confidence_at(x.values, value, x.thresholds)
    post, c = split_threshold(x.values, 0.05, x.rng)
    return confidence_at(post, value, c)


def predict_cut(x: Shifted, delta: float, size: int) -> float:
    """Return the bound that `size` such samples are predicted to give (Algorithm 5.1)."""
    values = x.values
    if len(values) == 2:  # none can be spared to choose c
        return cut_at(values, delta, best_threshold(values, delta, size), size)
    spared = 1 if len(values) < 200 else len(values) // 20
    values = x.rng.permutation(values)
    return cut_at(values[spared:], delta, best_threshold(values[:spared], delta, size), size)


CUT = BoundMethod(
    name="cut",
    lower=cut,
    exact=True,
    predict=predict_cut,
    confidence=confidence,
    collapses=True,
)
BOUNDS = [
    CUT,
    BoundMethod(
        name="cut+am",
        lower=cut_or_am,
        exact=True,
        predict=predict_cut,
        needs_identical=True,
        collapses=True,
    ),
]
