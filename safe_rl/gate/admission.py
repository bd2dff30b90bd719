"""Which episodes may test a candidate: none that it was fitted on, and none tested before."""

from collections.abc import Sequence

import numpy as np

from safe_rl import identity
from safe_rl.estimators.trace import Candidate
from safe_rl.evaluation.candidates import depends_on
from safe_rl.evaluation.evidence import Evidence
from safe_rl.policies.base import Policy

_REUSED = "Some of these episodes were tested before, so the error rate may exceed δ."


def admit(
    candidates: Sequence[Candidate],
    evidence: Evidence,
    tested: Sequence[np.ndarray],
    *,
    comparators: Sequence[Policy],
    reuse: bool,
) -> tuple[str, ...]:
    """Refuse episodes that cannot test these candidates, or return the caveats that they bring.

    Args:
        candidates: All the candidates of one test.
        evidence: The evidence on any one of them, which identifies the episodes.
        tested: The identities of the episodes of earlier tests.
        comparators: The policies that they are compared with.
        reuse: Whether the user allows the episodes of earlier tests to be tested again.
    """
    if depends_on(candidates, evidence):
        raise ValueError(
            "the candidate was fitted on some of these episodes, or on others of their units, so "
            "they cannot test it; collect fresh ones with a new seed"
        )
    if depends_on(comparators, evidence):
        raise ValueError(
            "the comparator was fitted on some of these episodes, or on others of their units, so "
            "they would misjudge it; collect fresh ones with a new seed"
        )
    if not identity.overlap(evidence.log.identities, tested):
        return ()
    if not reuse:
        raise ValueError(
            "this gate has already tested some of these episodes, and trying again on them "
            "voids the guarantee; use fresh ones (in Python, reuse=True is approximate)"
        )
    return (_REUSED,)
