"""Storing arrays of long texts without a pickle.

A column with long texts is held as an array of Python strings, which NumPy can only save by
pickling it. It is stored as a list of its distinct texts, and an array of positions in that list.
The keys "texts" and "places" are part of the file format.
"""

from typing import Any

import numpy as np

from safe_rl import _cells


def listed(state: Any) -> Any:
    """Return a state in which each array of Python strings is replaced by its stored form."""
    if isinstance(state, dict):
        return {key: listed(value) for key, value in state.items()}
    if isinstance(state, list):
        return [listed(value) for value in state]
    if isinstance(state, np.ndarray) and state.dtype.hasobject:
        texts, places = _cells.distinct(state.ravel())
        return {"texts": texts, "places": places.reshape(state.shape)}
    return state


def restored(state: Any) -> Any:
    """Return a state in which each stored form from `listed` is an array again."""
    if isinstance(state, dict) and "texts" in state:
        return np.array(state["texts"], dtype=object)[state["places"]]
    if isinstance(state, dict):
        return {key: restored(value) for key, value in state.items()}
    if isinstance(state, list):
        return [restored(value) for value in state]
    return state
