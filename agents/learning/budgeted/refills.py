"""Telling when the certified policy cannot pay the debt off, and when the learner has collapsed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from safe_rl.agents.learning.budgeted.ledger import Terms
from safe_rl.bounds import upper_bound
from safe_rl.data.returns import ReturnSpec

# After so many episodes in a row, a mean that does not exceed the floor is evidence enough.
_LONG_STREAK = 100
_LOOK_EVERY = 5  # episodes of a streak
# The chance, at each look, of blaming a policy that does reach the floor.
_FALSE_BLAME = 0.001
# The learner is restarted after so many episodes of refilling, as long as it is below a floor.
FIRST_PATIENCE = 10


def is_shown_below(outcomes: np.ndarray, floor: float, spec: ReturnSpec) -> bool:
    """Return whether an upper bound on the mean of these outcomes is below the floor."""
    return upper_bound(outcomes.clip(spec.low, spec.high), _FALSE_BLAME, high=spec.high) < floor


def accounts_not_refilled(
    streak: Sequence[np.ndarray], terms: Terms, specs: Sequence[ReturnSpec], debt: np.ndarray
) -> list[int]:
    """Return the places of the accounts whose debt the certified policy is shown not to pay off.

    Args:
        streak: The outcomes of its episodes since the last uncertified one.
        terms: The terms in force.
        specs: The range of each account's outcomes.
        debt: The debt in each account.
    """
    if len(streak) % _LOOK_EVERY:
        return []
    rows = np.array(streak)
    failing = []
    for place, spec in enumerate(specs):
        floor = terms.floors[place]
        if not debt[place] or rows[:, place].mean() > floor:
            continue
        if len(rows) >= _LONG_STREAK or is_shown_below(rows[:, place], floor, spec):
            failing.append(place)
    return failing


@dataclass
class Restarts:
    """The count by which a learner that keeps emptying the balance is restarted.

    Attributes:
        refills: The certified episodes since the last restart, the last pass or the last time that
            the learner left no debt.
        patience: How many of those lead to a restart. It doubles at each restart and is reset by a
            pass, since a learner may have to get worse for a while before it gets better.
        count: How many restarts there have been.
    """

    refills: int = 0
    patience: int = FIRST_PATIENCE
    count: int = 0

    def is_due(self, recent: np.ndarray, terms: Terms) -> bool:
        """Return whether a learner whose latest episodes had these outcomes is below a floor."""
        if not len(recent):
            return False
        is_short = np.mean(recent, axis=0) < terms.floors
        return bool((is_short & np.isfinite(terms.budgets)).any())

    def note_restart(self) -> None:
        """Count a restart."""
        self.refills = 0
        self.patience *= 2
        self.count += 1

    def note_pass(self) -> None:
        """Start counting afresh for a new certified policy."""
        self.refills = 0
        self.patience = FIRST_PATIENCE
