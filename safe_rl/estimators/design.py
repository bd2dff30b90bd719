"""Logs that are not simple samples: several episodes of one unit, or rows kept by unequal chances.

A *unit* is a user, a school or any other group whose episodes are not independent of each other.
An estimator gives one sample per episode. A log's `Design` turns those into samples that a bound
may treat as independent draws.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.optimize import brentq

from safe_rl import identity
from safe_rl.bounds.base import BoundMethod
from safe_rl.data.episodes import Episodes
from safe_rl.estimators import weighted
from safe_rl.estimators.gaps import Matching
from safe_rl.estimators.samples import Samples, SelfNormalisedSamples
from safe_rl.estimators.trace import capped

# The tolerance of the search for a bound on a log with sampling weights, as a share of the range
# of returns. It is subtracted from the result, so the search errs on the safe side.
_PRECISION = 1e-9


@dataclass(frozen=True)
class Design:
    """A `Design` says how a log's episodes were sampled. Each array has one entry per episode.

    Attributes:
        units: A hash of the user or group that the episode belongs to, if the log names one.
        sampling_weights: One over the chance that the episode was kept, if the log was thinned.
        max_weight: The largest sampling weight possible.
        start_times: When the episode began, if the log has times. An unknown time is NaN.
        matching: For the gap between two subgroups, how their episodes are matched.
    """

    units: np.ndarray | None = None
    sampling_weights: np.ndarray | None = None
    max_weight: float | None = None
    start_times: np.ndarray | None = None
    matching: Matching | None = None

    @classmethod
    def of(cls, data: Episodes) -> "Design":
        """Return the design of these episodes."""
        units = identity.units(data.identities)
        if units is not None and not units.all():
            raise _partly_known("unit")
        return cls(
            units=units,
            sampling_weights=data.sampling_weights,
            max_weight=data.max_weight,
            start_times=data.start_times,
        )

    @property
    def is_simple(self) -> bool:
        """Whether the episodes themselves are independent and equally likely draws."""
        return self.units is None and self.sampling_weights is None and self.matching is None

    def __getitem__(self, index: np.ndarray) -> "Design":
        def picked(column: np.ndarray | None) -> np.ndarray | None:
            return None if column is None else column[index]

        return Design(
            units=picked(self.units),
            sampling_weights=picked(self.sampling_weights),
            max_weight=self.max_weight,
            start_times=picked(self.start_times),
            matching=None if self.matching is None else self.matching[index],
        )

    @classmethod
    def joined(cls, parts: Sequence["Design"], sizes: Sequence[int]) -> "Design":
        """Return the design of a log from its parts' designs and their numbers of episodes."""
        start_times = None
        if any(part.start_times is not None for part in parts):
            start_times = np.concatenate(
                [
                    np.full(size, np.nan) if part.start_times is None else part.start_times
                    for part, size in zip(parts, sizes, strict=True)
                ]
            )
        matchings = [part.matching for part in parts if part.matching is not None]
        return cls(
            units=_all_or_none("unit", [part.units for part in parts]),
            sampling_weights=_all_or_none("weight", [part.sampling_weights for part in parts]),
            max_weight=max(filter(None, (part.max_weight for part in parts)), default=None),
            start_times=start_times,
            matching=Matching.joined(matchings) if matchings else None,
        )

    def shares(self, size: int) -> np.ndarray:
        """Return how much each of the `size` episodes counts towards the mean that is bounded."""
        if self.units is not None:
            unit_of = _numbered(self.units)
            return 1 / np.bincount(unit_of)[unit_of]
        return np.ones(size) if self.sampling_weights is None else self.sampling_weights

    def independent(self, samples: Samples) -> Samples:
        """Turn one sample per episode into samples that a bound may treat as independent draws."""
        if self.is_simple or not len(samples):
            return samples
        if isinstance(samples, SelfNormalisedSamples):
            raise ValueError(
                "a self-normalised estimator is resampled episode by episode, which ignores this "
                "log's units or weights; use the default estimator and bound"
            )
        if self.matching is not None:
            return self._matched(samples, self.matching)
        if self.sampling_weights is None:
            return _by_unit(samples, self.units)
        if self.units is not None:
            raise ValueError("a log cannot have both units and weights; keep or drop whole units")
        return Reweighted(
            values=samples.values,
            low=samples.low,
            high=samples.high,
            log_weights=samples.log_weights,
            outcomes=samples.outcomes,
            is_gain=samples.is_gain,
            comparator_log_weights=samples.comparator_log_weights,
            comparator_outcomes=samples.comparator_outcomes,
            scaled_weights=self.sampling_weights / self.max_weight,
        )

    def _matched(self, samples: Samples, matching: Matching) -> Samples:
        """Return a sample of the gap for each episode, or unit, of the smaller subgroup.

        The larger subgroup's are dealt out among those, and averaged. No two samples then share an
        episode, and each has a mean of at most the gap.
        """
        if self.sampling_weights is not None:
            raise ValueError("a gap cannot allow for sampling weights; limit each subgroup apart")
        in_second = matching.in_second
        if in_second.all() or not in_second.any():
            return samples[:0]
        if self.units is not None and np.isin(self.units[in_second], self.units[~in_second]).any():
            raise ValueError("a unit has episodes in both subgroups of a gap; keep each in one")
        sides = []
        for is_member in (~in_second, in_second):
            rows = np.flatnonzero(is_member)[np.argsort(matching.positions[is_member])]
            side = samples[rows]
            sides.append(side if self.units is None else _by_unit(side, self.units[rows]))
        size = min(map(len, sides))
        first, second = (_averaged(side, np.arange(len(side)) % size) for side in sides)
        return first.less(replace(second, outcomes=1 - second.outcomes))

    def check_bound(self, bound: BoundMethod) -> None:
        """Raise `ValueError` for a bound that does not hold under this design."""
        if self.sampling_weights is not None and not bound.monotone:
            raise ValueError(f"{bound.name} cannot allow for sampling weights; use gaffke")
        if self.matching is not None and (bound.anytime or bound.needs_identical):
            raise ValueError(f"{bound.name} cannot bound the gap between subgroups; use gaffke")
        if self.units is not None and bound.needs_weights:
            raise ValueError(f"{bound.name} weighs single episodes, not units; use gaffke")

    @property
    def notes(self) -> list[str]:
        """The meaning and the assumptions that a result on such a log must state."""
        if self.units is not None:
            return [
                "The bound is on the mean over units, each of which counts once. The number of a "
                "unit's episodes does not depend on the actions."
            ]
        if self.sampling_weights is not None:
            return [
                "Each episode was kept with a chance of one over its weight, and no weight can "
                f"exceed {self.max_weight:g}."
            ]
        return []


