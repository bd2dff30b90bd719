"""Gaffke's bound: the δ-quantile of Σ Dᵢxᵢ, with D uniform on the simplex and x₀ = 0 added.

It is exact for independent samples xᵢ ≥ 0 whose means are all at most μ (conjectured by Gaffke,
2005; proved by Vlassis and Thomas, arXiv:2607.08415). Writing D as normalised unit exponentials E,

    P(Σ Dᵢxᵢ ≤ m) = P(Σ Eᵢyᵢ ≤ 0),   yᵢ = xᵢ/m − 1,

and the right side has the moment generating function Π 1/(1 − s·yᵢ), which is inverted here.
"""

from collections.abc import Callable

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, ndtri

from safe_rl.bounds.base import BoundMethod, Shifted

_LARGEST_RATIO = 1e100  # lowering a sample keeps the bound valid, and this keeps squares finite
# Factors whose |aᵢ·τ| stays below this radius enter through a power series with this many terms.
# The radius trades the series' error against the number of factors that are evaluated one by one.
_SERIES_RADIUS = 0.5
_SERIES_TERMS = 16
_HALVINGS = 13  # the most times that the integration's step is halved; it stops once it converges
_BLOCK = 16_384  # samples handled at once, which limits the memory used
Tally = tuple[np.ndarray, np.ndarray]  # values in order, and how often each occurs


def gaffke(x: np.ndarray, delta: float) -> float:
    """Return the 1−δ lower bound for samples `x` ≥ 0 of shape (n,).

    This is Newton's method for the m at which P(Σ Dᵢxᵢ ≤ m) = δ. It keeps a bracket around that m,
    and falls back on bisection whenever a step leaves the bracket.
    """
    scale = x.max()
    if scale == 0:
        return 0.0
    exact, coarse = _tally(x / scale)
    below = 0.0
    above = 1.0
    group_means, group_sizes = coarse
    # The saddlepoint formula adds x₀ itself, so the first group is left out.
    m = float(saddlepoint_bound(group_means[1:], group_sizes[1:], delta))
    for _ in range(200):
        if not below < m < above:
            m = np.sqrt(below) * np.sqrt(above) if below else above / 16
        log_p, slope = _log_tail(exact, coarse, m)
        miss = np.log(delta) - log_p
        if miss > 0:
            below = m
        else:
            above = m
        # log P is concave in m, so a Newton step never lands above the quantile.
        step = miss / slope if slope > 0 else np.inf
        m *= 1 + step
        if abs(miss) < 1e-2 and abs(miss * step) < 1e-10:
            return float(min(m, above) * scale)
        if above - below <= 1e-14 * above:
            break
    return float(below * scale)


def tail_probability(x: np.ndarray, m: float) -> float:
    """Return P(Σ Dᵢxᵢ ≤ m), which is the p-value of "the mean is at most m"."""
    if m >= x.max():
        return 1.0
    if m > 0:
        exact, coarse = _tally(x)
        log_p, _slope = _log_tail(exact, coarse, m)
        return float(np.exp(log_p))
    return 0.0


def _tally(x: np.ndarray) -> tuple[Tally, Tally]:
    """Return two tallies of the samples with x₀ = 0 added: an exact one, and a coarse one."""
    x = np.sort(np.append(x, 0.0))
    starts = np.flatnonzero(np.append(True, x[1:] != x[:-1]))
    means, sizes = summarise(x[1:], in_order=True)
    exact = (x[starts], np.diff(starts, append=len(x)))
    coarse = (np.append(0, means), np.append(1, sizes))
    return exact, coarse


def _log_tail(exact: Tally, coarse: Tally, m: float) -> tuple[float, float]:
    """Return log P(Σ Dᵢxᵢ ≤ m) and its derivative in log m.

    The inversion runs along s = −q(1 + iτ). With aᵢ = q·yᵢ/(1 + q·yᵢ) and φ(τ) = Π 1/(1 + iτaᵢ),

        P = Π 1/(1 + q·yᵢ) · (1/π) ∫₀^∞ Re φ(τ)/(1 + iτ) dτ.

    Any q in (0, 1) gives the same P; the saddlepoint makes the integrand a bump. So the grouped
    samples are good enough to choose q, and the bump's width and reach.
    """
    values, counts = coarse
    y = _excess(values, m)
    q = expit(brentq(lambda v: counts @ (y / (1 / expit(v) + y)) + 1, -40, 30, xtol=1e-4))
    a = y / (1 / q + y)
    width = 1 / np.sqrt(counts @ a**2 + 1)
    # Go out until the integrand, relative to the bump's area, has fallen to about exp(−56/2).
    reach = 8 * width
    while counts @ np.log1p((reach * a) ** 2) + np.log1p(reach**2) < 56 + 2 * np.log(reach / width):
        reach *= 2
    log_factor, phi = _characteristic(exact, m, q, reach)
    tail, density = _integrate(phi, width, reach)
    log_p = min(float(np.log(tail / np.pi) + log_factor), 0.0)
    slope = float((counts.sum() - 1) * q * density / tail)
    return log_p, slope


def _excess(values: np.ndarray, m: float) -> np.ndarray:
    """Return yᵢ = xᵢ/m − 1."""
    return np.minimum(values, m * _LARGEST_RATIO) / m - 1


