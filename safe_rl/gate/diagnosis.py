"""Why a test failed, and what would settle it. Advice only: it decides nothing."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from safe_rl.bounds.base import BoundMethod
from safe_rl.bounds.classical import STUDENT
from safe_rl.data import implied
from safe_rl.estimators.samples import Samples
from safe_rl.estimators.trace import capped
from safe_rl.evaluation.evidence import Evidence
from safe_rl.gate.check import LOOKS_WORSE, NOT_COVERED, TOO_LITTLE_EVIDENCE
from safe_rl.objectives.outcomes import Return
from safe_rl.objectives.statistics import Sum

_MOST_EPISODES = 10**9
_ENOUGH_TO_JUDGE = 100_000
_LOOSE = 0.2  # the share of the declared range below which the returns seen call it into question


@dataclass(frozen=True)
class Diagnosis:
    """The fields of a `Decision` that explain a refusal."""

    reason: str
    episodes_needed: int | None = None
    remedy: str = ""


def diagnose(
    evidence: Evidence, threshold: float, delta: float, next_delta: float, if_uncovered: str
) -> Diagnosis:
    """The reason for a refusal at a normalised threshold.

    Args:
        next_delta: The δ that another try would get, which `episodes_needed` is worked out for.
        if_uncovered: The remedy that this caller has for logs that do not cover the candidate.
    """
    samples = evidence.samples
    n = len(samples)
    weights = capped(samples.against(1.0).log_weights)
    if len(evidence.outliers):
        remedy = (
            "A few episodes weigh more than they plausibly can; check the smallest action_prob."
        )
        return Diagnosis(TOO_LITTLE_EVIDENCE, remedy=remedy)
    starved = samples.effective_size < min(0.02 * n, 30)
    if starved or weights.mean() + 4 * weights.std() / np.sqrt(n) < (0.95 if n >= 100 else 0.2):
        return Diagnosis(NOT_COVERED, remedy=if_uncovered)
    if samples.rough_upper(min(delta, 0.05), evidence.log.uncovered) < threshold:
        return Diagnosis(LOOKS_WORSE)
    declaration = implied.advice(evidence.candidate, evidence.data.first()) or ""
    if samples.steady - threshold <= samples.noise / 4:
        return Diagnosis(TOO_LITTLE_EVIDENCE, remedy=declaration)
    needed = _episodes_needed(evidence, threshold, next_delta)
    remedy = f"{_loose_range(evidence, threshold, delta, needed)} {declaration}".strip()
    return Diagnosis(TOO_LITTLE_EVIDENCE, needed, remedy)


def _episodes_needed(evidence: Evidence, threshold: float, delta: float) -> int | None:
    """The number of fresh episodes at which the predicted bound reaches the threshold."""
    bound = evidence.method.bound
    if bound.predict is None:
        return None
    samples = evidence.samples.against(threshold)
    mean = samples.values.mean()
    if evidence.design.sampling_weights is None:
        mean += samples.recentring(samples.steady)
    few = samples[:: 1 + len(samples) // _ENOUGH_TO_JUDGE]
    plain = Samples(few.values, few.low, few.high, few.log_weights, few.outcomes)
    target = threshold - (mean - plain.estimate)
    n, bound = len(evidence.log.identities), bound if bound.needs_floor else STUDENT
    if evidence.quantity.group is None and evidence.design.units is None:
        return least_size(plain, bound, target, delta, n)
    members = least_size(plain, bound, target, delta, len(samples))
    return members and int(float(f"{1.05 * members * n / len(samples):.2g}"))


def least_size(
    samples: Samples, bound: BoundMethod, target: float, delta: float, above: int
) -> int | None:
    """Roughly how many such samples, more than `above`, would bring the bound to `target`."""

    def passes(size: float) -> bool:
        return samples.predict(bound, delta, int(size), 0) >= target

    few, many = float(above), float(_MOST_EPISODES)
    if not passes(many):
        return None
    while many > 1.1 * few:
        middle = np.sqrt(few * many)
        few, many = (few, middle) if passes(middle) else (middle, many)
    return max(above + 1, int(float(f"{1.1 * many:.2g}")))


def _loose_range(evidence: Evidence, threshold: float, delta: float, needed: int | None) -> str:
    """Blames the declared range if, with that of the outcomes seen, far fewer episodes would do."""
    bound, samples, spec = evidence.method.bound, evidence.samples, evidence.quantity.outcome.spec
    least, most = samples.outcomes.min(), samples.outcomes.max()
    outcome = evidence.quantity.outcome
    if not bound.needs_floor or most - least > _LOOSE or not isinstance(outcome, Return | Sum):
        return ""
    if spec.conditional or not evidence.design.is_simple:
        return ""
    few = samples[:: 1 + len(samples) // _ENOUGH_TO_JUDGE]
    values = capped(few.log_weights) * (few.outcomes - least) + least
    tight = evidence.quantity.of(Samples(values, least, np.inf, few.log_weights, few.outcomes))
    tight = dataclasses.replace(tight, low=least - most) if tight.is_gain else tight
    if tight.predict(bound, delta, max(len(samples), (needed or 0) // 3), 0) < threshold:
        return ""
    if isinstance(outcome, Sum):
        return (
            f"The limits of {outcome.total.name} are far wider than its sums in these episodes, "
            "and the bound must allow for them. If tighter ones always hold, declare those."
        )
    seen = f"[{spec.low + least * spec.span:.5g}, {spec.low + most * spec.span:.5g}]"
    return (
        f"The loose range is the cause: the bound must allow for returns in [{spec.low:g}, "
        f"{spec.high:g}], and those seen lie in {seen}. If you know tighter limits that always "
        "hold, declare them as return_range (--return-range); if they may not, add clip=True "
        "(--clip) to certify the return clipped to them. Then test on fresh episodes."
    )
