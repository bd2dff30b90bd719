"""`plan`, and the trial that its arguments describe."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from safe_rl import _checks, _parallel
from safe_rl.data import labelled
from safe_rl.data.episodes import Episodes, as_episodes
from safe_rl.data.returns import ReturnSpec
from safe_rl.estimators.design import Design
from safe_rl.estimators.quantity import Quantity
from safe_rl.evaluation.candidates import as_candidate
from safe_rl.evaluation.gathering import gather
from safe_rl.evaluation.method import Method
from safe_rl.evaluation.planning.assumed import AssumedTrial
from safe_rl.evaluation.planning.outcomes import AssumedOutcomes, PilotOutcomes
from safe_rl.evaluation.planning.piloted import PilotedTest
from safe_rl.evaluation.planning.solver import Solver
from safe_rl.evaluation.question import Question
from safe_rl.objectives.comparators import INCUMBENT, LimitLike, checked_limit, comparator_for
from safe_rl.objectives.outcomes import Return
from safe_rl.policies.base import PolicyLike

ACTION = "action"  # how a user asks for a comparison of two arms
_ROUNDING = 1.002  # lets a standard deviation that was rounded up pass for the largest


@dataclass(frozen=True)
class SamplePlan:
    """A `SamplePlan` says that a log of some size passes a candidate of some gain, how often.

    Attributes:
        episodes: The size of the whole log.
        gain: The candidate's true gain, in the env's units.
        power: The chance that the gate then passes it.
        delta: The gate's δ.
        assumptions: What the plan takes for granted, in sentences.

    Examples:
        >>> import safe_rl as srl
        >>> found = srl.plan(spec=srl.ReturnSpec(1, (0, 1)), baseline=0.15, episodes=20_000)
        >>> round(found.gain, 3), found.power
        (0.007, 0.8)
    """

    episodes: int
    gain: float
    power: float
    delta: float
    assumptions: tuple[str, ...]

    def __str__(self) -> str:
        return (
            f"With {self.episodes:,} episodes, a candidate that gains {self.gain:.3g} passes "
            f"{self.power:.0%} of the time, at δ = {self.delta:g}."
        )


@_parallel.one_thread()
def plan(
    *,
    spec: ReturnSpec | None = None,
    baseline: float | None = None,
    gain: float | None = None,
    episodes: int | None = None,
    power: float | None = None,
    actions: int | None = None,
    against: LimitLike = INCUMBENT,
    margin: float = 0.0,
    delta: float = 0.05,
    std: float | None = None,
    disagreement: float | None = None,
    train_fraction: float = 0.0,
    pilot: Episodes | None = None,
    candidate: PolicyLike | None = None,
) -> SamplePlan:
    """Return how many episodes the gate needs for a gain, or the least gain that a size can show.

    Give `gain`, `episodes`, or both to get their power. The plan is for the gate's default
    estimator and bound. Without `candidate`, it is for a trial of one step with even arms, and a
    deterministic candidate.

    Args:
        spec: The limits of the outcome; by default 0 and 1. A pilot has its own.
        baseline: The mean outcome of what the candidate is compared with. By default it is the
            pilot's mean.
        gain: How much more the candidate truly earns.
        episodes: The size of the whole log.
        power: The chance of a pass that is wanted; 0.8 by default.
        actions: The number of arms. By default it is the pilot's, or else 2.
        against: "incumbent" for the trial's own randomisation, or "action" for another arm. With
            `candidate`, anything that a gate takes as `rho_minus`.
        margin: As in `SafetyGate`.
        delta: As in `SafetyGate`.
        std: The standard deviation of an outcome such as spending. Without it or a pilot, every
            outcome is at one end of its range, as a click is.
        disagreement: Against "action", the share of rows in which the candidate takes another
            action than that one; 1 by default. The whole gain comes from those rows.
        train_fraction: The share of the log that `improve` will search on, such as 0.5.
        pilot: A log that shows how outcomes are distributed.
        candidate: A policy or a column, to score on the pilot. The plan is then for more episodes
            like the pilot's, of any length. By default `gain` is what the pilot estimates.

    Examples:
        >>> import safe_rl as srl
        >>> click = srl.ReturnSpec(1, (0, 1))
        >>> round(srl.plan(spec=click, baseline=0.15, gain=0.01, actions=3).episodes, -3)
        21000
    """
    delta = _checks.fraction("delta", delta)
    if not 0 <= _checks.finite("train_fraction", train_fraction) < 1:
        raise ValueError(f"train_fraction is {train_fraction!r}; pass a share below 1, such as 0.5")
    if pilot is not None:
        if spec not in (None, as_episodes(pilot).spec):
            raise ValueError("a pilot has its own spec; leave spec out")
        spec = pilot.spec
    spec = ReturnSpec(1, (0, 1)) if spec is None else spec
    if not isinstance(spec, ReturnSpec):
        raise ValueError("pass the outcome's limits as spec=ReturnSpec(1, (low, high)), or a pilot")

    described = {"baseline": baseline, "actions": actions, "std": std, "disagreement": disagreement}
    trial: AssumedTrial | PilotedTest
    if candidate is None:
        trial, assumptions = _assumed(spec, pilot, against, train_fraction, described)
    else:
        trial, estimate, assumptions = _piloted(
            candidate, pilot, against, margin, delta, train_fraction, described
        )
        gain = estimate if gain is None and episodes is None else gain
    solver = Solver(trial, span=spec.span, margin=_checks.finite("margin", margin), delta=delta)
    episodes, gain, power = solver.completed(episodes, gain, power)
    return SamplePlan(episodes, gain, power, delta, assumptions)


def _assumed(
    spec: ReturnSpec,
    pilot: Episodes | None,
    against: Any,
    train_fraction: float,
    described: dict[str, Any],
) -> tuple[AssumedTrial, tuple[str, ...]]:
    """Return the trial that the arguments describe, and its assumptions in words."""
    if spec.horizon > 1:
        raise ValueError("to plan for episodes of several steps, pass a pilot and a candidate")
    if against not in (INCUMBENT, ACTION):
        raise ValueError(
            f"against is {against!r}; pass 'incumbent' or 'action', or else a pilot and a candidate"
        )
    if against == INCUMBENT and described["disagreement"] is not None:
        raise ValueError("disagreement goes with against='action'; leave it out")
    disagreement = 1.0 if described["disagreement"] is None else described["disagreement"]
    if not 0 < _checks.finite("disagreement", disagreement) <= 1:
        raise ValueError(f"disagreement is {disagreement!r}; pass a share above 0 and at most 1")

    outcomes, baseline, of_outcomes = _outcomes(
        spec, pilot, described["baseline"], described["std"]
    )
    actions = described["actions"]
    if actions is None:
        has_arms = pilot is not None and pilot.actions is not None and not pilot.has_densities
        actions = max(len(labelled.labels_of(pilot)[0]), 2) if pilot and has_arms else 2
    trial = AssumedTrial(
        outcomes=outcomes,
        baseline=baseline,
        actions=_checks.count("actions", actions, least=2),
        against_logger=against == INCUMBENT,
        disagreement=disagreement,
        train_fraction=train_fraction + spec.set_aside * (1 - train_fraction),
    )
    other = "the trial's randomisation" if trial.against_logger else "one other action"
    assumptions = [
        f"Each row is independent, and gets one of {trial.actions} actions with equal chance.",
        f"The candidate is deterministic. It is compared with {other}, which is worth "
        f"{spec.low + baseline * spec.span:.4g}.",
        of_outcomes,
        "The gate is given each policy itself, or its probability of every action.",
    ]
    if disagreement < 1:
        assumptions.append(f"The two differ in {disagreement:.0%} of the rows.")
    return trial, tuple(assumptions)


def _outcomes(
    spec: ReturnSpec, pilot: Episodes | None, baseline: float | None, std: float | None
) -> tuple[AssumedOutcomes | PilotOutcomes, float, str]:
    """Return how outcomes are distributed, the normalised baseline, and a sentence on the first."""
    limits = f"[{spec.low:g}, {spec.high:g}]"
    mean = None if baseline is None else spec.normalise(_checks.finite("baseline", baseline))
    if pilot is not None:
        if std is not None:
            raise ValueError("a pilot shows how outcomes vary; leave std out")
        if not Design.of(pilot).is_simple:
            raise ValueError("to plan from a pilot with units or weights, pass a candidate too")
        seen = Return(spec).normalised(pilot) if len(pilot) else np.zeros(1)
        if not np.ptp(seen):
            raise ValueError(
                "the pilot's outcomes do not vary; use a larger one, or pass baseline="
            )
        outcomes = PilotOutcomes.of(seen)
        mean = float(seen.mean()) if mean is None else mean
        if not outcomes.reach[0] <= mean <= outcomes.reach[1]:
            raise ValueError(f"baseline is {baseline:g}, far from the pilot's outcomes")
        return outcomes, mean, f"Outcomes are distributed like the pilot's {len(pilot):,}."
    if mean is None or not 0 <= mean <= 1:
        raise ValueError(f"baseline is {baseline!r}; pass today's mean outcome, within {limits}")
    if std is None:
        return AssumedOutcomes(), mean, f"Every outcome is {spec.low:g} or {spec.high:g}."
    largest = spec.span * math.sqrt(mean * (1 - mean))
    if not 0 < _checks.finite("std", std) <= largest * _ROUNDING:
        raise ValueError(
            f"std is {std:g}; with that baseline in {limits} it is at most {largest:g}"
        )
    words = f"Outcomes follow a beta distribution on {limits}, with a deviation of {std:g}."
    return AssumedOutcomes.with_std(mean, std / spec.span), mean, words


def _piloted(
    candidate: PolicyLike,
    pilot: Episodes | None,
    against: Any,
    margin: float,
    delta: float,
    train_fraction: float,
    described: dict[str, Any],
) -> tuple[PilotedTest, float, tuple[str, ...]]:
    """Return the test that a pilot foreshadows, the gain that it estimates, and assumptions."""
    if pilot is None:
        raise ValueError("a candidate is scored on a pilot; pass pilot=, or leave candidate out")
    for name, value in described.items():
        if value is not None:
            raise ValueError(f"the pilot and the candidate settle {name}; leave it out")
    limit = checked_limit("against", against)
    quantity = Quantity(Return(pilot.spec), comparator_for(limit))
    if margin and not quantity.relative:
        raise ValueError("a margin goes with a policy; lower against instead")
    question = Question(quantity, Method.named())
    [evidence] = gather(as_candidate(candidate), pilot, [question], delta=delta)
    estimate = quantity.in_user_units(evidence.samples.steady)
    if isinstance(limit, float):
        estimate -= limit
    assumptions = (
        f"The new log is like the pilot's {len(pilot):,} episodes, in its policy and its noise.",
        f"The pilot estimates a gain of {estimate:.3g}, with a standard error of "
        f"{evidence.samples.noise * pilot.spec.span:.2g}.",
    )
    return PilotedTest.of(evidence, train_fraction), estimate, assumptions
