"""The chance that a test passes, given how its samples are distributed."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from safe_rl.bounds.gaffke import saddlepoint_bound, summarise

_NUDGE = 0.05  # standard errors by which the samples' mean is moved, to see how the bound follows
_MOST_DISTINCT = 200  # values that a distribution keeps apart; more are grouped by their rank


def summarised(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a few values and their chances, which stand for the distribution of some samples."""
    values, counts = np.unique(samples, return_counts=True)
    if len(values) > _MOST_DISTINCT:
        values, counts = summarise(samples)
    return values, counts / counts.sum()


@dataclass(frozen=True)
class Spread:
    """A `Spread` is the distribution of a test's samples, in normalised units.

    Attributes:
        values: The values that a sample can have.
        chances: The chance of each.
        floor: The least value that the bound must allow for.
    """

    values: np.ndarray
    chances: np.ndarray
    floor: float

    @property
    def mean(self) -> float:
        """The samples' mean."""
        return float(self.chances @ self.values)

    def power(self, size: float, threshold: float, delta: float) -> float:
        """Return the chance that Gaffke's bound on `size` such samples reaches a threshold.

        The bound is taken to be normal, around the one that typical samples give. Its noise is the
        change that one standard error of luck makes to it, which allows for skew.
        """
        if size < 2:
            return 0.0
        deviations = self.values - self.mean
        std = np.sqrt(self.chances @ deviations**2)
        typical = self._bound(self.chances, size, delta)
        if not std:
            return float(typical >= threshold)
        # Tilting the chances by the deviations raises the mean by that many standard errors.
        lucky = self.chances * np.exp(_NUDGE * deviations / (std * np.sqrt(size)))
        noise = (self._bound(lucky / lucky.sum(), size, delta) - typical) / _NUDGE
        return float(ndtr((typical - threshold) / max(noise, 1e-300)))

    def _bound(self, chances: np.ndarray, size: float, delta: float) -> float:
        above_floor = np.maximum(self.values - self.floor, 0)
        return self.floor + float(saddlepoint_bound(above_floor, chances * size, delta))
