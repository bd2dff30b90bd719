"""Off-policy estimates and confidence bounds, in the env's own units (thesis chapters 3 and 4)."""

import warnings
from typing import Any, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit

from safe_rl import _checks
from safe_rl.bounds import methods
from safe_rl.data.episodes import Episodes
from safe_rl.data.labelled import check_labels
from safe_rl.data.log import Log, as_log
from safe_rl.estimators import table
from safe_rl.estimators.base import Estimator
from safe_rl.estimators.design import Design
from safe_rl.estimators.importance import IS
from safe_rl.estimators.quantity import Quantity
from safe_rl.estimators.self_normalised import CWPDIS, WIS, steadiest
from safe_rl.estimators.table import EstimatorLike
from safe_rl.estimators.trace import Trace, trace
from safe_rl.evaluation import guards
from safe_rl.evaluation.candidates import as_candidate, depends_on
from safe_rl.evaluation.evidence import Evidence
from safe_rl.evaluation.gathering import gather
from safe_rl.evaluation.method import Method
from safe_rl.evaluation.question import Question
from safe_rl.evaluation.results import Bound, RiskCurve, UpperBound
from safe_rl.objectives.outcomes import Negated, Outcome, Return
from safe_rl.policies.base import PolicyLike

_FITTED = "The policy was fitted on some of these episodes, so the bound is optimistic."
_TUNING_DELTA = 0.05  # "auto" tunes for the usual δ, where a function asks about many values of δ
# `confidence` searches between these log-odds of δ, which is from about 1e-11 to 1 − 6e-6. Beyond
# them an answer would differ from 1 or from 0 by less than matters.
_LEAST_LOG_ODDS = -25
_MOST_LOG_ODDS = 12
# From about 0.001 to 0.95, evenly spaced in log-odds so that the small values get enough points.
_CURVE_DELTAS = expit(np.linspace(-7, 3, 31))


class BoundOptions(TypedDict, total=False):
    """`BoundOptions` types the keyword options of `hcope`, which other functions take too."""

    estimator: EstimatorLike
    bound: str
    seed: int | None
    max_ratio: float | None
    n_jobs: int | None


def _gather(
    policy: PolicyLike,
    data: Log,
    delta: float,
    options: BoundOptions,
    *,
    negated: bool = False,
) -> tuple[Evidence, tuple[str, ...]]:
    """Return the evidence on the policy's return, or on its negation, and any caveats."""
    candidate = as_candidate(policy)
    data = as_log(data)
    method_options: dict[str, Any] = dict(options)
    n_jobs = method_options.pop("n_jobs", None)
    outcome = Negated.of(Return(data.spec)) if negated else Return(data.spec)
    question = Question(Quantity(outcome), Method.named(**method_options))
    delta = _checks.fraction("delta", delta)
    (evidence,) = gather(candidate, data, [question], delta=delta, n_jobs=n_jobs)
    caveats = (_FITTED,) if depends_on([candidate], evidence) else ()
    return evidence, caveats


def _warn_if_estimated(evidence: Evidence) -> None:
    """Warn of estimated probabilities, for a result that is a bare number and so has no label."""
    if evidence.overlap is not None:
        warnings.warn(guards.ESTIMATED, stacklevel=3)


def estimate(policy: PolicyLike, data: Episodes, *, estimator: str = "cwpdis") -> float:
    """Return a point estimate of the policy's expected return, with no guarantee.

    Args:
        policy: A policy, an SB3 model, or the name of a column of its probabilities.
        data: The logged episodes.
        estimator: is, pdis, npdis, wis, wpdis, cwpdis, or the doubly robust dr and wdr. For a
            clipped return, and on a log with units or weights, cwpdis is wis.

    Examples:
        >>> import safe_rl as srl
        >>> env = "SafeRL/SimpleGridworld-v0"
        >>> data = srl.collect(env, srl.baseline_policy(env), 500, seed=0)
        >>> candidate = srl.TabularPolicy.from_probs([[0.1, 0.4, 0.1, 0.4]] * 16)
        >>> srl.estimate(candidate, data) > float(data.returns.mean())
        True
    """
    chosen = table.named(estimator)
    if not isinstance(data, Episodes) or not len(data):
        raise ValueError("there are no episodes to estimate from; pass a non-empty Episodes")
    if chosen is CWPDIS:
        chosen = steadiest(data.spec)
    chosen.check_applies(data.spec)
    candidate = as_candidate(policy)
    check_labels(candidate, data, whole=True)
    if data.estimated:
        warnings.warn(guards.ESTIMATED, stacklevel=2)
    return point_estimate(chosen, trace(candidate, data), Return(data.spec))


