"""Noticing that a candidate which passes on a whole log falls short in the log's latest part."""

import numpy as np

from safe_rl.evaluation.evidence import Evidence

# The shares of the episodes, by their start times, that are looked at apart. A short part shows a
# recent change, and a long one a small change. Each further part would make the others less
# sensitive, since they share δ.
_LATEST = (1 / 2, 1 / 4, 1 / 8)


def has_drifted(evidence: Evidence, *, threshold: float, delta: float) -> bool:
    """Return whether an upper bound on some latest part of the log is below the threshold.

    This only ever adds a refusal, so an approximate bound will do, and it costs no δ.

    Args:
        evidence: The evidence of the whole log.
        threshold: The threshold, in the normalised units of the evidence's quantity.
        delta: The chance of a needless refusal, which the parts share.
    """
    times = evidence.design.start_times
    if times is None or np.isnan(times).all():
        return False
    for share in _LATEST:
        latest = times >= np.nanquantile(times, 1 - share)
        samples = evidence.design[latest].independent(evidence.by_episode[latest])
        if not len(samples):  # one subgroup of a gap has no episode there
            continue
        if samples.rough_upper(delta / len(_LATEST), evidence.log.uncovered) < threshold:
            return True
    return False
