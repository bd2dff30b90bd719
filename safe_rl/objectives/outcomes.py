"""Outcomes: one number for each episode, with limits that are known beforehand.

Every confidence bound in the package is a lower bound on the mean of some outcome.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from safe_rl.data.episodes import Episodes
from safe_rl.data.returns import RETURN, ReturnSpec


@dataclass(frozen=True)
class Outcome(ABC):
    """An `Outcome` is the discounted sum, over an episode, of one number a step. More is better.

    Some outcomes have a *pivot*, which is a free parameter such as the ν of CVaR. Every value of
    the pivot gives a valid bound, and a good value gives a tight one.

    Attributes:
        spec: The horizon, the discount, and the limits of a step and of the sum.
        needs_tuning: Whether the outcome has a pivot. Only untested episodes may choose a pivot.
    """

    spec: ReturnSpec
    needs_tuning: ClassVar[bool] = False

    @property
    def subject(self) -> str:
        """The name of the signal that this outcome is a function of, or "return"."""
        return RETURN

    @abstractmethod
    def per_step(self, data: Episodes) -> np.ndarray:
        """Return each step's number, without discount."""

    def discounted(self, data: Episodes) -> np.ndarray:
        """Return each step's number times γᵗ."""
        values = self.per_step(data)
        if self.spec.gamma == 1:
            return values
        return values * self.spec.discounts[data.steps]

    def totals(self, data: Episodes) -> np.ndarray:
        """Return each episode's outcome, in the user's units."""
        return np.add.reduceat(self.discounted(data), data.offsets[:-1])

    def normalised(self, data: Episodes) -> np.ndarray:
        """Return each episode's outcome scaled to [0, 1], which is G of thesis equation (2.5)."""
        return np.clip(self.spec.normalise(self.totals(data)), 0, 1)

    def excess(self, data: Episodes) -> np.ndarray | None:
        """Return what clipping took off each normalised outcome, or None if the spec does not clip.

        The excess is negative for an outcome below the range.
        """
        if not self.spec.clip:
            return None
        unclipped = self.spec.normalise(self.totals(data))
        return unclipped - np.clip(unclipped, 0, 1)

    def of_total(self, totals: np.ndarray) -> np.ndarray:
        """Return the outcomes of episodes of which only the sums, such as returns, are known."""
        return totals

    def tuned(self, data: Episodes, weights: np.ndarray) -> Self:
        """Return the outcome with the pivot that suits these importance-weighted episodes."""
        return self

    def at(self, pivot: float) -> Self:
        """Return the outcome with the given pivot. An outcome without a pivot stays unchanged."""
        return self

    @property
    def notes(self) -> list[str]:
        """The sentences that a result must include about this outcome."""
        return [f"The return sums {self.spec.described}."]


class Return(Outcome):
    """The `Return` is the discounted sum of an episode's rewards."""

    def per_step(self, data: Episodes) -> np.ndarray:
        return data.rewards

    def discounted(self, data: Episodes) -> np.ndarray:
        return data.discounted_rewards

    def totals(self, data: Episodes) -> np.ndarray:
        return data.returns


@dataclass(frozen=True)
class Negated(Outcome):
    """A `Negated` outcome is minus another outcome.

    A lower bound on the negation gives an upper bound on the original (thesis §4.9.2).
    """

    original: Outcome

    @classmethod
    def of(cls, original: Outcome) -> "Negated":
        """Return the negation of an outcome, with the range mirrored to match."""
        return cls(original.spec.negated(), original)

    @property
    def subject(self) -> str:
        return self.original.subject

    def per_step(self, data: Episodes) -> np.ndarray:
        return -self.original.per_step(data)

    def totals(self, data: Episodes) -> np.ndarray:
        return -self.original.totals(data)

    def of_total(self, totals: np.ndarray) -> np.ndarray:
        return -self.original.of_total(totals)


@dataclass(frozen=True, eq=False)
class Given(Outcome):
    """A `Given` outcome has a known value in each episode of one log, earned at its last step."""

    values: np.ndarray

    def per_step(self, data: Episodes) -> np.ndarray:
        return self.discounted(data) / self.spec.discounts[data.steps]

    def discounted(self, data: Episodes) -> np.ndarray:
        steps = np.zeros(len(data.rewards))
        steps[data.offsets[1:] - 1] = self.values
        return steps

    def totals(self, data: Episodes) -> np.ndarray:
        return self.values
