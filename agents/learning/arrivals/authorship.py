"""Finding out which of an agent's policies played some episodes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from safe_rl.agents.learning.progress import Progress
from safe_rl.data import behavior
from safe_rl.data.episodes import Episodes
from safe_rl.policies import Policy

# A table that does not name its policy is held against this many of the latest ones. More would
# recognise older tables, and each costs a pass over every table that is not the agent's.
_LATEST_POLICIES = 12


@dataclass(frozen=True)
class Attribution:
    """An `Attribution` holds the episodes that the agent's policies played, marked with those.

    Attributes:
        parts: The episodes, in a part for each policy or in one part for all.
        is_certain: Whether each episode can have come from only the policy that it is marked with.
    """

    parts: list[Episodes]
    is_certain: bool = True


def names_its_policies(episodes: Episodes) -> bool:
    """Return whether we drew these episodes ourselves, and so know who played each."""
    return episodes.action_space is not None and bool(episodes.behaviors.all())


def by_fingerprint(progress: Progress, episodes: Episodes) -> Attribution:
    """Keep the episodes that carry the fingerprint of a policy which the agent has run."""
    fingerprints = {tenure.policy.fingerprint for tenure in progress.lineage}
    fingerprints |= {record.fingerprint for record in progress.history}
    own_tags = np.array([int(each, 16) for each in fingerprints], dtype=np.uint64)
    is_own = np.isin(episodes.behaviors, own_tags)
    if is_own.all():
        return Attribution([episodes])
    return Attribution([episodes[is_own]] if is_own.any() else [])


def by_probabilities(progress: Progress, episodes: Episodes) -> Attribution:
    """Give a table to the policies that reproduce its logged probabilities.

    A table is taken whole or not at all. A foreign policy may agree with one of the agent's on some
    actions, and keeping just the episodes with those actions would give no fair sample.
    """
    policies = _latest_policies(progress)
    agreements = []
    for policy in policies:
        agreements.append(behavior.reproduced_by(policy, episodes))
        if agreements[-1].all():
            return Attribution([behavior.declare(episodes, policy)])

    agrees = np.array(agreements)  # with a row for each policy, and a column for each episode
    if not agrees.any(axis=0).all():
        return Attribution([])
    authors = agrees.argmax(axis=0)
    oldest_first = np.unique(authors)[::-1]
    parts = [behavior.declare(episodes[authors == each], policies[each]) for each in oldest_first]
    return Attribution(parts, is_certain=bool((agrees.sum(axis=0) == 1).all()))


def _latest_policies(progress: Progress) -> Sequence[Policy]:
    """Return the latest policies that the agent has run and still holds, the running one first."""
    oldest_first = [progress.start, *(record.policy for record in progress.history)]
    oldest_first += [tenure.policy for tenure in progress.lineage[-2:]]
    distinct = {policy.fingerprint: policy for policy in reversed(oldest_first) if policy}
    return list(distinct.values())[:_LATEST_POLICIES]
