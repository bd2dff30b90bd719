"""The outcomes whose means give a constraint's statistic: a mean, a chance, a quantile or CVaR.

Each of these outcomes is a function of one total an episode, such as the summed cost. A `sign` of
−1 negates the total, so that more is better even where the constraint is a limit from above.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from safe_rl.data import signals
from safe_rl.data.episodes import Episodes
from safe_rl.data.offsets import step_indices
from safe_rl.data.ragged import outside
from safe_rl.data.returns import RETURN, ReturnSpec, Span
from safe_rl.objectives.outcomes import Outcome


@dataclass(frozen=True)
class Total:
    """A `Total` is an episode's discounted return, or its undiscounted sum of a signal.

    Attributes:
        name: "return", or the signal's name.
        limits: The least and the greatest total possible, if they are declared.
        clip: Whether a total outside the limits is clipped. Otherwise such a total is an error.
        unsigned: Whether to sum absolute values, so that the total is 0 only if every step is.
    """

    name: str
    limits: Span | None = None
    clip: bool = False
    unsigned: bool = False

    @property
    def subject(self) -> str:
        """What is totalled, in words."""
        return self.name

    @property
    def is_plain_sum(self) -> bool:
        """Whether the total is just the sum of the steps' values."""
        return type(self) is Total

    def values(self, data: Episodes) -> np.ndarray:
        """Return each step's value."""
        steps = data.discounted_rewards if self.name == RETURN else signals.signal(data, self.name)
        return np.abs(steps) if self.unsigned else steps

    def of(self, data: Episodes) -> np.ndarray:
        """Return each episode's total."""
        return self.checked(self.add_up(self.values(data), data.offsets))

    def add_up(self, values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Return each episode's total, given the values of its steps."""
        return np.add.reduceat(values, offsets[:-1])

    def so_far(self, values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Return, for each step, the total that its episode would have if it ended there."""
        starts = offsets[:-1]
        totals = np.cumsum(values)
        return totals - np.repeat(totals[starts] - values[starts], np.diff(offsets))

    def after(self, total: float, value: float, step: int) -> float:
        """Return one episode's total after the step of this index, given the total before it."""
        return total + value

    def checked(self, totals: np.ndarray) -> np.ndarray:
        """Return the totals within the limits. One outside them is an error unless `clip` is on."""
        if self.limits is None:
            return totals
        low, high = self.limits
        if not self.clip:
            is_outside = outside(totals, low, high)
            if is_outside.any():
                raise ValueError(
                    f"an episode's {self.subject} sums to {totals[is_outside][0]:g}, outside its "
                    f"declared limits [{low:g}, {high:g}]; fix the env or the log, or widen limits"
                )
        return totals.clip(low, high)


@dataclass(frozen=True)
class DiscountedTotal(Total):
    """A `DiscountedTotal` is Σ γᵗ·cₜ, for a signal c."""

    gamma: float = 1.0

    @property
    def subject(self) -> str:
        return f"{self.name} discounted by {self.gamma:g}"

    def add_up(self, values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        return super().add_up(values * self.gamma ** step_indices(offsets), offsets)

    def so_far(self, values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        return super().so_far(values * self.gamma ** step_indices(offsets), offsets)

    def after(self, total: float, value: float, step: int) -> float:
        return total + value * self.gamma**step


class TotalPerStep(Total):
    """A `TotalPerStep` is an episode's sum, divided by its own number of steps."""

    @property
    def subject(self) -> str:
        return f"{self.name} per step"

    def add_up(self, values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        return super().add_up(values, offsets) / np.diff(offsets)

    def so_far(self, values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        # Dividing by the final length would tell an estimator's model how the episode goes on.
        return super().so_far(values, offsets) / (step_indices(offsets) + 1)

    def after(self, total: float, value: float, step: int) -> float:
        return total + (value - total) / (step + 1)


@dataclass(frozen=True)
class FunctionOfTotal(Outcome):
    """A `FunctionOfTotal` is an outcome that depends on an episode only through one total.

    Attributes:
        spec: The horizon, and the range of the function's values.
        total: What is summed over the episode.
        sign: 1 if a larger total is better, and −1 if a smaller one is.
    """

    total: Total
    sign: int

    @property
    def subject(self) -> str:
        return self.total.name

    @abstractmethod
    def of_total(self, totals: np.ndarray) -> np.ndarray:
        """Return the function's value at each of these totals."""

    def totals(self, data: Episodes) -> np.ndarray:
        return self.of_total(self.total.of(data))

    def per_step(self, data: Episodes) -> np.ndarray:
        """Return how each step changes the outcome so far, so a search knows the step to blame."""
        starts = data.offsets[:-1]
        so_far = self.of_total(self.total.so_far(self.total.values(data), data.offsets))
        before_any_step = self.of_total(np.zeros(1))
        changes = np.diff(so_far, prepend=before_any_step)
        changes[starts] = so_far[starts] - before_any_step
        return changes

    @property
    def notes(self) -> list[str]:
        notes = [f"Constraints concern an episode's first {self.spec.horizon:,} steps."]
        if self.total.limits is not None:
            low, high = self.total.limits
            verb = "is clipped to" if self.total.clip else "always lies in"
            subject = self.total.subject
            notes.append(f"An episode's {subject} {verb} [{low:g}, {high:g}], as declared.")
        return notes


def between(horizon: int, one_end: float, other_end: float) -> ReturnSpec:
    """Return the spec of an outcome that lies between two ends, given in either order."""
    return ReturnSpec(horizon, return_range=(min(one_end, other_end), max(one_end, other_end)))


class Sum(FunctionOfTotal):
    """A `Sum` is sign·total. Its mean is the expected total, up to the sign."""

    def of_total(self, totals: np.ndarray) -> np.ndarray:
        return self.sign * totals


class Happens(FunctionOfTotal):
    """`Happens` is `sign` if the total is nonzero, and else 0. Its mean is a signed chance."""

    def of_total(self, totals: np.ndarray) -> np.ndarray:
        return self.sign * (totals != 0).astype(float)


@dataclass(frozen=True)
class Reaches(FunctionOfTotal):
    """`Reaches` is 1 if sign·total is at least `mark`, and 0 otherwise.

    Its mean bounds a quantile: the α-quantile of G is at least q if P(G ≥ q) is at least 1 − α.
    """

    mark: float

    def of_total(self, totals: np.ndarray) -> np.ndarray:
        return (self.sign * totals >= self.mark).astype(float)


@dataclass(frozen=True)
class Shortfall(FunctionOfTotal):
    """A `Shortfall` is ν − (ν − G)⁺/α, for G = sign·total (Rockafellar and Uryasev, 2000).

    For any ν, its mean is at most the CVaR of G, which is the mean of G over the worst α of the
    episodes. The two are equal when ν is the α-quantile of G.

    Attributes:
        alpha: The share of the episodes that count as the worst.
        goal: What the CVaR must reach. The outcome never exceeds ν, so a lower ν could not pass.
        pivot: The value of ν.
    """

    alpha: float
    goal: float
    pivot: float

    needs_tuning = True

    def of_total(self, totals: np.ndarray) -> np.ndarray:
        return self.pivot - np.maximum(self.pivot - self.sign * totals, 0) / self.alpha

    @property
    def signed_limits(self) -> list[float]:
        """The least and the greatest value of G."""
        return sorted(self.sign * end for end in self.total.limits or ())

    def at(self, pivot: float) -> Self:
        """Return the outcome with another ν, and with the range that goes with that ν."""
        moved = replace(self, pivot=float(pivot))
        one_end, other_end = moved.of_total(np.array(self.total.limits))
        return replace(moved, spec=between(self.spec.horizon, one_end, other_end))

    def tuned(self, data: Episodes, weights: np.ndarray) -> Self:
        """Return the outcome with ν at the weighted α-quantile, or the next value that can pass."""
        values = self.sign * self.total.of(data)
        order = np.argsort(values)
        values = values[order]
        is_past_quantile = np.cumsum(weights[order]) >= self.alpha * weights.sum()
        could_pass = values > max(self.goal, self.signed_limits[0])
        usable = values[is_past_quantile & could_pass]
        return self.at(usable[0]) if len(usable) else self
