"""What an agent makes of its constraints, from training episodes and before each test."""

from collections.abc import Sequence

from safe_rl.agents.learning import holding
from safe_rl.agents.learning.lineage import Tenure
from safe_rl.agents.learning.progress import Progress
from safe_rl.agents.learning.settings import Settings
from safe_rl.data.episodes import Episodes
from safe_rl.gate import SafetyGate
from safe_rl.search.goal import TestForecast
from safe_rl.search.standing import ConstraintEstimate

_SURE = 2.5  # standard errors
_SHARE, _MOST_WAITING = 0.08, 50  # near a limit, a test's share of the run; in iterations at most


def is_recovering(running: Tenure) -> bool:
    """Whether the running policy was deployed, but is not known to meet every limit."""
    return running.depth > 0 and not running.within_limits


def outside(standings: Sequence[ConstraintEstimate], running: Tenure) -> list[int]:
    """The places of the limits that the running policy is taken to break.

    One that was certified must be plainly outside. Any other must be inside by more than the
    estimate's error, or else no small step could pass.
    """
    errors = -_SURE if running.within_limits else 1.0
    return [
        at
        for at, standing in enumerate(standings)
        if at and standing.count and not standing.quantity.relative
        if standing.slack < errors * standing.error
    ]


def waits_for_room(goal: TestForecast, now: Progress, settings: Settings) -> bool:
    """Only larger tests let a policy come nearer to a limit, so they grow with the run."""
    held_back = any(limit.need > -limit.room for limit in goal.limits) and not goal.recovering
    most = min(
        _MOST_WAITING * now.size * (1 - settings.train_fraction),
        0.9 * holding.max_waiting(settings, now.size, now.train),  # what stays when the cap is hit
    )
    due = min(_SHARE * sum(record.episodes for record in now.history[-1:]), most)
    return bool(held_back and settings.train_fraction and goal.size < due)


def undersized_subgroup(gate: SafetyGate, test: Episodes) -> str:
    """Why a subgroup cannot be tested yet, if one cannot. That does not depend on any action."""
    for group in filter(None, (demand.quantity(test.spec).group for demand in gate._demands)):
        if group.members(test).sum() < max(2, gate.method.bound.least_samples):
            return f"the subgroup where {group} has too few of {len(test):,} test episodes"
        seen = group.values_seen(test)
        for name, values in group.terms:
            if unseen := [value for value in values if (name, value) not in seen]:
                return f"none of {len(test):,} test episodes has {unseen[0]!r} as its {name}"
    return ""
