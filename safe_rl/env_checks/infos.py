"""The `infos` of Gymnasium's vector envs, with each copy's value as the copy gave it.

Gymnasium makes one array for each key, of the type of the first copy's value, and casts the other
copies' values to that type. After one copy's integer 0, another's cost of 0.5 becomes 0.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np

from safe_rl.env_checks import wrappers

_GATHER = "_add_info"  # the method by which a vector env adds one copy's info to the others'
_NUMBERS = "biuf"


@contextmanager
def uncast(env: Any) -> Iterator[None]:
    """For a while, make the vector envs in `env` widen an array that cannot hold a copy's value."""
    cores = _vector_envs_in(env)
    replaced = [vars(core).get(_GATHER) for core in cores]
    for core in cores:
        vars(core)[_GATHER] = functools.partial(_widen_and_gather, getattr(core, _GATHER))
    try:
        yield
    finally:
        for core, own in zip(cores, replaced, strict=True):
            del vars(core)[_GATHER]
            if own is not None:
                vars(core)[_GATHER] = own


def of_copy(infos: Mapping[str, Any], index: int) -> dict[str, Any]:
    """One copy's info, out of a vector env's, in which `_key` flags the copies that gave `key`."""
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
    """The vector env under the wrappers, and any that an adapter keeps as an attribute."""
    found = {}
    for layer in wrappers.shell(env):
        for thing in (layer, *vars(layer).values()):
            if isinstance(thing, gym.vector.VectorEnv):
                found[id(thing.unwrapped)] = thing.unwrapped
    return list(found.values())


def _widen_and_gather(
    gather: Callable[..., dict[str, Any]], infos: dict[str, Any], info: dict[str, Any], index: int
) -> dict[str, Any]:
    for key, value in info.items():
        array = infos.get(key)
        if isinstance(array, np.ndarray) and not array.dtype.hasobject:
            infos[key] = _able_to_hold(array, value)
    return gather(infos, info, index)


def _able_to_hold(array: np.ndarray, value: Any) -> np.ndarray:
    """The array, of a type and shape in which `value` can be a row without being changed."""
    if isinstance(value, int | float | np.generic | np.ndarray):
        value = np.asarray(value)
        both_numbers = array.dtype.kind in _NUMBERS and value.dtype.kind in _NUMBERS
        if value.shape == array.shape[1:] and (both_numbers or value.dtype == array.dtype):
            return array.astype(np.promote_types(array.dtype, value.dtype), copy=False)
    rows = np.empty(len(array), dtype=object)
    for index, row in enumerate(array):
        rows[index] = row
    return rows
