"""Other estimators' figures, for a reader to hold beside the one that the verdict rests on."""

import warnings

import numpy as np

from safe_rl.estimators.design import Design
from safe_rl.estimators.doubly_robust import DR, WDR
from safe_rl.estimators.importance import IS
from safe_rl.estimators.self_normalised import CWPDIS, WIS
from safe_rl.estimators.trace import trace
from safe_rl.evaluation.evidence import Evidence
from safe_rl.evaluation.off_policy import point_estimate

_MOST_STEPS = 300_000
_NAMES = {
    "Importance sampling (IS)": IS,
    "Self-normalised (WIS)": WIS,
    "Self-normalised at each step (CWPDIS)": CWPDIS,
    "Doubly robust (DR)": DR,
    "Weighted doubly robust (WDR)": WDR,
}


def side_by_side(evidence: Evidence) -> dict[str, float]:
    """Of the evidence's quantity, by name. A large log gives a part of itself."""
    whole, outcome = evidence.data.first(), evidence.quantity.outcome
    data = whole[:: 1 + len(whole.rewards) // _MOST_STEPS]
    scored, spec = trace(evidence.candidate, data), outcome.spec
    design = Design.of(data)
    logged = 0.0
    if evidence.quantity.relative:
        mean = np.average(outcome.normalised(data), weights=design.shares(len(data)))
        logged = spec.low + spec.span * float(mean)
    part = f", on {len(data):,} episodes" * (len(data) < len(evidence.log.identities))
    with warnings.catch_warnings(action="ignore"):  # the page says itself if support is missing
        return {
            name + part: point_estimate(estimator, scored, outcome) - logged
            for name, estimator in _NAMES.items()
            if spec.by_step or not estimator.by_step
            if design.is_simple or estimator in (IS, WIS)
        }
