"""Finding episodes that a ledger, another set or another file already holds."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

import numpy as np

from safe_rl.identity import layout
from safe_rl.identity.layout import LABEL, SOURCE
from safe_rl.identity.likeness import TableIdentities, count_shared
from safe_rl.identity.runs import as_identities

Ledger = tuple[np.ndarray, ...]
"""The identities of some episodes, in blocks. Policies share the blocks, and never copy them."""

# Up to about this many tables on a side, every pair is compared. With more, that would be slow, so
# only tables that share a label or a signature are compared, and a faint likeness may be missed.
_FEW_TABLES = 8
# A table is compared with at most this many earlier tables that have the same signature. That keeps
# the work linear even if all the tables share one.
_LATEST_HOLDERS = 2
_SIEVE_BITS = 16  # a sieve of 64 kB stays in the processor's cache
_REPEATED = (
    "the same episode is repeated, which would count its evidence twice; give each "
    "collection its own seed and each logged episode its own id"
)


def merge(*ledgers: Iterable[np.ndarray]) -> Ledger:
    """Return one ledger with the blocks of several. A block that they share is kept once."""
    return tuple({id(block): block for ledger in ledgers for block in ledger}.values())


def has_repeated_labels(labels: np.ndarray) -> bool:
    """Return whether any value occurs twice in `labels`."""
    ordered = np.sort(labels)
    return bool((ordered[1:] == ordered[:-1]).any())


def overlap(identities: np.ndarray, ledger: Iterable[np.ndarray]) -> int:
    """Count how many of these episodes the ledger holds.

    An episode is counted once for each block that holds it. For tables that are recognised by their
    cells and not by their labels, the count is an estimate.
    """
    blocks = [as_identities(block) for block in ledger if len(block)]
    if not blocks or not len(identities):
        return 0
    are_all_collected = not identities[:, SOURCE].any()
    if are_all_collected:
        known_labels = np.concatenate([block[:, LABEL] for block in blocks])
        return _count_known_labels(identities[:, LABEL], known_labels)

    ours = _split_by_source(identities)
    theirs = [table for block in blocks for table in _split_by_source(block)]
    pairs: Iterable[tuple[int, int]]
    if min(len(ours), len(theirs)) <= _FEW_TABLES:
        pairs = itertools.product(range(len(ours)), range(len(theirs)))
    else:
        pairs = set(_pairs_sharing_a_label(ours, theirs))
        for i, j in _pairs_sharing_a_signature(ours + theirs, boundary=len(ours)):
            pairs.add((i, j - len(ours)))
    comparisons = len(ours) * len(theirs)
    return sum(count_shared(ours[i], theirs[j], comparisons) for i, j in pairs)


def share_a_unit(identities: np.ndarray, ledger: Iterable[np.ndarray]) -> bool:
    """Return whether any of these episodes belongs to a unit that the ledger has episodes of."""
    return bool(have_known_units(identities, ledger).any())


def have_known_units(identities: np.ndarray, ledger: Iterable[np.ndarray]) -> np.ndarray:
    """Flag each episode that belongs to a unit which the ledger has episodes of."""
    ours = layout.units(identities)
    theirs = [known for known in map(layout.units, ledger) if known is not None]
    if ours is None or not theirs:
        return np.zeros(len(identities), dtype=bool)
    return (ours != 0) & np.isin(ours, np.concatenate(theirs))


def check_distinct(identities: np.ndarray) -> None:
    """Refuse a set that holds one episode twice under the same label.

    Two tables may use one label for different episodes, and that is allowed.
    """
    if not has_repeated_labels(identities[:, LABEL]):
        return
    tables = _split_by_source(identities)
    if any(has_repeated_labels(table.labels) for table in tables):
        raise ValueError(_REPEATED)
    for i, j in _pairs_sharing_a_label(tables, tables):
        if i < j and count_shared(tables[i], tables[j], len(tables) ** 2):
            raise ValueError(_REPEATED)


def check_apart(first: np.ndarray, second: np.ndarray) -> None:
    """Refuse two sets of identities that share an episode, even under different labels."""
    if overlap(first, [second]):
        raise ValueError(_REPEATED)


def check_files(files: dict[str, np.ndarray]) -> None:
    """Refuse files that hold the same episodes under different labels.

    Args:
        files: The identities of each file's episodes, by the file's name.
    """
    names = list(files)
    tables = [TableIdentities(identities) for identities in files.values()]
    namings = {table.naming for table in tables}
    if len(namings) == 1 and layout.ROW_NUMBERS not in namings:
        return  # all the files have ids of one kind, and those are believed

    pairs: Iterable[tuple[int, int]]
    if len(tables) <= 2 * _FEW_TABLES:
        pairs = itertools.combinations(range(len(tables)), 2)
    else:
        pairs = _pairs_sharing_a_signature(tables)
    comparisons = len(tables) * (len(tables) - 1) // 2
    for i, j in pairs:
        if count_shared(tables[i], tables[j], comparisons):
            raise copy_error(names[i], names[j])


def copy_error(first: object, second: object) -> ValueError:
    """Return the error which says that the file `second` repeats episodes of the file `first`."""
    return ValueError(
        f"{second} is a copy of {first}, in whole or in part, so episodes are repeated; remove "
        "one, or if they are different episodes, give them different ids in an episode column"
    )


def _count_known_labels(labels: np.ndarray, known: np.ndarray) -> int:
    """Count the entries of `known` that are among `labels`."""
    # A long ledger is slow to search. A sieve on the labels' top bits first rules out most of it.
    shift = np.uint64(64 - _SIEVE_BITS)
    sieve = np.zeros(2**_SIEVE_BITS, dtype=bool)
    sieve[labels >> shift] = True
    possible = known[sieve[(known >> shift).view(np.int64)]]
    return int(np.isin(possible, labels).sum())


def _split_by_source(identities: np.ndarray) -> list[TableIdentities]:
    """Split identities into one table for each source, and keep the order within each."""

    def source_changes(rows: np.ndarray) -> np.ndarray:
        """Return the indices at which the source differs from that of the row before."""
        return np.flatnonzero(rows[1:, SOURCE] != rows[:-1, SOURCE]) + 1

    # Sorting makes a copy, which is needed only if some source's rows do not lie together.
    starts = np.append(0, source_changes(identities))
    if has_repeated_labels(identities[starts, SOURCE]):
        identities = identities[np.argsort(identities[:, SOURCE], kind="stable")]
    return [TableIdentities(part) for part in np.split(identities, source_changes(identities))]


def _pairs_sharing_a_label(
    ours: list[TableIdentities], theirs: list[TableIdentities]
) -> Iterator[tuple[int, int]]:
    """Yield each (i, j) for which `ours[i]` and `theirs[j]` have a label in common."""
    our_labels = np.concatenate([table.labels for table in ours])
    order = np.argsort(our_labels)
    sorted_labels = our_labels[order]
    table_ends = np.cumsum([len(table) for table in ours])
    for j, table in enumerate(theirs):
        # Each of their labels matches a stretch of `sorted_labels`, which may be empty.
        their_labels = np.sort(table.labels)
        starts = np.searchsorted(sorted_labels, their_labels, side="left")
        ends = np.searchsorted(sorted_labels, their_labels, side="right")
        counts = ends - starts
        matches = np.arange(counts.sum()) + np.repeat(ends - np.cumsum(counts), counts)
        for i in np.unique(np.searchsorted(table_ends, order[matches], side="right")):
            yield i, j


def _pairs_sharing_a_signature(
    tables: list[TableIdentities], boundary: int | None = None
) -> list[tuple[int, int]]:
    """Return pairs of indices i < j of tables that share a signature, a few for each table.

    Args:
        tables: The tables.
        boundary: If given, only pairs with i < `boundary` ≤ j are returned.
    """
    holders: defaultdict[Hashable, list[int]] = defaultdict(list)
    pairs: set[tuple[int, int]] = set()
    for j, table in enumerate(tables):
        for signature in table.signatures:
            if boundary is None or j >= boundary:
                pairs.update((i, j) for i in holders[signature][-_LATEST_HOLDERS:])
            if boundary is None or j < boundary:
                holders[signature].append(j)
    return sorted(pairs)
