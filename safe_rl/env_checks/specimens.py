"""The envs that a probe plays in. Where it can be helped, they are not the user's own objects."""

import copy
import functools
import pickle
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from safe_rl.env_checks import reach, wrappers

# These only watch, and some write files, which a probe's episodes must stay out of.
_ONLOOKERS = ("Monitor", "RecordEpisodeStatistics", "RecordVideo", "HumanRendering")
# Anything larger is taken for a data set, whose rows the copies only read.
_SHARED_BYTES = 8e6
_SHARED_ROWS = 1000


@dataclass(frozen=True)
class Specimen:
    """One kind of env to probe.

    Attributes:
        env: An instance to play in, if no copy of it works; None if it is not in this process.
        make: Makes a fresh copy; None if none can be made.
        closes_copies: Whether those own what they hold. A deep copy may share a handle.
    """

    env: Any
    make: Callable[[], Any] | None
    closes_copies: bool = False


def of_factory(factory: Callable[[], gym.Env]) -> Specimen:
    """The specimen of a function that makes envs."""
    return Specimen(env=None, make=factory, closes_copies=True)


def of_env(env: Any) -> list[Specimen]:
    """The specimens of an env object, or of each kind of copy in a vector env or a VecEnv."""
    if isinstance(env, gym.Env):
        return [_of_object(env)]
    has_own_wrappers = None in map(wrappers.library_name, wrappers.over_copies(env))
    # Under a wrapper such as VecFrameStack, the policy cannot play in a single copy.
    changes_spaces = _spaces(env) != _spaces(wrappers.shell(env)[-1])
    if wrappers.has_workers(env):
        if changes_spaces:
            return [Specimen(env=None, make=None)]
    elif has_own_wrappers or changes_spaces or not wrappers.is_made_of_copies(env):
        return [_of_object(env)]
    kinds = wrappers.by_copy(env, _kind)
    firsts = [kinds.index(kind) for kind in dict.fromkeys(kinds)]
    if wrappers.has_workers(env):
        return [_of_worker(env, number) for number in firsts]
    copies = wrappers.by_copy(env, lambda one: one)
    return [_of_object(copies[number]) for number in firsts]


def without_onlookers(env: Any) -> Any:
    """An env, less those of its outermost wrappers that only watch."""
    while isinstance(env, gym.Wrapper) and wrappers.library_name(env) in _ONLOOKERS:
        env = env.env
    return env


def _spaces(env: Any) -> tuple[gym.Space, gym.Space]:
    return env.observation_space, env.action_space


def _kind(env: Any) -> tuple[str, ...]:
    return tuple(type(layer).__qualname__ for layer in wrappers.shell(env))


def _of_object(env: Any) -> Specimen:
    env = without_onlookers(env)
    if _has_finaliser(env):
        return Specimen(env=env, make=None)
    return Specimen(env=env, make=functools.partial(_deep_copy, env))


def _has_finaliser(env: Any) -> bool:
    """Whether a copy, once it is collected, could release what the original still uses."""
    plain_layers = (layer for layer in wrappers.layers(env) if isinstance(layer, gym.Env))
    return any(hasattr(layer, "__del__") for layer in plain_layers)


def _deep_copy(env: Any) -> Any:
    """A deep copy, which shares the rows of a data set, since to copy those would be slow."""
    ready: dict[int, Any] = {}
    for _, thing in reach.walk(wrappers.layers(env)):
        if isinstance(thing, np.ndarray) and thing.nbytes > _SHARED_BYTES:
            ready[id(thing)] = thing
        elif isinstance(thing, list | tuple | dict | deque) and len(thing) > _SHARED_ROWS:
            ready[id(thing)] = copy.copy(thing)
    return copy.deepcopy(env, ready)


def _of_worker(env: Any, number: int) -> Specimen:
    """Copies of what a worker holds, or else new envs from the function that made it."""
    if (pickled := wrappers.by_process(env, _pickled, number)[number]) is not None:
        return Specimen(env=None, make=functools.partial(pickle.loads, pickled))
    if functions := getattr(wrappers.shell(env)[-1], "env_fns", None):
        return of_factory(functions[number])
    return Specimen(env=None, make=None)


def _pickled(copies: list[Any], process: int, wanted: int) -> bytes | None:
    import cloudpickle

    env = without_onlookers(copies[0])
    if process != wanted or _has_finaliser(env):
        return None
    try:
        return cloudpickle.dumps(env)
    except Exception:  # what cannot be pickled raises errors of many kinds
        return None
