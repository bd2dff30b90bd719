"""How the running policy stands to each constraint, as far as training episodes can tell."""

from dataclasses import dataclass

import numpy as np

from safe_rl.data.behavior import tag
from safe_rl.data.episodes import Episodes
from safe_rl.estimators.importance import IS
from safe_rl.estimators.quantity import Quantity
from safe_rl.estimators.trace import Trace, trace
from safe_rl.estimators.weighted import effective_sample_size
from safe_rl.gate import TestPlan
from safe_rl.gate.mean_floor import MeanFloor
from safe_rl.objectives.comparators import OtherSubgroup
from safe_rl.policies import Policy

# The factors in `bound_width` that are not 1. They are rough, tuned choices. They only steer a
# search and size a test, so an error in them costs episodes and never safety.
_UNSEEN_FACTOR = 1.3  # a higher one keeps candidates further inside a limit on a rare cost
_RELATIVE_NOISE_FACTOR = 0.5  # in a comparison, much of the noise cancels

# The policy's own episodes are used alone once they are this share of the effective sample size.
# It is an arbitrary line: the others' add data, but their weights add noise.
_ENOUGH_OWN = 0.5


@dataclass(frozen=True)
class ConstraintEstimate:
    """A `ConstraintEstimate` holds a policy's estimated outcome under one constraint.

    Its numbers are in the normalised units of `quantity`, in which more is better.

    Attributes:
        quantity: What the constraint bounds, with any pivot chosen.
        threshold: What the bound on that quantity must reach.
        mean: The policy's mean outcome.
        std: The standard deviation of one episode's outcome.
        effective_size: How many episodes the estimate effectively rests on.
        share: The share of all episodes that the constraint concerns, which is its subgroup's.
        subtracted: The mean outcome of another policy to compare with, or in a second subgroup.
    """

    quantity: Quantity
    threshold: float
    mean: float
    std: float
    effective_size: float
    share: float
    subtracted: float = 0.0

    @property
    def slack(self) -> float:
        """How far inside the limit the policy is. Against itself, a policy gains 0."""
        value = 0.0 if self.quantity.comparator.is_logger else self.mean - self.subtracted
        return value - self.threshold

    @property
    def standard_error(self) -> float:
        """The standard error of `mean`."""
        return self.std / max(self.effective_size, 1) ** 0.5

    def bound_width(self, size: int, delta: float, *, relative: bool = False) -> float:
        """Return roughly how far below the truth a small step's bound falls, on `size` episodes.

        A bound allows for about log(1/δ) failures that it has not seen, and for noise.

        Args:
            relative: Whether the bound is on the gain over the running policy.
        """
        n = max(size * self.share, 1)
        log_term = -np.log(delta)
        if relative:
            for_unseen = log_term * (1 + self.mean) / n
            for_noise = _RELATIVE_NOISE_FACTOR * self.std * (log_term / n) ** 0.5
        else:
            for_unseen = _UNSEEN_FACTOR * log_term * self.mean / n
            for_noise = self.std * (log_term / n) ** 0.5
        return float(for_unseen + for_noise)


def estimate_constraints(
    plan: TestPlan, policy: Policy, train: Episodes
) -> tuple[ConstraintEstimate, ...]:
    """Return an estimate for each check of a plan, the return's first.

    The result is empty if only the return is checked, since there is then nothing to trade.
    """
    if len(plan.demands) == 1:
        return ()
    scored = trace(policy, train, tables=False)
    is_own = train.behaviors == tag(policy)
    has_enough_own = is_own.sum() >= _ENOUGH_OWN * effective_sample_size(scored.final_log_weights)
    if has_enough_own and is_own.any() and not is_own.all():
        scored = scored.of(is_own)
    return tuple(_estimate(demand, scored, train) for demand in plan.demands)


def _estimate(demand: MeanFloor, scored: Trace, train: Episodes) -> ConstraintEstimate:
    quantity = demand.quantity(train.spec).tuned(scored)
    group = quantity.group
    members = scored if group is None else scored.of(group.members(scored.data))
    # Nothing is known of a subgroup that has not come up: it gets the widest spread on [0, 1].
    mean = 0.5
    std = 0.5
    effective_size = 0.0
    if members.data:
        samples = IS.samples(members, quantity.outcome)
        mean = samples.steady
        std = float(samples.outcomes.std())
        effective_size = samples.effective_size
    share = (len(members.data) + 1) / (len(scored.data) + 1)  # never 0
    subtracted = 0.0
    if quantity.has_two_sides:
        _, (side, other) = quantity.sides(scored)
        other = other if side.group is None else other.of(side.group.members(other.data))
        subtracted = IS.samples(other, quantity.outcome).steady if other.data else mean
    if isinstance(quantity.comparator, OtherSubgroup):  # the two subgroups' variances add up
        share = 1 / (1 / share + (len(scored.data) + 1) / (len(other.data) + 1))
    return ConstraintEstimate(
        quantity=quantity,
        threshold=demand.level(quantity),
        mean=mean,
        std=std,
        effective_size=effective_size,
        share=share,
        subtracted=subtracted,
    )
