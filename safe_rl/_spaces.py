"""Gymnasium spaces as plain data, and the checks of values against them."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from safe_rl import _cells, _trees


def to_state(space: spaces.Space | None) -> Any:
    """Describe a space without pickling it."""
    match space:
        case None:
            return None
        case _cells.Rows():
            return ["Rows"]
        case spaces.Discrete():
            return ["Discrete", int(space.n), int(space.start)]
        case spaces.Box():
            return ["Box", space.low, space.high]
        case spaces.MultiDiscrete():
            return ["MultiDiscrete", space.nvec, space.start]
        case spaces.MultiBinary():
            return ["MultiBinary", space.n]
        case spaces.Tuple():
            return ["Tuple", [to_state(part) for part in space]]
        case spaces.Dict():
            return ["Dict", [[key, to_state(part)] for key, part in space.items()]]
    raise ValueError(f"{type(space).__name__} spaces are not supported; wrap the env to flatten it")


def from_state(state: Any) -> Any:
    """The inverse of `to_state`."""
    match state:
        case None:
            return None
        case ["Rows"]:
            return _cells.Rows()
        case ["Discrete", n, start]:
            return spaces.Discrete(n, start=start)
        case ["Box", low, high]:
            return spaces.Box(low, high, dtype=low.dtype)
        case ["MultiDiscrete", nvec, start]:
            return spaces.MultiDiscrete(nvec, start=start, dtype=nvec.dtype)
        case ["MultiBinary", n]:
            return spaces.MultiBinary(n)
        case ["Tuple", parts]:
            return spaces.Tuple([from_state(part) for part in parts])
        case ["Dict", items]:
            return spaces.Dict([(key, from_state(part)) for key, part in items])
    raise KeyError(state)


def check_action_space(space: spaces.Space) -> None:
    """Refuse the action spaces that no distribution here describes."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        if np.any(space.start != 0):
            raise ValueError(
                f"actions must be numbered from 0, unlike {one_line(space)}; "
                "shift them with gymnasium.wrappers.TransformAction"
            )
    elif not isinstance(space, spaces.MultiBinary) and not (
        isinstance(space, spaces.Box) and space.dtype is not None and space.dtype.kind == "f"
    ):
        raise ValueError(
            f"the action space {one_line(space)} is not supported; wrap the env to take "
            "Discrete, MultiDiscrete, MultiBinary or real-valued Box actions"
        )


def same_actions(a: spaces.Space, b: spaces.Space) -> bool:
    """Whether two action spaces are one, as far as a distribution over them can tell."""
    if isinstance(a, spaces.Box) and isinstance(b, spaces.Box):
        return (a.shape, grid(a)) == (b.shape, grid(b)) and np.array_equal(limits(a), limits(b))
    return a == b


def grid(box: spaces.Box) -> type[np.floating]:
    """The type that actions are rounded to: float32, unless the Box's own is coarser."""
    return np.float16 if box.dtype == np.float16 else np.float32


def limits(box: spaces.Box) -> np.ndarray:
    """The least and the greatest action on that grid, as float64 of shape (2, dimensions)."""
    most = np.finfo(grid(box)).max
    both = np.array([box.low.ravel(), box.high.ravel()], dtype=float)
    return np.minimum(np.maximum(both, -most), most).astype(grid(box)).astype(float)


def counts_from_zero(space: spaces.Space) -> bool:
    """Whether the space is the whole numbers from 0 up to some limit."""
    return isinstance(space, spaces.Discrete) and bool(space.start == 0)


def values(space: Any) -> int:
    """How many numbers a point of the space has. It must not be a Dict or a Tuple."""
    return math.prod(map(int, space.shape))


def choices(space: spaces.Space) -> int:
    """How many flags an action mask has: one for each option of each choice, and none for a Box."""
    if isinstance(space, spaces.Discrete):
        return int(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return sum(space.nvec.ravel().tolist())
    return 2 * values(space) if isinstance(space, spaces.MultiBinary) else 0


def forbidden(space: spaces.Space, actions: np.ndarray, masks: np.ndarray) -> bool:
    """Whether any action of a batch is ruled out by its row of `masks`."""
    if isinstance(space, spaces.Box):
        return False
    taken = actions.reshape(len(masks), values(space))
    sizes = space.nvec.ravel() if isinstance(space, spaces.MultiDiscrete) else [2] * values(space)
    flags = taken.astype(np.int64) + np.cumsum([0, *map(int, sizes[:-1])])
    return not np.take_along_axis(masks, flags, axis=1).all()


def layout(space: spaces.Space) -> Any:
    """What two observation spaces must share. A Box's limits and dtype are left out."""
    return _trees.map(lambda leaf: [*leaf.shape] if isinstance(leaf, spaces.Box) else leaf, space)


def batched(space: spaces.Space, observations: Any) -> tuple[_trees.Tree, bool]:
    """The observations as a batch of arrays, and whether they came as one."""
    is_array = isinstance(observations, np.ndarray) and observations.dtype.kind in "biuf"
    if is_array and observations.shape == space.shape:  # a server's usual call
        return observations[None], False
    if isinstance(space, _cells.Rows):
        return _cells.batched(observations)
    try:
        tree = _trees.map(lambda _, leaf: np.asarray(leaf), space, observations)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise ValueError(_misfit(space, "another structure")) from error
    pairs = _trees.leaves(space, tree)
    was_batch = pairs[0][1].ndim > len(pairs[0][0].shape)
    if not was_batch:
        tree, pairs = _trees.take(tree, None), [(part, leaf[None]) for part, leaf in pairs]
    for part, leaf in pairs:
        # An image may have its channels first or last.
        shapes = [part.shape, part.shape[1:] + part.shape[:1]][: 1 + (len(part.shape) == 3)]
        if leaf.shape[1:] not in shapes or leaf.dtype.kind not in "biuf":
            raise ValueError(_misfit(space, f"shape {leaf.shape} and type {leaf.dtype}"))
    return tree, was_batch


def _misfit(space: spaces.Space, found: str) -> str:
    return (
        f"the policy observes {one_line(space)}, but the observations have {found}; "
        "use a policy built for this env"
    )


def indices(values: np.ndarray, size: Any, name: str) -> np.ndarray:
    """`values` as integers in [0, size). NumPy alone would wrap negatives and cut fractions."""
    if values.dtype.kind in "biuf":
        with np.errstate(invalid="ignore"):
            whole = values.astype(np.int64, copy=False)
        wrong = (whole < 0) | (whole >= size)
        if values.dtype.kind == "f":
            wrong |= whole != values
        if not wrong.any():
            return whole
        values = values[wrong]
    raise ValueError(
        f"{name} {values.flat[0].item()!r} is outside the policy's space, which numbers {size} of "
        f"them from 0; use a policy built for these {name}s, or map labels to numbers"
    )


def nearest(values: np.ndarray, size: int) -> np.ndarray:
    """The integers in [0, size) that are nearest to the observations."""
    if not np.isfinite(values).all():
        raise ValueError("an observation is NaN or infinite; fix the env or the log")
    return np.rint(np.clip(values.astype(float), 0, size - 1)).astype(np.int64)


def one_line(space: Any) -> str:
    """A space's description, fit for an error message."""
    return " ".join(str(space).split())
