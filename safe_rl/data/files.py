"""Writing episodes out as a table, and recognising such a table when it is read again."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from safe_rl import _cells, identity
from safe_rl.data.labelled import has_features
from safe_rl.data.ragged import Ragged
from safe_rl.data.steps import units
from safe_rl.storage import archive

# These columns hold facts that a user once had to declare, so that they need no declaring again.
CLIPPED_COLUMN = "clipped_action_scoring"  # `Episodes.clipped`, for real-valued actions
ESTIMATED_COLUMN = "action_prob_is_estimated"
UNIT_COLUMN = "episode_unit_hash"
WEIGHT_COLUMN = "episode_sampling_weight"
MAX_WEIGHT_COLUMN = "largest_sampling_weight"
START_COLUMN = "episode_start_as_number"
ROLE_COLUMNS = (UNIT_COLUMN, WEIGHT_COLUMN, MAX_WEIGHT_COLUMN, START_COLUMN)

# A collection's first id is a random number of 62 bits, which is below this once in 16,384 times.
# Ids that a person or a database counted up are far smaller.
_LEAST_COLLECTED_ID = 2**48


def to_frame(data: Ragged) -> pd.DataFrame:
    """Return a table that `read_episodes` turns back into these episodes, with the same ids."""
    labels = data.identities[:, identity.LABEL]
    features: Any = data.observations if has_features(data) else {}
    has_nested_observations = isinstance(data.observations, dict | tuple) and not features
    if has_nested_observations or identity.has_repeated_labels(labels):
        raise ValueError("nested observations and repeated ids do not fit a table; save a .zip")

    table: dict[str, Any] = {
        "episode": np.repeat(labels.view(np.int64), data.lengths),
        "step": data.steps,
    }
    if not features:
        table |= _flat_columns("obs", data.observations)
    table |= _flat_columns("action", data.actions)
    table["reward"] = data.rewards
    if data.has_densities:
        table["action_log_prob"] = data.log_probs
    else:
        table["action_prob"] = np.exp(data.log_probs)
    if data.all_log_probs is not None and data.actions.ndim == 1:
        table |= _flat_columns("action_prob", np.exp(data.all_log_probs))
    if data.masks is not None:
        table |= _flat_columns("action_mask", data.masks.astype(int))
    table["done"] = data.steps == np.repeat(data.lengths - 1, data.lengths)

    if data.has_densities and data.clipped:
        table[CLIPPED_COLUMN] = data.clipped
    for name, values in data.columns.items():
        table[name] = values if values.ndim == 1 else values.tolist()
    table |= features
    if data.estimated:
        table[ESTIMATED_COLUMN] = True
    return pd.DataFrame(table | _role_columns(data))


def to_flat_frame(data: Ragged) -> pd.DataFrame:
    """Return a table like `to_frame`'s that loses nothing, whatever the episodes hold.

    Nested observations become columns, and actions also get their labels. A user's column whose
    name is taken gets an underscore added.
    """
    is_nested = isinstance(data.observations, dict | tuple)
    bare = dataclasses.replace(
        data, columns={}, observations=None if is_nested else data.observations
    )
    frame = to_frame(bare)
    others = list(data.columns.items())
    if data.action_labels is not None:
        others.append(("action_label", _cells.text_array(data.action_labels)[data.actions]))
    if is_nested:
        others += _cells.named(data.observations).items()
    added: dict[str, np.ndarray] = {}
    taken = set(frame.columns)
    for name, cells in others:
        while _cells.fold(name) in taken:  # the reader ignores case
            name += "_"
        taken.add(_cells.fold(name))
        added[name] = cells
    return pd.concat([frame, pd.DataFrame(added)], axis=1)


def _flat_columns(stem: str, values: np.ndarray | None) -> dict[str, np.ndarray]:
    """Return an array as one column named `stem`, or as the columns `stem_0`, `stem_1`, ..."""
    if values is None:
        return {}
    if values.ndim == 1:
        return {stem: values}
    columns = values.reshape(len(values), -1).T
    return {f"{stem}_{index}": column for index, column in enumerate(columns)}


def _role_columns(data: Ragged) -> dict[str, Any]:
    """Return the columns that give each row its episode's unit, sampling weight and start time."""
    by_episode = {}
    unit_hashes = identity.units(data.identities)
    if unit_hashes is not None:
        by_episode[UNIT_COLUMN] = units.as_written(unit_hashes)
    if data.sampling_weights is not None:
        by_episode[WEIGHT_COLUMN] = data.sampling_weights
        by_episode[MAX_WEIGHT_COLUMN] = np.full(len(data), data.max_weight)
    # The reader will find again a time column that it found unaided. It would not find one that
    # the user had to name.
    time_was_named = "time" in data.roles.values() or not data.roles
    if data.start_times is not None and time_was_named:
        by_episode[START_COLUMN] = data.start_times
    return {name: np.repeat(values, data.lengths) for name, values in by_episode.items()}


def is_collected(frame: pd.DataFrame) -> bool:
    """Return whether `to_frame` wrote this table from one collection with real-valued actions.

    Such a table has our layout, and episode ids that count up from a large random number.
    """
    if list(frame.columns[:2]) != ["episode", "step"] or "action_log_prob" not in frame.columns:
        return False
    ids = pd.to_numeric(frame["episode"].unique(), errors="coerce")
    if ids.dtype.kind != "i" or not len(ids):
        return False
    return bool(ids.min() >= _LEAST_COLLECTED_ID and ids.max() - ids.min() == len(ids) - 1)


def write(frame: pd.DataFrame, path: Path) -> None:
    """Write a table atomically: as Parquet if the path's suffix says so, and otherwise as CSV."""
    with archive.atomic(path) as scratch:
        if path.suffix.lower() in (".parquet", ".pq"):
            frame.to_parquet(scratch, index=False)
        else:
            frame.to_csv(scratch, index=False, lineterminator="\n")
