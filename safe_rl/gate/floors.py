"""Thresholds that an agent measures for itself: "initial", "best" and margins in per cent.

Only episodes that will never be tested again may be measured. The threshold is then a number that
was fixed before the test, and the guarantee is exact about that number.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from safe_rl.data import ranges
from safe_rl.data.episodes import Episodes
from safe_rl.data.returns import RETURN, ReturnSpec, Span
from safe_rl.gate.options import GateOptions
from safe_rl.objectives.constraints import BEST, Constraint

# A policy's level lies this many standard errors below its mean. With the plain mean, one lucky
# batch would lift a floor out of reach. Two is the conventional allowance, and no guarantee
# depends on it.
_STANDARD_ERRORS = 2


def counted_returns(episodes: Episodes) -> np.ndarray:
    """Return the returns that a floor concerns: in full, unless the user chose to clip them."""
    spec = episodes.spec
    if spec.clip and not spec.automatic:
        return episodes.returns.clip(spec.low, spec.high)
    return episodes.returns


@dataclass(frozen=True)
class Tally:
    """A `Tally` summarises the returns of one policy.

    Attributes:
        policy: The tag by which episodes name their behaviour policy.
        count: How many returns there are.
        mean: Their mean.
        squares: The sum of their squared deviations from the mean.
    """

    policy: int = 0
    count: int = 0
    mean: float = 0.0
    squares: float = 0.0

    def after(self, policy: int, returns: np.ndarray) -> "Tally":
        """Return the tally with more returns. The returns of another policy start a new tally."""
        earlier = self if policy == self.policy else Tally(policy)
        new = Tally(
            policy=policy,
            count=len(returns),
            mean=float(returns.mean()),
            squares=len(returns) * float(returns.var()),
        )
        return earlier.pooled(new)

    def pooled(self, other: "Tally") -> "Tally":
        """Return the tally of both sets of returns, by Chan's update of a mean and a variance."""
        count = self.count + other.count
        gap = other.mean - self.mean
        mean = self.mean + gap * other.count / count
        squares = self.squares + other.squares + gap**2 * self.count * other.count / count
        return Tally(policy=self.policy, count=count, mean=mean, squares=squares)

    @property
    def deviation(self) -> float:
        """The standard deviation of one return."""
        return float(np.sqrt(self.squares / max(self.count - 1, 1)))

    @property
    def level(self) -> float:
        """The policy's *level*, which is its mean return less two standard errors."""
        return self.mean - _STANDARD_ERRORS * self.deviation / self.count**0.5


@dataclass(frozen=True)
class Floor:
    """A `Floor` holds what an agent has measured for its threshold.

    Attributes:
        seen: The lowest and the highest running total of rewards. A margin in per cent is a share
            of the distance between them.
        latest: The returns of the policy that was measured last.
        first_level: The starting policy's level, at its first measurement.
        value: For "initial" and "best", the threshold in force, once one has been measured.
        stale: Whether `value` rests on a range or an env that no longer holds. It stays in force
            until the next episodes have measured it again.
    """

    seen: Span = (0.0, 0.0)
    latest: Tally = Tally()
    first_level: float | None = None
    value: float | None = None
    stale: bool = False

    def after(self, episodes: Episodes, options: GateOptions, *, allowed: bool = True) -> "Floor":
        """Return the floor once these episodes have been measured.

        Args:
            episodes: Episodes that will never be tested again. Only those of the policy that ran
                the last one count towards a level.
            options: The options of the agent's gate.
            allowed: Whether that policy is known to meet the constraints. No other lifts "best".
        """
        policy = episodes.behaviors[-1]
        returns = counted_returns(episodes)[episodes.behaviors == policy]
        earlier = Tally() if self.stale else self.latest
        latest = earlier.after(int(policy), returns)
        seen = ranges.hull(self.seen, ranges.span(episodes))
        floor = dataclasses.replace(self, seen=seen, latest=latest)
        if latest.count < 2:  # a level needs a standard error
            return floor

        first_level = latest.level if self.first_level is None else self.first_level
        floor = dataclasses.replace(floor, first_level=first_level)
        margin = floor.margin(options)
        if margin is None or not options.moves:
            return floor

        value = first_level - margin if self.value is None else self.value
        if self.stale:
            value = min(latest.level - margin, value)
        if options.rho_minus == BEST and allowed:
            value = max(latest.level - margin, value)
        return dataclasses.replace(floor, value=value, stale=False)

    def outdated(self) -> "Floor":
        """Return the floor, marked to be measured again if it has been measured at all."""
        return dataclasses.replace(self, stale=self.value is not None)

    def margin(self, options: GateOptions) -> float | None:
        """Return the margin in return units, or None if it is a share and no reward was seen."""
        share = options.margin_share
        if share is None:
            return float(options.margin)
        low, high = self.seen
        return share * (high - low) if high > low else None

    def return_constraint(self, options: GateOptions, spec: ReturnSpec) -> Constraint:
        """Return the constraint on the return that is in force.

        Until "initial" or "best" has been measured, the threshold is the least return possible.
        """
        if options.moves:
            return Constraint(RETURN, at_least=spec.low if self.value is None else self.value)
        return Constraint(RETURN, at_least=options.rho_minus, margin=self.margin(options) or 0.0)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Floor":
        """Rebuild a floor from what `dataclasses.asdict` returned."""
        nested: dict[str, Any] = {"seen": tuple(state["seen"]), "latest": Tally(**state["latest"])}
        return cls(**state | nested)
