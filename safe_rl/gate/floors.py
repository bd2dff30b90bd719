"""Thresholds that an agent works out for itself, from episodes that no test is waiting for."""

import dataclasses
import re
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from safe_rl import _checks, identity
from safe_rl.data import ranges
from safe_rl.data.episodes import Episodes
from safe_rl.data.returns import ReturnSpec, Span
from safe_rl.gate.gate import SafetyGate
from safe_rl.objectives.constraints import BEST, INCUMBENT, INITIAL, Constraint, MeanFloor
from safe_rl.policies import Policy

_PER_CENT = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*%\s*")


def share_of(margin: float | str) -> float | None:
    """The share that a margin such as "5%" stands for; None for one in return units."""
    if not isinstance(margin, str):
        return None
    if not (match := _PER_CENT.fullmatch(margin)) or float(match[1]) > 100:
        raise ValueError(f"margin is {margin!r}; pass a number, or a share up to '100%'")
    return float(match[1]) / 100


def counted_returns(episodes: Episodes) -> np.ndarray:
    """Return what a floor concerns: the returns in full, unless the user chose to clip them."""
    spec = episodes.spec
    if spec.clip and not spec.automatic:
        return episodes.returns.clip(spec.low, spec.high)
    return episodes.returns


@dataclass(frozen=True)
class Tally:
    """The returns of one policy: their number, their mean and their summed squared deviations."""

    policy: int = 0
    count: int = 0
    mean: float = 0.0
    squares: float = 0.0

    def after(self, policy: int, returns: np.ndarray) -> "Tally":
        """Return the tally with more returns. Those of another policy start a new one."""
        old = self if policy == self.policy else Tally(policy)
        squares = len(returns) * float(returns.var())
        return old.pooled(Tally(policy, len(returns), float(returns.mean()), squares))

    def pooled(self, other: "Tally") -> "Tally":
        """Return the tally of both sets of returns, by Chan's update."""
        count = self.count + other.count
        gap = other.mean - self.mean
        mean = self.mean + gap * other.count / count
        squares = self.squares + other.squares + gap**2 * self.count * other.count / count
        return Tally(self.policy, count, mean, squares)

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
        stale: Whether that rests on a range or an env that no longer holds. It stays in force
            until the next episodes have measured it again.
    """

    seen: Span = (0.0, 0.0)
    latest: Tally = Tally()
    first_level: float | None = None
    value: float | None = None
    stale: bool = False

    def after(self, episodes: Episodes, gate: SafetyGate, *, allowed: bool = True) -> "Floor":
        """Once these episodes, which will never be tested again, are known.

        Args:
            allowed: Whether their policy is known to meet the constraints. No other lifts "best".
        """
        policy = episodes.behaviors[-1]
        returns = counted_returns(episodes)[episodes.behaviors == policy]
        earlier = Tally() if self.stale else self.latest
        latest = earlier.after(int(policy), returns)
        seen = ranges.hull(self.seen, ranges.span(episodes))
        now = dataclasses.replace(self, seen=seen, latest=latest)
        if latest.count < 2:
            return now
        first_level = latest.level if self.first_level is None else self.first_level
        margin = now.margin(gate)
        if margin is None or gate.rho_minus not in (INITIAL, BEST):
            return dataclasses.replace(now, first_level=first_level)
        value = first_level - margin if self.value is None else self.value
        if self.stale:
            value = min(latest.level - margin, value)
        if gate.rho_minus == BEST and allowed:
            value = max(latest.level - margin, value)
        return dataclasses.replace(now, first_level=first_level, value=value, stale=False)

    def outdated(self) -> "Floor":
        """Return the floor, marked to be measured again if it has been measured at all."""
        return dataclasses.replace(self, stale=self.value is not None)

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
    def compares(self) -> bool:
        """Whether any check of the next test is against the policy that ran the episodes."""
        return self._compares

    def with_behavior_policy(self, episodes: Episodes, policy: Policy) -> Episodes:
        """Return the episodes with the policy that ran them attached, where a limit can use it."""
        return self._with_logger(episodes, policy)

    def transaction(self) -> AbstractContextManager[None]:
        """Return a block whose tests are all undone if it fails."""
        return self._budget.transaction()

    def forget_episodes(self) -> None:
        """Allow tested episodes to be tested again, as the thesis does. The δ spent stays."""
        self._budget.forget_episodes()

    def to_state(self) -> dict[str, Any]:
        """Return the stored form, with the episodes of all its tests as one array if it can.

        An agent tests in most iterations, and each array costs time in every checkpoint.
        """
        memory = self._budget.memory
        is_collected = not any(block[:, identity.SOURCE].any() for block in memory.tested)
        if memory.tested and is_collected and not memory.looks:  # a look names its block
            memory = dataclasses.replace(memory, tested=(identity.join(memory.tested),))
        return super().to_state() | memory.to_state()

    @property
    def _demands(self) -> list[MeanFloor]:
        return [MeanFloor(c, at in self._eased) for at, c in enumerate(self.constraints)]

    def _may_be_out_of_reach(self, spec: ReturnSpec) -> bool:
        return self.moves or super()._may_be_out_of_reach(spec)
