"""The ladder between the running weights and the learner's."""

import dataclasses

import numpy as np

from safe_rl import _trees
from safe_rl.data.behavior import replay
from safe_rl.data.episodes import Episodes
from safe_rl.estimators.importance import IS
from safe_rl.estimators.trace import Trace, trace
from safe_rl.gate import Rung
from safe_rl.policies.distributions import listed
from safe_rl.policies.sb3.policy import SB3Policy
from safe_rl.search.goal import EXPLORE, TestForecast
from safe_rl.search.ppo.update import Update

# A rung's height is the standard deviation that it gives an episode's log-weight.
_LOWEST, _HIGHEST, _SPACING = 0.15, 4.0, 1.25
_LEAST_CHANGE = 0.45  # the lowest rung where a cost must be shown to change
_FURTHEST = 2.0  # a short step finds a better direction than a long one, and may then be stretched
_MOST_TRIES = 40
_ROWS, _FEWEST = 6000, 10  # the latest steps, and episodes, on which heights are measured


def ladder(policy: SB3Policy, update: Update, train: Episodes, goal: TestForecast) -> list[Rung]:
    """Rungs of growing height, up to twice the learner's own step."""
    data, rungs, share = _as_if_played_by(policy, train), [], _FURTHEST
    data, heights = dataclasses.replace(data, behavior_policy=policy if goal.limits else None), []
    wasteful: list[bool] = []
    for _ in range(_MOST_TRIES):
        try:
            step = policy.with_weights(_between(update, share))
            scored = trace(step, data)
            height = float(np.sqrt(np.sum(scored.log_ratios.clip(-1e6) ** 2) / len(data)))
        except ValueError:  # weights so large that the network overflows
            height = np.inf
        if height == 0:
            break
        if height <= _HIGHEST:
            rungs.append(Rung(step, goal.estimator(scored), None, EXPLORE, goal.tunings(scored)))
            heights.append(height)
            wasteful.append(_overshoots(scored, goal))
        if height < _LOWEST * _SPACING:
            break
        share /= np.clip(height / _HIGHEST, _SPACING, 10)
    if rungs and any(limit.plan.quantity.relative for limit in goal.limits):
        rungs = rungs[: max(sum(height >= _LEAST_CHANGE for height in heights), 1)]
    while len(rungs) > 1 and wasteful.pop(0) and wasteful[0]:
        del rungs[0]
    return rungs[::-1]


def _change(scored: Trace, goal: TestForecast) -> float:
    """What a step is estimated to do to the goal's outcome, on the running policy's episodes."""
    samples = IS.samples(goal.within(scored), goal.plan.quantity.outcome)
    return samples.steady - samples.logged


def _overshoots(scored: Trace, goal: TestForecast) -> bool:
    """Whether a step gives up return, though it does all that the limits need."""
    enough = goal.limits and all(_change(scored, limit) >= limit.need for limit in goal.limits)
    return bool(enough and _change(scored, goal) < 0)


def keeps_floor(rung: Rung, policy: SB3Policy, train: Episodes, goal: TestForecast) -> bool:
    """Whether the return that a rung is estimated to lose still leaves it room to pass."""
    scored = trace(rung.policy, _as_if_played_by(policy, train))
    return _change(scored, goal) >= min(goal.need, 0)


def _between(update: Update, share: float) -> dict[str, np.ndarray]:
    return {
        name: (x + share * (update.target[name] - x)).astype(x.dtype)
        for name, x in update.origin.items()
    }


def _as_if_played_by(policy: SB3Policy, train: Episodes) -> Episodes:
    """The latest episodes with the running policy's probabilities, as a test's will have."""
    first = int(np.searchsorted(train.offsets, len(train.rewards) - _ROWS))
    first = max(min(first, len(train) - _FEWEST), 0)
    # Indexing episodes copies their observations, which may be images. A view of them will do.
    observations = _trees.take(train.observations, slice(train.offsets[first], None))
    data = dataclasses.replace(train, observations=None)[first:]
    data = dataclasses.replace(data, observations=observations)
    scored = [(d.log_prob(data.actions[rows]), listed(d)) for rows, d in replay(policy, data)]
    log_probs, tables = zip(*scored, strict=True)
    table = None if tables[0] is None else np.concatenate(tables)
    return dataclasses.replace(data, log_probs=np.concatenate(log_probs), all_log_probs=table)
