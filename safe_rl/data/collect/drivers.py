"""One stepping interface over plain envs, Gymnasium's vector envs and SB3's VecEnv."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from safe_rl import _trees
from safe_rl._trees import Tree
from safe_rl.env_checks.costs import VALUES_WITH_COST, with_cost
from safe_rl.env_checks.infos import of_copy
from safe_rl.env_checks.wrappers import is_vec_env

# What a step returns, each with a row for every env: the observations, the rewards, terminated,
# truncated, and whether the observation is the first of a new episode. This is a plain tuple
# because one is built at every step.
StepResult = tuple[Tree, np.ndarray, np.ndarray, np.ndarray, np.ndarray]

# SB3's key for an episode's final observation, in the info of the episode's last step.
LAST_OBSERVATION = "terminal_observation"


class Driver(Protocol):
    """A `Driver` steps `size` envs together.

    A driver may reuse its buffers, so a caller must copy whatever it wants to keep.
    """

    size: int

    def reset(self, seed: int | None) -> Tree:
        """Start an episode in every env, and return the first observations."""

    def step(self, actions: np.ndarray, live: np.ndarray) -> StepResult:
        """Step the envs whose indices are in `live`. A driver may step the other envs too."""

    def masks(self) -> np.ndarray | None:
        """Return each env's allowed actions, or None if the envs have no `action_masks` method."""

    def info(self, key: str, rows: np.ndarray, *, at_reset: bool = False) -> Sequence[Any]:
        """Return `info[key]` of the latest step in the envs `rows`, or of their latest reset.

        Raises:
            MissingInfoKey: If one of those infos lacks the key.
        """

    def whole_info(self, row: int) -> dict[str, Any]:
        """Return a copy of one env's latest info, with `LAST_OBSERVATION` if its episode ended."""


class MissingInfoKey(KeyError):
    """An env's info lacks a key that was asked for. The error's `args` are the keys that it has."""


class Pool:
    """This `Driver` steps plain Gymnasium envs one after another, and leaves idle ones alone.

    Args:
        envs: The envs.
        restarts: Whether to reset an env as soon as its episode ends.

    Attributes:
        partial_step: The rewards, terminated and truncated of the latest step. If an env raised an
            error, they are still filled in for the envs that were stepped before it.
    """

    def __init__(self, envs: Sequence[gym.Env], *, restarts: bool = True) -> None:
        self.envs = envs
        self.size = len(envs)
        self._restarts = restarts
        self._has_masks = envs[0].has_wrapper_attr("action_masks")
        self._observations = _trees.map(
            lambda space: np.zeros((self.size, *space.shape), space.dtype),
            envs[0].observation_space,
        )
        self._step_infos: list[Any] = [{}] * self.size
        self._reset_infos: list[Any] = [{}] * self.size

    def reset(self, seed: int | None) -> Tree:
        for index, env in enumerate(self.envs):
            own_seed = None if seed is None else seed + index
            observation, self._reset_infos[index] = env.reset(seed=own_seed)
            self._store(index, observation)
        return self._observations

    def step(self, actions: np.ndarray, live: np.ndarray) -> StepResult:
        rewards = np.zeros(self.size)
        terminated = np.zeros(self.size, dtype=bool)
        truncated = np.zeros(self.size, dtype=bool)
        self.partial_step = (rewards, terminated, truncated)
        # An env may change its action in place, so it never gets the caller's own array.
        own_actions = actions.tolist() if actions.ndim == 1 else actions.copy()
        for index in live.tolist():
            result: Any = self.envs[index].step(own_actions[index])
            if len(result) == VALUES_WITH_COST:
                result = with_cost(result)
            observation, rewards[index], is_terminal, is_truncated, info = result
            self._step_infos[index] = info
            if is_terminal or is_truncated:
                terminated[index] = is_terminal
                truncated[index] = is_truncated
                # Both are copied, because the reset may write into the same dict and arrays.
                self._step_infos[index] = {**info, LAST_OBSERVATION: _copied(observation)}
                if self._restarts:
                    observation, self._reset_infos[index] = self.envs[index].reset()
            self._store(index, observation)
        return self._observations, rewards, terminated, truncated, terminated | truncated

    def masks(self) -> np.ndarray | None:
        if not self._has_masks:
            return None
        return np.array([env.get_wrapper_attr("action_masks")() for env in self.envs], dtype=bool)

    def info(self, key: str, rows: np.ndarray, *, at_reset: bool = False) -> Sequence[Any]:
        return _from_list(self._reset_infos if at_reset else self._step_infos, key, rows)

    def whole_info(self, row: int) -> dict[str, Any]:
        info = self._step_infos[row]
        return copy.deepcopy(info) if info else {}

    def _store(self, index: int, observation: Any) -> None:
        """Write one env's observation into its row of the buffer."""
        if isinstance(self._observations, np.ndarray):
            self._observations[index] = observation
        else:
            for column, value in _trees.leaves(self._observations, observation):
                column[index] = value


