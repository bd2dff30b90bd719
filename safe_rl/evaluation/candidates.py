"""The candidate that a user passes, and whether a log's episodes went into making it."""

from collections.abc import Sequence

from safe_rl import identity
from safe_rl.estimators.trace import Candidate
from safe_rl.evaluation.evidence import Evidence
from safe_rl.policies.base import PolicyLike
from safe_rl.policies.coercion import as_policy


def as_candidate(policy: PolicyLike) -> Candidate:
    """Return the name of a column unchanged, and anything else as a `Policy`."""
    return policy if isinstance(policy, str) else as_policy(policy)


def depends_on(candidates: Sequence[Candidate], evidence: Evidence) -> bool:
    """Return whether a policy or the estimator was fitted on these episodes or their units."""
    of_policies = [each.fitted_on for each in candidates if not isinstance(each, str)]
    fitted = identity.merge(*of_policies, evidence.method.estimator.fitted_on)
    episodes = evidence.log.identities
    return bool(identity.overlap(episodes, fitted)) or identity.share_a_unit(episodes, fitted)
