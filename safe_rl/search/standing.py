"""How the running policy stands to each constraint, by training episodes."""

from dataclasses import dataclass

import numpy as np

from safe_rl.data.behavior import tag
from safe_rl.data.episodes import Episodes
from safe_rl.estimators.base import Quantity
from safe_rl.estimators.importance import IS
from safe_rl.estimators.trace import trace
from safe_rl.estimators.weighted import effective_sample_size
from safe_rl.gate import SafetyGate
from safe_rl.policies import Policy


@dataclass(frozen=True)
class ConstraintEstimate:
    """In the normalised units of `quantity`.

    Attributes:
        quantity: With any pivot chosen.
        level: What its bound must reach.
        value: The policy's mean outcome.
        deviation: Of one episode's.
        count: How many episodes speak for that.
        share: Of the episodes, which the constraint concerns.
    """

    quantity: Quantity
    level: float
    value: float
    deviation: float
    count: float
    share: float

    @property
    def slack(self) -> float:
        """How far inside the limit the policy is."""
        return -self.level + (0.0 if self.quantity.relative else self.value)

    @property
    def error(self) -> float:
        """The standard error of `value`."""
        return self.deviation / max(self.count, 1) ** 0.5

    def width(self, size: int, delta: float, *, relative: bool = False) -> float:
        """Roughly how far below the truth a small step's bound falls, on `size` episodes.

        It allows for log(1/δ) failures that it has not seen, and for noise.
        """
        n, log = max(size * self.share, 1), -np.log(delta)
        if relative:
            return float(log * (1 + self.value) / n + 0.5 * self.deviation * (log / n) ** 0.5)
        return float(1.3 * log * self.value / n + self.deviation * (log / n) ** 0.5)


def standings(gate: SafetyGate, policy: Policy, train: Episodes) -> tuple[ConstraintEstimate, ...]:
    """One for each of the gate's constraints, the return's first; none if that is the only one."""
    if len(gate.constraints) == 1:
        return ()
    scored, own = trace(policy, train, tables=False), train.behaviors == tag(policy)
    if own.sum() >= 0.5 * effective_sample_size(scored.final_log_weights) and not own.all():
        scored = scored.of(own) if own.any() else scored
    found = []
    for demand in gate._demands:
        quantity = demand.quantity(train.spec).tuned(scored)
        inside = (
            scored if (group := quantity.group) is None else scored.of(group.members(scored.data))
        )
        figures = (0.5, 0.5, 0.0)  # nothing is known of a subgroup that has not come up
        if inside.data:
            samples = IS.samples(inside, quantity.outcome)
            figures = (samples.steady, float(samples.outcomes.std()), samples.effective_size)
        share = (len(inside.data) + 1) / (len(scored.data) + 1)
        found.append(ConstraintEstimate(quantity, demand.level(quantity), *figures, share))
    return tuple(found)
