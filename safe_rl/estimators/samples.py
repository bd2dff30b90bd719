"""The samples that an estimator hands to a confidence bound.

`Samples.gain` is the only place where the behaviour policy's value is subtracted.
`Samples.less` does the same for any other comparator.
"""

import dataclasses
from collections.abc import Iterable, Sequence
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

# A limit on the samples beyond this gives a useless bound, and its square nears float64's 1e308.
_LARGEST_USEFUL_LIMIT = 1e150
# A search compares thousands of forecasts, so its bootstrap uses fewer resamples, and gives way to
# the t-test on many episodes. Both values trade precision for speed, and affect no guarantee.
_QUICK_RESAMPLES = 200
_MAX_EPISODES_FOR_QUICK_BOOTSTRAP = 500


@dataclass(frozen=True)
class Samples:
    """`Samples` hold one number per episode, whose mean is at most the candidate's value or gain.

    They offer two estimates. `estimate` is the mean of the values, which is what a bound is built
    on. `steady` is weighted importance sampling (WIS), which is biased but much less noisy.

    Attributes:
        values: The samples, shape (episodes,).
        low: The least sample possible, known before any outcome is seen. It is called the floor.
        high: The greatest sample possible, or infinity. It is called the ceiling.
        log_weights: The logarithm of each episode's final importance weight.
        outcomes: Each episode's observed outcome, in [0, 1].
        is_gain: Whether the values estimate a difference, such as the gain over another policy.
        excess: If outcomes are clipped, the amount that clipping took off each.
        comparator_log_weights: The `log_weights` of the side that is subtracted, unless that is the
            behaviour policy.
        comparator_outcomes: The `outcomes` of that side.
    """

    values: np.ndarray
    low: float
    high: float
    log_weights: np.ndarray
    outcomes: np.ndarray
    is_gain: bool = False
    excess: np.ndarray | None = None
    comparator_log_weights: np.ndarray | None = None
    comparator_outcomes: np.ndarray | None = None

    # Making other samples

    def gain(self) -> Self:
        """Return samples of the gain over the behaviour policy.

        Each episode's observed outcome is subtracted. That can be 1, so the floor falls by 1.
        """
        return dataclasses.replace(
            self, values=self.values - self._behavior_outcomes, low=self.low - 1, is_gain=True
        )

    def less(self, negated: "Samples") -> "Samples":
        """Return samples of a difference, given samples of 1 less the value to subtract.

        Each side's mean is at most its true value, so the result's is at most the true difference.
        """
        return Samples(
            values=self.values + negated.values - 1,
            low=self.low + negated.low - 1,
            high=np.inf,
            log_weights=self.log_weights,
            outcomes=self.outcomes,
            is_gain=True,
            comparator_log_weights=negated.log_weights,
            comparator_outcomes=1 - negated.outcomes,
        )

    def with_comparator_weights(self) -> Self | None:
        """Return the samples with the comparator's weights, if any, for the checks on weights."""
        if self.comparator_log_weights is None:
            return None
        return dataclasses.replace(self, log_weights=self.comparator_log_weights)

    def against(self, threshold: float) -> "Samples":
        """Return plain samples whose mean reaches the threshold exactly when the quantity does.

        These samples are plain already. `design.Reweighted` has work to do here.
        """
        return self

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Any) -> Self:
        return self._replace({name: getattr(self, name)[index] for name in self._array_fields})

    def joined(self, others: Sequence[Self]) -> Self:
        """Return these samples followed by `others`, which come from other parts of the log."""
        parts = (self, *others)
        changes: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts])
            for name in self._array_fields
        }
        changes["low"] = min(part.low for part in parts)
        changes["high"] = max(part.high for part in parts)
        return self._replace(changes)

    # Estimates, which carry no guarantee

    @property
    def estimate(self) -> float:
        """The estimator's own estimate."""
        return self._mean(self.values)

    @property
    def steady(self) -> float:
        """The WIS estimate. Unlike `estimate`, it is always a value that a policy could have."""
        return self._steady_outcome - self._mean(self._baseline)

    @property
    def _steady_outcome(self) -> float:
        """The WIS estimate of the candidate's outcome, with nothing subtracted."""
        return weighted.weighted_mean(self._total_log_weights, self.outcomes)

    @property
    def steady_terms(self) -> np.ndarray:
        """One term per episode. Their mean is `steady`, and their spread gives its noise."""
        return weighted.linearised(self.log_weights, self.outcomes) - self._baseline

    @property
    def noise(self) -> float:
        """The standard error of `steady`."""
        return float(self.steady_terms.std() / np.sqrt(len(self)))

    @property
    def logged(self) -> float:
        """The behaviour policy's observed value of the same quantity. Against itself, that is 0."""
        return self._mean(self._behavior_outcomes - self._baseline)

    @property
    def mean_weight(self) -> float:
        """The mean importance weight, which is near 1 when the log covers the candidate."""
        return self._mean(capped(self.log_weights))

    @property
    def effective_size(self) -> float:
        """The effective sample size: how many equally weighted episodes these are worth."""
        return weighted.effective_sample_size(self._total_log_weights)

    def rough_upper(self, delta: float, uncovered: bool) -> float:
        """Return an approximate upper bound on the quantity.

        This is the normal bound on `steady`. To that it adds the best possible outcome for the
        share of the candidate's episodes that the log may not have shown yet.

        Args:
            delta: Roughly the chance that the result is too low.
            uncovered: Whether the candidate takes actions that the log never does.
        """
        # An event with a chance of log(1/δ)/n is missed by n draws about δ of the time.
        unseen_share = np.log(1 / delta) / max(self.effective_size, 1)
        if uncovered:
            unseen_share += max(1 - self.mean_weight, 0)
        normal_bound = self.steady - ndtri(delta) * self.noise
        return normal_bound + unseen_share * (1 - self._steady_outcome)

    def recentring(self, better_estimate: float) -> float:
        """Return the shift from the samples' mean to `better_estimate`, within two standard errors.

        A forecast adds this shift, so that it does not inherit the luck of the samples' mean.
        """
        largest_shift = 2 * self.values.std() / np.sqrt(len(self))
        return float(np.clip(better_estimate - self.values.mean(), -largest_shift, largest_shift))

    # Bounds

    def lower(self, bound: BoundMethod, delta: float, seed: int | None, in_order: bool) -> float:
        """Return the 1−δ lower confidence bound on the samples' mean.

        `in_order` says whether the samples stand in the order in which their episodes began.
        """
        if bound.needs_floor and self.low < -_LARGEST_USEFUL_LIMIT:
            return -np.inf
        if bound.needs_ceiling and self.high > _LARGEST_USEFUL_LIMIT:
            return -np.inf
        high = self.high if bound.needs_ceiling else None
        values = self.values
        if bound.needs_floor:  # only rounding errors can have left a sample outside its limits
            values = np.clip(values, self.low, high)
        shifted, floor = methods.shift(values, bound, low=self.low, high=high, seed=seed)
        weights = capped(self.log_weights) if bound.needs_weights else None
        shifted = dataclasses.replace(shifted, in_order=in_order, weights=weights)
        return floor + bound.lower(shifted, delta)

    def predict(
        self, bound: BoundMethod, delta: float, size: int, seed: int | None, *, quick: bool = False
    ) -> float:
        """Return the lower bound that `size` samples like these are predicted to give.

        If `bound` has no rule for predictions, Gaffke's rule is used. With `quick`, a bootstrap is
        faster and less precise, which suits a search.
        """
        floor = self.low if bound.needs_floor else float(self.values.min())
        if floor < -_LARGEST_USEFUL_LIMIT:
            return -np.inf
        resamples = _QUICK_RESAMPLES if quick else RESAMPLES
        shifted = Shifted(np.maximum(self.values - floor, 0), seed=seed, resamples=resamples)
        predict = bound.predict or GAFFKE.predict
        return floor + predict(shifted, delta, size)  # type: ignore[misc]

    @property
    def _baseline(self) -> np.ndarray | float:
        """What was subtracted from each sample, which is 0 unless the samples are of a gain."""
        if self.comparator_log_weights is None or self.comparator_outcomes is None:
            return self._behavior_outcomes if self.is_gain else 0.0
        # These terms' mean is the comparator's WIS estimate, and their spread gives its noise.
        weights = weighted.relative_weights(self.comparator_log_weights)
        if not weights.any():
            return (
                1.0  # the log shows nothing of the comparator, which counts against the candidate
            )
        weights /= self._mean(weights)
        value = self._mean(weights * self.comparator_outcomes)
        return value + weights * (self.comparator_outcomes - value)

    # Hooks that subclasses override

    @property
    def _array_fields(self) -> list[str]:
        """The names of the fields that have one entry per sample."""
        optional = ("excess", "comparator_log_weights", "comparator_outcomes")
        present = [name for name in optional if getattr(self, name) is not None]
        return ["values", "log_weights", "outcomes", *present]

    @property
    def _behavior_outcomes(self) -> np.ndarray:
        """The outcomes whose mean estimates the behaviour policy's value."""
        return self.outcomes

    @property
    def _total_log_weights(self) -> np.ndarray:
        """The logarithm of each importance weight, times the sampling weight if there is one."""
        return self.log_weights

    def _mean(self, column: np.ndarray | float) -> float:
        return float(np.mean(column))

    def _replace(self, changes: dict[str, Any]) -> Self:
        return dataclasses.replace(self, **changes)


