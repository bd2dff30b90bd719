"""What a deployment's record holds, as it stands after each entry."""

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
    """The time, as an event holds it."""
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


def stored_event(
    action: str, prints: list[str], decision: Decision | None, note: str
) -> dict[str, Any]:
    """The stored form of what happens now, to the incumbent, the candidate and what then runs."""
    plain = dict(zip(_KEYS, (action, now(), *prints, _versions()), strict=True))
    return plain | {"decision": None if decision is None else decision.to_dict(), "note": note}


@functools.cache
def _versions() -> dict[str, str]:
    """The installed versions of this package and of those that compute probabilities."""
    names = ("numpy", "scipy", "gymnasium", "stable-baselines3", "torch")
    return {"daedalus-rl": __version__} | {n: importlib.metadata.version(n) for n in names}


@dataclass(frozen=True)
class State:
    """Policies are named by their keys in the record.

    Attributes:
        stack: The running policy last, and before it those that a rollback returns to.
        events: Stored events, each with the key of the policy that passed, if one did.
        collections: How many seeds have been handed out for collecting.
        trial: The entry that began the staged rollout in progress, if any.
        verdicts: The place in `events` of each finished rollout, by the index of its first entry.
        trials: The entries that began every staged rollout.
        offered: The policies that have been promoted or put on trial.
    """

    stack: tuple[str, ...] = ()
    events: tuple[dict[str, Any], ...] = ()
    collections: int = 0
    trial: Entry | None = None
    verdicts: dict[int, int] = dataclasses.field(default_factory=dict)
    trials: tuple[Entry, ...] = ()
    offered: tuple[str, ...] = ()

    @property
    def evidence(self) -> dict[str, Any] | None:
        """The stored decision that passed the running policy; None for the first incumbent."""
        passes = (e["decision"] for e in reversed(self.events) if e["policy"] == self.stack[-1])
        return next(passes, None) if len(self.stack) > 1 else None

    @property
    def last_event(self) -> dict[str, Any] | None:
        """As it is stored, but for the key of its policy."""
        last = self.events[-1] if self.events else None
        return last and {key: last.get(key, "") for key in (*_KEYS, "decision", "note")}

    @property
    def since(self) -> str | None:
        """When the running policy took over; None if it has run from the start."""
        changes = (e for e in reversed(self.events) if e["policy"] or e["action"] == "rollback")
        return next((event["time"] for event in changes), None)

    def after(self, entry: Entry) -> "State":
        """The state once an entry has taken effect. The gate's entries leave it as it is."""
        match entry["type"]:
            case "start":
                events = tuple(entry["events"])
                offered = tuple(event["policy"] for event in events if event["policy"])
                return State(tuple(entry["stack"]), events, entry["collections"], offered=offered)
            case "collection":
                return dataclasses.replace(self, collections=self.collections + 1)
            case "trial":
                trials, offered = (*self.trials, entry), (*self.offered, entry["candidate"])
                return dataclasses.replace(self, trial=entry, trials=trials, offered=offered)
            case "event":
                events, stack = (*self.events, entry["event"]), tuple(entry["stack"] or self.stack)
                offered = (*self.offered, *filter(None, [entry["event"]["policy"]]))
                state = dataclasses.replace(self, stack=stack, events=events, offered=offered)
                if self.trial is None or not entry["event"]["decision"]:
                    return state
                verdicts = self.verdicts | {self.trial["index"]: len(self.events)}
                return dataclasses.replace(state, trial=None, verdicts=verdicts)
        return self
