"""Making the envs that the probe for state that outlives a reset plays in.

Wherever possible these are copies, so that the probe leaves the user's own objects as they were.
"""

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

# These wrappers only watch. Some write files, which must not show the probe's episodes.
_MONITORS = ("Monitor", "RecordEpisodeStatistics", "RecordVideo", "HumanRendering")
# An array or a container above these arbitrary sizes is taken for a data set, whose rows the copies
# only read. It is not copied deeply, since that would be slow.
_DATA_SET_BYTES = 8e6
_DATA_SET_ROWS = 1000


@dataclass(frozen=True)
class Specimen:
    """A `Specimen` gives the probe access to one kind of env.

    If both `env` and `make` are None, that kind of env cannot be probed.

    Attributes:
        env: An instance to play in if no copy of it works, or None if there is none at hand.
        make: A function that makes a fresh copy, or None if no copy can be made.
        closes_copies: Whether the copies must be closed, as those from the user's factory must.
            A deep copy must not be, because it may share a handle with the original.
    """

    env: Any
    make: Callable[[], Any] | None
    closes_copies: bool = False


_OUT_OF_REACH = Specimen(env=None, make=None)


def of_factory(factory: Callable[[], gym.Env]) -> Specimen:
    """Return the specimen of a function that makes envs."""
    return Specimen(env=None, make=factory, closes_copies=True)


def of_env(env: Any) -> list[Specimen]:
    """Return the specimen of an env object, or one for each kind of copy in a vector env."""
    if isinstance(env, gym.Env):
        return [_of_object(env)]
    # A user's wrapper around all the copies may keep state itself. And under a wrapper that changes
    # the spaces, such as VecFrameStack, the policy cannot play in a single copy.
    has_own_wrappers = any(wrappers.library_name(w) is None for w in wrappers.over_copies(env))
    changes_spaces = _spaces(env) != _spaces(wrappers.shell(env)[-1])
    if wrappers.has_workers(env):
        if changes_spaces:
            return [_OUT_OF_REACH]
        return [_of_worker(env, number) for number in _first_copy_of_each_kind(env)]
    if has_own_wrappers or changes_spaces or not wrappers.is_made_of_copies(env):
        return [_of_object(env)]
    copies = wrappers.by_copy(env, lambda one: one)
    return [_of_object(copies[number]) for number in _first_copy_of_each_kind(env)]


def without_monitors(env: Any) -> Any:
    """Return an env without those of its outermost wrappers that only watch."""
    while isinstance(env, gym.Wrapper) and wrappers.library_name(env) in _MONITORS:
        env = env.env
    return env


def _spaces(env: Any) -> tuple[gym.Space, gym.Space]:
    return env.observation_space, env.action_space


def _first_copy_of_each_kind(env: Any) -> list[int]:
    """Return the numbers of the copies whose layers have other classes than any earlier copy's."""
    kinds = wrappers.by_copy(env, _class_names)
    return [kinds.index(kind) for kind in dict.fromkeys(kinds)]


def _class_names(env: Any) -> tuple[str, ...]:
    return tuple(type(layer).__qualname__ for layer in wrappers.shell(env))


def _of_object(env: Any) -> Specimen:
    """Return the specimen of an env in this process, which is deep-copied if that is safe."""
    env = without_monitors(env)
    if _has_finaliser(env):
        return Specimen(env=env, make=None)
    return Specimen(env=env, make=functools.partial(_deep_copy, env))


def _has_finaliser(env: Any) -> bool:
    """Return whether the env has a `__del__`, by which a copy could free what the original uses."""
    plain_layers = (layer for layer in wrappers.layers(env) if isinstance(layer, gym.Env))
    return any(hasattr(layer, "__del__") for layer in plain_layers)


def _deep_copy(env: Any) -> Any:
    """Return a deep copy of an env that shares the rows of any data set with the original."""
    already_copied: dict[int, Any] = {}
    for _, thing in reach.walk(wrappers.layers(env)):
        if isinstance(thing, np.ndarray) and thing.nbytes > _DATA_SET_BYTES:
            already_copied[id(thing)] = thing
        elif isinstance(thing, list | tuple | dict | deque) and len(thing) > _DATA_SET_ROWS:
            already_copied[id(thing)] = copy.copy(thing)  # the env may take rows out of it
    return copy.deepcopy(env, already_copied)


def _of_worker(env: Any, number: int) -> Specimen:
    """Return the specimen of one worker's env: from its pickle, or else from what made it."""
    pickled = wrappers.by_process(env, _pickled, number)[number]
    if pickled is not None:
        return Specimen(env=None, make=functools.partial(pickle.loads, pickled))
    factories = getattr(wrappers.shell(env)[-1], "env_fns", None)
    return of_factory(factories[number]) if factories else _OUT_OF_REACH


def _pickled(copies: list[Any], process_number: int, wanted_number: int) -> bytes | None:
    """In the wanted worker, return its env pickled if that is safe. Otherwise return None."""
    import cloudpickle

    env = without_monitors(copies[0])
    if process_number != wanted_number or _has_finaliser(env):
        return None
    try:
        return cloudpickle.dumps(env)
    except Exception:  # what cannot be pickled raises errors of many kinds
        return None