class VectorDriver:
    """This `Driver` steps a Gymnasium vector env, in any of the three autoreset modes.

    In next-step mode, the step after an episode's end only resets that env. In same-step mode, the
    last step already returns the next episode's first observation. With autoreset disabled, this
    driver resets the ended envs itself.
    """

    def __init__(self, env: Any) -> None:
        self.env = env
        self.size = env.num_envs
        # Envs of one class share a metadata dict, so the env's own attribute is more reliable.
        mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
        if mode not in [*AutoresetMode, *(known.value for known in AutoresetMode)]:
            raise ValueError(
                "this vector env does not say how it resets; set its metadata['autoreset_mode']"
            )
        self._mode = AutoresetMode(mode)
        call = getattr(env.unwrapped, "call", None)
        self._has_masks = call is not None and call("has_wrapper_attr", "action_masks")[0]

    def reset(self, seed: int | None) -> Tree:
        self._ended = np.zeros(self.size, dtype=bool)  # whose episode ended at the latest step
        observations, self._reset_infos = self.env.reset(seed=seed)
        return observations

    def step(self, actions: np.ndarray, live: np.ndarray) -> StepResult:
        result = self.env.step(actions.copy())
        self._step_gave_cost = len(result) == VALUES_WITH_COST
        if self._step_gave_cost:
            result = with_cost(result)
        observations, rewards, terminated, truncated, infos = result
        ended = terminated | truncated
        is_first = self._ended if self._mode is AutoresetMode.NEXT_STEP else ended
        self._ended = ended
        self._step_infos = infos
        self._reset_infos = infos
        self._step_observations = observations

        if self._mode is AutoresetMode.DISABLED and ended.any():
            # The reset may write into the arrays that the step returned.
            rewards = rewards.copy()
            terminated = terminated.copy()
            truncated = truncated.copy()
            self._step_infos = copy.deepcopy(infos)
            self._step_observations = copy.deepcopy(observations)
            observations, self._reset_infos = self.env.reset(options={"reset_mask": ended.copy()})
        return observations, rewards, terminated, truncated, is_first

    def masks(self) -> np.ndarray | None:
        if not self._has_masks:
            return None
        return np.array(self.env.unwrapped.call("action_masks"), dtype=bool)

    def info(self, key: str, rows: np.ndarray, *, at_reset: bool = False) -> Any:
        if at_reset:
            return _from_vector_infos(self._reset_infos, key, rows)
        is_returned_cost = key == "cost" and self._step_gave_cost
        if self._mode is AutoresetMode.SAME_STEP and not is_returned_cost:
            return self._same_step_values(key, rows)
        return _from_vector_infos(self._step_infos, key, rows)

    def whole_info(self, row: int) -> dict[str, Any]:
        info = self._step_info(row)
        if self._ended[row] and LAST_OBSERVATION not in info:
            info = {**info, LAST_OBSERVATION: _trees.take(self._step_observations, row)}
        return copy.deepcopy(info) if info else {}

    def _same_step_values(self, key: str, rows: np.ndarray) -> list[Any]:
        """Return `info[key]` in same-step mode, where a last step's info is under "final_info"."""
        if isinstance(self._step_infos, list):
            return _from_list([self._step_info(row) for row in range(self.size)], key, rows)
        values = np.empty(len(rows), dtype=object)
        ended = self._ended[rows]
        final_infos = self._step_infos.get("final_info", {})
        for infos, applies in ((self._step_infos, ~ended), (final_infos, ended)):
            if applies.any():
                found = _from_vector_infos(infos, key, rows[applies])
                for index, value in zip(np.flatnonzero(applies), found, strict=True):
                    values[index] = value
        return values.tolist()

    def _step_info(self, row: int) -> dict[str, Any]:
        """Return the info of one env's latest step, and not that of a reset which followed."""
        infos = self._step_infos
        info = infos[row] if isinstance(infos, list) else of_copy(infos, row)
        if self._mode is AutoresetMode.SAME_STEP and self._ended[row]:
            return {**info.get("final_info", {}), LAST_OBSERVATION: info.get("final_obs")}
        return info


