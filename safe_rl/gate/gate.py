"""`SafetyGate`: from a log to a verdict."""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from safe_rl import _checks, identity
from safe_rl._types import PathLike
from safe_rl.constraints import Constraint
from safe_rl.data.behavior import declare
from safe_rl.data.log import Log, as_log
from safe_rl.estimators.table import EstimatorLike
from safe_rl.estimators.trace import Candidate
from safe_rl.evaluation import as_candidate, fitted_on
from safe_rl.evidence import Evidence, Method, gather
from safe_rl.gate import diagnosis, looks
from safe_rl.gate.budget import Budget, Memory
from safe_rl.gate.decision import HIDDEN_LOSS, NOT_TESTED, PASSED, Check, Decision
from safe_rl.gate.record import Record, Taken
from safe_rl.policies import Policy
from safe_rl.policies.base import PolicyLike
from safe_rl.policies.sb3 import as_policy
from safe_rl.results import Bound
from safe_rl.returns import ReturnSpec

_LADDER = (
    "Several steps were tested in a fixed order. That certifies the threshold for the last one "
    "that passed, not that step's own bound at δ."
)
_REUSED = "Some of these episodes were tested before, so the error rate may exceed δ."
_MIX = (
    "Run the candidate in a simulator (run_candidate=True, --run-candidate), or try a mixture with "
    "that one (blend) or a staged rollout."
)
_PATIENCE = 3600  # seconds: another job's test of a large log takes a while


@dataclass(frozen=True)
class Rung:
    """A candidate, with any estimator that training episodes chose for its return.

    Attributes:
        weight: For a blend, the candidate's share of the mixture.
        if_uncovered: What to advise if the logs do not cover it.
    """

    policy: Any
    estimator: EstimatorLike | None = None
    weight: float | None = None
    if_uncovered: str = _MIX


@dataclass(frozen=True)
class _Tested:
    rung: Rung
    found: list[Evidence]
    checks: tuple[Check, ...]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


