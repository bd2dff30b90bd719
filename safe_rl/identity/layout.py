"""What an identity holds. It is a row of uint64 values, and stored files depend on every bit.

- The label: the log's own episode id, its row number, or a number derived from a collection's seed.
- The content: a hash of an imported episode's actions, rewards and probabilities.
- The source: the same for a whole table, and 0 for collected episodes. Its upper half hashes the
  contents whatever their order and labels, and its lowest bits are the flags below.
- The cells: a byte for each of a few raw columns, which agree whatever role a column was given.
  The action's comes first, then the reward's and three more. The last three bytes are the key, a
  hash of the column that best tells rows apart.
- The unit, only in a log that has one: a hash of the id of the user or group that the episode
  belongs to. It is never 0, which stands for no unit.

Collected episodes have no cells, nor have those of format version 1, whose source is odd.
"""

from collections.abc import Sequence

import numpy as np

from safe_rl._random import mix

LABEL, CONTENT, SOURCE, CELLS, UNIT = range(5)
ACTION, REWARD, KEY = 0, 1, 5  # bytes of the cells

NAMING = 0b111  # the bits of a source that say what its labels are
ROW_NUMBERS, NUMBERS, TEXT = 0b010, 0b100, 0b110
HAS_ACTIONS, KEY_IS_OBSERVED = 0b1000, 0b10000
FLAGS = 0b11111
FILE_BITS = 40  # in a folder without ids, a label is its row's number plus its file's shifted so


def position(identities: np.ndarray, purpose: int = 0) -> np.ndarray:
    """A permanent number in [0, 1) for each episode, unrelated to what happened in it.

    Row numbers may follow the outcomes, as in a sorted log, so each table scrambles its own anew.
    All the episodes of one unit get the same number.
    """
    keys, sources = mix(identities[:, LABEL]), identities[:, SOURCE]
    by_row = sources.astype(np.uint8) & NAMING == ROW_NUMBERS
    if by_row.any():
        keys += mix(sources >> np.uint64(32)) * by_row
    if (own_units := units(identities)) is not None:
        keys = np.where(own_units != 0, mix(own_units), keys)
    keys += np.uint64(purpose)
    return (mix(keys) >> np.uint64(11)) * 2.0**-53


def units(identities: np.ndarray) -> np.ndarray | None:
    """Return the hash of each episode's unit, or None if no episode has one."""
    if identities.shape[1] <= UNIT or not identities[:, UNIT].any():
        return None
    return identities[:, UNIT]


def digest(identities: np.ndarray) -> int:
    """A 64-bit hash of a set of episodes, whatever their order."""
    return int(mix(mix(identities[:, LABEL]) + identities[:, CONTENT]).sum())


def join(blocks: Sequence[np.ndarray]) -> np.ndarray:
    """Blocks of identities as one, of which some may lack the cells."""
    width = max(block.shape[1] for block in blocks)
    return np.concatenate(
        [b if b.shape[1] == width else np.pad(b, [(0, 0), (0, width - b.shape[1])]) for b in blocks]
    )
