"""The off-policy test, from logged episodes to a decision. `SafetyGate.examine` runs it."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from safe_rl._cells import find
from safe_rl.data import ranges
from safe_rl.data.log import Log
from safe_rl.data.returns import ReturnSpec
from safe_rl.data.subgroups import subgroup_after_acting_error
from safe_rl.estimators.auto import AUTO
from safe_rl.evaluation.evidence import Evidence
from safe_rl.evaluation.gathering import gather
from safe_rl.evaluation.question import Question
from safe_rl.gate import looks, tries
from safe_rl.gate.admission import admit
from safe_rl.gate.decision import Decision
from safe_rl.gate.ladder import Rung, Tuning
from safe_rl.gate.ledger import GateLedger
from safe_rl.gate.memory import Memory
from safe_rl.gate.options import GateOptions
from safe_rl.gate.plan import TestPlan
from safe_rl.gate.tested_rung import TestedRung
from safe_rl.gate.verdict import Findings, decide
from safe_rl.objectives.comparators import Column
from safe_rl.objectives.constraints import group_columns
from safe_rl.policies import Policy


@dataclass(frozen=True)
class OffPolicyTest:
    """An `OffPolicyTest` puts candidates to a plan's demands, on the episodes of one log.

    `SafetyGate.examine` describes the attributes, which are its arguments.
    """

    plan: TestPlan
    rungs: Sequence[Rung]
    data: Log
    reuse: bool
    caveats: tuple[str, ...]
    n_jobs: int | None
    mark: bool
    select: bool
    candidate_id: str | None

    def run(self, options: GateOptions, ledger: GateLedger) -> tuple[Decision, Evidence]:
        """Run the test and enter it in the ledger. Call this inside a transaction.

        Returns:
            The decision, and the evidence on the return that it rests on.
        """
        memory = ledger.memory
        candidates = [rung.policy for rung in self.rungs]
        # Candidates to select from share δ. A ladder has all of it, and counts as its first rung.
        shares = len(candidates) if self.select else 1
        names = tries.names(candidates[:shares], self.candidate_id)
        spec = memory.widened(self.data.spec, self.plan.demands)
        delta, next_delta = self._deltas(options, memory, names)

        # The first candidate's evidence identifies the episodes, which may not be fit to test.
        first = self._gather(self.rungs[0], spec, delta / shares)
        key = looks.key(candidates[0], first, options) if len(candidates) == 1 else None
        earlier_look = looks.earlier(key, first, memory)
        tested_before = list(memory.tested)
        notes: tuple[str, ...] = ()
        if earlier_look is not None:
            delta = earlier_look.delta
            del tested_before[earlier_look.block]
            notes = (looks.NOTE,)
        if key is not None:
            next_delta = delta  # a further look keeps its δ
        caveats = self.caveats + admit(
            candidates,
            first[0],
            tested_before,
            comparators=self.plan.other_policies,
            reuse=self.reuse,
        )

        # These are generators, so that the rungs above a ladder's first failure are never scored.
        rest = (self._gather(rung, spec, delta / shares) for rung in self.rungs[1:])
        tested = (
            TestedRung(
                rung=rung,
                demands=self.plan.demands,
                evidence=evidence,
                delta=delta / shares,
                next_delta=next_delta / shares,
                caveats=caveats,
            )
            for rung, evidence in zip(self.rungs, itertools.chain([first], rest), strict=True)
        )
        if shares > 1:
            kept, findings = _best_of(tested, count=shares)
        else:
            kept = _last_pass(tested)
            findings = kept.findings(ladder_length=len(self.rungs), notes=notes)

        episodes = first[0].log.identities
        policy = kept.rung.policy
        if self.mark and isinstance(policy, Policy):
            policy = policy.fitted((episodes,))
        entry = {
            "type": "test",
            "delta": delta,
            "candidates": names,
            "identities": episodes,
            "key": key,
            "samples": None if key is None else looks.digest(first),
            "further": earlier_look is not None,
        }
        name = names[findings.choice or 0]
        decision = decide(findings, policy, options=options, memory=memory.after(entry), name=name)
        ledger.enter_decision(entry, decision)
        _remember_returns(ledger, spec, first[0])
        return decision, kept.evidence[0]

    def _deltas(
        self, options: GateOptions, memory: Memory, names: Sequence[str]
    ) -> tuple[float, float]:
        """Return this test's δ, and the δ for which to forecast the episodes of another try."""
        test_number = memory.tests + 1
        try_number = 1 + max(memory.tries_of(name).count for name in names)
        delta = options.delta_of(test_number=test_number, try_number=try_number)
        is_from_a_search = len(self.rungs) > len(names) and self.candidate_id is None
        if is_from_a_search:  # another search would bring new candidates, on their first try
            return delta, delta
        return delta, options.delta_of(test_number=test_number, try_number=try_number + 1)

    def _check_subgroups(self, candidate: Policy | str) -> None:
        """Refuse a subgroup that is defined by a policy's probability of the action taken."""
        constraints = self.plan.constraints
        whose = {
            each.limit.name: "comparator" for each in constraints if isinstance(each.limit, Column)
        }
        if isinstance(candidate, str):
            whose[candidate] = "candidate"
        for column, policy in whose.items():
            if find(column, group_columns(constraints)):
                raise subgroup_after_acting_error(
                    column, f"the {policy}'s probability of the action"
                )

    def _gather(self, rung: Rung, spec: ReturnSpec, delta: float) -> list[Evidence]:
        """Score one candidate on the log, and return its evidence on each demand."""
        self._check_subgroups(rung.policy)
        method = self.plan.method
        on_return, *others = self.plan.demands
        questions = [Question(on_return.quantity(spec), method.using(rung.estimator))]
        tunings = rung.tunings or [Tuning()] * len(others)
        for demand, tuning in zip(others, tunings, strict=True):
            question = Question(
                quantity=demand.quantity(spec, tuning.pivot),
                # The gate's own estimator is meant for the return, and may not suit this outcome.
                method=method.using(tuning.estimator or AUTO),
                tuned=tuning.pivot is not None,
            )
            questions.append(question)
        return gather(rung.policy, self.data, questions, delta=delta, n_jobs=self.n_jobs)


def _last_pass(ladder: Iterator[TestedRung]) -> TestedRung:
    """Return the last rung before the first failure, or the first rung if that one fails."""
    kept = next(ladder)
    if not kept.is_cleared:
        return kept
    for higher in ladder:
        if not higher.is_cleared:
            break
        kept = higher
    return kept


def _best_of(candidates: Iterator[TestedRung], count: int) -> tuple[TestedRung, Findings]:
    """Return the best of `count` candidates that were each tested at δ/count, and its findings."""
    choice, best = max(enumerate(candidates), key=lambda numbered: numbered[1].merit)
    note = (
        f"There were {count} candidates, each tested at δ/{count}, so the confidence covers the "
        "choice."
    )
    findings = best.findings(ladder_length=1, notes=(note,))
    # By a union bound, the chosen candidate's bounds hold at the whole δ, and are reported so.
    checks = tuple(
        replace(check, bound=replace(check.bound, delta=best.delta * count))
        for check in findings.checks
    )
    return best, replace(findings, checks=checks, choice=choice)


def _remember_returns(ledger: GateLedger, spec: ReturnSpec, on_return: Evidence) -> None:
    """Under a measured range, make later tests count the extreme returns that this log had."""
    if spec.seen is None:
        return
    low, high = ranges.hull(spec.seen, on_return.extremes)
    ledger.remember_span(low, high)
    ledger.remember_return(on_return.extremes[0])
