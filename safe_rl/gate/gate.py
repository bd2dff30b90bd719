"""`SafetyGate`: from a log to a verdict."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from safe_rl import _checks, identity
from safe_rl._cells import find
from safe_rl._types import PathLike
from safe_rl.data import ranges
from safe_rl.data.behavior import declare, tag
from safe_rl.data.log import Log, as_log
from safe_rl.data.returns import ReturnSpec
from safe_rl.data.signals import after_acting
from safe_rl.estimators.auto import AUTO
from safe_rl.estimators.base import Quantity
from safe_rl.estimators.table import EstimatorLike
from safe_rl.estimators.trace import Candidate
from safe_rl.evaluation.evidence import Evidence, Method
from safe_rl.evaluation.gathering import Question, gather
from safe_rl.evaluation.off_policy import as_candidate
from safe_rl.evaluation.results import Bound
from safe_rl.gate import check, looks, tries
from safe_rl.gate.admission import admit
from safe_rl.gate.budget import Budget, Memory
from safe_rl.gate.check import CLOSER, NOT_TESTED, PASSED, Check, judge
from safe_rl.gate.decision import Decision
from safe_rl.gate.ladder import Rung, Tested, Tuning, chosen, climbed
from safe_rl.gate.record import Record, Taken
from safe_rl.objectives import constraints as limits
from safe_rl.objectives.constraints import Constraint, ConstraintsLike, MeanFloor
from safe_rl.objectives.statistics import RETURN
from safe_rl.policies import Policy
from safe_rl.policies.base import PolicyLike
from safe_rl.policies.sb3 import as_policy

_PATIENCE = 3600  # seconds: another job's test of a large log takes a while


class SafetyGate:
    """Passes a policy only if a 1−δ lower bound on its return reaches `rho_minus`.

    With `constraints`, a bound on each of those must also meet its limit.

    Args:
        rho_minus: A return in the env's units, or "incumbent" for "no worse than the policy that
            logged the episodes".
        delta: The chance of passing a policy that falls short.
        constraints: Further limits. A pass that breaks any has a chance of at most δ.
        estimator: As in `hcope`, for the return. Constraints use "auto".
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
        constraints: ConstraintsLike = (),
        estimator: EstimatorLike = "auto",
        bound: str = "gaffke",
        seed: int | None = 0,
        margin: float = 0.0,
        budget: str = "test",
        max_ratio: float | None = None,
        record: PathLike | None = None,
    ) -> None:
        first = Constraint._floor(rho_minus, margin)
        self.constraints: tuple[Constraint, ...] = (first, *limits.checked(constraints))
        self.rho_minus, self.threshold = first.limit, first.threshold
        self.margin: float | str = first.margin
        self.delta = _checks.fraction("delta", delta)
        self.budget = _checks.choice("budget", budget, ("test", "run"))
        self.method = Method.named(estimator, bound, seed, max_ratio)
        if self.method.bound.needs_weights and self._compares:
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
        """Whether it compares the return with that of the policy that logged the episodes."""
        return self.constraints[0].relative

    @property
    def _compares(self) -> bool:
        """Whether any check does."""
        return any(demand.eased or demand.constraint.relative for demand in self._demands)

    @property
    def _demands(self) -> list[MeanFloor]:
        """Each constraint as a floor under a mean, the return's first."""
        return list(map(MeanFloor, self.constraints))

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
            "constraints": list(map(limits.to_state, self.constraints[1:])),
        }

    def normalised_threshold(self, spec: ReturnSpec) -> float:
        """The threshold in units of the return range; an error if no policy could clear it.

        Args:
            spec: That of the episodes to test.
        """
        self._check_reachable(spec)
        return self._demands[0].level(self._demands[0].quantity(spec))

    def _check_reachable(self, spec: ReturnSpec) -> None:
        first, *others = self._demands
        if first.level(first.quantity(spec)) >= 1 and not self._may_be_out_of_reach(spec):
            raise ValueError(
                f"rho_minus={first.constraint.at_least} is unreachable: returns lie in "
                f"[{spec.low:g}, {spec.high:g}]; pass a lower one, in the env's own units"
            )
        for demand in others:
            if not demand.quantity(spec).outcome.spec.automatic:
                demand.check_reachable(spec)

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
        candidate_id: str | None = None,
    ) -> Decision:
        """Test one candidate, chosen without looking at `data`.

        A candidate's first try gets δ, and its j-th δ/(j(j+1)). Together they err at most 1.5 δ.

        Args:
            policy: A policy, an SB3 model, or the name of a column of its probabilities.
            data: `Episodes` or `Shards`.
            incumbent: With "incumbent", the policy that `data` is checked to come from. Given for
                real-valued actions, it also tightens the bounds of constraints.
            reuse: Allow episodes that this gate has tested before. The result is then approximate.
            n_jobs: Worker processes for `Shards`.
            candidate_id: For a column, a name for the policy behind it. Without one, a column of
                the same name is taken for the same candidate in every log.
        """
        if candidate_id is not None and not isinstance(policy, str):
            raise ValueError("candidate_id names a column's policy; a policy has its fingerprint")
        decision, _ = self.examine(
            [Rung(policy)],
            data,
            incumbent=incumbent,
            reuse=reuse,
            n_jobs=n_jobs,
            candidate_id=candidate_id,
        )
        return decision

    def select(
        self,
        candidates: Sequence[PolicyLike],
        data: Log,
        *,
        incumbent: PolicyLike | None = None,
        reuse: bool = False,
        n_jobs: int | None = None,
    ) -> Decision:
        """Choose among several candidates, all fixed without looking at `data`, for one δ.

        Each of k is tested at δ/k. Of those that pass, the one with the highest bound on its return
        is the decision's `policy`. A refusal concerns the one that came closest.

        Args:
            candidates: Each as in `test`.
            data: As in `test`.
            incumbent: As in `test`.
            reuse: As in `test`.
            n_jobs: As in `test`.
        """
        if isinstance(candidates, str | Mapping) or not isinstance(candidates, Iterable):
            raise ValueError("select takes a list of candidates; for a single one, use test")
        rungs, how = list(map(Rung, candidates)), {"reuse": reuse, "n_jobs": n_jobs, "select": True}
        return self.examine(rungs, data, incumbent=incumbent, **how)[0]  # type: ignore[arg-type]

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
        select: bool = False,
        candidate_id: str | None = None,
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
            select: Choose among them as `select` does, in place of climbing.
            candidate_id: The name under which tries are counted; by default the first rung's.

        Returns:
            The decision, and the evidence on the return that it rests on.
        """
        if not rungs:
            raise ValueError("there is no candidate to test; pass at least one")
        data = self._logged_by(incumbent, as_log(data))
        rungs = [dataclasses.replace(rung, policy=as_candidate(rung.policy)) for rung in rungs]
        ways = len(rungs) if select else 1
        candidates = [rung.policy for rung in rungs]
        names = tries.names(candidates[:ways], candidate_id)
        self._check_reachable(data.spec)
        with self._budget.transaction():
            memory = self._budget.memory
            spec = self.widened(data.spec)
            number = 1 + max(memory.tries_of(name).count for name in names)
            delta = self._delta_of_try(number)
            found = self._gather(rungs[0], data, spec, delta / ways, n_jobs)
            episodes = found[0].log.identities

            key = None
            if len(rungs) == 1:
                key = looks.key(rungs[0].policy, found, (self.delta, self.budget))
            look = looks.earlier(key, found, memory)
            if look is not None:
                delta = look.delta
            others = [b for i, b in enumerate(memory.tested) if look is None or i != look.block]
            caveats += admit(candidates, found[0], others, _checks.flag("reuse", reuse))

            # A further look keeps its δ, and a new search brings new candidates.
            is_search = len(rungs) > ways and candidate_id is None
            next_delta = delta if key or is_search else self._delta_of_try(number + 1)
            rest = (self._gather(rung, data, spec, delta / ways, n_jobs) for rung in rungs[1:])
            tested = (
                Tested(
                    rung=rung,
                    demands=self._demands,
                    found=evidence,
                    delta=delta / ways,
                    next_delta=next_delta / ways,
                    caveats=caveats,
                )
                for rung, evidence in zip(rungs, itertools.chain([found], rest), strict=True)
            )
            notes = () if look is None else (looks.NOTE,)
            kept, details = chosen(tested, ways) if ways > 1 else climbed(tested, len(rungs), notes)

            policy = kept.rung.policy
            if mark and isinstance(policy, Policy):
                policy = policy.fitted((episodes,))
            entry = {
                "type": "test",
                "delta": delta,
                "candidates": names,
                "identities": episodes,
                "key": key,
                "samples": key and looks.digest(found),
                "further": look is not None,
            }
            name = names[details.get("choice", 0)]
            decision = self._decision(policy, memory=memory.after(entry), name=name, **details)
            self._enter(entry, decision)
            if spec.seen is not None:
                self.remember(*ranges.hull(spec.seen, found[0].extremes))
                self.remember_return(found[0].extremes[0])
        return decision, kept.found[0]

    def _delta_of_try(self, number: int) -> float:
        return min(self.next_delta, tries.delta_of_try(self.delta, number))

    def delta_for(self, candidate: PolicyLike) -> float:
        """Return the δ that the next test of this candidate gets, which its earlier tries shrink.

        Args:
            candidate: As in `test`.
        """
        name = tries.name_of(as_candidate(candidate))
        return self._delta_of_try(self._budget.memory.tries_of(name).count + 1)

    def widened(self, spec: ReturnSpec) -> ReturnSpec:
        """Widen a measured range to the returns that this gate remembers.

        Its upper end moves only where cutting wins down could flatter a candidate: in a comparison,
        or under a limit from above. A declared range stays as it is, and a `worst_return` that a
        remembered return has broken is an error.

        Args:
            spec: That of the episodes to test.
        """
        memory = self._budget.memory
        if memory.lowest_return is not None:
            spec.check_worst(memory.lowest_return)
        if memory.seen is None:
            return spec
        low, high = memory.seen
        has_ceiling = any(c.outcome == RETURN and c.at_most is not None for c in self.constraints)
        return ranges.covering(
            spec,
            low=low if spec.conditional else math.inf,
            high=high if self._compares or has_ceiling else -math.inf,
        )

    def remember(self, low: float, high: float) -> None:
        """Remember returns that were seen under a measured range, so that later tests count them.

        Args:
            low: The least of them.
            high: The greatest.
        """
        seen = self._budget.memory.seen
        if seen is None or low < seen[0] or high > seen[1]:
            with self._budget.transaction():
                self._budget.enter({"type": "seen", "low": float(low), "high": float(high)})

    def remember_return(self, value: float) -> None:
        """Remember a return, so that no later test can rest on a `worst_return` above it.

        Args:
            value: An episode's return.
        """
        with self._budget.transaction():
            lowest = self._budget.memory.lowest_return
            if lowest is None or value < lowest:
                self._budget.enter({"type": "lowest return", "return": float(value)})

    def _logged_by(self, incumbent: PolicyLike | None, data: Log) -> Log:
        if incumbent is None:
            return data
        if not self._compares:
            return self._with_logger(data, as_policy(incumbent))
        if (whole := data.in_memory()) is None:
            raise ValueError("incumbent= needs Episodes; give Shards the policy as behavior=")
        logger = as_policy(incumbent)
        return self._with_logger(declare(whole, logger), logger) if whole else whole

    def _with_logger(self, data: Any, policy: Policy) -> Any:
        """A limit's outcome lies near its ceiling, where the weights' noise must be taken off."""
        if len(self.constraints) > 1 and data.in_memory() and (data.behaviors == tag(policy)).all():
            return dataclasses.replace(data, behavior_policy=policy)
        return data

    def _gather(
        self, rung: Rung, data: Log, spec: ReturnSpec, delta: float, n_jobs: int | None
    ) -> list[Evidence]:
        """The gate's own estimator is the return's: it need not suit another outcome."""
        first, *others = self._demands
        questions = [Question(first.quantity(spec), self.method.using(rung.estimator))]
        for demand, tuning in zip(others, rung.tunings or [Tuning()] * len(others), strict=True):
            if isinstance(rung.policy, str) and find(rung.policy, demand.constraint.where or ()):
                raise after_acting(rung.policy, "the candidate's probability of the action")
            quantity, tuned = demand.quantity(spec, tuning.pivot), tuning.pivot is not None
            questions.append(Question(quantity, self.method.using(tuning.estimator or AUTO), tuned))
        return gather(rung.policy, data, questions, delta, n_jobs)

    def _decision(
        self,
        policy: Candidate | None,
        checks: tuple[Check, ...],
        memory: Memory,
        name: str = "",
        **details: Any,
    ) -> Decision:
        """Build the verdict, given the memory after the test and the candidate's name in it."""
        if len(checks) != len(self.constraints):
            raise ValueError("this gate has constraints, which one bound cannot meet; use test")
        reason = check.gravest(each.reason for each in checks)
        needed = [c.episodes_needed for c in checks if c.reason not in (PASSED, CLOSER)]
        if needed and None not in needed:
            details["episodes_needed"] = max(filter(None, needed))
        if isinstance(policy, Policy):
            details["candidate"] = policy.fingerprint
        if (tried := memory.tries_of(name)).count:
            details |= {"tries": tried.count, "tries_delta": tried.delta}
        return Decision(
            passed=all(each.passed for each in checks),
            policy=policy if reason in (PASSED, CLOSER) else None,
            bound=checks[0].bound,
            rho_minus=self.rho_minus,
            threshold=self.threshold,
            reason=reason,
            delta_spent=memory.spent,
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

    def spend(self, candidate: Policy | None = None) -> float:
        """Spend δ on a test that runs elsewhere and ends in `conclude`, and return that δ.

        Args:
            candidate: The policy to be tested. The test counts as a try of it.
        """
        with self._budget.transaction():
            delta = self.next_delta if candidate is None else self.delta_for(candidate)
            names = [] if candidate is None else [tries.name_of(candidate)]
            self._budget.enter({"type": "spend", "delta": delta, "candidates": names})
        return delta

    def conclude(self, policy: Policy | None, bound: Bound, reason_to_refuse: str) -> Decision:
        """The verdict on a bound: a pass if it reaches the threshold. Each `spend` allows one.

        Args:
            policy: The policy that the bound concerns.
            bound: At no more than the δ that `spend` returned.
            reason_to_refuse: The decision's `reason`, if it is a refusal.
        """
        if bound.relative != self.relative:
            raise ValueError("a bound on the gain goes with rho_minus='incumbent', and only that")
        return self._conclude(policy, (judge(self._demands[0], bound, reason=reason_to_refuse),))

    def _conclude(
        self, policy: Policy | None, checks: tuple[Check, ...], **details: object
    ) -> Decision:
        """Give the verdict on a check of each constraint. Each `spend` allows one.

        Args:
            policy: The policy that they concern.
            checks: The return's first.
            **details: Further fields of the decision.
        """
        bound = max((each.bound for each in checks), key=lambda bound: bound.delta)
        with self._budget.transaction():
            memory = self._budget.memory
            paid = min((delta for delta in memory.unsettled if delta >= bound.delta > 0), default=0)
            if not paid:
                raise ValueError(
                    f"this gate has no unused δ of {bound.delta:g} for that bound; call spend() "
                    "before the test, and bound at the δ that it returns"
                )
            name = "" if policy is None else tries.name_of(policy)
            decision = self._decision(policy, checks, memory, name, **details)
            self._enter({"type": "settle", "delta": paid}, decision)
        return decision

    def decline(self, spec: ReturnSpec, why: str, *, looked: bool = False) -> Decision:
        """A refusal without a test. Its bound is the least value possible.

        Args:
            spec: That of the episodes which were not tested.
            why: The reason, in words.
            looked: Whether test episodes were consulted for it. Only then does it cost δ.
        """
        if looked:
            with self._budget.transaction():
                self._budget.enter({"type": "settle", "delta": self.spend()})
        checks = (
            judge(
                demand, self._untested(demand.quantity(spec), why), spec if at else None, NOT_TESTED
            )
            for at, demand in enumerate(self._demands)
        )
        return self._decision(None, tuple(checks), self._budget.memory)

    def _untested(self, quantity: Quantity, why: str) -> Bound:
        least, method = quantity.in_user_units(quantity.least), self.method
        return Bound(
            lower=least,
            estimate=least,
            weighted_estimate=least,
            exact=method.bound.exact and not quantity.outcome.spec.conditional,
            conditional=method.bound.exact and quantity.outcome.spec.conditional,
            delta=0.0,
            estimator=str(method.estimator),
            method=method.bound.name,
            episodes=0,
            effective_sample_size=0.0,
            mean_weight=0.0,
            relative=quantity.relative,
            notes=(why,),
        )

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
        gate = cls.from_settings(state["settings"])
        gate._budget = Budget(Memory.from_state(state))
        return gate

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Build a gate with stored settings and no memory.

        Args:
            settings: What `to_state` gave under that key.
        """
        stored = [limits.from_state(each) for each in settings.get("constraints", ())]
        return cls(**{**settings, "constraints": stored})


def _open(path: Path) -> Record:
    if not path.exists():
        with contextlib.suppress(Taken):  # another process was quicker
            Record.create(path, "gate", Budget.fill, Memory().to_state())
    return Record.open(path, "gate", Budget.fill, patience=_PATIENCE)
