"""Reducing a log to a few numbers an episode, part by part, so that it need not fit in memory."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from safe_rl import identity
from safe_rl.data import ranges, sample_ratio
from safe_rl.data.episodes import Episodes
from safe_rl.data.log import Log
from safe_rl.data.returns import Span
from safe_rl.env_checks import conditions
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
    """

    samples: Samples
    design: Design
    extremes: Span
    group_values: set[Any]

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
        overlap=guards.overlap(scored) if data.estimated else None,
        balances=(sample_ratio.balance(scored.data),),
    )
    return facts, answers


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
    return Answer(samples=samples, design=design, extremes=extremes, group_values=group_values)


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
