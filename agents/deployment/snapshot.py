"""A deployment as one portable file, and the record that such a file starts."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from safe_rl.agents.deployment import arms, history, watching
from safe_rl.agents.deployment.history import Current, Past
from safe_rl.gate.budget import Budget
from safe_rl.gate.record import Entry, Record
from safe_rl.policies import Policy

KIND = "deployment"


@dataclass(frozen=True)
class Settings:
    """What a deployment was created with. The names of the fields are keys of the stored form.

    Attributes:
        seed: As in `SafeDeployment`.
        gate: The arguments of its `SafetyGate`.
        spec: The fields of its `ReturnSpec`, if it was declared or an env gave it.
        began: When it was created. Format 1 does not say.
        automatic: Whether it was given spec="auto", which without an env leaves `spec` open.
        worst_return: As in `SafeDeployment`.
        probe: As in `SafeDeployment`.
    """

    seed: int
    gate: dict[str, Any]
    spec: dict[str, Any] | None
    began: str | None = None
    automatic: bool = False
    worst_return: float | None = None
    probe: bool = True

    @classmethod
    def read(cls, record: Record) -> "Settings":
        """Return the settings that a record holds."""
        return cls.from_state(record.database.get("terms"))

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Settings":
        """Return the settings in a snapshot, or in what `to_state` gave."""
        names = (field.name for field in dataclasses.fields(cls))
        found = {name: state[name] for name in names if name in state}
        return cls(**found | {"gate": state["gate"]["settings"]})

    def to_state(self) -> dict[str, Any]:
        """Return the stored form."""
        return dataclasses.asdict(self) | {"gate": {"settings": self.gate}}

    def test_alike(self, other: "Settings") -> bool:
        """Return whether a pass means the same under both."""
        return (
            self.gate | {"seed": None} == other.gate | {"seed": None}
            and self.spec == other.spec
            and self.worst_return == other.worst_return
        )


def first(incumbent: Policy, settings: Settings, gate: dict[str, Any]) -> dict[str, Any]:
    """Return the snapshot of a deployment that is about to begin, with its policy as it is."""
    return settings.to_state() | {
        "began": history.now(),
        "gate": gate,
        "incumbent": incumbent,
        "policies": {},
        "stack": [],
        "history": [],
        "collections": 0,
        "trial": None,
    }


def take(
    record: Record, current: Current, past: Past, *, gate: dict[str, Any], trial: Any
) -> dict[str, Any]:
    """Return all that the record holds, but for the episodes of finished trials."""
    keys = [*current.stack, *(event["policy"] for event in past.events if event["policy"])]
    keys += [current.trial["candidate"]] if current.trial else []
    database = record.database
    return database.get("terms") | {
        "policies": {key: record.shelf.stored(key) for key in dict.fromkeys(keys)},
        "documents": {key: database.get(key) for key in _documents(record, keys)},
        "stack": current.stack,
        "running": current.stack[-1],
        "history": past.events,
        "gate": gate,
        "collections": past.collections,
        "trial": current.trial and [current.trial["candidate"], trial],
        "autosave": record.path is not None,
    }


def _documents(record: Record, policies: list[str]) -> list[str]:
    prints = [f"fingerprint/{key}" for key in policies]
    return [*filter(record.database.has, prints), *record.database.keys(watching.PREFIX)]


def fill(record: Record, snapshot: dict[str, Any]) -> None:
    """Write a snapshot into a new record. No policy is built for that."""
    database = record.database
    gate = snapshot["gate"]
    trial = snapshot["trial"]
    for statement in arms.SCHEMA:
        database.execute(statement)
    database.put("terms", Settings.from_state(snapshot).to_state())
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
        begin_trial(record, incumbent=stack[-1], candidate=trial[0], state=trial[1])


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
    return record.entry(index)
