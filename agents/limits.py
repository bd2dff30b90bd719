"""What an agent makes of its constraints, from training episodes and before each test."""

from collections.abc import Sequence

from safe_rl.agents.progress import Iteration, Progress, Settings
from safe_rl.data.episodes import Episodes
from safe_rl.gate import SafetyGate
from safe_rl.search.goal import Goal
from safe_rl.search.standing import Standing

_SURE = 2.5  # standard errors
_SHARE, _MOST_WAITING = 0.08, 50  # near a limit, a test's share of the run; in iterations at most


def met(history: Sequence[Iteration]) -> bool:
    """Whether the running policy passed every check."""
    return next((r.decision.passed for r in reversed(history) if r.decision.deployed), False)


def on_its_way(history: Sequence[Iteration]) -> bool:
    """Whether it was deployed as a step towards a limit."""
    return any(record.decision.deployed for record in history) and not met(history)


def outside(standings: Sequence[Standing], history: Sequence[Iteration]) -> list[int]:
    """The places of the limits that the running policy is taken to break.

    One that was certified must be plainly outside. Any other must be inside by more than the
    estimate's error, or else no small step could pass.
    """
    errors = -_SURE if met(history) else 1.0
    return [
        at
        for at, standing in enumerate(standings)
        if at and standing.count and not standing.quantity.relative
        if standing.slack < errors * standing.error
    ]


def waits_for_room(goal: Goal, now: Progress, settings: Settings) -> bool:
    """Only larger tests let a policy come nearer to a limit, so they grow with the run."""
    held_back = any(limit.need > -limit.room for limit in goal.limits) and not goal.recovering
    most = min(
        _MOST_WAITING * now.size * (1 - settings.train_fraction),
        0.9 * (settings.max_test_episodes or 1e18),
    )
    due = min(_SHARE * sum(record.episodes for record in now.history[-1:]), most)
    return bool(held_back and settings.train_fraction and goal.size < due)


def lacking(gate: SafetyGate, test: Episodes) -> str:
    """Why a subgroup cannot be tested yet, if one cannot. That does not depend on any action."""
    for group in filter(None, (demand.quantity(test.spec).group for demand in gate._demands)):
        if group.members(test).sum() < max(2, gate.method.bound.least_samples):
            return f"the subgroup where {group} has too few of {len(test):,} test episodes"
    return ""
