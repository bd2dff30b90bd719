"""Thresholds that an agent works out for itself, from episodes that no test is waiting for."""

import dataclasses
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from safe_rl import _checks
from safe_rl.constraints import BEST, INCUMBENT, INITIAL, Constraint, Demand
from safe_rl.data import ranges
from safe_rl.data.episodes import Episodes
from safe_rl.gate.gate import SafetyGate
from safe_rl.returns import ReturnSpec, Span

_PER_CENT = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*%\s*")


def share_of(margin: float | str) -> float | None:
    """The share that a margin such as "5%" stands for; None for one in return units."""
    if not isinstance(margin, str):
        return None
    if not (match := _PER_CENT.fullmatch(margin)) or float(match[1]) > 100:
        raise ValueError(f"margin is {margin!r}; pass a number, or a share up to '100%'")
    return float(match[1]) / 100


@dataclass(frozen=True)
class Tally:
    """The returns of one policy: their number, their mean and their summed squared deviations."""

    policy: int = 0
    count: int = 0
    mean: float = 0.0
    squares: float = 0.0

    def after(self, policy: int, returns: np.ndarray) -> "Tally":
        """With more returns, by Chan's update. Another policy's start a new tally."""
        old = self if policy == self.policy else Tally(policy)
        count, gap = old.count + len(returns), float(returns.mean()) - old.mean
        squares = old.squares + len(returns) * (float(returns.var()) + gap**2 * old.count / count)
        return Tally(policy, count, old.mean + gap * len(returns) / count, squares)

    @property
    def deviation(self) -> float:
        """Of one return."""
        return float(np.sqrt(self.squares / max(self.count - 1, 1)))

    @property
    def level(self) -> float:
        """The mean less two standard errors, so that a lucky batch does not lift a floor."""
        return self.mean - 2 * self.deviation / self.count**0.5


@dataclass(frozen=True)
class Floor:
    """What an agent has measured for its threshold.

    Attributes:
        seen: The span of the running totals, of which a margin in per cent is a share.
        latest: The returns of the policy that was measured last.
        first_level: The starting policy's, at its first measurement.
        value: For "initial" and "best", the number in force, once there is one.
    """

    seen: Span = (0.0, 0.0)
    latest: Tally = Tally()
    first_level: float | None = None
    value: float | None = None

    def after(self, episodes: Episodes, gate: SafetyGate, *, allowed: bool = True) -> "Floor":
        """Once these episodes, which will never be tested again, are known.

        Args:
            allowed: Whether their policy is known to meet the constraints. No other lifts "best".
        """
        spec, policy = episodes.spec, episodes.behaviors[-1]
        returns = episodes.returns[episodes.behaviors == policy]
        if spec.clip and not spec.automatic:
            returns = returns.clip(spec.low, spec.high)
        latest, first = self.latest.after(int(policy), returns), self.first_level
        now = Floor(ranges.hull(self.seen, ranges.span(episodes)), latest, first, self.value)
        if latest.count < 2:
            return now
        first, margin, value = latest.level if first is None else first, now.margin(gate), now.value
        if margin is not None and gate.rho_minus == INITIAL and value is None:
            value = first - margin
        elif margin is not None and gate.rho_minus == BEST:
            value = first - margin if value is None else value
            value = max(latest.level - margin, value) if allowed else value
        return dataclasses.replace(now, first_level=first, value=value)

    def margin(self, gate: SafetyGate) -> float | None:
        """In return units; None for a share of a span that is still empty."""
        share, width = share_of(gate.margin), self.seen[1] - self.seen[0]
        return float(gate.margin) if share is None else share * width if width else None

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Floor":
        """The inverse of `dataclasses.asdict`."""
        rest: dict[str, Any] = {"seen": tuple(state["seen"]), "latest": Tally(**state["latest"])}
        return cls(**state | rest)


class MovingGate(SafetyGate):
    """An agent's gate. Its threshold is a number that `aim` fixes before each test."""

    _eased: Collection[int] = ()

    def __init__(
        self, rho_minus: float | str, delta: float = 0.05, *, margin: Any = 0.0, **options: Any
    ) -> None:
        self.moves, in_per_cent = rho_minus in (INITIAL, BEST), share_of(margin) is not None
        if self.moves and not in_per_cent and _checks.finite("margin", margin) < 0:
            raise ValueError(f"margin is {margin}; pass the loss that is tolerated, at least 0")
        if isinstance(rho_minus, str) and rho_minus != INCUMBENT and not self.moves:
            raise ValueError(
                f"rho_minus is {rho_minus!r}; pass a number, 'incumbent', 'initial' or 'best'"
            )
        stand_in = (0.0, 0.0) if self.moves else (rho_minus, 1.0 if in_per_cent else margin)
        super().__init__(stand_in[0], delta, margin=stand_in[1], **options)
        if self.moves or in_per_cent:
            self.rho_minus, self.margin = rho_minus, margin if in_per_cent else float(margin)

    def aim(self, floor: Floor, spec: ReturnSpec) -> None:
        """Set the threshold. Until a floor is measured it is the least return possible."""
        if self.moves:
            first = Constraint("return", at_least=spec.low if floor.value is None else floor.value)
        elif self.relative:
            first = Constraint("return", at_least=INCUMBENT, margin=floor.margin(self) or 0.0)
        else:
            return
        self.constraints, self.threshold = (first, *self.constraints[1:]), first.threshold

    @contextmanager
    def easing(self, places: Collection[int]) -> Iterator[None]:
        """For a while, ask of the constraints at these places only a step towards their limits."""
        self._eased = places
        try:
            yield
        finally:
            self._eased = ()

    @property
    def _demands(self) -> list[Demand]:
        return [Demand(c, at in self._eased) for at, c in enumerate(self.constraints)]

    def _may_be_out_of_reach(self, spec: ReturnSpec) -> bool:
        return self.moves or super()._may_be_out_of_reach(spec)
