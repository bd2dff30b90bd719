"""A trial's allocation, which stands in for a column of probabilities."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from safe_rl import _cells, _checks
from safe_rl._cells import Cell
from safe_rl.data.steps.cells import Steps
from safe_rl.data.steps.probabilities import TOLERANCE

ESTIMATE = "estimate"
Propensities: TypeAlias = str | float | Mapping[Cell, float]
"""The text "estimate"; the probability of each of some even arms; or each arm's, by its label."""

# An arm that should have had this many rows is missing from a sound log once in 500 million times.
_ROWS_FOR_AN_ARM_TO_SHOW = 20


def check(propensities: Any) -> None:
    """Refuse a `propensities` argument of another form, or whose arms do not add up to 1."""
    if isinstance(propensities, str):
        if propensities != ESTIMATE:
            raise ValueError(
                f"unknown propensities {propensities!r}; pass a number such as 1/3, without "
                f"quotes, or each arm's probability, or {ESTIMATE!r}"
            )
    elif isinstance(propensities, Mapping):
        total = sum(
            _checks.fraction(f"the probability of {label!r}", chance, closed=True)
            for label, chance in propensities.items()
        )
        if abs(total - 1) > TOLERANCE:
            raise ValueError(
                f"the arms' probabilities sum to {total:.9g}, and must sum to 1; list every arm, "
                "and write a third as 1/3"
            )
    else:
        chance = _checks.fraction("the probability of each arm", propensities, closed=True)
        if not chance or abs(round(1 / chance) * chance - 1) > TOLERANCE:
            raise ValueError(
                f"no number of arms with a probability of {chance:g} each would sum to 1; write a "
                "third as 1/3, or give each arm's own, as {'email': 0.8, 'none': 0.2}"
            )


def name_of(allocation: Any) -> str:
    """Return a name for the policy that an allocation is, which equal allocations share."""
    if not isinstance(allocation, Mapping):
        return f"{round(1 / allocation)} even arms"
    return ", ".join(sorted(f"{label}={chance:.6g}" for label, chance in allocation.items()))


def of_actions(
    allocation: float | Mapping[Cell, float],
    steps: Steps,
    actions: np.ndarray | None,
    *,
    is_whole_log: bool,
) -> np.ndarray:
    """Return the probability of each row's action, after checking the actions against the arms."""
    n_rows = len(steps.roles["reward"])
    if not isinstance(actions, np.ndarray) or actions.size != n_rows:
        if isinstance(allocation, Mapping):
            raise ValueError("probabilities by arm need one column of actions; name it in columns")
        return np.full(n_rows, float(allocation))
    logged, codes = _cells.distinct(actions.ravel())
    if steps.action_labels is not None:
        logged = [steps.action_labels[number] for number in logged]

    if not isinstance(allocation, Mapping):
        n_arms = round(1 / allocation)
        must_show_all = is_whole_log and n_rows * allocation >= _ROWS_FOR_AN_ARM_TO_SHOW
        if len(logged) > n_arms or (len(logged) < n_arms and must_show_all):
            raise ValueError(
                f"the log has {len(logged):,} actions, and at {allocation:g} each their "
                f"probabilities sum to {len(logged) * allocation:g}; they must sum to 1"
            )
        return np.full(n_rows, 1 / n_arms)

    places = _cells.places(logged, list(allocation))
    probs = np.append(list(allocation.values()), 0.0)[places][codes]
    problem = f"has no probability among those of the arms {list(allocation)!s:.200}; add it"
    steps.refuse("action", probs == 0, problem)
    return np.asarray(probs)
