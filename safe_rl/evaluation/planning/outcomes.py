"""How an arm's outcomes are taken to be distributed, at any mean. All lie in [0, 1]."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from scipy.special import betainc, betaincinv

from safe_rl.evaluation.planning.power import summarised

_LEVELS = 32  # a distribution is cut at this many even steps of value, and as many of chance
_NEGLIGIBLE = 1e-14

Distribution: TypeAlias = tuple[np.ndarray, np.ndarray]  # some outcomes, and the chance of each


@dataclass(frozen=True)
class AssumedOutcomes:
    """`AssumedOutcomes` follow a beta distribution, which is skewed when its mean is near an end.

    Attributes:
        concentration: The sum of its two parameters. With 0, every outcome is 0 or 1.
    """

    concentration: float = 0.0
    reach = (0.0, 1.0)  # the least and the greatest mean possible

    @classmethod
    def with_std(cls, mean: float, std: float) -> "AssumedOutcomes":
        """Return the outcomes that have a standard deviation at some mean, or the largest one."""
        return cls(max(mean * (1 - mean) / std**2 - 1, 0.0))

    def with_mean(self, mean: float) -> Distribution:
        """Return the distribution of an arm that is worth `mean`."""
        if not self.concentration or not 0 < mean < 1:
            return np.array([0.0, 1.0]), np.array([1 - mean, mean])
        a = mean * self.concentration
        b = self.concentration - a
        steps = np.linspace(0, 1, _LEVELS + 1)
        edges = np.unique(np.append(steps, betaincinv(a, b, steps)))
        chances = np.diff(betainc(a, b, edges))
        partial_means = mean * np.diff(betainc(a + 1, b, edges))
        is_kept = chances > _NEGLIGIBLE
        return (partial_means[is_kept] / chances[is_kept]).clip(0, 1), chances[is_kept]


@dataclass(frozen=True)
class PilotOutcomes:
    """`PilotOutcomes` are those of a pilot log. A better arm has more of the ones above the mean.

    For spending, that is more buyers, who spend as the pilot's did.
    """

    levels: np.ndarray
    chances: np.ndarray

    @classmethod
    def of(cls, outcomes: np.ndarray) -> "PilotOutcomes":
        """Return the distribution of a pilot's outcomes."""
        return cls(*summarised(outcomes))

    @property
    def _is_high(self) -> np.ndarray:
        return np.asarray(self.levels > self.chances @ self.levels)

    @property
    def reach(self) -> tuple[float, float]:
        """The least and the greatest mean possible: that of the low outcomes, and of the high."""
        low, high = (
            float(np.average(self.levels, weights=self.chances * part))
            for part in (~self._is_high, self._is_high)
        )
        return low, high

    def with_mean(self, mean: float) -> Distribution:
        """Return the distribution of an arm that is worth `mean`."""
        low, high = self.reach
        share = float(np.clip((mean - low) / (high - low), 0, 1))
        is_high = self._is_high
        had = self.chances @ is_high
        return self.levels, self.chances * np.where(is_high, share / had, (1 - share) / (1 - had))
