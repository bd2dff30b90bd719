"""Outcomes whose means are a constraint's statistics: sums, chances, quantiles and CVaR.

Each is a function of one total an episode, turned by `sign` so that more is better.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from safe_rl.data import signals
from safe_rl.data.episodes import Episodes, outside
from safe_rl.data.returns import ReturnSpec, Span
from safe_rl.objectives.outcomes import Outcome

RETURN = "return"


@dataclass(frozen=True)
class Total:
    """An episode's discounted return, or its plain sum of a signal.

    Attributes:
        limits: Where it always lies, if that is declared.
        clip: Whether one outside them is clipped, and not an error.
        unsigned: Sum the sizes, so that the total is 0 only if every step is.
    """

    name: str
    limits: Span | None = None
    clip: bool = False
    unsigned: bool = False

    def steps(self, data: Episodes) -> np.ndarray:
        """What each row adds."""
        steps = data.discounted_rewards if self.name == RETURN else signals.signal(data, self.name)
        return np.abs(steps) if self.unsigned else steps

    def of(self, data: Episodes) -> np.ndarray:
        """Each episode's."""
        return self.checked(np.add.reduceat(self.steps(data), data.offsets[:-1]))

    def checked(self, totals: np.ndarray) -> np.ndarray:
        """Totals within the limits."""
        if self.limits is None:
            return totals
        if not self.clip and (wrong := outside(totals, *self.limits)).any():
            raise ValueError(
                f"an episode's {self.name} sums to {totals[wrong][0]:g}, outside its declared "
                f"limits [{self.limits[0]:g}, {self.limits[1]:g}]; fix the env or the log, or "
                "widen limits"
            )
        return totals.clip(*self.limits)


@dataclass(frozen=True)
class Statistic(Outcome):
    """A function of a total. Its `spec` holds the horizon and that function's range."""

    total: Total
    sign: int

    @abstractmethod
    def of_total(self, totals: np.ndarray) -> np.ndarray: ...

    def totals(self, data: Episodes) -> np.ndarray:
        return self.of_total(self.total.of(data))

    def per_step(self, data: Episodes) -> np.ndarray:
        """How each row changes the outcome so far, which tells a search the step to blame."""
        steps, starts = self.total.steps(data), data.offsets[:-1]
        running = np.cumsum(steps)
        running -= np.repeat(running[starts] - steps[starts], data.lengths)
        now, at_first = self.of_total(running), self.of_total(np.zeros(1))
        changes = np.diff(now, prepend=at_first)
        changes[starts] = now[starts] - at_first
        return changes

    @property
    def notes(self) -> list[str]:
        name, limits = self.total.name, self.total.limits
        notes = [f"Constraints concern an episode's first {self.spec.horizon:,} steps."]
        if limits is None:
            return notes
        how = "is clipped to" if self.total.clip else "always lies in"
        return [*notes, f"An episode's {name} {how} [{limits[0]:g}, {limits[1]:g}], as declared."]


def between(horizon: int, *ends: float) -> ReturnSpec:
    """The spec of a statistic with these extremes."""
    return ReturnSpec(horizon, return_range=(min(ends), max(ends)))


class Sum(Statistic):
    """The total itself."""

    def of_total(self, totals: np.ndarray) -> np.ndarray:
        return self.sign * totals


class Happens(Statistic):
    """Whether the total is not 0."""

    def of_total(self, totals: np.ndarray) -> np.ndarray:
        return self.sign * (totals != 0).astype(float)


@dataclass(frozen=True)
class Reaches(Statistic):
    """Whether sign·total reaches `mark`.

    The α-quantile of G is at least q if P(G ≥ q) is at least 1 − α.
    """

    mark: float

    def of_total(self, totals: np.ndarray) -> np.ndarray:
        return (self.sign * totals >= self.mark).astype(float)


@dataclass(frozen=True)
class Shortfall(Statistic):
    """ν − (ν − G)⁺/α, for G = sign·total (Rockafellar and Uryasev, 2000).

    For any ν its mean is at most the CVaR of G's worst α, and at G's α-quantile it is that.

    Attributes:
        goal: What the CVaR must reach. A pivot below it could not show that.
        pivot: ν.
    """

    alpha: float
    goal: float
    pivot: float

    needs_tuning = True

    def of_total(self, totals: np.ndarray) -> np.ndarray:
        return self.pivot - np.maximum(self.pivot - self.sign * totals, 0) / self.alpha

    def at(self, pivot: float) -> Self:
        """With another ν."""
        moved = replace(self, pivot=float(pivot))
        ends = moved.of_total(np.array(self.total.limits))
        return replace(moved, spec=between(self.spec.horizon, *ends))

    def tuned(self, data: Episodes, weights: np.ndarray) -> Self:
        values = self.sign * self.total.of(data)
        order = np.argsort(values)
        values, mass = values[order], np.cumsum(weights[order])
        least = max(self.goal, min(self.sign * end for end in self.total.limits or ()))
        usable = values[(mass >= self.alpha * weights.sum()) & (values > least)]
        return self.at(usable[0]) if len(usable) else self
