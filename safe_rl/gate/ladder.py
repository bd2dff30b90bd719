"""The candidates of one off-policy test.

A *ladder* is a list of candidates in an order that is fixed beforehand, usually from the most
cautious to the boldest. Each candidate is a *rung*. The gate tests the rungs in order, stops at the
first failure, and keeps the last pass. A false pass needs the first bad rung to pass, so the whole
ladder costs one δ. Statisticians call this fixed-sequence testing.
"""

from dataclasses import dataclass
from typing import Any

from safe_rl.estimators.table import EstimatorLike

_USUAL_REMEDY = (
    "Run the candidate in a simulator (run_candidate=True, --run-candidate), or try a mixture with "
    "that one (blend) or a staged rollout."
)


@dataclass(frozen=True)
class Tuning:
    """A `Tuning` holds what training episodes chose for the test of one constraint.

    Attributes:
        estimator: The estimator, or None to leave the choice to "auto".
        pivot: CVaR's ν, or None to let a part of the log choose it.
    """

    estimator: EstimatorLike | None = None
    pivot: float | None = None


@dataclass(frozen=True)
class Rung:
    """A `Rung` is one candidate, with whatever training episodes chose for its test.

    Attributes:
        policy: A policy, an SB3 model, or the name of a column of its probabilities.
        estimator: The estimator for the return, or None to use the gate's.
        weight: For a blend, the candidate's share of the mixture.
        if_uncovered: The advice to give if the logs do not cover the candidate.
        tunings: One for each constraint after the return's, or none at all.
    """

    policy: Any
    estimator: EstimatorLike | None = None
    weight: float | None = None
    if_uncovered: str = _USUAL_REMEDY
    tunings: tuple[Tuning, ...] = ()
