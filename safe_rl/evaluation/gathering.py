"""From a log to `Evidence`: scoring a candidate, a part of the log at a time."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from safe_rl import _parallel, identity
from safe_rl.bounds.base import BoundMethod
from safe_rl.data import ranges, sample_ratio
from safe_rl.data.episodes import Episodes
from safe_rl.data.labelled import check_labels
from safe_rl.data.log import Log
from safe_rl.data.returns import Span
from safe_rl.env_checks import conditions
from safe_rl.estimators.base import Plan, Quantity
from safe_rl.estimators.design import Design
from safe_rl.estimators.samples import Samples
from safe_rl.estimators.survey import NO_PILOT, Pilot, Survey
from safe_rl.estimators.trace import Candidate, Trace, trace
from safe_rl.evaluation import guards
from safe_rl.evaluation.evidence import Evidence, Method, Provenance

_LEAST_FOR_PIVOT = 30  # episodes


@dataclass(frozen=True)
class Question:
    """What to bound, and how.

    Attributes:
        tuned: Whether other episodes have chosen any pivot of the quantity already.
        pilot: The episodes that chose any of this, and so are not tested.
    """

    quantity: Quantity
    method: Method
    tuned: bool = False
    pilot: Pilot = NO_PILOT

    def settled(self, survey: Survey, delta: float) -> "Question":
        """Return the question with the pivot and the estimator that the log's pilot chooses."""
        quantity = self.quantity
        pilot = self.pilot
        if quantity.outcome.needs_tuning and not self.tuned and survey.size >= _LEAST_FOR_PIVOT:
            quantity = quantity.tuned(survey.trace)
            pilot = survey.pilot
        plan = Plan(quantity, self.method.bound, delta)
        estimator, used = self.method.estimator.chosen_for(survey, plan)
        return Question(quantity, self.method.using(estimator), tuned=True, pilot=max(pilot, used))


@dataclass(frozen=True)
class _Answer:
    """What some episodes say to one question.

    Attributes:
        samples: One for each episode that is tested.
        design: That of the same episodes.
        extremes: The least and the greatest outcome, unclipped, in any episode, tested or not.
        group_values: Those of a subgroup's values that occur.
    """

    samples: Samples
    design: Design
    extremes: Span
    group_values: set[Any]

    @classmethod
    def joined(cls, parts: Sequence["_Answer"]) -> "_Answer":
        """Return the answer of a log, from those of its parts."""
        first, *others = (part.samples for part in parts)
        sizes = [len(part.samples) for part in parts]
        return cls(
            samples=first.joined(others),
            design=Design.joined([part.design for part in parts], sizes),
            extremes=ranges.hull(*(part.extremes for part in parts)),
            group_values=set().union(*(part.group_values for part in parts)),
        )


@_parallel.one_thread()
def gather(
    candidate: Candidate,
    data: Log,
    questions: Sequence[Question],
    delta: float,
    n_jobs: int | None = None,
    survey: Survey | None = None,
) -> list[Evidence]:
    """Score a candidate on a log for all the questions, and refuse what would void a bound.

    Where a return lies outside a measured range, the evidence also holds that on a range which is
    wide enough for it. A bound is required on both, so that a loss once seen counts in full.
    """
    survey = survey or Survey(candidate, data, n_jobs)
    if not isinstance(candidate, str) and candidate.action_labels is not None:
        check_labels(candidate, data.first(), whole=data.in_memory() is not None)
    if data.spec.set_aside:
        ranges.require_rewards(data.spec)

    def ask(asked: Sequence[Question]) -> list[Evidence]:
        settled = [_settled(question, data, survey, delta) for question in asked]
        return _answered(candidate, data, settled, n_jobs)

    found = ask(questions)
    wider = {}
    for place, evidence in enumerate(found):
        quantity = evidence.quantity.covering(*evidence.extremes)
        if quantity != evidence.quantity:
            wider[place] = dataclasses.replace(questions[place], quantity=quantity)
    if wider:
        for place, evidence in zip(wider, ask(list(wider.values())), strict=True):
            found[place] = dataclasses.replace(found[place], widened=evidence)
    return found


def _settled(question: Question, data: Log, survey: Survey, delta: float) -> Question:
    """Settle a question, if its method can be used on this log."""
    whole = data.in_memory()
    bound = question.method.bound
    question.method.estimator.check_applies(question.quantity.outcome.spec)
    if data.spec.set_aside and bound.anytime:
        raise ValueError(
            f"{bound.name} needs a range that was fixed before the log began; in place "
            "of spec='auto', declare return_range with clip=True (--return-range and --clip)"
        )
    if whole is not None:
        _check_size(len(whole), bound)
    settled = question.settled(survey, delta)
    estimator = settled.method.estimator
    if estimator.needs_memory and whole is None:
        raise ValueError(
            f"{estimator} needs every step in memory; use read_episodes, or estimator='wis'"
        )
    return settled


