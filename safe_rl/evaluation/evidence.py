"""What a log says about one candidate, reduced to a few numbers an episode."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from safe_rl import _checks, _parallel, _random, identity
from safe_rl.bounds import methods
from safe_rl.bounds.base import BoundMethod
from safe_rl.data import sample_ratio
from safe_rl.data.log import Log
from safe_rl.data.returns import Span
from safe_rl.estimators import table
from safe_rl.estimators.base import UNCOVERED, Estimator, Quantity
from safe_rl.estimators.design import Design
from safe_rl.estimators.samples import Ratio, Samples
from safe_rl.estimators.trace import Candidate
from safe_rl.evaluation import guards
from safe_rl.evaluation.results import Bound, Clipping

_ROUNDING = 1e-12  # keeps an estimated gain of exactly 0 from passing by a rounding error


@dataclass(frozen=True)
class Method:
    """An estimator and a bound that go together."""

    estimator: Estimator
    bound: BoundMethod
    seed: int | None
    max_ratio: float | None

    @classmethod
    def named(
        cls,
        estimator: table.EstimatorLike = "auto",
        bound: str = "gaffke",
        seed: int | None = 0,
        max_ratio: float | None = None,
    ) -> "Method":
        """The entrance: here the names become objects, and nothing below compares one."""
        if seed is not None:
            _checks.count("seed", seed, least=0)
        if max_ratio is not None and _checks.finite("max_ratio", max_ratio) < 1:
            raise ValueError(f"max_ratio is {max_ratio}; the largest ratio is at least 1")
        return cls(table.named(estimator), methods.named(bound), seed, max_ratio)

    def __post_init__(self) -> None:
        if reason := self.estimator.objection(self.bound):
            raise ValueError(f"{self.estimator} cannot go with {self.bound.name}: {reason}")

    def using(self, estimator: table.EstimatorLike | None) -> "Method":
        """The same method with another estimator, if one is given."""
        return dataclasses.replace(self, estimator=table.named(estimator or self.estimator))


@dataclass(frozen=True)
class Provenance:
    """What is known of the episodes behind some evidence.

    Attributes:
        identities: Of every episode used, including any that chose the estimator.
        behaviors: The distinct fingerprints of the logging policies.
        uncovered: Whether the candidate is seen to take an action that they never do.
        overlap: Where the probabilities were estimated, the steps, and how many of them the
            candidate is expected to spend on actions that are not rare in the log.
        balances: For each part of the log, its actions' counts against their probabilities.
    """

    identities: np.ndarray
    behaviors: np.ndarray
    uncovered: bool
    in_start_order: bool
    assumptions: tuple[str, ...]
    overlap: np.ndarray | None
    balances: tuple[sample_ratio.Balance | None, ...]

    @classmethod
    def joined(cls, parts: Sequence["Provenance"]) -> "Provenance":
        """Return the provenance of a log, from that of its parts."""
        overlaps = [part.overlap for part in parts if part.overlap is not None]
        return cls(
            identities=identity.join([part.identities for part in parts]),
            behaviors=np.unique(np.concatenate([part.behaviors for part in parts])),
            uncovered=any(part.uncovered for part in parts),
            in_start_order=all(part.in_start_order for part in parts),
            assumptions=tuple(dict.fromkeys(text for part in parts for text in part.assumptions)),
            overlap=np.sum(overlaps, axis=0) if overlaps else None,
            balances=tuple(balance for part in parts for balance in part.balances),
        )

    @cached_property
    def sample_ratio_p(self) -> float:
        """The p-value of the actions' counts, given their probabilities."""
        return sample_ratio.p_value(self.balances)

    @property
    def is_unbalanced(self) -> bool:
        """Whether those counts are too unlikely for the log to be trusted."""
        return self.sample_ratio_p < sample_ratio.REFUSAL_LEVEL


