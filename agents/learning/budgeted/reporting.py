"""What a `SafeLearner` shows of its run: the table of episodes, the log and the summary."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from safe_rl.agents.learning.budgeted.accounts import Account
from safe_rl.agents.learning.budgeted.ledger import ACTORS, Ledger
from safe_rl.agents.learning.budgeted.referee import Referee

if TYPE_CHECKING:
    import pandas as pd


def episodes_table(ledger: Ledger, accounts: Sequence[Account]) -> "pd.DataFrame":
    """Return a row for each episode, in start order. `SafeLearner.episodes` names the columns."""
    import pandas as pd

    columns = ledger.columns()
    table = {
        "actor": np.array(ACTORS)[columns["actor"]],
        "steps": columns["steps"],
        "return": columns["outcomes"][:, 0],
        "floor": columns["floors"][:, 0],
        "budget": columns["budgets"][:, 0],
        "balance": columns["balances"][:, 0],
        "worst_return": columns["worst"][:, 0],
        "finished": columns["finished"].astype(bool),
    }
    for place, account in enumerate(accounts, start=1):
        table[account.name] = 0.0 + account.demand.sign * columns["outcomes"][:, place]
        table[f"{account.name}_budget"] = columns["budgets"][:, place]
        table[f"{account.name}_balance"] = columns["balances"][:, place]
    return pd.DataFrame(table)


def figures(referee: Referee) -> dict[str, float]:
    """Return the figures for SB3's logger. Those that are not finite yet are left out."""
    state = referee.state
    balances = referee.terms.budgets - state.ledger.debt
    found = {
        "gate/floor": referee.terms.floors[0],
        "gate/tests": referee.gate.tests,
        "gate/passes": sum(record.decision.passed for record in state.history),
        "gate/certified_level": referee.certified.level,
        "budget/balance": balances[0],
        "budget/restarts": state.restarts.count,
        "budget/share_in_tests": state.steps_in_tests / max(state.steps, 1),
    }
    for place, account in enumerate(referee.accounts, start=1):
        found[f"budget/{account.name}_balance"] = balances[place]
        found[f"budget/{account.name}_price"] = state.multipliers[place - 1]
    return {name: float(value) for name, value in found.items() if np.isfinite(value)}


def summary(referee: Referee) -> str:
    """Return the run so far in words."""
    state = referee.state
    if state.conditions.floor is None:
        return f"After {state.steps:,} steps, the first episodes are still measuring the floor."
    columns = state.ledger.columns()
    steps = np.bincount(columns["actor"], weights=columns["steps"], minlength=len(ACTORS))
    learner, trials, certified = steps / steps.sum()
    passes = sum(record.decision.passed for record in state.history)
    terms = referee.terms
    lines = [
        f"Of {state.steps:,} steps, the learner took {learner:.0%}, tests {trials:.0%} and the "
        f"certified policy {certified:.0%}. Restarts of the learner: {state.restarts.count}.",
        f"{passes} of {referee.gate.tests} tests passed, at a δ of {referee.gate.delta_spent:.3g} "
        f"in all. The floor is {terms.floors[0]:.5g}, and the balance "
        f"{terms.budgets[0] - state.ledger.debt[0]:.5g} of {terms.budgets[0]:.5g}.",
    ]
    if not referee.certified.has_passed:
        lines.append("No policy is certified: the starting one stands in, untested.")
    if not referee.gate.tests:
        lines.append(
            "A test needs a learner above the floor, and a run of some 70 episodes or more."
        )
    if state.conditions.is_worst_measured:
        lines.append(
            f"The budget assumes that no episode can return less than "
            f"{terms.worst[0]:.5g}, which was only measured. Declare the worst return if you can."
        )
    for place in sorted(state.conditions.suspended):
        constraint = referee.accounts[place - 1].demand.constraint
        lines.append(f"Nothing is promised for '{constraint}': the starting policy breaks it.")
    return "\n".join(lines)
