"""The floors and the budgets that are in force, which follow from the range of returns."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from safe_rl import _checks
from safe_rl.agents.learning.budgeted.accounts import Account
from safe_rl.agents.learning.budgeted.ledger import Terms
from safe_rl.data import ranges
from safe_rl.data.ragged import outside
from safe_rl.data.returns import ReturnSpec, Span

_PER_CENT = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*%\s*")
# The default budget pays for one worst episode in each env, and for this many more.
_SPARE_EPISODES = 2
# A floor is never lifted so far that the episodes in flight would need more of the budget.
_MOST_RESERVED = 0.8


@dataclass(frozen=True)
class Budget:
    """A budget as the user gave it: an amount, or a share of the span of the outcomes."""

    amount: float = 0.0
    share: float = 0.0

    @classmethod
    def of(cls, name: str, value: float | str | None, n_envs: int) -> "Budget":
        """Read an argument: a positive number, a share such as "300%", or None for the default."""
        if value is None:
            return cls(share=float(n_envs + _SPARE_EPISODES))
        if not isinstance(value, str):
            budget = cls(amount=_checks.finite(name, value))
        elif match := _PER_CENT.fullmatch(value):
            budget = cls(share=float(match[1]) / 100)
        else:
            budget = cls()
        if budget.amount + budget.share <= 0:
            raise ValueError(f"{name} is {value!r}; pass a positive number, or a share like '300%'")
        return budget

    def in_units(self, span: float) -> float:
        """Return the budget in the units of the outcome."""
        return self.amount + self.share * span


@dataclass(frozen=True)
class Conditions:
    """All that the terms of the next episode follow from.

    Attributes:
        spec: The return. A measured range covers every episode that has ended.
        budgets: The return's budget, and then each constraint's.
        seen: The lowest and the highest running total of rewards in any episode.
        floor: The floor under the return, or None until the first episodes have been measured.
        suspended: The places of the accounts whose limit the starting policy breaks. Nothing
            could refill those, so they promise nothing until the first pass.
    """

    spec: ReturnSpec
    budgets: tuple[Budget, ...]
    seen: Span = (0.0, 0.0)
    floor: float | None = None
    suspended: frozenset[int] = frozenset()

    @property
    def span(self) -> float:
        """The width of `seen`, of which a margin in per cent is a share."""
        return self.seen[1] - self.seen[0]

    @property
    def worst_return(self) -> float:
        """The return that an unfinished episode counts as.

        A range that the user clips returns to says nothing of how low they can be. The budget is on
        raw returns, so it then also expects the lowest that has been seen.
        """
        if self.spec.clip and not self.spec.automatic:
            return min(self.spec.low, self.seen[0])
        return self.spec.low

    @property
    def is_worst_measured(self) -> bool:
        """Whether an episode could still return less than `worst_return`."""
        return self.spec.clip and self.spec.worst_return is None

    def seeing(self, span: Span) -> "Conditions":
        """Return the conditions after an episode whose running totals had this span."""
        seen = ranges.hull(self.seen, span)
        if seen == self.seen:
            return self
        return replace(self, seen=seen, spec=ranges.widened(self.spec, seen))

    def check_return(self, value: float) -> None:
        """Refuse a return that breaks what the user or the env has declared."""
        spec = self.spec
        spec.check_worst(value)
        if not spec.clip and outside(np.array([value]), spec.low, spec.high).any():
            raise ValueError(
                f"an episode returned {value:g}, outside [{spec.low:g}, {spec.high:g}], on which "
                "the budget and every bound rest; fix the env, or declare the true range"
            )

    def terms(self, accounts: Sequence[Account]) -> Terms:
        """Return the terms for an episode that begins now."""
        worst = self.worst_return
        if self.floor is None:
            rows = [(worst, np.inf, worst)]
        else:
            span = max(self.seen[1], self.floor) - worst
            rows = [(self.floor, self.budgets[0].in_units(span), worst)]
        for place, account in enumerate(accounts, start=1):
            limits = account.outcome.spec
            budget = (
                np.inf if place in self.suspended else self.budgets[place].in_units(limits.span)
            )
            rows.append((account.demand.floor, budget, limits.low))
        floors, budgets, worst_outcomes = np.array(rows).T
        return Terms(floors=floors, budgets=budgets, worst=worst_outcomes)

    def highest_affordable_floor(self, n_envs: int) -> float:
        """Return the highest floor under which the budget still lets every env's learner play."""
        budget = self.budgets[0].in_units(self.seen[1] - self.worst_return)
        return self.worst_return + _MOST_RESERVED * budget / n_envs


def check_pays_for(terms: Terms, accounts: Sequence[Account], episodes: int = 1) -> None:
    """Refuse budgets that could not pay for so many worst episodes, even with no debt."""
    needed = episodes * (terms.floors - terms.worst)
    for place in np.flatnonzero(needed > terms.budgets).tolist():
        name = f"the budget for {accounts[place - 1].name}" if place else "loss_budget"
        what = "one episode" if episodes == 1 else f"the {episodes} episodes that run at once"
        raise ValueError(
            f"{name} is {terms.budgets[place]:.5g}, which is too small for {what}: at worst, that "
            f"falls {needed[place]:.5g} short. Pass at least so much, or leave the budget out"
        )
