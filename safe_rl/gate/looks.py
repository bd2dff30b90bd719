"""Looking again at a bound that holds at every moment, which costs no more δ.

A second test goes on from the first only if it asks the same question of the same candidate, and
its log holds all the first one's episodes, with the same samples.
"""

import hashlib

import numpy as np

from safe_rl import _random, identity
from safe_rl.estimators.trace import Candidate
from safe_rl.evaluation.evidence import Evidence
from safe_rl.gate.budget import Look, Memory

NOTE = (
    "This goes on from an earlier look at the same bound, and spends no more δ. The candidate is "
    "unchanged, and each look took every episode that began before some moment."
)


def key(candidate: Candidate, found: list[Evidence], settings: object) -> str | None:
    """Stands for what is tested, and how; None if it may not be looked at again."""
    for evidence in found:
        # A unit's mean changes as the log grows, so each sample must be one episode's.
        one_each = len(evidence.samples) == len(evidence.log.identities)
        if not (evidence.method.bound.anytime and one_each):
            return None
    name = f"column {candidate}" if isinstance(candidate, str) else candidate.fingerprint
    questions = [(e.quantity, e.method.estimator.to_state(), e.method.bound.name) for e in found]
    return hashlib.sha256(repr([name, questions, settings]).encode()).hexdigest()[:32]


def digest(found: list[Evidence], episodes: np.ndarray | slice = slice(None)) -> int:
    """A hash of some episodes' samples, whatever their order. Rounding errors do not change it."""
    hashes = found[0].log.identities[episodes, identity.LABEL]
    for evidence in found:
        rounded = evidence.samples.values[episodes].round(5) + 0.0
        hashes = _random.mix(hashes) + rounded.view(np.uint64)
        if (weights := evidence.design.sampling_weights) is not None:
            shares = (weights[episodes] / evidence.design.max_weight).round(9)
            hashes = _random.mix(hashes) + shares.view(np.uint64)
    return int(_random.mix(hashes).sum())


def earlier(name: str | None, found: list[Evidence], memory: Memory) -> Look | None:
    """The look that this evidence goes on from, if there is one."""
    look, log = memory.looks.get(name or ""), found[0].log
    if look is None:
        return None
    before = memory.tested[look.block][:, identity.LABEL]
    again = np.isin(log.identities[:, identity.LABEL], before)
    in_place = not log.in_start_order or again[: len(before)].all()
    return look if in_place and digest(found, again) == look.samples else None
