"""One stepping interface over plain envs, Gymnasium's vector envs and SB3's VecEnv."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from safe_rl import _trees
from safe_rl._trees import Tree
from safe_rl.env_checks.costs import with_cost
from safe_rl.env_checks.infos import of_copy

# Observations, rewards, terminated, truncated, and which observations begin a new episode.
Outcome = tuple[Tree, np.ndarray, np.ndarray, np.ndarray, np.ndarray]
LAST_OBSERVATION = "terminal_observation"  # SB3's key for it, in the info of an episode's last step


class Driver(Protocol):
    """`size` envs stepped together. Callers copy what they keep: buffers may be reused."""

    size: int

    def reset(self, seed: int | None) -> Tree:
        """Start an episode in every env."""

    def step(self, actions: np.ndarray, live: np.ndarray) -> Outcome:
        """Step at least the envs whose indices are in `live`."""

    def masks(self) -> np.ndarray | None:
        """The allowed actions, if the env has an `action_masks` method."""

    def info(self, key: str, rows: np.ndarray, *, at_reset: bool = False) -> Sequence[Any]:
        """What the last step of those envs said under that key; or the reset just before now."""

    def whole_info(self, row: int) -> dict[str, Any]:
        """A copy of the info of that env's last step. An ending adds `LAST_OBSERVATION` to it."""


class Untold(KeyError):
    """An `info` lacks a key. It holds the keys that are there."""


def _told(infos: Sequence[Mapping[str, Any]], key: str, rows: np.ndarray) -> list[Any]:
    for info in (infos[i] for i in rows.tolist()):
        if key not in info:
            raise Untold(*(name for name in info if name != LAST_OBSERVATION))
    return [infos[i][key] for i in rows.tolist()]


def _told_together(infos: Any, key: str, rows: np.ndarray) -> Any:
    """From a vector env's infos, in which `_key` flags the envs that gave `key`."""
    if isinstance(infos, list):  # as under Gymnasium's DictInfoToList
        return _told(infos, key, rows)
    if key not in infos or (f"_{key}" in infos and not infos[f"_{key}"][rows].all()):
        raise Untold(*(name for name in infos if name[:1] != "_" and name != key))
    return np.asarray(infos[key])[rows]


def _copied(observation: Any) -> Any:
    return observation.copy() if isinstance(observation, np.ndarray) else copy.deepcopy(observation)


