"""A confidence band on the distribution of a policy's return.

The band bounds the distribution function from both sides at a few points. It holds between them
because that function never falls (Chandak et al., "Universal Off-Policy Evaluation", 2021).
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from safe_rl import _checks
from safe_rl.bounds.betting import from_counts
from safe_rl.data.log import Log, as_log
from safe_rl.data.returns import RETURN, ReturnSpec
from safe_rl.estimators.quantity import Quantity
from safe_rl.estimators.survey import NO_PILOT, Pilot, Survey
from safe_rl.estimators.weighted import relative_weights
from safe_rl.evaluation.candidates import as_candidate, depends_on
from safe_rl.evaluation.gathering import gather
from safe_rl.evaluation.method import Method
from safe_rl.evaluation.question import Question
from safe_rl.objectives.statistics import Reaches, Total, between
from safe_rl.policies.base import PolicyLike

# The choice of points affects only how tight the band is, and these numbers are judgement calls.
# More points leave smaller gaps, but they share δ, so each is bounded more loosely.
_QUANTILES = (0.02, 0.06, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95, 0.999)  # of the pilot's returns
_LEAST_FOR_PILOT = 100  # a log of fewer episodes gets evenly spaced points
_ON_POLICY_POINTS = 25
_LEAST_WEIGHT = 1e-9  # keeps the quantiles defined when every importance weight is 0


@dataclass(frozen=True)
class Band:
    """A `Band` bounds the chance that an episode's return is at most x, for all x at once.

    Attributes:
        points: The returns at which that chance was bounded, in increasing order.
        lower: For each point, the least chance of a return at or below it.
        upper: For each point, the greatest such chance. It holds all the way to the next point.
        below: The greatest chance of a return below the first point.
        estimate: For each point, the chance of a return at or below it, as estimated by weighted
            importance sampling.
        delta: The chance that the distribution leaves the band anywhere.
        exact: False if the chance of leaving the band may exceed δ.

    Examples:
        >>> import safe_rl as srl
        >>> policy = srl.baseline_policy("CartPole-v1")
        >>> band = srl.return_band(policy, srl.collect("CartPole-v1", policy, 1000, seed=0))
        >>> lower, upper = band.at(20)
        >>> bool(0.3 < lower < upper < 0.8)
        True
    """

    points: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    below: float
    estimate: np.ndarray
    delta: float
    exact: bool

    def at(self, x: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the least and the greatest chance of a return at or below x.

        Args:
            x: A return, or an array of them.
        """
        points_passed = np.searchsorted(self.points, x, "right")
        return np.append(0, self.lower)[points_passed], np.append(self.below, self.upper)[
            points_passed
        ]


def _band_from(
    points: np.ndarray,
    *,
    at_most: np.ndarray,
    at_least: np.ndarray,
    estimate: np.ndarray,
    delta: float,
    exact: bool,
) -> Band:
    """Build a band from lower bounds on P(G ≤ x) and on P(G ≥ x), at each point x."""
    # A distribution function never falls. So a lower bound also holds at every later point, and an
    # upper bound on P(G < x), which is 1 − P(G ≥ x), also holds at every earlier one.
    lower = np.maximum.accumulate(at_most)
    upper_below_point = np.minimum.accumulate(1 - at_least[::-1])[::-1]
    return Band(
        points=points,
        lower=lower,
        upper=np.append(upper_below_point[1:], 1),
        below=float(upper_below_point[0]),
        estimate=estimate,
        delta=delta,
        exact=exact,
    )


def return_band(
    policy: PolicyLike,
    data: Log,
    delta: float = 0.05,
    *,
    points: ArrayLike | None = None,
    n_jobs: int | None = None,
) -> Band:
    """Return a 1−δ confidence band on the whole distribution of the policy's unclipped return.

    Args:
        policy: As in `hcope`.
        data: `Episodes` or `Shards`.
        delta: The chance that the distribution leaves the band anywhere.
        points: The returns at which to bound the distribution, chosen without looking at `data`.
            By default a tenth of the episodes choose them, and are left out.
        n_jobs: Worker processes for `Shards`.

    Examples:
        >>> import safe_rl as srl
        >>> env = "SafeRL/SimpleGridworld-v0"
        >>> data = srl.collect(env, srl.baseline_policy(env), 2000, seed=0)
        >>> candidate = srl.TabularPolicy.from_probs([[0.1, 0.4, 0.1, 0.4]] * 16)
        >>> lower, upper = srl.return_band(candidate, data).at(-10)
        >>> bool(0.5 < lower < upper < 0.8)
        True
    """
    candidate = as_candidate(policy)
    data = as_log(data)
    delta = _checks.fraction("delta", delta)
    survey = Survey(candidate, data, n_jobs)
    if points is None:
        marks, pilot = _chosen_points(survey, data.spec)
    else:
        marks = np.unique([_checks.finite("a point", x) for x in np.ravel(points)])
        pilot = NO_PILOT
    if not len(marks):
        raise ValueError("points is empty; pass some returns, or leave it out")

    # A sign of −1 asks for the chance of at most x, and a sign of 1 for that of at least x.
    zero_or_one = between(data.spec.horizon, 0, 1)
    outcomes = [
        Reaches(spec=zero_or_one, total=Total(RETURN), sign=sign, mark=sign * x)
        for sign in (-1, 1)
        for x in marks
    ]
    method = Method.named()
    questions = [Question(Quantity(outcome), method, pilot=pilot) for outcome in outcomes]
    delta_each = delta / len(questions)
    found = gather(candidate, data, questions, delta=delta_each, n_jobs=n_jobs, survey=survey)
    on_at_most = found[: len(marks)]
    on_at_least = found[len(marks) :]
    return _band_from(
        marks,
        at_most=np.array([evidence.lower(delta_each) for evidence in on_at_most]),
        at_least=np.array([evidence.lower(delta_each) for evidence in on_at_least]),
        estimate=np.array([evidence.samples.steady for evidence in on_at_most]),
        delta=delta,
        exact=found[0].is_exact(caveats=()) and not depends_on([candidate], found[0]),
    )


def _chosen_points(survey: Survey, spec: ReturnSpec) -> tuple[np.ndarray, Pilot]:
    """Return the points at which to bound, and the episodes that chose them."""
    if survey.size < _LEAST_FOR_PILOT:
        return np.linspace(spec.low, spec.high, len(_QUANTILES)), NO_PILOT
    returns = survey.trace.data.returns
    weights = relative_weights(survey.trace.final_log_weights) + _LEAST_WEIGHT
    points = np.quantile(returns, _QUANTILES, method="inverted_cdf", weights=weights)
    return np.unique(points), survey.pilot


def of_own_returns(returns: np.ndarray, spec: ReturnSpec, delta: float) -> Band:
    """Return the band from a policy's own episodes. It holds wherever a sequential test stopped."""
    points = np.linspace(spec.low, spec.high, _ON_POLICY_POINTS)
    delta_each = delta / (2 * len(points))

    def least_chances(counts: np.ndarray) -> np.ndarray:
        """Return a betting bound on the chance of each event, from how often it happened."""
        values = np.array([0.0, 1.0])
        tallies = np.column_stack([len(returns) - counts, counts])
        return np.array([from_counts(values, tally, delta_each) for tally in tallies])

    count_at_most = (returns <= points[:, None]).sum(axis=1)
    count_at_least = (returns >= points[:, None]).sum(axis=1)
    return _band_from(
        points,
        at_most=least_chances(count_at_most),
        at_least=least_chances(count_at_least),
        estimate=count_at_most / len(returns),
        delta=delta,
        exact=True,
    )
