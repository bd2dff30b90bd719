"""`SafetyGate`, the public face of the safety test."""

import copy
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self, cast

from safe_rl import _checks, identity
from safe_rl.data.log import Log, as_log
from safe_rl.data.returns import ReturnSpec
from safe_rl.estimators.table import EstimatorLike
from safe_rl.evaluation.candidates import as_candidate
from safe_rl.evaluation.evidence import Evidence
from safe_rl.evaluation.method import Method
from safe_rl.evaluation.results import Bound
from safe_rl.gate import tries, verdict
from safe_rl.gate.check import judge
from safe_rl.gate.decision import Decision
from safe_rl.gate.examination import OffPolicyTest
from safe_rl.gate.floors import Floor
from safe_rl.gate.ladder import Rung
from safe_rl.gate.ledger import GateLedger
from safe_rl.gate.mean_floor import MeanFloor
from safe_rl.gate.memory import Memory
from safe_rl.gate.options import GateOptions
from safe_rl.gate.plan import TestPlan
from safe_rl.objectives.comparators import Limit, LimitLike
from safe_rl.objectives.constraints import Constraint, ConstraintsLike, return_constraint
from safe_rl.policies import Policy
from safe_rl.policies.base import PolicyLike
from safe_rl.policies.coercion import as_policy
from safe_rl.storage.database import LocationLike, location


