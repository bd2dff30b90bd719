"""Importance sampling: a candidate's weights and the rewards in, samples or estimates out."""

from safe_rl.estimators.samples import Stopped

__all__ = ["Stopped"]
