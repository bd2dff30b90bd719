"""A compact form of a ledger's block, for collected episodes.

One collection labels its episodes with consecutive numbers, and a collected episode is recognised
by its label alone. So a *run*, a first label and a count, can stand for all those episodes. A block
of runs has two columns, which tells it from a block of identities with its three or more.
"""

import numpy as np

from safe_rl.identity.layout import LABEL, SOURCE, of_collected, units

_FIRST_LABEL, _COUNT = range(2)
_RUN_COLUMNS = 2


def as_runs(block: np.ndarray) -> np.ndarray:
    """Return a block of collected episodes as runs of consecutive labels.

    A block that holds more than labels, such as units or a table's cells, is returned as it is.
    """
    if block.shape[1] == _RUN_COLUMNS or block[:, SOURCE].any() or units(block) is not None:
        return block
    labels = block[:, LABEL]
    begins_a_run = np.ones(len(labels), dtype=bool)
    begins_a_run[1:] = labels[1:] != labels[:-1] + np.uint64(1)
    starts = np.flatnonzero(begins_a_run)
    counts = np.diff(starts, append=len(labels))
    return np.column_stack([labels[starts], counts.astype(np.uint64)])


def extended(ledger: tuple[np.ndarray, ...], block: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return a ledger with one more block.

    Blocks of one form are joined until their sizes at least halve, so that few exist and few are
    copied.
    """
    block = as_runs(block)
    others = [each for each in ledger if each.shape[1] != block.shape[1]]
    alike = [each for each in ledger if each.shape[1] == block.shape[1]]
    while alike and len(alike[-1]) < 2 * len(block):
        block = np.concatenate([alike.pop(), block])
    return (*others, *alike, block)


def of_tables(ledger: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
    """Return the blocks of a ledger that are not runs."""
    return tuple(block for block in ledger if block.shape[1] != _RUN_COLUMNS)


def as_identities(block: np.ndarray) -> np.ndarray:
    """Return a block of either form as identities, with one row for each episode."""
    if block.shape[1] != _RUN_COLUMNS:
        return block
    counts = block[:, _COUNT].astype(np.int64)
    index_in_run = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    first_labels = np.repeat(block[:, _FIRST_LABEL], counts)
    return of_collected(first_labels + index_in_run.astype(np.uint64))
