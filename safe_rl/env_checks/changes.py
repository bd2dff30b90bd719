"""Noticing that an env was changed between two collections, as a curriculum changes it.

Episodes from before such a change say nothing about a policy in the env as it now is. To notice
one, everything within reach of the env is summarised, and the summaries are compared.
"""

import dis
import functools
import pickle
import types
import zlib
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from safe_rl.env_checks import drawing, generators, reach, wrappers
from safe_rl.env_checks.reach import Path

Description = dict[Path, Hashable]
"""A small value or a checksum for each object within reach, under the path that leads to it."""

_SAMPLED_VALUES = 100_000  # of a larger array, spread evenly: a checksum of these takes under 1 ms


def describe(env: Any) -> Description:
    """Describe everything within reach of an env, in all of its copies.

    A path begins with the number of a copy, or with "wrappers" for those around a vector env.
    """
    description = _describe_roots(wrappers.over_copies(env), prefix=("wrappers",))
    for number, of_copy in enumerate(wrappers.by_copy(env, _describe_copy)):
        description |= {(number, *path): value for path, value in of_copy.items()}
    return description


def describe_function(function: Callable[[], Any]) -> Description:
    """Describe the variables that a factory of envs reads. Each path begins with "factory"."""
    return _describe_roots([function], prefix=("factory",))


def differing(before: Description, after: Description) -> set[Path]:
    """Return the paths at which two descriptions differ."""
    return {path for path, _ in before.items() ^ after.items()}


class Changes:
    """A `Changes` object tells the changes that are made to an env from those that play causes.

    Whatever has been seen to change during play, such as a position or a list of scores, is taken
    for the state of episodes. Everything else is taken for a setting.

    Args:
        look: A function that describes the env as it is now. Every method calls it once, and
            compares the result with that of the last call.
    """

    def __init__(self, look: Callable[[], Description]) -> None:
        self._look = look
        self._last = look()
        self._moved_by_play: set[Path] = set()

    def after_play(self) -> None:
        """Take whatever has changed since the last look for the state of episodes."""
        self._moved_by_play |= self._since_last_look()

    def forget(self) -> None:
        """Ignore whatever has changed since the last look."""
        self._since_last_look()

    def settings(self, *, count_all: bool = False) -> set[Path]:
        """Return the paths of the settings that have changed since the last look.

        Args:
            count_all: Whether to include the things that play is known to change too.
        """
        changed = self._since_last_look()
        if count_all:
            return changed
        return {path for path in changed if not self._is_moved_by_play(path)}

    def _is_moved_by_play(self, path: Path) -> bool:
        """Return whether play changes the object at `path`, or any object that holds it."""
        return any(path[:end] in self._moved_by_play for end in range(1, len(path) + 1))

    def _since_last_look(self) -> set[Path]:
        before = self._last
        self._last = self._look()
        return differing(before, self._last)


def summary(thing: Any) -> Hashable:
    """Return a small value that changes when `thing` does.

    It leaves out the parts that a walk visits, because each of those gets a summary of its own.
    """
    if isinstance(thing, str | bytes | int | float | np.generic | None):
        return repr(thing)  # as text, NaN equals itself
    if isinstance(thing, np.ndarray):
        sample = thing.flat[:: 1 + thing.size // _SAMPLED_VALUES]
        return thing.shape, _checksum(sample.tolist() if thing.dtype.hasobject else sample)
    if isinstance(thing, dict | list | tuple | set | frozenset | deque):
        return len(thing), _checksum(_unvisited_items(thing))
    if callable(thing) or generators.is_generator(thing) or getattr(thing, "__dict__", None):
        return getattr(thing, "__qualname__", type(thing).__name__)
    return _checksum(thing)  # an object of an extension, such as MuJoCo's model


def _unvisited_items(container: Any) -> list[Any] | None:
    """Return what a walk does not see of a container: a dict's keys, or a sample of its items."""
    is_visited = isinstance(container, dict | list | tuple) and len(container) <= reach.BREADTH
    if is_visited:
        return list(container) if isinstance(container, dict) else None
    items = list(container.items() if isinstance(container, dict) else container)
    return items[:: 1 + len(items) // reach.BREADTH]


def _checksum(thing: Any) -> int | None:
    """Return a checksum of the pickled object, or None if it cannot be pickled."""
    try:
        return zlib.crc32(pickle.dumps(thing))
    except Exception:  # what cannot be pickled raises errors of many kinds
        return None


def _describe_copy(env: Any) -> Description:
    return _describe_roots(wrappers.shell(env), prefix=())


def _describe_roots(roots: Sequence[Any], prefix: Path) -> Description:
    found = reach.walk(roots, parts_of=_relevant_parts)
    return {(*prefix, *path): summary(thing) for path, thing in found}


def _relevant_parts(thing: Any) -> dict[Hashable, Any]:
    """Return the references of `thing` that an env's behaviour can depend on.

    That leaves out the agent that trains in the env, its callbacks, what we put on the env, and
    what the env draws with. The last is None until the first frame, so None is left out too.
    """
    if wrappers.is_a(thing, "Daedalus") or wrappers.is_a(thing, "BaseCallback"):
        return {}
    if wrappers.is_a(thing, "PassiveEnvChecker"):  # it only notes which calls it has checked
        return {}
    parts = reach.parts(thing)
    if isinstance(thing, types.FunctionType):
        # A function that reads `self.steps` does not depend on a global variable named `steps`.
        unused = set(thing.__code__.co_names) - _global_names(thing.__code__)
        return {name: part for name, part in parts.items() if name not in unused}
    return {
        name: part
        for name, part in parts.items()
        if not (part is None or drawing.is_for_drawing(part) or str(name).startswith("_safe_rl"))
    }


@functools.lru_cache(maxsize=4096)  # disassembling is slow, and the size is arbitrary
def _global_names(code: types.CodeType) -> set[str]:
    """Return the names of the global variables that some code reads."""
    instructions = dis.get_instructions(code)
    return {each.argval for each in instructions if each.opname == "LOAD_GLOBAL"}
