"""A snapshot is a whole deployment as one dict: what `save` writes, and what a record starts from.

Beside the keys of `DeploymentSettings`, a snapshot has these:

- "gate": the gate's options and its memory;
- "policies": the stored form of each policy, by its key;
- "documents": the policies' fingerprints and the watch's state, by their keys in the record;
- "stack", "history" and "collections": as in `Current` and `Past`;
- "trial": the candidate's key and the state of a running rollout, or None;
- "live": for a deployment that an agent made, that agent and the live episodes;
- "autosave": whether the deployment had a record.
"""

from typing import Any

from safe_rl.agents.deployment.live import portable
from safe_rl.agents.deployment.settings import DeploymentSettings
from safe_rl.agents.deployment.store import Store
from safe_rl.agents.deployment.trial.staged_rollout import StagedRollout, append_trial
from safe_rl.agents.deployment.watch.state import WatchDocuments
from safe_rl.gate import SafetyGate
from safe_rl.gate.ledger import GateLedger
from safe_rl.gate.record import Record
from safe_rl.policies import Policy
from safe_rl.storage.database import Events


def initial(incumbent: Policy, settings: DeploymentSettings, gate: SafetyGate) -> dict[str, Any]:
    """Return the snapshot of a deployment that is about to begin.

    It holds the incumbent itself, which a record in memory never needs to serialise.
    """
    return settings.to_state() | {
        "gate": gate.to_state(),
        "incumbent": incumbent,
        "policies": {},
        "stack": [],
        "history": [],
        "collections": 0,
        "trial": None,
    }


def take(store: Store, events: Events | None) -> dict[str, Any]:
    """Return all that the record holds at one moment, but for the episodes of finished trials."""
    record = store.record
    with record.reading():
        current = store.current
        past = store.past
        keys = [*current.stack, *(event["policy"] for event in past.events if event["policy"])]
        trial = None
        if current.trial is not None:
            keys.append(current.trial.candidate)
            trial = [current.trial.candidate, StagedRollout(store, current.trial).to_state()]
        fingerprints = record.policies.fingerprint_documents(keys)
        return DeploymentSettings.read(record).to_state() | {
            "policies": {key: record.policies.state_of(key) for key in dict.fromkeys(keys)},
            "documents": fingerprints | WatchDocuments(record.documents).all_by_key(),
            "stack": current.stack,
            "running": current.stack[-1],
            "history": past.events,
            "gate": store.gate.to_state(),
            "collections": past.collections,
            "trial": trial,
            "live": None if events is None else portable.take(record, events),
            "autosave": record.path is not None,
        }


def fill(record: Record, snapshot: dict[str, Any]) -> None:
    """Write a snapshot into a new record, without building any of its policies."""
    record.database.create_tables("trials")
    if snapshot.get("live"):
        portable.fill(record, snapshot["live"])
    DeploymentSettings.from_state(snapshot).write(record)
    for key, document in (snapshot["policies"] | snapshot.get("documents", {})).items():
        record.documents.put(key, document)
    stack = snapshot["stack"] or [record.keep(snapshot["incumbent"])]
    candidate, trial_state = snapshot["trial"] or (None, None)

    # Format 1 does not list the δ that awaits its verdict, which is that of a running trial.
    unsettled = [] if trial_state is None else [trial_state["delta"]]
    GateLedger.fill(record, {"unsettled": unsettled} | snapshot["gate"])
    record.append(
        {
            "type": "start",
            "stack": stack,
            "events": [_with_policy_key(event) for event in snapshot["history"]],
            "collections": snapshot["collections"],
        }
    )
    record.mark_running(stack[-1])
    if candidate is not None and trial_state is not None:
        append_trial(record, incumbent=stack[-1], candidate=candidate, state=trial_state)


def _with_policy_key(event: dict[str, Any]) -> dict[str, Any]:
    """Return an event with the key of the policy that passed. In format 1 it is the fingerprint."""
    passed = event["decision"] and event["decision"]["passed"]
    return {"policy": event["running"] if passed else None} | event