def _partly_known(role: str) -> ValueError:
    return ValueError(f"only some of these episodes have a {role}; give one to all of them")


def _all_or_none(role: str, columns: list[Any]) -> np.ndarray | None:
    """Join the parts' columns. Return None if no part has one, and raise if only some do."""
    missing = [column is None for column in columns]
    if all(missing):
        return None
    if any(missing):
        raise _partly_known(role)
    return np.concatenate(columns)


def _numbered(units: Any) -> np.ndarray:
    """Return each episode's unit as a number from 0, in the order of first appearance."""
    _, first_rows, codes = np.unique(units, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_rows))[codes]


def _by_unit(samples: Samples, units: Any) -> "UnitMeans":
    """Average the samples within each unit."""
    return _averaged(samples, _numbered(units))


def _averaged(samples: Samples, group_of: np.ndarray) -> "UnitMeans":
    """Average the samples within groups numbered from 0. A mean keeps the limits of its terms."""
    sizes = np.bincount(group_of)

    def mean(column: np.ndarray) -> np.ndarray:
        return np.bincount(group_of, column) / sizes

    def weighted_means(log_weights: Any, outcomes: Any) -> tuple[Any, Any]:
        """Return each group's log of its mean weight, and its weighted mean outcome."""
        if log_weights is None:
            return None, None
        weights = capped(log_weights)
        mean_weights = mean(weights)
        means = np.divide(
            mean(weights * outcomes), mean_weights, out=mean(outcomes), where=mean_weights > 0
        )
        with np.errstate(divide="ignore"):
            return np.log(mean_weights), means

    log_weights, outcomes = weighted_means(samples.log_weights, samples.outcomes)
    comparator_log_weights, comparator_outcomes = weighted_means(
        samples.comparator_log_weights, samples.comparator_outcomes
    )
    return UnitMeans(
        values=mean(samples.values),
        low=samples.low,
        high=samples.high,
        log_weights=log_weights,
        outcomes=outcomes,
        is_gain=samples.is_gain,
        comparator_log_weights=comparator_log_weights,
        comparator_outcomes=comparator_outcomes,
        logged_outcomes=mean(samples.outcomes),
    )


