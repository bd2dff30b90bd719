"""Walking through the objects that an env's attributes and code refer to.

An object is *within reach* if such a walk finds it. The walk follows attributes, the items of small
containers, classes, and the globals, defaults and closures that functions use. It cannot see into
native code or into other processes.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

Path = tuple[Hashable, ...]
"""The number of a root, followed by the name or index of each reference on the way to an object."""

# How far a walk goes: this many references from a root, and only into containers with at most this
# many items. Settings and generators lie near the top. What is deeper or longer is usually data,
# and would only cost time. The exact values are arbitrary.
DEPTH = 6
BREADTH = 200
# A walk yields these, but does not look inside them.
_LEAVES = (str, bytes, int, float, type(None), np.ndarray, np.generic, types.ModuleType)
_LIBRARIES = ("gymnasium.", "stable_baselines3.", "numpy", "torch", "builtins", "typing", "abc")


class Hidden:
    """This is the base class of objects that we put on an env, and that a walk must not enter."""


def walk(
    roots: Sequence[Any], parts_of: Callable[[Any], dict[Hashable, Any]] | None = None
) -> Iterator[tuple[Path, Any]]:
    """Yield everything within reach of the roots, nearest first, with the path that leads to it.

    The order is the same on every run, and the seeds that generators are given depend on it.

    Args:
        roots: The objects to start from.
        parts_of: A function that gives an object's references to follow. The default is `parts`.
    """
    parts_of = parts_of or parts
    level: list[tuple[Path, Any]] = [((number,), root) for number, root in enumerate(roots)]
    seen: dict[int, Any] = {}  # holding each object keeps its id from being used again
    for _ in range(DEPTH):
        next_level: list[tuple[Path, Any]] = []
        for path, thing in level:
            if isinstance(thing, _LEAVES):
                yield path, thing
            elif id(thing) not in seen:
                seen[id(thing)] = thing
                yield path, thing
                next_level += [((*path, name), part) for name, part in parts_of(thing).items()]
        level = next_level


def parts(thing: Any) -> dict[Hashable, Any]:
    """Return the objects that `thing` refers to directly, each under a name or a number."""
    match thing:
        case dict() | list() | tuple():
            if len(thing) > BREADTH:
                return {}
            return dict(enumerate(thing.values() if isinstance(thing, dict) else thing))
        case functools.partial():
            return dict(enumerate([thing.func, *thing.args, *thing.keywords.values()]))
        case types.FunctionType():
            return _parts_of_function(thing)
        case types.GeneratorType() if thing.gi_frame is not None:
            frame = thing.gi_frame
            used_globals = {name: frame.f_globals.get(name) for name in frame.f_code.co_names}
            return dict([*used_globals.items(), *frame.f_locals.items()])
        case types.MethodType() | types.BuiltinMethodType() | types.MethodWrapperType():
            return {"__self__": thing.__self__}
        case type():
            return {
                (cls.__name__, name): value
                for cls in own_classes(thing)
                for name, value in vars(cls).items()
            }
        case Hidden():
            return {}
    return {"__class__": type(thing), **getattr(thing, "__dict__", {})}


def own_classes(cls: type) -> list[type]:
    """Return a class and its ancestors, except those of Python and of the libraries we use."""
    # A class of an extension, such as Box2D's, may have no module.
    return [
        ancestor
        for ancestor in cls.__mro__
        if not str(getattr(ancestor, "__module__", "")).startswith(_LIBRARIES)
    ]


def _parts_of_function(function: types.FunctionType) -> dict[Hashable, Any]:
    """Return the globals that a function names, its default arguments and its closure."""
    found: dict[Hashable, Any] = {
        name: function.__globals__.get(name) for name in function.__code__.co_names
    }
    for number, default in enumerate(function.__defaults__ or ()):
        found["default", number] = default
    for number, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # the variable has no value yet
            found["closure", number] = cell.cell_contents
    return found
