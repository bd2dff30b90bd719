"""The quantity that a test bounds, and how an estimator's samples become samples of it."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from safe_rl.data import ranges, unreported
from safe_rl.data.episodes import Episodes
from safe_rl.data.returns import ReturnSpec
from safe_rl.data.subgroups import Group
from safe_rl.estimators.comparator_trace import comparator_trace
from safe_rl.estimators.design import Design
from safe_rl.estimators.gaps import Matching
from safe_rl.estimators.samples import Samples
from safe_rl.estimators.trace import Trace
from safe_rl.estimators.weighted import relative_weights
from safe_rl.objectives.comparators import FIXED_LIMIT, Comparator, OtherPolicy, OtherSubgroup
from safe_rl.objectives.outcomes import Given, Negated, Outcome


class Sampler(Protocol):
    """A `Sampler` has what a quantity asks of an `Estimator`, which describes each method."""

    def check_applies(self, spec: ReturnSpec) -> None: ...

    def samples(self, trace: Trace, outcome: Outcome, max_ratio: float = ...) -> Samples: ...

    def gain_samples(self, candidate: Trace, comparator: Trace, outcome: Outcome) -> Samples: ...

    def gap_samples(self, trace: Trace, outcome: Outcome, in_second: np.ndarray) -> Samples: ...


@dataclass(frozen=True)
class Quantity:
    """A `Quantity` is what a test bounds: the candidate's expected outcome, or its expected gain.

    Attributes:
        outcome: The number that each episode yields, such as its return.
        comparator: What the candidate is compared with. If that is a policy, its expected outcome
            is subtracted, which gives a gain. A second subgroup gives a gap.
        group: The subgroup of episodes that the expectation is over, or None for all episodes.
    """

    outcome: Outcome
    comparator: Comparator = FIXED_LIMIT
    group: Group | None = None

    @property
    def relative(self) -> bool:
        """Whether this quantity is a difference: a gain over another policy, or a gap."""
        return self.comparator.is_difference

    @property
    def has_two_sides(self) -> bool:
        """Whether the side that is subtracted needs importance weights too."""
        return self.relative and not self.comparator.is_logger

    def sides(self, trace: Trace) -> list[tuple["Quantity", Trace]]:
        """Return the two values that add up to a difference, each with the trace to estimate it.

        The second is that of minus the outcome, for the comparator or in the second subgroup.
        """
        first = Quantity(self.outcome, group=self.group)
        second = replace(first, outcome=Negated.of(self.outcome))
        if isinstance(self.comparator, OtherPolicy):
            return [(first, trace), (second, comparator_trace(self.comparator, trace.data))]
        assert isinstance(self.comparator, OtherSubgroup)
        return [(first, trace), (replace(second, group=self.comparator.group), trace)]

    @property
    def groups(self) -> list[Group]:
        """The subgroups that this quantity concerns: none, one, or the two of a gap."""
        groups = [] if self.group is None else [self.group]
        if isinstance(self.comparator, OtherSubgroup):
            groups.append(self.comparator.group)
        return groups

    def members(self, data: Episodes) -> np.ndarray | None:
        """Flag the episodes that this quantity concerns, or return None if it concerns all."""
        flags = [group.members(data) for group in self.groups]
        return np.logical_or.reduce(flags) if flags else None

    def factors(self, data: Episodes) -> np.ndarray:
        """Return a factor for each episode's outcome, so that the mean over all is this quantity.

        Any policy's value that is subtracted is left out.
        """
        factors = np.zeros(len(data)) if self.groups else np.ones(len(data))
        for sign, group in zip((1, -1), self.groups, strict=False):
            is_member = group.members(data)
            factors += sign * is_member / max(is_member.mean(), 1e-9)
        return factors

    def design(self, data: Episodes) -> Design:
        """Return the design that makes this quantity's samples of these episodes independent."""
        design = Design.of(data)
        if isinstance(self.comparator, OtherSubgroup):
            return replace(design, matching=Matching.of(data, *self.groups))
        return design

    def against(self, comparator: Comparator) -> "Quantity":
        """Return the quantity that compares the same outcome with `comparator`."""
        return replace(self, comparator=comparator)

    def of(self, samples: Samples) -> Samples:
        """Return samples of this quantity, given samples of the candidate's outcome."""
        assert not self.has_two_sides
        return samples.gain() if self.relative else samples

    def samples(self, estimator: Sampler, trace: Trace, max_ratio: float = np.inf) -> Samples:
        """Return the estimator's samples of this quantity, one for each episode of the trace.

        Those of a gap each concern one side, until the quantity's `design` has matched them.
        """
        estimator.check_applies(self.outcome.spec)
        outcome = self._with_unreported_against_candidate(trace)
        if isinstance(self.comparator, OtherPolicy):
            other = comparator_trace(self.comparator, trace.data)
            samples = estimator.gain_samples(trace, other, outcome)
        elif isinstance(self.comparator, OtherSubgroup):
            in_second = self.comparator.group.members(trace.data)
            samples = estimator.gap_samples(trace, outcome, in_second)
        else:
            samples = self.of(estimator.samples(trace, outcome, max_ratio))
        excess = outcome.excess(trace.data)
        return samples if excess is None else replace(samples, excess=excess)

    def _with_unreported_against_candidate(self, trace: Trace) -> Outcome:
        """Return the outcome, with each unreported one at the end that is worst for the candidate.

        That is the lower end, except in a comparison. An episode with outcome G adds (w − v)·G to
        the gain, for the two policies' weights, so where w is below v it is the upper end.
        """
        is_unreported = unreported.of(trace.data, self.outcome.subject)
        if not is_unreported.any():
            return self.outcome
        spec = self.outcome.spec
        unreported.check_spec(spec)
        totals = self.outcome.totals(trace.data)
        worst = np.where(self._favours_comparator(trace), spec.high, np.minimum(totals, spec.low))
        return Given(spec, np.where(is_unreported, worst, totals))

    def _favours_comparator(self, trace: Trace) -> np.ndarray:
        """Flag the episodes in which a better outcome lowers this quantity."""
        if isinstance(self.comparator, OtherPolicy):
            other = comparator_trace(self.comparator, trace.data)
            return trace.final_log_weights < other.final_log_weights
        if isinstance(self.comparator, OtherSubgroup):
            return self.comparator.group.members(trace.data)
        return self.relative & (trace.final_log_weights < 0)

    def tuned(self, trace: Trace) -> "Quantity":
        """Return this quantity with its outcome's free parameter, such as CVaR's ν, chosen.

        The choice uses the trace's episodes, which therefore must not be tested.
        """
        if self.group is not None:
            trace = trace.of(self.group.members(trace.data))
        if not self.outcome.needs_tuning or len(trace.data) == 0:
            return self
        weights = relative_weights(trace.final_log_weights)
        return replace(self, outcome=self.outcome.tuned(trace.data, weights))

    def covering(self, low: float, high: float) -> "Quantity":
        """Return this quantity with its measured range widened for outcomes from `low` to `high`.

        Clipping from above flatters a candidate only in a comparison, where it also cuts the
        incumbent's wins. So the upper end moves only for a relative quantity.
        """
        spec = ranges.covering(self.outcome.spec, low, high if self.relative else -np.inf)
        return replace(self, outcome=replace(self.outcome, spec=spec))

    @property
    def notes(self) -> list[str]:
        """The definitions and assumptions that a result about this quantity must state."""
        notes = list(self.outcome.notes)
        if self.groups:
            names = " and ".join(dict.fromkeys(name for each in self.groups for name in each.names))
            notes.append(f"An episode's first row has the {names} from before its first action.")
        if isinstance(self.comparator, OtherPolicy):
            notes.append(
                f"The comparator, {self.comparator.name}, was chosen without looking at the tested "
                "episodes. Any action of its that the log never takes counts as the best."
            )
        return notes

    @property
    def least(self) -> float:
        """The least normalised value that this quantity can have. The greatest is 1."""
        return self.comparator.least

    @property
    def _origin(self) -> float:
        """The value, in the user's units, that is normalised to 0."""
        return self.comparator.origin(self.outcome.spec)

    def normalise(self, value: float) -> float:
        """Convert a value of this quantity from the user's units to normalised units."""
        return (value - self._origin) / self.outcome.spec.span

    def in_user_units(self, value: float) -> float:
        """Convert a value of this quantity from normalised units to the user's units."""
        return float(value * self.outcome.spec.span + self._origin)
