"""Deciding whether two tables hold the same episodes.

Ids alone cannot tell. Two days' logs may both count their episodes from 0, and one log may come
back with other ids or with none. So the rows of the two tables are paired in each plausible way: by
label, by position and by key. The tables hold the same episodes if the pairs agree far more often
than chance would explain.

In doubt, the tables count as the same. That mistake only refuses a test, while the opposite mistake
would count evidence twice. `layout` defines the labels, contents, cells and keys.
"""

import math
from collections.abc import Hashable, Iterator
from functools import cached_property

import numpy as np
from scipy.special import pdtr, rel_entr

from safe_rl._random import mix
from safe_rl.identity import layout
from safe_rl.identity.layout import ACTION, CELLS, CONTENT, KEY, LABEL, REWARD, SOURCE

# All the thresholds in this module are tuned choices. Each trades missing a changed copy of a log
# against taking two different logs for one.

# Agreement is no accident if unrelated tables would show it with less than this chance.
_CHANCE_FOR_EQUAL_LABELS = 1e-4  # of rows that were paired by their labels
_CHANCE_FOR_SEARCHED_ROWS = 1e-9  # of rows that a search has paired, which had many tries
_CHANCE_FOR_EQUAL_COUNTS = 1e-3  # of two tables that hold each content equally often

# A later export of a log may have corrected this share of the episodes. The number of changed ones
# must also be below the second share of what unrelated logs would show, or be a single episode.
_CORRECTED_SHARE = 0.05
_SHARE_OF_CHANCE = 0.75
# Outcomes hardly vary if unrelated tables would differ in fewer rows than this.
_FEW_DIFFERENCES = 10
# Two columns are unrelated if they differ in this many rows more than half of what chance gives.
_UNRELATED_MARGIN = 5
_OPENING_SIZES = (64, 1024)  # numbers of first episodes that are looked for in the other table
_SAMPLED_ROWS = 8  # how many rows' hashes are among a table's signatures
_BYTES_PER_CONTENT = 8


class TableIdentities:
    """This holds the identities of episodes that share a source: one table, or all collected ones.

    Attributes:
        source: The `SOURCE` of every episode, which is 0 for collected ones.
        labels: Each episode's `LABEL`.
        contents: Each episode's `CONTENT`.
        naming: What the labels are: `ROW_NUMBERS`, `NUMBERS` or `TEXT`, if there are cells.
        has_cells: Whether the identities hold hashes of raw columns.
    """

    def __init__(self, identities: np.ndarray) -> None:
        self.identities = identities
        self.source = int(identities[0, SOURCE])
        self.labels = identities[:, LABEL]
        self.contents = identities[:, CONTENT]
        self.naming = self.source & layout.NAMING
        self.has_cells = self.naming in (layout.ROW_NUMBERS, layout.NUMBERS, layout.TEXT)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def contents_hash(self) -> int:
        """A hash of the whole table that does not depend on its order or its labels."""
        return self.source >> 32

    @cached_property
    def label_range(self) -> tuple[int, int]:
        """The least and the greatest label."""
        return int(self.labels.min()), int(self.labels.max())

    @property
    def own_labels(self) -> np.ndarray:
        """The labels that the table has when it is read alone, and not as one file of a folder."""
        if self.naming != layout.ROW_NUMBERS:
            return self.labels
        return self.labels & np.uint64(2**layout.FILE_BITS - 1)

    @property
    def keys(self) -> np.ndarray:
        """Each episode's hash of the column that best tells the rows apart."""
        return (self.identities[:, CELLS] >> np.uint64(8 * KEY)).astype(np.uint32)

    def cells(self, rows: np.ndarray) -> list[np.ndarray]:
        """Return, for each raw column that was hashed, one byte for each of `rows`."""
        packed = self.identities[rows, CELLS]
        return [(packed >> np.uint64(8 * byte)).astype(np.uint8) for byte in range(KEY + 1)]

    @cached_property
    def signatures(self) -> set[Hashable]:
        """A few hashes, of which two tables with many episodes in common probably share one.

        Among many tables, only those that share a signature need to be compared.
        """
        if not self.has_cells:
            return set()
        opening = self.contents[: _OPENING_SIZES[0]].tobytes()
        whole = self.contents.tobytes()
        signatures: set[Hashable] = {self.source, self.contents_hash, hash(opening), hash(whole)}
        # The least hashes of the rows are a sample on which overlapping tables agree, as in
        # MinHash. They mean something only if most rows are distinct.
        row_hashes = np.unique(mix(self.contents + self.keys))
        if 2 * len(row_hashes) > len(self):
            signatures.update(row_hashes[:_SAMPLED_ROWS].tolist())
        return signatures


