"""Off-policy estimates and confidence bounds, in the env's own units (thesis chapters 3 and 4)."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from safe_rl import _checks, _parallel, identity
from safe_rl.bounds.methods import PREDICTABLE
from safe_rl.data.episodes import Episodes, as_episodes
from safe_rl.estimators import samples, weighted
from safe_rl.estimators.samples import Estimator
from safe_rl.estimators.trace import Candidate, capped, trace
from safe_rl.evidence import BOUNDS, ESTIMATORS, WEIGHTED, Evidence, Method, gather
from safe_rl.policies.sb3 import as_policy

_NEED_SUPPORT = ("pdis", "wpdis", *WEIGHTED)
_UNCOVERED = "The candidate takes actions that the logging policy never does (missing support), so "


@dataclass(frozen=True)
class Bound:
    """A lower confidence bound on a policy's expected return.

    Attributes:
        lower: Below the true value with probability 1−δ, if `exact`.
        estimate: The point estimate of `estimator`.
        weighted_estimate: The WIS estimate, which is steadier but biased.
        exact: False if the error rate may exceed δ.
        episodes: How many entered the bound. "auto" may set some aside to choose the estimator.
        mean_weight: Near 1 when the log covers the policy.
        relative: Whether the three figures are gains over the logging policy, not returns.
        notes: What the bound concerns and assumes.
    """

    lower: float
    estimate: float
    weighted_estimate: float
    exact: bool
    delta: float
    estimator: str
    method: str
    episodes: int
    effective_sample_size: float
    mean_weight: float
    relative: bool = False
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return (
            f"{'gain' if self.relative else 'return'} >= {self.lower:.5g} with confidence "
            f"{100 * (1 - self.delta):.6g}% ({'exact' if self.exact else 'approximate'}; "
            f"estimate {self.estimate:.5g}, {self.episodes:,} episodes, "
            f"effective {self.effective_sample_size:,.0f})"
        )


@dataclass(frozen=True)
class UpperBound:
    """An upper confidence bound; the fields are those of `Bound`."""

    upper: float
    estimate: float
    exact: bool
    delta: float


@dataclass(frozen=True)
class RiskCurve:
    """The bound at each δ (§4.10.4). Each point holds alone, not all of them at once."""

    deltas: np.ndarray
    lower: np.ndarray
    estimate: float
    behavior_estimate: float
    exact: bool


def as_candidate(policy: Any) -> Candidate:
    """A column's name as it is, and anything else as a policy."""
    return policy if isinstance(policy, str) else as_policy(policy)


def estimate(policy: Any, data: Episodes, *, estimator: str = "cwpdis") -> float:
    """A point estimate of the policy's expected return, with no guarantee.

    Args:
        policy: A policy, an SB3 model, or the name of a column of its probabilities.
        estimator: is, pdis, npdis, wis, wpdis or cwpdis.
    """
    _checks.choice("estimator", estimator, ESTIMATORS)
    if not isinstance(data, Episodes) or not len(data):
        raise ValueError("there are no episodes to estimate from; pass a non-empty Episodes")
    scored = trace(as_candidate(policy), data)
    if estimator in _NEED_SUPPORT and scored.uncovered:
        warnings.warn(f"{_UNCOVERED}{estimator} may err either way", stacklevel=2)
    if estimator in WEIGHTED and scored.final_log_weights.max() == -np.inf:
        warnings.warn("no logged episode is possible under this policy", stacklevel=2)
    if estimator == "wpdis":
        warnings.warn("WPDIS is inconsistent: more data does not make it right", stacklevel=2)
        return weighted.weighted_per_decision(scored)
    if estimator == "cwpdis":
        value = weighted.Weighted.per_decision(scored).estimate()
    elif estimator == "wis":
        value = weighted.weighted_mean(scored.final_log_weights, samples.normalised_returns(scored))
    else:
        value = samples.samples(scored, estimator).mean()
    return float(data.spec.low + value * data.spec.span)


