"""What the on-policy test is given, and how to get that from episodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from safe_rl._cells import Cell
from safe_rl.data.episodes import Episodes
from safe_rl.data.returns import ReturnSpec
from safe_rl.estimators.quantity import Quantity
from safe_rl.gate.running_mean import SKIPPED

Outcomes: TypeAlias = Mapping[str, np.ndarray]
"""Each arm's normalised outcomes, with a row an episode and a column a constraint."""
GroupValues: TypeAlias = frozenset[tuple[str, Cell]]
"""Pairs of a column and a value that some subgroup lists for that column."""

# In units of the range. Floats end near 1e308, so sums of outcomes this large stay finite.
_LARGEST_OUTCOME = 1e290


@dataclass(frozen=True)
class Runs:
    """`Runs` hold what a comparison in a simulator saw, in the env's units, for a report to draw.

    Attributes:
        spec: The spec that was fixed before the first episode.
        returns: The unclipped returns, a row an episode: the candidate's, then any incumbent's.
        looks: A row for each look: the episodes so far, and the return's lower and upper bound.
    """

    spec: ReturnSpec
    returns: np.ndarray
    looks: np.ndarray


def normalised(quantity: Quantity, outcomes: np.ndarray) -> np.ndarray:
    """Convert a quantity's outcomes from the env's units. The results may lie outside [0, 1]."""
    with np.errstate(over="ignore"):
        values = quantity.outcome.spec.normalise(outcomes)
    return values.clip(-_LARGEST_OUTCOME, _LARGEST_OUTCOME)


def outcomes_of(quantities: Sequence[Quantity], data: Episodes) -> np.ndarray:
    """Return normalised outcomes, with a row an episode and a column a quantity."""
    columns = []
    for quantity in quantities:
        values = normalised(quantity, quantity.outcome.totals(data))
        if quantity.group is not None:
            values = np.where(quantity.group.members(data), values, SKIPPED)
        columns.append(values)
    return np.column_stack(columns)


def values_in(quantities: Sequence[Quantity], data: Episodes) -> GroupValues:
    """Return those of the values that the subgroups list which occur in these episodes."""
    groups = [quantity.group for quantity in quantities if quantity.group is not None]
    return frozenset(value for group in groups for value in group.values_seen(data))
