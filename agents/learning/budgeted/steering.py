"""What the constraints add to the learner's reward, so that it learns to keep within its limits.

Each constraint has a Lagrange multiplier: the reward that one unit of its outcome is worth. None of
this touches the ledger or a test, so a poor multiplier can waste steps but cannot break a promise.
"""

from collections.abc import Sequence

import numpy as np

from safe_rl.agents.learning.budgeted.accounts import MOST_STEPS, Account

# The learner aims a third of the way from the best outcome to the limit, such as at a cost of 8
# under a limit of 25. A test can only certify a policy that is well inside its limit.
_AIM = 1 / 3
# An episode that misses the aim by the whole distance to the limit makes the worst outcome dearer
# by this share of the return's span. Tuned on MuJoCo's walkers.
_MULTIPLIER_STEP = 0.02
# Episodes that end far before their time limit move it less, if the learner plays many of them
# between two updates. At full pace, a hopper that falls at once drives the multiplier so high that
# it learns only to stand. A slower pace costs steps, since the limit is broken for longer.
_FULL_EPISODES_PER_UPDATE = 2
_FULL_EPISODE_STEPS = 1000  # an episode of this length moves it in full in any case
_SLOWEST_PACE = 0.1
# One episode moves a multiplier by at most so many steps, lest an outlier stop all learning.
_MOST_STEPS_UP = 4


def multiplier_after(
    account: Account, multiplier: float, outcome: float, *, pace: float, return_span: float
) -> float:
    """Return a multiplier after one episode of the learner, by a step of dual ascent.

    Only the step grows with the span of the returns. If the multiplier itself did, the learner's
    first good episode would double its charge, just when it had found something worth keeping.
    """
    miss = (_aim(account) - outcome) / _room(account)
    if not account.is_yes_or_no:  # capping the rare failures would hide how often they happen
        miss = min(miss, _MOST_STEPS_UP)
    step = _MULTIPLIER_STEP * pace * return_span / account.outcome.spec.span
    return max(multiplier + step * miss, 0.0)


def multiplier_pace(usual_steps: float, steps_per_update: int, horizon: int) -> float:
    """Return the share of a full step by which one episode moves a multiplier.

    Args:
        usual_steps: The mean length of the learner's recent episodes. The episode's own length
            will not do, since the episodes that a failure cuts short would then count less.
        steps_per_update: How many steps the learner takes between two of its updates.
        horizon: The spec's, which is `MOST_STEPS` for an env without a time limit.
    """
    if horizon >= MOST_STEPS:
        return 1.0
    full_steps = min(horizon, steps_per_update / _FULL_EPISODES_PER_UPDATE, _FULL_EPISODE_STEPS)
    return float(np.clip(usual_steps / full_steps, _SLOWEST_PACE, 1))


def refund_a_step(
    accounts: Sequence[Account],
    multipliers: Sequence[float],
    outcomes: np.ndarray,
    lengths: np.ndarray,
) -> float:
    """Return the reward that each step gets back, so that giving up is no way to avoid a charge.

    A hopper that is charged more than it earns would learn to fall over. So the usual charge beyond
    the aim is paid back evenly over the steps. That leaves the difference between a cheap step and
    a dear one as it was, and it ends once the learner meets its aim. Nothing is paid back unless
    longer episodes earn more, since it would teach a learner to dawdle on its way to a goal.

    Args:
        accounts: The constraints' accounts.
        multipliers: The multiplier of each.
        outcomes: The learner's recent episodes, with the return in the first column and each
            account's outcome in a further one.
        lengths: The number of steps in each of those episodes.
    """
    centred_lengths = lengths - lengths.mean()
    centred_returns = outcomes[:, 0] - np.median(outcomes[:, 0])
    if centred_lengths @ centred_returns <= 0:
        return 0.0
    aims = np.array([_aim(account) for account in accounts])
    shortfalls = np.maximum(aims - outcomes[:, 1:].mean(axis=0), 0)
    return float(np.dot(multipliers, shortfalls) / lengths.mean())


def _room(account: Account) -> float:
    """Return the distance from an account's best outcome to its limit."""
    return account.outcome.spec.high - account.demand.floor


def _aim(account: Account) -> float:
    """Return the mean outcome that the learner is steered to."""
    return account.outcome.spec.high - _AIM * _room(account)