class VecEnvDriver:
    """This `Driver` steps an SB3 VecEnv, which resets an env as soon as its episode ends."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.size = env.num_envs
        self._has_masks = env.has_attr("action_masks")

    def reset(self, seed: int | None) -> Tree:
        if seed is not None:
            self.env.seed(seed)
        return self.env.reset()

    def step(self, actions: np.ndarray, live: np.ndarray) -> StepResult:
        observations, rewards, dones, infos = self.env.step(actions.copy())
        self._step_infos = infos
        truncated = dones & [info.get("TimeLimit.truncated", False) for info in infos]
        return observations, rewards, dones & ~truncated, truncated, dones

    def masks(self) -> np.ndarray | None:
        if not self._has_masks:
            return None
        return np.array(self.env.env_method("action_masks"), dtype=bool)

    def info(self, key: str, rows: np.ndarray, *, at_reset: bool = False) -> Sequence[Any]:
        infos = self.env.unwrapped.reset_infos if at_reset else self._step_infos
        return _from_list(infos, key, rows)

    def whole_info(self, row: int) -> dict[str, Any]:
        return copy.deepcopy(self._step_infos[row])


def driver_for(env: Any, *, restarts: bool = True) -> Driver:
    """Return the driver for one plain env, vector env or VecEnv.

    Args:
        env: The env to step.
        restarts: Whether to reset a plain env as soon as its episode ends.
    """
    if isinstance(env, gym.Env):
        return Pool([env], restarts=restarts)
    return VecEnvDriver(env) if is_vec_env(env) else VectorDriver(env)


def _from_list(infos: Sequence[Mapping[str, Any]], key: str, rows: np.ndarray) -> list[Any]:
    """Return `info[key]` for the envs `rows`, from a list that has one info for each env."""
    values = []
    for row in rows.tolist():
        info = infos[row]
        if key not in info:
            raise MissingInfoKey(*(name for name in info if name != LAST_OBSERVATION))
        values.append(info[key])
    return values


def _from_vector_infos(infos: Any, key: str, rows: np.ndarray) -> Any:
    """Return `info[key]` for the envs `rows`, from the infos of a Gymnasium vector env.

    Those hold an array under each key, and under `_key` flags for the envs that gave the key.
    """
    if isinstance(infos, list):  # as under Gymnasium's DictInfoToList
        return _from_list(infos, key, rows)
    flags = f"_{key}"
    if key not in infos or (flags in infos and not infos[flags][rows].all()):
        raise MissingInfoKey(*(name for name in infos if name[:1] != "_" and name != key))
    return np.asarray(infos[key])[rows]


def _copied(observation: Any) -> Any:
    """Return a deep copy of an observation, by the quicker way if it is an array."""
    return observation.copy() if isinstance(observation, np.ndarray) else copy.deepcopy(observation)
