"""Episodes written out as a table, and the signs by which such a table is known again."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from safe_rl import identity
from safe_rl.data.labelled import has_features
from safe_rl.data.ragged import Ragged
from safe_rl.data.steps import units
from safe_rl.storage import archive

CLIPPED_COLUMN = "clipped_action_scoring"  # holds `Episodes.clipped`, for real-valued actions
ESTIMATED_COLUMN = "action_prob_is_estimated"
# These hold what `columns=` and `max_weight=` once named, so that a reader need not be told again.
UNIT_COLUMN = "episode_unit_hash"
WEIGHT_COLUMN = "episode_sampling_weight"
MAX_WEIGHT_COLUMN = "largest_sampling_weight"
START_COLUMN = "episode_start_as_number"
ROLE_COLUMNS = (UNIT_COLUMN, WEIGHT_COLUMN, MAX_WEIGHT_COLUMN, START_COLUMN)


def to_frame(data: Ragged) -> pd.DataFrame:
    """The table that `read_episodes` turns back into these episodes, with their identities."""
    labels = data.identities[:, identity.LABEL]
    features: Any = data.observations if has_features(data) else {}
    if (
        isinstance(data.observations, dict | tuple) and not features
    ) or identity.has_repeated_labels(labels):
        raise ValueError("nested observations and repeated ids do not fit a table; save a .zip")
    table = {"episode": np.repeat(labels.view(np.int64), data.lengths), "step": data.steps}

    def spread(stem: str, values: np.ndarray | None) -> None:
        if values is not None and values.ndim == 1:
            table[stem] = values
        elif values is not None:
            table.update(
                {f"{stem}_{i}": x for i, x in enumerate(values.reshape(len(values), -1).T)}
            )

    spread("obs", None if features else data.observations)
    spread("action", data.actions)
    spread("reward", data.rewards)
    if data.has_densities:
        spread("action_log_prob", data.log_probs)
    else:
        spread("action_prob", np.exp(data.log_probs))
    if data.all_log_probs is not None and data.actions.ndim == 1:
        spread("action_prob", np.exp(data.all_log_probs))
    spread("action_mask", None if data.masks is None else data.masks.astype(int))
    spread("done", data.steps == np.repeat(data.lengths - 1, data.lengths))
    scoring = {CLIPPED_COLUMN: data.clipped} if data.has_densities and data.clipped else {}
    kept = {name: x if x.ndim == 1 else x.tolist() for name, x in data.columns.items()}
    estimated = {ESTIMATED_COLUMN: True} if data.estimated else {}
    return pd.DataFrame(table | scoring | kept | features | estimated | _role_columns(data))


def _role_columns(data: Ragged) -> dict[str, Any]:
    """The columns that give each row its episode's unit, sampling weight and start."""
    by_episode = {}
    if (unit_hashes := identity.units(data.identities)) is not None:
        by_episode[UNIT_COLUMN] = units.as_written(unit_hashes)
    if data.sampling_weights is not None:
        by_episode[WEIGHT_COLUMN] = data.sampling_weights
        by_episode[MAX_WEIGHT_COLUMN] = np.full(len(data), data.max_weight)
    # A time that was found by itself will be found again. One that had to be named would not.
    was_named = "time" in data.roles.values() or not data.roles
    if data.start_times is not None and was_named:
        by_episode[START_COLUMN] = data.start_times
    return {name: np.repeat(values, data.lengths) for name, values in by_episode.items()}


def is_collected(frame: pd.DataFrame) -> bool:
    """Whether a table is one collection's: in our layout, with ids that count up from a hash."""
    if list(frame.columns[:2]) != ["episode", "step"] or "action_log_prob" not in frame.columns:
        return False
    ids = pd.to_numeric(frame["episode"].unique(), errors="coerce")
    if ids.dtype.kind != "i" or not len(ids):
        return False
    return bool(ids.min() >= 2**48 and ids.max() - ids.min() == len(ids) - 1)


def write(frame: pd.DataFrame, path: Path) -> None:
    """Write a `.csv` or `.parquet` file atomically."""
    with archive.atomic(path) as scratch:
        if path.suffix.lower() in (".parquet", ".pq"):
            frame.to_parquet(scratch, index=False)
        else:
            frame.to_csv(scratch, index=False, lineterminator="\n")
