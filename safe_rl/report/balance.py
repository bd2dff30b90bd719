"""Whether a log's arms are as large, and as alike, as its probabilities say they should be."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from safe_rl import identity
from safe_rl._cells import Cell
from safe_rl.data import labelled
from safe_rl.data.episodes import Episodes
from safe_rl.estimators.paired_tables import logger_table_for
from safe_rl.estimators.trace import Trace
from safe_rl.report.segments import Segment

_LEAST_ROWS = 20  # that an arm should have in a segment, for the normal approximation to hold


class Arm(NamedTuple):
    """An `Arm` is one action's rows in a log.

    Attributes:
        ratio: The rows that it has, over those that its probabilities predict.
        reward: The mean reward of those rows, or None if there are none.
    """

    action: Cell
    rows: int
    ratio: float | None
    reward: float | None


class Imbalance(NamedTuple):
    """An `Imbalance` is the segment in which one action is furthest from its expected count.

    Attributes:
        p_value: The chance of one as large in a sound log, allowing for all that were looked at.
    """

    feature: str
    segment: str
    action: Cell
    p_value: float


def _step_weights(data: Episodes) -> np.ndarray:
    weights = np.ones(len(data)) if data.sampling_weights is None else data.sampling_weights
    return weights.repeat(data.lengths)


def _counted_and_expected(scored: Trace, labels: list[Cell]) -> tuple[np.ndarray, np.ndarray]:
    """Return two tables of shape (steps, actions), whose means are equal in a sound log."""
    data = scored.data
    is_taken = labelled.renumbered(data, labels).actions.reshape(-1, 1) == np.arange(len(labels))
    weights = _step_weights(data)[:, None]
    table = logger_table_for(scored, labels)
    if table is not None:
        return weights * is_taken, weights * table
    return weights * is_taken * np.exp(-data.log_probs)[:, None], weights * np.ones(is_taken.shape)


def arms(scored: Trace, labels: list[Cell]) -> list[Arm]:
    """Describe each action of a log."""
    if not labels:
        return []
    counted, expected = _counted_and_expected(scored, labels)
    weights = _step_weights(scored.data)
    found = []
    for label, its_counts, its_expected in zip(labels, counted.T, expected.T, strict=True):
        rows = its_counts > 0
        ratio = float(its_counts.sum() / its_expected.sum()) if its_expected.any() else None
        reward = (
            np.average(scored.data.rewards[rows], weights=weights[rows]) if rows.any() else None
        )
        found.append(Arm(label, int(rows.sum()), ratio, reward))
    return found


def largest_imbalance(
    scored: Trace, labels: list[Cell], by_feature: dict[str, list[Segment]]
) -> Imbalance | None:
    """Return the worst imbalance of the episodes' first actions, or None if none can be measured.

    A feature that was recorded after the action tends to show here.
    """
    data = scored.data
    if not labels or data.estimated:
        return None
    counted, expected = (
        table[data.offsets[:-1]] for table in _counted_and_expected(scored, labels)
    )
    excess = counted - expected
    units = identity.units(data.identities)
    unit_of = None if units is None else np.unique(units, return_inverse=True)[1]
    arm_shares = (counted > 0).mean(axis=0)
    found = []
    for feature, segments in by_feature.items():
        for segment in segments:
            terms = excess * (segment.members - segment.members.mean())[:, None]
            if unit_of is not None:
                terms = np.column_stack([np.bincount(unit_of, column) for column in terms.T])
            z = np.abs(terms.sum(axis=0)) / np.maximum(np.linalg.norm(terms, axis=0), 1e-300)
            is_large = (
                arm_shares * min(segment.members.sum(), (~segment.members).sum()) >= _LEAST_ROWS
            )
            found += [(z[arm], feature, segment.name, arm) for arm in np.flatnonzero(is_large)]
    if not found:
        return None
    largest, feature, name, arm = max(found)
    return Imbalance(feature, name, labels[arm], min(2 * len(found) * float(ndtr(-largest)), 1.0))
