"""Judging one candidate of an off-policy test, from the evidence that the log gives on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from safe_rl import identity
from safe_rl.evaluation.evidence import Evidence
from safe_rl.evaluation.results import Bound
from safe_rl.gate.check import (
    CLEARED,
    DRIFTING,
    HIDDEN_LOSS,
    SAMPLE_RATIO,
    TOO_LITTLE_EVIDENCE,
    Check,
    judge,
    refused,
)
from safe_rl.gate.diagnosis import Diagnosis, diagnose
from safe_rl.gate.drift import has_drifted
from safe_rl.gate.ladder import Rung
from safe_rl.gate.mean_floor import MeanFloor
from safe_rl.gate.verdict import Findings

_LADDER_NOTE = (
    "Several steps were tested in a fixed order. That certifies the threshold for the last one "
    "that passed, not that step's own bound at δ."
)


@dataclass(frozen=True)
class TestedRung:
    """A `TestedRung` holds one candidate's evidence on every demand, and judges it.

    Attributes:
        rung: The candidate.
        demands: What the test asks, the return's demand first.
        evidence: The evidence on each demand, in the same order.
        delta: The δ of each bound. A false pass needs some false demand to pass, so the demands
            do not have to share δ.
        next_delta: The δ that another try of the same candidate would get.
        caveats: The reasons why the bounds are only approximate.
    """

    rung: Rung
    demands: Sequence[MeanFloor]
    evidence: Sequence[Evidence]
    delta: float
    next_delta: float
    caveats: tuple[str, ...]

    @cached_property
    def _bounds(self) -> list[Bound]:
        return [evidence.describe(self.delta, self.caveats) for evidence in self.evidence]

    @cached_property
    def _checks(self) -> list[Check]:
        return [self._check(place, bound) for place, bound in enumerate(self._bounds)]

    def _check(self, place: int, bound: Bound) -> Check:
        """Judge one demand's bound, and refuse it if the log gives cause to doubt it."""
        demand = self.demands[place]
        evidence = self.evidence[place].in_full
        return_spec = self.evidence[0].quantity.outcome.spec
        check = judge(demand, bound, spec=return_spec if place else None)
        if evidence.log.is_unbalanced:
            return refused(check, SAMPLE_RATIO)
        level = demand.level(evidence.quantity)
        if check.reason in CLEARED and has_drifted(evidence, threshold=level, delta=self.delta):
            return refused(check, DRIFTING)
        return check

    @property
    def is_cleared(self) -> bool:
        """Whether the candidate met every demand."""
        return all(check.reason in CLEARED for check in self._checks)

    @property
    def merit(self) -> tuple[int, float]:
        """A key that orders candidates by the checks passed, and then by the return's bound."""
        return sum(check.passed for check in self._checks), self._bounds[0].lower

    @property
    def _is_trivial(self) -> bool:
        """Whether every floor is at or below the least value possible."""
        return all(
            demand.is_trivial(evidence.in_full.quantity)
            for demand, evidence in zip(self.demands, self.evidence, strict=True)
        )

    def findings(self, *, ladder_length: int, notes: tuple[str, ...]) -> Findings:
        """Return the findings of a test that ends with this candidate.

        Args:
            ladder_length: How many rungs the test could have ended with.
            notes: Sentences to add to each bound's notes.
        """
        on_return = self.evidence[0]
        bounds = self._bounds
        own_lower = None
        if self.is_cleared and ladder_length > 1:
            # The episodes picked this rung, so its own bounds do not hold at δ: only the floors do.
            bounds = [
                replace(bound, lower=demand.floor)
                for bound, demand in zip(bounds, self.demands, strict=True)
            ]
            # A union bound over all the rungs covers whichever one was picked.
            own_lower = on_return.lower(self.delta / ladder_length)
            notes = (_LADDER_NOTE, *notes)

        checks = []
        remedy = ""
        for place, bound in enumerate(bounds):
            check = self._check(place, replace(bound, notes=(*bound.notes, *notes)))
            if check.reason == TOO_LITTLE_EVIDENCE:
                why = self._diagnosis(place)
                check = replace(
                    check,
                    reason=why.reason,
                    episodes_needed=why.episodes_needed,
                    episodes_for_power=why.episodes_for_power,
                )
                remedy = remedy or why.remedy
            checks.append(check)

        is_column = isinstance(self.rung.policy, str)
        return Findings(
            checks=tuple(checks),
            candidate=on_return.weights_fingerprint if is_column else None,
            data=f"{identity.digest(on_return.log.identities):016x}",
            weight=self.rung.weight,
            own_lower=own_lower,
            remedy=remedy,
            certifies_nothing=self.is_cleared and self._is_trivial,
        )

    def _diagnosis(self, place: int) -> Diagnosis:
        """Explain why one demand's bound fell short."""
        demand = self.demands[place]
        evidence = self.evidence[place]
        passes_only_when_clipped = (
            evidence.widened is not None
            and self._bounds[place].weighted_estimate < demand.floor
            and evidence.lower_within_range(self.delta) >= demand.floor
        )
        if passes_only_when_clipped:
            return Diagnosis(HIDDEN_LOSS)
        return diagnose(
            evidence.in_full,
            threshold=demand.level(evidence.in_full.quantity),
            delta=self.delta,
            next_delta=self.next_delta,
            if_uncovered=self.rung.if_uncovered,
        )
