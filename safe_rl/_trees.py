"""Functions on trees: arrays, or dicts and tuples of them, as batches of observations are.

The arrays are the tree's leaves, and each has the batch axis first. A Gymnasium space is a tree
too, whose leaves are the spaces that are neither a Dict nor a Tuple.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

Tree = Any
Batch: TypeAlias = np.ndarray | dict[str, Any] | tuple[Any, ...]
"""Observations as an array, or a dict or tuple of them, with the batch axis first."""

_COMMON_LEAVES = (np.ndarray, spaces.Box, spaces.Discrete)  # tested for first, for speed


def map(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Return `tree` with `function` applied to each leaf, and to the matching leaves of `others`.

    None stays None. A Dict space gives a dict, and a Tuple space a tuple.
    """
    if isinstance(tree, _COMMON_LEAVES):
        return function(tree, *others)
    if tree is None:
        return None
    if isinstance(tree, dict | spaces.Dict):
        return {key: map(function, tree[key], *(other[key] for other in others)) for key in tree}
    if isinstance(tree, tuple | spaces.Tuple):
        return tuple(map(function, *parts) for parts in zip(tree, *others, strict=True))
    return function(tree, *others)


def leaves(tree: Tree, *others: Tree) -> list[Any]:
    """Return the leaves of `tree` in order. With `others`, return tuples of matching leaves."""
    found: list[Any] = []
    map(lambda *matching: found.append(matching if others else matching[0]), tree, *others)
    return found


def from_leaves(structure: Tree, found: list[Any]) -> Tree:
    """Return the tree that has the structure of another, or of a space, and the given leaves."""
    remaining = iter(found)
    return map(lambda _: next(remaining), structure)


def length(tree: Tree) -> int:
    """Return the number of rows in a batch."""
    return len(tree if isinstance(tree, np.ndarray) else leaves(tree)[0])


def take(tree: Tree, index: Any) -> Tree:
    """Return `tree` with every leaf indexed along the batch axis."""
    if isinstance(index, np.ndarray) and index.dtype.kind == "i":
        # For an array of row numbers, NumPy's `take` is several times faster than indexing.
        if isinstance(tree, np.ndarray):
            return tree.take(index, axis=0)
        return map(lambda leaf: leaf.take(index, axis=0), tree)
    return map(lambda leaf: leaf[index], tree)


def frozen(array: np.ndarray) -> np.ndarray:
    """Make an array read-only, and return it. No copy is made, so the caller must own the array."""
    array.flags.writeable = False
    return array


def to_state(tree: Tree) -> Any:
    """Return a form of `tree` that survives JSON, which turns tuples to lists and keys to text."""
    if isinstance(tree, dict):
        return {"items": [[key, to_state(value)] for key, value in tree.items()]}
    if isinstance(tree, tuple):
        return [to_state(part) for part in tree]
    return tree


def from_state(state: Any) -> Tree:
    """Return the tree that `to_state` described."""
    if isinstance(state, dict):
        return {key: from_state(value) for key, value in state["items"]}
    if isinstance(state, list):
        return tuple(from_state(part) for part in state)
    return state
