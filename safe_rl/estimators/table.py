"""Where an estimator's name becomes an estimator."""

from typing import Any, TypeAlias

from safe_rl import _checks, _plugins
from safe_rl.estimators.base import Estimator
from safe_rl.estimators.budgeted import Budgeted
from safe_rl.estimators.stopped import Stopped

EstimatorLike: TypeAlias = str | Estimator
"""A name such as "auto", "is", "npdis" or "budgeted"; or a `Stopped` or a `Budgeted`."""

_ALL: dict[str, Estimator] = _plugins.gather("safe_rl.estimators", "ESTIMATORS")


def named(estimator: EstimatorLike | dict[str, Any]) -> Estimator:
    """The estimator that a name, or a stored form, stands for."""
    if isinstance(estimator, Estimator):
        return estimator
    if isinstance(estimator, dict) and estimator.keys() == {"cap", "centre"}:
        return Stopped(**estimator)
    if isinstance(estimator, dict) and estimator.keys() == {"name", "cap", "centre"}:
        return Budgeted(estimator["cap"], estimator["centre"])
    return _ALL[_checks.choice("estimator", estimator, _ALL)]
