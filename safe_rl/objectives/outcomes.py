"""What is bounded: a number an episode, with limits known beforehand."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from safe_rl.data.episodes import Episodes
from safe_rl.data.returns import ReturnSpec


@dataclass(frozen=True)
class Outcome(ABC):
    """The discounted sum of a number a step, of which more is better.

    Attributes:
        spec: The horizon, the discount, and the limits of a step and of the sum.
        needs_tuning: Whether it has a pivot, which episodes that are not tested should choose.
    """

    spec: ReturnSpec
    needs_tuning: ClassVar[bool] = False

    @abstractmethod
    def per_step(self, data: Episodes) -> np.ndarray:
        """The undiscounted number of each row."""

    def discounted(self, data: Episodes) -> np.ndarray:
        """γᵗ times the number of each row."""
        steps = self.per_step(data)
        return steps if self.spec.gamma == 1 else steps * self.spec.discounts[data.steps]

    def totals(self, data: Episodes) -> np.ndarray:
        """Each episode's sum, in the user's units."""
        return np.add.reduceat(self.discounted(data), data.offsets[:-1])

    def normalised(self, data: Episodes) -> np.ndarray:
        """Each episode's sum in [0, 1]: G of (2.5)."""
        return np.clip(self.spec.normalise(self.totals(data)), 0, 1)

    def excess(self, data: Episodes) -> np.ndarray | None:
        """What clipping took off each normalised sum, negative below; None if none is clipped."""
        if not self.spec.clip:
            return None
        raw = self.spec.normalise(self.totals(data))
        return raw - np.clip(raw, 0, 1)

    def of_total(self, totals: np.ndarray) -> np.ndarray:
        """Its value in episodes of which only the sum, such as the return, is known."""
        return totals

    def tuned(self, data: Episodes, weights: np.ndarray) -> Self:
        """With the pivot that suits these weighted episodes."""
        return self

    def at(self, pivot: float) -> Self:
        """With that pivot."""
        return self

    @property
    def notes(self) -> list[str]:
        """What a result must say of it."""
        return [f"The return sums {self.spec.described}."]


class Return(Outcome):
    """The sum of the rewards."""

    def per_step(self, data: Episodes) -> np.ndarray:
        return data.rewards

    def discounted(self, data: Episodes) -> np.ndarray:
        return data.discounted_rewards

    def totals(self, data: Episodes) -> np.ndarray:
        return data.returns


@dataclass(frozen=True)
class Negated(Outcome):
    """Minus another outcome. A lower bound on it is an upper bound on that one (§4.9.2)."""

    original: Outcome

    @classmethod
    def of(cls, original: Outcome) -> "Negated":
        """The mirror image of `original`."""
        return cls(original.spec.negated(), original)

    def per_step(self, data: Episodes) -> np.ndarray:
        return -self.original.per_step(data)

    def of_total(self, totals: np.ndarray) -> np.ndarray:
        return -self.original.of_total(totals)