class Pool:
    """Plain envs. Only the live ones are stepped.

    Args:
        envs: The envs.
        restarts: Whether an env is reset as soon as its episode ends.

    Attributes:
        so_far: The rewards and the two flags of the latest step, as far as it got.
    """

    def __init__(self, envs: Sequence[gym.Env], *, restarts: bool = True) -> None:
        self._restarts = restarts
        self.envs, self.size, self._space = envs, len(envs), envs[0].observation_space
        self._masked = envs[0].has_wrapper_attr("action_masks")
        self._observations = _trees.map(
            lambda part: np.zeros((self.size, *part.shape), part.dtype), self._space
        )
        self._infos: list[Any] = [{}] * self.size
        self._starts: list[Any] = [{}] * self.size

    def _store(self, index: int, observation: Any) -> None:
        if isinstance(self._observations, np.ndarray):
            self._observations[index] = observation
        else:
            for column, value in _trees.leaves(self._observations, observation):
                column[index] = value

    def reset(self, seed: int | None) -> Tree:
        for index, env in enumerate(self.envs):
            observation, self._starts[index] = env.reset(
                seed=None if seed is None else seed + index
            )
            self._store(index, observation)
        return self._observations

    def step(self, actions: np.ndarray, live: np.ndarray) -> Outcome:
        rewards = np.zeros(self.size)
        terminated, truncated = np.zeros((2, self.size), dtype=bool)
        self.so_far = (rewards, terminated, truncated)
        chosen = actions.tolist() if actions.ndim == 1 else actions.copy()
        for i in live.tolist():
            result: Any = self.envs[i].step(chosen[i])
            observation, rewards[i], ends, stops, self._infos[i] = (
                result if len(result) != 6 else with_cost(result)
            )
            if ends or stops:
                terminated[i], truncated[i] = ends, stops
                # The reset may write into the same dict and the same arrays.
                self._infos[i] = {**self._infos[i], LAST_OBSERVATION: _copied(observation)}
                if self._restarts:
                    observation, self._starts[i] = self.envs[i].reset()
            self._store(i, observation)
        return self._observations, rewards, terminated, truncated, terminated | truncated

    def masks(self) -> np.ndarray | None:
        if not self._masked:
            return None
        return np.array([env.get_wrapper_attr("action_masks")() for env in self.envs], dtype=bool)

    def info(self, key: str, rows: np.ndarray, *, at_reset: bool = False) -> Sequence[Any]:
        return _told(self._starts if at_reset else self._infos, key, rows)

    def whole_info(self, row: int) -> dict[str, Any]:
        return copy.deepcopy(self._infos[row]) if self._infos[row] else {}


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
        observations, self._starts = self.env.reset(seed=seed)
        return observations

    def step(self, actions: np.ndarray, live: np.ndarray) -> Outcome:
        result = self.env.step(actions.copy())
        self._cost = result[2] if len(result) == 6 else None
        observations, rewards, terminated, truncated, infos = (
            result if len(result) != 6 else with_cost(result)
        )
        fresh, self._infos, self._starts = terminated | truncated, infos, infos
        self._endings = fresh
        self._last_observations = observations
        if self._mode is AutoresetMode.NEXT_STEP:
            fresh, self._ended = self._ended, fresh
        elif self._mode is AutoresetMode.DISABLED and fresh.any():
            rewards, terminated, truncated = rewards.copy(), terminated.copy(), truncated.copy()
            self._infos = copy.deepcopy(infos)
            self._last_observations = copy.deepcopy(observations)
            observations, self._starts = self.env.reset(options={"reset_mask": fresh.copy()})
        self._fresh = fresh
        return observations, rewards, terminated, truncated, fresh

    def masks(self) -> np.ndarray | None:
        return np.array(self.env.unwrapped.call("action_masks"), bool) if self._masked else None

    def info(self, key: str, rows: np.ndarray, *, at_reset: bool = False) -> Any:
        if at_reset:
            return _told_together(self._starts, key, rows)
        if self._mode is not AutoresetMode.SAME_STEP or (key == "cost" and self._cost is not None):
            return _told_together(self._infos, key, rows)
        if isinstance(self._infos, list):
            return _told([self._step_info(row) for row in range(self.size)], key, rows)
        values, ended = np.empty(len(rows), dtype=object), self._fresh[rows]
        for infos, some in ((self._infos, ~ended), (self._infos.get("final_info", {}), ended)):
            if some.any():
                told = _told_together(infos, key, rows[some])
                for at, value in zip(np.flatnonzero(some), told, strict=True):
                    values[at] = value
        return values.tolist()

    def whole_info(self, row: int) -> dict[str, Any]:
        info = self._step_info(row)
        if self._endings[row] and LAST_OBSERVATION not in info:
            info = {**info, LAST_OBSERVATION: _trees.take(self._last_observations, row)}
        return copy.deepcopy(info) if info else {}

    def _step_info(self, row: int) -> dict[str, Any]:
        """In same-step mode, the info of an ending lies inside that of the reset."""
        info = self._infos[row] if isinstance(self._infos, list) else of_copy(self._infos, row)
        if self._mode is AutoresetMode.SAME_STEP and self._endings[row]:
            return {**info.get("final_info", {}), LAST_OBSERVATION: info.get("final_obs")}
        return info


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
        self._infos = infos
        return observations, rewards, dones & ~truncated, truncated, dones

    def masks(self) -> np.ndarray | None:
        return np.array(self.env.env_method("action_masks"), dtype=bool) if self._masked else None

    def info(self, key: str, rows: np.ndarray, *, at_reset: bool = False) -> Sequence[Any]:
        return _told(self.env.unwrapped.reset_infos if at_reset else self._infos, key, rows)

    def whole_info(self, row: int) -> dict[str, Any]:
        return copy.deepcopy(self._infos[row])
