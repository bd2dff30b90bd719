"""Confidence bounds on a mean: arrays in, a number out."""

from safe_rl.bounds.methods import confidence, lower_bound, predicted_bound, upper_bound

__all__ = ["confidence", "lower_bound", "predicted_bound", "upper_bound"]