def _answered(
    candidate: Candidate, data: Log, questions: list[Question], n_jobs: int | None
) -> list[Evidence]:
    """Read the log once, and return the evidence on each settled question."""
    log, answers = _join(list(data.map(functools.partial(_reduce, candidate, questions), n_jobs)))
    data.check_identities(log.identities)
    found = []
    for question, answer in zip(questions, answers, strict=True):
        if question.quantity.group is not None:
            question.quantity.group.check_values(answer.group_values, data)
        answer.design.check_bound(question.method.bound)
        samples = answer.design.independent(answer.samples)
        _check(question, answer.design, len(samples), log.behaviors)
        evidence = Evidence(
            quantity=question.quantity,
            method=question.method,
            samples=samples,
            by_episode=answer.samples,
            design=answer.design,
            extremes=answer.extremes,
            log=log,
            outliers=guards.outliers(samples.against(1.0)),
            candidate=candidate,
            data=data,
        )
        found.append(evidence)
    return found


_Part = tuple[Provenance, list[_Answer]]


def _reduce(candidate: Candidate, questions: list[Question], data: Episodes) -> _Part:
    """Reduce one part of a log to a few numbers an episode."""
    recipe = None if isinstance(candidate, str) else candidate.env_recipe
    assumed = data.assumptions + conditions.check(recipe, data.conditions, data.lengths.max())
    tables = any(question.method.estimator.needs_tables for question in questions)
    scored = trace(candidate, data, tables=tables or data.estimated)
    answers = [_answer(candidate, question, scored, data) for question in questions]
    log = Provenance(
        identities=data.identities,
        behaviors=np.unique(data.behaviors),
        uncovered=scored.uncovered,
        in_start_order=data.in_start_order,
        assumptions=assumed,
        overlap=guards.overlap(scored) if data.estimated else None,
        balances=(sample_ratio.balance(scored.data),),
    )
    return log, answers


def _answer(candidate: Candidate, question: Question, scored: Trace, data: Episodes) -> _Answer:
    quantity = question.quantity
    estimator = question.method.estimator
    bound = question.method.bound
    if data.prob_decimals is not None and not estimator.takes_rounded:
        raise ValueError(
            f"rounded probabilities are allowed for by is and npdis only, not {estimator}"
        )
    ratio = np.inf
    if estimator.needs_max_ratio(bound, quantity.outcome.spec):
        user = f"{estimator} with {bound.name}"
        ratio = guards.largest_ratio(candidate, scored, question.method.max_ratio, user)
    samples = quantity.samples(estimator, scored, ratio)
    design = Design.of(data)
    if (tested := _tested(question, data)) is not None:
        samples = samples[tested]
        design = design[tested]

    spec = quantity.outcome.spec
    extremes = (spec.low, spec.high)
    if spec.automatic:
        totals = quantity.outcome.totals(data)
        extremes = (float(totals.min()), float(totals.max()))
    group_values = set() if quantity.group is None else quantity.group.values_seen(data)
    return _Answer(samples, design, extremes, group_values)


def _tested(question: Question, data: Episodes) -> np.ndarray | None:
    """Flag the episodes in the question's subgroup that chose none of its settings; None if all."""
    flags = []
    if data.spec.set_aside:
        flags.append(identity.position(data.identities) >= data.spec.set_aside)
    if (spared := question.pilot.spares(data.identities)) is not None:
        flags.append(spared)
    if question.quantity.group is not None:
        flags.append(question.quantity.group.members(data))
    return np.logical_and.reduce(flags) if flags else None


def _join(parts: list[_Part]) -> _Part:
    if len(parts) == 1:
        return parts[0]
    logs, answers = zip(*parts, strict=True)
    parts.clear()
    log = Provenance.joined(logs)
    del logs  # each part's identities can go before the samples are copied
    return log, [_Answer.joined(to_one) for to_one in zip(*answers, strict=True)]


def _check_size(size: int, bound: BoundMethod, of: str = "episodes") -> None:
    least = max(2, bound.least_samples)
    if size < least:
        raise ValueError(
            f"too few {of}: got {size}; collect at least {least}, and usually hundreds"
        )


def _check(question: Question, design: Design, size: int, behaviors: np.ndarray) -> None:
    quantity = question.quantity
    bound = question.method.bound
    if quantity.group is not None and size < max(2, bound.least_samples):
        raise ValueError(
            f"the subgroup where {quantity.group} is empty or nearly so: it has {size} of the "
            "episodes to test; check its values, or collect more episodes"
        )
    _check_size(size, bound, of="episodes" if design.units is None else "units")
    if bound.needs_identical and len(behaviors) > 1:
        raise ValueError(
            f"{bound.name} needs a single behaviour policy, and these episodes come from "
            f"{len(behaviors)}; use gaffke or cut"
        )
    if quantity.relative and (len(behaviors) > 1 or behaviors[0] == 0):
        raise ValueError(
            "'incumbent' needs episodes that all come from that one policy; collect them "
            "with it, declare an imported log's with behavior= (--behavior), or pass a number"
        )
