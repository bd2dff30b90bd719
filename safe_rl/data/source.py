"""From whatever a user calls an env to something that episodes can be drawn from."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import gymnasium as gym

from safe_rl import _checks
from safe_rl.data import drivers
from safe_rl.policies.base import Policy
from safe_rl.policies.sb3 import zoo
from safe_rl.returns import ReturnSpec, declared, layers, make_env

_PLAIN = (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)
_LIGHT = ("gymnasium.envs.classic_control", "gymnasium.envs.toy_text", "safe_rl.envs")


class Source:
    """An env, id, factory, vector env or VecEnv, and how many copies of it can run at once.

    An env object is copied only if it is one of ours, or of Gymnasium's classic control and toy
    text, under the standard wrappers. Any other may hold state that a copy would lose.

    Attributes:
        env: One instance, to read spaces and wrappers from.
        block: How many episodes one worker runs at a time; None if the env cannot be copied.
    """

    def __init__(self, env: Any, policy: Policy | None = None, n_envs: int | None = None) -> None:
        recipe = policy.env_recipe if policy else None
        self._factory: Callable[[], Any] | None = None
        if isinstance(env, str) and recipe and recipe["id"] == env:
            env = functools.partial(zoo.make, recipe)
        elif isinstance(env, str):
            env = functools.partial(make_env, env)
        if callable(env):
            self._factory, env = env, env()
        if not (isinstance(env, gym.Env | gym.vector.VectorEnv) or is_vec_env(env)):
            raise ValueError(
                f"env is a {type(env).__name__}; pass a Gymnasium env, an id, a function that "
                "makes one, a vector env or an SB3 VecEnv"
            )
        self._recipe = recipe
        self.env = _raw(zoo.wrap(env, recipe), policy)
        if not isinstance(self.env, gym.Env):
            self._factory = None
        prefix = "single_" if isinstance(self.env, gym.vector.VectorEnv) else ""
        self.observation_space = getattr(self.env, f"{prefix}observation_space")
        self.action_space = getattr(self.env, f"{prefix}action_space")

        *wrappers, self.core = layers(self.env)
        light = (
            isinstance(self.env, gym.Env)
            and type(self.core).__module__.startswith(_LIGHT)
            and all(type(wrapper) in _PLAIN for wrapper in wrappers)
            and self.core.render_mode != "human"
        )
        self._native = light and hasattr(self.core, "vectorised")
        if light:
            self._factory = functools.partial(copy.deepcopy, self.env)
        usual = 8192 if self._native else 64 if light else 16
        self._n_envs = usual if n_envs is None else _checks.count("n_envs", n_envs)
        self.block = None if self._factory is None else 16 * self._n_envs

    def spec(self, spec: ReturnSpec | None) -> ReturnSpec:
        """The declared spec, or else the env's own."""
        return declared(spec) or ReturnSpec.for_env(self.env)

    @contextmanager
    def open(self, episodes: int) -> Iterator[drivers.Driver]:
        """A driver for that many episodes. Only envs made here are closed afterwards."""
        size = min(episodes, self._n_envs)
        if isinstance(self.env, gym.vector.VectorEnv):
            yield drivers.Vector(self.env)
        elif is_vec_env(self.env):
            yield drivers.Baselines(self.env)
        elif self._native:
            limits = [vars(layer).get("_max_episode_steps") for layer in layers(self.env)]
            yield drivers.Vector(
                self.core.vectorised(size, min(filter(None, limits), default=None))
            )
        elif self._factory is None:
            yield drivers.Pool([self.env])
        else:
            with ExitStack() as stack:
                made = (zoo.wrap(self._factory(), self._recipe) for _ in range(size))
                envs = [stack.enter_context(env) for env in made]
                if len({id(env.unwrapped) for env in envs}) < size:
                    raise ValueError("the factory returns one env again and again; pass that env")
                yield drivers.Pool(envs)


def is_vec_env(env: Any) -> bool:
    """Whether `env` is an SB3 VecEnv, found out without importing torch."""
    return any(kind.__name__ == "VecEnv" for kind in type(env).__mro__)


def _raw(env: Any, policy: Policy | None) -> Any:
    """Take off the wrappers whose work a policy does itself; refuse those that keep learning."""
    transparent = ["VecMonitor", "VecCheckNan", "VecTransposeImage", "VecNormalize"]
    transparent += ["VecFrameStack"] * bool(policy and policy.memory > 1)
    inner = env
    while type(inner).__name__ in transparent:
        name, wrapper, inner = type(inner).__name__, inner, inner.venv
        if name == "VecNormalize" and wrapper.norm_obs and policy and policy._lacks_statistics:
            raise ValueError(
                "the env normalises observations, but the policy holds no statistics; "
                "build it with from_sb3(model, vec_normalize=...)"
            )
        if name in ("VecNormalize", "VecFrameStack"):
            env = inner
    for layer in layers(env):
        name = type(layer).__name__
        running = name.startswith("Normalize") and getattr(layer, "update_running_mean", False)
        if running or name == "VecNormalize":
            raise ValueError(
                f"{name} makes each episode depend on earlier ones, which voids the guarantee; "
                "pass the raw env, and freeze any statistics inside the policy"
            )
    return env
