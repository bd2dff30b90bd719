"""Why an off-policy test failed, and what would settle it.

All of this is advice, and none of it can turn a refusal into a pass. Its constants are rules of
thumb with no derivation: changing one changes only the explanation that a user is given.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from safe_rl.bounds.classical import STUDENT
from safe_rl.data import implied
from safe_rl.estimators.samples import Samples
from safe_rl.estimators.trace import capped
from safe_rl.evaluation.evidence import Evidence
from safe_rl.gate.check import LOOKS_WORSE, NOT_COVERED, TOO_LITTLE_EVIDENCE
from safe_rl.objectives.comparators import OtherPolicy
from safe_rl.objectives.outcomes import Return
from safe_rl.objectives.statistics import Sum

# Forecasts of the episodes needed, which the on-policy test makes too.
MOST_EPISODES = 10**9  # a forecast beyond this is no advice
FORECAST_ROOM = 1.1  # a forecast is an average, which half of all tests would just miss
POWER = 0.8  # the conventional chance of a pass, for which a second forecast is made
_SUBGROUP_ROOM = 1.05  # further room, since the size of a subgroup in a new log varies
_SEARCH_PRECISION = 1.1  # the search for a size stops once its two ends are within this factor
_ENOUGH_SAMPLES = 100_000  # more are thinned out, which saves time and hardly changes a forecast

# A log does not cover a candidate if its effective sample size is below both of these.
_FEW_EFFECTIVE_SHARE = 0.02
_FEW_EFFECTIVE_EPISODES = 30
# Nor does it if the mean importance weight, which is 1 under full support, is plainly lower. A
# small log may simply have missed the heavy episodes, so it has to fall much further short.
_WEIGHT_STANDARD_ERRORS = 4
_SMALL_LOG = 100
_LEAST_MEAN_WEIGHT = 0.95
_LEAST_MEAN_WEIGHT_OF_SMALL_LOG = 0.2

_COMPARATOR_UNCOVERED = (
    "That concerns the side which is subtracted: whatever the log does not show of it counts as "
    "the best outcome."
)

_LOOKS_WORSE_DELTA = 0.05  # "looks worse" is said with at least 95% confidence, whatever δ is
_LEAST_LEAD = 1 / 4  # an estimate that leads by less of its own noise supports no forecast

# A declared range is blamed if the outcomes fill at most this share of it, and if their own range
# would cut the episodes needed by the factor below.
_LOOSE_SHARE = 0.2
_LOOSE_SAVING = 3


@dataclass(frozen=True)
class Diagnosis:
    """A `Diagnosis` holds the fields of a `Decision` that explain a refusal."""

    reason: str
    episodes_needed: int | None = None
    remedy: str = ""
    episodes_for_power: int | None = None


def diagnose(
    evidence: Evidence, *, threshold: float, delta: float, next_delta: float, if_uncovered: str
) -> Diagnosis:
    """Return the reason why a bound fell short of its threshold.

    Args:
        evidence: What the bound was computed from.
        threshold: What the bound had to reach, in normalised units.
        delta: The δ of the bound.
        next_delta: The δ that another try would get, which `episodes_needed` is worked out for.
        if_uncovered: The remedy that the caller has for logs that do not cover the candidate.
    """
    samples = evidence.samples
    if len(evidence.outliers):
        remedy = (
            "A few episodes weigh more than they plausibly can; check the smallest action_prob."
        )
        return Diagnosis(TOO_LITTLE_EVIDENCE, remedy=remedy)
    if _is_not_covered(samples):
        return Diagnosis(NOT_COVERED, remedy=if_uncovered)
    other_side = samples.with_comparator_weights()
    if other_side is not None and _is_not_covered(other_side):
        return Diagnosis(NOT_COVERED, remedy=_COMPARATOR_UNCOVERED)
    if samples.rough_upper(min(delta, _LOOKS_WORSE_DELTA), evidence.log.uncovered) < threshold:
        return Diagnosis(LOOKS_WORSE)
    what_to_declare = _what_to_declare(evidence)
    if samples.steady - threshold <= samples.noise * _LEAST_LEAD:
        return Diagnosis(TOO_LITTLE_EVIDENCE, remedy=what_to_declare)
    needed, for_power = _episodes_needed(evidence, threshold=threshold, delta=next_delta)
    on_range = _loose_range_advice(evidence, threshold=threshold, delta=delta, needed=needed)
    remedy = f"{on_range} {what_to_declare}".strip()
    return Diagnosis(
        TOO_LITTLE_EVIDENCE, episodes_needed=needed, remedy=remedy, episodes_for_power=for_power
    )


def _what_to_declare(evidence: Evidence) -> str:
    """Return what would let a tighter estimator apply to a column, of either side."""
    policies = [evidence.candidate]
    if isinstance(evidence.quantity.comparator, OtherPolicy):
        policies.append(evidence.quantity.comparator.policy)
    data = evidence.data.first()
    return next(filter(None, (implied.advice(policy, data) for policy in policies)), "")


def _is_not_covered(samples: Samples) -> bool:
    """Return whether a few episodes carry all the weight, or much of the weight is missing."""
    size = len(samples)
    if samples.effective_size < min(_FEW_EFFECTIVE_SHARE * size, _FEW_EFFECTIVE_EPISODES):
        return True
    weights = capped(samples.against(1.0).log_weights)
    highest_mean = weights.mean() + _WEIGHT_STANDARD_ERRORS * weights.std() / np.sqrt(size)
    least = _LEAST_MEAN_WEIGHT if size >= _SMALL_LOG else _LEAST_MEAN_WEIGHT_OF_SMALL_LOG
    return bool(highest_mean < least)


def to_two_digits(episodes: float) -> int:
    """Round a forecast to two significant digits, so that it does not look precise."""
    return int(float(f"{episodes:.2g}"))


def _thinned(samples: Samples) -> Samples:
    """Return evenly spaced samples, few enough to forecast from quickly."""
    return samples[:: 1 + len(samples) // _ENOUGH_SAMPLES]


def _episodes_needed(
    evidence: Evidence, *, threshold: float, delta: float
) -> tuple[int | None, int | None]:
    """Return the fresh episodes whose predicted bound reaches the threshold, and those for `POWER`.

    Both take the estimate for the truth.
    """
    bound = evidence.method.bound
    if bound.predict is None:
        return None, None
    if not bound.needs_floor:
        bound = STUDENT  # a cheap stand-in for any of the approximate bounds
    samples = evidence.samples.against(threshold)
    expected_mean = samples.values.mean()
    if evidence.design.sampling_weights is None:
        expected_mean += samples.recentring(samples.steady)
    few = _thinned(samples)
    plain = Samples(
        few.values, low=few.low, high=few.high, log_weights=few.log_weights, outcomes=few.outcomes
    )
    # Moving the target has the same effect as moving the thinned samples to the expected mean.
    target = threshold - (expected_mean - plain.estimate)
    bad_luck = ndtri(POWER) * plain.values.std()

    def passes_on_average(size: float) -> bool:
        return plain.predict(bound, delta, int(size), 0) >= target

    def passes_with_bad_luck(size: float) -> bool:
        return bool(plain.predict(bound, delta, int(size), 0) - bad_luck / size**0.5 >= target)

    episodes = len(evidence.log.identities)
    is_one_sample_each = evidence.quantity.group is None and evidence.design.units is None
    above = episodes if is_one_sample_each else len(samples)
    enough = _least_size(passes_on_average, above=above)
    if enough is None:
        return None, None
    needed = max(above + 1, to_two_digits(FORECAST_ROOM * enough))
    if not is_one_sample_each:  # there are fewer samples than episodes
        needed = to_two_digits(_SUBGROUP_ROOM * needed * episodes / len(samples))
    for_power = _least_size(passes_with_bad_luck, above=len(samples))
    if for_power is None:
        return needed, None
    return needed, max(needed, to_two_digits(for_power * episodes / len(samples)))


def _least_size(passes: Callable[[float], bool], *, above: int) -> float | None:
    """Return roughly the least number of samples, more than `above`, that passes."""
    too_few = float(above)
    enough = float(MOST_EPISODES)
    if not passes(enough):
        return None
    while enough > _SEARCH_PRECISION * too_few:
        middle = np.sqrt(too_few * enough)
        if passes(middle):
            enough = middle
        else:
            too_few = middle
    return enough


def _loose_range_advice(
    evidence: Evidence, *, threshold: float, delta: float, needed: int | None
) -> str:
    """Blame the declared range if far fewer episodes would do on the range of the outcomes seen."""
    bound = evidence.method.bound
    samples = evidence.samples
    outcome = evidence.quantity.outcome
    spec = outcome.spec
    least = samples.outcomes.min()
    most = samples.outcomes.max()
    if not bound.needs_floor or most - least > _LOOSE_SHARE:
        return ""
    if evidence.quantity.has_two_sides:
        return ""
    if not isinstance(outcome, Return | Sum) or spec.conditional or not evidence.design.is_simple:
        return ""

    # Importance sampling would give these samples if no outcome could be below `least`.
    few = _thinned(samples)
    values = capped(few.log_weights) * (few.outcomes - least) + least
    tight = evidence.quantity.of(
        Samples(values, low=least, high=np.inf, log_weights=few.log_weights, outcomes=few.outcomes)
    )
    if tight.is_gain:
        tight = dataclasses.replace(tight, low=least - most)
    size = max(len(samples), (needed or 0) // _LOOSE_SAVING)
    if tight.predict(bound, delta, size, 0) < threshold:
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
