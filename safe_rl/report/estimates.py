"""The report's table of other estimates, to compare with the one that the verdict rests on."""

import warnings

import numpy as np

from safe_rl.estimators.comparator_trace import comparator_trace
from safe_rl.estimators.design import Design
from safe_rl.estimators.doubly_robust import DR, WDR
from safe_rl.estimators.importance import IS
from safe_rl.estimators.self_normalised import CWPDIS, WIS
from safe_rl.estimators.trace import trace
from safe_rl.evaluation.evidence import Evidence
from safe_rl.evaluation.off_policy import point_estimate
from safe_rl.objectives.comparators import OtherPolicy

# A larger log is thinned to about this many steps. The value trades the precision of these
# estimates against the time that a report takes, and does not affect the verdict.
_MAX_STEPS = 300_000
_ESTIMATORS = {
    "Importance sampling (IS)": IS,
    "Self-normalised (WIS)": WIS,
    "Self-normalised at each step (CWPDIS)": CWPDIS,
    "Doubly robust (DR)": DR,
    "Weighted doubly robust (WDR)": WDR,
}


def side_by_side(evidence: Evidence) -> dict[str, float]:
    """Return each applicable estimator's estimate of the tested quantity, under its label."""
    first_part = evidence.data.first()
    stride = 1 + len(first_part.rewards) // _MAX_STEPS
    data = first_part[::stride]
    is_partial = len(data) < len(evidence.log.identities)
    label_suffix = f", on {len(data):,} episodes" if is_partial else ""

    outcome = evidence.quantity.outcome
    spec = outcome.spec
    scored = trace(evidence.candidate, data)
    design = Design.of(data)
    baseline = 0.0
    comparator = evidence.quantity.comparator
    if comparator.is_logger:
        mean = np.average(outcome.normalised(data), weights=design.shares(len(data)))
        baseline = spec.low + spec.span * float(mean)

    estimates = {}
    for label, estimator in _ESTIMATORS.items():
        if estimator.by_step and not spec.by_step:
            continue
        if not design.is_simple and estimator not in (IS, WIS):  # only these allow for the design
            continue
        with warnings.catch_warnings(action="ignore"):  # the page itself notes missing support
            if isinstance(comparator, OtherPolicy):
                baseline = point_estimate(estimator, comparator_trace(comparator, data), outcome)
            estimates[label + label_suffix] = point_estimate(estimator, scored, outcome) - baseline
    return estimates
