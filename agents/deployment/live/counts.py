"""The figures on a deployment's live episodes, for whoever is on call."""

from typing import Any

from safe_rl.agents.deployment.live import places
from safe_rl.agents.deployment.live.account import LATE, REWARD, TIMEOUT
from safe_rl.agents.deployment.live.traffic import Traffic
from safe_rl.agents.deployment.live_terms import Standing
from safe_rl.gate import Decision
from safe_rl.gate.record import Record


def of(record: Record, traffic: Traffic) -> dict[str, Any]:
    """Return the figures as JSON. The shares concern the episodes that have not been pruned."""
    until = traffic.settle_overdue()
    standing = Standing.read(record.documents)
    events = traffic.events
    pruned = places.read(events, places.PRUNED)
    taken = max(standing.taken, places.read(events, places.TAKEN))
    by_kind = events.counts()
    in_time, by_report, _ = by_kind.get(REWARD, (0, 0, 0))
    late, _, came_after_all = by_kind.get(LATE, (0, 0, 0))
    _, by_timeout, silent = by_kind.get(TIMEOUT, (0, 0, 0))
    never = silent + came_after_all  # the second is negative
    expected = max(in_time + late + never, 1)
    ready = events.count_episodes(taken.number, until)
    last = standing.last_decision
    return {
        "open": events.open_count(),
        "settled": pruned.count + by_report + by_timeout,
        "waiting": standing.waiting + ready,
        "needed": max(standing.missing - ready, 0),
        "late_share": late / expected,
        "never_share": never / expected,
        "last_reason": None if last is None else last["reason"],
        "last_decision": None if last is None else str(Decision.from_dict(last, None)),
        "wait": traffic.terms.wait,
        "default_reward": traffic.terms.default_reward,
    }


def in_words(counts: dict[str, Any]) -> dict[str, str]:
    """Return those figures as a line for each topic."""
    needed = counts["needed"]
    outlook = f"the next iteration needs {needed:,} more" if needed else "learn has work to do"
    return {
        "Episodes": (
            f"{counts['open']:,} open, {counts['settled']:,} settled, {counts['waiting']:,} "
            f"waiting for the next test; {outlook}"
        ),
        "Rewards": (
            f"{counts['late_share']:.1%} came late and {counts['never_share']:.1%} never, with a "
            f"wait of {counts['wait']:g} s"
        ),
        "Learning": counts["last_decision"] or "no decision yet",
    }
