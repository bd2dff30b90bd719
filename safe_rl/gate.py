"""The safety test. No other code can say "deploy"."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from safe_rl import _checks, diagnosis, identity
from safe_rl.data.behavior import declare
from safe_rl.data.episodes import Episodes
from safe_rl.estimators.samples import Estimator, Stopped
from safe_rl.evaluation import Bound, as_candidate, describe
from safe_rl.evidence import BOUNDS, Evidence, Method, gather
from safe_rl.policies.sb3 import as_policy
from safe_rl.returns import ReturnSpec

INCUMBENT, PASSED, NOT_TESTED = "incumbent", "passed", "not_tested"
_ADVICE = {
    diagnosis.LOOKS_WORSE: "The candidate looks worse than that, so more episodes are unlikely "
    "to help.",
    diagnosis.NOT_COVERED: "The logs do not cover this policy: it acts too differently from "
    "the one that ran. Try a mixture with that one (blend), or a staged rollout.",
    diagnosis.TOO_LITTLE_EVIDENCE: "There is too little evidence",
}
_LADDER = (
    "Several steps were tested in a fixed order. That certifies the threshold for the last one "
    "that passed, not that step's own bound."
)
_REUSED = "Some of these episodes were tested before, so the error rate may exceed δ."


@dataclass(frozen=True)
class Decision:
    """The gate's verdict; true if it is a pass.

    Attributes:
        policy: What to ship; None on a refusal.
        threshold: What `bound.lower` had to reach: `rho_minus`, or −margin for "incumbent".
        reason: "passed", "looks_worse", "too_little_evidence", "not_covered" or "not_tested".
        episodes_needed: With too little evidence, a rough number of fresh episodes that would pass.
        weight: For a blend, the candidate's share of the mixture.
        delta_spent: The sum of δ over the gate's tests so far, this one included.
        candidate, data: Fingerprints of what was tested.
    """

    passed: bool
    policy: Any
    bound: Bound
    rho_minus: float | str
    threshold: float
    reason: str
    delta_spent: float
    candidate: str | None = None
    data: str | None = None
    episodes_needed: int | None = None
    weight: float | None = None

    def __bool__(self) -> bool:
        return self.passed

    @property
    def exact(self) -> bool:
        """Whether the chance of a false pass is at most `bound.delta`."""
        return self.bound.exact

    @property
    def tested(self) -> bool:
        """False if the gate was not asked, and spent nothing."""
        return self.reason != NOT_TESTED

    @property
    def advice(self) -> str:
        """Why the candidate was refused, and what would help."""
        if self.reason != diagnosis.TOO_LITTLE_EVIDENCE:
            return _ADVICE.get(self.reason, "")
        if self.episodes_needed is None:
            return f"{_ADVICE[self.reason]}, and no telling how many episodes would do."
        lead = _ADVICE[self.reason]
        return f"{lead}: about {self.episodes_needed:,} new episodes may settle it."

    def __str__(self) -> str:
        if not self.tested:
            return f"NOT TESTED: {self.bound.notes[0]}"
        goal = f"{self.threshold:g}" + (" over the incumbent" if self.bound.relative else "")
        if not self.passed:
            return f"REFUSED: {self.bound}, short of {goal}. {self.advice}"
        share = "" if self.weight is None else f" The candidate's weight is {self.weight:g}."
        return f"PASSED: {self.bound}, against {goal}.{share}"

    def to_dict(self) -> dict[str, Any]:
        """Every field but the policy, as plain values for JSON."""
        plain = {
            f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.name != "policy"
        }
        return plain | {"bound": dataclasses.asdict(self.bound)}

    @classmethod
    def from_dict(cls, plain: dict[str, Any], policy: Any) -> "Decision":
        """The inverse of `to_dict`, for a decision that a gate made earlier."""
        bound = Bound(**plain["bound"] | {"notes": tuple(plain["bound"]["notes"])})
        fields: dict[str, Any] = {"bound": bound, "policy": policy if plain["passed"] else None}
        return cls(**plain | fields)


@dataclass(frozen=True)
class Rung:
    """A candidate, with any estimator that training episodes chose for it."""

    policy: Any
    estimator: Estimator | None = None
    weight: float | None = None


class SafetyGate:
    """Passes a policy only if a 1−δ lower bound on its return reaches `rho_minus`.

    Args:
        rho_minus: A return in the env's units, or "incumbent" for "no worse than the policy that
            logged the episodes".
        margin: With "incumbent", the loss that is tolerated. Margins add up across promotions.
        budget: "test" gives each test δ. "run" gives the k-th δ/(k(k+1)), so δ covers them all.
        estimator, bound, seed, max_ratio: As in `hcope`.

    Attributes:
        tests, delta_spent: How many tests it has made, and the sum of their δ.
    """

    def __init__(
        self,
        rho_minus: float | str,
        delta: float = 0.05,
        *,
        estimator: Estimator = "auto",
        bound: str = "gaffke",
        seed: int | None = 0,
        margin: float = 0.0,
        budget: str = "test",
        max_ratio: float | None = None,
    ) -> None:
        relative = isinstance(rho_minus, str)
        if relative and rho_minus != INCUMBENT:
            raise ValueError(f"rho_minus is {rho_minus!r}; pass a number or 'incumbent'")
        self.rho_minus = rho_minus if relative else _checks.finite("rho_minus", rho_minus)
        self.delta, self.margin = _checks.fraction("delta", delta), _checks.finite("margin", margin)
        if margin and not relative:
            raise ValueError("a margin goes with rho_minus='incumbent'; lower rho_minus instead")
        self.budget = _checks.choice("budget", budget, ("test", "run"))
        self.method = Method(estimator, bound, seed, max_ratio, relative)
        self.threshold = 0.0 - self.margin if relative else float(rho_minus)
        self.tests, self.delta_spent = 0, 0.0
        self.tested: identity.Ledger = ()

    @property
    def next_delta(self) -> float:
        """The δ of the next test."""
        k = self.tests + 1
        return self.delta if self.budget == "test" else self.delta / (k * (k + 1))

    def normalised_threshold(self, spec: ReturnSpec) -> float:
        """The threshold in units of the return range; an error if no policy could clear it."""
        level = (
            self.threshold / spec.span if self.method.relative else spec.normalise(self.threshold)
        )
        if level >= 1:
            raise ValueError(
                f"rho_minus={self.rho_minus} is unreachable: returns lie in "
                f"[{spec.low:g}, {spec.high:g}]; pass a lower one, in the env's own units"
            )
        return level

    def test(
        self,
        policy: Any,
        data: Any,
        *,
        incumbent: Any = None,
        reuse: bool = False,
        n_jobs: int | None = None,
    ) -> Decision:
        """Test one candidate, chosen without looking at `data`.

        Args:
            policy: A policy, an SB3 model, or the name of a column of its probabilities.
            incumbent: With "incumbent", the policy that `data` is checked to come from.
            reuse: Allow episodes that this gate has tested before. The result is then approximate.
        """
        return self.examine([Rung(policy)], data, incumbent=incumbent, reuse=reuse, n_jobs=n_jobs)[
            0
        ]

    def examine(
        self,
        rungs: Sequence[Rung],
        data: Any,
        *,
        incumbent: Any = None,
        reuse: bool = False,
        caveats: tuple[str, ...] = (),
        n_jobs: int | None = None,
    ) -> tuple[Decision, Evidence]:
        """Test rungs in an order fixed beforehand, up to the first failure, and keep the last pass.

        A false pass needs the first bad rung to pass, so the whole sequence costs one δ.
        """
        if incumbent is not None and self.method.relative:
            if not isinstance(data, Episodes):
                raise ValueError("incumbent= needs Episodes; give Shards the policy as behavior=")
            data = declare(data, as_policy(incumbent)) if data else data
        delta, kept = self.next_delta, None
        for rung in rungs:
            rung = dataclasses.replace(rung, policy=as_candidate(rung.policy))
            method = dataclasses.replace(
                self.method, estimator=rung.estimator or self.method.estimator
            )
            evidence = gather(rung.policy, data, method, delta, n_jobs)
            level = self.normalised_threshold(evidence.spec)
            bound = describe(evidence, delta, (*caveats, *self._admit(rung, evidence, reuse)))
            passed = bound.lower >= self.threshold
            if passed or kept is None:
                kept = (rung, evidence, bound, passed)
            if not passed:
                break
        if kept is None:
            raise ValueError("there is no candidate to test; pass at least one")
        rung, evidence, bound, passed = kept
        self.spend()
        self.tested = identity.merge(self.tested, [evidence.identities])
        if passed and len(rungs) > 1:
            bound = dataclasses.replace(bound, lower=self.threshold, notes=(*bound.notes, _LADDER))
        reason, needed = (PASSED, None) if passed else diagnosis.diagnose(evidence, level, delta)
        decision = self.conclude(rung.policy, bound, reason)
        data_fingerprint = f"{identity.digest(evidence.identities):016x}"
        details: dict[str, Any] = {
            "data": data_fingerprint,
            "episodes_needed": needed,
            "weight": rung.weight,
        }
        details["candidate"] = decision.candidate or evidence.weights_fingerprint
        return dataclasses.replace(decision, **details), evidence

    def _admit(self, rung: Rung, evidence: Evidence, reuse: bool) -> tuple[str, ...]:
        if identity.overlap(evidence.identities, getattr(rung.policy, "fitted_on", ())):
            raise ValueError(
                "the candidate was fitted on some of these episodes, so they cannot test it; "
                "collect fresh ones with a new seed"
            )
        if not identity.overlap(evidence.identities, self.tested):
            return ()
        if not reuse:
            raise ValueError(
                "this gate has already tested some of these episodes, and trying again on them "
                "voids the guarantee; use fresh ones (in Python, reuse=True is approximate)"
            )
        return (_REUSED,)

    def spend(self) -> float:
        """Count one test against the budget, and return its δ."""
        delta = self.next_delta
        self.tests, self.delta_spent = self.tests + 1, self.delta_spent + delta
        return delta

    def conclude(self, policy: Any, bound: Bound, reason_to_refuse: str) -> Decision:
        """The verdict on a bound whose δ has been spent: a pass if it reaches the threshold."""
        passed = bound.episodes > 0 and bound.lower >= self.threshold
        return Decision(
            passed=passed,
            policy=policy if passed else None,
            bound=bound,
            rho_minus=self.rho_minus,
            threshold=self.threshold,
            reason=PASSED if passed else reason_to_refuse,
            delta_spent=self.delta_spent,
            candidate=getattr(policy, "fingerprint", None),
        )

    def decline(self, spec: ReturnSpec, why: str) -> Decision:
        """A refusal without a test. It spends nothing; its bound is the least value possible."""
        method = self.method
        least = -spec.span if method.relative else spec.low
        bound = Bound(
            lower=least,
            estimate=least,
            weighted_estimate=least,
            exact=BOUNDS[method.bound].exact,
            delta=0.0,
            estimator=str(method.estimator),
            method=method.bound,
            episodes=0,
            effective_sample_size=0.0,
            mean_weight=0.0,
            relative=method.relative,
            notes=(why,),
        )
        return self.conclude(None, bound, NOT_TESTED)

    def to_state(self) -> dict[str, Any]:
        """The settings and the memory of past tests."""
        settings = dataclasses.asdict(self.method)
        del settings["relative"]
        settings |= {
            name: getattr(self, name) for name in ("rho_minus", "delta", "margin", "budget")
        }
        return {"settings": settings, "memory": [self.tests, self.delta_spent, self.tested]}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "SafetyGate":
        """The inverse of `to_state`."""
        settings = state["settings"]
        if isinstance(settings["estimator"], dict):
            settings = settings | {"estimator": Stopped(**settings["estimator"])}
        gate = cls(**settings)
        gate.tests, gate.delta_spent, tested = state["memory"]
        gate.tested = tuple(np.asarray(block) for block in tested)
        return gate