def count_shared(a: TableIdentities, b: TableIdentities, comparisons: int = 1) -> int:
    """Estimate how many episodes two tables share.

    Args:
        a: One table.
        b: The other.
        comparisons: How many pairs of tables are being compared in all. More pairs give chance more
            tries, so the weakest kind of evidence must then be stronger.
    """
    if a.source == b.source:
        rows_a, _ = _rows_with_equal_values(a.own_labels, b.own_labels)
        return len(rows_a)

    # Rows with equal labels.
    rows_a, rows_b = _paired_by_label(a, b)
    if a.source == 0 or b.source == 0:
        return len(rows_a)  # a collected episode is known by its label alone
    if len(rows_a) and _are_same_episodes(a, rows_a, b, rows_b):
        return len(rows_a)
    if not (a.has_cells and b.has_cells):
        return 0
    have_ids_of_one_kind = a.naming == b.naming and a.naming != layout.ROW_NUMBERS
    if have_ids_of_one_kind and not len(rows_a):
        return 0  # ids that are all different are believed

    # The same contents in any order.
    if a.contents_hash == b.contents_hash:
        chance = _chance_of_equal_counts(a) * comparisons
        if chance < _CHANCE_FOR_EQUAL_COUNTS:
            return min(len(a), len(b))

    # Rows in the same order.
    for rows_a, rows_b in _pairings_by_position(a, b):
        agreement = _agreement(a.cells(rows_a), b.cells(rows_b), _CHANCE_FOR_SEARCHED_ROWS)
        if _outcomes_agree(agreement):
            return len(rows_a)

    # Rows with equal keys.
    rows_a, rows_b = _paired_by_key(a, b)
    if len(rows_a) and _are_same_episodes(a, rows_a, b, rows_b, paired_by_key=True):
        return len(rows_a)
    return 0


