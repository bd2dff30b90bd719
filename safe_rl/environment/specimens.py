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

from safe_rl.environment import reach, wrappers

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
    has_own_wrappers = None in map(wrappers.library_name, wrappers.over_copies(env))
    is_one_piece = has_own_wrappers or not wrappers.is_made_of_copies(env)
    if is_one_piece and not wrappers.has_workers(env):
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


def _kind(env: Any) -> tuple[str, ...]:
    return tuple(type(layer).__qualname__ for layer in wrappers.shell(env))


def _of_object(env: Any) -> Specimen:
    env = without_onlookers(env)
    # When it is collected, a copy of such an object would release what the original still uses.
    if any(
        hasattr(layer, "__del__") for layer in wrappers.shell(env) if isinstance(layer, gym.Env)
    ):
        return Specimen(env=env, make=None)
    return Specimen(env=env, make=functools.partial(_deep_copy, env))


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
    if process != wanted or any(hasattr(layer, "__del__") for layer in wrappers.shell(env)):
        return None
    try:
        return cloudpickle.dumps(env)
    except Exception:  # what cannot be pickled raises errors of many kinds
        return None
