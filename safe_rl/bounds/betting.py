"""A lower bound that holds at every moment (Waudby-Smith and Ramdas, arXiv:2010.09686)."""

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

# Stakes evenly spaced in log-odds: small ones suit heavy tails, large ones near-constant samples.
_STAKES = expit(np.linspace(-8, 4, 16))[:, None]
_BLOCK = 8192


def peak_log_wealth(x: np.ndarray, m: float) -> float:
    """max over t of log mean_λ Π_{i≤t} (1 + λ(xᵢ/m − 1)), for samples ≥ 0 in their order."""
    peak, carried = 0.0, np.zeros_like(_STAKES)
    for start in range(0, len(x), _BLOCK):
        gains = np.minimum(x[start : start + _BLOCK], m * 1e100) / m - 1
        wealth = carried + np.cumsum(np.log1p(_STAKES * gains), axis=1)
        best = wealth.max(axis=0)
        peak = max(peak, (best + np.log(np.exp(wealth - best).mean(axis=0))).max())
        carried = wealth[:, -1:]
    return peak


def betting(x: np.ndarray, delta: float) -> float:
    """The largest m against which the wealth has ever reached 1/δ (Ville's inequality)."""
    if x.max() == 0:
        return 0.0

    def excess(log_m: float) -> float:
        return peak_log_wealth(x, np.exp(log_m)) + np.log(delta)

    top = np.log(x.max())
    bottom = max(top - 300, -690)
    if bottom >= top or excess(bottom) <= 0:
        return 0.0
    return float(np.exp(brentq(excess, bottom, top, xtol=1e-10) - 1e-10))
