"""The options of an agent that its gate does not hold."""

from dataclasses import dataclass
from typing import Any

# About 35,000 stacks of four 84×84 frames, which is enough for a test on episodes of 1,000 steps.
MAX_TEST_BYTES = 1_000_000_000


@dataclass(frozen=True)
class Settings:
    """The arguments of `Daedalus` of the same names. These names are keys of its stored form."""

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
