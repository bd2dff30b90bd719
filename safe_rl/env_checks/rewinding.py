"""Putting an env's counters back, for the probe of envs of which no fresh copy can be made.

Only numbers, text, small arrays and lists of plain data are put back, and only in the user's own
objects. Restoring a handle, or the inside of a library's object, could corrupt it.
"""

import contextlib
import functools
import io
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import numpy as np

from safe_rl.env_checks import reach, wrappers

_SCALARS = (int, float, str, np.generic)
_PLAIN_DATA = (*_SCALARS, tuple, list, dict, np.ndarray)
# An array with more values than this arbitrary number is taken for data, and not for a position.
_LARGEST_ARRAY = 10_000
_INSTALL_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class Bookmark:
    """A `Bookmark` saves the plain values within reach of an env, so that they can be put back.

    That includes values on the env's class and in the global variables that its code uses.
    """

    def __init__(self, env: Any) -> None:
        self._undo: list[Callable[[], object]] = []
        for thing in _own_objects(env):
            self._save(thing)

    def rewind(self) -> None:
        """Put every saved value back."""
        for undo in self._undo:
            undo()

    def _save(self, thing: Any) -> None:
        """Save the plain values that `thing` holds directly."""
        match thing:
            case np.ndarray():
                if thing.size <= _LARGEST_ARRAY and thing.flags.writeable and thing.flags.owndata:
                    self._undo.append(functools.partial(np.copyto, thing, thing.copy()))
            case list() | deque():
                if thing and all(isinstance(item, _PLAIN_DATA) for item in thing):
                    self._undo.append(functools.partial(_refill, thing, list(thing)))
            case dict():
                self._save_entries(thing, list(thing))
            case types.FunctionType():
                self._save_entries(thing.__globals__, thing.__code__.co_names)
                for cell in thing.__closure__ or ():
                    with contextlib.suppress(ValueError):  # the variable has no value yet
                        self._save_attribute(cell, "cell_contents", cell.cell_contents)
            case type():
                for cls in reach.own_classes(thing):
                    for name, value in vars(cls).items():
                        self._save_attribute(cls, name, value)
            case _ if isinstance(getattr(thing, "__dict__", None), dict):
                self._save_entries(vars(thing), list(vars(thing)))

    def _save_entries(self, entries: MutableMapping[Any, Any], keys: Sequence[Any]) -> None:
        """Save the entries under `keys` that are numbers or text."""
        values = {key: entries[key] for key in keys if isinstance(entries.get(key), _SCALARS)}
        for key, value in values.items():
            self._undo.append(functools.partial(entries.__setitem__, key, value))

    def _save_attribute(self, holder: Any, name: str, value: Any) -> None:
        """Save an attribute of a class or of a closure's cell, if it is a number or text."""

        def undo() -> None:
            if getattr(holder, name) is not value:  # some classes take no assignment at all
                setattr(holder, name, value)

        if isinstance(value, _SCALARS) and not name.startswith("__"):
            self._undo.append(undo)


def iterators(env: Any) -> dict[int, Any]:
    """Return the iterators that the user's own objects hold, by id. They cannot be put back."""
    return {
        id(thing): thing
        for thing in _own_objects(env, with_parts=True)
        if isinstance(thing, Iterator) and not _is_output_file(thing)
    }


def _is_output_file(thing: Any) -> bool:
    """Return whether `thing` is a file that is closed or written to, and so is no data set."""
    return isinstance(thing, io.IOBase) and (thing.closed or thing.writable())


def _own_objects(env: Any, *, with_parts: bool = False) -> Iterator[Any]:
    """Yield the user's own objects that can be reached without going through a library's object.

    Args:
        env: The env to start from.
        with_parts: Whether also to yield the libraries' objects that those hold directly.
    """
    layers = wrappers.layers(env)
    packages = {_package(type(layer)) for layer in layers} - {"gymnasium", "stable_baselines3"}
    entered: set[reach.Path] = {()}
    for path, thing in reach.walk(layers):
        if path[:-1] not in entered:
            continue
        is_a_layer = len(path) == 1
        is_own = is_a_layer or _only_holds_others(thing) or _is_the_users(thing, packages)
        if is_own:
            entered.add(path)
        if is_own or with_parts:
            yield thing


def _only_holds_others(thing: Any) -> bool:
    """Return whether `thing` is a plain container or a bound method, which is safe to enter."""
    containers = (dict, list, tuple, deque, np.ndarray, types.SimpleNamespace, functools.partial)
    methods = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
    return isinstance(thing, containers + methods)


def _is_the_users(thing: Any, env_packages: set[str]) -> bool:
    """Return whether the code of `thing` is in a package of the env, or is not installed."""
    definition = thing if isinstance(thing, type | types.FunctionType) else type(thing)
    package = _package(definition)
    if package in env_packages or package == "__main__":
        return True
    file = getattr(sys.modules.get(package), "__file__", None)
    return file is not None and not file.startswith(_INSTALL_FOLDERS)


def _package(definition: Any) -> str:
    """Return the top-level package in which a class or a function is defined."""
    return str(getattr(definition, "__module__", "")).partition(".")[0]


def _refill(sequence: list[Any] | deque[Any], items: list[Any]) -> None:
    sequence.clear()
    sequence.extend(items)
