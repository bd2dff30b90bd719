"""Noticing that long episodes are what slows an agent.

A test weights each episode by the product of the probability ratios of all its actions. That weight
must stay near 1, so the longer the episodes are, the less a policy may change at each step.

The constants only decide when advice is given. They are choices, made so that the envs which
`SafePPO` learns well in docs/benchmarks.md get none.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from safe_rl.agents.learning.iteration import Iteration
from safe_rl.agents.learning.progress import Progress
from safe_rl.data.episodes import Episodes

_LONG = 600  # mean steps of an episode; Acrobot and CartPole, with 500, learn well
_FIRST_ITERATIONS = 2  # how many must be long, if they are so from the start
# Episodes that have become long may be a passing stage, as a lander's hovering is. So they count
# only after this many steps, which have added less than this share to the gain of the whole run.
_STEPS_OF_PATIENCE = 200_000
_SMALL_SHARE_OF_GAIN = 0.1
_NEARLY_ALL = 0.99  # of the steps; a fall may pay less than the others


def advice(progress: Progress) -> str:
    """Say that long episodes slow the agent, and the way out. Return "" if they do not."""
    history = progress.history
    train = progress.train
    if train is None or len(history) < _FIRST_ITERATIONS:
        return ""
    lengths = _mean_lengths(history)
    long_iterations = len(list(itertools.takewhile(lambda n: n >= _LONG, reversed(lengths))))
    if long_iterations == 0:
        return ""
    if long_iterations < len(history) and not _has_crept(history, long_iterations):
        return ""
    # Where all returns are equal, no learner has anything to go by, whatever the length.
    if np.ptp(train.returns) == 0 or _has_learnt_to_last(train):
        return ""
    return (
        f"Long episodes slow this agent: they last about {lengths[-1]:,.0f} steps, and importance "
        "weights over so many steps let a test certify only tiny changes of policy. No setting "
        "mends that. If some bad episodes are acceptable within a loss budget, use "
        "safe_rl.SafeLearner(model), which lets your SB3 model learn at its own pace; see "
        "docs/safelearner.md."
    )


def _mean_lengths(history: Sequence[Iteration]) -> list[float]:
    """Return the mean steps of an episode in each iteration."""
    steps = np.diff([record.timesteps for record in history], prepend=0)
    episodes = np.diff([record.episodes for record in history], prepend=0)
    return (steps / episodes).tolist()


def _has_crept(history: Sequence[Iteration], long_iterations: int) -> bool:
    """Return whether the return has hardly risen for many steps, within the last iterations."""
    latest = history[-1]
    long_ago = [
        record
        for record in history[-long_iterations:]
        if latest.timesteps - record.timesteps >= _STEPS_OF_PATIENCE
    ]
    if not long_ago:
        return False
    recent_gain = latest.mean_return - long_ago[-1].mean_return
    whole_gain = latest.mean_return - history[0].mean_return
    return recent_gain <= _SMALL_SHARE_OF_GAIN * abs(whole_gain)


def _has_learnt_to_last(episodes: Episodes) -> bool:
    """Return whether the task pays only for lasting, and the policy gets far into the time limit.

    Episodes are then long because the agent has succeeded, as when it balances a pole.
    """
    greatest = episodes.rewards.max()
    pays_for_lasting = greatest > 0 and np.mean(episodes.rewards == greatest) >= _NEARLY_ALL
    gets_far = episodes.truncated.any() or episodes.lengths.max() >= episodes.spec.horizon / 2
    return bool(pays_for_lasting and gets_far)
