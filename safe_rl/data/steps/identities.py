"""The identities of imported episodes, from the cells as logged. See `identity.layout`."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from safe_rl import _trees, identity
from safe_rl._random import mix
from safe_rl.data.ragged import step_indices
from safe_rl.data.steps.cells import Steps, as_arrays
from safe_rl.data.steps.order import Grouping
from safe_rl.identity import layout

_SAMPLE = 1024  # episodes by which columns are ranked
_MOST_COLUMNS = 64  # of a wide array, that are looked at


def identify(
    steps: Steps, rows: Grouping, rewards: np.ndarray, probs: np.ndarray, columns: dict[str, Any]
) -> np.ndarray:
    """A row for each episode. `columns` holds the observations, as "obs", and what has no role.

    Each file is a source of its own, as it is when read alone, and none may repeat another.
    """
    actions = as_arrays(steps.logged_actions)
    identities = np.empty((len(rows.labels), 4), dtype=np.uint64)
    identities[:, layout.LABEL] = rows.labels
    identities[:, layout.CONTENT] = _contents(rows, rewards, probs, actions)
    raw = dict(_flat(columns)) | dict(_flat({"action": actions, "reward": rewards, "prob": probs}))
    files = steps.file_of(np.minimum.reduceat(rows.order, rows.offsets[:-1]))
    edges = np.flatnonzero(np.diff(files, prepend=-1, append=-1))
    for start, stop in itertools.pairwise(edges):
        offsets = rows.offsets[start : stop + 1]
        order, part = rows.order[offsets[0] : offsets[-1]], identities[start:stop]
        if "episode" not in steps.roles:
            flags = layout.ROW_NUMBERS
        else:
            flags = layout.TEXT if rows.hashed[start:stop].any() else layout.NUMBERS
        flags |= layout.HAS_ACTIONS * (actions is not None)
        _describe(part, raw, order, offsets - offsets[0], flags)
    if len(edges) > 2:
        names = np.array(list(steps.files))[files[edges[:-1]]].tolist()
        identity.check_files(dict(zip(names, np.split(identities, edges[1:-1]), strict=True)))
    return identities


def _contents(
    rows: Grouping, rewards: np.ndarray, probs: np.ndarray, actions: np.ndarray | None
) -> np.ndarray:
    columns, hashes = [rewards, probs], step_indices(rows.offsets).view(np.uint64)
    if actions is not None and actions.dtype.kind in "biuf":
        columns += list(actions.reshape(len(actions), -1).T)
    elif actions is not None:
        hashes = mix(hashes) + _hashed(actions)[rows.order]
    for column in columns:
        hashes = mix(hashes) + _single(column)[rows.order]
    return _totals(mix(hashes), rows.offsets)


def _hashed(texts: np.ndarray) -> np.ndarray:
    """pandas's hash of each cell, worked out once for each distinct one if they are few."""
    levels = np.unique(texts[:_SAMPLE])
    if texts.ndim == 1 and len(levels) <= _SAMPLE // 16:
        places = np.searchsorted(levels, texts).clip(max=len(levels) - 1)
        if (levels[places] == texts).all():
            return pd.util.hash_array(levels.astype(object))[places]
    repeats = 2 * len(levels) < min(len(texts), _SAMPLE)
    return pd.util.hash_array(texts.astype(object), categorize=repeats)


def _single(column: np.ndarray) -> np.ndarray:
    """The bits of each number as float32, which a round trip through text leaves as they are."""
    with np.errstate(over="ignore"):
        return (column.astype(np.float32) + np.float32(0)).view(np.uint32)


def _flat(columns: dict[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    for name, tree in columns.items():
        leaves = [leaf.reshape(len(leaf), -1).T[:_MOST_COLUMNS] for leaf in _trees.leaves(tree)]
        for index, column in enumerate(itertools.chain(*leaves)):
            yield f"{name}_{index}", column


def _describe(
    identities: np.ndarray,
    raw: dict[str, np.ndarray],
    order: np.ndarray,
    offsets: np.ndarray,
    flags: int,
) -> None:
    """Fill in the cells and the source of one file's episodes."""
    head = offsets[: _SAMPLE + 1]
    samples = {name: column[order[: head[-1]]] for name, column in raw.items()}
    hashes = {name: _by_episode(sample, head) for name, sample in samples.items()}
    telling = [name for name in raw if not _is_regular(samples[name], raw[name])]
    # Ranked coarsely, so that a few more rows leave the ranking as it was.
    variety = {name: round(np.log2(len(np.unique(hashes[name])))) for name in telling}
    ranked = sorted(telling, key=lambda name: (-variety[name], name[:4] != "obs_", name.lower()))
    key = ranked[0] if ranked else "reward_0"
    rest = [name for name in ranked if name not in (key, "action_0", "reward_0")][:3]
    kept = {layout.REWARD: "reward_0", layout.KEY: key} | dict(enumerate(rest, layout.REWARD + 1))
    if "action_0" in telling:
        kept[layout.ACTION] = "action_0"
    cells = np.zeros(len(identities), dtype=np.uint64)
    for byte, name in kept.items():
        bits = np.uint64(2**24 - 1 if byte == layout.KEY else 255)
        cells |= (_by_episode(raw[name].take(order), offsets) & bits) << np.uint64(8 * byte)
    identities[:, layout.CELLS] = cells
    contents, names = identities[:, layout.CONTENT], identities[:, layout.LABEL]
    if flags & layout.NAMING == layout.ROW_NUMBERS:
        names = names & np.uint64(2**layout.FILE_BITS - 1)
    whole = identity.digest(np.column_stack([names, contents + cells]))
    whole += sum(int(mix(column + mix(names[: len(column)])).sum()) for column in hashes.values())
    flags |= layout.KEY_IS_OBSERVED * key.startswith("obs_")
    counts = int(mix(contents).sum()) >> 32 << 32
    identities[:, layout.SOURCE] = counts | (whole % 2**32 & ~layout.FLAGS) | flags


def _by_episode(column: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """A hash of each episode's cells, whatever their order."""
    if column.dtype.kind in "mM":
        bits = column.astype(f"{column.dtype.kind}8[us]").view(np.uint64)
    elif column.dtype.kind not in "biuf":
        bits = _hashed(column if column.dtype.hasobject else column.astype(str, copy=False))
    elif abs(float(column[0])) < 2**24:
        bits = _single(column)
    else:  # ids and epoch times, which float32 would run together
        bits = column.astype(float).view(np.uint64)
    return mix(_totals(bits, offsets))


def _totals(bits: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    bits = bits.astype(np.uint64, copy=False)
    return bits if len(bits) < len(offsets) else np.add.reduceat(bits, offsets[:-1])


def _is_regular(sample: np.ndarray, column: np.ndarray) -> bool:
    """Whether a column counts or cycles, as it might in any other log."""
    if column.dtype.kind not in "iuf" or len(sample) < 8:
        return False
    with np.errstate(invalid="ignore", over="ignore"):
        changes = np.unique(np.diff(sample.astype(float)).round(9))
    if len(changes) <= 2:
        return bool(changes.any())
    return column.dtype.kind != "f" and int(column.max()) - int(column.min()) == len(column) - 1
