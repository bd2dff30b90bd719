"""From the checks of any kind of test to the gate's `Decision`."""

from collections.abc import Sequence
from dataclasses import dataclass

from safe_rl.data.returns import ReturnSpec
from safe_rl.estimators.quantity import Quantity
from safe_rl.estimators.trace import Candidate
from safe_rl.evaluation.method import Method
from safe_rl.evaluation.results import Bound
from safe_rl.gate import tries
from safe_rl.gate.check import CLEARED, NOT_TESTED, Check, gravest, judge
from safe_rl.gate.decision import Decision
from safe_rl.gate.ledger import GateLedger
from safe_rl.gate.memory import Memory
from safe_rl.gate.options import GateOptions
from safe_rl.gate.plan import TestPlan
from safe_rl.policies import Policy


@dataclass(frozen=True)
class Findings:
    """`Findings` hold what one test showed. Each attribute becomes that of the `Decision`."""

    checks: tuple[Check, ...]
    candidate: str | None = None
    data: str | None = None
    weight: float | None = None
    own_lower: float | None = None
    remedy: str = ""
    certifies_nothing: bool = False
    choice: int | None = None


def decide(
    findings: Findings,
    policy: Candidate | None,
    *,
    options: GateOptions,
    memory: Memory,
    name: str = "",
) -> Decision:
    """Return the decision on a test's findings. It is a pass only if every check passed.

    Args:
        findings: What the test showed.
        policy: The candidate that the findings concern, if there was one.
        options: The gate's options.
        memory: The gate's memory, with this test already paid for.
        name: The name under which the memory counts the candidate's tries.
    """
    checks = findings.checks
    if len(checks) != 1 + len(options.constraints):
        raise ValueError("this gate has constraints, which one bound cannot meet; use test")
    reason = gravest(check.reason for check in checks)
    unmet = [check for check in checks if check.reason not in CLEARED]
    tried = memory.tries_of(name)
    return Decision(
        passed=all(check.passed for check in checks),
        policy=policy if reason in CLEARED else None,
        bound=checks[0].bound,
        rho_minus=options.rho_minus,
        threshold=checks[0].constraint.threshold,
        reason=reason,
        delta_spent=memory.spent,
        candidate=policy.fingerprint if isinstance(policy, Policy) else findings.candidate,
        data=findings.data,
        episodes_needed=_enough_for_all([check.episodes_needed for check in unmet]),
        episodes_for_power=_enough_for_all([check.episodes_for_power for check in unmet]),
        weight=findings.weight,
        own_lower=findings.own_lower,
        remedy=findings.remedy,
        checks=checks,
        certifies_nothing=findings.certifies_nothing,
        choice=findings.choice,
        tries=max(tried.count, 1),
        tries_delta=tried.delta if tried.count else None,
    )


def _enough_for_all(needed: Sequence[int | None]) -> int | None:
    """Return the episodes that would settle every unmet check, if each of them has a forecast."""
    if not needed or None in needed:
        return None
    return max(filter(None, needed))


def settle(
    findings: Findings, policy: Policy | None, *, options: GateOptions, ledger: GateLedger
) -> Decision:
    """Enter and return the decision on a test whose δ was spent beforehand.

    Each δ that was spent pays for one decision, whose bounds may be at that δ or a smaller one.
    """
    needed = max(check.bound.delta for check in findings.checks)
    with ledger.transaction():
        memory = ledger.memory
        sufficient = [delta for delta in memory.unsettled if delta >= needed > 0]
        if not sufficient:
            raise ValueError(
                f"this gate has no unused δ of {needed:g} for that bound; call spend() "
                "before the test, and bound at the δ that it returns"
            )
        name = "" if policy is None else tries.name_of(policy)
        decision = decide(findings, policy, options=options, memory=memory, name=name)
        ledger.enter_decision({"type": "settle", "delta": min(sufficient)}, decision)
    return decision


def untested(plan: TestPlan, spec: ReturnSpec, why: str) -> Findings:
    """Return the findings of a test that was not run, with `why` as each bound's note."""
    checks = []
    for place, demand in enumerate(plan.demands):
        bound = _least_bound(demand.quantity(spec), plan.method, why)
        checks.append(judge(demand, bound, spec=spec if place else None, reason=NOT_TESTED))
    return Findings(tuple(checks))


def _least_bound(quantity: Quantity, method: Method, why: str) -> Bound:
    """Return the bound that needs no episodes, which is the least value possible."""
    least = quantity.in_user_units(quantity.least)
    is_conditional = quantity.outcome.spec.conditional
    return Bound(
        lower=least,
        estimate=least,
        weighted_estimate=least,
        exact=method.bound.exact and not is_conditional,
        conditional=method.bound.exact and is_conditional,
        delta=0.0,
        estimator=str(method.estimator),
        method=method.bound.name,
        episodes=0,
        effective_sample_size=0.0,
        mean_weight=0.0,
        relative=quantity.comparator.is_policy,
        notes=(why,),
    )
