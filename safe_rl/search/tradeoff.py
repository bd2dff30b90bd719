"""Trading return against constraints: the return's gradient plus a multiplier times each one's."""

import dataclasses

import numpy as np

from safe_rl.data.episodes import Episodes
from safe_rl.search.goal import TestForecast


def as_rewards(goal: TestForecast, data: Episodes) -> Episodes:
    """The episodes with the goal's outcome for rewards, scaled so that their mean is normalised."""
    outcome, group = goal.plan.quantity.outcome, goal.plan.quantity.group
    steps = outcome.per_step(data) / outcome.spec.span
    if group is not None:
        inside = group.members(data)
        steps = steps * np.repeat(inside, data.lengths) / max(inside.mean(), 1e-9)
    spec = dataclasses.replace(data.spec, gamma=outcome.spec.gamma)
    return dataclasses.replace(data, rewards=steps, spec=spec)


def weigh(effects: np.ndarray, spreads: np.ndarray, needs: np.ndarray, size: float) -> np.ndarray:
    """How much to take of each direction: the most return, with every need met, in a step's size.

    This is the problem of CPO (Achiam et al., 2017), among the outcomes' own gradients. Where the
    needs cannot all be met, it takes the step that comes closest.

    Args:
        effects: What a unit of direction j does to outcome i. The return comes first in both.
        spreads: The covariances of the log-weights that the directions cause.
        needs: The change that each outcome must reach.
    """
    from scipy.optimize import minimize

    scale = np.maximum(np.abs(effects).max(axis=1), 1e-12)
    effects, needs, k = effects / scale[:, None], needs / scale / size, len(needs)
    # Each row's own need can be met, at the most, by a whole step along its best direction.
    needs = np.clip(needs, -10, 0.9 * effects.max(axis=1).clip(0))

    def loss(x: np.ndarray) -> tuple[float, np.ndarray]:
        return 30 * x[k] - effects[0] @ x[:k], np.append(-effects[0], 30)

    rules = [
        {
            "type": "ineq",
            "fun": lambda x: effects @ x[:k] + x[k] - needs,
            "jac": lambda x: np.column_stack([effects, np.ones(k)]),
        },
        {
            "type": "ineq",
            "fun": lambda x: 1 - x[:k] @ spreads @ x[:k],
            "jac": lambda x: np.append(-2 * spreads @ x[:k], 0),
        },
    ]
    start = np.append(np.full(k, 0.5 / k), 2.0)
    bounds = [(0, 5)] * k + [(0, None)]
    found = np.nan_to_num(minimize(loss, start, jac=True, bounds=bounds, constraints=rules).x[:k])
    return size * found / max(np.sqrt(abs(found @ spreads @ found)), 1)
