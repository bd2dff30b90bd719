"""Noticing that an env was changed between two collections, as a curriculum changes it."""

import dis
import functools
import pickle
import types
import zlib
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from safe_rl.env_checks import generators, reach, wrappers
from safe_rl.env_checks.reach import Path

Description = dict[Path, Hashable]

_SAMPLED_VALUES = 100_000  # of a larger array, spread evenly: a checksum of these takes under 1 ms


def describe(env: Any) -> Description:
    """A value or a checksum for each thing within reach of an env, in all of its copies."""
    description = _describe_roots(wrappers.over_copies(env), within=("wrappers",))
    for number, of_copy in enumerate(wrappers.by_copy(env, _describe_copy)):
        description |= {(number, *path): summary for path, summary in of_copy.items()}
    return description


def differing(before: Description, after: Description) -> set[Path]:
    """The paths at which two descriptions differ."""
    return {path for path, _ in before.items() ^ after.items()}


class Changes:
    """Tells the changes that are made to an env from those that come of playing in it.

    Whatever has been seen to change during play, such as a position or a list of scores, is taken
    for the state of episodes. Everything else is taken for a setting.
    """

    def __init__(self, look: Callable[[], Description]) -> None:
        self._look = look
        self._last = look()
        self._moved_by_play: set[Path] = set()

    def after_play(self) -> None:
        """Put whatever has changed since the last look down to play."""
        self._moved_by_play |= self._since_last_look()

    def forget(self) -> None:
        """Overlook whatever has changed since the last look."""
        self._since_last_look()

    def settings(self, *, count_all: bool = False) -> set[Path]:
        """The settings that changed since the last look; with `count_all`, whatever changed."""
        changed = self._since_last_look()
        if count_all:
            return changed
        return {path for path in changed if not self._is_moved_by_play(path)}

    def _is_moved_by_play(self, path: Path) -> bool:
        return any(path[:end] in self._moved_by_play for end in range(1, len(path) + 1))

    def _since_last_look(self) -> set[Path]:
        before = self._last
        self._last = self._look()
        return differing(before, self._last)


def describe_function(function: Callable[[], Any]) -> Description:
    """The same as `describe`, for the variables that a factory of envs reads."""
    return _describe_roots([function], within=("factory",))


def _describe_copy(env: Any) -> Description:
    return _describe_roots(wrappers.shell(env), within=())


def _describe_roots(roots: Sequence[Any], within: Path) -> Description:
    return {(*within, *path): summary(thing) for path, thing in reach.walk(roots, _parts)}


def _parts(thing: Any) -> dict[Hashable, Any]:
    """What an env can depend on: not the agent that trains in it, nor what we have put on it."""
    if wrappers.is_a(thing, "Daedalus") or wrappers.is_a(thing, "BaseCallback"):
        return {}
    parts = reach.parts(thing)
    if isinstance(thing, types.FunctionType):
        # A function that reads `self.steps` does not depend on a global variable named `steps`.
        unused = set(thing.__code__.co_names) - _global_names(thing.__code__)
        return {name: part for name, part in parts.items() if name not in unused}
    return {name: part for name, part in parts.items() if not str(name).startswith("_safe_rl")}


@functools.lru_cache(maxsize=4096)
def _global_names(code: types.CodeType) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}


def summary(thing: Any) -> Hashable:
    """A small value that changes when the thing does, apart from the parts that a walk visits."""
    if isinstance(thing, str | bytes | int | float | np.generic | None):
        return repr(thing)  # NaN then equals itself
    if isinstance(thing, np.ndarray):
        sample = thing.flat[:: 1 + thing.size // _SAMPLED_VALUES]
        return thing.shape, _checksum(sample.tolist() if thing.dtype.hasobject else sample)
    if isinstance(thing, dict | list | tuple | set | frozenset | deque):
        items = list(thing.items() if isinstance(thing, dict) else thing)
        if isinstance(thing, dict | list | tuple) and len(items) <= reach.BREADTH:
            return len(items), _checksum(list(thing) if isinstance(thing, dict) else None)
        return len(items), _checksum(items[:: 1 + len(items) // reach.BREADTH])
    if callable(thing) or generators.is_generator(thing) or getattr(thing, "__dict__", None):
        return getattr(thing, "__qualname__", type(thing).__name__)
    return _checksum(thing)  # an object of an extension, such as MuJoCo's model


def _checksum(thing: Any) -> int | None:
    try:
        return zlib.crc32(pickle.dumps(thing))
    except Exception:  # what cannot be pickled raises errors of many kinds
        return None
