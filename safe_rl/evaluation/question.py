"""What to bound on a log, and how."""

from dataclasses import dataclass

from safe_rl.estimators.base import Plan
from safe_rl.estimators.quantity import Quantity
from safe_rl.estimators.survey import NO_PILOT, Pilot, Survey
from safe_rl.evaluation.method import Method

# A smaller log keeps the default pivot, since it has too few episodes to spare any for choosing
# one. The number is a rule of thumb, and every pivot is valid.
_LEAST_EPISODES_TO_TUNE = 30


@dataclass(frozen=True)
class Question:
    """A `Question` asks for a bound on one quantity, by one method.

    A question may leave its estimator ("auto") or its pivot open. A small part of the log, called
    the *pilot*, then chooses them, and is left out of the bound.

    Attributes:
        quantity: What to bound.
        method: How to bound it.
        tuned: Whether other episodes have already chosen any pivot of the quantity.
        pilot: The episodes that have made choices for this question, and so are not tested.
    """

    quantity: Quantity
    method: Method
    tuned: bool = False
    pilot: Pilot = NO_PILOT

    def settled(self, survey: Survey, delta: float) -> "Question":
        """Return the question with the pivot and the estimator that the log's pilot chooses."""
        quantity = self.quantity
        pilot = self.pilot
        lacks_pivot = quantity.outcome.needs_tuning and not self.tuned
        if lacks_pivot and survey.size >= _LEAST_EPISODES_TO_TUNE:
            quantity = quantity.tuned(survey.trace)
            pilot = survey.pilot
        plan = Plan(quantity, self.method.bound, delta)
        estimator, estimators_pilot = self.method.estimator.chosen_for(survey, plan)
        return Question(
            quantity=quantity,
            method=self.method.using(estimator),
            tuned=True,
            pilot=max(pilot, estimators_pilot),  # the larger pilot holds the smaller
        )
