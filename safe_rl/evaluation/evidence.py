"""What a log says about one candidate, and the bound, the label and the notes that follow."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from safe_rl import _parallel, _random, identity
from safe_rl.data import sample_ratio
from safe_rl.data.log import Log
from safe_rl.data.returns import Span
from safe_rl.estimators.base import UNCOVERED
from safe_rl.estimators.design import Design
from safe_rl.estimators.quantity import Quantity
from safe_rl.estimators.samples import Samples, SelfNormalisedSamples
from safe_rl.estimators.survey import Pilot
from safe_rl.estimators.trace import Candidate
from safe_rl.evaluation import guards
from safe_rl.evaluation.log_facts import LogFacts
from safe_rl.evaluation.method import Method
from safe_rl.evaluation.results import Bound, Clipping
from safe_rl.objectives.comparators import OtherPolicy

_ROUNDING = 1e-12  # keeps an estimated gain of exactly 0 from passing by a rounding error
_FINGERPRINT_DECIMALS = 6  # floating-point error in the log weights must not change a fingerprint


@dataclass(frozen=True)
class Evidence:
    """`Evidence` holds the samples of one quantity, from the episodes that are tested.

    Attributes:
        quantity: What is bounded.
        method: The bound, and the estimator that made the samples. That is never "auto" itself.
        samples: The independent samples that the bound is given. They are `by_episode`, once any
            units and sampling weights of the log have been allowed for.
        by_episode: One sample for each tested episode.
        design: How those episodes came to be in the log.
        extremes: Under a measured range, the least and the greatest outcome in the whole log.
        log: What else is known of the episodes.
        outliers: The indices of the samples that are too heavy to trust.
        candidate: The candidate that was scored, for a report that asks more about it.
        data: The log that it was scored on, for the same purpose.
        pilot: The episodes that chose the method, and so are not tested.
        widened: If outcomes lie outside a measured range, the evidence on a range that holds them.
    """

    quantity: Quantity
    method: Method
    samples: Samples
    by_episode: Samples
    design: Design
    extremes: Span
    log: LogFacts
    outliers: np.ndarray
    candidate: Candidate
    data: Log
    pilot: Pilot
    widened: "Evidence | None" = None

    @property
    def in_full(self) -> "Evidence":
        """The evidence in which every loss that was seen counts in full."""
        return self.widened or self

    @property
    def weights_fingerprint(self) -> str:
        """A hash of the weights, which stands for a candidate that is only a column."""
        rounded = self.by_episode.log_weights.round(_FINGERPRINT_DECIMALS) + 0.0  # no −0.0
        return f"{_random.mix(rounded.view(np.uint64)).sum():016x}"

    def lower(self, delta: float) -> float:
        """Return the 1−δ lower bound in the user's units.

        The range that was fixed beforehand makes the bound valid. A widened range only lowers it.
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
            # Outliers count as the worst. The lesser of two bounds is as valid as the first.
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
        return self._as_possible_value(np.min([*bounds, self._ceiling]))

    @cached_property
    def _ceiling(self) -> float:
        """The most that a bound may claim, which is the self-normalised estimate.

        If the candidate's actions happen to be over-represented, the weights average above 1 and
        even a constant reward looks like a gain. The self-normalised estimate is not misled by it.
        """
        samples = self.samples
        if isinstance(samples, SelfNormalisedSamples) or samples.mean_weight == 0:
            return np.inf
        # A per-decision estimator also learns from episodes whose final weight is next to nothing.
        per_decision = self.method.estimator.by_step and self.quantity.outcome.spec.horizon > 1
        other_side = samples.with_comparator_weights() or samples
        if per_decision and min(samples.mean_weight, other_side.mean_weight) <= 1:
            return np.inf
        return samples.steady - _ROUNDING

    @_parallel.one_thread()
    def predict(self, delta: float, size: int) -> float:
        """Return the bound that `size` such episodes would give, in the user's units."""
        if self.widened is not None:
            return self.widened.predict(delta, size)
        # A log with units has fewer independent samples than episodes.
        sample_count = max(round(size * len(self.samples) / len(self.by_episode)), 2)
        predicted = self.samples.predict(self.method.bound, delta, sample_count, self.method.seed)
        return self._as_possible_value(predicted)

    def _as_possible_value(self, bound: float) -> float:
        """Clip a normalised bound to the values that are possible, and put it in user units."""
        least = self.quantity.least
        possible = np.clip(bound, least, 1) if np.isfinite(bound) else least
        return self.quantity.in_user_units(possible)

    def subset(self, index: np.ndarray) -> "Evidence":
        """Return the evidence of some of the samples, of which only `lower` may be used.

        CWPDIS cannot be taken apart by episode, so a subset of its samples is bounded as WIS.
        """
        outliers = np.flatnonzero(np.isin(index, self.outliers))
        return dataclasses.replace(
            self, samples=self.samples[index], outliers=outliers, widened=None
        )

    def is_exact(self, caveats: tuple[str, ...]) -> bool:
        """Return whether the bound errs at most δ of the time. Any caveat rules that out."""
        return self._is_sound(caveats) and not self.quantity.outcome.spec.conditional

    def _is_sound(self, caveats: tuple[str, ...]) -> bool:
        """Return whether the bound is exact, provided that no return can fall below the range."""
        if caveats or self._lacks_support or self.log.is_unbalanced:
            return False
        return self.method.bound.exact and self.method.estimator.exact and self.overlap is None

    @property
    def _lacks_support(self) -> bool:
        """Whether the candidate takes actions that the log lacks, and the estimator needs them."""
        spec = self.quantity.outcome.spec
        return self.log.uncovered and not self.method.estimator.valid_without_support(spec)

    @property
    def overlap(self) -> float | None:
        """With estimated probabilities, the share of the candidate's choices that they cover."""
        if self.log.overlap is None:
            return None
        steps, covered = self.log.overlap
        return float(min(covered / steps, 1))

    @property
    def clipping(self) -> Clipping | None:
        """What clipping did to the tested episodes, if the return is clipped."""
        samples = self.by_episode
        if samples.excess is None:
            return None
        raw = samples.outcomes + samples.excess
        unclipped = Samples(
            raw,
            low=0,
            high=1,
            log_weights=samples.log_weights,
            outcomes=raw,
            is_gain=samples.is_gain,
            comparator_log_weights=samples.comparator_log_weights,
            comparator_outcomes=raw,
        )
        estimate = self.design.independent(unclipped).steady
        return Clipping.of(
            self.quantity.outcome.spec,
            below=int((samples.excess < 0).sum()),
            above=int((samples.excess > 0).sum()),
            unclipped_estimate=self.quantity.in_user_units(estimate),
            widened=self.in_full.quantity.outcome.spec,
        )

    @property
    def _unit_count(self) -> int | None:
        """How many units the tested episodes belong to, if the log has units."""
        if self.design.units is None:
            return None
        is_one_sample_each = self.design.matching is None
        return len(self.samples if is_one_sample_each else np.unique(self.design.units))

    def _notes(self) -> list[str]:
        """Return the sentences that say what the bound concerns and what it assumes."""
        estimator = self.method.estimator
        bound = self.method.bound
        notes = [f"{UNCOVERED}{estimator} is not valid."] if self._lacks_support else []
        notes += [*self.quantity.notes, *self.log.assumptions, *self.design.notes]
        if self.overlap is not None:
            has_other = isinstance(self.quantity.comparator, OtherPolicy)
            whose = "the less covered policy's" if has_other else "the candidate's"
            notes.append(
                f"{guards.ESTIMATED} Overlap: {self.overlap:.1%} of {whose} choices had an "
                f"estimated chance of at least {guards.RARE:.0%} in the log."
            )
        clipping = self.clipping
        if clipping is not None:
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
        if bound.needs_identical and not self.log.behaviors[0]:  # the log does not say who wrote it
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
            units=self._unit_count,
            effective_sample_size=self.samples.effective_size,
            mean_weight=self.samples.mean_weight,
            relative=self.quantity.comparator.is_policy,
            notes=(*caveats, *self._notes()),
            clipping=self.clipping,
            overlap=self.overlap,
        )
