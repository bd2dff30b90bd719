"""What an estimator hands to a bound. The gain over the incumbent is formed here, and only here."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.special import ndtri

from safe_rl.bounds import methods
from safe_rl.bounds.base import RESAMPLES, BoundMethod, Shifted
from safe_rl.bounds.classical import STUDENT
from safe_rl.bounds.gaffke import GAFFKE
from safe_rl.estimators import weighted
from safe_rl.estimators.trace import capped

_FAR = 1e150  # a limit beyond this says nothing, and would overflow
_MOST_TO_RESAMPLE = 500  # episodes; beyond this the bootstrap's normal limit is forecast enough
_QUICK_RESAMPLES = 200


@dataclass(frozen=True)
class Samples:
    """One number an episode, whose mean is at most the candidate's normalised value or gain.

    Attributes:
        low, high: The least and the greatest sample possible, known before any outcome is seen.
        log_weights: Each episode's final log-weight.
        outcomes: Each episode's own outcome, in [0, 1].
        is_gain: Whether they concern the gain over the policy that logged the episodes.
        excess: Where outcomes are clipped, what that took off each.
    """

    values: np.ndarray
    low: float
    high: float
    log_weights: np.ndarray
    outcomes: np.ndarray
    is_gain: bool = False
    excess: np.ndarray | None = None

    def gain(self) -> Self:
        """The samples less each episode's own outcome, which can be as large as 1."""
        gain = dataclasses.replace(self, low=self.low - 1, is_gain=True)
        return dataclasses.replace(gain, values=self.values - gain._own)

    @property
    def _as_logged(self) -> np.ndarray:
        """The outcomes whose mean is the logging policy's value."""
        return self.outcomes

    @property
    def _own(self) -> np.ndarray | float:
        """What each sample has had taken off, to make it a gain."""
        return self._as_logged if self.is_gain else 0.0

    @property
    def _counted_log_weights(self) -> np.ndarray:
        """The logarithm of how much each outcome counts towards the candidate's value."""
        return self.log_weights

    def _mean(self, column: np.ndarray | float) -> float:
        return float(np.mean(column))

    def against(self, threshold: float) -> "Samples":
        """Return plain samples whose mean reaches the threshold exactly when the quantity does."""
        return self

    @property
    def _columns(self) -> list[str]:
        return ["values", "log_weights", "outcomes", *["excess"] * (self.excess is not None)]

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Any) -> Self:
        return self._with({name: getattr(self, name)[index] for name in self._columns})

    def joined(self, others: Sequence[Self]) -> Self:
        """These samples, followed by those of other parts of the log."""
        parts = (self, *others)
        columns = {key: np.concatenate([getattr(p, key) for p in parts]) for key in self._columns}
        limits = {"low": min(p.low for p in parts), "high": max(p.high for p in parts)}
        return self._with(columns | limits)

    def _with(self, changes: dict[str, Any]) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def estimate(self) -> float:
        """The estimator's own estimate."""
        return self._mean(self.values)

    @property
    def steady(self) -> float:
        """WIS, which is biased but steadier than the samples' mean, and always a possible value."""
        return self._steady_value - self._mean(self._own)

    @property
    def _steady_value(self) -> float:
        return weighted.weighted_mean(self._counted_log_weights, self.outcomes)

    @property
    def noise(self) -> float:
        """The standard error of `steady`."""
        return float(self.steady_terms.std() / np.sqrt(len(self)))

    def rough_upper(self, delta: float, uncovered: bool) -> float:
        """Return a normal upper bound on `steady`, plus the best outcome for what is yet unseen.

        Args:
            delta: The chance that it is too low, roughly.
            uncovered: Whether the candidate takes actions that the log never does.
        """
        unseen = np.log(1 / delta) / max(self.effective_size, 1)
        if uncovered:
            unseen += max(1 - self.mean_weight, 0)
        return self.steady - ndtri(delta) * self.noise + unseen * (1 - self._steady_value)

    @property
    def mean_weight(self) -> float:
        """The mean importance weight, which is near 1 when the log covers the candidate."""
        return self._mean(capped(self.log_weights))

    @property
    def steady_terms(self) -> np.ndarray:
        """Terms whose mean is `steady`, and whose spread gives its standard error."""
        return weighted.linearised(self.log_weights, self.outcomes) - self._own

    @property
    def logged(self) -> float:
        """The same quantity for the logging policy, as observed."""
        return self._mean(self._as_logged - self._own)

    @property
    def effective_size(self) -> float:
        """How many episodes the weights are worth."""
        return weighted.effective_sample_size(self._counted_log_weights)

    def recentring(self, better_estimate: float) -> float:
        """How far to move their mean towards a steadier estimate: no further than its noise."""
        noise = 2 * self.values.std() / np.sqrt(len(self))
        return float(np.clip(better_estimate - self.values.mean(), -noise, noise))

    def lower(self, bound: BoundMethod, delta: float, seed: int | None, in_order: bool) -> float:
        """The 1−δ lower bound on their mean."""
        if (bound.needs_floor and self.low < -_FAR) or (bound.needs_ceiling and self.high > _FAR):
            return -np.inf
        high, values = self.high if bound.needs_ceiling else None, self.values
        if bound.needs_floor:  # rounding aside, the samples are within their limits already
            values = np.clip(values, self.low, high)
        shifted, low = methods.shift(values, bound, self.low, high, seed)
        weights = capped(self.log_weights) if bound.needs_weights else None
        shifted = dataclasses.replace(shifted, in_order=in_order, weights=weights)
        return low + bound.lower(shifted, delta)

    def predict(
        self, bound: BoundMethod, delta: float, size: int, seed: int | None, *, quick: bool = False
    ) -> float:
        """The bound that `size` such samples would give; Gaffke's stands in for one with no rule.

        Args:
            quick: For a search, which compares thousands of forecasts and needs less precision.
        """
        low = self.low if bound.needs_floor else float(self.values.min())
        if low < -_FAR:
            return -np.inf
        resamples = _QUICK_RESAMPLES if quick else RESAMPLES
        shifted = Shifted(np.maximum(self.values - low, 0), seed=seed, resamples=resamples)
        return low + (bound.predict or GAFFKE.predict)(shifted, delta, size)  # type: ignore[misc]


