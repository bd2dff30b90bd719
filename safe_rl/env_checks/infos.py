"""Reading the `infos` of Gymnasium's vector envs, with each copy's value as that copy gave it.

For each key, Gymnasium makes one array with the type of the first copy's value, and casts the other
copies' values to that type. So if one copy reports a cost of 0 as an integer, another copy's cost
of 0.5 becomes 0, and a constraint on the cost could pass falsely.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np

from safe_rl.env_checks import wrappers

_ADD_INFO = "_add_info"  # the method by which a vector env adds one copy's info to the others'
_NUMERIC_KINDS = "biuf"


@contextmanager
def without_casting(env: Any) -> Iterator[None]:
    """Within this context, the vector envs in `env` widen an array that cannot hold a value."""
    cores = _vector_envs_in(env)
    own_methods = [vars(core).get(_ADD_INFO) for core in cores]  # None if it is the class's
    for core in cores:
        vars(core)[_ADD_INFO] = functools.partial(_widen_and_add, getattr(core, _ADD_INFO))
    try:
        yield
    finally:
        for core, own_method in zip(cores, own_methods, strict=True):
            del vars(core)[_ADD_INFO]
            if own_method is not None:
                vars(core)[_ADD_INFO] = own_method


def of_copy(infos: Mapping[str, Any], index: int) -> dict[str, Any]:
    """Return the info of the copy `index`, out of a vector env's infos.

    Those hold an array under each key, and under `_key` flags for the copies that gave the key.
    """
    info = {}
    for key, values in infos.items():
        is_flags = isinstance(key, str) and key.startswith("_") and key[1:] in infos
        flags = infos.get(f"_{key}")
        if is_flags or (flags is not None and not flags[index]):
            continue
        if isinstance(values, Mapping):
            info[key] = of_copy(values, index)
        elif isinstance(values, np.ndarray | list | tuple) and len(values) > index:
            info[key] = values[index]
        else:
            info[key] = values
    return info


def _vector_envs_in(env: Any) -> list[gym.vector.VectorEnv]:
    """Return the vector env under the wrappers, and any that an adapter keeps as an attribute."""
    found = {}
    for layer in wrappers.shell(env):
        for thing in (layer, *vars(layer).values()):
            if isinstance(thing, gym.vector.VectorEnv):
                found[id(thing.unwrapped)] = thing.unwrapped
    return list(found.values())


def _widen_and_add(
    add_info: Callable[..., dict[str, Any]], infos: dict[str, Any], info: dict[str, Any], index: int
) -> dict[str, Any]:
    """Widen the arrays in `infos` to fit one copy's `info`, and then call Gymnasium's method."""
    for key, value in info.items():
        array = infos.get(key)
        if isinstance(array, np.ndarray) and not array.dtype.hasobject:
            infos[key] = _able_to_hold(array, value)
    return add_info(infos, info, index)


def _able_to_hold(array: np.ndarray, value: Any) -> np.ndarray:
    """Return the array in a type that can hold `value` as a row without changing that value."""
    if isinstance(value, int | float | np.generic | np.ndarray):
        value = np.asarray(value)
        both_numbers = array.dtype.kind in _NUMERIC_KINDS and value.dtype.kind in _NUMERIC_KINDS
        if value.shape == array.shape[1:] and (both_numbers or value.dtype == array.dtype):
            return array.astype(np.promote_types(array.dtype, value.dtype), copy=False)
    # Only an array of objects can hold rows that differ in shape, or in kind.
    rows = np.empty(len(array), dtype=object)
    for index, row in enumerate(array):
        rows[index] = row
    return rows
