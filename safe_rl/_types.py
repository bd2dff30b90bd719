"""Aliases for what the public functions accept. None of them needs SB3 to be imported."""

import os
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike


class SB3Model(Protocol):
    """A Stable-Baselines3 algorithm, such as a `PPO` object."""

    policy_class: Any


class VecEnv(Protocol):
    """A Stable-Baselines3 vector env."""

    num_envs: int

    def step_wait(self) -> Any: ...


PathLike: TypeAlias = str | os.PathLike[str]
"""A file's or a folder's path."""

EnvLike: TypeAlias = (
    str | gym.Env | gym.vector.VectorEnv | VecEnv | Callable[[], gym.Env | gym.vector.VectorEnv]
)
"""An env, its id, a function that makes one, a vector env or an SB3 VecEnv."""

Observation: TypeAlias = ArrayLike | dict[str, Any] | tuple[Any, ...]
"""One observation or a batch of them, in the structure of the observation space."""

RngLike: TypeAlias = int | np.random.Generator | np.random.SeedSequence | None
"""A seed or a generator; None draws fresh entropy."""

CustomObjects: TypeAlias = dict[str, Any]
"""Your own classes, or instances of them, by name."""