def _rows_with_equal_values(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each value that both arrays hold, its first index in `a` and in `b`."""
    _, rows_a, rows_b = np.intersect1d(a, b, return_indices=True)
    return rows_a, rows_b


def _paired_by_label(a: TableIdentities, b: TableIdentities) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of each table whose labels the other table has too."""
    least_a, greatest_a = a.label_range
    least_b, greatest_b = b.label_range
    if greatest_a < least_b or greatest_b < least_a:  # this spares a sort
        return np.arange(0), np.arange(0)
    return _rows_with_equal_values(a.labels, b.labels)


def _pairings_by_position(
    a: TableIdentities, b: TableIdentities
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the rows paired in order: from the top, and from where one table opens in the other."""
    bytes_a = a.contents.tobytes()
    bytes_b = b.contents.tobytes()

    def find_opening(needle: bytes, haystack: bytes, size: int) -> int:
        """Return the row of `haystack` at which the first `size` of `needle` occur, or −1."""
        return haystack.find(needle[: _BYTES_PER_CONTENT * size]) // _BYTES_PER_CONTENT

    starts = {(0, 0)}
    for size in _OPENING_SIZES:
        starts.add((find_opening(bytes_b, bytes_a, size), 0))
        starts.add((0, find_opening(bytes_a, bytes_b, size)))
    for start_a, start_b in sorted(starts):
        if start_a >= 0 and start_b >= 0:
            rows = np.arange(min(len(a) - start_a, len(b) - start_b))
            yield rows + start_a, rows + start_b


def _paired_by_key(a: TableIdentities, b: TableIdentities) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows whose key occurs once in each table, if chance cannot explain how many do.

    Take the keys that occur exactly twice in the two tables together. If the tables are two samples
    of one population, each occurrence falls into either table at random. If one is a copy of the
    other, nearly all such keys occur once in each.
    """
    keys = np.concatenate([a.keys, b.keys])
    order = np.argsort(keys, kind="stable")
    run_edges = np.flatnonzero(np.diff(keys[order], prepend=-1, append=-1))
    runs_of_two = run_edges[:-1][np.diff(run_edges) == 2]
    # The sort is stable, so a key that is in both tables has its row of `a` first.
    rows_a = order[runs_of_two]
    rows_b = order[runs_of_two + 1] - len(a)
    is_in_both = (rows_a < len(a)) & (rows_b >= 0)

    expected_share = 2 * len(a) * len(b) / (len(keys) * (len(keys) - 1))
    share = is_in_both.mean() if len(runs_of_two) else 0.0
    # By Chernoff's bound, chance gives so large a share with probability at most exp(−n·KL).
    divergence = rel_entr(share, expected_share) + rel_entr(1 - share, 1 - expected_share)
    is_surprising = len(runs_of_two) * divergence > -math.log(_CHANCE_FOR_SEARCHED_ROWS)
    if share > expected_share and is_surprising:
        return rows_a[is_in_both], rows_b[is_in_both]
    return np.arange(0), np.arange(0)


def _are_same_episodes(
    a: TableIdentities,
    rows_a: np.ndarray,
    b: TableIdentities,
    rows_b: np.ndarray,
    *,
    paired_by_key: bool = False,
) -> bool:
    """Return whether the paired rows of two tables are the same episodes."""
    outcomes_a = a.contents[rows_a]
    outcomes_b = b.contents[rows_b]
    if a.has_cells and b.has_cells:
        cells_a = a.cells(rows_a)
        cells_b = b.cells(rows_b)
        agreement = _agreement(cells_a, cells_b, _CHANCE_FOR_EQUAL_LABELS)
        if _outcomes_agree(agreement):
            return True
        # Any other column that agrees is evidence too, with two exceptions. Rows that were paired
        # by key agree in the key by construction. And the same users with newly drawn actions are
        # new episodes.
        has_other_evidence = agreement.any() and not paired_by_key
        if has_other_evidence and not _are_unrelated(cells_a[ACTION], cells_b[ACTION]):
            return True
        # A content hashes the actions too. If only one table has actions, compare the rewards.
        if (a.source ^ b.source) & layout.HAS_ACTIONS:
            outcomes_a = cells_a[REWARD]
            outcomes_b = cells_b[REWARD]
        # Outcomes that hardly vary say nothing, so the observations decide.
        keys_are_observations = a.source & b.source & layout.KEY_IS_OBSERVED
        if (
            keys_are_observations
            and _expected_differences(outcomes_a, outcomes_b) < _FEW_DIFFERENCES
            and _are_unrelated(cells_a[KEY], cells_b[KEY])
        ):
            return False

    changed = int(np.count_nonzero(outcomes_a != outcomes_b))
    if changed > _CORRECTED_SHARE * len(outcomes_a):
        return False
    return changed < max(2, _SHARE_OF_CHANCE * _expected_differences(outcomes_a, outcomes_b))


def _expected_differences(a: np.ndarray, b: np.ndarray) -> float:
    """Return in how many rows two columns would differ on average, if one were shuffled."""
    values_a, counts_a = np.unique(a, return_counts=True)
    values_b, counts_b = np.unique(b, return_counts=True)
    shared_a, shared_b = _rows_with_equal_values(values_a, values_b)
    return len(a) - float(counts_a[shared_a] @ counts_b[shared_b]) / len(a)


def _are_unrelated(a: np.ndarray, b: np.ndarray) -> bool:
    """Return whether two columns both vary, and differ in too many rows to be related."""
    if not (np.ptp(a) and np.ptp(b)):
        return False
    return bool(np.count_nonzero(a != b) > _UNRELATED_MARGIN + _expected_differences(a, b) / 2)


def _agreement(cells_a: list[np.ndarray], cells_b: list[np.ndarray], chance: float) -> np.ndarray:
    """Return a matrix that says which columns of one table agree with which of the other.

    Two columns agree if they differ in at most half as many rows as unrelated ones would, and if a
    Poisson count would be that low with less than the given `chance`.
    """
    n_rows = len(cells_a[0])
    counts_a = np.array([np.bincount(column, minlength=256) for column in cells_a])
    counts_b = np.array([np.bincount(column, minlength=256) for column in cells_b])
    changed = np.array([[np.count_nonzero(a != b) for b in cells_b] for a in cells_a])
    # Any two sorted columns are alike. So chance is measured both by shuffling and by shifting one
    # column by a row, and the lower count is used.
    if_shuffled = n_rows - counts_a @ counts_b.T / n_rows
    if_shifted = np.array([[np.count_nonzero(a[1:] != b[:-1]) for b in cells_b] for a in cells_a])
    expected = np.minimum(if_shuffled, if_shifted)
    return (changed <= expected / 2) & (pdtr(changed, expected) < chance)


def _outcomes_agree(agreement: np.ndarray) -> bool:
    """Return whether either table's action or reward agrees with some column of the other."""
    return bool(agreement[[ACTION, REWARD]].any() or agreement[:, [ACTION, REWARD]].any())


def _chance_of_equal_counts(table: TableIdentities) -> float:
    """Return the chance that another sample of this size holds each content exactly as often.

    By the normal approximation to two multinomial samples, it is √(4πn) / Πᵢ √(4πnᵢ).
    """
    _, counts = np.unique(table.contents, return_counts=True)
    return math.exp((math.log(4 * np.pi * len(table)) - np.log(4 * np.pi * counts).sum()) / 2)
