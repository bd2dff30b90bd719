"""Off-policy estimators. They turn logged episodes into samples of a candidate policy's value.

The data flows like this:

1. `trace` scores the candidate on the episodes, which gives a `Trace` of importance weights.
2. An `Estimator` combines the trace with an outcome, such as the return, into `Samples`.
3. The log's `Design` makes those samples independent, if episodes share a user or were thinned.
4. `Samples.lower` hands them to a confidence bound.

All values in this package are normalised so that an outcome lies in [0, 1], unless a docstring
says "in the user's units". Numbers such as (3.17) and §3.5 refer to Thomas, *Safe Reinforcement
Learning* (2015). docs/methods.md derives the estimators that are not in that thesis.
"""

from safe_rl.estimators.budgeted import Budgeted
from safe_rl.estimators.paired import Paired
from safe_rl.estimators.stopped import Stopped

__all__ = ["Budgeted", "Paired", "Stopped"]
