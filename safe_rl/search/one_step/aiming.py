"""Aiming far enough inside each limit, by putting a price on it.

With a price λ on a cost, a row gets the action with the most return less λ times cost. Treating
only those rows is the same as ranking all rows by gain for each unit of cost, and going down the
list until the budget is spent. The constants here are tuned choices.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import log_ndtr

from safe_rl.data.episodes import Episodes
from safe_rl.estimators.base import Estimator
from safe_rl.estimators.trace import Trace, trace
from safe_rl.gate import Rung
from safe_rl.policies import Policy
from safe_rl.search.proposal import EXPLORE, Proposal
from safe_rl.search.upcoming import UpcomingCheck, UpcomingTest

# The standard errors by which each rung's bound is meant to clear a limit. The first all but surely
# passes, and the gate then goes on towards the limit for as long as its episodes allow.
_CLEARANCES = (3.5, 2.6, 1.8, 1.1, 0.5)
_MOST_EPISODES = 8000  # on which estimators are chosen; more would take longer, and gain little
_PRICE_RANGE = (1e-5, 1e5)  # in units of the return's range, for a limit's whole range
_ROUNDS = 3  # over the limits, if there are several


@dataclass(frozen=True)
class Found:
    """A `Found` is a policy with its value in each check, and those values' standard errors."""

    policy: Policy
    values: np.ndarray
    errors: np.ndarray

    @classmethod
    def of(cls, policy: Policy, row_scores: np.ndarray) -> "Found":
        """Describe a policy, given the scores of its actions with shape (checks, rows)."""
        errors = row_scores.std(axis=1) / np.sqrt(row_scores.shape[1])
        return cls(policy, row_scores.mean(axis=1), errors)


@dataclass(frozen=True)
class Precision:
    """A `Precision` says how each check of the test would measure a policy.

    Attributes:
        estimators: The estimator to test with.
        widths: How far the bound would lie below the estimate.
        errors: The standard error of that estimate.
    """

    estimators: Sequence[Estimator]
    widths: np.ndarray
    errors: np.ndarray

    @classmethod
    def of(cls, policy: Policy, train: Episodes, upcoming: UpcomingTest) -> "Precision":
        """Choose the estimators for a policy on training episodes, and predict their precision."""
        scored = trace(policy, train[:: 1 + len(train) // _MOST_EPISODES])
        estimators, widths, errors = zip(
            *(_precision(check, scored) for check in upcoming.checks), strict=True
        )
        return cls(estimators, np.array(widths), np.array(errors))

    def clearances(self, found: Found, thresholds: np.ndarray) -> np.ndarray:
        """Return the standard errors by which each bound is predicted to clear its threshold."""
        return np.asarray((found.values - self.widths - thresholds) / self.total_errors(found))

    def total_errors(self, found: Found) -> np.ndarray:
        """Return the noise of the test and of the training episodes together."""
        return np.maximum(np.hypot(self.errors, found.errors), 1e-12)


def _precision(check: UpcomingCheck, scored: Trace) -> tuple[Estimator, float, float]:
    estimator = check.choose_estimator(scored)
    quantity = check.plan.quantity
    samples = quantity.samples(estimator.for_forecasts(check.plan.bound), scored)
    design = quantity.design(scored.data)
    members = quantity.members(scored.data)
    if members is not None:
        samples = samples[members]
        design = design[members]
    samples = design.independent(samples)
    if len(samples) < 2:  # the subgroup has hardly come up
        return estimator, 0.0, 1.0
    size = max(round(check.size * len(samples) / len(scored.data)), 2)
    bound = samples.predict(check.plan.bound, check.plan.delta, size, 0, quick=True)
    width = float(np.clip(samples.estimate - bound, 0, 1))
    return estimator, width, float(samples.values.std() / np.sqrt(size))


def prices_for(
    values_at: Callable[[np.ndarray], np.ndarray], needs: np.ndarray, halvings: int
) -> np.ndarray:
    """Return the least prices at which the best policy meets each limit's need, by bisection.

    Args:
        values_at: Gives each check's value for the policy that is best at some prices.
        needs: The value that each limit's check must reach.
        halvings: The steps of each bisection.

    Returns:
        A price for each check. The return's, which comes first, is 1.
    """
    prices = np.append(1.0, np.zeros(len(needs)))
    for _ in range(_ROUNDS if len(needs) > 1 else 1):
        for place, need in enumerate(needs, start=1):
            prices[place] = 0
            if values_at(prices)[place] >= need:
                continue
            too_low, enough = _PRICE_RANGE
            for _ in range(halvings):
                prices[place] = np.sqrt(too_low * enough)
                if values_at(prices)[place] >= need:
                    enough = prices[place]
                else:
                    too_low = prices[place]
            prices[place] = enough
    return prices


def first_needs(thresholds: np.ndarray, upcoming: UpcomingTest) -> np.ndarray:
    """Return a first guess at the value that each limit's check must reach for a likely pass."""
    return np.asarray(thresholds[1:] + [check.wanted_slack for check in upcoming.on_limits])


def ladder(
    best_for: Callable[[np.ndarray], Found],
    first_guess: Found,
    precision: Precision,
    thresholds: np.ndarray,
    upcoming: UpcomingTest,
) -> Proposal:
    """Return policies ever nearer to the limits, from the one that is likeliest to pass.

    Args:
        best_for: Gives the policy with the most return that meets a need for each limit.
        first_guess: What `best_for` gives for `first_needs`.
        precision: The test's precision for that policy.
        thresholds: The value that each check's bound must reach.
        upcoming: The test.
    """
    found = [first_guess]
    if upcoming.on_limits:
        errors = precision.total_errors(first_guess)
        found = [best_for((thresholds + precision.widths + z * errors)[1:]) for z in _CLEARANCES]
    clearances = np.array([precision.clearances(each, thresholds) for each in found])
    first = int(log_ndtr(clearances).sum(axis=1).argmax())
    kept = [found[first]]
    for each in found[first + 1 :]:
        if each.values[0] > kept[-1].values[0]:
            kept.append(each)
    on_return, *on_limits = precision.estimators
    tunings = upcoming.tunings(on_limits)
    rungs = [Rung(each.policy, on_return, if_uncovered=EXPLORE, tunings=tunings) for each in kept]
    return Proposal(rungs, promising=bool(clearances[first].min() >= 0))