def hcope(
    policy: Any,
    data: Any,
    delta: float = 0.05,
    *,
    estimator: Estimator = "auto",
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
        estimator: "auto", is, pdis, npdis, wis, cwpdis, or an `estimators.Stopped`.
        bound: A method of `bounds.lower_bound`, or "bea".
        max_ratio: The largest possible ratio of action probabilities, for ch, mpeb, bm and PDIS.
            It is worked out when both policies are tabular.
        n_jobs: Worker processes for `Shards`.
    """
    candidate, delta = as_candidate(policy), _checks.fraction("delta", delta)
    evidence = gather(candidate, data, Method(estimator, bound, seed, max_ratio), delta, n_jobs)
    return describe(evidence, delta, _dependence(candidate, evidence))


def hcope_upper(policy: Any, data: Episodes, delta: float = 0.05, **options: Any) -> UpperBound:
    """A 1−δ upper bound, from `hcope` on the negated rewards (§4.9.2), with its options."""
    mirrored = hcope(policy, as_episodes(data).negated(), delta, **options)
    return UpperBound(-mirrored.lower, -mirrored.estimate, mirrored.exact, mirrored.delta)


def predicted_bound(
    policy: Any, data: Episodes, delta: float = 0.05, *, episodes: int, **options: Any
) -> float:
    """What `hcope` is predicted to give on that many episodes (Algorithms 5.1 and 5.2)."""
    method, delta = Method(**options), _checks.fraction("delta", delta)
    _checks.choice("bound for a prediction", method.bound, PREDICTABLE)
    evidence = gather(as_candidate(policy), data, method, delta)
    return evidence.in_user_units(
        evidence.lower(delta, _checks.count("episodes", episodes, least=2))
    )


def confidence(policy: Any, data: Any, value: float, **options: Any) -> float:
    """The largest 1−δ at which `hcope`, with the same options, reaches `value` (Corollary 7)."""
    evidence = gather(as_candidate(policy), data, Method(**options), 0.05)
    target = evidence.spec.normalise(_checks.finite("value", value))

    def excess(log_odds: float) -> float:
        return evidence.lower(expit(log_odds)) - target

    if excess(-25) >= 0:
        return float(expit(25))
    return 0.0 if excess(12) < 0 else float(expit(-brentq(excess, -25, 12, xtol=1e-6)))


def risk_curve(policy: Any, data: Any, *, deltas: Any = None, **options: Any) -> RiskCurve:
    """The lower bound over a range of δ, with the options of `hcope`; "auto" tunes for 0.05."""
    candidate, n_jobs = as_candidate(policy), options.pop("n_jobs", None)
    evidence = gather(candidate, data, Method(**options), 0.05, n_jobs)
    return curve(evidence, deltas, _dependence(candidate, evidence))


def curve(evidence: Evidence, deltas: Any = None, caveats: tuple[str, ...] = ()) -> RiskCurve:
    """`risk_curve` from gathered evidence."""
    deltas = expit(np.linspace(-7, 3, 31)) if deltas is None else np.ravel(deltas)
    deltas = np.array([_checks.fraction("delta", delta) for delta in deltas])
    own = 0.0 if evidence.method.relative else evidence.returns.mean()
    return RiskCurve(
        deltas,
        np.array([evidence.in_user_units(evidence.lower(delta)) for delta in deltas]),
        evidence.in_user_units(evidence.weighted_estimate),
        evidence.in_user_units(own),
        BOUNDS[evidence.method.bound].exact and not caveats,
    )


def _dependence(candidate: Candidate, evidence: Evidence) -> tuple[str, ...]:
    if identity.overlap(evidence.identities, getattr(candidate, "fitted_on", ())):
        return ("The policy was fitted on some of these episodes, so the bound is optimistic.",)
    return ()


@_parallel.one_thread()
def describe(evidence: Evidence, delta: float, caveats: tuple[str, ...] = ()) -> Bound:
    """The bound with its diagnostics. Any caveat makes it approximate."""
    method, spec = evidence.method, evidence.spec
    notes = [
        f"The return sums the first {spec.horizon:,} rewards, discounted by {spec.gamma:g}.",
        *evidence.assumptions,
    ]
    if evidence.uncovered and method.estimator in _NEED_SUPPORT:
        if method.estimator in WEIGHTED or spec.reward_range[0] < 0:
            caveats = (*caveats, f"{_UNCOVERED}{method.estimator} is not valid.")
    elif evidence.uncovered:
        notes.append(f"{_UNCOVERED}the bound is valid but loose.")
    elif method.estimator in _NEED_SUPPORT:
        notes.append("The logging policy can take every action that the candidate can.")
    if method.bound == "betting" and not evidence.in_start_order:
        notes.append(
            "This is the only look at the log, and its policies did not adapt to it: without "
            "in_start_order=True, the betting bound reads the episodes shuffled."
        )
    if BOUNDS[method.bound].needs_identical and not evidence.behaviors[0]:
        notes.append("One policy wrote the whole log.")
    return Bound(
        lower=evidence.in_user_units(evidence.lower(delta)),
        estimate=evidence.in_user_units(evidence.estimate),
        weighted_estimate=evidence.in_user_units(evidence.weighted_estimate),
        exact=BOUNDS[method.bound].exact and not caveats,
        delta=delta,
        estimator=str(method.estimator),
        method=method.bound,
        episodes=len(evidence.values),
        effective_sample_size=weighted.effective_sample_size(evidence.log_weights),
        mean_weight=float(capped(evidence.log_weights).mean()),
        relative=method.relative,
        notes=(*caveats, *notes),
    )
