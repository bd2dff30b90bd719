"""A lower bound that holds at every moment (Waudby-Smith and Ramdas, arXiv:2010.09686).

A gambler starts with a wealth of 1, and bets a share λ of it on each sample x exceeding m, which
multiplies the wealth by 1 + λ(x/m − 1). If the true mean is at most m, the chance that the wealth
ever reaches 1/δ is at most δ. So the bound is the largest m against which the wealth gets that far.
"""

from collections.abc import Callable

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from safe_rl.bounds.base import BoundMethod, Shifted
from safe_rl.bounds.gaffke import summarise

# Stakes evenly spaced in log-odds: small ones suit heavy tails, large ones near-constant samples.
_STAKES = expit(np.linspace(-8, 4, 16))[:, None]
_BLOCK = 8192  # samples handled at once, which limits the memory used
# The points at which `tally` counts samples in [0, 1]. They are densest near the ends, and
# symmetric about 1/2, so a reversed tally is that of 1 − x. A finer grid would be slower.
GRID = np.concatenate([[0], expit(np.linspace(-14, 14, 511)), [1]])


def _log_factors(x: np.ndarray, m: float) -> np.ndarray:
    # Lowering a huge sample prevents an overflow, and keeps the bound valid.
    return np.log1p(_STAKES * (np.minimum(x, m * 1e100) / m - 1))


def _log_mean(log_wealth: np.ndarray) -> np.ndarray:
    best = log_wealth.max(axis=0)
    return best + np.log(np.exp(log_wealth - best).mean(axis=0))


def peak_log_wealth(x: np.ndarray, m: float) -> float:
    """Return max over t of log mean_λ Π_{i≤t} (1 + λ(xᵢ/m − 1)), for samples ≥ 0 in order."""
    peak = 0.0
    carried = np.zeros_like(_STAKES)
    for start in range(0, len(x), _BLOCK):
        wealth = carried + np.cumsum(_log_factors(x[start : start + _BLOCK], m), axis=1)
        peak = max(peak, _log_mean(wealth).max())
        carried = wealth[:, -1:]
    return peak


def final_log_wealth(x: np.ndarray, counts: np.ndarray, m: float) -> float:
    """Return log mean_λ Π (1 + λ(xᵢ/m − 1))^countᵢ, which is the same in every order."""
    blocks = (slice(start, start + _BLOCK) for start in range(0, len(x), _BLOCK))
    return float(_log_mean(np.sum([_log_factors(x[b], m) @ counts[b] for b in blocks], axis=0)))


def _largest_refuted(log_wealth: Callable[[float], float], largest: float, delta: float) -> float:
    """Return the largest m against which the wealth reaches 1/δ (Ville's inequality)."""
    if largest == 0:
        return 0.0

    def excess(log_m: float) -> float:
        return log_wealth(np.exp(log_m)) + np.log(delta)

    top = np.log(largest)
    bottom = max(top - 300, -690)  # as good as 0, while exp(bottom) is still a normal float
    if bottom >= top or excess(bottom) <= 0:
        return 0.0
    return float(np.exp(brentq(excess, bottom, top, xtol=1e-10) - 1e-10))


def betting(x: np.ndarray, delta: float) -> float:
    """Return the bound from the peak wealth, for samples in the order in which they began."""
    return _largest_refuted(lambda m: peak_log_wealth(x, m), x.max(), delta)


def from_counts(x: np.ndarray, counts: np.ndarray, delta: float) -> float:
    """Return the bound from the final wealth. It needs no order, and never exceeds `betting`."""
    occurs = counts > 0
    x = x[occurs]
    counts = counts[occurs]
    return _largest_refuted(lambda m: final_log_wealth(x, counts, m), x.max(initial=0), delta)


def tally(x: np.ndarray) -> np.ndarray:
    """Return counts on `GRID` for samples in [0, 1].

    Each sample is shared between its two neighbours on the grid, so that its mean is kept. A
    log-factor is concave in the sample, so this only lowers the wealth and the bound stays valid.
    """
    left = np.minimum(np.searchsorted(GRID, x, "right"), len(GRID) - 1) - 1
    share = (x - GRID[left]) / (GRID[left + 1] - GRID[left])
    return np.bincount(left, 1 - share, len(GRID)) + np.bincount(left + 1, share, len(GRID))


def _lower(x: Shifted, delta: float) -> float:
    if x.in_order:
        return betting(x.values, delta)
    values, counts = np.unique(x.values, return_counts=True)
    return from_counts(values, counts, delta)


def _predict(x: Shifted, delta: float, size: int) -> float:
    values, counts = summarise(x.values)
    return from_counts(values, counts * (size / len(x.values)), delta)


BETTING = BoundMethod(
    name="betting",
    lower=_lower,
    exact=True,
    predict=_predict,
    least_samples=1,
    anytime=True,
    monotone=True,
)
BOUNDS = [BETTING]
