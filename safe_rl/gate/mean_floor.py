"""A constraint restated as a floor under a mean, which is the only form that the bounds know."""

from dataclasses import dataclass
from functools import cached_property

from safe_rl.data.returns import RETURN, ReturnSpec
from safe_rl.data.subgroups import Group
from safe_rl.estimators.quantity import Quantity
from safe_rl.objectives.comparators import BEHAVIOR_POLICY, Comparator
from safe_rl.objectives.constraints import STATISTICS, Constraint
from safe_rl.objectives.statistics import Shortfall


@dataclass(frozen=True)
class MeanFloor:
    """A `MeanFloor` demands that the mean of some outcome be at least `floor`.

    For example, "expected cost at most 25" becomes "the mean of −cost is at least −25". The rest
    of the gate calls a `MeanFloor` a *demand*.

    Attributes:
        constraint: What the user asked for.
        eased: Whether to demand only a step towards the limit: that the candidate does at least
            as well as the behaviour policy. Meeting an eased demand is not a pass.
    """

    constraint: Constraint
    eased: bool = False

    @cached_property
    def comparator(self) -> Comparator:
        """What the candidate is compared with in this test."""
        return BEHAVIOR_POLICY if self.eased else self.constraint.comparator

    @property
    def sign(self) -> int:
        """The factor, 1 or −1, that turns the constraint's `subject` into the bounded mean."""
        return 1 if self.constraint.bounds_a_share else self.constraint.direction

    @cached_property
    def floor(self) -> float:
        """The number that the lower bound must reach, in the user's units."""
        if self.eased:
            return 0.0
        return 0.0 + self.sign * self.constraint.threshold  # adding 0.0 turns −0.0 into 0.0

    @property
    def counts_large_wins(self) -> bool:
        """Whether clipping large returns down could flatter a candidate under this demand.

        In a comparison, clipping also cuts the incumbent's wins. Under a limit on the return from
        above, it hides the very returns that break the limit.
        """
        caps_return = self.constraint.outcome == RETURN and self.constraint.at_most is not None
        return self.comparator.is_difference or caps_return

    def quantity(self, spec: ReturnSpec, pivot: float | None = None) -> Quantity:
        """Return the quantity to bound.

        Args:
            spec: The spec of the episodes.
            pivot: CVaR's ν, if episodes that will not be tested have chosen one.
        """
        constraint = self.constraint
        outcome = STATISTICS[constraint.statistic].outcome(constraint, spec)
        if pivot is not None:
            outcome = outcome.at(pivot)
        group = Group.of(constraint.where) if constraint.where else None
        return self.compared(Quantity(outcome, group=group))

    def compared(self, quantity: Quantity) -> Quantity:
        """Return a quantity with its outcome and subgroup kept, and this demand's comparator."""
        return quantity.against(self.comparator)

    def level(self, quantity: Quantity) -> float:
        """Return the floor in the normalised units of a quantity."""
        return quantity.normalise(self.floor)

    def is_trivial(self, quantity: Quantity) -> bool:
        """Return whether the floor is so low that no policy could fall below it."""
        return self.level(quantity) <= quantity.least

    def best(self, spec: ReturnSpec) -> float:
        """Return the greatest value that the mean could have, in the user's units."""
        quantity = self.quantity(spec)
        if isinstance(quantity.outcome, Shortfall) and not self.comparator.is_policy:
            # A shortfall's range ends at its pivot, but a later pivot may be as high as any total.
            return quantity.outcome.signed_limits[1]
        return quantity.in_user_units(1)

    def check_reachable(self, spec: ReturnSpec) -> None:
        """Refuse a limit that no number of episodes could certify."""
        best = self.best(spec)
        if self.floor >= best:
            raise ValueError(
                f"the constraint '{self.constraint}' is unreachable: its bound can only approach "
                f"{0.0 + self.sign * best:g}; leave some room"
            )
