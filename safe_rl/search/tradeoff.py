"""Trading return against constraints, by combining the gradients of their outcomes."""

import dataclasses

import numpy as np

from safe_rl.data.episodes import Episodes
from safe_rl.search.upcoming import UpcomingCheck, UpcomingTest

# In `weigh`, each outcome is scaled so that its best direction changes it by about 1.
_SHORTFALL_PENALTY = 30  # arbitrary, but large enough that needs come before the return
_MOST_NEED = 0.9  # of what an outcome's best direction can do alone, so that the need is feasible
# These two only keep the solver's numbers moderate.
_LEAST_NEED = -10
_MOST_AMOUNT = 5


def as_rewards(check: UpcomingCheck, data: Episodes) -> Episodes:
    """Return the episodes with the check's outcome in place of rewards, in normalised units."""
    quantity = check.plan.quantity
    outcome = quantity.outcome
    rewards = outcome.per_step(data) / outcome.spec.span
    rewards = rewards * np.repeat(quantity.factors(data), data.lengths)
    spec = dataclasses.replace(data.spec, gamma=outcome.spec.gamma)
    return dataclasses.replace(data, rewards=rewards, spec=spec)


def logs_by_check(upcoming: UpcomingTest, data: Episodes) -> list[Episodes]:
    """Return the episodes once for each check, with the rewards whose gradient serves that check.

    Without constraints there is nothing to trade, so the rewards stay in the env's units.
    """
    if not upcoming.on_limits:
        return [data]
    return [as_rewards(check, data) for check in upcoming.checks]


def weigh(
    effects: np.ndarray, covariances: np.ndarray, needs: np.ndarray, size: float
) -> np.ndarray:
    """Return how much to take of each direction, for the most return with every need met.

    This is the problem of CPO (Achiam et al., 2017), among the outcomes' own gradients. Where the
    needs cannot all be met, the result is the step that comes closest.

    Args:
        effects: What a unit of direction j does to outcome i. The return comes first in both.
        covariances: Those of the log-weights that the directions cause.
        needs: The change that each outcome must reach.
        size: The greatest standard deviation that the step may give the log-weights.
    """
    from scipy.optimize import minimize

    k = len(needs)
    scale = np.maximum(np.abs(effects).max(axis=1), 1e-12)
    effects = effects / scale[:, None]
    needs = np.clip(needs / scale / size, _LEAST_NEED, _MOST_NEED * effects.max(axis=1).clip(0))

    # The variables x are the k amounts of a step of size 1, and then the greatest shortfall.
    def loss_and_gradient(x: np.ndarray) -> tuple[float, np.ndarray]:
        loss = _SHORTFALL_PENALTY * x[k] - effects[0] @ x[:k]
        return loss, np.append(-effects[0], _SHORTFALL_PENALTY)

    needs_are_met = {
        "type": "ineq",
        "fun": lambda x: effects @ x[:k] + x[k] - needs,
        "jac": lambda x: np.column_stack([effects, np.ones(k)]),
    }
    step_is_short = {
        "type": "ineq",
        "fun": lambda x: 1 - x[:k] @ covariances @ x[:k],
        "jac": lambda x: np.append(-2 * covariances @ x[:k], 0),
    }
    feasible_start = np.append(np.full(k, 0.5 / k), 2.0)
    solution = minimize(
        loss_and_gradient,
        feasible_start,
        jac=True,
        bounds=[(0, _MOST_AMOUNT)] * k + [(0, None)],
        constraints=[needs_are_met, step_is_short],
    )
    amounts = np.nan_to_num(solution.x[:k])
    length = np.sqrt(abs(amounts @ covariances @ amounts))
    return size * amounts / max(length, 1)  # in case the solver has stopped outside the limit
