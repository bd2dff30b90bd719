"""Why a test failed, and how many episodes would settle it. Advice only: it decides nothing."""

import numpy as np

from safe_rl.bounds import methods
from safe_rl.estimators.trace import capped
from safe_rl.estimators.weighted import effective_sample_size
from safe_rl.evidence import BOUNDS, Evidence, linearised

LOOKS_WORSE, TOO_LITTLE_EVIDENCE, NOT_COVERED = "looks_worse", "too_little_evidence", "not_covered"
_MOST_EPISODES = 10**9
_ENOUGH_TO_JUDGE = 100_000


def diagnose(evidence: Evidence, threshold: float, delta: float) -> tuple[str, int | None]:
    """The reason for a refusal at a normalised threshold, and the episodes that might pass."""
    n, weights = len(evidence.values), capped(evidence.log_weights)
    starved = effective_sample_size(evidence.log_weights) < min(0.02 * n, 30)
    if starved or weights.mean() + 4 * weights.std() / np.sqrt(n) < (0.95 if n >= 100 else 0.2):
        return NOT_COVERED, None
    terms = linearised(evidence.log_weights, evidence.returns)
    terms -= evidence.returns * evidence.method.relative
    slack, noise = terms.mean() - threshold, terms.std() / np.sqrt(n)
    if slack < -noise:
        return LOOKS_WORSE, None
    if slack <= noise / 4:
        return TOO_LITTLE_EVIDENCE, None
    return TOO_LITTLE_EVIDENCE, _episodes_needed(evidence, threshold, delta)


def recentred(values: np.ndarray, better_estimate: float) -> float:
    """How far to move the samples' mean towards a steadier estimate: no further than its noise."""
    noise = 2 * values.std() / np.sqrt(len(values))
    return float(np.clip(better_estimate - values.mean(), -noise, noise))


def _episodes_needed(evidence: Evidence, threshold: float, delta: float) -> int | None:
    """The number of fresh episodes at which the predicted bound reaches the threshold."""
    bound, n = evidence.method.bound, len(evidence.identities)
    if BOUNDS[bound].needs_ceiling or bound in ("am", "bea"):
        return None
    values = evidence.values[:: 1 + n // _ENOUGH_TO_JUDGE]
    low, bound = (
        (evidence.limits[0], bound) if BOUNDS[bound].needs_floor else (values.min(), "ttest")
    )
    if low < -1e100:
        return None
    mean = evidence.values.mean() + recentred(evidence.values, evidence.weighted_estimate)
    target, values = threshold - low - (mean - values.mean()), np.maximum(values - low, 0)

    def passes(size: float) -> bool:
        return methods.predict(values, delta, bound, int(size), 0) >= target

    few, many = float(n), float(_MOST_EPISODES)
    if not passes(many):
        return None
    while many > 1.1 * few:
        middle = np.sqrt(few * many)
        few, many = (few, middle) if passes(middle) else (middle, many)
    return max(n + 1, int(float(f"{1.1 * many:.2g}")))
