"""The interface of a confidence bound: what it is given, and what it declares about itself.

To add a bound, write a module in this package that lists a `BoundMethod` in `BOUNDS`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from safe_rl._types import RngLike

RESAMPLES = 2000  # of a bootstrap, as in the thesis's Algorithm 4.6


@dataclass(frozen=True)
class Shifted:
    """`Shifted` holds a bound's input: checked samples, shifted so that their floor is 0.

    Attributes:
        values: The samples, shape (n,).
        width: The shifted ceiling, as one number or one per sample, if the bound needs a ceiling.
        seed: The seed of `rng`.
        in_order: Whether the samples are known to stand in the order in which their episodes began.
        weights: Each sample's importance weight, if the bound needs them.
        thresholds: The value at which CUT truncates each sample, if the caller chose it.
        resamples: How many resamples a bootstrap draws.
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
        """A new generator for the bound's own draws."""
        return np.random.default_rng(self.seed)


class Resamplable(Protocol):
    """A `Resamplable` is an estimate that is no mean of samples, but can be bootstrapped."""

    def estimate(self) -> float:
        """Return the estimate on the episodes as they are."""

    def recounted(self, counts: np.ndarray) -> np.ndarray:
        """Return the estimate on each resample. `counts` has the shape (resamples, episodes)."""

    def jackknife(self) -> np.ndarray:
        """Return the estimates that leave out one episode each."""


@dataclass(frozen=True, kw_only=True)
class BoundMethod:
    """A `BoundMethod` holds a confidence bound's functions, and says what it needs of the samples.

    Attributes:
        name: What the user passes as `bound=`.
        lower: `lower(samples, delta)` returns a 1−δ lower bound on the samples' mean.
        exact: Whether it errs at most δ of the time, whatever the distribution.
        predict: `predict(samples, delta, size)` returns the bound to expect from `size` samples.
        predict_rows: `predict_rows(rows, counts, delta)` returns a quick forecast for each row of
            samples. With it, `estimator="auto"` compares estimators for this bound.
        confidence: `confidence(samples, value)` returns the confidence that the mean is at least
            `value`. Without it, `lower` is inverted numerically.
        of_statistic: `of_statistic(statistic, delta, counts)` returns a lower bound from a
            `Resamplable` and the blocks of its resamples' counts.
        least_samples: The fewest samples that it works on.
        needs_floor: It must know the least value that a sample could have taken.
        needs_ceiling: It must know the greatest.
        needs_identical: The samples must come from one distribution.
        needs_weights: It works on whole-episode importance weights, so not on a plain array.
        needs_mixing: It groups neighbouring samples, so their order must not follow their values.
        collapses: It truncates large samples, which works only if the floor is near the mean.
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
    of_statistic: Callable[[Resamplable, float, Iterable[np.ndarray]], float] | None = None
    least_samples: int = 2
    needs_floor: bool = True
    needs_ceiling: bool = False
    needs_identical: bool = False
    needs_weights: bool = False
    needs_mixing: bool = False
    collapses: bool = False
    anytime: bool = False
    monotone: bool = False
