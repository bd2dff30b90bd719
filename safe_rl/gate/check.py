"""One constraint's bound against its limit: the comparison on which every pass rests."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from safe_rl.data.returns import ReturnSpec
from safe_rl.evaluation.results import Bound, Clipping
from safe_rl.objectives import constraints
from safe_rl.objectives.constraints import Constraint, MeanFloor

PASSED, NOT_TESTED, CLOSER = "passed", "not_tested", "closer_to_limit"
LOOKS_WORSE, TOO_LITTLE_EVIDENCE, NOT_COVERED = "looks_worse", "too_little_evidence", "not_covered"
HIDDEN_LOSS = "hidden_loss"
DRIFTING = "drifting"
SAMPLE_RATIO = "sample_ratio"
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
    """One constraint's part in a `Decision`.

    Attributes:
        constraint: What was asked.
        bound: What the episodes showed. For a limit from above, see its `upper`.
        passed: Whether that was enough.
        reason: As in `Decision`.
        episodes_needed: As in `Decision`.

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

    @property
    def value(self) -> float:
        """The end of the bound that faces the limit."""
        return self.bound.lower if self.bound.upper is None else self.bound.upper

    @property
    def limit(self) -> float:
        """What `value` had to reach or stay within."""
        stepping = self.bound.relative and not self.constraint.relative
        return 0.0 if stepping else self.constraint.threshold

    def __str__(self) -> str:
        if self.reason == NOT_TESTED:
            return f"not tested: {self.constraint}"
        status = "met" if self.passed else "not met yet" if self.reason == CLOSER else "NOT MET"
        what, side = "It", "least" if self.bound.upper is None else "most"
        if self.bound.relative or self.constraint._on_a_share:
            what = "Its change" if self.bound.relative else "The share of episodes that keep to it"
        text = f"{status}: {self.constraint}. {what} is at {side} {self.value:.5g}"
        text += f" {self.bound.grounds}" + f", against {self.limit:g}" * (what != "It")
        needed = f" About {self.episodes_needed or 0:,} new episodes may settle it."
        return f"{text}.{needed * bool(self.episodes_needed)}"


def judge(
    demand: MeanFloor,
    bound: Bound,
    spec: ReturnSpec | None = None,
    reason: str = TOO_LITTLE_EVIDENCE,
) -> Check:
    """The check of a lower bound on the demand's quantity.

    Args:
        spec: Of the episodes. The return's own check, which is shown as it is, needs none.
        reason: If the bound falls short.
    """
    floor, clipping = demand.floor, bound.clipping
    if bound.episodes and bound.lower >= floor:
        hidden = clipping and clipping.hides_a_loss(floor, bound.relative)
        reason = HIDDEN_LOSS if hidden else CLOSER if demand.eased else PASSED
    elif reason in (PASSED, CLOSER):
        reason = TOO_LITTLE_EVIDENCE
    if spec is not None:
        bound = dataclasses.replace(bound, subject=demand.constraint.subject)
        bound = bound if demand.sign > 0 else _mirrored(bound, demand.best(spec))
    return Check(demand.constraint, bound, reason == PASSED, reason)


def refused(check: Check, reason: str) -> Check:
    """Return the check as a refusal for that reason, whatever its bound."""
    return dataclasses.replace(check, passed=False, reason=reason)


def gravest(reasons: Iterable[str]) -> str:
    """The reason of a decision, from those of its checks."""
    order = _GRAVEST_FIRST
    return min(reasons, key=lambda reason: order.index(reason) if reason in order else -1)


def _mirrored(bound: Bound, best: float) -> Bound:
    return dataclasses.replace(
        bound,
        lower=0.0 - best,
        upper=0.0 - bound.lower,
        estimate=0.0 - bound.estimate,
        weighted_estimate=0.0 - bound.weighted_estimate,
        clipping=bound.clipping and bound.clipping.negated(),
    )


def to_dict(check: Check) -> dict[str, Any]:
    """Plain values for JSON."""
    keys = ("passed", "reason", "value", "limit", "episodes_needed")
    return {
        "constraint": constraints.to_state(check.constraint),
        "text": str(check.constraint),
        **{key: getattr(check, key) for key in keys},
        "bound": dataclasses.asdict(check.bound),
    }


def from_dict(plain: dict[str, Any]) -> Check:
    """The inverse of `to_dict`."""
    rest = (plain["passed"], plain.get("reason", ""), plain.get("episodes_needed"))
    return Check(
        constraints.from_state(plain["constraint"]), bound_from_dict(plain["bound"]), *rest
    )


def bound_from_dict(plain: dict[str, Any]) -> Bound:
    """A bound that was stored."""
    clipping = Clipping(**plain["clipping"]) if plain.get("clipping") else None
    return dataclasses.replace(Bound(**plain), notes=tuple(plain["notes"]), clipping=clipping)