@dataclass(frozen=True)
class UnitMeans(Samples):
    """`UnitMeans` hold one sample per unit, which is the mean of its episodes' samples.

    A unit's entry in `outcomes` is the importance-weighted mean of its episodes' outcomes.

    Attributes:
        logged_outcomes: Each unit's plain mean outcome.
    """

    logged_outcomes: np.ndarray = field(kw_only=True)

    @property
    def _array_fields(self) -> list[str]:
        return [*super()._array_fields, "logged_outcomes"]

    @property
    def _behavior_outcomes(self) -> np.ndarray:
        return self.logged_outcomes


@dataclass(frozen=True)
class Reweighted(Samples):
    """`Reweighted` samples X come from episodes that were each kept with a chance of 1/s.

    The full log's mean is at least θ exactly when the kept episodes' mean of s·(X − θ) is at least
    0. With S the largest s possible, that is when Y = (s/S)·X + (1 − s/S)·θ has a mean of at least
    θ. Y has the same floor as X, so a bound on Y can test that.

    Attributes:
        scaled_weights: Each episode's sampling weight over the largest one possible, s/S.
    """

    scaled_weights: np.ndarray = field(kw_only=True)

    @property
    def _array_fields(self) -> list[str]:
        return [*super()._array_fields, "scaled_weights"]

    @property
    def _total_log_weights(self) -> np.ndarray:
        return self.log_weights + np.log(self.scaled_weights)

    def _mean(self, column: np.ndarray | float) -> float:
        return float(np.mean(self.scaled_weights * column) / self.scaled_weights.mean())

    @property
    def steady_terms(self) -> np.ndarray:
        candidate_terms = weighted.linearised(self._total_log_weights, self.outcomes)
        baseline = np.broadcast_to(self._baseline, len(self))
        return candidate_terms - weighted.linearised(np.log(self.scaled_weights), baseline)

    def against(self, threshold: float) -> Samples:
        """Return Y for θ = `threshold`. The importance weights are mixed with 1 likewise."""
        rest = 1 - self.scaled_weights
        with np.errstate(divide="ignore"):
            log_weights = np.logaddexp(self._total_log_weights, np.log(rest))
        return Samples(
            values=self.scaled_weights * self.values + rest * threshold,
            low=self.low,
            high=self.high,
            log_weights=log_weights,
            outcomes=self.outcomes,
            is_gain=self.is_gain,
        )

    def _largest_supported(self, bound_on: Callable[[Samples], float]) -> float:
        """Return the largest θ that the bound on Y reaches.

        A monotone bound that reaches one θ reaches every lower one too, so a root search finds it.
        """

        def slack(threshold: float) -> float:
            return bound_on(self.against(threshold)) - threshold

        least = max(self.low, -1.0) + _PRECISION
        if slack(least) <= 0:
            return -np.inf
        if slack(1.0) >= 0:
            return 1.0
        return brentq(slack, least, 1.0, xtol=_PRECISION) - _PRECISION

    def lower(self, bound: BoundMethod, delta: float, seed: int | None, in_order: bool) -> float:
        return self._largest_supported(lambda plain: plain.lower(bound, delta, seed, in_order))

    def predict(
        self, bound: BoundMethod, delta: float, size: int, seed: int | None, *, quick: bool = False
    ) -> float:
        return self._largest_supported(
            lambda plain: plain.predict(bound, delta, size, seed, quick=quick)
        )
