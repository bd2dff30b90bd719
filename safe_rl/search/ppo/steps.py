"""The ladder of steps from the running policy's weights towards the learner's.

A step's height is the standard deviation that it gives an episode's log-weight. That, and not its
length in the weights, decides whether a test can certify it.
"""

import dataclasses
from dataclasses import dataclass

import numpy as np

from safe_rl import _trees
from safe_rl.data.episodes import Episodes
from safe_rl.data.scoring import replay
from safe_rl.estimators.importance import IS
from safe_rl.estimators.trace import Trace, trace
from safe_rl.gate import Rung
from safe_rl.policies.distributions import listed
from safe_rl.policies.sb3.policy import SB3Policy
from safe_rl.search.ppo.update import Update
from safe_rl.search.proposal import EXPLORE
from safe_rl.search.upcoming import UpcomingCheck, UpcomingTest

# These are tuned choices. A taller or finer ladder wastes less of a test, and costs more time.
_LOWEST = 0.15  # a lower step would hardly change the policy
_HIGHEST = 4.0  # a higher one would leave all the weight on one episode
_SPACING = 1.25  # the ratio between neighbouring steps
_LOWEST_TO_SHOW_A_CHANGE = 0.45  # the lowest step where a comparison must show a cost to change
_FURTHEST = 2.0  # of the learner's step: a short update finds a better direction, and is stretched
# Heights are measured on the latest steps. More would be more exact, and slower.
_MEASURED_STEPS = 6000
_LEAST_MEASURED_EPISODES = 10
# These two only bound the work after an update that went very far.
_MOST_SHRINKING = 10  # the factor by which one try may shorten the step
_MOST_TRIES = 40


@dataclass(frozen=True)
class _Step:
    """A `_Step` is a rung, with what training episodes show of it."""

    rung: Rung
    height: float
    overshoots: bool


def ladder(
    policy: SB3Policy, update: Update, train: Episodes, upcoming: UpcomingTest
) -> list[Rung]:
    """Return rungs of growing height, up to twice the learner's own step."""
    steps = _falling_steps(policy, update, train, upcoming)
    if any(check.plan.quantity.relative for check in upcoming.on_limits):
        high_enough = sum(step.height >= _LOWEST_TO_SHOW_A_CHANGE for step in steps)
        steps = steps[: max(high_enough, 1)]
    # Of the highest steps that overshoot, the lowest already does all that the limits need.
    while len(steps) > 1 and steps[0].overshoots and steps[1].overshoots:
        del steps[0]
    return [step.rung for step in reversed(steps)]


def keeps_floor(rung: Rung, policy: SB3Policy, train: Episodes, upcoming: UpcomingTest) -> bool:
    """Return whether the return that a rung is estimated to lose still leaves it room to pass."""
    scored = trace(rung.policy, _as_if_played_by(policy, train))
    on_return = upcoming.on_return
    return _estimated_change(scored, on_return) >= min(on_return.needed_change, 0)


def _falling_steps(
    policy: SB3Policy, update: Update, train: Episodes, upcoming: UpcomingTest
) -> list[_Step]:
    """Shorten the step again and again, and return those of a usable height, the highest first."""
    data = _as_if_played_by(policy, train)
    data = dataclasses.replace(data, behavior_policy=policy if upcoming.on_limits else None)
    steps = []
    share = _FURTHEST
    for _ in range(_MOST_TRIES):
        try:
            candidate = policy.with_weights(_weights_at(update, share))
            scored = trace(candidate, data)
            log_ratios = scored.log_ratios.clip(-1e6)  # an impossible action must count as finite
            height = float(np.sqrt(np.sum(log_ratios**2) / len(data)))
        except ValueError:  # the weights are so large that the network overflows
            height = np.inf
        if height == 0:
            break
        if height <= _HIGHEST:
            rung = Rung(
                candidate,
                upcoming.on_return.choose_estimator(scored),
                if_uncovered=EXPLORE,
                tunings=upcoming.tunings(upcoming.choose_limit_estimators(scored)),
            )
            steps.append(_Step(rung, height, _overshoots(scored, upcoming)))
        if height < _LOWEST * _SPACING:
            break
        share /= np.clip(height / _HIGHEST, _SPACING, _MOST_SHRINKING)
    return steps


def _weights_at(update: Update, share: float) -> dict[str, np.ndarray]:
    """Return the weights that lie a share of the way from the update's origin to its target."""
    return {
        name: (origin + share * (update.target[name] - origin)).astype(origin.dtype)
        for name, origin in update.origin.items()
    }


def _estimated_change(scored: Trace, check: UpcomingCheck) -> float:
    """Return what a step is estimated to do to a check's outcome, beside the running policy."""
    samples = IS.samples(check.in_subgroup(scored), check.plan.quantity.outcome)
    return samples.steady - samples.logged


def _overshoots(scored: Trace, upcoming: UpcomingTest) -> bool:
    """Return whether a step gives up return, though it does all that the limits need."""
    limits = upcoming.on_limits
    if not limits:
        return False
    is_enough = all(_estimated_change(scored, check) >= check.needed_change for check in limits)
    return bool(is_enough and _estimated_change(scored, upcoming.on_return) < 0)


def _as_if_played_by(policy: SB3Policy, train: Episodes) -> Episodes:
    """Return the latest episodes with the running policy's probabilities, as a test's will have."""
    first = int(np.searchsorted(train.offsets, len(train.rewards) - _MEASURED_STEPS))
    first = max(min(first, len(train) - _LEAST_MEASURED_EPISODES), 0)
    # Indexing episodes copies their observations, which may be images. A view of them will do.
    observations = _trees.take(train.observations, slice(train.offsets[first], None))
    data = dataclasses.replace(train, observations=None)[first:]
    data = dataclasses.replace(data, observations=observations)

    log_probs = []
    tables = []
    for rows, distribution in replay(policy, data):
        log_probs.append(distribution.log_prob(data.actions[rows]))
        table = listed(distribution)
        if table is not None:
            tables.append(table)
    all_log_probs = np.concatenate(tables) if tables else None
    return dataclasses.replace(
        data, log_probs=np.concatenate(log_probs), all_log_probs=all_log_probs
    )
