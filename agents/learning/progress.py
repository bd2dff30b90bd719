"""The state of a Daedalus agent, and its stored form."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from safe_rl import identity
from safe_rl.agents.learning import holding
from safe_rl.agents.learning.lineage import Lineage, Tenure, extended, network_bytes
from safe_rl.agents.learning.settings import Settings
from safe_rl.data import ranges
from safe_rl.data.episodes import Episodes, concatenate
from safe_rl.data.returns import ReturnSpec
from safe_rl.gate import Decision, SafetyGate
from safe_rl.gate.floors import Floor, Tally
from safe_rl.identity.runs import as_runs
from safe_rl.policies import Policy, storage
from safe_rl.search.base import Search

Block = TypeVar("Block", bound=Sized)
_HISTORY_BYTES = 64e6  # of networks in memory: about ten for images, or 1,500 small ones


@dataclass(frozen=True)
class Iteration:
    """One round of collecting, searching and testing, from `Daedalus.history`.

    Attributes:
        episodes: Collected so far.
        timesteps: Collected so far.
        mean_return: Of this round's episodes, which the policy before it ran.
        policy: What runs after it. Older SB3 networks become None: past 64 MB in memory, and in a
            saved agent unless it could still go back to them.
        decision: The gate's verdict, or why there was no test.
        fingerprint: That policy's.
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
        """Plain values for JSON, with the policy as its fingerprint and each flag that is set."""
        plain = {
            "episodes": self.episodes,
            "timesteps": self.timesteps,
            "mean_return": self.mean_return,
            "policy": self.fingerprint,
            "decision": self.decision.to_dict(),
        }
        return plain | {flag: True for flag in ("went_back", "floor_reset") if getattr(self, flag)}

    @cached_property
    def _stored(self) -> dict[str, Any]:
        """Every checkpoint holds the whole history, so each record is converted only once."""
        return self.to_dict()


