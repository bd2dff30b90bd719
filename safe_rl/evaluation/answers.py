"""Reducing a log to a few numbers an episode, part by part, so that it need not fit in memory."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from safe_rl import identity
from safe_rl._cells import find
from safe_rl.data import ranges, sample_ratio
from safe_rl.data.episodes import Episodes
from safe_rl.data.labelled import CATEGORY, FEATURE
from safe_rl.data.log import Log
from safe_rl.data.returns import RETURN, Span
from safe_rl.env_checks import conditions
from safe_rl.estimators import paired
from safe_rl.estimators.comparator_trace import comparator_trace
from safe_rl.estimators.design import Design
from safe_rl.estimators.samples import Samples
from safe_rl.estimators.trace import Candidate, Trace, trace
from safe_rl.evaluation import guards
from safe_rl.evaluation.log_facts import LogFacts
from safe_rl.evaluation.question import Question
from safe_rl.objectives import comparators


@dataclass(frozen=True)
class Answer:
    """An `Answer` holds what some episodes say to one question.

    Attributes:
        samples: One sample for each episode that is tested.
        design: How those same episodes came to be in the log.
        extremes: The least and the greatest outcome, unclipped, in any episode, tested or not.
        group_values: Those of the values that the question's subgroup lists which occur.
        shortfalls: What `paired.shortfalls` gives for these episodes, or zeros.
    """

    samples: Samples
    design: Design
    extremes: Span
    group_values: set[Any]
    shortfalls: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence["Answer"]) -> "Answer":
        """Return the answer of a whole log, from those of its parts."""
        first, *others = (part.samples for part in parts)
        sizes = [len(part.samples) for part in parts]
        return cls(
            samples=first.joined(others),
            design=Design.joined([part.design for part in parts], sizes),
            extremes=ranges.hull(*(part.extremes for part in parts)),
            group_values=set().union(*(part.group_values for part in parts)),
            shortfalls=np.sum([part.shortfalls for part in parts], axis=0),
        )


_Reduced: TypeAlias = tuple[LogFacts, list[Answer]]


def read(
    candidate: Candidate, data: Log, questions: Sequence[Question], n_jobs: int | None
) -> _Reduced:
    """Read a log once, and return its facts and its answer to each of the settled questions."""
    parts = list(data.map(functools.partial(_reduce, candidate, questions), n_jobs))
    if len(parts) == 1:
        return parts[0]
    facts_by_part, answers_by_part = zip(*parts, strict=True)
    facts = LogFacts.joined(facts_by_part)
    del parts, facts_by_part  # frees each part's identities before the samples are copied
    return facts, [Answer.joined(to_one) for to_one in zip(*answers_by_part, strict=True)]


def _reduce(candidate: Candidate, questions: Sequence[Question], data: Episodes) -> _Reduced:
    """Score the candidate on one part of a log, once for all the questions."""
    recipe = None if isinstance(candidate, str) else candidate.env_recipe
    assumptions = data.assumptions + conditions.check(recipe, data.conditions, data.lengths.max())
    for policy in comparators.policies_among(each.quantity.comparator for each in questions):
        assumptions += conditions.check(policy.env_recipe, data.conditions, data.lengths.max())
    needs_tables = any(question.method.estimator.needs_tables for question in questions)
    scored = trace(candidate, data, tables=needs_tables or data.estimated)
    answers = [_answer(candidate, question, scored, data) for question in questions]
    facts = LogFacts(
        identities=data.identities,
        behaviors=np.unique(data.behaviors),
        uncovered=scored.uncovered,
        in_start_order=data.in_start_order,
        assumptions=tuple(dict.fromkeys(assumptions)),
        overlap=_least_overlap(scored, questions) if data.estimated else None,
        balances=(sample_ratio.balance(scored.data),),
    )
    return facts, answers


def _least_overlap(scored: Trace, questions: Sequence[Question]) -> np.ndarray:
    """Return `guards.overlap` for whichever of the candidate and its comparators has least."""
    traces = [scored]
    for question in questions:
        comparator = question.quantity.comparator
        if isinstance(comparator, comparators.OtherPolicy):
            traces.append(comparator_trace(comparator, scored.data))
    return np.asarray(np.min([guards.overlap(each) for each in traces], axis=0))


def _answer(candidate: Candidate, question: Question, scored: Trace, data: Episodes) -> Answer:
    """Return what one part of a log says to one question."""
    quantity = question.quantity
    spec = quantity.outcome.spec
    method = question.method
    estimator = method.estimator
    if data.prob_decimals is not None and not estimator.takes_rounded:
        raise ValueError(
            f"rounded probabilities are allowed for by is and npdis only, not {estimator}"
        )
    _check_signal(quantity.outcome.subject, data)
    max_ratio = np.inf
    if estimator.needs_max_ratio(method.bound, spec):
        max_ratio = guards.largest_ratio(
            candidate,
            scored,
            declared=method.max_ratio,
            needed_by=f"{estimator} with {method.bound.name}",
        )
    samples = quantity.samples(estimator, scored, max_ratio)
    design = quantity.design(data)
    is_tested = _tested_episodes(question, data)
    if is_tested is not None:
        samples = samples[is_tested]
        design = design[is_tested]

    extremes = (spec.low, spec.high)
    if spec.automatic:
        totals = quantity.outcome.totals(data)
        extremes = (float(totals.min()), float(totals.max()))
    group_values = set().union(*(group.values_seen(data) for group in quantity.groups))
    shortfalls = np.zeros((2, 3))
    if isinstance(estimator, paired.Paired):
        _, (_, other) = quantity.sides(scored)
        shortfalls = paired.shortfalls(scored, other)
    return Answer(samples, design, extremes, group_values=group_values, shortfalls=shortfalls)


def _check_signal(name: str, data: Episodes) -> None:
    """Refuse a signal that is also a feature of a one-step log. It cannot be both."""
    role = data.roles.get(find(name, data.roles) or "")
    if name != RETURN and data.spec.horizon == 1 and role in (FEATURE, CATEGORY):
        raise ValueError(
            f"{name!r} is a feature, which must be known before the action, and a constraint "
            "limits it as if the action changed it; leave it out of features"
        )


def _tested_episodes(question: Question, data: Episodes) -> np.ndarray | None:
    """Flag the episodes that enter the question's bound, or return None if all of them do.

    Left out are those that measured the range, those of the pilot, and those outside the subgroup.
    """
    flags = []
    if data.spec.set_aside:
        flags.append(identity.position(data.identities) >= data.spec.set_aside)
    outside_pilot = question.pilot.left_to_test(data.identities)
    if outside_pilot is not None:
        flags.append(outside_pilot)
    members = question.quantity.members(data)
    if members is not None:
        flags.append(members)
    return np.logical_and.reduce(flags) if flags else None
