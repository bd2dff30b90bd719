"""What an agent makes of its constraints before a test, without looking at the test's outcomes."""

from collections.abc import Sequence

from safe_rl.agents.learning import holding
from safe_rl.agents.learning.lineage import Tenure
from safe_rl.agents.learning.progress import Progress
from safe_rl.agents.learning.settings import AgentSettings
from safe_rl.data.episodes import Episodes
from safe_rl.gate import TestPlan
from safe_rl.search.constraint_estimate import ConstraintEstimate
from safe_rl.search.upcoming import UpcomingTest

# The slack, in standard errors, below which the running policy is taken to break a limit. One that
# was certified must be plainly outside: noise alone gets this far in 0.6% of estimates. Any other
# must be inside by more than the estimate's error, or else no small step from it could pass.
_LEAST_SLACK_IF_CERTIFIED = -2.5
_LEAST_SLACK_OTHERWISE = 1.0

# Near a limit, a test waits for this share of the episodes so far, but for at most that many
# iterations. These are tuned choices: larger tests get nearer to the limit, and come less often.
_TEST_SHARE_OF_RUN = 0.08
_MOST_WAITING_ITERATIONS = 50


def taken_as_broken(estimates: Sequence[ConstraintEstimate], running: Tenure) -> list[int]:
    """Return the places, among a test's checks, of the limits that the running policy breaks.

    The test then asks only for a step towards those limits.
    """
    least_slack = _LEAST_SLACK_IF_CERTIFIED if running.within_limits else _LEAST_SLACK_OTHERWISE
    places = []
    for place, estimate in enumerate(estimates[1:], start=1):  # the first is the return's
        # No policy breaks a limit of "no worse than the running policy" by running.
        can_tell = estimate.effective_size and not estimate.quantity.relative
        if can_tell and estimate.slack < least_slack * estimate.standard_error:
            places.append(place)
    return places


def needs_larger_test(upcoming: UpcomingTest, progress: Progress, settings: AgentSettings) -> bool:
    """Return whether to wait for more test episodes, because a limit holds the policy back.

    Only a larger test lets a policy come nearer to a limit, so tests then grow with the run.
    """
    if not settings.train_fraction:  # the search would get no episodes while the test set waits
        return False
    is_near_a_limit = any(check.needed_change > -check.wanted_slack for check in upcoming.on_limits)
    if not is_near_a_limit or upcoming.may_lose_return:
        return False
    episodes_so_far = progress.history[-1].episodes if progress.history else 0
    wanted_size = min(
        _TEST_SHARE_OF_RUN * episodes_so_far,
        _MOST_WAITING_ITERATIONS * progress.size * (1 - settings.train_fraction),
        0.9 * holding.max_waiting(settings, progress.size, progress.train),  # what the cap leaves
    )
    return upcoming.on_return.size < wanted_size


def undersized_subgroup(plan: TestPlan, test: Episodes) -> str:
    """Return why some subgroup cannot be tested yet, or "" if all can.

    An episode's subgroup is fixed before its first action, so asking this reveals no outcome.
    """
    fewest = max(2, plan.method.bound.least_samples)
    for demand in plan.demands:
        group = demand.quantity(test.spec).group
        if group is None:
            continue
        if group.members(test).sum() < fewest:
            return f"the subgroup where {group} has too few of {len(test):,} test episodes"
        seen = group.values_seen(test)
        for name, values in group.listed:
            for value in values:
                if (name, value) not in seen:
                    return f"none of {len(test):,} test episodes has {value!r} as its {name}"
    return ""
