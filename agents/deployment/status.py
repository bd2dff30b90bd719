"""A deployment's status as JSON and in words, for whoever is on call."""

from typing import Any

from safe_rl.agents.deployment.store import Store
from safe_rl.agents.deployment.watching import ALARM
from safe_rl.gate import Decision


def of(store: Store) -> dict[str, Any]:
    """Return what `SafeDeployment.status` gives, all of it from one moment."""
    with store.record.reading():
        past = store.past
        trial = store.trial
        return {
            "running": store.fingerprint,
            "since": past.since or store.settings.began,
            "evidence": store.evidence,
            "previous": store.previous,
            "terms": store.gate.terms,
            "tests": store.gate.tests,
            "delta_spent": store.gate.delta_spent,
            "trial": trial and trial.summary(),
            "watch": store.watch.summary() if store.watch.terms else None,
            "last_event": past.last_event,
        }


def in_words(status: dict[str, Any]) -> str:
    """Return what `SafeDeployment.status` gives, a line a topic."""
    evidence = status["evidence"]
    grounds = Decision.from_dict(evidence, None) if evidence else "none; it was the first incumbent"
    lines = {
        "Running": f"{status['running']}, since {status['since'] or 'before this record began'}",
        "Evidence": grounds,
        "Rollback to": status["previous"] or "nothing",
        "δ spent": f"{status['delta_spent']:.4g} in {status['tests']} test(s)",
        "Trial": _trial(status["trial"]) if status["trial"] else "none",
        "Watch": _watch(status["watch"]) if status["watch"] else "none",
    }
    if last := status["last_event"]:
        what = last["note"] or (last["decision"] and Decision.from_dict(last["decision"], None))
        lines["Last event"] = (
            f"{last['action']} at {last['time']}. {what if what is not None else ''}"
        )
    return "\n".join(f"{name + ':':<13}{text}".rstrip() for name, text in lines.items())


def _trial(trial: dict[str, Any]) -> str:
    new, old = (trial["started"][arm] for arm in ("candidate", "incumbent"))
    return (
        f"{trial['candidate']} has {trial['share']:.1%} of the traffic, after {new:,} episodes "
        f"beside the incumbent's {old:,}; {trial['unreported']:,} unreported"
    )


def _watch(watch: dict[str, Any]) -> str:
    if watch["status"] == ALARM:
        state = "ALARM, rolled back" if watch["rolled_back"] else "ALARM, and the policy still runs"
    else:
        state = "ok, and will roll back on an alarm" if watch["rollback"] else "ok"
    return (
        f"{state}; floor {watch['rho_minus']:g}, period {watch['period']}, episode "
        f"{watch['started']:,} of {watch['episodes']:,}; {watch['unreported']:,} unreported"
    )
