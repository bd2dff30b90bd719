"""The identities of imported episodes, by which a gate recognises those that it has tested.

`safe_rl.identity.layout` describes the four words of an identity. Stored records and files depend
on every bit of them, so no hash and no constant in this module may change.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from safe_rl import _trees, identity
from safe_rl._random import mix
from safe_rl.data.offsets import step_indices
from safe_rl.data.steps.cells import Steps, as_arrays
from safe_rl.data.steps.grouping import Grouping
from safe_rl.identity import layout

# These two were chosen to keep a long or a wide log quick to hash.
_SAMPLE = 1024  # the first episodes of a file, on which its columns are ranked
_MOST_COLUMNS = 64  # of an array with many columns, only the first ones are hashed
_LEAST_TO_SHOW_A_PATTERN = 8  # fewer rows may count or cycle by chance
_EXACT_IN_FLOAT32 = 2**24  # float32 holds every whole number below this
_ONE_BYTE = 2**8 - 1
_THREE_BYTES = 2**24 - 1
_OTHER_COLUMNS = layout.KEY - layout.REWARD - 1  # the bytes between the reward's and the key
_ACTION = "action_0"  # as `_single_columns` names it
_REWARD = "reward_0"


def identify(
    steps: Steps,
    episodes: Grouping,
    *,
    rewards: np.ndarray,
    probs: np.ndarray,
    columns: dict[str, Any],
) -> np.ndarray:
    """Return an identity for each episode, and refuse a file that repeats another's episodes.

    An episode gets the same identity whether its file is read alone or as part of a folder.

    Args:
        steps: The log's columns.
        episodes: The rows of each episode.
        rewards: Each row's reward.
        probs: Each row's probability, as logged.
        columns: The observations, under the name "obs", and the columns without a role.
    """
    actions = as_arrays(steps.logged_actions)
    identities = np.empty((len(episodes), 4), dtype=np.uint64)
    identities[:, layout.LABEL] = episodes.labels
    identities[:, layout.CONTENT] = _contents(episodes, actions, rewards=rewards, probs=probs)

    outcomes = {"action": actions, "reward": rewards, "prob": probs}
    raw = dict(_single_columns(columns)) | dict(_single_columns(outcomes))
    by_file = {}
    for name, start, stop in _episodes_by_file(steps, episodes):
        if "episode" not in steps.roles:
            flags = layout.ROW_NUMBERS
        elif episodes.label_is_hash[start:stop].any():
            flags = layout.TEXT
        else:
            flags = layout.NUMBERS
        if actions is not None:
            flags |= layout.HAS_ACTIONS
        offsets = episodes.offsets[start : stop + 1]
        by_file[name] = identities[start:stop]
        _fill_cells_and_source(
            by_file[name],
            raw,
            order=episodes.order[offsets[0] : offsets[-1]],
            offsets=offsets - offsets[0],
            flags=flags,
        )
    if len(by_file) > 1:
        identity.check_files(by_file)
    return identities


def _episodes_by_file(steps: Steps, episodes: Grouping) -> Iterator[tuple[str, int, int]]:
    """Yield each file's name, and the start and stop of the episodes that first appear in it."""
    names = list(steps.file_ends)
    if len(names) <= 1:
        yield "the log", 0, len(episodes)
        return
    files = steps.file_of(np.minimum.reduceat(episodes.order, episodes.offsets[:-1]))
    edges = np.flatnonzero(np.diff(files, prepend=-1, append=-1))
    for start, stop in itertools.pairwise(edges):
        yield names[files[start]], int(start), int(stop)


