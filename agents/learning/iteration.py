"""The record of one iteration, and the history that an agent keeps of them."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from safe_rl.agents.learning.lineage import network_bytes
from safe_rl.gate import Decision
from safe_rl.policies import Policy

# The most bytes of networks that a history holds: about ten for images, or 1,500 small ones.
_HISTORY_BYTES = 64e6


@dataclass(frozen=True)
class Iteration:
    """An `Iteration` records one round of collecting, searching and testing in `agent.history`.

    Attributes:
        episodes: How many episodes had been collected by the end of this round.
        timesteps: How many steps those episodes had.
        mean_return: The mean return of this round's episodes, which ran before its decision.
        policy: The policy that runs after this round. Older SB3 networks become None: past 64 MB
            in memory, and in a saved agent unless the agent could still go back to them.
        decision: The gate's verdict, or why there was no test.
        fingerprint: The fingerprint of `policy`, which stays when that becomes None.
        went_back: Whether the agent left a policy that its own episodes showed to fall short.
        floor_reset: Whether "initial" or "best" was measured again, because the range or the env
            that it rested on no longer held.

    Examples:
        >>> import safe_rl as srl
        >>> agent = srl.Daedalus("LinearPolicy", "CartPole-v1", seed=0).learn(total_episodes=200)
        >>> [iteration.episodes for iteration in agent.history]
        [100, 200]
    """

    episodes: int
    timesteps: int
    mean_return: float
    policy: Policy | None
    decision: Decision
    fingerprint: str = ""
    went_back: bool = False
    floor_reset: bool = False

    def __post_init__(self) -> None:
        if self.policy is not None and not self.fingerprint:
            object.__setattr__(self, "fingerprint", self.policy.fingerprint)

    def __str__(self) -> str:
        line = f"[{self.episodes:,} episodes, mean {self.mean_return:.4g}] "
        if self.went_back:
            line += "WENT BACK. "
        if self.floor_reset:
            line += "The floor was measured again. "
        return f"{line}{self.decision}"

    def to_dict(self) -> dict[str, Any]:
        """Return plain values for JSON, with the policy as its fingerprint, and only true flags."""
        plain = {
            "episodes": self.episodes,
            "timesteps": self.timesteps,
            "mean_return": self.mean_return,
            "policy": self.fingerprint,
            "decision": self.decision.to_dict(),
        }
        if self.went_back:
            plain["went_back"] = True
        if self.floor_reset:
            plain["floor_reset"] = True
        return plain

    @cached_property
    def stored_form(self) -> dict[str, Any]:
        """What `to_dict` gives, worked out once, because each checkpoint holds all records."""
        return self.to_dict()


def read_iteration(stored: dict[str, Any], policies: Mapping[str, Policy]) -> Iteration:
    """Rebuild an iteration from what `to_dict` gave, and the policies stored beside it."""
    fields = dict(stored)
    fields["fingerprint"] = stored["policy"]
    fields["policy"] = policies.get(stored["policy"])
    fields["decision"] = Decision.from_dict(stored["decision"], fields["policy"])
    return Iteration(**fields)


def drop_old_networks(history: Sequence[Iteration], running: Policy) -> tuple[Iteration, ...]:
    """Return the history without its oldest networks, past a limit on their size."""
    most_kept = max(2, int(_HISTORY_BYTES / (1 + network_bytes(running))))
    held = [record.fingerprint for record in history if record.policy is not None]
    oldest_first = list(dict.fromkeys(held))
    dropped = set(oldest_first[:-most_kept]) - {running.fingerprint}
    return tuple(
        _without_policy(record) if record.fingerprint in dropped else record for record in history
    )


def _without_policy(record: Iteration) -> Iteration:
    if record.policy is None:
        return record
    decision = dataclasses.replace(record.decision, policy=None)
    return dataclasses.replace(record, policy=None, decision=decision)
