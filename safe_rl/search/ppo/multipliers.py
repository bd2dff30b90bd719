"""Constraints for PPO: rewards with each outcome added, times a multiplier that follows the slack.

The multipliers are set by proportional and integral control (Stooke, Achiam and Abbeel, 2020).
"""

import dataclasses

import numpy as np

from safe_rl.data.episodes import Episodes
from safe_rl.search.goal import TestForecast
from safe_rl.search.tradeoff import as_rewards

_PROPORTIONAL, _INTEGRAL, _MOST = 0.7, 0.15, 3.0  # of log(1 + multiplier)
# The greatest multipliers to try in turn, while the way into a limit would break the floor.
RESTRAINTS = (np.inf, 2.0, 1.4, 1.0, 0.7)


def shaped(
    train: Episodes, goal: TestForecast, sums: list[float] | None, restraint: float
) -> tuple[Episodes, list[float], list[float]]:
    """The episodes to learn from, each multiplier, and the integrals for the next call.

    A multiplier of 1 gives an outcome as much spread among the episodes as the return has.
    """
    rewards, unit = train.rewards, float(train.returns.std()) or train.spec.span / 10
    multipliers, integrals = [], []
    for limit, before in zip(goal.limits, sums or [0.0] * len(goal.limits), strict=True):
        error = float(np.clip(limit.need / max(limit.room, 1e-9), -1, 1))
        integrals.append(
            float(np.clip(before + _INTEGRAL * error, 0, min(_MOST, np.log1p(restraint))))
        )
        wanted = np.expm1(max(integrals[-1] + _PROPORTIONAL * error, 0))
        multipliers.append(float(min(wanted, restraint)))
        own = as_rewards(limit, train)
        if (spread := own.returns.std()) > 1e-9:
            rewards = rewards + multipliers[-1] * unit / spread * own.rewards
    return dataclasses.replace(train, rewards=rewards), multipliers, integrals
