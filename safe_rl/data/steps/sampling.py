"""Rows that stand for more than one episode: sampling weights and counts."""

import numpy as np

from safe_rl import _checks
from safe_rl._random import mix
from safe_rl.data.offsets import offsets_of, step_indices
from safe_rl.data.steps import column_names
from safe_rl.data.steps.cells import Steps
from safe_rl.data.steps.grouping import Grouping, per_episode
from safe_rl.identity.layout import FILE_BITS

# Room for the rounding in 1 / (1 − pdrop), where pdrop may have been stored as float32.
_WEIGHT_TOLERANCE = 1e-4


def weights(steps: Steps, episodes: Grouping, max_weight: float | None) -> np.ndarray | None:
    """Return each episode's sampling weight s, if the log kept episodes with chance 1/s."""
    role = "pdrop" if "pdrop" in steps.roles else "weight"
    if role not in steps.roles:
        if max_weight is not None:
            raise ValueError(
                "max_weight is given, but no column of sampling weights is named; name it with "
                "columns={'weight': ...} (--columns weight:NAME), or leave max_weight out"
            )
        return None
    if "unit" in steps.roles or steps.unit_hashes is not None:
        raise ValueError(
            "a log cannot have both a unit and a sampling weight, since no bound here allows for "
            "both; export every episode of the sampled units, and leave the weight out"
        )
    if max_weight is None:
        raise ValueError(
            "sampling weights need max_weight= (--max-weight): the largest weight that the "
            "sampling could have given any episode, whether or not such an episode was kept"
        )
    if _checks.finite("max_weight", max_weight) <= 0:
        raise ValueError(f"max_weight is {max_weight}; pass a positive number")
    by_row = _weights_by_row(steps, role)
    steps.refuse(
        role,
        by_row > max_weight * (1 + _WEIGHT_TOLERANCE),
        f"means a weight above max_weight={max_weight:g}; fix it, or raise max_weight",
    )
    return np.minimum(per_episode(steps, episodes, role, by_row), max_weight)


def _weights_by_row(steps: Steps, role: str) -> np.ndarray:
    """Return each row's weight, from weights or from the chances of being dropped or kept."""
    values = steps.numbers(role)
    name = steps.name_of(role)
    if role == "pdrop" or column_names.is_chance_of_dropping(name):
        wrong = (values < 0) | (values >= 1)
        steps.refuse(role, wrong, "is no chance of being dropped; it must lie in [0, 1)")
        return 1 / (1 - values)
    steps.refuse(role, values <= 0, "is not positive, as a sampling weight must be; fix it")
    if column_names.is_chance_of_keeping(name) and values.min() < 1:
        steps.refuse(role, values > 1, "is no chance of being kept; it must lie in (0, 1]")
        return 1 / values
    return values


def counts(steps: Steps, episodes: Grouping, max_rows: int) -> np.ndarray:
    """Return how many identical episodes each logged one stands for."""
    values = steps.numbers("count")
    wrong = (values < 0) | (values != np.floor(values)) | np.isinf(values)
    steps.refuse("count", wrong, "is not a whole number of episodes; fix it, or name it a weight")
    copies = per_episode(steps, episodes, "count", values)
    with np.errstate(over="ignore"):
        total_rows = copies @ episodes.lengths
    if total_rows > max_rows:
        raise ValueError(
            f"the counts in {steps.name_of('count')!r} make {total_rows:,.0f} rows, "
            f"past the limit of {max_rows:,} rows in memory; split the log into a folder of "
            "shards and use safe_rl.Shards, or raise max_rows"
        )
    if not total_rows:
        raise ValueError("every count is 0, so the log has no rows; check the export")
    return copies.astype(np.int64)


def repeated(steps: Steps, episodes: Grouping, copies: np.ndarray) -> tuple[Grouping, np.ndarray]:
    """Return the episodes with each repeated `copies` times, and each copy's original."""
    originals = np.repeat(np.arange(len(copies)), copies)
    lengths = episodes.lengths[originals]
    offsets = offsets_of(lengths)
    positions = np.repeat(episodes.offsets[originals], lengths) + step_indices(offsets)
    if "episode" in steps.roles:
        labels = _labels_from_ids(episodes.labels[originals], copies)
    else:
        labels = _labels_from_positions(episodes.labels[originals], steps.file_of(originals))
    grouping = Grouping(
        order=episodes.order[positions],
        offsets=offsets,
        episode_of_row=episodes.episode_of_row,
        labels=labels,
        label_is_hash=episodes.label_is_hash[originals],
        order_is_assumed=episodes.order_is_assumed,
    )
    return grouping, originals


def _labels_from_ids(ids: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """Return a label for each copy, in a log that has ids.

    The first copy keeps the id, by which a later export of the same row is recognised. The others'
    labels depend on the count. Otherwise every table with these ids would be split at the same
    copies, and a split that happened to favour the wins would favour them every time.
    """
    copy_number = step_indices(offsets_of(copies)).view(np.uint64)
    count = np.repeat(copies, copies).view(np.uint64)
    return np.where(copy_number == 0, ids, mix(mix(mix(ids) + count) + copy_number))


def _labels_from_positions(row_labels: np.ndarray, files: np.ndarray) -> np.ndarray:
    """Label each copy by the row that it would have if its file listed every copy."""
    file_starts = np.searchsorted(files, files)
    file_bits = row_labels[file_starts] >> np.uint64(FILE_BITS) << np.uint64(FILE_BITS)
    return file_bits + (np.arange(len(files)) - file_starts).view(np.uint64)