class SafetyGate:
    """Passes a policy only if a 1−δ lower bound on its return reaches `rho_minus`.

    Args:
        rho_minus: A return in the env's units, or "incumbent" for "no worse than the policy that
            logged the episodes".
        delta: The chance of passing a policy that falls short.
        estimator: As in `hcope`.
        bound: As in `hcope`. With "betting", the same candidate may be tested again as its log
            grows, at no cost in δ.
        seed: For the bounds that draw.
        margin: With "incumbent", the loss that is tolerated. Margins add up across promotions.
        budget: "test" gives each test δ. "run" gives the k-th δ/(k(k+1)), so δ covers them all.
        max_ratio: As in `hcope`.
        record: A file that keeps the gate's memory and decisions, for any number of processes.

    Attributes:
        threshold: What a bound on the return, or on the gain, must reach.
        constraints: What a pass certifies, the return's first.

    Examples:
        >>> import safe_rl as srl
        >>> env = "SafeRL/SimpleGridworld-v0"
        >>> data = srl.collect(env, srl.baseline_policy(env), 500, seed=0)
        >>> candidate = srl.TabularPolicy.from_probs([[0.05, 0.45, 0.05, 0.45]] * 16)
        >>> gate = srl.SafetyGate("incumbent")
        >>> gate.test(candidate, data).passed, gate.delta_spent
        (True, 0.05)
    """

    def __init__(
        self,
        rho_minus: float | str,
        delta: float = 0.05,
        *,
        estimator: EstimatorLike = "auto",
        bound: str = "gaffke",
        seed: int | None = 0,
        margin: float = 0.0,
        budget: str = "test",
        max_ratio: float | None = None,
        record: PathLike | None = None,
    ) -> None:
        first = Constraint("return", at_least=rho_minus, margin=margin)
        self.constraints: tuple[Constraint, ...] = (first,)
        self.rho_minus, self.threshold = first.at_least, first.threshold
        self.margin: float | str = first.margin
        self.delta = _checks.fraction("delta", delta)
        self.budget = _checks.choice("budget", budget, ("test", "run"))
        self.method = Method.named(estimator, bound, seed, max_ratio)
        if self.method.bound.needs_weights and first.relative:
            raise ValueError(f"{bound} clips whole-episode weights; use a numeric rho_minus")
        self._budget = Budget(record=None if record is None else _open(Path(record)))

    @property
    def tests(self) -> int:
        """How many tests it has spent δ on."""
        return self._budget.memory.tests

    @property
    def delta_spent(self) -> float:
        """The sum of their δ."""
        return self._budget.memory.spent

    @property
    def tested(self) -> identity.Ledger:
        """The identities of the episodes that it has tested."""
        return self._budget.memory.tested

    @property
    def next_delta(self) -> float:
        """The δ of the next test."""
        k = self.tests + 1
        return self.delta if self.budget == "test" else self.delta / (k * (k + 1))

    @property
    def relative(self) -> bool:
        """Whether it compares with the policy that logged the episodes."""
        return any(constraint.relative for constraint in self.constraints)

    @property
    def terms(self) -> dict[str, object]:
        """The settings that say what a pass means: all but the seed."""
        method = self.method
        return {
            "rho_minus": self.rho_minus,
            "delta": self.delta,
            "margin": self.margin,
            "budget": self.budget,
            "estimator": method.estimator.to_state(),
            "bound": method.bound.name,
            "max_ratio": method.max_ratio,
        }

    def normalised_threshold(self, spec: ReturnSpec) -> float:
        """The threshold in units of the return range; an error if no policy could clear it.

        Args:
            spec: That of the episodes to test.
        """
        return self._levels(spec)[0]

    def _levels(self, spec: ReturnSpec) -> list[float]:
        allowed = self._may_be_out_of_reach(spec)
        return [c.level(spec, may_be_out_of_reach=allowed) for c in self.constraints]

    def _may_be_out_of_reach(self, spec: ReturnSpec) -> bool:
        """A threshold above a range that the user never chose is a refusal, not their mistake."""
        return spec.automatic

    def test(
        self,
        policy: PolicyLike,
        data: Log,
        *,
        incumbent: PolicyLike | None = None,
        reuse: bool = False,
        n_jobs: int | None = None,
    ) -> Decision:
        """Test one candidate, chosen without looking at `data`.

        Args:
            policy: A policy, an SB3 model, or the name of a column of its probabilities.
            data: `Episodes` or `Shards`.
            incumbent: With "incumbent", the policy that `data` is checked to come from.
            reuse: Allow episodes that this gate has tested before. The result is then approximate.
            n_jobs: Worker processes for `Shards`.
        """
        rungs = [Rung(policy)]
        return self.examine(rungs, data, incumbent=incumbent, reuse=reuse, n_jobs=n_jobs)[0]

    def examine(
        self,
        rungs: Sequence[Rung],
        data: Log,
        *,
        incumbent: PolicyLike | None = None,
        reuse: bool = False,
        caveats: tuple[str, ...] = (),
        n_jobs: int | None = None,
        mark: bool = False,
    ) -> tuple[Decision, Evidence]:
        """Test rungs in an order fixed beforehand, up to the first failure, and keep the last pass.

        A false pass needs the first bad rung to pass, so the whole sequence costs one δ.

        Args:
            rungs: The candidates.
            data: As in `test`.
            incumbent: As in `test`.
            reuse: As in `test`.
            caveats: Reasons why the decision is only approximate.
            n_jobs: As in `test`.
            mark: Mark the policy that passes as depending on these episodes, which picked it.

        Returns:
            The decision, and the evidence on the return that it rests on.
        """
        if not rungs:
            raise ValueError("there is no candidate to test; pass at least one")
        data = self._logged_by(incumbent, as_log(data))
        rungs = [dataclasses.replace(rung, policy=as_candidate(rung.policy)) for rung in rungs]
        levels = self._levels(data.spec)
        with self._budget.transaction():
            memory, delta = self._budget.memory, self.next_delta
            found = self._gather(rungs[0], data, delta, n_jobs)
            episodes, settings = found[0].log.identities, (self.delta, self.budget)
            key = looks.key(rungs[0].policy, found, settings) if len(rungs) == 1 else None
            look = looks.earlier(key, found, memory)
            delta = delta if look is None else look.delta
            others = [b for i, b in enumerate(memory.tested) if look is None or i != look.block]
            caveats += _admit(rungs, found[0], others, _checks.flag("reuse", reuse))

            kept = self._judge(rungs[0], found, delta, caveats)
            for rung in rungs[1:] if kept.passed else ():
                higher = self._judge(rung, self._gather(rung, data, delta, n_jobs), delta, caveats)
                if not higher.passed:
                    break
                kept = higher

            details = _explain(kept, levels, delta, len(rungs), further=look is not None)
            policy = kept.rung.policy
            if mark and isinstance(policy, Policy):
                policy = policy.fitted((episodes,))
            spent = memory.spent + delta * (look is None)
            decision = self._decision(policy, spent=spent, **details)
            entry = {"type": "test", "delta": delta, "identities": episodes, "key": key}
            entry |= {"samples": key and looks.digest(found), "further": look is not None}
            self._enter(entry, decision)
        return decision, kept.found[0]

    def _logged_by(self, incumbent: PolicyLike | None, data: Log) -> Log:
        if incumbent is None or not self.relative:
            return data
        if (whole := data.in_memory()) is None:
            raise ValueError("incumbent= needs Episodes; give Shards the policy as behavior=")
        return declare(whole, as_policy(incumbent)) if whole else whole

    def _gather(self, rung: Rung, data: Log, delta: float, n_jobs: int | None) -> list[Evidence]:
        methods = [self.method.using(rung.estimator), *[self.method] * (len(self.constraints) - 1)]
        quantities = [constraint.quantity(data.spec) for constraint in self.constraints]
        return gather(rung.policy, data, list(zip(quantities, methods, strict=True)), delta, n_jobs)

    def _judge(
        self, rung: Rung, found: list[Evidence], delta: float, caveats: tuple[str, ...]
    ) -> _Tested:
        """A false pass needs one false check to pass, so each may use the whole δ."""
        pairs = zip(self.constraints, found, strict=True)
        return _Tested(
            rung, found, tuple(Check.of(c, e.describe(delta, caveats)) for c, e in pairs)
        )

    def _decision(
        self,
        policy: Candidate | None,
        checks: tuple[Check, ...],
        spent: float,
        reason: str,
        **details: Any,
    ) -> Decision:
        passed = len(checks) == len(self.constraints) and all(check.passed for check in checks)
        if isinstance(policy, Policy):
            details["candidate"] = policy.fingerprint
        if any(check.hides_a_loss for check in checks):
            reason, details = HIDDEN_LOSS, details | {"episodes_needed": None, "remedy": ""}
        return Decision(
            passed=passed,
            policy=policy if passed else None,
            bound=checks[0].bound,
            rho_minus=self.rho_minus,
            threshold=self.threshold,
            reason=PASSED if passed else reason,
            delta_spent=spent,
            checks=checks,
            **details,
        )

    def _enter(self, entry: dict[str, Any], decision: Decision) -> None:
        if (record := self._budget.record) is not None:
            entry = entry | {"decision": decision.to_dict()}
            if isinstance(decision.policy, Policy):
                entry["policy"] = record.keep(decision.policy)
                if record.kind == "gate":  # a deployment says for itself what runs
                    record.mark_running(entry["policy"])
        self._budget.enter(entry)

    def spend(self) -> float:
        """Spend δ on a test that runs elsewhere and ends in `conclude`, and return that δ."""
        with self._budget.transaction():
            delta = self.next_delta
            self._budget.enter({"type": "spend", "delta": delta})
        return delta

    def conclude(self, policy: Policy | None, bound: Bound, reason_to_refuse: str) -> Decision:
        """The verdict on a bound: a pass if it reaches the threshold. Each `spend` allows one.

        Args:
            policy: The policy that the bound concerns.
            bound: At no more than the δ that `spend` returned.
            reason_to_refuse: The decision's `reason`, if it is a refusal.
        """
        return self._conclude(policy, bound, reason_to_refuse)

    def _conclude(
        self, policy: Policy | None, bound: Bound, reason_to_refuse: str, **details: Any
    ) -> Decision:
        if bound.relative != self.constraints[0].relative:
            raise ValueError("a bound on the gain goes with rho_minus='incumbent', and only that")
        with self._budget.transaction():
            memory = self._budget.memory
            paid = min((delta for delta in memory.unsettled if delta >= bound.delta > 0), default=0)
            if not paid:
                raise ValueError(
                    f"this gate has no unused δ of {bound.delta:g} for that bound; call spend() "
                    "before the test, and bound at the δ that it returns"
                )
            checks = (Check.of(self.constraints[0], bound),)
            decision = self._decision(policy, checks, memory.spent, reason_to_refuse, **details)
            self._enter({"type": "settle", "delta": paid}, decision)
        return decision

    def decline(self, spec: ReturnSpec, why: str, *, looked: bool = False) -> Decision:
        """A refusal without a test. Its bound is the least value possible.

        Args:
            spec: That of the episodes which were not tested.
            why: The reason, in words.
            looked: Whether test episodes were consulted for it. Only then does it cost δ.
        """
        quantity, method = self.constraints[0].quantity(spec), self.method
        least = quantity.in_user_units(quantity.least)
        bound = Bound(
            lower=least,
            estimate=least,
            weighted_estimate=least,
            exact=method.bound.exact,
            delta=0.0,
            estimator=str(method.estimator),
            method=method.bound.name,
            episodes=0,
            effective_sample_size=0.0,
            mean_weight=0.0,
            relative=quantity.relative,
            notes=(why,),
        )
        if looked:
            with self._budget.transaction():
                self._budget.enter({"type": "settle", "delta": self.spend()})
        checks = (Check.of(self.constraints[0], bound),)
        return self._decision(None, checks, self.delta_spent, NOT_TESTED)

    def to_state(self) -> dict[str, Any]:
        """The settings and the memory of past tests."""
        settings = self.terms | {"seed": self.method.seed}
        return {"settings": settings} | self._budget.memory.to_state()

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """The inverse of `to_state`.

        Args:
            state: What `to_state` gave.
        """
        gate = cls(**state["settings"])
        gate._budget = Budget(Memory.from_state(state))
        return gate


