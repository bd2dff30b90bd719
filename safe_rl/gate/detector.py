"""Noticing a fall in the mean return, with a Shiryaev–Roberts detector on betting factors.

The detector keeps a statistic R for each of several stakes λ. R grows quickly while returns lie
below a floor m. As long as the expected return is at least m, the mean of R over the stakes reaches
N/δ within N episodes with probability at most δ (Shin, Ramdas and Rinaldo, "E-detectors",
arXiv:2203.03532).
"""

import numpy as np
from scipy.special import expit

# From about 0.001 to 0.98, evenly spaced in log-odds. Small stakes suit small drops in noisy
# returns, and large ones suit collapses. Any stakes are valid, but records store an R for each.
STAKES = expit(np.linspace(-7, 4, 12))
AT_REST = np.full(len(STAKES), -np.inf)  # log R before any episode, when R is 0
_LARGEST_LOG = 600  # exp overflows near 709, and an R this large has long since sounded the alarm


def log_statistics(log_r: np.ndarray, x: np.ndarray, m: float) -> np.ndarray:
    """Return log Rₜ for Rₜ = (Rₜ₋₁ + 1)·(1 + λ·(m − xₜ)/(1 − m)), with shape (episodes, stakes).

    Args:
        log_r: For each stake, log R before these episodes.
        x: The episodes' normalised returns, in the order in which they began. Raising any of them
            lowers R.
        m: The floor, in normalised units.
    """
    log_factors = np.log1p(np.multiply.outer((m - x) / (1 - m), STAKES))
    log_products = np.cumsum(log_factors, axis=0)
    # With Pₜ the product of the first t factors, the recurrence unrolls to
    # Rₜ = Pₜ·(R₀ + 1/P₀ + … + 1/Pₜ₋₁), which needs no loop.
    log_sums = np.logaddexp.accumulate(log_factors - log_products, axis=0)
    return log_products + np.logaddexp(log_r, log_sums)


def progress(log_r: np.ndarray, episodes: int, delta: float) -> float:
    """Return how near the detector came to its alarm, which sounds at 1.

    That is the highest mean of R over the stakes, as a share of N/δ.

    Args:
        log_r: What `log_statistics` returned. Several detectors may be stacked on a first axis,
            and the alarm then needs all of them at the same episode.
        episodes: N, the length of the period that δ covers.
        delta: The chance of a false alarm in one period.
    """
    means = np.atleast_2d(np.exp(np.minimum(log_r, _LARGEST_LOG)).mean(axis=-1))
    return float(means.min(axis=0).max() * delta / episodes)