class SafetyGate:
    """A `SafetyGate` passes a policy only if a 1−δ lower bound on its return reaches `rho_minus`.

    With `constraints`, a bound on each of those must also meet its limit. The gate remembers the
    episodes and the candidates that it has tested, and the δ that it has spent.

    Args:
        rho_minus: A return in the env's units, or a policy that the candidate must be no worse
            than. That is "incumbent" for the one that logged the episodes, or any policy or
            `Column`, which need never have run.
        delta: The chance of passing a policy that falls short; 0.05 by default.
        constraints: Further limits. A pass that breaks any has a chance of at most δ.
        estimator: The estimator for the return, as in `hcope`. The default is "auto", which the
            constraints always use.
        bound: As in `hcope`; "gaffke" by default. With "betting", the same candidate may be tested
            again as its log grows, at no cost in δ.
        seed: For the bounds that draw random numbers; 0 by default.
        margin: Against a policy, the loss that is tolerated; 0 by default. A negative one asks for
            a gain. Margins add up across promotions.
        budget: "test", the default, gives each test δ. "run" gives the k-th test δ/(k(k+1)), so
            that δ covers them all.
        max_ratio: As in `hcope`.
        record: A file, or a `postgresql://` URL, that keeps the gate's memory and decisions for
            any number of processes.

    Attributes:
        options: The validated settings, which never change.
        ledger: The keeper of the gate's memory.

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
        rho_minus: LimitLike,
        delta: float = GateOptions.delta,
        *,
        constraints: ConstraintsLike = GateOptions.constraints,
        estimator: EstimatorLike = GateOptions.estimator,
        bound: str = GateOptions.bound,
        seed: int | None = GateOptions.seed,
        margin: float | str = GateOptions.margin,
        budget: str = GateOptions.budget,
        max_ratio: float | None = GateOptions.max_ratio,
        record: LocationLike | None = None,
    ) -> None:
        return_constraint(rho_minus, margin)  # refuses the floors that only an agent can measure
        options = GateOptions(
            rho_minus,
            delta,
            constraints=constraints,
            estimator=estimator,
            bound=bound,
            seed=seed,
            margin=margin,
            budget=budget,
            max_ratio=max_ratio,
        )
        self._attach(options, GateLedger() if record is None else GateLedger.open(location(record)))

    def _attach(self, options: GateOptions, ledger: GateLedger) -> None:
        self.options = options
        self.ledger = ledger
        self._on_return: Constraint | None = None  # where an agent measures it, `at` supplies it
        if not options.needs_measuring:
            self._on_return = return_constraint(options.rho_minus, options.margin)

    @classmethod
    def from_options(cls, options: GateOptions, ledger: GateLedger | None = None) -> Self:
        """Build a gate from its two parts. If an agent measures the threshold, see `at`.

        Args:
            options: The settings.
            ledger: The keeper of the gate's memory; by default a new one, with no record.
        """
        gate: Self = cls.__new__(cls)
        gate._attach(options, GateLedger() if ledger is None else ledger)
        return gate

    def at(self, floor: Floor, spec: ReturnSpec) -> Self:
        """Return a gate with the same ledger, and the threshold that an agent's floor sets.

        Args:
            floor: What the agent has measured so far.
            spec: The agent's current spec.
        """
        gate: Self = copy.copy(self)
        gate._on_return = floor.return_constraint(self.options, spec)
        return gate

    def plan(self) -> TestPlan:
        """Return what the next test will ask, for a search to aim at."""
        return TestPlan(
            demands=self._demands,
            method=self.method,
            delta=self.next_delta,
            floor_is_measured=self.options.moves,
        )

    @property
    def _demands(self) -> tuple[MeanFloor, ...]:
        return tuple(MeanFloor(constraint) for constraint in self.constraints)

    @property
    def constraints(self) -> tuple[Constraint, ...]:
        """The constraints that a pass certifies, the return's first."""
        if self._on_return is None:
            raise ValueError(
                "this gate's threshold is measured by an agent, and none has been given; "
                "use agent.gate, or gate.at(floor, spec)"
            )
        return (self._on_return, *self.options.constraints)

    @property
    def threshold(self) -> float:
        """The number that a bound on the return, or on the gain, must reach."""
        return self.constraints[0].threshold

    @property
    def rho_minus(self) -> Limit:
        """The `rho_minus` that the gate was given."""
        return cast(Limit, self.options.rho_minus)

    @property
    def delta(self) -> float:
        """The `delta` that the gate was given."""
        return self.options.delta

    @property
    def margin(self) -> float | str:
        """The `margin` that the gate was given."""
        return self.options.margin

    @property
    def budget(self) -> str:
        """The `budget` that the gate was given."""
        return self.options.budget

    @property
    def method(self) -> Method:
        """The gate's estimator and bound."""
        return self.options.method

    @property
    def relative(self) -> bool:
        """Whether the gate compares the return with that of another policy."""
        return self.options.comparator.is_policy

    @property
    def terms(self) -> dict[str, object]:
        """The settings that say what a pass means, which is all of them but the seed."""
        return self.options.terms

    @property
    def tests(self) -> int:
        """How many tests the gate has spent δ on."""
        return self.ledger.memory.tests

    @property
    def delta_spent(self) -> float:
        """The sum of the δ of all the gate's tests."""
        return self.ledger.memory.spent

    @property
    def tested(self) -> identity.Ledger:
        """The identities of the episodes that the gate has tested."""
        return self.ledger.memory.tested

    @property
    def next_delta(self) -> float:
        """The δ that the next test gets, if its candidate is new."""
        return self.options.delta_of(test_number=self.tests + 1)

    def delta_for(self, candidate: PolicyLike) -> float:
        """Return the δ that the next test of this candidate gets, which its earlier tries shrink.

        Args:
            candidate: As `policy` in `test`.
        """
        memory = self.ledger.memory
        tried = memory.tries_of(tries.name_of(as_candidate(candidate)))
        return self.options.delta_of(test_number=memory.tests + 1, try_number=tried.count + 1)

    def normalised_threshold(self, spec: ReturnSpec) -> float:
        """Return the threshold in units of the return range. One that is unreachable is an error.

        Args:
            spec: The spec of the episodes to test.
        """
        return self.plan().normalised_threshold(spec)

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
            incumbent: The policy that logged `data`. Against "incumbent", the log is checked to
                come from it. With real-valued actions, it also tightens the bounds of constraints.
            reuse: Allow episodes that this gate has tested before. The result is then approximate.
            n_jobs: Worker processes for `Shards`.
            candidate_id: For a column, a name for the policy behind it. Without one, a column of
                the same name is taken for the same candidate in every log.
        """
        if candidate_id is not None and not isinstance(policy, str):
            raise ValueError("candidate_id names a column's policy; a policy has its fingerprint")
        decision, evidence = self.examine(
            [Rung(policy)],
            data,
            incumbent=incumbent,
            reuse=reuse,
            n_jobs=n_jobs,
            candidate_id=candidate_id,
        )
        return decision.with_trail(evidence)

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
            candidates: Each as `policy` in `test`.
            data: As in `test`.
            incumbent: As in `test`.
            reuse: As in `test`.
            n_jobs: As in `test`.
        """
        if isinstance(candidates, str | Mapping) or not isinstance(candidates, Iterable):
            raise ValueError("select takes a list of candidates; for a single one, use test")
        rungs = [Rung(candidate) for candidate in candidates]
        decision, evidence = self.examine(
            rungs, data, incumbent=incumbent, reuse=reuse, n_jobs=n_jobs, select=True
        )
        return decision.with_trail(evidence)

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
        plan: TestPlan | None = None,
    ) -> tuple[Decision, Evidence]:
        """Test candidates in a fixed order, stop at the first failure, and keep the last pass.

        A false pass needs the first bad candidate to pass, so the whole sequence costs one δ.

        Args:
            rungs: The candidates, in an order that was fixed without looking at `data`.
            data: As in `test`.
            incumbent: As in `test`.
            reuse: As in `test`.
            caveats: Reasons why the decision is only approximate.
            n_jobs: As in `test`.
            mark: Mark the policy that passes as depending on these episodes, which picked it.
            select: Ignore the order, and choose among the candidates as `select` does.
            candidate_id: The name under which tries are counted; by default the first rung's.
            plan: What to ask of the candidates; by default, what `plan()` returns.

        Returns:
            The decision, and the evidence on the return that it rests on.
        """
        if not rungs:
            raise ValueError("there is no candidate to test; pass at least one")
        plan = plan or self.plan()
        data = as_log(data)
        if incumbent is not None:
            data = plan.logged_by(as_policy(incumbent), data)
        test = OffPolicyTest(
            plan=plan,
            rungs=[dataclasses.replace(rung, policy=as_candidate(rung.policy)) for rung in rungs],
            data=data,
            reuse=_checks.flag("reuse", reuse),
            caveats=caveats,
            n_jobs=n_jobs,
            mark=mark,
            select=select,
            candidate_id=candidate_id,
        )
        plan.check_reachable(data.spec)
        with self.transaction():
            return test.run(self.options, self.ledger)

    def spend(self, candidate: Policy | None = None) -> float:
        """Spend δ on a test that runs elsewhere and ends in `conclude`, and return that δ.

        Args:
            candidate: The policy to be tested. The test counts as a try of it.
        """
        with self.transaction():
            delta = self.next_delta if candidate is None else self.delta_for(candidate)
            names = [] if candidate is None else [tries.name_of(candidate)]
            self.ledger.enter({"type": "spend", "delta": delta, "candidates": names})
        return delta

    def conclude(self, policy: Policy | None, bound: Bound, reason_to_refuse: str) -> Decision:
        """Return the verdict on a bound: a pass if it reaches the threshold.

        Each call of `spend` allows one call of `conclude`.

        Args:
            policy: The policy that the bound concerns.
            bound: A bound at no more than the δ that `spend` returned.
            reason_to_refuse: The decision's `reason`, if it is a refusal.
        """
        self.options.check_needs_no_log("conclude")
        if bound.relative != self.options.comparator.is_policy:
            raise ValueError("a bound on the gain goes with rho_minus='incumbent', and only that")
        check = judge(self._demands[0], bound, reason=reason_to_refuse)
        findings = verdict.Findings(checks=(check,))
        return verdict.settle(findings, policy, options=self.options, ledger=self.ledger)

    def decline(
        self, spec: ReturnSpec, why: str, *, looked: bool = False, plan: TestPlan | None = None
    ) -> Decision:
        """Return a refusal without a test. Its bound is the least value possible.

        Args:
            spec: The spec of the episodes that were not tested.
            why: The reason, in words.
            looked: Whether the refusal rests on test episodes. Only then does it cost δ.
            plan: What the test would have asked; by default, what `plan()` returns.
        """
        plan = plan or self.plan()
        if looked:
            with self.transaction():
                self.ledger.enter({"type": "settle", "delta": self.spend()})
        findings = verdict.untested(plan, spec, why)
        return verdict.decide(findings, None, options=self.options, memory=self.ledger.memory)

    def transaction(self) -> AbstractContextManager[None]:
        """Return a block whose tests are all undone if it fails. Do not act on their verdicts."""
        return self.ledger.transaction()

    def widened(self, spec: ReturnSpec) -> ReturnSpec:
        """Widen a measured range to the returns that this gate remembers.

        Its upper end moves only where cutting wins down could flatter a candidate: in a comparison,
        or under a limit from above. A declared range stays as it is, and a `worst_return` that a
        remembered return has broken is an error.

        Args:
            spec: The spec of the episodes to test.
        """
        return self.ledger.memory.widened(spec, self._demands)

    def remember(self, low: float, high: float) -> None:
        """Remember returns that were seen under a measured range, so that later tests count them.

        Args:
            low: The least of those returns.
            high: The greatest of them.
        """
        self.ledger.remember_span(low, high)

    def remember_return(self, value: float) -> None:
        """Remember a return, so that no later test can rest on a `worst_return` above it.

        Args:
            value: An episode's return.
        """
        self.ledger.remember_return(value)

    def to_state(self, *, compact: bool = False) -> dict[str, Any]:
        """Return the settings and the memory of past tests, in their stored form.

        Args:
            compact: Store the episodes of all the tests as one array, where that loses nothing.
                An agent tests in most iterations, and each array costs time in every checkpoint.
        """
        memory = self.ledger.memory
        if compact:
            memory = memory.compacted()
        return {"settings": self.options.to_state()} | memory.to_state()

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Rebuild a gate, with its memory.

        Args:
            state: What `to_state` returned.
        """
        options = GateOptions.from_state(state["settings"])
        return cls.from_options(options, GateLedger(Memory.from_state(state)))
