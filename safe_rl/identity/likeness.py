"""Whether two tables hold the same episodes.

Ids alone cannot say: two days' logs may both count from 0, and one log may come back with other
ids or none. So rows are paired in each plausible way, and the tables are the same if the pairs
agree far more often than chance would have it. In doubt they are the same.
"""

import math
from collections.abc import Hashable, Iterator
from functools import cached_property

import numpy as np
from scipy.special import pdtr, rel_entr

from safe_rl._random import mix
from safe_rl.identity import layout
from safe_rl.identity.layout import ACTION, CELLS, CONTENT, KEY, LABEL, REWARD, SOURCE

_CORRECTED = 0.05  # the share of its episodes that a later export of a log may have changed
# The odds below which agreement is no accident: of rows with equal labels, of rows that a search
# has paired, and of two tables' counts of each content.
_LABELLED, _SEARCHED, _COUNTED = 1e-4, 1e-9, 1e-3
_OPENINGS = (64, 1024)  # numbers of first episodes that are looked for in the other table


class Table:
    """The identities of some episodes that share a source."""

    def __init__(self, identities: np.ndarray) -> None:
        self.identities, self.source = identities, int(identities[0, SOURCE])
        self.labels, self.contents = identities[:, LABEL], identities[:, CONTENT]
        self.naming = self.source & layout.NAMING
        self.has_cells = self.naming in (layout.ROW_NUMBERS, layout.NUMBERS, layout.TEXT)

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def span(self) -> tuple[int, int]:
        """The least and the greatest label."""
        return int(self.labels.min()), int(self.labels.max())

    @property
    def own_labels(self) -> np.ndarray:
        """The labels that the table has when read alone, and not as one file of a folder."""
        if self.naming != layout.ROW_NUMBERS:
            return self.labels
        return self.labels & np.uint64(2**layout.FILE_BITS - 1)

    @property
    def keys(self) -> np.ndarray:
        return (self.identities[:, CELLS] >> np.uint64(8 * KEY)).astype(np.uint32)

    def cells(self, rows: np.ndarray) -> list[np.ndarray]:
        """A byte a row for each column that was kept."""
        packed = self.identities[rows, CELLS]
        return [(packed >> np.uint64(8 * byte)).astype(np.uint8) for byte in range(KEY + 1)]

    @cached_property
    def marks(self) -> set[Hashable]:
        """A few hashes, of which two tables with many episodes in common probably share one."""
        if not self.has_cells:
            return set()
        opening, whole = self.contents[: _OPENINGS[0]].tobytes(), self.contents.tobytes()
        found: set[Hashable] = {self.source, self.source >> 32, hash(opening), hash(whole)}
        rows = np.unique(mix(self.contents + self.keys))
        return found | set(rows[:8].tolist()) if 2 * len(rows) > len(self) else found


def common(a: Table, b: Table, tries: int = 1) -> int:
    """About how many episodes two tables share, if this is one of `tries` comparisons."""
    if a.source == b.source:
        return len(_paired(a.own_labels, b.own_labels)[0])
    meet = a.span[0] <= b.span[1] and b.span[0] <= a.span[1]
    in_a, in_b = _paired(a.labels, b.labels) if meet else (np.arange(0), np.arange(0))
    if not a.source or not b.source:
        return len(in_a)
    if len(in_a) and _same(a, in_a, b, in_b):
        return len(in_a)
    if not (a.has_cells and b.has_cells):
        return 0
    if a.naming == b.naming != layout.ROW_NUMBERS and not len(in_a):
        return 0  # ids that are all different are believed
    if a.source >> 32 == b.source >> 32 and _chance_of_equal_counts(a) * tries < _COUNTED:
        return min(len(a), len(b))
    for in_a, in_b in _shifts(a, b):
        if _outcomes_agree(_agreement(a.cells(in_a), b.cells(in_b), _SEARCHED)):
            return len(in_a)
    in_a, in_b = _paired_by_key(a, b)
    return len(in_a) if len(in_a) and _same(a, in_a, b, in_b, by_key=True) else 0


