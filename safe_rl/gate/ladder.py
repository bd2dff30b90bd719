"""The candidates of one test, what the episodes show of each, and the reasons for a verdict."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from safe_rl import identity
from safe_rl.constraints import Demand
from safe_rl.estimators.table import EstimatorLike
from safe_rl.evidence import Evidence
from safe_rl.gate import diagnosis
from safe_rl.gate.check import CLOSER, HIDDEN_LOSS, PASSED, Check, judge
from safe_rl.results import Bound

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
    """A rung's evidence on each demand. A false pass needs one false check, so each gets all δ."""

    rung: Rung
    demands: Sequence[Demand]
    found: list[Evidence]
    delta: float
    caveats: tuple[str, ...]

    @cached_property
    def _bounds(self) -> list[Bound]:
        return [evidence.describe(self.delta, self.caveats) for evidence in self.found]

    def _checks(self, bounds: list[Bound]) -> list[Check]:
        spec = self.found[0].quantity.outcome.spec
        pairs = enumerate(zip(self.demands, bounds, strict=True))
        return [judge(demand, bound, spec if at else None) for at, (demand, bound) in pairs]

    @cached_property
    def cleared(self) -> bool:
        """Whether every bound reached its floor."""
        return all(check.reason in (PASSED, CLOSER) for check in self._checks(self._bounds))

    @property
    def merit(self) -> tuple[int, float]:
        """Orders candidates by the checks that they pass, and then by the return's bound."""
        return sum(check.passed for check in self._checks(self._bounds)), self._bounds[0].lower

    def explained(self, rungs: int, notes: tuple[str, ...] = ()) -> dict[str, Any]:
        """The fields of the decision, if a test of that many rungs ends with this one."""
        evidence, bounds = self.found[0], self._bounds
        levels = [d.level(e.quantity) for d, e in zip(self.demands, self.found, strict=True)]
        trivial = all(x <= e.quantity.least for x, e in zip(levels, self.found, strict=True))
        is_column = isinstance(self.rung.policy, str)
        details: dict[str, Any] = {
            "candidate": evidence.weights_fingerprint if is_column else None,
            "data": f"{identity.digest(evidence.log.identities):016x}",
            "weight": self.rung.weight,
            "certifies_nothing": self.cleared and trivial,
        }
        if self.cleared and rungs > 1:
            # A union bound over the rungs that were laid covers whichever one the episodes picked.
            details["own_lower"], notes = evidence.lower(self.delta / rungs), (_LADDER, *notes)
            pairs = zip(bounds, self.demands, strict=True)
            bounds = [dataclasses.replace(bound, lower=demand.floor) for bound, demand in pairs]
        checks = self._checks([dataclasses.replace(b, notes=(*b.notes, *notes)) for b in bounds])
        for at, check in enumerate(checks):
            if check.reason not in (PASSED, CLOSER, HIDDEN_LOSS):
                how = (levels[at], self.delta, self.rung.if_uncovered)
                why = dict(vars(diagnosis.diagnose(self.found[at], *how)))
                details["remedy"] = details.get("remedy") or why["remedy"]
                del why["remedy"]
                checks[at] = dataclasses.replace(check, **why)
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
