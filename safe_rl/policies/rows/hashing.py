"""A hash of what a function is made of: its code, its model, and the values that it reads.

A pickle will not do for this. It holds a function by its name alone, and gives equal models other
bytes, since it keeps the padding in their arrays and the sharing among their strings.
"""

import contextlib
import hashlib
import pickle
import sys
import types
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

_HEX_DIGITS = 32  # 128 bits of SHA-256
_PICKLE_PROTOCOL = 4  # fixed, so that a newer Python's default does not change a hash
_SCALARS = (type(None), type(...), bool, int, float, complex, str)
_THIS_PROCESS = uuid.uuid4().hex
# What Python adds to a class by itself, some of it only once the class has been copied.
_BOOKKEEPING = (
    "__module__",
    "__dict__",
    "__weakref__",
    "__slotnames__",
    "__firstlineno__",
    "_abc_impl",
)


def content_hash(function: Any) -> str:
    """Return 32 hex digits, which are the same in any process for the same code and values.

    A part that cannot be looked into, such as a connection, equals only itself.
    """
    try:
        return _Hasher().of(function)
    except RecursionError:
        return _Hasher().of(_identity(function))


def hash_in_format_2(function: Any) -> str | None:
    """Return the hash by which files of format 2 name a function, or None if it has no pickle."""
    import cloudpickle
    import joblib

    refusals = (TypeError, AttributeError, pickle.PickleError)
    with contextlib.suppress(*refusals):
        return joblib.hash(function)
    with contextlib.suppress(*refusals):
        return joblib.hash(cloudpickle.dumps(function))
    return None


class _Hasher:
    """A `_Hasher` hashes each object once, however many others hold it."""

    def __init__(self) -> None:
        # By id, each hash with its object. Keeping the object stops Python from reusing its id.
        self._known: dict[int, tuple[str, Any]] = {}

    def of(self, thing: Any) -> str:
        if type(thing) in _SCALARS:
            return repr(thing)
        if id(thing) not in self._known:
            # An object that holds itself meets this stand-in. Stored hashes depend on its text.
            self._known[id(thing)] = ("what holds it", thing)
            self._known[id(thing)] = (self._hashed(thing), thing)
        return self._known[id(thing)][0]

    def _hashed(self, thing: Any) -> str:
        if isinstance(thing, bytes | bytearray):
            return hashlib.sha256(thing).hexdigest()[:_HEX_DIGITS]
        if isinstance(thing, set | frozenset):
            hashes = sorted(self.of(member) for member in thing)
        else:
            hashes = [self.of(part) for part in _parts(thing)]
        return self._hashed(ascii(hashes).encode())


def _parts(thing: Any) -> list[Any]:
    """Return the values that together decide what an object is."""
    if type(thing) in (list, tuple):
        return list(thing)
    if type(thing) is dict:
        return list(thing.items())
    if type(thing) in (np.ndarray, np.memmap):
        return _array_parts(thing)
    if isinstance(thing, types.MethodType):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, types.FunctionType):
        return _function_parts(thing)
    if isinstance(thing, types.CodeType):
        return [thing.co_code, thing.co_consts, thing.co_names]
    if isinstance(thing, types.ModuleType):
        return [thing.__name__]
    if isinstance(thing, staticmethod | classmethod):
        return [thing.__func__]
    if isinstance(thing, property):
        return [thing.fget]
    if isinstance(thing, type):
        return _class_parts(thing)
    return _instance_parts(thing)


def _array_parts(array: np.ndarray) -> list[Any]:
    if array.dtype.names:  # field by field, which leaves out the padding between them
        return [array[name] for name in array.dtype.names]
    values = array.tolist() if array.dtype.hasobject else array.tobytes()
    return [str(array.dtype), array.shape, values]


def _function_parts(function: types.FunctionType) -> list[Any]:
    """Return a function's code and closure, and the globals that the user's own code reads."""
    cells = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the variable has not been set
            cells.append(cell.cell_contents)
    parts = [function.__code__, function.__defaults__, function.__kwdefaults__, cells]
    if _is_installed(function.__module__):
        return parts
    names = sorted(set(_names(function.__code__)))
    read = [function.__globals__[name] for name in names if name in function.__globals__]
    for value in [*read, *cells]:  # such as `settings.LIMIT`, of a module of the user's
        if isinstance(value, types.ModuleType) and not _is_installed(value.__name__):
            read += [vars(value)[name] for name in names if name in vars(value)]
    return [*parts, read]


def _names(code: types.CodeType) -> Iterator[str]:
    """Yield the globals and attributes that some code names, in its inner functions too."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _class_parts(kind: type) -> list[Any]:
    """Return the name of a library's class, or the members of a user's."""
    if _is_installed(kind.__module__):
        return [kind.__module__, kind.__qualname__]
    members = {name: value for name, value in vars(kind).items() if name not in _BOOKKEEPING}
    return [kind.__name__, kind.__bases__, members]


def _instance_parts(thing: Any) -> list[Any]:
    """Return what pickle would rebuild the object from."""
    try:
        recipe = thing.__reduce_ex__(_PICKLE_PROTOCOL)
    except Exception:  # a class may refuse to be pickled in any way that it likes
        return [_identity(thing)]
    if isinstance(recipe, str):
        return [recipe, getattr(thing, "__wrapped__", None)]  # as a cached function has
    return [list(part) if isinstance(part, Iterator) else part for part in recipe]


def _identity(thing: Any) -> str:
    """Return a text that no other object has, in this process or in any other."""
    return f"{_THIS_PROCESS} {id(thing)}"


def _is_installed(module: str | None) -> bool:
    """Return whether a module is Python's own or a library's, and not the user's."""
    package = str(module).partition(".")[0]
    if package in (*sys.stdlib_module_names, "safe_rl"):
        return True
    file = getattr(sys.modules.get(package), "__file__", None)
    folders = Path(file or "").parts
    return package != "__main__" and ("site-packages" in folders or "dist-packages" in folders)
