"""What an episode earns in each account, and what that adds to the learner's reward."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from safe_rl import _checks
from safe_rl.data.returns import RETURN, ReturnSpec, Span
from safe_rl.gate.mean_floor import MeanFloor
from safe_rl.objectives.constraints import STATISTICS, Constraint
from safe_rl.objectives.statistics import Total

# An episode of an env with no time limit may last this long before it is taken never to end.
MOST_STEPS = 100_000
# The columns of `SafeLearner.episodes` that no constraint may be named after.
_OWN_COLUMNS = ("actor", "steps", RETURN, "floor", "budget", "balance", "worst_return", "finished")


class Account:
    """The account of one constraint, in which more is better: a cost counts as minus itself.

    Attributes:
        name: The name of its columns in `SafeLearner.episodes`.
        demand: The constraint as a floor under the mean of `outcome`.
        outcome: The function of an episode that the account adds up.
        total: The sum over an episode's steps that `outcome` is a function of.
    """

    def __init__(self, constraint: Constraint, spec: ReturnSpec, name: str) -> None:
        if constraint.comparator.is_policy:
            raise ValueError(
                f"a loss budget needs a number to pay against, and '{constraint}' has none; give "
                "the limit as a number, or use SafePPO"
            )
        if constraint.where:
            raise ValueError(
                f"SafeLearner keeps no budget for a subgroup, as in '{constraint}'; limit a signal "
                "that the env sets to 0 outside the subgroup, or use SafePPO"
            )
        self.name = name
        self.demand = MeanFloor(constraint)
        self.outcome = self.demand.quantity(spec).outcome
        if self.outcome.spec.automatic:
            raise ValueError(f"'{constraint}' needs limits=(low, high) under a measured range")
        self.total: Total = getattr(self.outcome, "total", Total(RETURN))

    @property
    def is_yes_or_no(self) -> bool:
        """Whether an episode's outcome has only two values, as it has for a chance."""
        statistic = STATISTICS[self.demand.constraint.statistic]
        return statistic.is_probability or statistic.bounds_a_share

    def outcome_of(self, total: float) -> float:
        """Return the outcome of an episode whose steps add up to `total`."""
        return float(self.outcome.of_total(np.array(total)))


def accounts_of(constraints: Sequence[Constraint], spec: ReturnSpec) -> list[Account]:
    """Return an account for each constraint, named after its signal if no other has that name."""
    signals = [constraint.outcome for constraint in constraints]
    accounts = []
    for number, constraint in enumerate(constraints, start=1):
        is_taken = signals.count(constraint.outcome) > 1 or constraint.outcome in _OWN_COLUMNS
        name = f"{constraint.outcome}_{number}" if is_taken else constraint.outcome
        accounts.append(Account(constraint, spec, name))
    return accounts


@dataclass(frozen=True)
class Result:
    """What a finished episode earned.

    Attributes:
        outcomes: Its return, and then its outcome in each constraint's account.
        span: The lowest and the highest running total of its rewards.
    """

    outcomes: np.ndarray
    span: Span


@dataclass(frozen=True)
class Charges:
    """How the constraints change the learner's reward.

    Attributes:
        multipliers: For each constraint, the reward that one unit of its outcome is worth.
        refund: The reward that every step gets back.
    """

    multipliers: Sequence[float] = ()
    refund: float = 0.0


class Score:
    """The running totals of one episode. Only the steps within the spec's horizon count."""

    def __init__(self, spec: ReturnSpec, accounts: Sequence[Account]) -> None:
        self._spec = spec
        self._accounts = accounts
        self._steps = 0
        self._return = 0.0
        self._lowest = 0.0
        self._highest = 0.0
        self._totals = [0.0] * len(accounts)

    @property
    def horizon(self) -> int:
        """The number of steps that count."""
        return self._spec.horizon

    def add(self, reward: float, info: Mapping[str, Any], charges: Charges) -> float:
        """Count one step, and return what the constraints add to the learner's reward for it.

        Args:
            reward: The env's reward.
            info: The env's info, which holds the signals.
            charges: The charges that are in force.
        """
        if self._steps >= self._spec.horizon:
            return 0.0
        discounted = reward * self._spec.gamma**self._steps
        self._steps += 1
        self._return += discounted
        self._lowest = min(self._lowest, self._return)
        self._highest = max(self._highest, self._return)
        bonus = charges.refund
        for place, account in enumerate(self._accounts):
            total = account.total
            value = discounted if total.name == RETURN else _signal(info, total.name)
            before = self._totals[place]
            after = total.after(before, abs(value) if total.unsigned else value, self._steps - 1)
            if after != before:
                self._totals[place] = after
                change = account.outcome_of(after) - account.outcome_of(before)
                bonus += charges.multipliers[place] * change
        return bonus

    def result(self) -> Result:
        """Return what the episode has earned so far."""
        outcomes = [self._return]
        for account, total in zip(self._accounts, self._totals, strict=True):
            outcomes.append(account.outcome_of(total))
        return Result(outcomes=np.array(outcomes), span=(self._lowest, self._highest))

    def check_limits(self) -> None:
        """Refuse a finished episode whose signal has summed to outside its declared limits."""
        for account, total in zip(self._accounts, self._totals, strict=True):
            account.total.checked(np.array([total]))


def _signal(info: Mapping[str, Any], name: str) -> float:
    """Return a signal's value at one step."""
    if name not in info:
        raise ValueError(
            f"the env's info has no {name!r}, only {sorted(map(str, info))}; give it at every "
            "step, as 0 where nothing happened"
        )
    value = info[name]
    if isinstance(value, bool | np.bool_ | np.ndarray) and np.size(value) == 1:
        value = float(np.asarray(value).item())
    return _checks.finite(f"the env's info[{name!r}]", value)
