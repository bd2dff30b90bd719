"""Looks up an estimator by its name."""

from typing import Any, TypeAlias

from safe_rl import _checks, _plugins
from safe_rl.estimators.base import Estimator
from safe_rl.estimators.budgeted import Budgeted
from safe_rl.estimators.paired import Paired
from safe_rl.estimators.stopped import Stopped

EstimatorLike: TypeAlias = str | Estimator
"""A name such as "auto", "is", "npdis" or "budgeted"; or one of `safe_rl.estimators`."""

_BY_NAME: dict[str, Estimator] = _plugins.gather("safe_rl.estimators", "ESTIMATORS")


def named(estimator: EstimatorLike | dict[str, Any]) -> Estimator:
    """Return the estimator that a name, or a dict from `Estimator.to_state`, stands for."""
    if isinstance(estimator, Estimator):
        return estimator
    if isinstance(estimator, dict) and estimator.keys() == {"cap", "centre"}:
        return Stopped(cap=estimator["cap"], centre=estimator["centre"])
    if isinstance(estimator, dict) and estimator.keys() == {"name", "cap", "centre"}:
        return Budgeted(cap=estimator["cap"], centre=estimator["centre"])
    if isinstance(estimator, dict) and estimator.keys() == {"name", "centre", "floor"}:
        return Paired(centre=estimator["centre"], floor=estimator["floor"])
    return _BY_NAME[_checks.choice("estimator", estimator, _BY_NAME)]