def _open(path: Path) -> Record:
    if not path.exists():
        with contextlib.suppress(Taken):  # another process was quicker
            Record.create(path, "gate", Budget.fill, Memory().to_state())
    return Record.open(path, "gate", Budget.fill, patience=_PATIENCE)


def _admit(
    rungs: Sequence[Rung], evidence: Evidence, tested: list[Any], reuse: bool
) -> tuple[str, ...]:
    """Refuse episodes that cannot test these candidates, or return the caveats that they bring."""
    episodes = evidence.log.identities
    if identity.overlap(episodes, identity.merge(*(fitted_on(r.policy, evidence) for r in rungs))):
        raise ValueError(
            "the candidate was fitted on some of these episodes, so they cannot test it; "
            "collect fresh ones with a new seed"
        )
    if not identity.overlap(episodes, tested):
        return ()
    if not reuse:
        raise ValueError(
            "this gate has already tested some of these episodes, and trying again on them "
            "voids the guarantee; use fresh ones (in Python, reuse=True is approximate)"
        )
    return (_REUSED,)


def _explain(
    kept: _Tested, levels: list[float], delta: float, rungs: int, *, further: bool
) -> dict[str, Any]:
    """The fields of the decision on the rung that a test ended with."""
    evidence, checks = kept.found[0], kept.checks
    details: dict[str, Any] = {
        "reason": PASSED,
        "candidate": evidence.weights_fingerprint if isinstance(kept.rung.policy, str) else None,
        "data": f"{identity.digest(evidence.log.identities):016x}",
        "weight": kept.rung.weight,
        "certifies_nothing": kept.passed and levels[0] <= evidence.quantity.least,
    }
    if not kept.passed:
        at = [check.passed for check in checks].index(False)
        details |= vars(
            diagnosis.diagnose(kept.found[at], levels[at], delta, kept.rung.if_uncovered)
        )
    elif rungs > 1:
        # A union bound over the rungs that were laid covers whichever one the episodes picked.
        details["own_lower"] = evidence.lower(delta / rungs)
        checks = tuple(_noted(c, _LADDER, lower=c.constraint.threshold) for c in checks)
    return details | {"checks": tuple(_noted(c, looks.NOTE) for c in checks) if further else checks}


def _noted(check: Check, note: str, **changes: Any) -> Check:
    bound = dataclasses.replace(check.bound, notes=(*check.bound.notes, note), **changes)
    return dataclasses.replace(check, bound=bound)
