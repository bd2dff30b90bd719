"""Gymnasium spaces as plain data, their sizes, and the checks of values against them."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from safe_rl import _cells, _trees

# A Box's limit counts as absent from here on. Envs often write the largest float32, about 3.4e38,
# in place of infinity. Any number between that and a real limit would do.
UNBOUNDED = 1e30


def to_state(space: spaces.Space | None) -> Any:
    """Return a description of a space in lists and arrays, which needs no pickle."""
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
    """Return the space that `to_state` described."""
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
    """Refuse an action space that none of this package's distributions describes."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        if np.any(space.start != 0):
            raise ValueError(
                f"actions must be numbered from 0, unlike {one_line(space)}; "
                "shift them with gymnasium.wrappers.TransformAction"
            )
        return
    is_real = isinstance(space, spaces.Box) and space.dtype is not None and space.dtype.kind == "f"
    if not (is_real or isinstance(space, spaces.MultiBinary)):
        raise ValueError(
            f"the action space {one_line(space)} is not supported; wrap the env to take "
            "Discrete, MultiDiscrete, MultiBinary or real-valued Box actions"
        )


def same_actions(first: spaces.Space, second: spaces.Space) -> bool:
    """Return whether two action spaces are equal, as far as a distribution over them can tell."""
    if isinstance(first, spaces.Box) and isinstance(second, spaces.Box):
        return (
            first.shape == second.shape
            and action_dtype(first) == action_dtype(second)
            and np.array_equal(action_limits(first), action_limits(second))
        )
    return first == second


def action_dtype(box: spaces.Box) -> type[np.floating]:
    """Return the type that actions are rounded to: float32, unless the Box's own is coarser."""
    return np.float16 if box.dtype == np.float16 else np.float32


def action_limits(box: spaces.Box) -> np.ndarray:
    """Return the least and the greatest rounded action, as float64 of shape (2, dimensions)."""
    dtype = action_dtype(box)
    largest = np.finfo(dtype).max
    limits = np.array([box.low.ravel(), box.high.ravel()], dtype=float)
    return np.minimum(np.maximum(limits, -largest), largest).astype(dtype).astype(float)


def centre_and_radius(box: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """Return the middle and half-width of each flattened dimension; 0 and 1 if it has no limits."""
    low = box.low.ravel().astype(float)
    high = box.high.ravel().astype(float)
    is_bounded = (low > -UNBOUNDED) & (high < UNBOUNDED) & (low < high)
    low = np.where(is_bounded, low, -1)
    high = np.where(is_bounded, high, 1)
    return (low + high) / 2, (high - low) / 2


def counts_from_zero(space: spaces.Space) -> bool:
    """Return whether the space is the whole numbers from 0 up to some limit."""
    return isinstance(space, spaces.Discrete) and bool(space.start == 0)


def values(space: Any) -> int:
    """Return how many numbers a point of the space has. The space must not be a Dict or a Tuple."""
    return math.prod(map(int, space.shape))


def choices(space: spaces.Space) -> int:
    """Return how many flags an action mask has: one for each option of each choice; 0 for a Box."""
    if isinstance(space, spaces.Discrete):
        return int(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return sum(space.nvec.ravel().tolist())
    if isinstance(space, spaces.MultiBinary):
        return 2 * values(space)
    return 0


def forbidden(space: spaces.Space, actions: np.ndarray, masks: np.ndarray) -> bool:
    """Return whether any action of a batch is ruled out by its row of `masks`."""
    if isinstance(space, spaces.Box):
        return False
    taken = actions.reshape(len(masks), values(space))
    # The last choice's size is never read, so the 2 of a MultiBinary does for a Discrete as well.
    sizes = space.nvec.ravel() if isinstance(space, spaces.MultiDiscrete) else [2] * values(space)
    first_flags = np.cumsum([0, *map(int, sizes[:-1])])
    return not np.take_along_axis(masks, taken.astype(np.int64) + first_flags, axis=1).all()


def layout(space: spaces.Space) -> Any:
    """Return what two observation spaces must share. Of a Box that is its shape alone."""
    return _trees.map(lambda leaf: [*leaf.shape] if isinstance(leaf, spaces.Box) else leaf, space)


def batched(space: spaces.Space, observations: Any) -> tuple[_trees.Tree, bool]:
    """Return one observation or many as a batch of arrays, and whether they came as a batch."""
    is_array = isinstance(observations, np.ndarray) and observations.dtype.kind in "biuf"
    if is_array and observations.shape == space.shape:  # a server's usual call
        return observations[None], False
    if isinstance(space, _cells.Rows):
        return _cells.batched(observations)
    try:
        batch = _trees.map(lambda _, leaf: np.asarray(leaf), space, observations)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise _misfit(space, "another structure") from error
    pairs = _trees.leaves(space, batch)
    first_part, first_leaf = pairs[0]
    was_batch = first_leaf.ndim > len(first_part.shape)
    if not was_batch:
        batch = _trees.take(batch, None)
        pairs = [(part, leaf[None]) for part, leaf in pairs]
    for part, leaf in pairs:
        if not _shape_fits(leaf.shape[1:], part.shape) or leaf.dtype.kind not in "biuf":
            raise _misfit(space, f"shape {leaf.shape} and type {leaf.dtype}")
    return batch, was_batch


def _shape_fits(shape: tuple[int, ...], expected: tuple[int, ...]) -> bool:
    """Return whether a shape is the expected one, or that of such an image with channels last."""
    return shape == expected or (len(expected) == 3 and shape == expected[1:] + expected[:1])


def _misfit(space: spaces.Space, found: str) -> ValueError:
    return ValueError(
        f"the policy observes {one_line(space)}, but the observations have {found}; "
        "use a policy built for this env"
    )


def indices(values: np.ndarray, size: Any, name: str) -> np.ndarray:
    """Return `values` as integers in [0, size), or refuse them as a `name`, such as "action".

    NumPy's indexing alone would wrap negative values round, and a cast would cut fractions off.
    """
    if values.dtype.kind in "biuf":
        with np.errstate(invalid="ignore"):
            whole = values.astype(np.int64, copy=False)
        is_wrong = (whole < 0) | (whole >= size)
        if values.dtype.kind == "f":
            is_wrong |= whole != values
        if not is_wrong.any():
            return whole
        values = values[is_wrong]
    raise ValueError(
        f"{name} {values.flat[0].item()!r} is outside the policy's space, which numbers {size} of "
        f"them from 0; use a policy built for these {name}s, or map labels to numbers"
    )


def nearest(values: np.ndarray, size: int) -> np.ndarray:
    """Return the integers in [0, size) that are nearest to some observations."""
    if not np.isfinite(values).all():
        raise ValueError("an observation is NaN or infinite; fix the env or the log")
    return np.rint(np.clip(values.astype(float), 0, size - 1)).astype(np.int64)


def one_line(space: Any) -> str:
    """Return the text of a space, or of anything else, on one line for an error message."""
    return " ".join(str(space).split())
