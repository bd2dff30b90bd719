"""The options of an agent that its gate does not hold."""

from dataclasses import dataclass
from typing import Any

from safe_rl import _checks, _random
from safe_rl.data.returns import AUTO
from safe_rl.search.base import Search

# About 35,000 stacks of four 84×84 frames, which is enough for a test on episodes of 1,000 steps.
MAX_TEST_BYTES = 1_000_000_000
_FEWEST_EPISODES = 5  # of an iteration: an arbitrary floor, above two for each side of the split


@dataclass(frozen=True)
class AgentSettings:
    """`AgentSettings` holds the arguments of `Daedalus` that have the same names.

    The names are keys of a saved agent. The fields with defaults are those that older files lack.
    A `train_fraction` of 0 means that episodes reach the search only after they have been tested.
    """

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
    max_test_bytes: int = MAX_TEST_BYTES

    @classmethod
    def checked(
        cls,
        search: Search,
        *,
        search_name: str,
        seed: int | None,
        episodes_per_iteration: int | str,
        train_fraction: float | None,
        keep_test_set: bool,
        max_train_steps: int,
        max_test_episodes: int | None,
        max_test_bytes: int,
        n_envs: int | None,
        probe: bool,
    ) -> "AgentSettings":
        """Check a user's arguments, and fill in the defaults that depend on the search."""
        if train_fraction is None:
            train_fraction = search.agent_train_fraction
        else:
            train_fraction = _checks.fraction("train_fraction", train_fraction)
        if episodes_per_iteration != AUTO:
            episodes_per_iteration = _checks.count(
                "episodes_per_iteration", episodes_per_iteration, least=_FEWEST_EPISODES
            )
        if max_test_episodes is not None:
            max_test_episodes = _checks.count("max_test_episodes", max_test_episodes, least=2)
        return cls(
            seed=_random.resolve(seed),
            episodes_per_iteration=episodes_per_iteration,
            search=search_name,
            train_fraction=train_fraction,
            keep_test_set=_checks.flag("keep_test_set", keep_test_set),
            max_train_steps=_checks.count("max_train_steps", max_train_steps),
            n_envs=search.default_n_envs if n_envs is None else n_envs,
            max_test_episodes=max_test_episodes,
            learner_kwargs=search.options,
            probe=_checks.flag("probe", probe),
            max_test_bytes=_checks.count("max_test_bytes", max_test_bytes),
        )
