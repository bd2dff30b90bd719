"""Noticing that a candidate which passes on a whole log falls short in the log's latest part."""

import numpy as np

from safe_rl.evaluation.evidence import Evidence

_LATEST = (1 / 2, 1 / 4, 1 / 8)  # shares of the episodes, by their start times


def has_drifted(evidence: Evidence, threshold: float, delta: float) -> bool:
    """Return whether an upper bound on some latest part of the log is below the threshold.

    This only ever adds a refusal, so an approximate bound will do, and it costs no δ.

    Args:
        evidence: Of the whole log.
        threshold: In the normalised units of the evidence's quantity.
        delta: Is shared among the parts.
    """
    times = evidence.design.start_times
    if times is None or np.isnan(times).all():
        return False
    for share in _LATEST:
        latest = times >= np.nanquantile(times, 1 - share)
        samples = evidence.design[latest].independent(evidence.by_episode[latest])
        if samples.rough_upper(delta / len(_LATEST), evidence.log.uncovered) < threshold:
            return True
    return False
