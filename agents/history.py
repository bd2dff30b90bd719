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
        action: "propose", "stage" or "rollback".
        time: In UTC, as ISO 8601.
        incumbent: The fingerprint of the policy that ran before.
        candidate: That of the policy on offer.
        running: That of the policy that ran afterwards.
        decision: The gate's verdict; None for a rollback.
        versions: Of the libraries that the decision rested on.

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

    @classmethod
    def from_dict(cls, plain: dict[str, Any], passed: Policy | None) -> "Event":
        """An event that was stored.

        Args:
            plain: Its stored form.
            passed: The policy that passed, if one did.
        """
        decision = plain["decision"] and Decision.from_dict(plain["decision"], passed)
        return cls(**{key: plain[key] for key in _KEYS}, decision=decision)


def stored_event(action: str, prints: list[str], decision: Decision | None) -> dict[str, Any]:
    """The stored form of what happens now, to the incumbent, the candidate and what then runs."""
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    plain = dict(zip(_KEYS, (action, now, *prints, _versions()), strict=True))
    return plain | {"decision": None if decision is None else decision.to_dict()}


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
    """

    stack: tuple[str, ...] = ()
    events: tuple[dict[str, Any], ...] = ()
    collections: int = 0
    trial: Entry | None = None
    verdicts: dict[int, int] = dataclasses.field(default_factory=dict)

    def after(self, entry: Entry) -> "State":
        """The state once an entry has taken effect. The gate's entries leave it as it is."""
        match entry["type"]:
            case "start":
                return State(tuple(entry["stack"]), tuple(entry["events"]), entry["collections"])
            case "collection":
                return dataclasses.replace(self, collections=self.collections + 1)
            case "trial":
                return dataclasses.replace(self, trial=entry)
            case "event":
                ended = {} if self.trial is None else {self.trial["index"]: len(self.events)}
                events, stack = (*self.events, entry["event"]), tuple(entry["stack"])
                return State(stack, events, self.collections, None, self.verdicts | ended)
        return self
