"""Finding episodes that a ledger, another set or another file holds already."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

import numpy as np

from safe_rl.identity import layout
from safe_rl.identity.layout import LABEL, SOURCE
from safe_rl.identity.likeness import Table, common
from safe_rl.identity.runs import as_identities

Ledger = tuple[np.ndarray, ...]  # blocks of identities, shared among policies and never copied

_FEW = 8  # tables that are worth comparing with every other
_REPEATED = (
    "the same episode is repeated, which would count its evidence twice; give each "
    "collection its own seed and each logged episode its own id"
)


def merge(*ledgers: Iterable[np.ndarray]) -> Ledger:
    """The blocks of several ledgers, each once."""
    return tuple({id(block): block for ledger in ledgers for block in ledger}.values())


def has_repeated_labels(labels: np.ndarray) -> bool:
    """Whether any label occurs twice."""
    ordered = np.sort(labels)
    return bool((ordered[1:] == ordered[:-1]).any())


def overlap(identities: np.ndarray, ledger: Iterable[np.ndarray]) -> int:
    """How many of these episodes the ledger holds, counted once for each block.

    For tables that are recognised by their cells, the number is an estimate.
    """
    blocks = [as_identities(block) for block in ledger if len(block)]
    if not blocks or not len(identities):
        return 0
    if not identities[:, SOURCE].any():
        return _count_labels(identities[:, LABEL], np.concatenate([b[:, LABEL] for b in blocks]))
    ours, theirs = _tables(identities), [table for block in blocks for table in _tables(block)]
    if min(len(ours), len(theirs)) <= _FEW:
        pairs: Iterable[tuple[int, int]] = np.ndindex(len(ours), len(theirs))
    else:
        marked = _sharing_marks(ours + theirs, len(ours))
        pairs = {*_sharing_labels(ours, theirs), *((i, j - len(ours)) for i, j in marked)}
    return sum(common(ours[i], theirs[j], len(ours) * len(theirs)) for i, j in pairs)


def share_a_unit(identities: np.ndarray, ledger: Iterable[np.ndarray]) -> bool:
    """Return whether any of these episodes belongs to a unit that the ledger has episodes of."""
    ours = layout.units(identities)
    if ours is None:
        return False
    theirs = (layout.units(block) for block in ledger)
    return any(np.isin(ours[ours != 0], known).any() for known in theirs if known is not None)


def check_distinct(identities: np.ndarray) -> None:
    """Refuse a set in which one label stands twice for the same episode."""
    if not has_repeated_labels(identities[:, LABEL]):
        return
    tables = _tables(identities)
    if any(has_repeated_labels(table.labels) for table in tables) or any(
        common(tables[i], tables[j], len(tables) ** 2)
        for i, j in _sharing_labels(tables, tables)
        if i < j
    ):
        raise ValueError(_REPEATED)


def check_apart(first: np.ndarray, second: np.ndarray) -> None:
    """Refuse two sets that share an episode, under any labels."""
    if overlap(first, [second]):
        raise ValueError(_REPEATED)


def check_files(files: dict[str, np.ndarray]) -> None:
    """Refuse files that hold the same episodes under different labels, given their identities."""
    names, tables = list(files), [Table(identities) for identities in files.values()]
    namings = {table.naming for table in tables}
    if len(namings) == 1 and layout.ROW_NUMBERS not in namings:
        return
    few = len(tables) <= 2 * _FEW
    for i, j in itertools.combinations(range(len(tables)), 2) if few else _sharing_marks(tables):
        if common(tables[i], tables[j], len(tables) * (len(tables) - 1) // 2):
            raise copy_error(names[i], names[j])


def copy_error(first: object, second: object) -> ValueError:
    """Says that two files hold the same episodes."""
    return ValueError(
        f"{second} is a copy of {first}, in whole or in part, so episodes are repeated; remove "
        "one, or if they are different episodes, give them different ids in an episode column"
    )


def _count_labels(labels: np.ndarray, known: np.ndarray) -> int:
    """How many of `known` are among `labels`. A sieve on the top bits spares most the search."""
    sieve, shift = np.zeros(2**16, dtype=bool), np.uint64(48)
    sieve[labels >> shift] = True
    return int(np.isin(known[sieve[(known >> shift).view(np.int64)]], labels).sum())


def _tables(identities: np.ndarray) -> list[Table]:
    """The identities by source, each in its order, and without a copy if they lie together."""

    def starts(sources: np.ndarray) -> np.ndarray:
        return np.flatnonzero(sources[1:] != sources[:-1]) + 1

    sources = identities[:, SOURCE]
    if has_repeated_labels(sources[np.append(0, starts(sources))]):
        identities = identities[np.argsort(sources, kind="stable")]
    return [Table(part) for part in np.split(identities, starts(identities[:, SOURCE]))]


def _sharing_labels(ours: list[Table], theirs: list[Table]) -> Iterator[tuple[int, int]]:
    """The pairs of tables that have a label in common."""
    labels = np.concatenate([table.labels for table in ours])
    order = np.argsort(labels)
    labels, ends = labels[order], np.cumsum([len(table) for table in ours])
    for j, table in enumerate(theirs):
        wanted = np.sort(table.labels)
        first, last = (np.searchsorted(labels, wanted, side) for side in ("left", "right"))
        counts = last - first
        found = np.arange(counts.sum()) + np.repeat(last - np.cumsum(counts), counts)
        yield from ((i, j) for i in np.unique(np.searchsorted(ends, order[found], "right")))


def _sharing_marks(tables: list[Table], cut: int | None = None) -> list[tuple[int, int]]:
    """Pairs of tables that share a mark, a few for each table; with `cut`, one from either side."""
    holders: defaultdict[Hashable, list[int]] = defaultdict(list)
    pairs: set[tuple[int, int]] = set()
    for j, table in enumerate(tables):
        for mark in table.marks:
            if cut is None or j >= cut:
                pairs.update((i, j) for i in holders[mark][-2:])
            if cut is None or j < cut:
                holders[mark].append(j)
    return sorted(pairs)
