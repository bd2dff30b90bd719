"""Looking through an env's wrappers, and into the copies of a vector env.

A *layer* is a wrapper or the env that it wraps. The *core* is the innermost layer. The core of a
vector env or VecEnv usually holds several *copies*, each with layers of its own, in this process or
in workers.

SB3's classes are recognised by their names, because importing SB3 would import torch.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import gymnasium as gym

T = TypeVar("T")
_LIBRARIES = ("gymnasium.", "stable_baselines3.", "sb3_contrib.", "rl_zoo3.")
_TASK_ATTRIBUTE = "_safe_rl_task"  # under which a function is sent to the env in a worker


def is_a(thing: object, name: str) -> bool:
    """Return whether the class of `thing`, or one of its base classes, has that name."""
    return any(cls.__name__ == name for cls in type(thing).__mro__)


def is_vec_env(env: object) -> bool:
    """Return whether `env` is an SB3 VecEnv."""
    return is_a(env, "VecEnv")


def unpatched(cls: type) -> type:
    """Return the original of a class that rl-zoo has patched, and any other class as it is.

    Importing rl-zoo swaps Gymnasium's TimeLimit for a subclass that ends episodes in the same way.
    """
    return cls.__mro__[1] if cls.__module__ == "rl_zoo3.gym_patches" else cls


def library_name(layer: object) -> str | None:
    """Return the name of the library class that `layer` behaves as, or None if there is none.

    A user's subclass behaves as its parent unless it overrides something other than a special
    method such as `__init__`.
    """
    for cls in unpatched(type(layer)).__mro__:
        if cls.__module__.startswith(_LIBRARIES):
            return cls.__name__
        # Python gives every subclass of an abstract class its own `_abc_impl`.
        defined = (name for name in vars(cls) if not name.startswith("__") and name != "_abc_impl")
        if any(_is_defined_by_a_library(layer, name) for name in defined):
            return None
    return None


def shell(env: Any) -> list[Any]:
    """Return the env's wrappers from the outside in, and last its core."""
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        return [env, *shell(env.env)]
    if "venv" in getattr(env, "__dict__", ()):
        return [env, *shell(env.venv)]
    return [env]


def layers(env: Any) -> list[Any]:
    """Return the env's wrappers, and then the layers of its first copy in this process.

    If the core holds no copies in this process, the result is that of `shell`.
    """
    *outer, core = shell(env)
    return [*outer, *shell(_local_copies(core)[0])]


def over_copies(env: Any) -> list[Any]:
    """Return the wrappers around a whole vector env or VecEnv, which `by_copy` does not see."""
    if isinstance(env, gym.Env | list):
        return []
    return shell(env)[:-1]


def time_limit(stack: list[Any]) -> int | None:
    """Return the tightest time limit in a list of layers from `shell`, or None if there is none."""
    *outer, core = stack
    limits = [vars(wrapper).get("_max_episode_steps") for wrapper in outer]
    if isinstance(core, gym.vector.VectorEnv):
        limits.append(getattr(core, "max_episode_steps", None))
    return min(filter(None, limits), default=None)


def has_workers(env: Any) -> bool:
    """Return whether the env's copies run in other processes."""
    core = shell(env)[-1]
    return isinstance(core, gym.vector.AsyncVectorEnv) or is_a(core, "SubprocVecEnv")


def is_made_of_copies(env: Any) -> bool:
    """Return whether the env is a plain env or a vector of those, and not one that steps arrays."""
    core = shell(env)[-1]
    return isinstance(_local_copies(core)[0], gym.Env) or has_workers(env)


def by_copy(env: Any, function: Callable[..., T], *arguments: Any) -> list[T]:
    """Call `function(copy, *arguments)` on each copy of the env, in whichever process it runs."""
    by_each_process = by_process(env, _on_each_copy, function, arguments)
    return [result for results in by_each_process for result in results]


def by_process(env: Any, function: Callable[..., T], *arguments: Any) -> list[T]:
    """Call `function(copies, process_number, *arguments)` in each process that runs copies.

    `env` may also be a list of plain envs. A plain env, or a vector env that steps arrays of its
    own, counts as its own single copy.
    """
    if isinstance(env, list):
        return [function(env, 0, *arguments)]
    core = shell(env)[-1]
    if not has_workers(env):
        copies = [env] if isinstance(env, gym.Env) else _local_copies(core)
        return [function(copies, 0, *arguments)]

    # Neither library can run a function in a worker, but both can set an attribute and call it.
    tasks = [
        functools.partial(_run_in_worker, function, number, *arguments)
        for number in range(core.num_envs)
    ]
    if is_vec_env(core):
        for number, task in enumerate(tasks):
            core.set_attr(_TASK_ATTRIBUTE, task, number)
        results = core.env_method(_TASK_ATTRIBUTE)
    else:
        core.set_attr(_TASK_ATTRIBUTE, tasks)
        results = core.call(_TASK_ATTRIBUTE)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return list(results)


def _run_in_worker(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function([env], *arguments)` on a worker's env. Return its result or its error."""
    # The worker calls this without passing its env, and the env may not be picklable. So the env is
    # taken from the local variables of the worker's loop.
    try:
        frame: Any = inspect.currentframe()
        env = frame.f_back.f_locals.get("env")
        if not isinstance(env, gym.Env):
            raise ValueError("this vector env's workers hide their envs; pass an id or a factory")
        return function([env], *arguments)
    except Exception as error:  # raising it would end the worker
        return error


def _on_each_copy(
    copies: list[Any], process_number: int, function: Callable[..., T], arguments: Any
) -> list[T]:
    return [function(copy, *arguments) for copy in copies]


def _local_copies(core: Any) -> list[Any]:
    """Return the copies that a core holds in this process, or else the core itself in a list."""
    holds_copies = isinstance(core, gym.vector.SyncVectorEnv) or is_a(core, "DummyVecEnv")
    return list(core.envs) if holds_copies else [core]


def _is_defined_by_a_library(layer: object, name: str) -> bool:
    """Return whether one of the library classes that `layer` derives from defines `name`."""
    parents = (cls for cls in type(layer).__mro__ if cls.__module__.startswith(_LIBRARIES))
    return any(name in vars(cls) for cls in parents)
