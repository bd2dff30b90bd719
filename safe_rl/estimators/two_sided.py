"""An estimator of a difference, which has another estimator for each of its two sides."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from safe_rl.bounds.base import BoundMethod
from safe_rl.data.returns import ReturnSpec
from safe_rl.estimators.base import Estimator
from safe_rl.estimators.samples import Samples
from safe_rl.estimators.trace import Trace
from safe_rl.objectives.outcomes import Outcome


@dataclass(frozen=True, eq=False)
class TwoSided(Estimator):
    """`TwoSided` bounds the first side's outcome from below, and the second side's from above.

    Both estimators must be exact without support, as those that "auto" chooses are.

    Attributes:
        first: The estimator of the candidate's outcome, or of that in a gap's first subgroup.
        second: The estimator of minus the outcome that is subtracted.
    """

    first: Estimator
    second: Estimator

    name = "two-sided"
    exact = True
    needs_support = False

    def __post_init__(self) -> None:
        traits = {
            "takes_rounded": all(side.takes_rounded for side in self.sides),
            "by_step": any(side.by_step for side in self.sides),
            "needs_tables": any(side.needs_tables for side in self.sides),
        }
        for name, value in traits.items():
            object.__setattr__(self, name, value)

    @property
    def sides(self) -> tuple[Estimator, Estimator]:
        return self.first, self.second

    def __str__(self) -> str:
        return f"{self.first} against {self.second}"

    def samples(self, trace: Trace, outcome: Outcome, max_ratio: float = np.inf) -> Samples:
        return self.first.samples(trace, outcome, max_ratio)

    def needs_max_ratio(self, bound: BoundMethod, spec: ReturnSpec) -> bool:
        return False

    def to_state(self) -> Any:
        return [self.name, self.first.to_state(), self.second.to_state()]
