"""Noticing a fall in the mean: a Shiryaev–Roberts detector on betting factors.

While the expected return is at least m, the mean of R over the stakes reaches N/δ within N episodes
with probability at most δ (Shin, Ramdas and Rinaldo, "E-detectors", arXiv:2203.03532).
"""

import numpy as np
from scipy.special import expit

# Evenly spaced in log-odds: small stakes suit small drops in noisy returns.
STAKES = expit(np.linspace(-7, 4, 12))
AT_REST = np.full(len(STAKES), -np.inf)  # log R₀


def log_statistics(log_r: np.ndarray, x: np.ndarray, m: float) -> np.ndarray:
    """log Rₜ for Rₜ = (Rₜ₋₁ + 1)·(1 + λ·(m − xₜ)/(1 − m)), shape (episodes, stakes).

    Args:
        log_r: Before these episodes.
        x: Their normalised returns, in the order in which they began. Raising one lowers R.
    """
    factors = np.log1p(np.multiply.outer((m - x) / (1 - m), STAKES))
    products = np.cumsum(factors, axis=0)
    return products + np.logaddexp(log_r, np.logaddexp.accumulate(factors - products, axis=0))


def progress(log_r: np.ndarray, episodes: int, delta: float) -> float:
    """The highest mean of R among those rows, over the N/δ at which it sounds the alarm.

    Of several detectors, stacked on a first axis, it takes the least in each row.
    """
    means = np.atleast_2d(np.exp(np.minimum(log_r, 600)).mean(axis=-1))
    return float(means.min(axis=0).max() * delta / episodes)
