"""What is known, before a step's action, of how a candidate and a comparator would act there."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from safe_rl import _cells
from safe_rl._cells import Cell
from safe_rl.data import implied
from safe_rl.estimators.trace import Trace


@dataclass(frozen=True)
class PairedTables:
    """`PairedTables` hold three policies' probabilities, with one column for each action of any.

    Each has the shape (steps, actions), or is None if the log does not give it.

    Attributes:
        candidate: The candidate's.
        comparator: The comparator's.
        logger: The behaviour policy's.
        is_declared: For each action, whether the user or the env has listed it as possible. A
            policy without a table takes no others. None if no actions were declared.
    """

    candidate: np.ndarray | None
    comparator: np.ndarray | None
    logger: np.ndarray | None
    is_declared: np.ndarray | None

    @classmethod
    def of(cls, candidate: Trace, comparator: Trace) -> "PairedTables":
        """Return the tables of two traces on the same episodes."""
        if ("paired tables", id(comparator)) not in candidate.memo:
            # The entry holds the comparator's trace too, so that its id cannot be used again.
            entry = (cls._aligned(candidate, comparator), comparator)
            candidate.memo["paired tables", id(comparator)] = entry
        tables: PairedTables = candidate.memo["paired tables", id(comparator)][0]
        return tables

    @classmethod
    def _aligned(cls, candidate: Trace, comparator: Trace) -> "PairedTables":
        data = candidate.data
        if data.prob_decimals is not None or data.column_decimals is not None:
            return cls(None, None, None, None)  # rounded probabilities do not sum to 1
        found = [
            _labelled(candidate.candidate_log_probs, candidate),
            _labelled(comparator.candidate_log_probs, comparator),
            _labelled(data.all_log_probs, candidate)
            or _labelled(comparator.data.all_log_probs, comparator)
            or _constant_logger(candidate),
        ]
        declared = None
        if found[0] is None or found[1] is None:
            declared = implied.listed_actions((comparator if found[0] else candidate).data)
        actions: list[Cell] = []
        for labels in [*(each[0] for each in found if each), declared or ()]:
            places = _cells.places(labels, actions)
            actions += [label for label, place in zip(labels, places, strict=True) if place < 0]
        own, other, logger = (None if each is None else _spread(*each, actions) for each in found)
        is_declared = None
        if declared is not None:
            is_declared = np.isin(np.arange(len(actions)), _cells.places(declared, actions))
        return cls(candidate=own, comparator=other, logger=logger, is_declared=is_declared)

    @property
    def has_both_policies(self) -> bool:
        """Whether the candidate's and the comparator's probabilities of every action are known."""
        return self.candidate is not None and self.comparator is not None

    @property
    def allows_centring(self) -> bool:
        """Whether it is known how much of each policy the behaviour policy's actions cover."""
        knows_actions = self.has_both_policies or self.is_declared is not None
        return self.logger is not None and knows_actions


_Labelled = tuple[Sequence[Cell], np.ndarray]  # the actions of a table's columns, and the table


def table_for(scored: Trace, actions: Sequence[Cell]) -> np.ndarray | None:
    """Return a policy's probability of each of some actions, or None if that is not known."""
    return _picked(_labelled(scored.candidate_log_probs, scored), actions)


def logger_table_for(scored: Trace, actions: Sequence[Cell]) -> np.ndarray | None:
    """Return the behaviour policy's probability of each of some actions, if that is known."""
    found = _labelled(scored.data.all_log_probs, scored) or _constant_logger(scored)
    return _picked(found, actions)


def _picked(found: _Labelled | None, actions: Sequence[Cell]) -> np.ndarray | None:
    if found is None:
        return None
    labels, probs = found
    return np.pad(probs, ((0, 0), (0, 1)))[:, _cells.places(actions, labels)]  # −1 gives zeros


def _labelled(log_probs: np.ndarray | None, scored: Trace) -> _Labelled | None:
    """Return a table as probabilities, with the actions that its columns stand for in a trace."""
    if log_probs is None:
        return None
    probs = np.exp(np.asarray(log_probs))
    n_actions = probs.shape[1]
    labels = scored.data.action_labels
    if labels is None:
        return range(n_actions), probs
    unnamed = [f"unnamed action {number}" for number in range(len(labels), n_actions)]
    return [*labels[:n_actions], *unnamed], probs


def _constant_logger(scored: Trace) -> _Labelled | None:
    """Return the behaviour policy's table, if each action's probability is the same in all rows."""
    chances = scored.data.action_chances
    if not chances or not implied.are_constant_and_complete(chances):
        return None
    labels = [label for label, _ in chances]
    row = np.array([chance for _, chance in chances], dtype=float)
    return labels, np.broadcast_to(row, (len(scored.log_ratios), len(row)))


def _spread(labels: Sequence[Cell], probs: np.ndarray, actions: Sequence[Cell]) -> np.ndarray:
    """Return a table with a column for each of `actions`, which is 0 for those that it lacks."""
    table = np.zeros((len(probs), len(actions)), order="F")
    table[:, _cells.places(labels, actions)] = probs
    return table
