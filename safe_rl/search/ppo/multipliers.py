"""Constraints for PPO: each outcome is added to the rewards, times a Lagrange multiplier.

The multipliers are set by proportional and integral control (Stooke, Achiam and Abbeel, 2020).
The controller's output is log(1 + multiplier).
"""

import dataclasses
from dataclasses import dataclass

import numpy as np

from safe_rl.data.episodes import Episodes
from safe_rl.search.tradeoff import as_rewards
from safe_rl.search.upcoming import UpcomingTest

# These are tuned choices. Higher gains get inside a limit sooner, and overshoot it by more.
_PROPORTIONAL_GAIN = 0.7
_INTEGRAL_GAIN = 0.15
_MOST_INTEGRAL = 3.0  # so that it cannot wind up while a limit is out of reach
# The caps on the multipliers to try in turn, while the way into a limit would break the floor. They
# fall by about √2 at a time; each try costs a whole update.
CAPS = (np.inf, 2.0, 1.4, 1.0, 0.7)


@dataclass(frozen=True)
class ShapedRewards:
    """`ShapedRewards` are what PPO learns from under constraints.

    Attributes:
        episodes: The training episodes, with the shaped rewards.
        multipliers: The multiplier of each constraint.
        integrals: The controller's integral for each constraint, for the next call.
    """

    episodes: Episodes
    multipliers: list[float]
    integrals: list[float]


def shape_rewards(
    train: Episodes, upcoming: UpcomingTest, integrals: list[float] | None, cap: float
) -> ShapedRewards:
    """Update each constraint's multiplier, and add its outcome to the rewards.

    A multiplier of 1 gives an outcome as much spread among the episodes as the return has.

    Args:
        integrals: What the last call returned, if there was one.
        cap: The greatest multiplier allowed.
    """
    # Where all returns are equal, a tenth of their range stands in for their spread.
    return_spread = float(train.returns.std()) or train.spec.span / 10
    most_integral = min(_MOST_INTEGRAL, np.log1p(cap))
    old_integrals = integrals or [0.0] * len(upcoming.on_limits)

    rewards = train.rewards
    multipliers = []
    new_integrals = []
    for check, old_integral in zip(upcoming.on_limits, old_integrals, strict=True):
        error = float(np.clip(check.needed_change / max(check.wanted_slack, 1e-9), -1, 1))
        integral = float(np.clip(old_integral + _INTEGRAL_GAIN * error, 0, most_integral))
        control = max(integral + _PROPORTIONAL_GAIN * error, 0)
        multiplier = float(min(np.expm1(control), cap))
        multipliers.append(multiplier)
        new_integrals.append(integral)

        outcomes = as_rewards(check, train)
        outcome_spread = outcomes.returns.std()
        if outcome_spread > 1e-9:
            rewards = rewards + multiplier * return_spread / outcome_spread * outcomes.rewards
    episodes = dataclasses.replace(train, rewards=rewards)
    return ShapedRewards(episodes=episodes, multipliers=multipliers, integrals=new_integrals)
