"""The candidates of one test, what the episodes show of each, and the reasons for a verdict."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from safe_rl import identity
from safe_rl.estimators.table import EstimatorLike
from safe_rl.evaluation.evidence import Evidence
from safe_rl.evaluation.results import Bound
from safe_rl.gate.check import (
    CLOSER,
    DRIFTING,
    HIDDEN_LOSS,
    PASSED,
    SAMPLE_RATIO,
    TOO_LITTLE_EVIDENCE,
    Check,
    judge,
    refused,
)
from safe_rl.gate.diagnosis import Diagnosis, diagnose
from safe_rl.gate.drift import has_drifted
from safe_rl.objectives.constraints import MeanFloor

_MIX = (
    "Run the candidate in a simulator (run_candidate=True, --run-candidate), or try a mixture with "
    "that one (blend) or a staged rollout."
)
_LADDER = (
    "Several steps were tested in a fixed order. That certifies the threshold for the last one "
    "that passed, not that step's own bound at δ."
)
_CHOSEN = "There were {0} candidates, each tested at δ/{0}, so the confidence covers the choice."


@dataclass(frozen=True)
class Tuning:
    """How to test a constraint, as far as training episodes have chosen that."""

    estimator: EstimatorLike | None = None
    pivot: float | None = None


@dataclass(frozen=True)
class Rung:
    """A candidate, with any estimator that training episodes chose for its return.

    Attributes:
        weight: For a blend, the candidate's share of the mixture.
        if_uncovered: What to advise if the logs do not cover it.
        tunings: For the constraints after the return's, if training episodes chose them.
    """

    policy: Any
    estimator: EstimatorLike | None = None
    weight: float | None = None
    if_uncovered: str = _MIX
    tunings: tuple[Tuning, ...] = ()


@dataclass(frozen=True)
class Tested:
    """A rung's evidence on each demand. A false pass needs one false check, so each gets all δ.

    Attributes:
        next_delta: The δ that another try of the same candidate would get.
    """

    rung: Rung
    demands: Sequence[MeanFloor]
    found: list[Evidence]
    delta: float
    next_delta: float
    caveats: tuple[str, ...]

    @cached_property
    def _bounds(self) -> list[Bound]:
        return [evidence.describe(self.delta, self.caveats) for evidence in self.found]

    def _check(self, place: int, bound: Bound) -> Check:
        """Judge one demand's bound, and refuse it if the log gives cause to doubt it."""
        demand = self.demands[place]
        evidence = self.found[place].in_full
        spec = self.found[0].quantity.outcome.spec
        check = judge(demand, bound, spec if place else None)
        if evidence.log.is_unbalanced:
            return refused(check, SAMPLE_RATIO)
        level = demand.level(evidence.quantity)
        if check.reason in (PASSED, CLOSER) and has_drifted(evidence, level, self.delta):
            return refused(check, DRIFTING)
        return check

    @cached_property
    def _checks(self) -> list[Check]:
        return [self._check(place, bound) for place, bound in enumerate(self._bounds)]

    @property
    def cleared(self) -> bool:
        """Whether every check was met."""
        return all(check.reason in (PASSED, CLOSER) for check in self._checks)

    @property
    def merit(self) -> tuple[int, float]:
        """Orders candidates by the checks that they pass, and then by the return's bound."""
        return sum(check.passed for check in self._checks), self._bounds[0].lower

    @property
    def _is_trivial(self) -> bool:
        """Whether every threshold is at or below the least value possible."""
        quantities = (evidence.in_full.quantity for evidence in self.found)
        pairs = zip(self.demands, quantities, strict=True)
        return all(demand.level(quantity) <= quantity.least for demand, quantity in pairs)

    def _diagnosis(self, place: int) -> Diagnosis:
        """Explain why one demand's bound fell short."""
        demand = self.demands[place]
        evidence = self.found[place]
        in_full = evidence.in_full
        hidden = (
            evidence.widened is not None
            and self._bounds[place].weighted_estimate < demand.floor
            and evidence.lower_within_range(self.delta) >= demand.floor
        )
        if hidden:
            return Diagnosis(HIDDEN_LOSS)
        return diagnose(
            in_full,
            threshold=demand.level(in_full.quantity),
            delta=self.delta,
            next_delta=self.next_delta,
            if_uncovered=self.rung.if_uncovered,
        )

    def explained(self, rungs: int, notes: tuple[str, ...] = ()) -> dict[str, Any]:
        """Return the fields of the decision, if a test of that many rungs ends with this one."""
        evidence = self.found[0]
        bounds = self._bounds
        is_column = isinstance(self.rung.policy, str)
        details: dict[str, Any] = {
            "candidate": evidence.weights_fingerprint if is_column else None,
            "data": f"{identity.digest(evidence.log.identities):016x}",
            "weight": self.rung.weight,
            "certifies_nothing": self.cleared and self._is_trivial,
        }
        if self.cleared and rungs > 1:
            # A union bound over the rungs that were laid covers whichever one the episodes picked.
            details["own_lower"] = evidence.lower(self.delta / rungs)
            notes = (_LADDER, *notes)
            pairs = zip(bounds, self.demands, strict=True)
            bounds = [dataclasses.replace(bound, lower=demand.floor) for bound, demand in pairs]
        checks = []
        for place, bound in enumerate(bounds):
            check = self._check(place, dataclasses.replace(bound, notes=(*bound.notes, *notes)))
            if check.reason == TOO_LITTLE_EVIDENCE:
                why = self._diagnosis(place)
                details["remedy"] = details.get("remedy") or why.remedy
                check = dataclasses.replace(
                    check, reason=why.reason, episodes_needed=why.episodes_needed
                )
            checks.append(check)
        return details | {"checks": tuple(checks)}


def climbed(
    tested: Iterator[Tested], rungs: int, notes: tuple[str, ...]
) -> tuple[Tested, dict[str, Any]]:
    """The last rung before the first failure, or else the first; and its decision's fields."""
    kept = next(tested)
    for higher in tested if kept.cleared else ():
        if not higher.cleared:
            break
        kept = higher
    return kept, kept.explained(rungs, notes)


def chosen(tested: Iterator[Tested], ways: int) -> tuple[Tested, dict[str, Any]]:
    """The best candidate. Each had its share of δ, so the chosen one's bounds hold at the whole."""
    place, kept = max(enumerate(tested), key=lambda pair: pair[1].merit)
    details = kept.explained(1, (_CHOSEN.format(ways),))
    details["checks"] = tuple(
        dataclasses.replace(check, bound=dataclasses.replace(check.bound, delta=kept.delta * ways))
        for check in details["checks"]
    )
    return kept, details | {"choice": place}
