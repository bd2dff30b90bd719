"""Who gets which action, and the estimated gain, in all of a log and in its segments.

None of this is certified. It describes the episodes that the verdict rests on.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from safe_rl._cells import Cell
from safe_rl.data import labelled
from safe_rl.data.episodes import Episodes
from safe_rl.data.joining import concatenate
from safe_rl.estimators.comparator_trace import comparator_trace
from safe_rl.estimators.design import Design
from safe_rl.estimators.importance import IS
from safe_rl.estimators.paired_tables import PairedTables, table_for
from safe_rl.estimators.quantity import Quantity
from safe_rl.estimators.trace import Trace, capped
from safe_rl.evaluation.evidence import Evidence
from safe_rl.objectives.comparators import BEHAVIOR_POLICY, OtherPolicy
from safe_rl.report import segments
from safe_rl.report.segments import Segment

# These trade the time that a report takes, and its length, against its detail.
_MOST_EPISODES = 200_000
_MOST_ACTIONS = 12
_FEATURES_SHOWN = 4
_LEAST_EFFECTIVE_SIZE = 10  # a segment with fewer effective episodes gets no estimate
_ROUNDING = 1e-12
_Z = 1.96  # for an interval of about 95%


class Row(NamedTuple):
    """A `Row` describes one segment.

    Attributes:
        share: The segment's share of the episodes.
        actions: The candidate's share of each action there, if the actions can be listed.
        gain: The estimated gain there in the user's units, or None if too few episodes show it.
        error: Half the width of an interval around that.
    """

    name: str
    share: float
    actions: list[float]
    gain: float | None
    error: float

    @property
    def gain_in_words(self) -> str:
        """The gain and its interval, both to the second digit of the interval."""
        if self.gain is None:
            return "too few episodes"
        if self.error < _ROUNDING:
            return "no change" if abs(self.gain) < _ROUNDING else f"{self.gain:+.3g}"
        decimals = max(1 - math.floor(math.log10(self.error)), 0)
        return f"{self.gain:+,.{decimals}f} ± {self.error:,.{decimals}f}"


@dataclass(frozen=True)
class Breakdown:
    """A `Breakdown` holds the report's tables of actions and gains.

    Attributes:
        episodes: How many episodes the tables rest on.
        actions: The labels of the actions, or none if they cannot be listed.
        action_shares: Each policy's share of each action, under that policy's name.
        changed: The share of steps at which the candidate acts unlike what it is compared with.
        by_feature: The segments of the features that sway the candidate most.
        by_time: The log's periods.
    """

    episodes: int
    actions: list[Cell]
    action_shares: dict[str, list[float]]
    changed: float
    by_feature: dict[str, list[Row]]
    by_time: list[Row]


def sample_of(evidence: Evidence) -> Episodes:
    """Return the log's episodes, or evenly spaced ones from all its parts if they are many."""
    stride = 1 + len(evidence.log.identities) // _MOST_EPISODES
    return concatenate(list(evidence.data.map(functools.partial(_every, stride))))


def _every(stride: int, data: Episodes) -> Episodes:
    return data if stride == 1 else data[::stride]


def of(evidence: Evidence, scored: Trace, by_feature: dict[str, list[Segment]]) -> Breakdown:
    """Return the tables for the candidate's trace on a sample. Gains are over the comparator.

    Against a number, they are over the behaviour policy.
    """
    data = scored.data
    comparator = evidence.quantity.comparator
    quantity = Quantity(
        evidence.quantity.outcome, comparator if comparator.is_policy else BEHAVIOR_POLICY
    )
    samples = quantity.samples(IS, scored)
    design = Design.of(data)
    weights = design.shares(len(data))
    step_weights = weights.repeat(data.lengths)
    labels = _listed_actions(data)
    own = _action_table(scored, labels)

    def row(segment: Segment) -> Row:
        members = segment.members
        within = design[members].independent(samples[members])
        sides = [within, within.with_comparator_weights() or within]
        is_shown = min(side.effective_size for side in sides) >= _LEAST_EFFECTIVE_SIZE
        return Row(
            name=segment.name,
            share=float(weights @ members / weights.sum()),
            actions=_shares(own, step_weights * members.repeat(data.lengths)),
            gain=quantity.in_user_units(within.steady) if is_shown else None,
            error=_Z * quantity.in_user_units(within.noise),
        )

    logger = Trace(data, np.zeros(len(data.rewards)))
    traces = {"The policy that wrote the log": logger}
    other = logger
    if isinstance(comparator, OtherPolicy):
        other = traces["The comparator"] = comparator_trace(comparator, data)
    traces["The candidate"] = scored

    tables = {name: list(map(row, its_segments)) for name, its_segments in by_feature.items()}
    shown = sorted(tables, key=lambda name: -_sway(tables[name]))[:_FEATURES_SHOWN]
    return Breakdown(
        episodes=len(data),
        actions=labels,
        action_shares={
            name: _shares(_action_table(each, labels), step_weights)
            for name, each in traces.items()
        },
        changed=_changed_share(scored, other, step_weights),
        by_feature={name: tables[name] for name in shown},
        by_time=list(map(row, segments.by_time(data))),
    )


def _changed_share(candidate: Trace, other: Trace, weights: np.ndarray) -> float:
    """Return the mean total variation between two policies, from their tables or their ratios."""
    tables = PairedTables.of(candidate, other)
    if tables.candidate is not None and tables.comparator is not None:
        lost = np.maximum(tables.comparator - tables.candidate, 0).sum(axis=1)
        return float(np.average(lost, weights=weights))
    ratios = capped(other.log_ratios)
    lost = np.maximum(ratios - capped(candidate.log_ratios), 0)
    return float(weights @ lost / max(weights @ ratios, _ROUNDING))


def _listed_actions(data: Episodes) -> list[Cell]:
    """Return the labels of a log's actions, if those are a choice among a few."""
    if not isinstance(data.actions, np.ndarray) or data.actions[:1].size != 1 or data.has_densities:
        return []
    labels, _ = labelled.labels_of(data)
    return labels if len(labels) <= _MOST_ACTIONS else []


def _action_table(scored: Trace, labels: list[Cell]) -> np.ndarray:
    """Return numbers whose mean is a policy's share of each action, with shape (steps, actions)."""
    if not labels:
        return np.zeros((len(scored.log_ratios), 0))
    table = table_for(scored, labels)
    if table is not None:
        return table
    taken = labelled.renumbered(scored.data, labels).actions.reshape(-1, 1)
    return np.asarray((taken == np.arange(len(labels))) * capped(scored.log_ratios)[:, None])


def _shares(table: np.ndarray, weights: np.ndarray) -> list[float]:
    totals = weights @ table
    return [float(total) for total in totals / max(totals.sum(), 1e-300)]


def _sway(rows: list[Row]) -> float:
    """Return how much the candidate's actions differ among some segments."""
    shares = np.array([row.share for row in rows])
    actions = np.array([row.actions for row in rows])
    return float(shares @ np.abs(actions - shares @ actions).sum(axis=1))
