"""Off-policy estimates and confidence bounds, in the env's own units (thesis chapters 3 and 4)."""

import warnings
from collections.abc import Callable, Sequence
from typing import TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit

from safe_rl import _checks, identity
from safe_rl.bounds import methods
from safe_rl.data.episodes import Episodes
from safe_rl.data.labelled import check_labels
from safe_rl.data.log import Log, as_log
from safe_rl.data.returns import ReturnSpec
from safe_rl.estimators import table
from safe_rl.estimators.base import Estimator, Quantity
from safe_rl.estimators.design import Design
from safe_rl.estimators.importance import IS
from safe_rl.estimators.self_normalised import CWPDIS, WIS, steadiest
from safe_rl.estimators.table import EstimatorLike
from safe_rl.estimators.trace import Candidate, Trace, trace
from safe_rl.evaluation import guards
from safe_rl.evaluation.evidence import Evidence, Method
from safe_rl.evaluation.gathering import Question, gather
from safe_rl.evaluation.results import Bound, RiskCurve, UpperBound
from safe_rl.objectives.outcomes import Negated, Outcome, Return
from safe_rl.policies.base import PolicyLike
from safe_rl.policies.coercion import as_policy

_FITTED = "The policy was fitted on some of these episodes, so the bound is optimistic."


class BoundOptions(TypedDict, total=False):
    """The keyword options of `hcope`."""

    estimator: EstimatorLike
    bound: str
    seed: int | None
    max_ratio: float | None
    n_jobs: int | None


def as_candidate(policy: PolicyLike) -> Candidate:
    """A column's name as it is, and anything else as a policy."""
    return policy if isinstance(policy, str) else as_policy(policy)


def depends_on(candidates: Sequence[Candidate], evidence: Evidence) -> bool:
    """Return whether a candidate or the estimator was fitted on these episodes or their units."""
    own = [each.fitted_on for each in candidates if not isinstance(each, str)]
    fitted = identity.merge(*own, evidence.method.estimator.fitted_on)
    episodes = evidence.log.identities
    return bool(identity.overlap(episodes, fitted)) or identity.share_a_unit(episodes, fitted)


def _gather(
    policy: PolicyLike,
    data: Log,
    delta: float,
    outcome: Callable[[ReturnSpec], Outcome] = Return,
    /,
    **options: Unpack[BoundOptions],
) -> tuple[Evidence, tuple[str, ...]]:
    """The evidence on one outcome, and any caveats."""
    n_jobs, candidate, data = options.pop("n_jobs", None), as_candidate(policy), as_log(data)
    question = Question(Quantity(outcome(data.spec)), Method.named(**options))  # type: ignore[misc]
    (evidence,) = gather(candidate, data, [question], _checks.fraction("delta", delta), n_jobs)
    return evidence, (_FITTED,) if depends_on([candidate], evidence) else ()


def _for_a_number(evidence: Evidence) -> Evidence:
    """A bare number cannot carry its label, so a warning does."""
    if evidence.overlap is not None:
        warnings.warn(guards.ESTIMATED, stacklevel=3)
    return evidence


def estimate(policy: PolicyLike, data: Episodes, *, estimator: str = "cwpdis") -> float:
    """A point estimate of the policy's expected return, with no guarantee.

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
    chosen = steadiest(data.spec) if chosen is CWPDIS else chosen
    chosen.check_applies(data.spec)
    check_labels(candidate := as_candidate(policy), data, whole=True)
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
    """A 1−δ lower bound on the policy's expected return (Algorithms 4.8 to 4.11).

    Args:
        policy: A policy, an SB3 model, or the name of a column of its probabilities. It must have
            been chosen without looking at `data`.
        data: `Episodes`, or `Shards` for logs larger than memory.
        delta: The chance that the bound exceeds the true value.
        estimator: "auto", is, pdis, npdis, wis, cwpdis, stopped, budgeted or modelled; or an
            `estimators.Stopped` or `estimators.Budgeted`.
        bound: A method of `bounds.lower_bound`, or "bea".
        seed: For the bounds that draw: cut, cut+am and bca.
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
    options = BoundOptions(estimator=estimator, bound=bound, seed=seed, max_ratio=max_ratio)
    evidence, caveats = _gather(policy, data, delta, **options | {"n_jobs": n_jobs})
    return evidence.describe(float(delta), caveats)


def hcope_upper(
    policy: PolicyLike, data: Log, delta: float = 0.05, **options: Unpack[BoundOptions]
) -> UpperBound:
    """A 1−δ upper bound on the policy's expected return, from the negated rewards (§4.9.2).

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
    evidence, caveats = _gather(policy, data, delta, lambda s: Negated.of(Return(s)), **options)
    mirrored = evidence.describe(float(delta), caveats)
    clipping = mirrored.clipping and mirrored.clipping.negated()
    return UpperBound(-mirrored.lower, -mirrored.estimate, mirrored.exact, mirrored.delta, clipping)


def predicted_bound(
    policy: PolicyLike,
    data: Log,
    delta: float = 0.05,
    *,
    episodes: int,
    **options: Unpack[BoundOptions],
) -> float:
    """What `hcope` is predicted to give on more or fewer episodes (Algorithms 5.1 and 5.2).

    Args:
        policy: As in `hcope`.
        data: The episodes at hand.
        delta: That of the bound to predict.
        episodes: How many the bound would get.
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
    return _for_a_number(_gather(policy, data, delta, **options)[0]).predict(delta, size)


def confidence(
    policy: PolicyLike, data: Log, value: float, **options: Unpack[BoundOptions]
) -> float:
    """The largest 1−δ at which `hcope` reaches `value` (Corollary 7).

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
    value, (evidence, _) = _checks.finite("value", value), _gather(policy, data, 0.05, **options)
    _for_a_number(evidence)
    return methods.invert(lambda delta: evidence.lower(delta) - value, -25, 12)


def risk_curve(
    policy: PolicyLike,
    data: Log,
    *,
    deltas: ArrayLike | None = None,
    **options: Unpack[BoundOptions],
) -> RiskCurve:
    """The lower bound over a range of δ (§4.10.4).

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
    evidence, caveats = _gather(policy, data, 0.05, **options)
    return curve(evidence, deltas, caveats)


def curve(
    evidence: Evidence, deltas: ArrayLike | None = None, caveats: tuple[str, ...] = ()
) -> RiskCurve:
    """`risk_curve` from gathered evidence."""
    given = expit(np.linspace(-7, 3, 31)) if deltas is None else np.ravel(deltas)
    checked = np.array([_checks.fraction("delta", delta) for delta in given])
    in_full = evidence.in_full
    return RiskCurve(
        checked,
        np.array([evidence.lower(delta) for delta in checked]),
        in_full.quantity.in_user_units(in_full.samples.steady),
        in_full.quantity.in_user_units(in_full.samples.logged),
        evidence.is_exact(caveats),
        evidence.clipping,
    )
