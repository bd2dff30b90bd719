"""What a search must say about itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from safe_rl import _parallel
from safe_rl._cells import Rows
from safe_rl.data.behavior import readable
from safe_rl.data.episodes import Episodes
from safe_rl.policies.base import Policy
from safe_rl.policies.masks import masked
from safe_rl.policies.parametric import Parametric, searchable
from safe_rl.search import rows
from safe_rl.search.goal import Proposal, TestForecast


class Search(ABC):
    """Proposes rungs from training episodes. It may keep state between calls.

    Attributes:
        train_fraction: The share of a log that it takes by default.
        climbs: Whether it offers only rungs that are predicted to beat the policy it starts from.
        after_a_pass: The search that an agent turns to once its policy has changed, if another.
        learns_after_testing: Whether an agent tests on every episode, and only then hands it over.
        options: Its `learner_kwargs`, as plain values.
    """

    train_fraction: float
    climbs: bool = False
    after_a_pass: "Search | None" = None
    learns_after_testing: bool = False
    options: dict[str, Any] | None = None

    def configured(self, options: dict[str, Any], device: str) -> "Search":
        """The search for one agent, with its `learner_kwargs` and its device."""
        if options or device not in ("auto", "cpu"):
            name = min(options, default="device")
            raise ValueError(f"{name} is for the learner of search='sb3'; leave it out")
        return self

    def resumed(self, memory: dict[str, Any] | None, remaining: float) -> "Search":
        """With the memory of its last proposal, and the share of the run that is left."""
        return self

    def new_policy(
        self, kind: Any, both: tuple[spaces.Space, spaces.Space], kwargs: dict[str, Any], seed: int
    ) -> Policy | None:
        """A policy by the name of its class, if the search has classes of its own."""
        return None

    def check(self, policy: Policy) -> None:  # noqa: B027
        """Refuse a policy that it cannot start from."""

    def window(self, train: Episodes) -> int | None:
        """How many of the latest steps it learns from; None leaves that to the agent."""
        return None

    def least_steps(self, train: Episodes) -> int:
        """The fewest new steps that are worth a call."""
        return 0

    def start_for(self, policy: Policy, log: Episodes) -> Policy:
        """Where to start on a log that the user brought, when asked to start from `policy`."""
        return policy

    @abstractmethod
    def propose(
        self, policy: Policy, train: Episodes, goal: TestForecast, seed: int, n_jobs: int | None
    ) -> Proposal:
        """Candidates to replace `policy`, in the order in which to test them."""


def _reads_rows(policy: Policy) -> bool:
    return isinstance(policy.observation_space, Rows)


class LocalSearch(Search):
    """A search over the parameters of the policy, or of a correction to it."""

    def __init__(
        self,
        find: Callable[
            [Parametric, Episodes, TestForecast, np.random.Generator, int | None], Proposal
        ],
        train_fraction: float,
        *,
        climbs: bool = False,
        after_a_pass: Search | None = None,
    ) -> None:
        self._find, self.train_fraction = find, train_fraction
        self.climbs, self.after_a_pass = climbs, after_a_pass

    def start_for(self, policy: Policy, log: Episodes) -> Policy:
        if log.masks is None:
            return policy
        return masked(policy) if _reads_rows(policy) else searchable(policy, masked=True)

    @_parallel.one_thread()
    def propose(
        self, policy: Policy, train: Episodes, goal: TestForecast, seed: int, n_jobs: int | None
    ) -> Proposal:
        start = rows.movable(policy, train, goal) if _reads_rows(policy) else searchable(policy)
        return self._find(start, readable(start, train), goal, np.random.default_rng(seed), n_jobs)
