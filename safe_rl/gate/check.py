"""One constraint's bound against its limit: the comparison on which every pass rests."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from safe_rl.data.returns import ReturnSpec
from safe_rl.evaluation.results import Bound, Clipping
from safe_rl.gate.mean_floor import MeanFloor
from safe_rl.objectives import constraints
from safe_rl.objectives.constraints import Constraint

# The reasons of checks and decisions. "Reading a refusal" in docs/guarantee.md explains them.
PASSED = "passed"
CLOSER = "closer_to_limit"
TOO_LITTLE_EVIDENCE = "too_little_evidence"
NOT_COVERED = "not_covered"
LOOKS_WORSE = "looks_worse"
DRIFTING = "drifting"
HIDDEN_LOSS = "hidden_loss"
SAMPLE_RATIO = "sample_ratio"
NOT_TESTED = "not_tested"

CLEARED = (PASSED, CLOSER)  # the reasons of a check that met its demand
_GRAVEST_FIRST = (
    NOT_TESTED,
    SAMPLE_RATIO,
    HIDDEN_LOSS,
    DRIFTING,
    LOOKS_WORSE,
    NOT_COVERED,
    TOO_LITTLE_EVIDENCE,
    CLOSER,
    PASSED,
)


@dataclass(frozen=True)
class Check:
    """A `Check` is the part of a `Decision` that concerns one constraint.

    Attributes:
        constraint: What was asked.
        bound: What the episodes showed. For a limit from above, see its `upper`.
        passed: Whether the bound certifies the constraint.
        reason: As in `Decision`, for this constraint alone.
        episodes_needed: As in `Decision`, for this constraint alone.
        episodes_for_power: As in `Decision`, for this constraint alone.

    Examples:
        >>> import safe_rl as srl
        >>> policy = srl.baseline_policy("CartPole-v1")
        >>> data = srl.collect("CartPole-v1", policy, 100, seed=0)
        >>> (check,) = srl.SafetyGate(15).test(policy, data).checks
        >>> check.constraint.outcome, check.value > check.limit, check.passed
        ('return', True, True)
    """

    constraint: Constraint
    bound: Bound
    passed: bool
    reason: str = ""
    episodes_needed: int | None = None
    episodes_for_power: int | None = None

    @property
    def value(self) -> float:
        """The end of the bound that faces the limit."""
        return self.bound.lower if self.bound.upper is None else self.bound.upper

    @property
    def limit(self) -> float:
        """The number that `value` had to reach or stay within."""
        # An eased check bounds the change from the running policy, though its limit is a number.
        is_eased = self.bound.relative and not self.constraint.comparator.is_policy
        return 0.0 if is_eased else self.constraint.threshold

    def __str__(self) -> str:
        if self.reason == NOT_TESTED:
            return f"not tested: {self.constraint}"
        text = f"{self._status}: {self.constraint}. {self._finding}."
        if self.constraint.cannot_bind:
            text += " That certifies nothing: no policy could break this limit."
        if self.episodes_needed:
            text += f" About {forecast_in_words(self.episodes_needed, self.episodes_for_power)}."
        return text

    @property
    def _status(self) -> str:
        if self.passed:
            return "met"
        return "not met yet" if self.reason == CLOSER else "NOT MET"

    @property
    def _finding(self) -> str:
        """The bound in words, with the limit where the constraint's own text does not show it."""
        side = "least" if self.bound.upper is None else "most"
        claim = f"is at {side} {self.value:.5g} {self.bound.grounds}"
        if self.bound.relative:
            return f"Its change {claim}, against {self.limit:g}"
        if self.constraint.bounds_a_share:
            return f"The share of episodes that keep to it {claim}, against {self.limit:g}"
        return f"It {claim}"


