"""Which episode is which: permanent identities, splits and the detection of repeats.

An identity is a row of three uint64 values:

- the label: the log's own episode id, or a number derived from the seed of a collection;
- the content: a hash of an imported episode's actions, rewards and probabilities;
- the source: a hash of the whole imported table, or 0 for collected episodes.

Equal labels are one episode, unless they come from two tables that plainly number their episodes
independently, such as two days' logs that both count from 0.
"""

from collections.abc import Iterable

import numpy as np

from safe_rl._random import mix

LABEL, CONTENT, SOURCE = range(3)
Ledger = tuple[np.ndarray, ...]  # blocks of identities, shared among policies and never copied

# Two exports of one log agree on their common labels, bar a few late corrections.
_AGREEMENT = 0.95


def position(identities: np.ndarray, purpose: int = 0) -> np.ndarray:
    """A permanent number in [0, 1) for each episode, unrelated to what happened in it."""
    return (mix(mix(identities[:, LABEL]) + np.uint64(purpose)) >> np.uint64(11)) * 2.0**-53


def digest(identities: np.ndarray) -> int:
    """A 64-bit hash of a set of episodes, whatever their order."""
    return int(mix(mix(identities[:, LABEL]) + identities[:, CONTENT]).sum())


def merge(*ledgers: Iterable[np.ndarray]) -> Ledger:
    """The blocks of several ledgers, each once."""
    return tuple({id(block): block for ledger in ledgers for block in ledger}.values())


def has_repeated_labels(labels: np.ndarray) -> bool:
    """Whether any label occurs twice."""
    ordered = np.sort(labels)
    return bool((ordered[1:] == ordered[:-1]).any())


def overlap(identities: np.ndarray, ledger: Iterable[np.ndarray]) -> int:
    """How many of these episodes the ledger holds, counted once for each block."""
    blocks = [block for block in ledger if len(block)]
    if not blocks or not len(identities):
        return 0
    ours = _by_source(identities)
    return sum(_common(a, b) for block in blocks for b in _by_source(block) for a in ours)


def _by_source(identities: np.ndarray) -> list[np.ndarray]:
    sources = identities[:, SOURCE]
    if sources.min() == sources.max():
        return [identities]
    return [identities[sources == source] for source in np.unique(sources)]


def _common(a: np.ndarray, b: np.ndarray) -> int:
    if a[:, LABEL].min() > b[:, LABEL].max() or b[:, LABEL].min() > a[:, LABEL].max():
        return 0
    _, in_a, in_b = np.intersect1d(a[:, LABEL], b[:, LABEL], return_indices=True)
    if a[0, SOURCE] == b[0, SOURCE] or 0 in (a[0, SOURCE], b[0, SOURCE]):
        return len(in_a)
    agreeing = int(np.sum(a[in_a, CONTENT] == b[in_b, CONTENT]))
    return agreeing if agreeing >= _AGREEMENT * len(in_a) else 0


def check_distinct(identities: np.ndarray) -> None:
    """Refuse a set that holds an episode twice."""
    if not has_repeated_labels(identities[:, LABEL]):
        return
    parts = _by_source(identities)
    if any(
        has_repeated_labels(part[:, LABEL]) or overlap(part, parts[:index])
        for index, part in enumerate(parts)
    ):
        raise ValueError(
            "the same episode is repeated, which would count its evidence twice; give each "
            "collection its own seed and each logged episode its own id"
        )
