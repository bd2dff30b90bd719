"""The sizes of iterations under `episodes_per_iteration="auto"`.

A size is fixed before its episodes exist, from earlier ones. So no choice here can make a false
pass likelier: a poor size only wastes episodes. None of the constants comes from theory. Each is a
tuned choice, and its comment says what it trades.
"""

import math

from gymnasium import Space

from safe_rl.agents.learning import holding
from safe_rl.agents.learning.progress import Progress
from safe_rl.agents.learning.settings import AgentSettings
from safe_rl.data.returns import AUTO, ReturnSpec
from safe_rl.gate import Decision, TestPlan
from safe_rl.gate.floors import Tally
from safe_rl.search.base import Search
from safe_rl.search.constraint_estimate import ConstraintEstimate, estimate_constraints
from safe_rl.search.upcoming import WIDTHS_OF_SLACK

# The fewest episodes of an iteration. At δ = 0.05, a bound on 6 already falls about 40% of the way
# to the least return, so fewer could certify next to nothing.
_FEWEST = 6
# The most steps of an iteration, so that a floor which is out of reach cannot use up a whole run.
_MOST_STEPS = 100_000
_MOST_STEPS_WITH_LIMITS = 1_000_000  # a limit on a rare cost needs far larger tests
# The factor by which a size may grow at a time. A higher one adapts sooner, and follows more noise.
_GROWTH = 1.5

# In `needed_for_floor`, the weights of a bound's two parts. Higher ones leave more slack for a
# step, so that each step is longer and costs more episodes.
_UNSEEN_WEIGHT = 1.6
_NOISE_WEIGHT = 2.0

# A deployed step's weights are usually worth this share of the test's episodes. A smaller share
# means that the step was long, and that the test had episodes to spare.
_USUAL_EFFECTIVE_SHARE = 0.7
# After long steps, a size may fall to this share of what the slack suggests. A lower one learns
# faster while the policy improves quickly, and meets more refusals once that stops.
_LEAST_SHARE_OF_NEEDED = 0.65

# In `needed_for_limit`, the smallest change that a test should be able to show: a share of what the
# limit allows, or of how far outside it the policy is. Smaller shares call for larger tests.
_SHARE_OF_ALLOWANCE = 0.5
_SHARE_OF_EXCESS = 0.25
# While a limit holds the policy back, an iteration is at least this share of the run so far. A
# higher one gets nearer to the limit, in fewer updates.
_SHARE_OF_RUN = 0.05
# The sizes to try, which rise by a tenth at a time to about 75,000.
_SIZES = [math.ceil(_FEWEST * 1.1**power) for power in range(100)]


def first_size(
    settings: AgentSettings, search: Search, spec: ReturnSpec, observation_space: Space
) -> int:
    """Return the episodes of an agent's first iteration, whether or not its sizes are "auto"."""
    if settings.episodes_per_iteration != AUTO:
        return int(settings.episodes_per_iteration)
    most_steps = holding.max_test_steps(settings, observation_space)
    return _affordable(search.first_iteration_size, length=spec.horizon, most_steps=most_steps)


def choose_size(
    progress: Progress, plan: TestPlan, settings: AgentSettings, search: Search, length: float
) -> int:
    """Return the episodes of the next iteration, which will have about `length` steps each."""
    train = progress.train
    if train is None:
        return progress.size
    needed = None
    if search.paced_by_slack and not plan.constraints[0].comparator.is_policy:
        needed = needed_for_floor(progress.floor.latest, plan.threshold, progress.spec, plan.delta)
        estimates = estimate_constraints(plan, progress.policy, progress.under_current_range(train))
        for estimate in estimates[1:]:
            for_limit = needed_for_limit(
                estimate,
                plan.delta,
                size=progress.size,
                episodes_so_far=progress.history[-1].episodes,
            )
            needed = max(needed, for_limit)
    size = next_size(
        progress.size,
        last=progress.history[-1].decision,
        needed=needed,
        length=length,
        least_steps=search.least_steps(train),
    )
    most_steps = holding.max_test_steps(settings, train.observation_space)
    return _affordable(size, length=length, most_steps=most_steps)


def needed_for_floor(returns: Tally, threshold: float, spec: ReturnSpec, delta: float) -> float:
    """Return the episodes at which a test of the running policy would leave slack for a step.

    A bound on n episodes lies about log(1/δ)/n of the way down to the least return, for the
    failures that it may not have seen, and some standard errors below that.
    """
    if threshold <= spec.low:
        return 0.0
    slack = returns.mean - threshold
    if slack <= 0:
        return math.inf
    for_unseen = (returns.mean - spec.low) / slack
    for_noise = (returns.deviation / slack) ** 2
    return -math.log(delta) * (_UNSEEN_WEIGHT * for_unseen + _NOISE_WEIGHT * for_noise)


def needed_for_limit(
    estimate: ConstraintEstimate, delta: float, *, size: int, episodes_so_far: int
) -> float:
    """Return the episodes at which a constraint's check would leave slack for a step.

    Near its limit or outside, that is enough episodes to show a modest change. Only larger tests
    let a policy come nearer to a limit, so while one holds the policy back they grow with the run.

    Args:
        size: The episodes of the last iteration.
    """
    is_relative = estimate.quantity.relative
    allowance = 1 if is_relative else 1 - estimate.threshold
    change_to_show = max(
        estimate.slack,
        _SHARE_OF_ALLOWANCE * allowance,
        _SHARE_OF_EXCESS * -estimate.slack,
        1e-4,  # for a limit that allows nothing
    )
    compares = is_relative or estimate.slack < 0  # outside a limit, the test asks for a step
    needed = math.inf
    for n in _SIZES:
        if WIDTHS_OF_SLACK * estimate.bound_width(n, delta, relative=compares) <= change_to_show:
            needed = n
            break
    present_width = estimate.bound_width(size, delta, relative=is_relative)
    is_held_back = estimate.slack < 2 * WIDTHS_OF_SLACK * present_width
    return max(needed, _SHARE_OF_RUN * episodes_so_far) if is_held_back else needed


def next_size(
    size: int, *, last: Decision, needed: float | None, length: float, least_steps: int
) -> int:
    """Return the episodes of the next iteration, moving from the last one's towards what is needed.

    Args:
        size: The episodes of the last iteration.
        last: The decision of the last iteration.
        needed: What the slack suggests, or None where only the verdicts can tell.
        length: The mean steps of an episode.
        least_steps: The fewest steps that the search wants to learn from at a time.
    """
    has_limits = len(last.checks) > 1
    if needed is None:  # two passes undo one failure
        wanted = size / _GROWTH**0.5 if last.deployed else size * _GROWTH
    elif last.tested and not last.deployed:
        wanted = max(needed, size * _GROWTH)
    elif last.tested and not has_limits:
        # A policy that is improving fast has more slack than its last episodes show.
        effective_share = last.bound.effective_sample_size / last.bound.episodes
        by_last_step = size * (1 + (effective_share - _USUAL_EFFECTIVE_SHARE))
        wanted = min(max(by_last_step, _LEAST_SHARE_OF_NEEDED * needed), needed)
    else:
        wanted = needed
    most_steps = _MOST_STEPS_WITH_LIMITS if has_limits else _MOST_STEPS
    wanted = max(wanted, size / _GROWTH**2)
    wanted = min(wanted, size * _GROWTH, most_steps / length)
    return math.ceil(max(wanted, _FEWEST, least_steps / length))


def _affordable(size: int, *, length: float, most_steps: int) -> int:
    """Return the size, lowered so that episodes of that length fit into that many steps."""
    return min(size, max(int(most_steps / length), _FEWEST))
