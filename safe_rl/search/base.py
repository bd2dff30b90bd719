"""The interface of a search, as `improve` and the agents use it."""

from abc import ABC, abstractmethod
from typing import Any

from gymnasium import Space

from safe_rl.data.episodes import Episodes
from safe_rl.policies.base import Policy, PolicyLike
from safe_rl.policies.coercion import as_policy
from safe_rl.policies.masks import masked
from safe_rl.search.proposal import Proposal
from safe_rl.search.upcoming import UpcomingTest


class Search(ABC):
    """A `Search` proposes candidates from training episodes.

    A new search must set `train_fraction` and define `propose`. The rest has defaults.

    Attributes:
        train_fraction: The share of a log that the search is given by default.
        proposes_only_gains: Whether every candidate is predicted to beat the policy that the search
            started from. If not, an agent checks that before it tests the candidate.
        after_a_pass: The search that an agent turns to once its policy has changed, if another.
        options: The search's `learner_kwargs`, as plain values that can be stored.
        learner_keys: Any keys of an agent's `policy_kwargs` that belong in its `learner_kwargs`.
        default_n_envs: An agent's `n_envs`, unless the user gives one.
        first_iteration_size: The episodes of an agent's first iteration, under
            `episodes_per_iteration="auto"`. The default is that of a fixed size.
        paced_by_slack: Whether "auto" works out later sizes from the running policy's slack above
            the floor. If not, it goes by earlier verdicts alone.
    """

    train_fraction: float
    proposes_only_gains: bool = False
    after_a_pass: "Search | None" = None
    options: dict[str, Any] | None = None
    learner_keys: tuple[str, ...] = ()
    default_n_envs: int | None = None
    first_iteration_size: int = 100
    paced_by_slack: bool = False

    @abstractmethod
    def propose(
        self, policy: Policy, train: Episodes, upcoming: UpcomingTest, seed: int, n_jobs: int | None
    ) -> Proposal:
        """Return candidates to replace `policy`, in the order in which to test them."""

    # What `improve` asks of a search.

    def train_fraction_for(self, log: Episodes) -> float:
        """Return the share of a user's log that the search is given by default."""
        return self.train_fraction

    def start_for(self, policy: Policy, log: Episodes) -> Policy:
        """Return the policy to search from on a user's log, when the user names `policy`."""
        return policy

    # What an agent asks of a search.

    @property
    def agent_train_fraction(self) -> float:
        """The share of each iteration's episodes that an agent hands over untested, by default.

        With 0, the agent tests on every episode first, and the search learns from it afterwards.
        """
        return self.train_fraction

    def configured(self, options: dict[str, Any], device: str) -> "Search":
        """Return the search for one agent, given that agent's `learner_kwargs` and `device`."""
        if options or device not in ("auto", "cpu"):
            name = min(options, default="device")
            raise ValueError(f"{name} is for the learner of search='sb3'; leave it out")
        return self

    def resumed(self, memory: dict[str, Any] | None, remaining: float) -> "Search":
        """Return the search with its last proposal's memory, and the share of the run to come."""
        return self

    def new_policy(
        self,
        kind: Any,
        observation_space: Space,
        action_space: Space,
        kwargs: dict[str, Any],
        seed: int,
    ) -> Policy | None:
        """Return an untrained policy of a named class, or None if the search has no own classes."""
        return None

    def adopt(self, policy: PolicyLike) -> Policy:
        """Return the policy that an agent starts from, when the user gives a policy or a model."""
        return as_policy(policy).frozen()

    def with_masks(self, policy: Policy) -> Policy:
        """Return the policy that an agent starts from in place of `policy`, under action masks."""
        return masked(policy)

    def check(self, policy: Policy) -> None:  # noqa: B027
        """Raise `ValueError` if the search cannot start from this policy."""

    def learner(self, policy: Policy) -> Any:
        """Return the SB3 model that trains from this kind of policy, or None if there is none."""
        return None

    def window(self, train: Episodes) -> int | None:
        """Return how many of the latest steps to learn from, or None to let the agent choose."""
        return None

    def least_steps(self, train: Episodes) -> int:
        """Return the fewest new steps that are worth a call of `propose`."""
        return 0
