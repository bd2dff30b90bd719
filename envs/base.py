"""A domain writes its dynamics once, on arrays; the plain and the vector env both run them."""

from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from safe_rl.data.returns import ReturnSpec
from safe_rl.policies import Policy


class Domain(gym.Env):
    """An env whose state is one array. `advance` takes one state or a batch of them."""

    metadata: dict[str, Any] = {"render_modes": ["rgb_array", "ansi"], "render_fps": 4}  # noqa: RUF012
    return_spec: ClassVar[ReturnSpec]

    def __init__(self, render_mode: str | None = None) -> None:
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise ValueError(f"unknown render_mode {render_mode!r}; choose rgb_array or ansi")
        self.render_mode = render_mode

    def initial(self, n: int, rng: np.random.Generator) -> np.ndarray:
        """`n` starting states."""
        raise NotImplementedError

    def advance(self, state: Any, action: Any, rng: np.random.Generator) -> tuple[Any, Any, Any]:
        """The next state, the reward, and whether the episode has ended."""
        raise NotImplementedError

    def picture(self, state: Any) -> np.ndarray:
        """An RGB image of one state."""
        raise NotImplementedError

    def text(self, state: Any) -> str:
        """One state in words."""
        return np.array2string(state, precision=3)

    def baseline_policy(self) -> Policy:
        """The policy that improvement starts from."""
        raise NotImplementedError

    def observe(self, state: Any) -> Any:
        """A copy of the state, in the observation space's type."""
        return state.astype(self.observation_space.dtype)

    def info(self, state: Any) -> dict[str, Any]:
        """What the step or the reset that led to a state reports."""
        return {}

    def draw(self, state: Any) -> Any:
        """One state, rendered in `render_mode`."""
        if self.render_mode is None:
            return None
        return self.text(state) if self.render_mode == "ansi" else self.picture(state)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = self.initial(1, self.np_random)[0]
        return self.observe(self.state), self.info(self.state)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self.action_space.contains(action):
            raise ValueError(
                f"the action {action!r} is not in {self.action_space}; pick one that is"
            )
        self.state, reward, terminated = self.advance(self.state, int(action), self.np_random)
        info = self.info(self.state)
        return self.observe(self.state), float(reward), bool(terminated), False, info

    def render(self) -> Any:
        return self.draw(self.state)

    def vectorised(self, num_envs: int, max_episode_steps: int | None) -> "DomainVector":
        """`num_envs` copies of this env, stepped as arrays."""
        return DomainVector(self, num_envs, max_episode_steps)

    @classmethod
    def make_vector(
        cls, num_envs: int = 1, max_episode_steps: int | None = None, **kwargs: Any
    ) -> "DomainVector":
        """The vector entry point."""
        return cls(**kwargs).vectorised(num_envs, max_episode_steps or cls.return_spec.horizon)


class DomainVector(VectorEnv):
    """Many copies of a domain, with Gymnasium's next-step autoreset."""

    def __init__(self, domain: Domain, num_envs: int, max_episode_steps: int | None) -> None:
        self.domain, self.num_envs, self.max_episode_steps = domain, num_envs, max_episode_steps
        self.metadata = domain.metadata | {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.render_mode, self.return_spec = domain.render_mode, domain.return_spec
        self.baseline_policy = domain.baseline_policy
        self.single_observation_space = domain.observation_space
        self.single_action_space = domain.action_space
        self.observation_space = batch_space(domain.observation_space, num_envs)
        self.action_space = batch_space(domain.action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._states = self.domain.initial(self.num_envs, self.np_random)
        self._steps = np.zeros(self.num_envs, dtype=np.int64)
        self._ended = np.zeros(0, dtype=np.int64)
        return self.domain.observe(self._states), self.domain.info(self._states)

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        actions = np.asarray(actions)
        if not self.action_space.contains(actions):
            raise ValueError(f"pass {self.num_envs} actions from {self.single_action_space}")
        self._states, rewards, terminated = self.domain.advance(
            self._states, actions, self.np_random
        )
        self._steps += 1
        again = self._ended
        self._states[again] = self.domain.initial(len(again), self.np_random)
        self._steps[again], rewards[again], terminated[again] = 0, 0, False
        truncated = self._steps >= (self.max_episode_steps or np.inf)
        self._ended = np.flatnonzero(terminated | truncated)
        infos = self.domain.info(self._states)
        return self.domain.observe(self._states), rewards, terminated, truncated, infos

    def render(self) -> Any:
        return tuple(map(self.domain.draw, self._states)) if self.render_mode else None
