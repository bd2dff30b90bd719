"""The ledger of a loss budget: every episode in start order, and the debt that they leave.

The rule is conservative exploration (Wu, Shariff, Lattimore and Szepesvári, ICML 2016). After each
episode the debt becomes max(0, debt + floor − outcome). An uncertified episode may start only if
the debt would stay within the budget even if it, and every episode still running, ended at the
worst outcome. So no stretch of episodes that ends with an uncertified one falls short of its floors
by more than the budget.

Every array here has one entry for each account: the return's first, then one for each constraint.
In all of them, more is better.
"""

import array
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from safe_rl.policies import Policy

LEARNER = "learner"
TRIAL = "trial"
CERTIFIED = "certified"
ACTORS = (LEARNER, TRIAL, CERTIFIED)

# A settled episode is stored as one row of numbers: these three, then a block for each figure.
_FACTS = ("actor", "steps", "finished")
_FIGURES = ("outcomes", "floors", "budgets", "worst", "balances")


@dataclass(frozen=True)
class Terms:
    """The terms that are in force when an episode begins.

    Attributes:
        floors: What each account asks of an episode.
        budgets: The largest debt that an uncertified episode may leave. An infinite budget means
            that the account promises nothing, and keeps no debt.
        worst: The worst outcome that an episode can have.
    """

    floors: np.ndarray
    budgets: np.ndarray
    worst: np.ndarray


@dataclass(eq=False)
class Episode:
    """One episode in the ledger, from its start until it is settled.

    Attributes:
        actor: One of `ACTORS`.
        policy: The frozen policy that plays it, or None if the learner does.
        terms: The terms that were in force when it began.
        steps: How many steps it has taken.
        outcomes: Its outcome in each account, or None while it runs.
        finished: False if it was cut short by an error. It then counts as the worst, or worse.
        turn: How many episodes its env had played before it, since the last reset.
    """

    actor: str
    policy: Policy | None
    terms: Terms
    steps: int = 0
    outcomes: np.ndarray | None = None
    finished: bool = False
    turn: int = 0


def debt_after(debt: np.ndarray, terms: Terms, outcomes: np.ndarray) -> np.ndarray:
    """Return max(0, debt + floor − outcome) in each account that has a budget, and 0 elsewhere."""
    return np.where(np.isinf(terms.budgets), 0.0, np.maximum(debt + terms.floors - outcomes, 0.0))


def worst_outcomes(terms: Terms, worst: np.ndarray) -> np.ndarray:
    """Return what an unfinished episode counts as. It never pays any debt off."""
    return np.minimum(worst, terms.floors)


class Ledger:
    """The episodes in start order. One is settled once it and all earlier ones have ended.

    Attributes:
        debt: The debt after the last settled episode.
        unsettled: The episodes from the first that is still running on.
    """

    def __init__(self, accounts: int) -> None:
        self.debt = np.zeros(accounts)
        self.unsettled: deque[Episode] = deque()
        self._width = len(_FACTS) + len(_FIGURES) * accounts
        self._numbers = array.array("d")

    def __len__(self) -> int:
        """Return the number of settled episodes."""
        return len(self._numbers) // self._width

    def can_afford(self, terms: Terms) -> bool:
        """Return whether an uncertified episode may start now, under these terms."""
        debt = self.debt
        for episode in self.unsettled:
            outcomes = episode.outcomes
            if outcomes is None:
                outcomes = worst_outcomes(episode.terms, terms.worst)
            debt = debt_after(debt, episode.terms, outcomes)
        debt = debt_after(debt, terms, worst_outcomes(terms, terms.worst))
        return bool((debt <= terms.budgets).all())

    def settle_next(self) -> Episode | None:
        """Settle the oldest unsettled episode and return it, unless it is still running."""
        if not self.unsettled or (outcomes := self.unsettled[0].outcomes) is None:
            return None
        episode = self.unsettled.popleft()
        terms = episode.terms
        self.debt = debt_after(self.debt, terms, outcomes)
        self._numbers.extend([ACTORS.index(episode.actor), episode.steps, episode.finished])
        for figure in (outcomes, terms.floors, terms.budgets, terms.worst):
            self._numbers.extend(figure)
        self._numbers.extend(terms.budgets - self.debt)
        return episode

    def drop_running(self) -> None:
        """Leave out the episodes that have not ended."""
        self.unsettled = deque(each for each in self.unsettled if each.outcomes is not None)

    def assume_debt(self, debt: np.ndarray) -> None:
        """Raise the debt to so much where that is finite, for episodes that left no record."""
        self.debt = np.maximum(self.debt, np.where(np.isinf(debt), 0.0, debt))

    def backdate(self, terms: Terms) -> None:
        """Apply the first terms of the return's account to the episodes that measured them."""
        columns = self.columns()
        running = list(self.unsettled)
        debt_before = self.debt
        self.debt = np.zeros_like(self.debt)
        self.unsettled.clear()
        self._numbers = array.array("d")
        for row in range(len(columns["actor"])):
            old = Terms(
                floors=columns["floors"][row],
                budgets=columns["budgets"][row],
                worst=columns["worst"][row],
            )
            episode = Episode(
                actor=ACTORS[columns["actor"][row]],
                policy=None,
                terms=_with_first_account(old, terms),
                steps=columns["steps"][row],
                outcomes=columns["outcomes"][row],
                finished=bool(columns["finished"][row]),
            )
            self.unsettled.append(episode)
            self.settle_next()
        self.debt[1:] = debt_before[1:]
        for episode in running:
            episode.terms = _with_first_account(episode.terms, terms)
        self.unsettled.extend(running)

    def columns(self) -> dict[str, np.ndarray]:
        """Return the settled episodes, with a row for each and, in figures, a column an account."""
        rows = np.array(self._numbers).reshape(-1, self._width)
        facts = rows[:, : len(_FACTS)].astype(np.int64).T
        figures = np.split(rows[:, len(_FACTS) :], len(_FIGURES), axis=1)
        return dict(zip((*_FACTS, *_FIGURES), (*facts, *figures), strict=True))

    def to_state(self) -> dict[str, Any]:
        """Return the stored form, which holds the settled episodes."""
        return {"debt": self.debt, "rows": np.array(self._numbers).reshape(-1, self._width)}

    def restore(self, state: dict[str, Any]) -> None:
        """Take on the episodes and the debt that `to_state` stored."""
        self.debt = state["debt"]
        self._numbers = array.array("d", state["rows"].astype(float).tobytes())


def _with_first_account(terms: Terms, first: Terms) -> Terms:
    """Return `terms`, with the return's account taken from `first`."""
    return replace(
        terms,
        floors=np.append(first.floors[0], terms.floors[1:]),
        budgets=np.append(first.budgets[0], terms.budgets[1:]),
        worst=np.append(first.worst[0], terms.worst[1:]),
    )
