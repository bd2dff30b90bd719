"""`write_report`, which writes the report on a decision that was made in Python."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from safe_rl import identity
from safe_rl._types import PathLike
from safe_rl.data.episodes import Episodes
from safe_rl.data.log import Log, as_log
from safe_rl.evaluation.candidates import as_candidate
from safe_rl.evaluation.evidence import Evidence
from safe_rl.evaluation.gathering import gather
from safe_rl.evaluation.method import Method
from safe_rl.evaluation.question import Question
from safe_rl.evaluation.trail import Trail
from safe_rl.gate import Decision
from safe_rl.gate.mean_floor import MeanFloor
from safe_rl.identity.runs import as_identities
from safe_rl.policies.base import Policy, PolicyLike
from safe_rl.report import page
from safe_rl.storage import archive

_OTHER_EPISODES = (
    "these are not the episodes that the decision rests on; pass the whole log that was given to "
    "test, select or improve"
)


def write_report(
    decision: Decision,
    data: Log,
    path: PathLike,
    *,
    inputs: Mapping[str, str] | None = None,
    candidate: PolicyLike | None = None,
) -> None:
    """Write one HTML page on a decision, for whoever signs it off. It spends no δ.

    Args:
        decision: A pass or a refusal, from `test`, `select` or `improve`.
        data: The log that was given to that call. Any other is refused.
        path: The file to write.
        inputs: More lines for the table that opens the page, such as `{"Log": "march.csv"}`.
        candidate: For a refusal from a record or a deployment, the policy that it concerns.

    Examples:
        >>> import safe_rl as srl
        >>> env = "SafeRL/SimpleGridworld-v0"
        >>> data = srl.collect(env, srl.baseline_policy(env), 200, seed=0)
        >>> decision = srl.improve(srl.baseline_policy(env), data, "incumbent")
        >>> srl.write_report(decision, data, "report.html")
    """
    if not isinstance(decision, Decision):
        raise ValueError(f"decision is a {type(decision).__name__}; pass what the gate returned")
    if decision.data is None:
        raise ValueError(
            "this decision rests on no log; for a candidate that ran its own episodes, use "
            "safe-rl deploy --report"
        )
    archive.check_writable(path)
    data = as_log(data)
    trail = decision.trail or _rebuilt_trail(decision, data, candidate)
    page.write_page(path, decision, _evidence(decision, trail, data), inputs or {})


def _rebuilt_trail(decision: Decision, data: Log, candidate: PolicyLike | None) -> Trail:
    """Return the trail of a decision that has none. Its estimator is chosen anew."""
    given = decision.policy if candidate is None else candidate
    if given is None:
        raise ValueError("this refusal does not hold its candidate; pass that as candidate=")
    policy = as_candidate(given)
    if isinstance(policy, Policy) and policy.fingerprint != decision.candidate:
        raise ValueError(f"the decision concerns policy {decision.candidate}; pass that one")
    quantity = MeanFloor(decision.checks[0].constraint).quantity(data.spec)
    return Trail(policy, Question(quantity, Method.named(bound=decision.bound.method)), data.spec)


def _evidence(decision: Decision, trail: Trail, data: Log) -> Evidence:
    """Gather the evidence again, on the episodes that were tested."""
    episodes = data.in_memory()
    if episodes is not None:
        episodes = _tested_part(episodes, decision, trail.candidate)
        is_widened = episodes.spec.automatic and trail.spec.automatic
        data = dataclasses.replace(episodes, spec=trail.spec) if is_widened else episodes
    if data.spec != trail.spec:
        raise ValueError("the log's spec is not the one that was tested; read it as it was then")
    [evidence] = gather(trail.candidate, data, [trail.question], delta=decision.bound.delta)
    if f"{identity.digest(evidence.log.identities):016x}" != decision.data:
        raise ValueError(_OTHER_EPISODES)
    return evidence


def _tested_part(episodes: Episodes, decision: Decision, candidate: Policy | str) -> Episodes:
    """Return the episodes that were tested: all of them, or all but those that a search took."""
    if episodes.fingerprint == decision.data:
        return episodes
    labels = episodes.identities[:, identity.LABEL]
    for searched in () if isinstance(candidate, str) else candidate.fitted_on:
        is_left = ~np.isin(labels, as_identities(searched)[:, identity.LABEL])
        if f"{identity.digest(episodes.identities[is_left]):016x}" == decision.data:
            return episodes[is_left]
    raise ValueError(_OTHER_EPISODES)
