"""A compact form of a ledger's block, for collected episodes.

One collection labels its episodes with consecutive numbers, and a collected episode is recognised
by its label alone. So a *run*, a first label and a count, can stand for all those episodes. A block
of runs has two columns, which tells it from a block of identities with its three or more.
"""

import numpy as np

from safe_rl.identity.layout import LABEL, SOURCE, of_collected

_FIRST_LABEL, _COUNT = range(2)
_RUN_COLUMNS = 2


def as_runs(block: np.ndarray) -> np.ndarray:
    """Return a block of collected episodes as runs of consecutive labels."""
    if block.shape[1] == _RUN_COLUMNS:
        return block
    if block[:, SOURCE].any():
        raise ValueError("only collected episodes can be kept as runs of labels")
    labels = block[:, LABEL]
    begins_a_run = np.ones(len(labels), dtype=bool)
    begins_a_run[1:] = labels[1:] != labels[:-1] + np.uint64(1)
    starts = np.flatnonzero(begins_a_run)
    counts = np.diff(starts, append=len(labels))
    return np.column_stack([labels[starts], counts.astype(np.uint64)])


def as_identities(block: np.ndarray) -> np.ndarray:
    """Return a block of either form as identities, with one row for each episode."""
    if block.shape[1] != _RUN_COLUMNS:
        return block
    counts = block[:, _COUNT].astype(np.int64)
    index_in_run = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    first_labels = np.repeat(block[:, _FIRST_LABEL], counts)
    return of_collected(first_labels + index_in_run.astype(np.uint64))