def point_estimate(estimator: Estimator, scored: Trace, outcome: Outcome) -> float:
    """Return an estimator's estimate, with the log's units or sampling weights allowed for."""
    design = Design.of(scored.data)
    if design.is_simple:
        return estimator.estimate(scored, outcome)
    in_user_units = Quantity(outcome).in_user_units
    if estimator in (WIS, CWPDIS):
        return in_user_units(design.independent(IS.samples(scored, outcome)).steady)
    if not estimator.exact:
        raise ValueError(f"{estimator} cannot allow for a log's units or weights; use wis or is")
    return in_user_units(design.independent(estimator.samples(scored, outcome)).estimate)


def hcope(
    policy: PolicyLike,
    data: Log,
    delta: float = 0.05,
    *,
    estimator: EstimatorLike = "auto",
    bound: str = "gaffke",
    seed: int | None = 0,
    max_ratio: float | None = None,
    n_jobs: int | None = None,
) -> Bound:
    """Return a 1−δ lower bound on the policy's expected return, from another policy's episodes.

    This is the thesis's high-confidence off-policy evaluation, Algorithms 4.8 to 4.11.

    Args:
        policy: A policy, an SB3 model, or the name of a column of its probabilities. It must have
            been chosen without looking at `data`.
        data: `Episodes`, or `Shards` for logs larger than memory.
        delta: The chance that the bound exceeds the true value.
        estimator: "auto", is, pdis, npdis, wis, cwpdis, stopped, budgeted or modelled; or an
            `estimators.Stopped` or `estimators.Budgeted`.
        bound: A method of `bounds.lower_bound`, or "bea".
        seed: For the bounds that draw random numbers: cut, cut+am and bca.
        max_ratio: The largest possible ratio of action probabilities, for ch, mpeb, bm and PDIS.
            It is worked out when both policies are tabular.
        n_jobs: Worker processes for `Shards`.

    Examples:
        >>> import safe_rl as srl
        >>> env = "SafeRL/SimpleGridworld-v0"
        >>> data = srl.collect(env, srl.baseline_policy(env), 500, seed=0)
        >>> candidate = srl.TabularPolicy.from_probs([[0.1, 0.4, 0.1, 0.4]] * 16)
        >>> srl.hcope(candidate, data).lower < srl.envs.exact_value(env, candidate)
        True
    """
    options = BoundOptions(
        estimator=estimator, bound=bound, seed=seed, max_ratio=max_ratio, n_jobs=n_jobs
    )
    evidence, caveats = _gather(policy, data, delta, options)
    return evidence.describe(float(delta), caveats)


def hcope_upper(
    policy: PolicyLike, data: Log, delta: float = 0.05, **options: Unpack[BoundOptions]
) -> UpperBound:
    """Return a 1−δ upper bound on the policy's expected return.

    It is minus the lower bound on the negated rewards (thesis §4.9.2).

    Args:
        policy: As in `hcope`.
        data: `Episodes` or `Shards`.
        delta: The chance that the bound falls below the true value.
        **options: Those of `hcope`.

    Examples:
        >>> import safe_rl as srl
        >>> env = "SafeRL/SimpleGridworld-v0"
        >>> policy = srl.baseline_policy(env)
        >>> srl.hcope_upper(policy, srl.collect(env, policy, 500, seed=0)).upper < -8.8
        True
    """
    evidence, caveats = _gather(policy, data, delta, options, negated=True)
    on_negation = evidence.describe(float(delta), caveats)
    return UpperBound(
        upper=-on_negation.lower,
        estimate=-on_negation.estimate,
        exact=on_negation.exact,
        delta=on_negation.delta,
        clipping=None if on_negation.clipping is None else on_negation.clipping.negated(),
    )


