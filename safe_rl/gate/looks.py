"""Testing a candidate again on a log that has grown, at no further cost in δ.

The betting bound holds at every moment, so it may be looked at any number of times. A test counts
as a further *look* only if it asks the same question of the same candidate as an earlier test, and
its log holds all of that test's episodes, with the same samples.
"""

import hashlib
from collections.abc import Sequence

import numpy as np

from safe_rl import _random, identity
from safe_rl.estimators.trace import Candidate
from safe_rl.evaluation.evidence import Evidence
from safe_rl.gate.memory import Look, Memory
from safe_rl.gate.options import GateOptions
from safe_rl.gate.tries import name_of
from safe_rl.objectives.comparators import OtherPolicy

NOTE = (
    "This goes on from an earlier look at the same bound, and spends no more δ. The candidate is "
    "unchanged, and each look took every episode that began before some moment."
)
# Numbers are rounded before they are hashed, so that floating-point error does not make one log
# look like another. Records hold the hashes, so these arbitrary precisions cannot change.
_SAMPLE_DECIMALS = 5
_SAMPLING_WEIGHT_DECIMALS = 9


def key(candidate: Candidate, found: Sequence[Evidence], options: GateOptions) -> str | None:
    """Return a hash of what is tested and how, or None if the test allows no further look.

    Records hold these hashes, so the text that is hashed is part of the stored format.
    """
    for evidence in found:
        # A unit's mean changes as the log grows, so each sample must be one episode's.
        is_one_per_episode = len(evidence.samples) == len(evidence.log.identities)
        if not (evidence.method.bound.anytime and is_one_per_episode):
            return None
    name = f"column {candidate}" if isinstance(candidate, str) else candidate.fingerprint
    questions = ", ".join(_question_as_text(evidence) for evidence in found)
    text = f"[{name!r}, [{questions}], ({options.delta!r}, {options.budget!r})]"
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _question_as_text(evidence: Evidence) -> str:
    quantity = evidence.quantity
    method = evidence.method
    comparator = quantity.comparator
    other = f" against {name_of(comparator.policy)}" if isinstance(comparator, OtherPolicy) else ""
    return (
        f"(Quantity(outcome={quantity.outcome!r}, relative={quantity.relative!r}, "
        f"group={quantity.group!r}), {method.estimator.to_state()!r}, {method.bound.name!r}){other}"
    )


def digest(found: Sequence[Evidence], episodes: np.ndarray | slice = slice(None)) -> int:
    """Return a hash of the samples of some episodes, which does not depend on their order."""
    hashes = found[0].log.identities[episodes, identity.LABEL]
    for evidence in found:
        # Adding 0.0 turns −0.0, which has other bits, into 0.0.
        rounded = evidence.samples.values[episodes].round(_SAMPLE_DECIMALS) + 0.0
        hashes = _random.mix(hashes) + rounded.view(np.uint64)
        weights = evidence.design.sampling_weights
        if weights is not None:
            shares = weights[episodes] / evidence.design.max_weight
            hashes = _random.mix(hashes) + shares.round(_SAMPLING_WEIGHT_DECIMALS).view(np.uint64)
    return int(_random.mix(hashes).sum())


def earlier(question: str | None, found: Sequence[Evidence], memory: Memory) -> Look | None:
    """Return the look that this evidence goes on from, if there is one.

    Args:
        question: What `key` returned for the evidence.
        found: The evidence on each demand.
        memory: The gate's memory.
    """
    if question is None or question not in memory.looks:
        return None
    look = memory.looks[question]
    log = found[0].log
    earlier_labels = memory.tested[look.block][:, identity.LABEL]
    was_tested = np.isin(log.identities[:, identity.LABEL], earlier_labels)
    if log.in_start_order and not was_tested[: len(earlier_labels)].all():
        return None  # in a log whose order counts, the new episodes must all come at the end
    return look if digest(found, was_tested) == look.samples else None
