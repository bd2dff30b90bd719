"""The interface of an estimator, and the test that one is chosen for.

To add an estimator, write a module in this package that lists it in `ESTIMATORS`.
"""

import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from safe_rl import identity
from safe_rl.bounds.base import BoundMethod
from safe_rl.data.returns import ReturnSpec
from safe_rl.estimators.quantity import Quantity
from safe_rl.estimators.samples import Samples
from safe_rl.estimators.survey import NO_PILOT, Pilot, Survey
from safe_rl.estimators.trace import Trace
from safe_rl.objectives.outcomes import Negated, Outcome

# The start of a sentence, which each caller ends with the consequence for its result.
UNCOVERED = "The candidate takes actions that the logging policy never does (missing support), so "


@dataclass(frozen=True)
class Plan:
    """A `Plan` describes the test that an estimator is chosen for: what is bounded, and how."""

    quantity: Quantity
    bound: BoundMethod
    delta: float


class Estimator(ABC):
    """An `Estimator` turns a candidate's importance weights and an outcome into `Samples`.

    The rest of the package never compares an estimator's name. It reads these attributes instead.

    Attributes:
        name: What the user passes as `estimator=`.
        exact: Whether the samples are independent, with means of at most the candidate's value.
        needs_support: Whether the estimator is valid only if the behaviour policy sometimes takes
            every action that the candidate takes.
        takes_rounded: Whether the estimator accepts rounded probabilities. Those are rounded up,
            which lowers the weights, so a lower weight must never raise a sample.
        whole_episode: Whether a sample is the episode's final weight times its outcome.
        by_step: Whether each reward gets a weight of its own. The outcome must then be a plain sum
            of bounded rewards.
        needs_memory: Whether the estimator needs every step at once, and so cannot read shards.
        needs_every_action: Whether it uses the probabilities of actions that were not taken.
        needs_tables: Whether it needs each of those probabilities, in `Trace.tables`, and not only
            the largest ratio at each step.
        fitted_on: The episodes that the estimator was tuned on, which a gate will not test on.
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
        """Return one sample for each episode of the trace.

        `max_ratio` is the largest possible ratio of the two policies' probabilities of an action,
        which is ς of (3.14). It matters only where `needs_max_ratio` says so.
        """

    @property
    def sides(self) -> tuple["Estimator", "Estimator"]:
        """The estimators for the two sides of a difference."""
        return self, self

    def gain_samples(self, candidate: Trace, comparator: Trace, outcome: Outcome) -> Samples:
        """Return samples of the gain over another policy. For IS they are w·G + v·(1 − G) − 1."""
        first, second = self.sides
        negated = second.samples(comparator, Negated.of(outcome))
        return first.samples(candidate, outcome).less(negated)

    def gap_samples(self, trace: Trace, outcome: Outcome, in_second: np.ndarray) -> Samples:
        """Return samples of the outcome, but of 1 less the outcome in a gap's second subgroup."""
        first, second = self.sides
        own = first.samples(trace, outcome)
        negated = second.samples(trace, Negated.of(outcome))
        return Samples(
            values=np.where(in_second, negated.values, own.values),
            low=min(own.low, negated.low),
            high=np.inf,
            log_weights=own.log_weights,
            outcomes=own.outcomes,
        )

    def estimate(self, trace: Trace, outcome: Outcome) -> float:
        """Return the point estimate in the user's units, and warn if it cannot be trusted."""
        if self.needs_support and trace.uncovered:
            warnings.warn(f"{UNCOVERED}{self} may err either way", stacklevel=3)
        return self._estimate(trace, outcome)

    def _estimate(self, trace: Trace, outcome: Outcome) -> float:
        return Quantity(outcome).in_user_units(self.samples(trace, outcome).estimate)

    def check_applies(self, spec: ReturnSpec) -> None:
        """Raise `ValueError` if this estimator cannot estimate a return of this kind."""
        if self.by_step and not spec.by_step:
            problem = "is clipped" if spec.clip else "has no reward_range"
            raise ValueError(
                f"{self} weighs each reward apart, and this return {problem}; "
                "use estimator='auto', 'is' or 'wis'"
            )

    def objection(self, bound: BoundMethod) -> str | None:
        """Return the reason why this estimator cannot be used with `bound`, or None if it can."""
        if bound.needs_weights and not self.whole_episode:
            return "that bound clips whole-episode weights; use estimator='is'"
        return None

    def needs_max_ratio(self, bound: BoundMethod, spec: ReturnSpec) -> bool:
        """Return whether `bound` needs a limit on the samples that depends on `max_ratio`."""
        return bound.needs_ceiling

    def valid_without_support(self, spec: ReturnSpec) -> bool:
        """Return whether actions that the log never takes can only lower the samples' mean."""
        return not self.needs_support

    def for_forecasts(self, bound: BoundMethod) -> "Estimator":
        """Return the estimator that a search uses in this one's place. It knows no `max_ratio`."""
        return self

    def chosen_on(self, train: Trace, plan: Plan, size: int) -> "Estimator":
        """Return the estimator for a test of `size` other episodes, chosen on training episodes.

        Only an automatic estimator has a choice to make. Any other returns itself.
        """
        return self

    def chosen_for(self, survey: Survey, plan: Plan) -> tuple["Estimator", Pilot]:
        """Return the estimator for a test of the surveyed log, and the episodes used to choose."""
        return self, NO_PILOT

    def to_state(self) -> Any:
        """Return the form in which this estimator is stored, which `table.named` reads back."""
        return self.name
