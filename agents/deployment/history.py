"""What a deployment runs and what has happened to it, as they stand after each entry."""

import dataclasses
import datetime
import functools
import importlib.metadata
from dataclasses import dataclass
from typing import Any

from safe_rl._version import __version__
from safe_rl.gate import Decision
from safe_rl.gate.record import Entry
from safe_rl.policies import Policy

_KEYS = ("action", "time", "incumbent", "candidate", "running", "versions")


@dataclass(frozen=True)
class Event:
    """One entry of `SafeDeployment.history`.

    Attributes:
        action: "propose", "stage" or "rollback"; or from a watch, "watch" and "alarm".
        time: In UTC, as ISO 8601.
        incumbent: The fingerprint of the policy that ran before.
        candidate: That of the policy on offer.
        running: That of the policy that ran afterwards.
        decision: The gate's verdict; None if nothing was tested.
        versions: Of the libraries that the decision rested on.
        note: For an event of a watch, what happened.

    Examples:
        >>> import safe_rl as srl
        >>> policy = srl.baseline_policy("CartPole-v1")
        >>> live = srl.SafeDeployment(policy, "CartPole-v1", rho_minus=100, seed=0)
        >>> decision = live.propose(policy, episodes=50)
        >>> [(event.action, event.decision.passed) for event in live.history]
        [('propose', False)]
    """

    action: str
    time: str
    incumbent: str
    candidate: str
    running: str
    decision: Decision | None
    versions: dict[str, str]
    note: str = ""

    @classmethod
    def from_dict(cls, plain: dict[str, Any], passed: Policy | None) -> "Event":
        """An event that was stored.

        Args:
            plain: Its stored form.
            passed: The policy that passed, if one did.
        """
        decision = plain["decision"] and Decision.from_dict(plain["decision"], passed)
        return cls(
            **{key: plain[key] for key in _KEYS}, decision=decision, note=plain.get("note", "")
        )


def now() -> str:
    """Return the time, as an event holds it."""
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


def stored_event(
    action: str,
    *,
    incumbent: str,
    candidate: str,
    running: str,
    decision: Decision | None,
    note: str,
) -> dict[str, Any]:
    """Return the stored form of an `Event` that happens now."""
    return {
        "action": action,
        "time": now(),
        "incumbent": incumbent,
        "candidate": candidate,
        "running": running,
        "versions": _versions(),
        "decision": None if decision is None else decision.to_dict(),
        "note": note,
    }


@functools.cache
def _versions() -> dict[str, str]:
    """Return the installed versions of this package and of those that compute probabilities."""
    names = ("numpy", "scipy", "gymnasium", "stable-baselines3", "torch")
    versions = {"daedalus-rl": __version__}
    for name in names:
        for installed in importlib.metadata.distributions(name=name):
            versions.setdefault(name, installed.version)
    return versions


@dataclass(frozen=True)
class Current:
    """All that serving needs. It follows from the latest entries, however long the history is.

    Attributes:
        stack: The keys of the policies that rollbacks return to, and last the running one's.
        trial: The entry that began the staged rollout in progress, if any.
    """

    stack: tuple[str, ...] = ()
    trial: Entry | None = None

    @staticmethod
    def is_fixed_by(entry: Entry) -> bool:
        """Return whether earlier entries no longer matter. A decision ends any trial."""
        return entry["type"] == "start" or _is_a_decision(entry)

    def after(self, entry: Entry) -> "Current":
        """Return the state once an entry has taken effect. The gate's entries leave it as it is."""
        if self.is_fixed_by(entry):
            return Current(stack=tuple(entry["stack"]))
        if entry["type"] == "trial":
            return dataclasses.replace(self, trial=entry)
        if entry["type"] in ("event", "stack") and entry["stack"]:
            return dataclasses.replace(self, stack=tuple(entry["stack"]))
        return self


@dataclass(frozen=True)
class Past:
    """Everything that has happened. Policies are named by their keys in the record.

    Attributes:
        events: Stored events, each with the key of the policy that passed, if one did.
        collections: How many seeds have been handed out for collecting.
        trials: The entries that began every staged rollout, by their index.
        verdicts: The stored event that ended each finished rollout, by the same index.
        policies: Those that have run or have been on trial, oldest first.
    """

    events: tuple[dict[str, Any], ...] = ()
    collections: int = 0
    trials: dict[int, Entry] = dataclasses.field(default_factory=dict)
    verdicts: dict[int, dict[str, Any]] = dataclasses.field(default_factory=dict)
    policies: tuple[str, ...] = ()

    def evidence_for(self, key: str) -> dict[str, Any] | None:
        """Return the stored decision that last passed a policy, or None if none has."""
        passes = (event["decision"] for event in reversed(self.events) if event["policy"] == key)
        return next(passes, None)

    @property
    def last_event(self) -> dict[str, Any] | None:
        """The latest event as it is stored, but for the key of its policy."""
        last = self.events[-1] if self.events else None
        return last and {key: last.get(key, "") for key in (*_KEYS, "decision", "note")}

    @property
    def since(self) -> str | None:
        """When the running policy took over; None if it has run from the start."""
        changes = (e for e in reversed(self.events) if e["policy"] or e["action"] == "rollback")
        return next((event["time"] for event in changes), None)

    def after(self, entry: Entry) -> "Past":
        """Return the past once an entry has taken effect. The gate's entries leave it as it is."""
        match entry["type"]:
            case "start":
                passed = [event["policy"] for event in entry["events"] if event["policy"]]
                return Past(
                    events=tuple(entry["events"]),
                    collections=entry["collections"],
                    policies=(*entry["stack"], *passed),
                )
            case "collection":
                return dataclasses.replace(self, collections=self.collections + 1)
            case "trial":
                return dataclasses.replace(
                    self,
                    trials=self.trials | {entry["index"]: entry},
                    policies=(*self.policies, entry["candidate"]),
                )
            case "event":
                return self._after_event(entry["event"])
        return self

    def _after_event(self, event: dict[str, Any]) -> "Past":
        past = dataclasses.replace(self, events=(*self.events, event))
        if event["policy"]:
            past = dataclasses.replace(past, policies=(*self.policies, event["policy"]))
        last_trial = next(reversed(self.trials), None)
        if event["decision"] and last_trial is not None and last_trial not in self.verdicts:
            past = dataclasses.replace(past, verdicts=self.verdicts | {last_trial: event})
        return past


def _is_a_decision(entry: Entry) -> bool:
    return entry["type"] == "event" and bool(entry["event"]["decision"])
