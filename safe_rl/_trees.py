"""Observations are arrays, or dicts and tuples of them, with the batch axis first in each."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

Tree = Any
Batch: TypeAlias = np.ndarray | dict[str, Any] | tuple[Any, ...]
"""Observations as an array, or a dict or tuple of them, with the batch axis first."""
_COMMON_LEAVES = (np.ndarray, spaces.Box, spaces.Discrete)


def map(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `function` to matching leaves. None stays None; a space gives its own structure."""
    if isinstance(tree, _COMMON_LEAVES):
        return function(tree, *others)
    if tree is None:
        return None
    if isinstance(tree, dict | spaces.Dict):
        return {key: map(function, tree[key], *(o[key] for o in others)) for key in tree}
    if isinstance(tree, tuple | spaces.Tuple):
        return tuple(map(function, *parts) for parts in zip(tree, *others, strict=True))
    return function(tree, *others)


def leaves(tree: Tree, *others: Tree) -> list[Any]:
    """The leaves in order; with `others`, tuples of matching leaves."""
    found: list[Any] = []
    map(lambda *parts: found.append(parts if others else parts[0]), tree, *others)
    return found


def length(tree: Tree) -> int:
    """Return the number of rows in a batch."""
    return len(tree if isinstance(tree, np.ndarray) else leaves(tree)[0])


def take(tree: Tree, index: Any) -> Tree:
    """Index every leaf along the batch axis."""
    if isinstance(index, np.ndarray) and index.dtype.kind == "i":  # several times faster
        if isinstance(tree, np.ndarray):
            return tree.take(index, axis=0)
        return map(lambda leaf: leaf.take(index, axis=0), tree)
    return map(lambda leaf: leaf[index], tree)


def frozen(array: np.ndarray) -> np.ndarray:
    """Make an array that we own read-only."""
    array.flags.writeable = False
    return array


def to_state(tree: Tree) -> Any:
    """A form that JSON keeps apart: it would turn tuples into lists and keys into text."""
    if isinstance(tree, dict):
        return {"items": [[key, to_state(value)] for key, value in tree.items()]}
    return [to_state(part) for part in tree] if isinstance(tree, tuple) else tree


def from_state(state: Any) -> Tree:
    """The inverse of `to_state`."""
    if isinstance(state, dict):
        return {key: from_state(value) for key, value in state["items"]}
    return tuple(from_state(part) for part in state) if isinstance(state, list) else state
