"""The plan of one test, which is fixed before any of the test's episodes is looked at."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass

from safe_rl.data.behavior import declare, tag
from safe_rl.data.episodes import Episodes
from safe_rl.data.log import Log
from safe_rl.data.returns import ReturnSpec
from safe_rl.evaluation.method import Method
from safe_rl.gate.mean_floor import MeanFloor
from safe_rl.objectives.comparators import BEST_ACTION, policies_among
from safe_rl.objectives.constraints import Constraint, return_constraint
from safe_rl.policies import Policy


@dataclass(frozen=True)
class TestPlan:
    """A `TestPlan` says what a gate's next test will ask. A search reads it to aim at a pass.

    Attributes:
        demands: One for each constraint, the return's first. An index into them is a *place*.
        method: The estimator and the bound.
        delta: The δ that a new candidate would get when the plan was made. It serves forecasts.
            The δ that a test really spends always comes from the gate's ledger.
        floor_is_measured: Whether an agent measured the threshold, and the user did not give it.
    """

    __test__ = False  # pytest would take the class's name for that of a test

    demands: tuple[MeanFloor, ...]
    method: Method
    delta: float
    floor_is_measured: bool = False

    @property
    def constraints(self) -> tuple[Constraint, ...]:
        """The constraints that a pass certifies, the return's first."""
        return tuple(demand.constraint for demand in self.demands)

    @property
    def threshold(self) -> float:
        """The number that the bound on the return, or on the gain, must reach."""
        return self.demands[0].constraint.threshold

    @property
    def compares(self) -> bool:
        """Whether any demand compares the candidate with the behaviour policy."""
        return any(demand.comparator.is_logger for demand in self.demands)

    @property
    def other_policies(self) -> list[Policy]:
        """The other policies that the demands compare the candidate with."""
        return policies_among(demand.comparator for demand in self.demands)

    @property
    def asks_for_best_action(self) -> bool:
        """Whether some demand compares with "best_action", which is yet to be chosen."""
        return any(constraint.limit == BEST_ACTION for constraint in self.constraints)

    def with_best_action(self, policy: Policy) -> "TestPlan":
        """Return the plan with the policy that always takes some action for "best_action"."""

        def resolved(constraint: Constraint) -> Constraint:
            if constraint.limit != BEST_ACTION:
                return constraint
            if constraint.at_most is None:
                return dataclasses.replace(constraint, at_least=policy)
            return dataclasses.replace(constraint, at_most=policy)

        demands = tuple(MeanFloor(resolved(constraint)) for constraint in self.constraints)
        return dataclasses.replace(self, demands=demands)

    def with_threshold(self, rho_minus: float) -> "TestPlan":
        """Return the plan with a measured number as the floor under the return."""
        on_return = MeanFloor(return_constraint(rho_minus))
        demands = (on_return, *self.demands[1:])
        return dataclasses.replace(self, demands=demands, floor_is_measured=True)

    def eased(self, places: Collection[int]) -> "TestPlan":
        """Return the plan in which the demands at these places ask only for a step closer."""
        demands = tuple(
            MeanFloor(demand.constraint, eased=place in places)
            for place, demand in enumerate(self.demands)
        )
        return dataclasses.replace(self, demands=demands)

    def normalised_threshold(self, spec: ReturnSpec) -> float:
        """Return the threshold in units of the return range, after `check_reachable`."""
        self.check_reachable(spec)
        on_return = self.demands[0]
        return on_return.level(on_return.quantity(spec))

    def check_reachable(self, spec: ReturnSpec) -> None:
        """Raise an error if the user has asked for something that no policy could meet.

        A threshold or a range that was measured is not the user's mistake. If that puts a pass out
        of reach, the test goes ahead and ends in a refusal.
        """
        on_return, *others = self.demands
        is_measured = self.floor_is_measured or spec.automatic
        if on_return.level(on_return.quantity(spec)) >= 1 and not is_measured:
            if on_return.comparator.is_policy:
                raise ValueError(
                    f"a gain of {self.threshold:g} is unreachable: returns lie in "
                    f"[{spec.low:g}, {spec.high:g}]; pass a margin in the env's own units"
                )
            raise ValueError(
                f"rho_minus={on_return.constraint.at_least} is unreachable: returns lie in "
                f"[{spec.low:g}, {spec.high:g}]; pass a lower one, in the env's own units"
            )
        for demand in others:
            if not demand.quantity(spec).outcome.spec.automatic:
                demand.check_reachable(spec)

    def logged_by(self, policy: Policy, data: Log) -> Log:
        """Return the log, given the user's word that `policy` is its behaviour policy.

        A comparison rests on that word, so it is then checked against the logged probabilities.
        """
        episodes = data.in_memory()
        if episodes is None:
            if self.compares:
                raise ValueError("incumbent= needs Episodes; give Shards the policy as behavior=")
            return data
        if self.compares and len(episodes):
            episodes = declare(episodes, policy)
        return self.with_behavior_policy(episodes, policy)

    def with_behavior_policy(self, episodes: Episodes, policy: Policy) -> Episodes:
        """Attach the policy to the episodes, if it ran them all and there are further constraints.

        A constraint's outcome usually lies near its best value, where noise in the importance
        weights swamps it. An estimator that has the behaviour policy can take that noise off.
        """
        has_limits = len(self.demands) > 1
        if has_limits and len(episodes) and (episodes.behaviors == tag(policy)).all():
            return dataclasses.replace(episodes, behavior_policy=policy)
        return episodes
