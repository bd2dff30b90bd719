"""Looking through wrappers and into the copies of a vector env, without importing torch."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import gymnasium as gym

T = TypeVar("T")
_ERRAND = "_safe_rl_errand"
_LIBRARIES = ("gymnasium.", "stable_baselines3.", "sb3_contrib.", "rl_zoo3.")


def is_a(thing: object, name: str) -> bool:
    """Whether `thing` is of the class with that name, or of a subclass."""
    return any(kind.__name__ == name for kind in type(thing).__mro__)


def is_vec_env(env: object) -> bool:
    """Whether `env` is an SB3 VecEnv."""
    return is_a(env, "VecEnv")


def unpatched(kind: type) -> type:
    """Importing rl-zoo swaps Gymnasium's TimeLimit for a subclass that ends episodes alike."""
    return kind.__mro__[1] if kind.__module__ == "rl_zoo3.gym_patches" else kind


def library_name(layer: object) -> str | None:
    """The name of the library's class whose behaviour `layer` has; None if it has its own.

    A subclass has its parent's behaviour unless it replaces a method other than `__init__`.
    """
    for kind in unpatched(type(layer)).__mro__:
        if kind.__module__.startswith(_LIBRARIES):
            return kind.__name__
        replaced = (name for name in vars(kind) if not name.startswith("__"))
        if any(name != "_abc_impl" and _inherited(layer, name) for name in replaced):
            break
    return None


def _inherited(layer: object, name: str) -> bool:
    parents = (kind for kind in type(layer).__mro__ if kind.__module__.startswith(_LIBRARIES))
    return any(name in vars(kind) for kind in parents)


def shell(env: Any) -> list[Any]:
    """The wrappers from the outside in, then the env or the vector env that they hold."""
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        return [env, *shell(env.env)]
    return [env, *shell(env.venv)] if "venv" in getattr(env, "__dict__", ()) else [env]


def layers(env: Any) -> list[Any]:
    """`shell`, followed into the first copy of a vector env that runs in this process."""
    *outer, core = shell(env)
    return [*outer, *shell(_copies(core)[0])]


def time_limit(stack: list[Any]) -> int | None:
    """The tightest time limit among some layers."""
    limits = [vars(layer).get("_max_episode_steps") for layer in stack[:-1]]
    if isinstance(stack[-1], gym.vector.VectorEnv):
        limits.append(getattr(stack[-1], "max_episode_steps", None))
    return min(filter(None, limits), default=None)


def _copies(core: Any) -> list[Any]:
    local = isinstance(core, gym.vector.SyncVectorEnv) or is_a(core, "DummyVecEnv")
    return list(core.envs) if local else [core]


def is_made_of_copies(env: Any) -> bool:
    """Whether it is a plain env or a vector of them, and not one that steps arrays of its own."""
    core = shell(env)[-1]
    return isinstance(_copies(core)[0], gym.Env) or has_workers(env)


def by_process(env: Any, function: Callable[..., T], *arguments: Any) -> list[T]:
    """`function(copies, number, *arguments)` in each process that runs copies of the env.

    `env` may also be a list of plain envs. One that is not made of copies is its own copy.
    """
    if isinstance(env, list):
        return [function(env, 0, *arguments)]
    core = shell(env)[-1]
    if not has_workers(env):
        return [function([env] if isinstance(env, gym.Env) else _copies(core), 0, *arguments)]
    errands = [functools.partial(_in_worker, function, n, *arguments) for n in range(core.num_envs)]
    if is_vec_env(core):
        for number, errand in enumerate(errands):
            core.set_attr(_ERRAND, errand, number)
        results = core.env_method(_ERRAND)
    else:
        core.set_attr(_ERRAND, errands)
        results = core.call(_ERRAND)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return list(results)


def has_workers(env: Any) -> bool:
    """Whether the copies of a vector env run in other processes."""
    core = shell(env)[-1]
    return isinstance(core, gym.vector.AsyncVectorEnv) or is_a(core, "SubprocVecEnv")


def _in_worker(function: Callable[..., Any], *arguments: Any) -> Any:
    # Both libraries' workers call an attribute of the env without passing the env, which may not
    # be picklable. So it is taken from the caller. An exception let loose would end the worker.
    try:
        env = sys._getframe(1).f_locals.get("env")
        if not isinstance(env, gym.Env):
            raise ValueError("this vector env's workers hide their envs; pass an id or a factory")
        return function([env], *arguments)
    except Exception as error:
        return error


def by_copy(env: Any, function: Callable[..., T], *arguments: Any) -> list[T]:
    """`function(copy, *arguments)` for each copy of the env, wherever it runs."""
    return [result for part in by_process(env, _map, function, arguments) for result in part]


def _map(copies: list[Any], _: int, function: Callable[..., T], arguments: Any) -> list[T]:
    return [function(copy, *arguments) for copy in copies]


def over_copies(env: Any) -> list[Any]:
    """The vector wrappers, which `by_copy` does not see."""
    return [] if isinstance(env, gym.Env | list) else shell(env)[:-1]