@dataclass(frozen=True)
class Evidence:
    """The samples of one quantity on the episodes that are tested.

    Attributes:
        method: With the estimator that "auto" stood for.
        samples: What the bound is given: `by_episode`, as the log's design makes them independent.
        by_episode: One sample for each tested episode.
        design: How those episodes came to be in the log.
        extremes: Under a measured range, the least and the greatest outcome in the whole log.
        outliers: The samples that are too heavy to trust.
        candidate, data: What it came from, for a report that asks more of them.
        widened: If outcomes lie outside a measured range, the evidence on one that holds them.
    """

    quantity: Quantity
    method: Method
    samples: Samples
    by_episode: Samples
    design: Design
    extremes: Span
    log: Provenance
    outliers: np.ndarray
    candidate: Candidate
    data: Log
    widened: "Evidence | None" = None

    @property
    def in_full(self) -> "Evidence":
        """The evidence in which every loss that was seen counts in full."""
        return self.widened or self

    @property
    def weights_fingerprint(self) -> str:
        """Stands for a candidate that is known only by a column of probabilities."""
        rounded = self.by_episode.log_weights.round(6) + 0.0
        return f"{_random.mix(rounded.view(np.uint64)).sum():016x}"

    def lower(self, delta: float) -> float:
        """Return the 1−δ lower bound in the user's units.

        The range that was fixed beforehand makes it valid. A widened one can only lower it.
        """
        lower = self.lower_within_range(delta)
        return lower if self.widened is None else min(lower, self.widened.lower(delta))

    @_parallel.one_thread()
    def lower_within_range(self, delta: float) -> float:
        """Return the 1−δ lower bound on the outcome as this evidence's own range clips it."""
        bound = self.method.bound
        versions = [self.samples]
        if len(self.outliers) and np.isfinite(self.samples.low):
            values = self.samples.values.copy()
            values[self.outliers] = self.samples.low
            # The lesser of two bounds is as valid as the first.
            versions.append(dataclasses.replace(self.samples, values=values))
        if bound.needs_mixing and not self.log.in_start_order:
            # Any fixed shuffle would be matched by some sorted log, so this one follows the log.
            rng = np.random.default_rng(identity.digest(self.log.identities))
            order = rng.permutation(len(self.samples))
            versions = [version[order] for version in versions]
        bounds = [
            version.lower(bound, delta, self.method.seed, self.log.in_start_order)
            for version in versions
        ]
        return self._possible(np.min([*bounds, self._ceiling]))

    @cached_property
    def _ceiling(self) -> float:
        """The most that a bound may claim, which is the self-normalised estimate.

        If the candidate's actions happen to be over-represented, the weights average above 1 and
        even a constant reward looks like a gain. The self-normalised estimate is not misled by it.
        """
        samples = self.samples
        if isinstance(samples, Ratio) or samples.mean_weight == 0:
            return np.inf
        # A per-decision estimator also learns from episodes whose final weight is next to nothing.
        per_decision = self.method.estimator.by_step and self.quantity.outcome.spec.horizon > 1
        if per_decision and samples.mean_weight <= 1:
            return np.inf
        return samples.steady - _ROUNDING

    @_parallel.one_thread()
    def predict(self, delta: float, size: int) -> float:
        """Return the bound that `size` such episodes would give, in the user's units."""
        if self.widened is not None:
            return self.widened.predict(delta, size)
        size = max(round(size * len(self.samples) / len(self.by_episode)), 2)
        return self._possible(
            self.samples.predict(self.method.bound, delta, size, self.method.seed)
        )

    def _possible(self, bound: float) -> float:
        least = self.quantity.least
        return self.quantity.in_user_units(
            np.clip(bound, least, 1) if np.isfinite(bound) else least
        )

    def subset(self, index: np.ndarray) -> "Evidence":
        """Return the evidence of some of the samples, for its `lower`. CWPDIS becomes WIS."""
        outliers = np.flatnonzero(np.isin(index, self.outliers))
        return dataclasses.replace(
            self, samples=self.samples[index], outliers=outliers, widened=None
        )

    def is_exact(self, caveats: tuple[str, ...]) -> bool:
        """Return whether a bound on it errs at most δ of the time. Any caveat rules that out."""
        return self._is_sound(caveats) and not self.quantity.outcome.spec.conditional

    def _is_sound(self, caveats: tuple[str, ...]) -> bool:
        """Return whether a bound on it is exact, if no return can fall below the range."""
        if caveats or self._lacks_support or self.log.is_unbalanced:
            return False
        return self.method.bound.exact and self.method.estimator.exact and self.overlap is None

    @property
    def _lacks_support(self) -> bool:
        spec = self.quantity.outcome.spec
        return self.log.uncovered and not self.method.estimator.valid_without_support(spec)

    @property
    def overlap(self) -> float | None:
        """The share of the candidate's choices that estimated probabilities cover."""
        found = self.log.overlap
        return None if found is None else float(min(found[1] / found[0], 1))

    @property
    def clipping(self) -> Clipping | None:
        """What clipping did to the tested episodes, if the return is clipped."""
        samples = self.by_episode
        if samples.excess is None:
            return None
        raw = samples.outcomes + samples.excess
        unclipped = Samples(raw, 0, 1, samples.log_weights, raw, is_gain=samples.is_gain)
        estimate = self.design.independent(unclipped).steady
        return Clipping.of(
            self.quantity.outcome.spec,
            below=int((samples.excess < 0).sum()),
            above=int((samples.excess > 0).sum()),
            unclipped_estimate=self.quantity.in_user_units(estimate),
            widened=self.in_full.quantity.outcome.spec,
        )

    def _notes(self) -> list[str]:
        estimator = self.method.estimator
        bound = self.method.bound
        notes = [f"{UNCOVERED}{estimator} is not valid."] if self._lacks_support else []
        notes += [*self.quantity.notes, *self.log.assumptions, *self.design.notes]
        if self.overlap is not None:
            notes.append(
                f"{guards.ESTIMATED} Overlap: {self.overlap:.1%} of the candidate's choices had an "
                f"estimated chance of at least {guards.RARE:.0%} in the log."
            )
        if (clipping := self.clipping) is not None:
            notes.append(clipping.note(len(self.by_episode)))
        if self.log.uncovered and not self._lacks_support:
            notes.append(f"{UNCOVERED}the bound is valid but loose.")
        elif estimator.needs_support and not self.log.uncovered:
            notes.append("The logging policy can take every action that the candidate can.")
        if len(self.outliers):
            notes.append(
                f"{len(self.outliers):,} of the episodes weigh more than true probabilities are "
                "likely to allow, and earn the candidate nothing; check the smallest action_prob."
            )
        if self.log.sample_ratio_p < sample_ratio.NOTE_LEVEL:
            notes.append(
                "The actions' counts are further from their probabilities than is usual "
                f"(p = {self.log.sample_ratio_p:.2g}); check that no rows were dropped."
            )
        if bound.needs_identical and not self.log.behaviors[0]:
            notes.append("One policy wrote the whole log.")
        if bound.anytime and not self.log.in_start_order:
            notes.append(
                "The log holds every episode that began before some moment. Without "
                "in_start_order=True, the bound is the one that holds however they are shuffled."
            )
        return notes

    @_parallel.one_thread()
    def describe(self, delta: float, caveats: tuple[str, ...] = ()) -> Bound:
        """Return the bound with its diagnostics. Its estimates count every loss in full."""
        samples = self.in_full.samples
        in_user_units = self.in_full.quantity.in_user_units
        return Bound(
            lower=self.lower(delta),
            estimate=in_user_units(samples.estimate),
            weighted_estimate=in_user_units(samples.steady),
            exact=self.is_exact(caveats),
            conditional=self._is_sound(caveats) and not self.is_exact(caveats),
            delta=delta,
            estimator=str(self.method.estimator),
            method=self.method.bound.name,
            episodes=len(self.by_episode),
            units=None if self.design.units is None else len(self.samples),
            effective_sample_size=self.samples.effective_size,
            mean_weight=self.samples.mean_weight,
            relative=samples.is_gain,
            notes=(*caveats, *self._notes()),
            clipping=self.clipping,
            overlap=self.overlap,
        )