def predicted_bound(
    policy: PolicyLike,
    data: Log,
    delta: float = 0.05,
    *,
    episodes: int,
    **options: Unpack[BoundOptions],
) -> float:
    """Predict what `hcope` would give on more or fewer episodes (thesis Algorithms 5.1 and 5.2).

    Args:
        policy: As in `hcope`.
        data: The episodes at hand.
        delta: The δ of the bound to predict.
        episodes: How many episodes the bound would get.
        **options: Those of `hcope`. The bound is gaffke, betting, cut, cut+am, ttest or bca.

    Examples:
        >>> import safe_rl as srl
        >>> policy = srl.baseline_policy("CartPole-v1")
        >>> data = srl.collect("CartPole-v1", policy, 100, seed=0)
        >>> srl.predicted_bound(policy, data, episodes=10_000) > srl.hcope(policy, data).lower
        True
    """
    methods.named(options.get("bound", "gaffke"), "bound for a prediction", lambda b: b.predict)
    size = _checks.count("episodes", episodes, least=2)
    evidence, _ = _gather(policy, data, delta, options)
    _warn_if_estimated(evidence)
    return evidence.predict(delta, size)


def confidence(
    policy: PolicyLike, data: Log, value: float, **options: Unpack[BoundOptions]
) -> float:
    """Return the largest confidence 1−δ at which `hcope` reaches `value` (thesis Corollary 7).

    Args:
        policy: As in `hcope`.
        data: `Episodes` or `Shards`.
        value: The lower bound to be confident in, in the env's units.
        **options: Those of `hcope`; "auto" tunes for δ = 0.05.

    Examples:
        >>> import safe_rl as srl
        >>> policy = srl.baseline_policy("CartPole-v1")
        >>> data = srl.collect("CartPole-v1", policy, 100, seed=0)
        >>> round(srl.confidence(policy, data, srl.hcope(policy, data).lower), 2)
        0.95
    """
    value = _checks.finite("value", value)
    evidence, _ = _gather(policy, data, _TUNING_DELTA, options)
    _warn_if_estimated(evidence)
    return methods.invert(
        lambda delta: evidence.lower(delta) - value, _LEAST_LOG_ODDS, _MOST_LOG_ODDS
    )


def risk_curve(
    policy: PolicyLike,
    data: Log,
    *,
    deltas: ArrayLike | None = None,
    **options: Unpack[BoundOptions],
) -> RiskCurve:
    """Return the lower bound at each of many values of δ (thesis §4.10.4).

    Args:
        policy: As in `hcope`.
        data: `Episodes` or `Shards`.
        deltas: The values of δ; by default 31 of them, from 0.001 to 0.95.
        **options: Those of `hcope`; "auto" tunes for δ = 0.05.

    Examples:
        >>> import safe_rl as srl
        >>> policy = srl.baseline_policy("CartPole-v1")
        >>> data = srl.collect("CartPole-v1", policy, 100, seed=0)
        >>> cautious, bold = srl.risk_curve(policy, data, deltas=[0.01, 0.2]).lower.tolist()
        >>> cautious < bold
        True
    """
    evidence, caveats = _gather(policy, data, _TUNING_DELTA, options)
    return curve(evidence, deltas, caveats)


def curve(
    evidence: Evidence, deltas: ArrayLike | None = None, caveats: tuple[str, ...] = ()
) -> RiskCurve:
    """Return what `risk_curve` does, from evidence that has been gathered already."""
    given = _CURVE_DELTAS if deltas is None else np.ravel(deltas)
    checked = np.array([_checks.fraction("delta", delta) for delta in given])
    in_full = evidence.in_full
    return RiskCurve(
        deltas=checked,
        lower=np.array([evidence.lower(delta) for delta in checked]),
        estimate=in_full.quantity.in_user_units(in_full.samples.steady),
        behavior_estimate=in_full.quantity.in_user_units(in_full.samples.logged),
        exact=evidence.is_exact(caveats),
        clipping=evidence.clipping,
    )
