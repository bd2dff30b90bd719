"""What an episode's identity holds. It is a row of uint64 values.

Stored files depend on every bit of this layout, so none of it may change. The columns are:

`LABEL`
    The log's own id of the episode, or else its row number. For a collected episode, it is the
    episode's number plus a random number that follows from the collection's seed.
`CONTENT`
    A hash of an imported episode's actions, rewards and probabilities. It is 0 if collected.
`SOURCE`
    A hash of the whole table that the episode was read from. It is 0 if collected. The upper 32
    bits hash the table's contents regardless of their order and labels. The lowest five bits are
    the flags that are defined below.
`CELLS`
    Short hashes of a few of the table's raw columns, which stay the same whatever role a column
    was given. Byte 0 is the action's, byte 1 the reward's, and bytes 2 to 4 those of other columns.
    Bytes 5 to 7 are the *key*: a longer hash of the column that best tells the rows apart.
`UNIT`
    A hash of the id of the user or group that the episode belongs to. The column exists only in a
    log with units. The hash is never 0, since 0 stands for no unit.

Collected episodes without units have only the first three columns. So do episodes that were stored
in format version 1, whose source is an odd number.
`data.steps.identities` computes the hashes of a table.
"""

from collections.abc import Sequence

import numpy as np

from safe_rl._random import mix

LABEL, CONTENT, SOURCE, CELLS, UNIT = range(5)

# Where the hashes lie in `CELLS`, in bytes from the lowest.
ACTION = 0
REWARD = 1
KEY = 5

# The flags in `SOURCE`.
FLAGS = 0b11111  # all of them
NAMING = 0b111  # the bits that say what the labels are, with one of the next three values
ROW_NUMBERS = 0b010  # the table has no ids
NUMBERS = 0b100  # its ids are numbers
TEXT = 0b110  # its ids are text, and the labels are their hashes
HAS_ACTIONS = 0b1000  # the table has a column of actions
KEY_IS_OBSERVED = 0b10000  # the key is a hash of a part of the observation

# In a folder without ids, a label is the row's number plus the file's number shifted by this.
FILE_BITS = 40


def of_collected(labels: np.ndarray, unit_hashes: np.ndarray | None = None) -> np.ndarray:
    """Return the identities of collected episodes, which hold only their labels and any units."""
    last_column = SOURCE if unit_hashes is None else UNIT
    identities = np.zeros((len(labels), last_column + 1), dtype=np.uint64)
    identities[:, LABEL] = labels
    if unit_hashes is not None:
        identities[:, UNIT] = unit_hashes
    return identities


def position(identities: np.ndarray, purpose: int = 0) -> np.ndarray:
    """Return a permanent number in [0, 1) for each episode, unrelated to what happened in it.

    Splits and shuffles are made by these numbers. All the episodes of a unit get the same number.

    Args:
        identities: The episodes' identities.
        purpose: Each value gives numbers that are unrelated to those of any other value.
    """
    keys = mix(identities[:, LABEL])
    sources = identities[:, SOURCE]
    # Row numbers may follow the outcomes, as in a sorted log. So each table scrambles its row
    # numbers in a way of its own.
    has_row_number = (sources.astype(np.uint8) & NAMING) == ROW_NUMBERS
    if has_row_number.any():
        keys += mix(sources >> np.uint64(32)) * has_row_number
    unit_hashes = units(identities)
    if unit_hashes is not None:
        keys = np.where(unit_hashes != 0, mix(unit_hashes), keys)
    keys += np.uint64(purpose)
    return (mix(keys) >> np.uint64(11)) * 2.0**-53  # the top 53 bits, as many as a float holds


def units(identities: np.ndarray) -> np.ndarray | None:
    """Return the hash of each episode's unit, or None if no episode has one."""
    if identities.shape[1] <= UNIT or not identities[:, UNIT].any():
        return None
    return identities[:, UNIT]


def digest(identities: np.ndarray) -> int:
    """Return a 64-bit hash of a set of episodes, which does not depend on their order."""
    return int(mix(mix(identities[:, LABEL]) + identities[:, CONTENT]).sum())


def join(blocks: Sequence[np.ndarray]) -> np.ndarray:
    """Stack arrays of identities, with zeros for the columns that some of them lack."""
    width = max(block.shape[1] for block in blocks)
    padded = [
        block if block.shape[1] == width else np.pad(block, [(0, 0), (0, width - block.shape[1])])
        for block in blocks
    ]
    return np.concatenate(padded)
