"""Safe policy improvement from one batch of episodes (thesis Algorithm 5.3)."""

import dataclasses
from collections.abc import Callable
from typing import Any

from safe_rl import _checks, _random, identity
from safe_rl import search as searches
from safe_rl.data.behavior import declare
from safe_rl.data.episodes import Episodes, as_episodes
from safe_rl.estimators.samples import Estimator
from safe_rl.evidence import Evidence
from safe_rl.gate import Decision, Rung, SafetyGate
from safe_rl.policies.base import Policy
from safe_rl.policies.sb3 import as_policy
from safe_rl.search import imitation
from safe_rl.search.goal import Goal, Proposal

_DEFAULTS = (0.05, "auto", "gaffke", 0.0, None)


def improve(
    policy: Any,
    data: Episodes,
    rho_minus: float | str | None = None,
    delta: float = 0.05,
    *,
    seed: int | None = 0,
    search: str = "gradient",
    estimator: Estimator = "auto",
    bound: str = "gaffke",
    margin: float = 0.0,
    max_ratio: float | None = None,
    train_fraction: float | None = None,
    gate: SafetyGate | None = None,
    n_jobs: int | None = None,
) -> Decision:
    """Search near `policy` on part of the episodes, and test what is found on the rest.

    The split is permanent, so calling this again on the same log is a second try at the same test,
    and errors add up. Pass one `gate` to every call to have that refused.

    Args:
        policy: Where to start: usually the logging policy. Without it, "TabularPolicy",
            "LinearPolicy" or "MlpPolicy" is fitted to the training episodes' actions.
        rho_minus, delta, estimator, bound, margin, max_ratio: As in `SafetyGate`.
        search: "gradient", "cma" or "cma-kfold".
        train_fraction: The share to search on; 0.35 for "gradient" and 0.2 for the others.
        gate: Use this gate, with its settings and memory, in place of `rho_minus` and the rest.
        n_jobs: Worker processes for the folds of "cma-kfold".
    """
    seed = _random.resolve(seed)
    if gate is None and rho_minus is not None:
        options: dict[str, Any] = {"estimator": estimator, "bound": bound, "max_ratio": max_ratio}
        gate = SafetyGate(rho_minus, delta, seed=seed, margin=margin, **options)
    elif gate is not None and (delta, estimator, bound, margin, max_ratio) != _DEFAULTS:
        raise ValueError("gate= brings its own settings; set delta and the rest on the gate")
    elif gate is None or rho_minus is not None:
        raise ValueError("pass either rho_minus, a number or 'incumbent', or gate=")
    start = policy if isinstance(policy, str) and policy in imitation.NAMED else as_policy(policy)
    return search_and_test(start, data, gate, search, seed, train_fraction, n_jobs)[0]


def search_and_test(
    policy: Policy | str,
    data: Episodes,
    gate: SafetyGate,
    search: str,
    seed: int,
    train_fraction: float | None = None,
    n_jobs: int | None = None,
) -> tuple[Decision, Evidence]:
    """`improve`, with the evidence of its test."""
    _checks.choice("search", search, searches.SEARCHES)
    fraction = searches.train_fraction(search) if train_fraction is None else train_fraction

    def find(train: Episodes, goal: Goal) -> Proposal:
        start = policy
        if isinstance(start, str):
            start = imitation.imitate(start, train)
        return searches.propose(search, start, train, goal, _random.derive(seed, "search"), n_jobs)

    incumbent = None if isinstance(policy, str) else policy
    return split_and_test(find, incumbent, data, gate, _checks.fraction("train_fraction", fraction))


def split_and_test(
    find: Callable[[Episodes, Goal], Proposal],
    incumbent: Policy | None,
    data: Episodes,
    gate: SafetyGate,
    fraction: float,
    *,
    reuse: bool = False,
) -> tuple[Decision, Evidence]:
    """Give `find` the training side of the permanent split, and the gate the other."""
    data = as_episodes(data)
    if gate.method.relative and data and incumbent is not None:
        data = declare(data, incumbent)
    train, test = data.split(fraction)
    if min(len(train), len(test)) < 2:
        raise ValueError(
            f"too few episodes: {len(train)} to search on and {len(test)} to test on; "
            "collect more, usually hundreds"
        )
    proposal = find(train, Goal.of(gate, data.spec, test.behaviors))
    rungs = fitted(proposal.rungs, (train.identities,))
    decision, evidence = gate.examine(rungs, test, reuse=reuse)
    return informed_by(decision, test), evidence


def fitted(rungs: list[Rung], ledger: identity.Ledger) -> list[Rung]:
    """The rungs, marked with the episodes that their search saw."""
    return [dataclasses.replace(rung, policy=rung.policy.fitted(ledger)) for rung in rungs]


def informed_by(decision: Decision, test: Episodes) -> Decision:
    """Mark a passed policy with its test episodes, which picked it from among the rungs."""
    if not decision:
        return decision
    return dataclasses.replace(decision, policy=decision.policy.fitted((test.identities,)))
