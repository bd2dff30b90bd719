"""The base classes of our envs.

A domain defines its dynamics once, on arrays. Its plain env and its vector env both run that code,
so the vector env can step thousands of copies with a few NumPy calls.
"""

from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from safe_rl.data.returns import ReturnSpec
from safe_rl.policies import Policy


class Domain(gym.Env):
    """A `Domain` is an env whose whole state is one number or one array.

    A subclass sets its spaces and `return_spec`, and defines `initial`, `advance`, `picture` and
    `baseline_policy`. `advance`, `observe` and `info` must take one state or a batch of states.
    """

    metadata: dict[str, Any] = {"render_modes": ["rgb_array", "ansi"], "render_fps": 4}  # noqa: RUF012
    return_spec: ClassVar[ReturnSpec]

    def __init__(self, render_mode: str | None = None) -> None:
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise ValueError(f"unknown render_mode {render_mode!r}; choose rgb_array or ansi")
        self.render_mode = render_mode

    def initial(self, n: int, rng: np.random.Generator) -> np.ndarray:
        """Draw `n` starting states."""
        raise NotImplementedError

    def advance(self, state: Any, action: Any, rng: np.random.Generator) -> tuple[Any, Any, Any]:
        """Take a step, and return the next state, the reward and whether that state is terminal."""
        raise NotImplementedError

    def picture(self, state: Any) -> np.ndarray:
        """Return an RGB image of one state."""
        raise NotImplementedError

    def text(self, state: Any) -> str:
        """Return one state as text."""
        return np.array2string(state, precision=3)

    def baseline_policy(self) -> Policy:
        """Return the policy that improvement starts from."""
        raise NotImplementedError

    def observe(self, state: Any) -> Any:
        """Return the observation of a state: by default a copy, in the observation space's type."""
        return state.astype(self.observation_space.dtype)

    def info(self, state: Any) -> dict[str, Any]:
        """Return the info of the step or the reset that led to a state."""
        return {}

    def render_state(self, state: Any) -> Any:
        """Render one state in the env's `render_mode`."""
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
        return self.render_state(self.state)

    def vectorised(self, num_envs: int, max_episode_steps: int | None) -> "DomainVector":
        """Return a vector env of `num_envs` copies of this env, which steps them as one array."""
        return DomainVector(self, num_envs, max_episode_steps)

    @classmethod
    def make_vector(
        cls, num_envs: int = 1, max_episode_steps: int | None = None, **kwargs: Any
    ) -> "DomainVector":
        """Build the vector env. This is the entry point that `gymnasium.make_vec` calls."""
        return cls(**kwargs).vectorised(num_envs, max_episode_steps or cls.return_spec.horizon)


class DomainVector(VectorEnv):
    """A `DomainVector` steps many copies of a domain as one array.

    It follows Gymnasium's next-step autoreset: the step after an episode's end ignores that copy's
    action, and returns the first observation of a new episode with a reward of 0.
    """

    def __init__(self, domain: Domain, num_envs: int, max_episode_steps: int | None) -> None:
        self.domain = domain
        self.num_envs = num_envs
        self.max_episode_steps = max_episode_steps
        self.metadata = domain.metadata | {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.render_mode = domain.render_mode
        self.return_spec = domain.return_spec
        self.baseline_policy = domain.baseline_policy
        self.single_observation_space = domain.observation_space
        self.single_action_space = domain.action_space
        self.observation_space = batch_space(domain.observation_space, num_envs)
        self.action_space = batch_space(domain.action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._states = self.domain.initial(self.num_envs, self.np_random)
        self._steps = np.zeros(self.num_envs, dtype=np.int64)
        self._ended = np.zeros(0, dtype=np.int64)  # the copies whose episode has just ended
        return self.domain.observe(self._states), self.domain.info(self._states)

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        actions = np.asarray(actions)
        if not self.action_space.contains(actions):
            raise ValueError(f"pass {self.num_envs} actions from {self.single_action_space}")
        self._states, rewards, terminated = self.domain.advance(
            self._states, actions, self.np_random
        )
        self._steps += 1

        restarting = self._ended
        self._states[restarting] = self.domain.initial(len(restarting), self.np_random)
        self._steps[restarting] = 0
        rewards[restarting] = 0
        terminated[restarting] = False

        truncated = self._steps >= (self.max_episode_steps or np.inf)
        self._ended = np.flatnonzero(terminated | truncated)
        infos = self.domain.info(self._states)
        return self.domain.observe(self._states), rewards, terminated, truncated, infos

    def render(self) -> Any:
        if not self.render_mode:
            return None
        return tuple(self.domain.render_state(state) for state in self._states)
