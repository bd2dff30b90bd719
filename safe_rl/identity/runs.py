"""A compact block of a ledger, for collected episodes.

One collection labels its episodes with consecutive numbers, and a collected episode is recognised
by its label alone. So a block with two columns, a first label and a count, stands for all those
episodes. A block of identities has at least three columns.
"""

import numpy as np

from safe_rl.identity.layout import LABEL, SOURCE

_FIRST, _COUNT = range(2)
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
    """Return any block of a ledger with one row of identities for each of its episodes."""
    if block.shape[1] != _RUN_COLUMNS:
        return block
    counts = block[:, _COUNT].astype(np.int64)
    places = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    identities = np.zeros((len(places), SOURCE + 1), dtype=np.uint64)
    identities[:, LABEL] = np.repeat(block[:, _FIRST], counts) + places.astype(np.uint64)
    return identities