def _characteristic(
    samples: Tally, m: float, q: float, reach: float
) -> tuple[float, Callable[[np.ndarray], np.ndarray]]:
    """Return log Π 1/(1 + q·yᵢ), and a function that gives φ(τ·reach) for τ in [0, 1].

    The many small aᵢ enter through their power sums, so that evaluating φ costs little.
    """
    values, all_counts = samples
    log_factor = 0.0
    series = np.zeros(_SERIES_TERMS + 1)
    large = []
    for start in range(0, len(values), _BLOCK):
        y = q * _excess(values[start : start + _BLOCK], m)
        counts = all_counts[start : start + _BLOCK]
        log_factor -= counts @ np.log1p(y)
        a = reach * y / (1 + y)
        small = np.abs(a) < _SERIES_RADIUS
        large.append((a[~small], counts[~small]))
        power = counts * small.astype(float)
        radius = np.abs(a, where=small, out=np.zeros_like(a)).max()
        for k in range(1, _SERIES_TERMS + 1):
            power *= a
            series[-1 - k] += power.sum() / k
            if radius**k < 1e-16:
                break
    rest, rest_counts = map(np.concatenate, zip(*large, strict=True))

    def evaluate(tau: np.ndarray) -> np.ndarray:
        log_phi = np.polyval(series, -1j * tau)
        for start in range(0, len(rest), 64):
            z = np.outer(tau, rest[start : start + 64])
            n = rest_counts[start : start + 64]
            log_phi -= np.log1p(z * z) @ n / 2 + 1j * (np.arctan(z) @ n)
        return np.exp(log_phi)

    return log_factor, evaluate


def _integrate(phi: Callable[[np.ndarray], np.ndarray], width: float, reach: float) -> np.ndarray:
    """Return ∫ Re φ/(1 + iτ) and ∫ Re φ, by the trapezoid rule in v, where τ = width·sinh v."""

    def total(v: np.ndarray) -> np.ndarray:
        tau = width * np.sinh(v)
        terms = phi(tau / reach) * (width * np.cosh(v))
        return np.array([(terms / (1 + 1j * tau)).real.sum(), terms.real.sum()])

    end = np.arcsinh(reach / width)
    step = 1 / 8
    result = step * (width / 2 + total(np.arange(step, end, step)))
    for _ in range(_HALVINGS):
        previous = result
        step /= 2
        result = previous / 2 + step * total(np.arange(step, end, 2 * step))
        if abs(result[0] - previous[0]) < 1e-9 * result[0]:
            break
    return result


def summarise(
    x: np.ndarray, groups: int = 96, *, in_order: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Group the samples (..., n) by rank, and return each group's mean and size.

    There are at most about `groups` on each side of the median. They shrink to single samples in
    both tails, which matter most to a bound. `in_order` says that the samples are sorted already.
    """
    n = x.shape[-1]
    if n <= 2 * groups:
        return x, np.ones(n)
    ranks = np.geomspace(1, n / 2, groups).astype(int)
    edges = np.unique(np.concatenate([[0, n], ranks, n - ranks]))
    counts = np.diff(edges).astype(float)
    ordered = x if in_order else np.sort(x, axis=-1)
    return np.add.reduceat(ordered, edges[:-1], axis=-1) / counts, counts


def saddlepoint_bound(x: np.ndarray, counts: np.ndarray, delta: float) -> np.ndarray:
    """Return approximate bounds for rows of samples (..., k), with sample j seen `counts[j]` times.

    This is the Lugannani–Rice tail in its r* form. A tilt u > 0 is the saddlepoint of
    m = Σ xᵢ/(1 + u·xᵢ) / Σ 1/(1 + u·xᵢ), so one secant search in log u finds the bound.
    It serves searches and starting points, never a decision.
    """
    x = np.concatenate([x, np.zeros((*x.shape[:-1], 1))], axis=-1)
    counts = np.append(counts, 1.0)
    empty = x.max(axis=-1) <= 0
    x[empty, 0] = 1.0
    scale = np.maximum(x @ counts / counts.sum(), 1e-300)
    x /= scale[..., None]
    target = -ndtri(min(delta, 0.3))  # the formula is singular at the mean, near δ = 0.5

    def at(log_u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the m whose saddlepoint is u, and how far its r* lies from the target."""
        u = np.exp(log_u)[..., None]
        tilt = 1 / (1 + u * x)
        m = (tilt * x) @ counts / (tilt @ counts)
        a = u * (x - m[..., None]) / (1 + u * m[..., None])
        w = np.sqrt(np.maximum(2 * np.log1p(np.maximum(a, 1e-16 - 1)) @ counts, 1e-12))
        v = np.sqrt(np.maximum((a * tilt * (1 + u * m[..., None])) ** 2 @ counts, 1e-12))
        return m, w + np.log(v / w) / w - target

    log_u = np.log(target / np.sqrt((x - 1) ** 2 @ counts))
    m, miss = at(log_u)
    slope = np.ones_like(miss)
    for _ in range(60):
        if np.abs(miss).max() < 1e-3:
            break
        step = np.clip(-miss / slope, -4, 4)
        log_u = log_u + step
        m, new_miss = at(log_u)
        moved = np.abs(step) > 1e-9
        slope = np.clip((new_miss - miss) / np.where(moved, step, 1), 0.05, 20)
        slope = np.where(moved, slope, 1)
        miss = new_miss
    return np.where(empty, 0.0, m * scale)


def _predict(x: Shifted, delta: float, size: int) -> float:
    values, counts = summarise(x.values)
    return float(saddlepoint_bound(values, counts * (size / len(x.values)), delta))


GAFFKE = BoundMethod(
    name="gaffke",
    lower=lambda x, delta: gaffke(x.values, delta),
    exact=True,
    monotone=True,
    predict=_predict,
    predict_rows=saddlepoint_bound,
    confidence=lambda x, value: 1.0 if value <= 0 else 1 - tail_probability(x.values, value),
    least_samples=1,
)
BOUNDS = [GAFFKE]
