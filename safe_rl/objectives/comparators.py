"""What a candidate is compared with: a fixed number, or the behaviour policy.

Against a number, a test bounds the candidate's own expected outcome. Against a policy, it bounds
the gain, which is the candidate's expected outcome less that policy's.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from safe_rl.data.returns import ReturnSpec

INCUMBENT = "incumbent"  # how a user asks for a comparison with the behaviour policy


class Comparator(ABC):
    """A `Comparator` is the other side of a constraint, which the candidate has to match.

    Attributes:
        is_policy: Whether the other side is a policy, so that bounds concern a gain.
        least: The least value of what is bounded, in normalised units. The greatest is 1.
    """

    is_policy: ClassVar[bool]
    least: ClassVar[float]

    @abstractmethod
    def origin(self, spec: ReturnSpec) -> float:
        """Return the value, in the user's units, that 0 stands for in normalised units."""

    @abstractmethod
    def threshold(self, limit: Any, *, margin: float, direction: int) -> float:
        """Return the number that a bound must reach or stay within, in the user's units.

        Args:
            limit: The constraint's `at_least` or `at_most`.
            margin: How much worse than a policy the candidate may be.
            direction: 1 for `at_least`, and −1 for `at_most`.
        """

    @abstractmethod
    def describe(self, limit: Any) -> str:
        """Return a constraint's `at_least` or `at_most` in words."""


@dataclass(frozen=True)
class FixedLimit(Comparator):
    """A `FixedLimit` compares the candidate with the number that the constraint gives."""

    is_policy = False
    least = 0.0

    def origin(self, spec: ReturnSpec) -> float:
        return spec.low

    def threshold(self, limit: Any, *, margin: float, direction: int) -> float:
        return float(limit)

    def describe(self, limit: Any) -> str:
        return f"{limit:g}"


@dataclass(frozen=True)
class BehaviorPolicy(Comparator):
    """A `BehaviorPolicy` compares the candidate with the policy that logged the episodes."""

    is_policy = True
    least = -1.0

    def origin(self, spec: ReturnSpec) -> float:
        return 0.0

    def threshold(self, limit: Any, *, margin: float, direction: int) -> float:
        return 0.0 - direction * margin  # subtracting from 0.0 avoids a result of −0.0

    def describe(self, limit: Any) -> str:
        return "the incumbent's"


FIXED_LIMIT = FixedLimit()
BEHAVIOR_POLICY = BehaviorPolicy()


def comparator_for(limit: object) -> Comparator:
    """Return the comparator that a `rho_minus`, an `at_least` or an `at_most` asks for."""
    if isinstance(limit, str) and limit == INCUMBENT:
        return BEHAVIOR_POLICY
    return FIXED_LIMIT
