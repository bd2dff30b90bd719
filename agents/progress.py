"""The state of a Daedalus agent, and its stored form."""

import copy
import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from safe_rl import identity
from safe_rl.data import ranges
from safe_rl.data.episodes import Episodes, concatenate
from safe_rl.gate import Decision, SafetyGate
from safe_rl.gate.floors import Floor
from safe_rl.policies import Policy, storage
from safe_rl.returns import ReturnSpec
from safe_rl.search.base import Search

# In iterations: the least that the search looks back on, and how long it runs at every one.
_RECENT, _PATIENCE = 10, 20
_LEAST_RECENT = 500  # episodes
_MOST_WAITING = 100  # iterations' test episodes that are kept by default
_HISTORY_BYTES = 64e6


@dataclass(frozen=True)
class Iteration:
    """One round of collecting, searching and testing, from `Daedalus.history`.

    Attributes:
        episodes: Collected so far.
        timesteps: Collected so far.
        mean_return: Of this round's episodes, which the policy before it ran.
        policy: What runs after it. With `search="sb3"`, an agent keeps only the latest 64 MB of
            networks, and earlier ones become None.
        decision: The gate's verdict, or why there was no test.
        fingerprint: That policy's.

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

    def __post_init__(self) -> None:
        if self.policy is not None and not self.fingerprint:
            object.__setattr__(self, "fingerprint", self.policy.fingerprint)

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON, with the policy as its fingerprint."""
        return {
            "episodes": self.episodes,
            "timesteps": self.timesteps,
            "mean_return": self.mean_return,
            "policy": self.fingerprint,
            "decision": self.decision.to_dict(),
        }


@dataclass(frozen=True)
class Settings:
    """The options of an agent that its gate does not hold."""

    seed: int
    episodes_per_iteration: int | str
    search: str
    train_fraction: float
    keep_test_set: bool
    max_train_steps: int
    n_envs: int | None
    max_test_episodes: int | None = None
    learner_kwargs: dict[str, Any] | None = None
    probe: bool = True


@dataclass(frozen=True)
class Progress:
    """What an iteration changes beside the gate. It is replaced whole, or not at all.

    Attributes:
        spec: With an automatic range, as wide as the training episodes have made it.
        size: The next iteration's episodes.
        trained_on: Every episode that a search has been given.
        waited: Iterations since the last test.
        memory: The search's own, such as a learner's critic and optimiser.
    """

    start: Policy
    policy: Policy
    spec: ReturnSpec
    size: int
    floor: Floor = dataclasses.field(default_factory=Floor)
    memory: dict[str, Any] | None = None
    history: tuple[Iteration, ...] = ()
    train: Episodes | None = None
    test: Episodes | None = None
    trained_on: identity.Ledger = ()
    waited: int = 0
    certificates: int = 0

    def measuring(self, episodes: Episodes, gate: SafetyGate, allowed: bool) -> "Progress":
        """With the floor and the range that follow from episodes which no test is waiting for."""
        floor = self.floor.after(episodes, gate, allowed=allowed)
        return dataclasses.replace(self, floor=floor, spec=ranges.widened(self.spec, floor.seen))

    def with_training(self, episodes: Episodes, settings: Settings, search: Search) -> "Progress":
        """With more training episodes, less the oldest. A longer wait for a test keeps more."""
        train = episodes if self.train is None else self.train + episodes
        window = search.window(train)
        iterations = max(_RECENT, settings.train_fraction * min(self.waited, _MOST_WAITING))
        recent = len(train) if window else max(int(iterations * self.size), _LEAST_RECENT)
        steps = min(settings.max_train_steps, window or settings.max_train_steps)
        excess = np.searchsorted(train.offsets, len(train.rewards) - steps)
        first = min(max(int(excess), len(train) - recent), len(train) - 10)
        ledger = _compacted((*self.trained_on, episodes.identities))
        return dataclasses.replace(
            self, train=train[first:] if first > 0 else train, trained_on=ledger
        )

    def with_waiting(self, episodes: Episodes, settings: Settings) -> "Progress":
        """With more test episodes. Past the cap the oldest go, by their count and unseen."""
        test = episodes if self.test is None else concatenate([self.test, episodes])
        usual = (1 - settings.train_fraction) * self.size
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

    def lighter(self) -> "Progress":
        """Without the oldest networks of its history, past a limit on their size."""
        weights = getattr(getattr(self.policy, "blueprint", None), "weights", {})
        most = max(2, int(_HISTORY_BYTES / (1 + sum(x.nbytes for x in weights.values()))))
        held = list(dict.fromkeys(r.fingerprint for r in self.history if r.policy is not None))
        gone = set(held[:-most]) - {self.policy.fingerprint}
        history = tuple(_without_policy(r) if r.fingerprint in gone else r for r in self.history)
        return dataclasses.replace(self, history=history)

    def to_state(self) -> dict[str, Any]:
        """Policies are stored once each, and named elsewhere by their fingerprints."""
        return {
            "policies": storage.to_shelf(
                [self.start, *(r.policy for r in self.history if r.policy)]
            ),
            "start": self.start.fingerprint,
            "running": self.policy.fingerprint,
            "history": [record.to_dict() for record in self.history],
            "episodes": [None if x is None else x.to_state() for x in (self.train, self.test)],
            "trained_on": self.trained_on,
            "waited": self.waited,
            "certificates": self.certificates,
            "spec": dataclasses.asdict(self.spec),
            "size": self.size,
            "floor": dataclasses.asdict(self.floor),
            "memory": self.memory,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], custom_objects: dict[str, Any] | None) -> "Progress":
        """The inverse of `to_state`."""
        policies, history = storage.from_shelf(state["policies"], custom_objects), []
        for record in state["history"]:
            policy = policies.get(record["policy"])
            decision = Decision.from_dict(record["decision"], policy)
            read = {"policy": policy, "decision": decision, "fingerprint": record["policy"]}
            history.append(Iteration(**record | read))
        train, test = (part and Episodes.from_state(part) for part in state["episodes"])
        start, running = policies[state["start"]], policies[state["running"]]
        rest = (tuple(state["trained_on"]), state.get("waited", 0), state.get("certificates", 0))
        size = state.get("size", state["settings"]["episodes_per_iteration"])
        floor = Floor.from_state(state["floor"]) if "floor" in state else Floor()
        measures = (ReturnSpec(**state["spec"]), size, floor, state.get("memory"))
        return cls(start, running, *measures, tuple(history), train, test, *rest)


def _without_policy(record: Iteration) -> Iteration:
    decision = dataclasses.replace(record.decision, policy=None)
    return dataclasses.replace(record, policy=None, decision=decision)


def _compacted(ledger: identity.Ledger) -> identity.Ledger:
    """The same episodes in blocks that halve in size, so that each policy's marks stay few."""
    blocks = list(ledger)
    while len(blocks) > 1 and len(blocks[-2]) < 2 * len(blocks[-1]):
        blocks[-2:] = [np.concatenate(blocks[-2:])]
    return tuple(blocks)