@dataclass(frozen=True)
class Progress:
    """What an iteration changes beside the gate. It is replaced whole, or not at all.

    Attributes:
        lineage: The policies from the starting one to the one that runs.
        spec: With an automatic range, as wide as the episodes that no test waits for have made it.
        size: The episodes of the iteration that is under way.
        memory: The search's own, such as a learner's critic and optimiser.
        episodes: How many have been collected.
        timesteps: How many steps those had.
        pending: The episodes that the iteration under way has so far, in a few parts.
        train: The episodes that a search is given.
        test: The episodes that wait for a test.
        trained_on: Every episode that a search has been given, as runs of labels.
        waited: Iterations since the last test.
        certificates: How often `certify` has been called.
    """

    lineage: Lineage
    spec: ReturnSpec
    size: int
    floor: Floor = dataclasses.field(default_factory=Floor)
    memory: dict[str, Any] | None = None
    history: tuple[Iteration, ...] = ()
    episodes: int = 0
    timesteps: int = 0
    pending: tuple[Episodes, ...] = ()
    train: Episodes | None = None
    test: Episodes | None = None
    trained_on: identity.Ledger = ()
    waited: int = 0
    certificates: int = 0

    @property
    def start(self) -> Policy:
        """The policy that the agent started from."""
        return self.lineage[0].policy

    @property
    def running(self) -> Tenure:
        """The tenure of the policy that runs now."""
        return self.lineage[-1]

    @property
    def policy(self) -> Policy:
        """The policy that runs now."""
        return self.running.policy

    @property
    def missing(self) -> int:
        """How many more episodes the iteration under way needs."""
        return self.size - sum(len(part) for part in self.pending)

    def with_running(self, tenure: Tenure) -> "Progress":
        """Return the progress with a newer account of the running policy."""
        return dataclasses.replace(self, lineage=(*self.lineage[:-1], tenure))

    def counting(self, episodes: Episodes) -> "Progress":
        """Return the progress with newly collected episodes in its totals."""
        return dataclasses.replace(
            self,
            episodes=self.episodes + len(episodes),
            timesteps=self.timesteps + len(episodes.rewards),
        )

    def with_pending(self, episodes: Episodes) -> "Progress":
        """Return the progress with more episodes for the iteration under way."""
        pending = _compacted((*self.pending, episodes), concatenate)
        return dataclasses.replace(self.counting(episodes), pending=pending)

    def seeing(self, episodes: Episodes) -> "Progress":
        """Return the progress with its range widened by episodes that will never be tested."""
        seen = ranges.hull(self.floor.seen, ranges.span(episodes))
        floor = dataclasses.replace(self.floor, seen=seen)
        return dataclasses.replace(self, floor=floor, spec=ranges.widened(self.spec, seen))

    def measuring(self, episodes: Episodes, gate: SafetyGate) -> "Progress":
        """Return the progress with the range and the floor that follow from such episodes."""
        allowed = len(gate.constraints) == 1 or self.running.within_limits
        floor = self.floor.after(episodes, gate, allowed=allowed)
        return dataclasses.replace(self, floor=floor, spec=ranges.widened(self.spec, floor.seen))

    def depending_on(self, episodes: Episodes) -> "Progress":
        """Return the progress with episodes that none of its later policies may be tested on."""
        ledger = _compacted((*self.trained_on, as_runs(episodes.identities)), np.concatenate)
        return dataclasses.replace(self, trained_on=ledger)

    def with_training(self, episodes: Episodes, settings: Settings, search: Search) -> "Progress":
        """Return the progress with more training episodes, less the oldest."""
        parts = [episodes] if self.train is None else [self.train, episodes]
        train = holding.training_window(parts, settings, search, size=self.size, waited=self.waited)
        return dataclasses.replace(self.depending_on(episodes), train=train)

    def with_waiting(self, episodes: Episodes, settings: Settings) -> "Progress":
        """Return the progress with more test episodes. Past the cap the oldest go, by count."""
        progress = dataclasses.replace(self, waited=self.waited + 1)
        if self.test is None:
            return dataclasses.replace(progress, test=episodes)
        most = holding.max_waiting(settings, self.size, self.train)
        total = len(self.test) + len(episodes)
        count = total
        if total > max(most, len(episodes)):
            count = max(most - most // 10, len(episodes))  # a tenth more goes, so that few do
            progress = progress.seeing(holding.stretch(self.test, 0, total - count))
        return dataclasses.replace(progress, test=holding.latest([self.test, episodes], count))

    def in_another_env(self) -> "Progress":
        """Return the progress without the episodes that could no longer test a policy."""
        progress = self.with_running(self.running.afresh())
        for part in (self.test, *self.pending):
            if part is not None:
                progress = progress.seeing(part)
        return dataclasses.replace(progress, test=None, pending=(), waited=0)

    def marked(self, policy: Policy) -> Policy:
        """Return a policy of this agent's, marked with every episode that it can depend on."""
        policy = copy.copy(policy)
        vars(policy)["fitted_on"] = identity.merge(self.start.fitted_on, self.trained_on)
        return policy

    def with_record(self, record: Iteration) -> "Progress":
        """Return the progress with one more iteration, less the oldest networks of its history."""
        history = _with_few_networks((*self.history, record), running=self.policy)
        return dataclasses.replace(self, history=history)

    def to_state(self) -> dict[str, Any]:
        """Return the stored form. Each policy is stored once, and named by its fingerprint."""
        earlier = [r.policy for r in self.history if r.policy and not network_bytes(r.policy)]
        return {
            "policies": storage.to_shelf([*earlier, *(tenure.policy for tenure in self.lineage)]),
            "running": self.policy.fingerprint,
            "lineage": [tenure.to_state() for tenure in self.lineage],
            "history": [record._stored for record in self.history],
            "collected": [self.episodes, self.timesteps],
            "pending": [part.to_state() for part in self.pending],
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
        """Rebuild the progress from what `to_state` gave, in this format or an earlier one."""
        policies = storage.from_shelf(state["policies"], custom_objects)
        history = tuple(_read_iteration(record, policies) for record in state["history"])
        train, test = (part and Episodes.from_state(part) for part in state["episodes"])
        if "lineage" in state:
            lineage = tuple(Tenure.from_state(each, policies) for each in state["lineage"])
            episodes, timesteps = state["collected"]
        else:
            lineage = _lineage_of(policies[state["start"]], history, train)
            episodes = history[-1].episodes if history else 0
            timesteps = history[-1].timesteps if history else 0
        return cls(
            lineage=lineage,
            spec=ReturnSpec(**state["spec"]),
            size=state.get("size", state["settings"]["episodes_per_iteration"]),
            floor=Floor.from_state(state["floor"]) if "floor" in state else Floor(),
            memory=state.get("memory"),
            history=_with_few_networks(history, running=lineage[-1].policy),
            episodes=episodes,
            timesteps=timesteps,
            pending=tuple(Episodes.from_state(part) for part in state.get("pending", ())),
            train=train,
            test=test,
            trained_on=tuple(as_runs(block) for block in state["trained_on"]),
            waited=state.get("waited", 0),
            certificates=state.get("certificates", 0),
        )


def _read_iteration(record: dict[str, Any], policies: Mapping[str, Policy]) -> Iteration:
    policy = policies.get(record["policy"])
    decision = Decision.from_dict(record["decision"], policy)
    rebuilt = {"policy": policy, "decision": decision, "fingerprint": record["policy"]}
    return Iteration(**record | rebuilt)


def _lineage_of(start: Policy, history: Sequence[Iteration], train: Episodes | None) -> Lineage:
    """Work out the lineage of an agent in format 1 or 2, which stored none.

    Those formats hold each iteration's mean return. The training episodes stand in for its spread.
    """
    variance = 0.0 if train is None else float(train.returns.var())
    lineage: Lineage = (Tenure(start),)
    counted = 0
    for record in history:
        count = record.episodes - counted
        counted = record.episodes
        batch = Tally(count=count, mean=record.mean_return, squares=count * variance)
        running = dataclasses.replace(lineage[-1], returns=lineage[-1].returns.pooled(batch))
        lineage = (*lineage[:-1], running)
        if record.decision.deployed and record.policy is not None:
            lineage = extended(lineage, record.policy, record.decision)
    return lineage


def _with_few_networks(history: Sequence[Iteration], running: Policy) -> tuple[Iteration, ...]:
    """Return the history without its oldest networks, past a limit on their size."""
    most = max(2, int(_HISTORY_BYTES / (1 + network_bytes(running))))
    held = list(dict.fromkeys(r.fingerprint for r in history if r.policy is not None))
    gone = set(held[:-most]) - {running.fingerprint}
    return tuple(_without_policy(r) if r.fingerprint in gone else r for r in history)


def _without_policy(record: Iteration) -> Iteration:
    if record.policy is None:
        return record
    decision = dataclasses.replace(record.decision, policy=None)
    return dataclasses.replace(record, policy=None, decision=decision)


def _compacted(blocks: Sequence[Block], join: Callable[[list[Block]], Block]) -> tuple[Block, ...]:
    """Join the last blocks until sizes at least halve, so that few exist and few are copied."""
    kept = list(blocks)
    while len(kept) > 1 and len(kept[-2]) < 2 * len(kept[-1]):
        kept[-2:] = [join(kept[-2:])]
    return tuple(kept)
