"""A deployment as one portable file, and the record that such a file starts."""

from typing import Any

from safe_rl.agents import arms, history, watching
from safe_rl.agents.history import State
from safe_rl.gate.budget import Budget
from safe_rl.gate.record import Entry, Record
from safe_rl.policies import Policy

KIND = "deployment"


def first(incumbent: Policy, terms: dict[str, Any]) -> dict[str, Any]:
    """The snapshot of a deployment that is about to begin, with its policy as it is."""
    empty: dict[str, Any] = {"history": [], "collections": 0, "trial": None}
    return (
        terms
        | empty
        | {"policies": {}, "stack": [], "incumbent": incumbent, "began": history.now()}
    )


def take(record: Record, state: State, gate: dict[str, Any], trial: Any) -> dict[str, Any]:
    """All that the record holds, but for the episodes of finished trials."""
    keys = [*state.stack, *(event["policy"] for event in state.events if event["policy"])]
    keys += [state.trial["candidate"]] if state.trial else []
    database = record.database
    return database.get("terms") | {
        "policies": {key: record.stored(key) for key in dict.fromkeys(keys)},
        "documents": {key: database.get(key) for key in _documents(record, keys)},
        "stack": state.stack,
        "running": state.stack[-1],
        "history": state.events,
        "gate": gate,
        "collections": state.collections,
        "trial": state.trial and [state.trial["candidate"], trial],
        "autosave": record.path is not None,
    }


def _documents(record: Record, policies: list[str]) -> list[str]:
    prints = [f"fingerprint/{key}" for key in policies]
    return [*filter(record.database.has, prints), *record.database.keys(watching.PREFIX)]


def fill(record: Record, snapshot: dict[str, Any]) -> None:
    """Write a snapshot into a new record. No policy is built for that."""
    database, gate, trial = record.database, snapshot["gate"], snapshot["trial"]
    for statement in arms.SCHEMA:
        database.execute(statement)
    terms = {key: snapshot[key] for key in ("seed", "spec")} | {"began": snapshot.get("began")}
    database.put("terms", terms | {"gate": {"settings": gate["settings"]}})
    for key, stored in (snapshot["policies"] | snapshot.get("documents", {})).items():
        database.put(key, stored)
    stack = snapshot["stack"] or [record.keep(snapshot["incumbent"])]
    # Format 1 names policies by their fingerprints, and does not list δ that awaits its verdict.
    events = [
        {"policy": e["running"] if e["decision"] and e["decision"]["passed"] else None} | e
        for e in snapshot["history"]
    ]
    Budget.fill(record, {"unsettled": [trial[1]["delta"]] if trial else []} | gate)
    start = {"stack": stack, "events": events, "collections": snapshot["collections"]}
    record.append({"type": "start"} | start)
    record.mark_running(stack[-1])
    if trial:
        begin_trial(record, stack[-1], *trial)


def begin_trial(record: Record, incumbent: str, candidate: str, state: dict[str, Any]) -> Entry:
    """Enter a staged rollout between two kept policies, with any episodes that it has had."""
    settings = {key: value for key, value in state.items() if key not in ("arms", "open", "others")}
    entry = {"type": "trial", "incumbent": incumbent, "candidate": candidate, "settings": settings}
    index = record.append(entry)
    arms.Arms(record.database, index).fill(state)
    for at in range(1, len(state.get("pivots", ()))):
        arms.Arms(record.database, index, at).fill(
            state["others"][at - 1] if "others" in state else {}
        )
    return entry | {"index": index}
