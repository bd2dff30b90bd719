"""The events of a deployment's history: decisions, rollbacks and alarms."""

import datetime
import functools
import importlib.metadata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict

from safe_rl._version import __version__
from safe_rl.gate import Decision
from safe_rl.policies import Policy

# The libraries that compute a policy's probabilities and the bounds, and so could change a verdict.
_LIBRARIES = ("numpy", "scipy", "gymnasium", "stable-baselines3", "torch")


class StoredEvent(TypedDict):
    """An `Event` as the record holds it.

    Attributes:
        decision: What `Decision.to_dict` gave, or None if nothing was tested.
        note: Format 1 has none.
        policy: The record's key for the policy that passed, or None if none did.
    """

    action: str
    time: str
    incumbent: str
    candidate: str
    running: str
    versions: dict[str, str]
    decision: dict[str, Any] | None
    note: NotRequired[str]
    policy: str | None


@dataclass(frozen=True)
class Event:
    """One thing that happened to a deployment, as `SafeDeployment.history` lists it.

    Attributes:
        action: "propose", "stage", "learn" or "rollback"; or from a watch, "watch" and "alarm".
        time: When it happened, in UTC and as ISO 8601.
        incumbent: The fingerprint of the policy that ran before.
        candidate: The fingerprint of the policy on offer.
        running: The fingerprint of the policy that ran afterwards.
        decision: The gate's verdict, or None if nothing was tested.
        versions: The versions of the libraries that the decision rested on.
        note: For an event of a watch, what happened, in words.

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
    def from_dict(cls, plain: Mapping[str, Any], passed: Policy | None) -> "Event":
        """Return an event that was stored.

        Args:
            plain: The event's stored form.
            passed: The policy that passed, if one did.
        """
        return cls(
            action=plain["action"],
            time=plain["time"],
            incumbent=plain["incumbent"],
            candidate=plain["candidate"],
            running=plain["running"],
            decision=Decision.from_dict(plain["decision"], passed) if plain["decision"] else None,
            versions=plain["versions"],
            note=plain.get("note", ""),
        )


def now() -> str:
    """Return the time, in the form in which an event holds it."""
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


@functools.cache
def installed_versions() -> dict[str, str]:
    """Return the versions of this package and of the installed libraries that verdicts rest on."""
    versions = {"daedalus-rl": __version__}
    for name in _LIBRARIES:
        for installed in importlib.metadata.distributions(name=name):
            versions.setdefault(name, installed.version)
    return versions