def _paired(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.intersect1d(a, b, return_indices=True)[1:]


def _same(a: Table, in_a: np.ndarray, b: Table, in_b: np.ndarray, by_key: bool = False) -> bool:
    """Whether paired rows are the same episodes."""
    ours, theirs = a.contents[in_a], b.contents[in_b]
    if a.has_cells and b.has_cells:
        left, right = a.cells(in_a), b.cells(in_b)
        agree = _agreement(left, right, _LABELLED)
        if _outcomes_agree(agree):
            return True
        # Equal users or contexts in which other actions were drawn make other episodes.
        if agree.any() and not by_key and not _differ(left[ACTION], right[ACTION]):
            return True
        if (a.source ^ b.source) & layout.HAS_ACTIONS:
            ours, theirs = left[REWARD], right[REWARD]
        # Outcomes that hardly vary say nothing, so the observations decide.
        seen = a.source & b.source & layout.KEY_IS_OBSERVED
        if seen and _expected(ours, theirs) < 10 and _differ(left[KEY], right[KEY]):
            return False
    changed = int(np.count_nonzero(ours != theirs))
    return changed <= _CORRECTED * len(ours) and changed < max(2, 0.75 * _expected(ours, theirs))


def _expected(a: np.ndarray, b: np.ndarray) -> float:
    """In how many rows two unrelated columns with these values would differ."""
    (ours, m), (theirs, n) = (np.unique(column, return_counts=True) for column in (a, b))
    in_a, in_b = _paired(ours, theirs)
    return len(a) - float(m[in_a] @ n[in_b]) / len(a)


def _differ(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two columns both vary, and are plainly unrelated."""
    return bool(np.ptp(a) and np.ptp(b) and np.count_nonzero(a != b) > 5 + _expected(a, b) / 2)


def _agreement(left: list[np.ndarray], right: list[np.ndarray], odds: float) -> np.ndarray:
    """Which columns on the left differ from which on the right at most half as often as by chance.

    Chance is also measured against the next row, since any two sorted columns are alike.
    """
    ours, theirs = (np.array([np.bincount(c, minlength=256) for c in s]) for s in (left, right))
    n = len(left[0])
    changed = np.array([[np.count_nonzero(a != b) for b in right] for a in left])
    beside = np.array([[np.count_nonzero(a[1:] != b[:-1]) for b in right] for a in left])
    expected = np.minimum(n - ours @ theirs.T / n, beside)
    return (changed <= expected / 2) & (pdtr(changed, expected) < odds)


def _outcomes_agree(agree: np.ndarray) -> bool:
    """Whether either table's action or reward is a column of the other."""
    return bool(agree[[ACTION, REWARD]].any() or agree[:, [ACTION, REWARD]].any())


def _chance_of_equal_counts(table: Table) -> float:
    """That another sample of this size would hold each content exactly as often."""
    counts = np.unique(table.contents, return_counts=True)[1]
    return math.exp((math.log(4 * np.pi * len(table)) - np.log(4 * np.pi * counts).sum()) / 2)


def _shifts(a: Table, b: Table) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The rows paired in order: from the top, and from where one's opening is in the other."""
    ours, theirs = a.contents.tobytes(), b.contents.tobytes()
    starts = {(0, 0)}
    for size in _OPENINGS:
        starts |= {(ours.find(theirs[: 8 * size]) // 8, 0), (0, theirs.find(ours[: 8 * size]) // 8)}
    for i, j in sorted(starts):
        if min(i, j) >= 0:
            rows = np.arange(min(len(a) - i, len(b) - j))
            yield rows + i, rows + j


def _paired_by_key(a: Table, b: Table) -> tuple[np.ndarray, np.ndarray]:
    """The rows whose key occurs once in each table, if there are too many such for chance.

    Between two samples of one population, a key that occurs twice falls on either side at random.
    """
    keys = np.concatenate([a.keys, b.keys])
    order = np.argsort(keys, kind="stable")
    edges = np.flatnonzero(np.diff(keys[order], prepend=-1, append=-1))
    twice = edges[:-1][np.diff(edges) == 2]
    first, second = order[twice], order[twice + 1] - len(a)
    across = (first < len(a)) & (second >= 0)
    chance = 2 * len(a) * len(b) / (len(keys) * (len(keys) - 1))
    share = across.mean() if len(twice) else 0.0
    surprise = len(twice) * (rel_entr(share, chance) + rel_entr(1 - share, 1 - chance))
    across &= share > chance and surprise > -math.log(_SEARCHED)  # Chernoff's bound
    return first[across], second[across]
