"""Importance sampling: a candidate's weights and an outcome in, samples out."""

from safe_rl.estimators.budgeted import Budgeted
from safe_rl.estimators.stopped import Stopped

__all__ = ["Budgeted", "Stopped"]
