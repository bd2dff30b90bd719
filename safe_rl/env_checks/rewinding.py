"""Putting an env's counters back, for envs of which no fresh copy can be made.

Only numbers, text, small arrays and lists of plain data are put back, and only in the user's own
objects. To restore a handle, or the inside of a library's object, could corrupt it.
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
_ROWS = (*_SCALARS, tuple, list, dict, np.ndarray)
_LARGEST_ARRAY = 10_000  # values; a larger array is data, not a position in the data
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class Bookmark:
    """The plain values within reach of an env, on its class and in global variables too."""

    def __init__(self, env: Any) -> None:
        self._undo: list[Callable[[], object]] = []
        for thing in _own_objects(env):
            self._mark(thing)

    def rewind(self) -> None:
        """Put the values back."""
        for undo in self._undo:
            undo()

    def _mark(self, thing: Any) -> None:
        match thing:
            case np.ndarray():
                if thing.size <= _LARGEST_ARRAY and thing.flags.writeable and thing.flags.owndata:
                    self._undo.append(functools.partial(np.copyto, thing, thing.copy()))
            case list() | deque():
                if thing and all(isinstance(item, _ROWS) for item in thing):
                    self._undo.append(functools.partial(_refill, thing, list(thing)))
            case dict():
                self._mark_entries(thing, list(thing))
            case types.FunctionType():
                self._mark_entries(thing.__globals__, thing.__code__.co_names)
                for cell in thing.__closure__ or ():
                    with contextlib.suppress(ValueError):  # the variable has no value yet
                        self._mark_attribute(cell, "cell_contents", cell.cell_contents)
            case type():
                for kind in reach.own_classes(thing):
                    for name, value in vars(kind).items():
                        self._mark_attribute(kind, name, value)
            case _ if isinstance(getattr(thing, "__dict__", None), dict):
                self._mark_entries(vars(thing), list(vars(thing)))

    def _mark_entries(self, entries: MutableMapping[Any, Any], keys: Sequence[Any]) -> None:
        values = {key: entries[key] for key in keys if isinstance(entries.get(key), _SCALARS)}
        for key, value in values.items():
            self._undo.append(functools.partial(entries.__setitem__, key, value))

    def _mark_attribute(self, holder: Any, name: str, value: Any) -> None:
        def undo() -> None:
            if getattr(holder, name) is not value:  # some classes take no assignment at all
                setattr(holder, name, value)

        if isinstance(value, _SCALARS) and not name.startswith("__"):
            self._undo.append(undo)


def iterators(env: Any) -> dict[int, Any]:
    """The iterators that the user's own objects hold, by their id. None of them can be put back."""
    return {
        id(thing): thing
        for thing in _own_objects(env, with_parts=True)
        if isinstance(thing, Iterator) and not _is_for_writing(thing)
    }


def _is_for_writing(thing: Any) -> bool:
    return isinstance(thing, io.IOBase) and (thing.closed or thing.writable())


def _own_objects(env: Any, *, with_parts: bool = False) -> Iterator[Any]:
    """What can be reached without going through a library's object; `with_parts`, those too."""
    layers = wrappers.layers(env)
    packages = {_package(type(layer)) for layer in layers} - {"gymnasium", "stable_baselines3"}
    entered: set[reach.Path] = {()}
    for path, thing in reach.walk(layers):
        if path[:-1] not in entered:
            continue
        is_own = len(path) == 1 or _is_plain(thing) or _is_the_users(thing, packages)
        if is_own:
            entered.add(path)
        if is_own or with_parts:
            yield thing


def _is_plain(thing: Any) -> bool:
    containers = (dict, list, tuple, deque, np.ndarray, types.SimpleNamespace, functools.partial)
    methods = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
    return isinstance(thing, containers + methods)


def _is_the_users(thing: Any, packages: set[str]) -> bool:
    """Whether its code lies beside the env's own, or in a file that is not installed."""
    defined = thing if isinstance(thing, type | types.FunctionType) else type(thing)
    package = _package(defined)
    if package in packages or package == "__main__":
        return True
    file = getattr(sys.modules.get(package), "__file__", None)
    return file is not None and not file.startswith(_INSTALLED)


def _package(defined: Any) -> str:
    return str(getattr(defined, "__module__", "")).partition(".")[0]


def _refill(sequence: list[Any] | deque[Any], items: list[Any]) -> None:
    sequence.clear()
    sequence.extend(items)
