"""Confidence bounds on the mean of some samples. They know nothing of policies or episodes.

A sample's *floor* and *ceiling* are the least and the greatest value that it could have taken.
Numbers of theorems and algorithms refer to Thomas, *Safe Reinforcement Learning* (2015).
"""

from safe_rl.bounds.methods import confidence, lower_bound, predicted_bound, upper_bound

__all__ = ["confidence", "lower_bound", "predicted_bound", "upper_bound"]