def _single_columns(columns: dict[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield one-dimensional columns, named `obs_0`, `obs_1` and so on even if there is only one."""
    for name, tree in columns.items():
        leaves = [leaf.reshape(len(leaf), -1).T[:_MOST_COLUMNS] for leaf in _trees.leaves(tree)]
        for index, column in enumerate(itertools.chain.from_iterable(leaves)):
            yield f"{name}_{index}", column


def _contents(
    episodes: Grouping, actions: np.ndarray | None, *, rewards: np.ndarray, probs: np.ndarray
) -> np.ndarray:
    """Return a hash of each episode's actions, rewards and probabilities, step by step."""
    hashes = step_indices(episodes.offsets).view(np.uint64)
    numeric_columns = [rewards, probs]
    if actions is not None and actions.dtype.kind in "biuf":
        numeric_columns += list(actions.reshape(len(actions), -1).T)
    elif actions is not None:
        hashes = mix(hashes) + _text_hashes(actions)[episodes.order]
    for column in numeric_columns:
        hashes = mix(hashes) + _float32_bits(column)[episodes.order]
    return _sums_by_episode(mix(hashes), episodes.offsets)


def _fill_cells_and_source(
    identities: np.ndarray,
    raw: dict[str, np.ndarray],
    *,
    order: np.ndarray,
    offsets: np.ndarray,
    flags: int,
) -> None:
    """Write the words `CELLS` and `SOURCE` into the identities of one file's episodes.

    Args:
        identities: Those of the file's episodes, with their labels and contents.
        raw: Every single column of the whole log.
        order: The file's rows, by episode and step.
        offsets: Where each of the file's episodes begins in `order`.
        flags: What the source says of the labels and the actions.
    """
    sample_offsets = offsets[: _SAMPLE + 1]
    sample_rows = order[: sample_offsets[-1]]
    sample_hashes = {}
    variety = {}
    for name, column in raw.items():
        sample = column[sample_rows]
        sample_hashes[name] = _hash_by_episode(sample, sample_offsets)
        if not _counts_or_cycles(sample, column):
            # The measure is coarse, so that a few more rows leave the ranking as it was.
            variety[name] = round(np.log2(len(np.unique(sample_hashes[name]))))

    column_at_byte = _choose_columns(variety)
    cells = np.zeros(len(identities), dtype=np.uint64)
    for byte, name in column_at_byte.items():
        mask = np.uint64(_THREE_BYTES if byte == layout.KEY else _ONE_BYTE)
        cells |= (_hash_by_episode(raw[name].take(order), offsets) & mask) << np.uint64(8 * byte)
    identities[:, layout.CELLS] = cells

    if column_at_byte[layout.KEY].startswith("obs_"):
        flags |= layout.KEY_IS_OBSERVED
    identities[:, layout.SOURCE] = _source(identities, sample_hashes, flags)


def _choose_columns(variety: dict[str, int]) -> dict[int, str]:
    """Return the column to hash into each byte of `CELLS`.

    Args:
        variety: For each column that may tell episodes apart, log₂ of its distinct values.
    """

    def rank(name: str) -> tuple[int, bool, str]:
        return -variety[name], not name.startswith("obs_"), name.lower()

    ranked = sorted(variety, key=rank)
    key = ranked[0] if ranked else _REWARD
    others = [name for name in ranked if name not in (key, _ACTION, _REWARD)][:_OTHER_COLUMNS]
    column_at_byte = {layout.REWARD: _REWARD, layout.KEY: key}
    column_at_byte.update(enumerate(others, start=layout.REWARD + 1))
    if _ACTION in variety:
        column_at_byte[layout.ACTION] = _ACTION
    return column_at_byte


def _source(identities: np.ndarray, sample_hashes: dict[str, np.ndarray], flags: int) -> int:
    """Return the word `SOURCE` of a file.

    Its upper half hashes the contents alone. Its lower half hashes all that is known of the file,
    and ends with the flags.
    """
    contents = identities[:, layout.CONTENT]
    labels = identities[:, layout.LABEL]
    if flags & layout.NAMING == layout.ROW_NUMBERS:
        labels = labels & np.uint64(2**layout.FILE_BITS - 1)  # without the file's number
    everything = identity.digest(np.column_stack([labels, contents + identities[:, layout.CELLS]]))
    for hashes in sample_hashes.values():
        everything += int(mix(hashes + mix(labels[: len(hashes)])).sum())

    upper_half = int(mix(contents).sum()) >> 32 << 32
    lower_half = (everything % 2**32) & ~layout.FLAGS
    return upper_half | lower_half | flags


def _counts_or_cycles(sample: np.ndarray, column: np.ndarray) -> bool:
    """Return whether a column counts or cycles, so that any other log might have the same one."""
    if column.dtype.kind not in "iuf" or len(sample) < _LEAST_TO_SHOW_A_PATTERN:
        return False
    with np.errstate(invalid="ignore", over="ignore"):
        differences = np.unique(np.diff(sample.astype(float)).round(9))
    if len(differences) <= 2:  # a counter has one, and a cycle has a second where it starts again
        return bool(differences.any())
    # Row numbers that were shuffled still span exactly as many values as there are rows.
    return column.dtype.kind != "f" and int(column.max()) - int(column.min()) == len(column) - 1


def _hash_by_episode(column: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return a hash of each episode's cells, whatever their order."""
    if column.dtype.kind in "mM":
        bits = column.astype(f"{column.dtype.kind}8[us]").view(np.uint64)
    elif column.dtype.kind not in "biuf":
        bits = _text_hashes(column if column.dtype.hasobject else column.astype(str, copy=False))
    elif abs(float(column[0])) < _EXACT_IN_FLOAT32:
        bits = _float32_bits(column)
    else:  # ids and epoch times, which float32 would run together
        bits = column.astype(float).view(np.uint64)
    return mix(_sums_by_episode(bits, offsets))


def _sums_by_episode(bits: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    bits = bits.astype(np.uint64, copy=False)
    has_one_row_each = len(bits) == len(offsets) - 1
    return bits if has_one_row_each else np.add.reduceat(bits, offsets[:-1])


def _float32_bits(column: np.ndarray) -> np.ndarray:
    """Return the bits of each number as float32, which a round trip through text leaves alone."""
    with np.errstate(over="ignore"):
        rounded = column.astype(np.float32) + np.float32(0)  # adding 0 turns −0.0 into 0.0
    return rounded.view(np.uint32)


def _text_hashes(texts: np.ndarray) -> np.ndarray:
    """Return pandas's hash of each cell. The paths below differ only in their speed."""
    levels = np.unique(texts[:_SAMPLE])
    if texts.ndim == 1 and len(levels) <= _SAMPLE // 16:
        codes = np.searchsorted(levels, texts).clip(max=len(levels) - 1)
        if (levels[codes] == texts).all():
            return pd.util.hash_array(levels.astype(object))[codes]
    mostly_repeats = 2 * len(levels) < min(len(texts), _SAMPLE)
    return pd.util.hash_array(texts.astype(object), categorize=mostly_repeats)
