"""A confidence band on the distribution of a policy's return.

It bounds the distribution function from both sides at a few points, and holds between them because
that function never falls (Chandak et al., "Universal Off-Policy Evaluation", 2021).
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from safe_rl import _checks
from safe_rl.bounds.betting import from_counts
from safe_rl.data.log import Log, as_log
from safe_rl.data.returns import ReturnSpec
from safe_rl.estimators.base import Quantity
from safe_rl.estimators.survey import NO_PILOT, Pilot, Survey
from safe_rl.estimators.weighted import relative_weights
from safe_rl.evaluation.evidence import Method
from safe_rl.evaluation.gathering import Question, gather
from safe_rl.evaluation.off_policy import as_candidate, depends_on
from safe_rl.objectives.statistics import RETURN, Reaches, Total, between
from safe_rl.policies.base import PolicyLike

_SHARES = (0.02, 0.06, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95, 0.999)  # of the pilot, below each point
_LEAST_FOR_PILOT, _EVEN_POINTS = 100, 25


@dataclass(frozen=True)
class Band:
    """Limits on the chance that an episode's return is at most x, for all x at once.

    Attributes:
        points: The returns at which it was bounded, in order.
        lower: At each, the least chance of a return at or below it.
        upper: The greatest.
        below: The greatest chance of a return below the first point.
        estimate: At each point, that chance by WIS.
        delta: The chance that the distribution leaves the band anywhere.
        exact: False if that may be exceeded.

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
        """The least and the greatest chance of a return at or below x.

        Args:
            x: A return, or an array of them.
        """
        passed = np.searchsorted(self.points, x, "right")
        return np.append(0, self.lower)[passed], np.append(self.below, self.upper)[passed]

    @classmethod
    def _of(
        cls, points: np.ndarray, least: np.ndarray, estimate: np.ndarray, delta: float, exact: bool
    ) -> "Band":
        """From lower bounds on the chances of at most, and then of at least, each point."""
        at_most, at_least = least.reshape(2, -1)
        upper = np.append(np.minimum.accumulate(1 - at_least[::-1])[::-1], 1)
        lower = np.maximum.accumulate(at_most)
        return cls(points, lower, upper[1:], float(upper[0]), estimate, delta, exact)


def return_band(
    policy: PolicyLike,
    data: Log,
    delta: float = 0.05,
    *,
    points: ArrayLike | None = None,
    n_jobs: int | None = None,
) -> Band:
    """A 1−δ confidence band on the whole distribution of the policy's unclipped return.

    Args:
        policy: As in `hcope`.
        data: `Episodes` or `Shards`.
        delta: The chance that the distribution leaves the band anywhere.
        points: The returns at which to bound it, chosen without looking at `data`. By default a
            tenth of the episodes choose them, and are left out.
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
    candidate, data, delta = as_candidate(policy), as_log(data), _checks.fraction("delta", delta)
    survey = Survey(candidate, data, n_jobs)
    if points is None:
        marks, pilot = _points(survey, data.spec)
    else:
        marks, pilot = np.unique([_checks.finite("a point", x) for x in np.ravel(points)]), NO_PILOT
    if not len(marks):
        raise ValueError("points is empty; pass some returns, or leave it out")
    unit, method = between(data.spec.horizon, 0, 1), Method.named()
    outcomes = [Reaches(unit, Total(RETURN), sign, sign * x) for sign in (-1, 1) for x in marks]
    questions = [Question(Quantity(outcome), method, pilot=pilot) for outcome in outcomes]
    found = gather(candidate, data, questions, delta / len(outcomes), n_jobs, survey)
    least = np.array([evidence.lower(delta / len(outcomes)) for evidence in found])
    estimate = np.array([evidence.samples.steady for evidence in found[: len(marks)]])
    fitted = depends_on([candidate], found[0])
    return Band._of(marks, least, estimate, delta, found[0].is_exact(()) and not fitted)


def _points(survey: Survey, spec: ReturnSpec) -> tuple[np.ndarray, Pilot]:
    if survey.size < _LEAST_FOR_PILOT:
        return np.linspace(spec.low, spec.high, len(_SHARES)), NO_PILOT
    returns, weights = survey.trace.data.returns, relative_weights(survey.trace.final_log_weights)
    points = np.quantile(returns, _SHARES, method="inverted_cdf", weights=weights + 1e-9)
    return np.unique(points), survey.pilot


def of_own_returns(returns: np.ndarray, spec: ReturnSpec, delta: float) -> Band:
    """The band from a policy's own episodes. It holds wherever a sequential test stopped."""
    points = np.linspace(spec.low, spec.high, _EVEN_POINTS)
    hits = np.concatenate([returns <= points[:, None], returns >= points[:, None]]).sum(axis=1)
    counts = np.column_stack([len(returns) - hits, hits])
    least = np.array([from_counts(np.arange(2.0), row, delta / len(hits)) for row in counts])
    return Band._of(points, least, hits[: len(points)] / len(returns), delta, True)
