"""What an estimator must say about itself, and the quantity that it is asked about.

A module of this package adds its estimators to the table by listing them in `ESTIMATORS`.
"""

import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from safe_rl import identity
from safe_rl.bounds.base import BoundMethod
from safe_rl.data import ranges
from safe_rl.data.returns import ReturnSpec
from safe_rl.data.signals import Group
from safe_rl.estimators.samples import Samples
from safe_rl.estimators.survey import Pilot, Survey
from safe_rl.estimators.trace import Trace
from safe_rl.estimators.weighted import relative_weights
from safe_rl.objectives.outcomes import Outcome

UNCOVERED = "The candidate takes actions that the logging policy never does (missing support), so "


@dataclass(frozen=True)
class Quantity:
    """The candidate's expected outcome; if `relative`, less that of the policy that logged.

    Attributes:
        group: The episodes that it concerns, if not all.
    """

    outcome: Outcome
    relative: bool = False
    group: Group | None = None

    def of(self, samples: Samples) -> Samples:
        """Samples of this quantity, from samples of the outcome."""
        return samples.gain() if self.relative else samples

    def samples(self, estimator: "Estimator", trace: Trace, max_ratio: float = np.inf) -> Samples:
        """Samples of this quantity."""
        estimator.check_applies(self.outcome.spec)
        samples = estimator.samples(trace, self.outcome, max_ratio)
        if (excess := self.outcome.excess(trace.data)) is not None:
            samples = replace(samples, excess=excess)
        return self.of(samples)

    def tuned(self, trace: Trace) -> "Quantity":
        """With any pivot chosen on these episodes, which must not be tested."""
        trace = trace if self.group is None else trace.of(self.group.members(trace.data))
        if not (self.outcome.needs_tuning and trace.data):
            return self
        weights = relative_weights(trace.final_log_weights)
        return replace(self, outcome=self.outcome.tuned(trace.data, weights))

    def covering(self, low: float, high: float) -> "Quantity":
        """Return the quantity on a measured range that is wide enough for outcomes like these.

        Clipping from above flatters a candidate only in a comparison, where it also cuts the
        incumbent's wins. So only there does the upper end move.
        """
        spec = ranges.covering(self.outcome.spec, low, high if self.relative else -np.inf)
        return replace(self, outcome=replace(self.outcome, spec=spec))

    @property
    def notes(self) -> list[str]:
        """What a result must say of this quantity."""
        if self.group is None:
            return self.outcome.notes
        names = " and ".join(name for name, _ in self.group.terms)
        fixed = f"An episode's first row has the {names} from before its first action."
        return [*self.outcome.notes, fixed]

    @property
    def least(self) -> float:
        """The least normalised value possible; the greatest is 1."""
        return -1.0 if self.relative else 0.0

    @property
    def _origin(self) -> float:
        return 0.0 if self.relative else self.outcome.spec.low

    def normalise(self, value: float) -> float:
        """From the user's units."""
        return (value - self._origin) / self.outcome.spec.span

    def in_user_units(self, value: float) -> float:
        """From normalised units."""
        return float(value * self.outcome.spec.span + self._origin)


@dataclass(frozen=True)
class Plan:
    """The test that an estimator is chosen for."""

    quantity: Quantity
    bound: BoundMethod
    delta: float


class Estimator(ABC):
    """A way to turn importance weights and an outcome into `Samples`.

    Attributes:
        exact: Whether its samples are independent, with means at most the candidate's value.
        needs_support: Whether that takes a logging policy that covers the candidate's actions.
        takes_rounded: Whether lowering any weight can only lower its samples.
        whole_episode: Whether a sample is the episode's weight times its outcome.
        by_step: Whether it weighs each reward apart, and so needs a sum of bounded rewards.
        needs_memory: Whether it needs every step at once, and so cannot read shards.
        needs_every_action: Whether it reads the probabilities of actions that were not taken.
        needs_tables: Whether it reads each of them, and not only the largest ratio.
        fitted_on: The episodes that it was tuned on, which a gate will not test on.
    """

    name: ClassVar[str]
    exact: ClassVar[bool] = False
    needs_support: ClassVar[bool] = True
    takes_rounded: ClassVar[bool] = False
    whole_episode: ClassVar[bool] = False
    by_step: ClassVar[bool] = False
    needs_memory: ClassVar[bool] = False
    needs_every_action: ClassVar[bool] = False
    needs_tables: ClassVar[bool] = False
    fitted_on: identity.Ledger = ()

    def __str__(self) -> str:
        return self.name

    @abstractmethod
    def samples(self, trace: Trace, outcome: Outcome, max_ratio: float = np.inf) -> Samples:
        """One sample an episode. `max_ratio` is ς of (3.14), if `needs_max_ratio`."""

    def estimate(self, trace: Trace, outcome: Outcome) -> float:
        """The point estimate in the user's units, with a warning where it cannot be trusted."""
        if self.needs_support and trace.uncovered:
            warnings.warn(f"{UNCOVERED}{self} may err either way", stacklevel=3)
        return self._estimate(trace, outcome)

    def _estimate(self, trace: Trace, outcome: Outcome) -> float:
        return Quantity(outcome).in_user_units(self.samples(trace, outcome).estimate)

    def check_applies(self, spec: ReturnSpec) -> None:
        """Refuse a return that it cannot estimate."""
        if self.by_step and not spec.by_step:
            kind = "is clipped" if spec.clip else "has no reward_range"
            raise ValueError(
                f"{self} weighs each reward apart, and this return {kind}; "
                "use estimator='auto', 'is' or 'wis'"
            )

    def objection(self, bound: BoundMethod) -> str | None:
        """Why it cannot go with that bound, if it cannot."""
        if bound.needs_weights and not self.whole_episode:
            return "that bound clips whole-episode weights; use estimator='is'"
        return None

    def needs_max_ratio(self, bound: BoundMethod, spec: ReturnSpec) -> bool:
        """Whether the limits that the bound needs depend on the largest possible ratio."""
        return bound.needs_ceiling

    def valid_without_support(self, spec: ReturnSpec) -> bool:
        """Whether missing support can only lower its samples' mean."""
        return not self.needs_support

    def for_forecasts(self, bound: BoundMethod) -> "Estimator":
        """What stands in for it inside a search, where no largest ratio is known."""
        return self

    def chosen_on(self, train: Trace, plan: Plan, size: int) -> "Estimator":
        """The estimator to test `size` other episodes with, given training episodes."""
        return self

    def chosen_for(self, survey: Survey, plan: Plan) -> tuple["Estimator", Pilot]:
        """The estimator to test this log with, and the episodes that the choice used up."""
        return self, Pilot()

    def to_state(self) -> Any:
        """Its stored form, which `table.named` takes."""
        return self.name
