"""Writes the page on a deployment's status, from the template status.html."""

from collections.abc import Sequence
from typing import Any

from safe_rl.agents.deployment import status
from safe_rl.agents.deployment.history import StoredEvent
from safe_rl.agents.deployment.live.curve import CurvePoint, curve_of
from safe_rl.agents.deployment.store import Store
from safe_rl.gate import Decision
from safe_rl.report import plots, templates
from safe_rl.storage import archive

_MOST_EVENTS = 200  # the latest ones; `SafeDeployment.history` has them all


def write_status(path: archive.PathLike, store: Store, summary: dict[str, Any]) -> None:
    """Write the page: the status in words, the learning curve, and what changed the policy."""
    with store.record.reading():
        points: Sequence[CurvePoint] = curve_of(store.record)
        events = [event for event in store.past.events if _matters(event)]
    figures = {"curve": plots.live_curve(points)} if points else {}
    watch = summary["watch"]
    page = templates.render(
        "status.html",
        figures,
        record=str(store.record.path or "a saved deployment"),
        topics=status.by_topic(summary),
        has_watch=watch is not None,
        last_alarm=summary["last_alarm"],
        has_alarm=bool(watch and watch["status"] == "alarm"),
        events=[_as_row(event) for event in reversed(events[-_MOST_EVENTS:])],
        older_events=max(len(events) - _MOST_EVENTS, 0),
    )
    archive.write_text(path, page)


def _matters(event: StoredEvent) -> bool:
    """Return whether an event is a promotion, a rollback or an alarm."""
    return bool(event["policy"]) or event["action"] in ("rollback", "alarm")


def _as_row(event: StoredEvent) -> dict[str, str]:
    decision = event["decision"]
    return {
        "time": event["time"].replace("T", " ").removesuffix("+00:00"),
        "kind": "promotion" if event["policy"] else event["action"],
        "running": event["running"],
        "why": str(Decision.from_dict(decision, None)) if decision else event.get("note", ""),
    }