@dataclass(frozen=True)
class Ratio(Samples):
    """A self-normalised estimate. Its `values` are only its linearisation, so it is resampled.

    Attributes:
        per_decision: CWPDIS, which needs every step. Without it the estimate is WIS.
    """

    per_decision: weighted.Weighted | None = None

    def _with(self, changes: dict[str, Any]) -> Self:
        part = super()._with(changes | {"per_decision": None})
        return dataclasses.replace(part, values=part.steady_terms)

    @cached_property
    def _statistic(self) -> weighted.Weighted:
        statistic = self.per_decision or weighted.Weighted.whole(self.log_weights, self.outcomes)
        return statistic.less(self._own)

    @property
    def estimate(self) -> float:
        return self._statistic.estimate()

    def recentring(self, better_estimate: float) -> float:
        return 0.0  # it is steady itself

    def _resampled(self, bound: BoundMethod, delta: float, recounts: Any) -> float:
        if bound.of_statistic is None:
            raise ValueError(f"{bound.name} cannot bound a weighted estimator; use bound='bca'")
        return bound.of_statistic(self._statistic, delta, recounts)

    def lower(self, bound: BoundMethod, delta: float, seed: int | None, in_order: bool) -> float:
        return self.predict(bound, delta, len(self), seed)

    def predict(
        self, bound: BoundMethod, delta: float, size: int, seed: int | None, *, quick: bool = False
    ) -> float:
        n = len(self)
        if not quick:
            recounts = weighted.recounts(n, size, np.random.default_rng(seed))
            return self._resampled(bound, delta, recounts)
        if n > _MOST_TO_RESAMPLE:
            return super().predict(STUDENT, delta, size, seed)
        return self._resampled(bound, delta, weighted.fixed_recounts(n, size, _QUICK_RESAMPLES))
