"""The state of a Daedalus agent, and its stored form."""

import copy
import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from safe_rl import identity
from safe_rl.data.episodes import Episodes, concatenate
from safe_rl.gate import Decision
from safe_rl.policies import Policy, storage

# In iterations: the least that the search looks back on, and how long it runs at every one.
_RECENT, _PATIENCE = 10, 20
_LEAST_RECENT = 500  # episodes
_MOST_WAITING = 100  # iterations' test episodes that are kept by default


@dataclass(frozen=True)
class Iteration:
    """One round of collecting, searching and testing, from `Daedalus.history`.

    Attributes:
        episodes: Collected so far.
        timesteps: Collected so far.
        mean_return: Of this round's episodes, which the policy before it ran.
        policy: What runs after it.
        decision: The gate's verdict, or why there was no test.

    Examples:
        >>> import safe_rl as srl
        >>> agent = srl.Daedalus("LinearPolicy", "CartPole-v1", seed=0).learn(total_episodes=200)
        >>> [iteration.episodes for iteration in agent.history]
        [100, 200]
    """

    episodes: int
    timesteps: int
    mean_return: float
    policy: Policy
    decision: Decision

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON, with the policy as its fingerprint."""
        return {
            "episodes": self.episodes,
            "timesteps": self.timesteps,
            "mean_return": self.mean_return,
            "policy": self.policy.fingerprint,
            "decision": self.decision.to_dict(),
        }


@dataclass(frozen=True)
class Settings:
    """The options of an agent that its gate does not hold."""

    seed: int
    episodes_per_iteration: int
    search: str
    train_fraction: float
    keep_test_set: bool
    max_train_steps: int
    n_envs: int | None
    max_test_episodes: int | None = None


@dataclass(frozen=True)
class Progress:
    """What an iteration changes beside the gate. It is replaced whole, or not at all.

    Attributes:
        trained_on: Every episode that a search has been given.
        waited: Iterations since the last test.
    """

    start: Policy
    policy: Policy
    history: tuple[Iteration, ...] = ()
    train: Episodes | None = None
    test: Episodes | None = None
    trained_on: identity.Ledger = ()
    waited: int = 0

    def with_training(self, episodes: Episodes, settings: Settings) -> "Progress":
        """With more training episodes, less the oldest. A longer wait for a test keeps more."""
        train = episodes if self.train is None else self.train + episodes
        iterations = max(_RECENT, settings.train_fraction * min(self.waited, _MOST_WAITING))
        recent = max(int(iterations * settings.episodes_per_iteration), _LEAST_RECENT)
        excess = np.searchsorted(train.offsets, len(train.rewards) - settings.max_train_steps)
        first = min(max(int(excess), len(train) - recent), len(train) - 10)
        ledger = _compacted((*self.trained_on, episodes.identities))
        return dataclasses.replace(
            self, train=train[first:] if first > 0 else train, trained_on=ledger
        )

    def with_waiting(self, episodes: Episodes, settings: Settings) -> "Progress":
        """With more test episodes. Past the cap the oldest go, by their count and unseen."""
        test = episodes if self.test is None else concatenate([self.test, episodes])
        usual = (1 - settings.train_fraction) * settings.episodes_per_iteration
        most = settings.max_test_episodes or round(_MOST_WAITING * usual)
        if len(test) > max(most, len(episodes)):
            test = test[-max(most - most // 10, len(episodes)) :]
        return dataclasses.replace(self, test=test, waited=self.waited + 1)

    @property
    def search_is_due(self) -> bool:
        """After a long wait one more iteration changes little, so searches are spaced out."""
        return self.waited % -(-min(self.waited, _MOST_WAITING) // _PATIENCE) == 0

    def marked(self, policy: Policy) -> Policy:
        """A policy of this agent's, marked with every episode that it can depend on."""
        policy = copy.copy(policy)
        vars(policy)["fitted_on"] = identity.merge(self.start.fitted_on, self.trained_on)
        return policy

    def to_state(self) -> dict[str, Any]:
        """Policies are stored once each, and named elsewhere by their fingerprints."""
        return {
            "policies": storage.to_shelf([self.start, *(r.policy for r in self.history)]),
            "start": self.start.fingerprint,
            "running": self.policy.fingerprint,
            "history": [record.to_dict() for record in self.history],
            "episodes": [None if x is None else x.to_state() for x in (self.train, self.test)],
            "trained_on": self.trained_on,
            "waited": self.waited,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], custom_objects: dict[str, Any] | None) -> "Progress":
        """The inverse of `to_state`."""
        policies, history = storage.from_shelf(state["policies"], custom_objects), []
        for record in state["history"]:
            policy = policies[record["policy"]]
            decision = Decision.from_dict(record["decision"], policy)
            history.append(Iteration(**record | {"policy": policy, "decision": decision}))
        train, test = (part and Episodes.from_state(part) for part in state["episodes"])
        start, running = policies[state["start"]], policies[state["running"]]
        rest = (tuple(state["trained_on"]), state.get("waited", 0))
        return cls(start, running, tuple(history), train, test, *rest)


def _compacted(ledger: identity.Ledger) -> identity.Ledger:
    """The same episodes in blocks that halve in size, so that each policy's marks stay few."""
    blocks = list(ledger)
    while len(blocks) > 1 and len(blocks[-2]) < 2 * len(blocks[-1]):
        blocks[-2:] = [np.concatenate(blocks[-2:])]
    return tuple(blocks)
