"""What a bound is given, and what it must say about itself.

A module of this package adds its bounds to the table by listing them in `BOUNDS`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from safe_rl._types import RngLike

RESAMPLES = 2000


@dataclass(frozen=True)
class Shifted:
    """Checked samples, moved so that their floor is 0.

    Attributes:
        width: The greatest value possible, one or one a sample, if the bound needs a ceiling.
        in_order: Whether they are known to stand in the order in which they began.
        weights: Each sample's importance weight, if the bound needs them.
        thresholds: Where to collapse each sample, if the caller chose that.
    """

    values: np.ndarray
    width: Any = None
    seed: RngLike = None
    in_order: bool = True
    weights: Any = None
    thresholds: np.ndarray | None = None
    resamples: int = RESAMPLES

    @property
    def rng(self) -> np.random.Generator:
        """A generator for the bound's own draws."""
        return np.random.default_rng(self.seed)


class Statistic(Protocol):
    """An estimate that is not a mean of samples, and that can be resampled."""

    def estimate(self) -> float:
        """The estimate itself."""

    def recounted(self, counts: np.ndarray) -> np.ndarray:
        """The estimate for each row of `counts` (rows, episodes)."""

    def jackknife(self) -> np.ndarray:
        """The estimates with each episode left out."""


@dataclass(frozen=True, kw_only=True)
class BoundMethod:
    """A bound's functions and needs.

    Attributes:
        lower: (samples, δ) to a 1−δ lower bound on their mean.
        exact: Whether it errs at most δ of the time, whatever the distribution.
        predict: (samples, δ, size) to the bound that `size` such samples would give.
        predict_rows: (rows of samples, their counts, δ) to a quick forecast for each row. With it,
            `estimator="auto"` compares estimators for this bound.
        confidence: (samples, value) to the confidence in that bound, if there is a closed form.
        of_statistic: (statistic, δ, blocks of resampled counts) to a bound on a `Statistic`.
        needs_identical: The samples must come from one distribution.
        needs_weights: It works on whole-episode importance weights, so not on a plain array.
        needs_mixing: It groups neighbouring samples, so their order must not follow their values.
        collapses: It cuts the upper tail at thresholds, which takes a floor near the mean.
        anytime: It holds at every moment, so it may be looked at again as samples arrive.
        monotone: It never falls when a sample rises, and scales with the samples. Only such a bound
            can allow for sampling weights.
    """

    name: str
    lower: Callable[[Shifted, float], float]
    exact: bool = False
    predict: Callable[[Shifted, float, int], float] | None = None
    predict_rows: Callable[[np.ndarray, np.ndarray, float], np.ndarray] | None = None
    confidence: Callable[[Shifted, float], float] | None = None
    of_statistic: Callable[[Statistic, float, Iterable[np.ndarray]], float] | None = None
    least_samples: int = 2
    needs_floor: bool = True
    needs_ceiling: bool = False
    needs_identical: bool = False
    needs_weights: bool = False
    needs_mixing: bool = False
    collapses: bool = False
    anytime: bool = False
    monotone: bool = False