@dataclass(frozen=True)
class SelfNormalisedSamples(Samples):
    """This class holds a self-normalised estimate, which is a ratio of sums over all the episodes.

    Such an estimate is no mean of independent samples. `values` only approximates it as one, so a
    bound comes from resampling the episodes and computing the ratio again.

    Attributes:
        per_decision: The CWPDIS estimate, which needs every step. If None, the estimate is WIS.
    """

    per_decision: weighted.SelfNormalisedSum | None = None

    def _replace(self, changes: dict[str, Any]) -> Self:
        # The steps cannot be sliced or joined with the samples, so the result falls back to WIS.
        part = super()._replace(changes | {"per_decision": None})
        return dataclasses.replace(part, values=part.steady_terms)

    @cached_property
    def _statistic(self) -> weighted.SelfNormalisedSum:
        statistic = self.per_decision or weighted.wis(self.log_weights, self.outcomes)
        return statistic.minus(self._baseline)

    @property
    def estimate(self) -> float:
        return self._statistic.estimate()

    def recentring(self, better_estimate: float) -> float:
        return 0.0  # a self-normalised estimate is steady already

    def lower(self, bound: BoundMethod, delta: float, seed: int | None, in_order: bool) -> float:
        # A bootstrap's prediction for as many episodes as there are is the bound itself.
        return self.predict(bound, delta, len(self), seed)

    def predict(
        self, bound: BoundMethod, delta: float, size: int, seed: int | None, *, quick: bool = False
    ) -> float:
        n = len(self)
        if quick and n > _MAX_EPISODES_FOR_QUICK_BOOTSTRAP:
            return super().predict(STUDENT, delta, size, seed)
        counts: Iterable[np.ndarray]
        if quick:
            counts = weighted.fixed_resample_counts(n, size, _QUICK_RESAMPLES)
        else:
            counts = weighted.resample_counts(n, size, np.random.default_rng(seed))
        if bound.of_statistic is None:
            raise ValueError(f"{bound.name} cannot bound a weighted estimator; use bound='bca'")
        return bound.of_statistic(self._statistic, delta, counts)
