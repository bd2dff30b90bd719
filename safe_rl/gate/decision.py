"""The gate's verdict, in fields, in words and as JSON."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from safe_rl.evaluation.evidence import Evidence
from safe_rl.evaluation.results import Bound
from safe_rl.evaluation.trail import Trail
from safe_rl.gate import check as checking
from safe_rl.gate.check import (
    CLOSER,
    DRIFTING,
    HIDDEN_LOSS,
    LOOKS_WORSE,
    NOT_COVERED,
    NOT_TESTED,
    SAMPLE_RATIO,
    TOO_LITTLE_EVIDENCE,
    Check,
)
from safe_rl.gate.mean_floor import MeanFloor
from safe_rl.objectives.comparators import BEHAVIOR_POLICY, Limit, checked_limit, limit_to_state
from safe_rl.objectives.constraints import BEST, INITIAL, return_constraint
from safe_rl.policies import Policy

_NOT_JOINTLY = "The verdict holds with that confidence. Each bound does so singly, not jointly."
# The advice for each reason of a refusal whose wording needs no numbers.
_CAUSES = {
    HIDDEN_LOSS: (
        "Some returns fell outside the automatic range, and with those in full the estimate "
        "misses the threshold. If losses that large do not matter, declare a range with clip=True."
    ),
    DRIFTING: (
        "The whole log clears the threshold, but its latest episodes fall short of it, so the "
        "world has changed. Test on episodes from after the change."
    ),
    SAMPLE_RATIO: (
        "The actions do not occur as often as their probabilities say, so rows were dropped or the "
        "probabilities are wrong. Export every row, whatever its outcome, or declare a weight."
    ),
    LOOKS_WORSE: "The candidate looks worse than that, so more episodes are unlikely to help.",
    NOT_COVERED: "The logs do not cover this policy: it acts too unlike the one that ran.",
}
# The fields that `to_dict` stores as they are, under their own names.
_PLAIN_FIELDS = (
    "passed",
    "threshold",
    "reason",
    "delta_spent",
    "candidate",
    "data",
    "episodes_needed",
    "episodes_for_power",
    "weight",
    "own_lower",
    "remedy",
    "certifies_nothing",
    "choice",
    "tries",
    "tries_delta",
)


@dataclass(frozen=True)
class Decision:
    """A `Decision` is the gate's verdict on a candidate. It counts as true if it is a pass.

    Attributes:
        passed: Whether every check passed.
        policy: What to ship: a policy, or the name of the tested column. None on a refusal.
        bound: The bound on the return. After a ladder, which is several candidates tested in a
            fixed order, its `lower` is the threshold itself.
        rho_minus: The `rho_minus` that the gate was given.
        threshold: What `bound.lower` had to reach: `rho_minus`, −margin against a policy, or the
            number in force for "initial" and "best".
        reason: "passed", "looks_worse", "too_little_evidence", "not_covered", "hidden_loss",
            "drifting", "sample_ratio" or "not_tested". With "closer_to_limit", an agent has
            deployed a step towards a limit that is not met yet, which is no pass.
        delta_spent: The sum of δ over the gate's tests so far, this one included.
        candidate: The fingerprint of the policy that the verdict concerns.
        data: The fingerprint of the tested episodes.
        episodes_needed: With too little evidence, a rough number of fresh episodes that would pass.
        episodes_for_power: The number with which a test on a log would pass 80% of the time, if the
            estimate is right.
        weight: For a blend, the candidate's share of the mixture.
        own_lower: After a ladder, a 1−δ lower bound for the policy that was picked. It and the
            threshold each hold with that confidence singly; their maximum does not.
        remedy: What else might help after a refusal.
        checks: One check for each constraint, the return's first.
        certifies_nothing: Whether the threshold that was passed is at or below the least value
            possible.
        choice: From `select`, the index of the candidate that the verdict concerns.
        tries: How many tests this gate has given the candidate, this one included.
        tries_delta: The sum of the δ of those tests, which never exceeds 1.5 times the gate's δ.
        trail: What `write_report` needs to score the candidate again. It is not stored.

    Examples:
        >>> import safe_rl as srl
        >>> policy = srl.baseline_policy("CartPole-v1")
        >>> data = srl.collect("CartPole-v1", policy, 100, seed=0)
        >>> decision = srl.SafetyGate(100).test(policy, data)
        >>> bool(decision), decision.reason, decision.policy
        (False, 'looks_worse', None)
    """

    passed: bool
    policy: Policy | str | None
    bound: Bound
    rho_minus: Limit
    threshold: float
    reason: str
    delta_spent: float
    candidate: str | None = None
    data: str | None = None
    episodes_needed: int | None = None
    weight: float | None = None
    own_lower: float | None = None
    remedy: str = ""
    checks: tuple[Check, ...] = ()
    certifies_nothing: bool = False
    choice: int | None = None
    tries: int = 1
    tries_delta: float | None = None
    episodes_for_power: int | None = None
    trail: Trail | None = field(default=None, compare=False, repr=False)

    def __bool__(self) -> bool:
        return self.passed

    @property
    def _bounds(self) -> list[Bound]:
        return [self.bound, *(check.bound for check in self.checks)]

    @property
    def exact(self) -> bool:
        """Whether the chance of a false pass is at most `bound.delta`."""
        return all(bound.exact for bound in self._bounds)

    @property
    def conditional(self) -> bool:
        """Whether the decision is exact provided that its `condition` holds."""
        return not self.exact and all(bound.exact or bound.conditional for bound in self._bounds)

    @property
    def condition(self) -> str:
        """What a measured range makes the decision assume, in words; empty if nothing."""
        # The lower bounds all assume one worst return, and the upper bounds one best return.
        by_side: dict[bool, str] = {}
        for bound in self._bounds:
            if bound.condition:
                by_side.setdefault(bound.upper is None, bound.condition)
        return " ".join(by_side.values())

    @property
    def deployed(self) -> bool:
        """Whether the decision is a pass, or an agent's step towards a limit."""
        return self.passed or self.reason == CLOSER

    @property
    def notes(self) -> tuple[str, ...]:
        """What the decision's bounds concern and assume, with each sentence given once."""
        notes = list(dict.fromkeys(note for bound in self._bounds for note in bound.notes))
        if len(self.checks) > 1:
            notes.append(_NOT_JOINTLY)
        return tuple(notes)

    @property
    def tested(self) -> bool:
        """Whether a candidate came before the gate at all."""
        return self.reason != NOT_TESTED

    @property
    def advice(self) -> str:
        """Why the candidate was refused, and what would help."""
        if self._was_stopped_with_enough_evidence:
            return self.remedy
        cause = _CAUSES.get(self.reason, "")
        if self.reason == TOO_LITTLE_EVIDENCE and self.episodes_needed is None:
            cause = "There is too little evidence, and no telling how many episodes would do."
        elif self.reason == TOO_LITTLE_EVIDENCE:
            needed = checking.forecast_in_words(self.episodes_needed or 0, self.episodes_for_power)
            cause = f"There is too little evidence: about {needed}."
        return f"{cause} {self.remedy}".strip()

    @property
    def _was_stopped_with_enough_evidence(self) -> bool:
        """Whether every bound cleared its limit, so that only the remedy explains the refusal."""
        if self.reason != TOO_LITTLE_EVIDENCE or self.episodes_needed or not self.remedy:
            return False
        others_passed = all(check.passed for check in self.checks[1:])
        return others_passed and self.bound.lower >= self.threshold

    def __str__(self) -> str:
        sentences = [self._verdict]
        if self.rho_minus in (INITIAL, BEST):
            if not self.tested:
                sentences[0] += "."  # the reason for not testing comes without a full stop
            sentences.append(f"The floor {self.rho_minus!r} is {self.threshold:.5g}.")
        if self.certifies_nothing:
            sentences.append("That certifies nothing: no policy could fall below this threshold.")
        elif self.deployed:
            sentences.append(self.condition)
        if self.tries > 1:
            sentences.append(
                f"This is try {self.tries} of this candidate, so it got a smaller δ. Its tries "
                f"together have had δ = {self.tries_delta:.3g}."
            )
        lines = [" ".join(filter(None, sentences))]
        if self._lists_checks:
            lines += [f"  {check}" for check in self.checks]
        return "\n".join(lines)

    @property
    def _lists_checks(self) -> bool:
        return len(self.checks) > 1 and self.tested

    @property
    def _verdict(self) -> str:
        if not self.tested:
            return f"NOT TESTED: {self.bound.notes[0]}"
        if self.certifies_nothing:
            heading = "NOTHING CERTIFIED"
        elif self.deployed:
            heading = "PASSED" if self.passed else "STEPPED CLOSER"
        else:
            heading = "REFUSED"
        finding = self._finding_of_checks if self._lists_checks else self._finding_of_bound
        sentences = [f"{heading}: {finding}", self._which_candidate]
        if not self.deployed:
            sentences.append(self.advice)
        return " ".join(filter(None, sentences))

    @property
    def _finding_of_checks(self) -> str:
        if self.passed:
            finding = f"all {len(self.checks)} checks are met."
            if self.own_lower is not None:
                finding += " After a ladder, each bound is shown as its limit."
            return finding
        unmet = [check for check in self.checks if not check.passed]
        if self.deployed:
            return f"the limit is not met yet: {_names(unmet)}."
        failed = [check for check in unmet if check.reason != CLOSER]
        return f"not shown: {_names(failed)}."

    @property
    def _finding_of_bound(self) -> str:
        claim = self.bound.claim
        comparator = self.checks[0].constraint.comparator if self.checks else BEHAVIOR_POLICY
        over = f" over {comparator.name}" if self.bound.relative else ""
        if self.passed and self.own_lower is not None:
            own = f"As a separate claim at that confidence, it is at least {self.own_lower:.5g}."
            return f"{claim}{',' + over if over and not comparator.is_logger else ''}. {own}"
        relation = "against" if self.bound.lower >= self.threshold else "short of"
        return f"{claim}, {relation} {self.threshold:g}{over}."

    @property
    def _which_candidate(self) -> str:
        if self.choice is not None:
            name = f", {self.policy!r}" if isinstance(self.policy, str) else ""
            return f"That is candidate number {self.choice + 1}{name}."
        return "" if self.weight is None else f"The candidate's weight is {self.weight:g}."

    def with_trail(self, evidence: Evidence) -> "Decision":
        """Return the decision with what `write_report` needs, which keeps its candidate in memory.

        Args:
            evidence: The evidence on the return that the decision rests on.
        """
        return dataclasses.replace(self, trail=Trail.of(evidence))

    def to_dict(self) -> dict[str, Any]:
        """Return every field but the policy, as plain values for JSON."""
        return {key: getattr(self, key) for key in _PLAIN_FIELDS} | {
            "rho_minus": limit_to_state(self.rho_minus),
            "bound": dataclasses.asdict(self.bound),
            "checks": [checking.to_dict(check) for check in self.checks],
        }

    @classmethod
    def from_dict(cls, plain: dict[str, Any], policy: Policy | str | None) -> "Decision":
        """Rebuild a decision that a gate made earlier.

        Args:
            plain: What `to_dict` returned.
            policy: The policy that the decision concerned.
        """
        bound = checking.bound_from_dict(plain["bound"])
        checks = [checking.from_dict(check) for check in plain.get("checks", ())]
        if not checks:  # files from before there were constraints hold only the return's bound
            margin = 0.0 - plain["threshold"] if bound.relative else 0.0
            demand = MeanFloor(return_constraint(plain["rho_minus"], margin))
            checks = [checking.judge(demand, bound, reason=plain["reason"])]
        fields = {key: plain[key] for key in _PLAIN_FIELDS if key in plain}
        shipped = policy if plain["passed"] or plain["reason"] == CLOSER else None
        rho_minus = plain["rho_minus"]
        if isinstance(rho_minus, dict):
            rho_minus = checked_limit("rho_minus", rho_minus)
        return cls(**fields, rho_minus=rho_minus, policy=shipped, bound=bound, checks=tuple(checks))


def _names(checks: list[Check]) -> str:
    return "; ".join(str(check.constraint) for check in checks)
