"""A deployment's status as JSON and in words, for whoever is on call."""

import dataclasses
from typing import Any

from safe_rl.agents.deployment.history import Event, StoredEvent
from safe_rl.agents.deployment.live import counts
from safe_rl.agents.deployment.live.traffic import Traffic
from safe_rl.agents.deployment.store import Store
from safe_rl.agents.deployment.trial.staged_rollout import StagedRollout
from safe_rl.agents.deployment.watching import ALARM, Watch
from safe_rl.gate import Decision


def of(store: Store, traffic: Traffic | None) -> dict[str, Any]:
    """Return what `SafeDeployment.status` gives. All but the live episodes are of one moment."""
    episodes = None if traffic is None else counts.of(store.record, traffic)
    with store.record.reading():
        past = store.past
        trial = store.current.trial
        watch = Watch(store)
        # A promotion clears an alarm, and an agent may promote before anyone has looked.
        alarm_times = (each["time"] for each in reversed(past.events) if each["action"] == ALARM)
        return {
            "running": store.fingerprint,
            "since": past.running_since or store.settings.began,
            "evidence": store.evidence,
            "previous": store.previous_fingerprint,
            "terms": store.gate.terms,
            "tests": store.gate.tests,
            "delta_spent": store.gate.delta_spent,
            "trial": None if trial is None else StagedRollout(store, trial).summary(),
            "watch": None if watch.terms is None else watch.summary(),
            "last_alarm": next(alarm_times, None),
            "episodes": episodes,
            "last_event": _as_json(past.events[-1]) if past.events else None,
        }


def _as_json(event: StoredEvent) -> dict[str, Any]:
    """Return a stored event with just the fields that `Event` has."""
    return {field.name: event.get(field.name, "") for field in dataclasses.fields(Event)}


def in_words(status: dict[str, Any]) -> str:
    """Return what `SafeDeployment.status` gives as text, with a line for each topic."""
    return "\n".join(f"{name + ':':<13}{text}".rstrip() for name, text in by_topic(status).items())


def by_topic(status: dict[str, Any]) -> dict[str, str]:
    """Return the lines of `in_words`, each under its topic."""
    lines = {
        "Running": f"{status['running']}, since {status['since'] or 'before this record began'}",
        "Evidence": _describe_evidence(status["evidence"]),
        "Rollback to": status["previous"] or "nothing",
        "δ spent": f"{status['delta_spent']:.4g} in {status['tests']} test(s)",
        "Trial": _describe_trial(status["trial"]) if status["trial"] else "none",
        "Watch": _describe_watch(status["watch"]) if status["watch"] else "none",
    }
    if status["last_alarm"]:
        lines["Last alarm"] = status["last_alarm"]
    if status["episodes"]:
        lines |= counts.in_words(status["episodes"])
    if status["last_event"]:
        lines["Last event"] = _describe_event(status["last_event"])
    return lines


def _describe_evidence(decision: dict[str, Any] | None) -> str:
    if not decision:
        return "none; it was the first incumbent"
    return str(Decision.from_dict(decision, None))


def _describe_event(event: dict[str, Any]) -> str:
    details = event["note"]
    if not details and event["decision"]:
        details = str(Decision.from_dict(event["decision"], None))
    return f"{event['action']} at {event['time']}. {details}"


def _describe_trial(trial: dict[str, Any]) -> str:
    started = trial["started"]
    return (
        f"{trial['candidate']} has {trial['share']:.1%} of the traffic, after "
        f"{started['candidate']:,} episodes beside the incumbent's {started['incumbent']:,}; "
        f"{trial['unreported']:,} unreported"
    )


def _describe_watch(watch: dict[str, Any]) -> str:
    if watch["status"] == ALARM:
        state = "ALARM, rolled back" if watch["rolled_back"] else "ALARM, and the policy still runs"
    else:
        state = "ok, and will roll back on an alarm" if watch["rollback"] else "ok"
    return (
        f"{state}; floor {watch['rho_minus']:g}, period {watch['period']}, episode "
        f"{watch['started']:,} of {watch['episodes']:,}; {watch['unreported']:,} unreported"
    )
