"""One constraint's part in a staged rollout: its bounds, and the share that it can pay for."""

from dataclasses import dataclass

import numpy as np

from safe_rl.agents.arms import CANDIDATE, INCUMBENT, SKIPPED, Arms
from safe_rl.constraints import Demand
from safe_rl.data.episodes import Episodes
from safe_rl.estimators.base import Quantity
from safe_rl.results import Bound, Clipping

_NOTE = "The candidate ran these episodes itself, in a staged rollout."
_EVEN = 0.5  # against "incumbent" both bounds matter, so neither side should go short of episodes


def safe_share(incumbent: float, candidate: float, rho_minus: float) -> float:
    """The largest ε with (1 − ε)·incumbent + ε·candidate ≥ ρ₋, for two lower bounds."""
    if incumbent < rho_minus:
        return 0.0
    return 1.0 if candidate >= rho_minus else (incumbent - rho_minus) / (incumbent - candidate)


def affordable_share(incumbent: float, candidate: float, margin: float) -> float:
    """The largest ε with ε·(incumbent − candidate) ≤ margin, for an upper and a lower bound."""
    return margin / max(incumbent - candidate, margin)


@dataclass(frozen=True)
class Track:
    """The mean of the traffic's outcome is linear in the share, whatever the statistic."""

    demand: Demand
    quantity: Quantity
    arms: Arms

    def in_units(self, value: float) -> float:
        """An outcome, from its normalised value."""
        spec = self.quantity.outcome.spec
        return spec.low + value * spec.span

    def value(self, total: float | None) -> float:
        """What an arm keeps of an episode with that total, or of one outside the subgroup."""
        if total is None:
            return SKIPPED
        outcome = self.quantity.outcome
        return float(outcome.spec.normalise(outcome.of_total(np.array([total])))[0])

    def of(self, episode: Episodes) -> float:
        """The same for an episode that was played here."""
        outcome, group = self.quantity.outcome, self.quantity.group
        value = float(outcome.spec.normalise(outcome.totals(episode))[0])
        return value if group is None or group.members(episode)[0] else SKIPPED

    @property
    def share(self) -> float:
        """The most traffic that the candidate may have."""
        old, new = self.arms[INCUMBENT], self.in_units(self.arms[CANDIDATE].lower)
        if self.quantity.relative:
            return min(affordable_share(self.in_units(old.upper), new, -self.demand.floor), _EVEN)
        return safe_share(self.in_units(old.lower), new, self.demand.floor)

    @property
    def limits(self) -> tuple[float, float]:
        """The bounds on what must reach the floor: the candidate's outcome, or its gain."""
        new, span = self.arms[CANDIDATE], self.quantity.outcome.spec.span
        if not self.quantity.relative:
            return self.in_units(new.lower), self.in_units(new.upper)
        old = self.arms[INCUMBENT]
        return (new.lower - old.upper) * span, (new.upper - old.lower) * span

    def bound(self, delta: float) -> Bound:
        """The lower of those, if each arm's has that δ."""
        spec, relative, clipping = self.quantity.outcome.spec, self.quantity.relative, None
        arms = [self.arms[name] for name in (CANDIDATE, INCUMBENT)[: 1 + relative]]

        def estimate(*, clipped: bool) -> float:
            sums = [(arm.total + (0 if clipped else arm.excess), arm.members) for arm in arms]
            first, *rest = (self.in_units(total / max(count, 1)) for total, count in sums)
            return first - sum(rest)

        if spec.clip:
            counts = sum(arm.below for arm in arms), sum(arm.above for arm in arms)
            raw = estimate(clipped=False)
            clipping = Clipping(spec.low, spec.high, *counts, spec.automatic, raw)
        figures = (self.limits[0], estimate(clipped=True), arms[0].members)
        return Bound.on_policy(*figures, delta * len(arms), relative, (_NOTE,), clipping)
