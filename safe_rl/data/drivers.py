"""One stepping interface over plain envs, Gymnasium's vector envs and SB3's VecEnv."""

from collections.abc import Sequence
from typing import Any, Protocol

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from safe_rl import _trees
from safe_rl._trees import Tree

# Observations, rewards, terminated, truncated, and which observations begin a new episode.
Outcome = tuple[Tree, np.ndarray, np.ndarray, np.ndarray, np.ndarray]


class Driver(Protocol):
    """`size` envs stepped together. Callers copy what they keep: buffers may be reused."""

    size: int

    def reset(self, seed: int | None) -> Tree:
        """Start an episode in every env."""

    def step(self, actions: np.ndarray, live: np.ndarray) -> Outcome:
        """Step at least the envs whose indices are in `live`."""

    def masks(self) -> np.ndarray | None:
        """The allowed actions, if the env has an `action_masks` method."""


class Pool:
    """Plain envs. Only the live ones are stepped."""

    def __init__(self, envs: Sequence[gym.Env]) -> None:
        self.envs, self.size, self._space = envs, len(envs), envs[0].observation_space
        self._masked = envs[0].has_wrapper_attr("action_masks")
        self._observations = _trees.map(
            lambda part: np.zeros((self.size, *part.shape), part.dtype), self._space
        )

    def _store(self, index: int, observation: Any) -> None:
        if isinstance(self._observations, np.ndarray):
            self._observations[index] = observation
        else:
            for column, value in _trees.leaves(self._observations, observation):
                column[index] = value

    def reset(self, seed: int | None) -> Tree:
        for index, env in enumerate(self.envs):
            self._store(index, env.reset(seed=None if seed is None else seed + index)[0])
        return self._observations

    def step(self, actions: np.ndarray, live: np.ndarray) -> Outcome:
        rewards = np.zeros(self.size)
        terminated, truncated = np.zeros((2, self.size), dtype=bool)
        chosen = actions.tolist() if actions.ndim == 1 else actions.copy()
        for i in live.tolist():
            observation, rewards[i], ends, stops, _ = self.envs[i].step(chosen[i])
            if ends or stops:
                terminated[i], truncated[i] = ends, stops
                observation = self.envs[i].reset()[0]
            self._store(i, observation)
        return self._observations, rewards, terminated, truncated, terminated | truncated

    def masks(self) -> np.ndarray | None:
        if not self._masked:
            return None
        return np.array([env.get_wrapper_attr("action_masks")() for env in self.envs], dtype=bool)


class Vector:
    """A Gymnasium vector env, in any of its three autoreset modes."""

    def __init__(self, env: Any) -> None:
        self.env, self.size = env, env.num_envs
        # Envs of one class share a metadata dict, so the attribute is the safer witness.
        mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
        if mode not in [*AutoresetMode, *(known.value for known in AutoresetMode)]:
            raise ValueError(
                "this vector env does not say how it resets; set its metadata['autoreset_mode']"
            )
        self._mode = AutoresetMode(mode)
        call = getattr(env.unwrapped, "call", None)
        self._masked = call is not None and call("has_wrapper_attr", "action_masks")[0]

    def reset(self, seed: int | None) -> Tree:
        self._ended = np.zeros(self.size, dtype=bool)
        return self.env.reset(seed=seed)[0]

    def step(self, actions: np.ndarray, live: np.ndarray) -> Outcome:
        observations, rewards, terminated, truncated, _ = self.env.step(actions.copy())
        fresh = terminated | truncated
        if self._mode is AutoresetMode.NEXT_STEP:
            fresh, self._ended = self._ended, fresh
        elif self._mode is AutoresetMode.DISABLED and fresh.any():
            rewards, terminated, truncated = rewards.copy(), terminated.copy(), truncated.copy()
            observations = self.env.reset(options={"reset_mask": fresh.copy()})[0]
        return observations, rewards, terminated, truncated, fresh

    def masks(self) -> np.ndarray | None:
        return np.array(self.env.unwrapped.call("action_masks"), bool) if self._masked else None


class Baselines:
    """An SB3 VecEnv, which resets at once and reports truncation in its infos."""

    def __init__(self, env: Any) -> None:
        self.env, self.size, self._masked = env, env.num_envs, env.has_attr("action_masks")

    def reset(self, seed: int | None) -> Tree:
        if seed is not None:
            self.env.seed(seed)
        return self.env.reset()

    def step(self, actions: np.ndarray, live: np.ndarray) -> Outcome:
        observations, rewards, dones, infos = self.env.step(actions.copy())
        truncated = dones & [info.get("TimeLimit.truncated", False) for info in infos]
        return observations, rewards, dones & ~truncated, truncated, dones

    def masks(self) -> np.ndarray | None:
        return np.array(self.env.env_method("action_masks"), dtype=bool) if self._masked else None