def forecast_in_words(needed: int, for_power: int | None) -> str:
    """Return the episodes that may settle a refusal, as a clause that follows "about"."""
    clause = f"{needed:,} new episodes may settle it"
    if for_power is None:
        return clause
    return f"{clause}, and {for_power:,} would give 80% power if the estimate is right"


def judge(
    demand: MeanFloor,
    bound: Bound,
    *,
    spec: ReturnSpec | None = None,
    reason: str = TOO_LITTLE_EVIDENCE,
) -> Check:
    """Compare a lower bound with a demand's floor, and return the check.

    Args:
        demand: What was asked.
        bound: A lower bound on the demand's quantity.
        spec: The spec of the episodes. Given one, the check restates the bound in the terms of
            the constraint. The return's own check is shown as it is, and takes none.
        reason: The reason to give if the bound falls short.
    """
    if bound.episodes and bound.lower >= demand.floor:
        if hides_a_loss(bound, demand.floor):
            reason = HIDDEN_LOSS
        else:
            reason = CLOSER if demand.eased else PASSED
    elif reason in CLEARED:  # no caller can make a pass of a bound that falls short
        reason = TOO_LITTLE_EVIDENCE
    if spec is not None:
        bound = dataclasses.replace(bound, subject=demand.constraint.subject)
        if demand.sign < 0:
            bound = _as_upper_bound(bound, best=demand.best(spec))
    return Check(demand.constraint, bound, passed=reason == PASSED, reason=reason)


def hides_a_loss(bound: Bound, floor: float) -> bool:
    """Return whether the estimate misses the floor once a measured range no longer clips it."""
    return bound.clipping is not None and bound.clipping.hides_a_loss(floor, bound.relative)


def _as_upper_bound(bound: Bound, best: float) -> Bound:
    """Turn a lower bound on −X, which is at most `best`, into an upper bound on X."""
    # Subtracting from 0.0, unlike negating, never gives −0.0.
    return dataclasses.replace(
        bound,
        lower=0.0 - best,
        upper=0.0 - bound.lower,
        estimate=0.0 - bound.estimate,
        weighted_estimate=0.0 - bound.weighted_estimate,
        clipping=None if bound.clipping is None else bound.clipping.negated(),
    )


def refused(check: Check, reason: str) -> Check:
    """Return the check as a refusal for the given reason, whatever its bound."""
    return dataclasses.replace(check, passed=False, reason=reason)


def gravest(reasons: Iterable[str]) -> str:
    """Return the reason of a decision, which is the gravest of the reasons of its checks."""

    def rank(reason: str) -> int:
        # A caller of `SafetyGate.conclude` may give a reason of its own, which comes first.
        return _GRAVEST_FIRST.index(reason) if reason in _GRAVEST_FIRST else -1

    return min(reasons, key=rank)


def to_dict(check: Check) -> dict[str, Any]:
    """Return a check as plain values for JSON."""
    return {
        "constraint": constraints.to_state(check.constraint),
        "text": str(check.constraint),
        "passed": check.passed,
        "reason": check.reason,
        "value": check.value,
        "limit": check.limit,
        "episodes_needed": check.episodes_needed,
        "episodes_for_power": check.episodes_for_power,
        "bound": dataclasses.asdict(check.bound),
    }


def from_dict(plain: dict[str, Any]) -> Check:
    """Rebuild a check from what `to_dict` returned."""
    return Check(
        constraint=constraints.from_state(plain["constraint"]),
        bound=bound_from_dict(plain["bound"]),
        passed=plain["passed"],
        reason=plain.get("reason", ""),
        episodes_needed=plain.get("episodes_needed"),
        episodes_for_power=plain.get("episodes_for_power"),
    )


def bound_from_dict(plain: dict[str, Any]) -> Bound:
    """Rebuild a bound from what `dataclasses.asdict` returned."""
    clipping = Clipping(**plain["clipping"]) if plain.get("clipping") else None
    return dataclasses.replace(Bound(**plain), notes=tuple(plain["notes"]), clipping=clipping)
