"""Storing the arrays of Python strings that hold long texts, which NumPy would have to pickle."""

from typing import Any

import numpy as np

from safe_rl import _cells


def listed(state: Any) -> Any:
    """Store each array of Python strings as its distinct texts and each cell's place."""
    if isinstance(state, dict):
        return {key: listed(value) for key, value in state.items()}
    if isinstance(state, list):
        return [listed(value) for value in state]
    if isinstance(state, np.ndarray) and state.dtype.hasobject:
        texts, places = _cells.distinct(state.ravel())
        return {"texts": texts, "places": places.reshape(state.shape)}
    return state


def restored(state: Any) -> Any:
    """The inverse of `listed`."""
    if isinstance(state, dict) and "texts" in state:
        return np.array(state["texts"], dtype=object)[state["places"]]
    if isinstance(state, dict):
        return {key: restored(value) for key, value in state.items()}
    if isinstance(state, list):
        return [restored(value) for value in state]
    return state
