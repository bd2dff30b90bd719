"""From a candidate and a log to `Evidence`, with every check that a valid bound needs."""

import dataclasses
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np

from safe_rl import _parallel, _spaces
from safe_rl._cells import Rows
from safe_rl.data import ranges
from safe_rl.data.labelled import check_labels
from safe_rl.data.log import Log
from safe_rl.data.scoring import readable
from safe_rl.estimators import paired
from safe_rl.estimators.comparator_trace import blaming
from safe_rl.estimators.design import Design
from safe_rl.estimators.samples import Samples
from safe_rl.estimators.survey import Survey
from safe_rl.estimators.trace import Candidate
from safe_rl.evaluation import answers, guards
from safe_rl.evaluation.evidence import Evidence
from safe_rl.evaluation.log_facts import LogFacts
from safe_rl.evaluation.method import Method
from safe_rl.evaluation.question import Question
from safe_rl.objectives.comparators import Comparator, OtherPolicy
from safe_rl.policies.base import Policy
from safe_rl.policies.rules import RulePolicy
from safe_rl.policies.rules.tree import check_spellings


@_parallel.one_thread()
def gather(
    candidate: Candidate,
    data: Log,
    questions: Sequence[Question],
    *,
    delta: float,
    n_jobs: int | None = None,
    survey: Survey | None = None,
) -> list[Evidence]:
    """Score a candidate on a log, and return the evidence on each question.

    Whatever would void a bound is an error. Where a return lies outside a measured range, the
    evidence comes with a second one, on a range that is wide enough for that return. A bound is
    required on both, so that a loss once seen counts in full.

    Args:
        candidate: A policy, or the name of a column of its probabilities.
        data: The log.
        questions: What to bound.
        delta: The δ for which the pilot chooses an estimator.
        n_jobs: Worker processes for `Shards`.
        survey: The candidate's scores on the log's pilot, if the caller has them already.
    """
    survey = survey or Survey(candidate, data, n_jobs)
    _check_labels(candidate, data)
    for question in questions:
        check_comparator(question.quantity.comparator, candidate, data)
    if data.spec.set_aside:
        ranges.require_rewards(data.spec)

    def ask(asked: Sequence[Question]) -> list[Evidence]:
        settled = [_settled(question, data, survey, delta) for question in asked]
        return _evidence_on(settled, candidate, data, n_jobs)

    found = ask(questions)
    wider_questions = {}
    for place, evidence in enumerate(found):
        low, high = evidence.extremes
        quantity = evidence.quantity.covering(low, high)
        if quantity != evidence.quantity:
            wider_questions[place] = dataclasses.replace(questions[place], quantity=quantity)
    if wider_questions:
        widened = ask(list(wider_questions.values()))
        for place, evidence in zip(wider_questions, widened, strict=True):
            found[place] = dataclasses.replace(found[place], widened=evidence)
    return found


def _check_labels(policy: Candidate, data: Log) -> None:
    if not isinstance(policy, str) and policy.action_labels is not None:
        episodes = data.first()
        is_whole = data.in_memory() is not None
        check_labels(policy, episodes, whole=is_whole)
        if is_whole and isinstance(policy, RulePolicy) and policy.features and not policy.fitted_on:
            check_spellings(policy.tree, readable(policy, episodes).observations)  # written by hand


def check_comparator(comparator: Comparator, candidate: Candidate, data: Log) -> None:
    """Refuse a comparator whose actions are not those of the log, or of the candidate."""
    if not isinstance(comparator, OtherPolicy):
        return
    policy = comparator.policy
    data.prepare_for(policy)
    with blaming(comparator):
        _check_labels(policy, data)
    if _goes_by_fixed_numbers(policy) and _goes_by_fixed_numbers(candidate):
        assert isinstance(policy, Policy)
        assert isinstance(candidate, Policy)
        if not _spaces.same_actions(policy.action_space, candidate.action_space):
            raise ValueError(
                f"cannot compare with {comparator.name}: its actions are {policy.action_space}, "
                f"and the candidate's are {candidate.action_space}; give both the same actions"
            )


def _goes_by_fixed_numbers(policy: Candidate) -> bool:
    """Return whether a policy's action space lists all its actions, and they have no labels."""
    if isinstance(policy, str) or policy.observation_space == Rows():
        return False
    return policy.action_labels is None and not policy.traits.is_open_ended


def _check_two_sides(method: Method) -> None:
    """Refuse a method that is not valid for a gain over another policy, or for a gap."""
    bound = method.bound
    if bound.needs_ceiling or bound.needs_weights:
        raise ValueError(f"{bound.name} cannot bound a difference of two estimates; use gaffke")
    if method.estimator.needs_support:
        raise ValueError(
            f"{method.estimator} could credit the candidate for actions that the log lacks; "
            "against another policy, use estimator='auto', 'is' or 'npdis'"
        )


def _settled(question: Question, data: Log, survey: Survey, delta: float) -> Question:
    """Let the pilot settle a question, and refuse a method that cannot be used on this log."""
    in_memory = data.in_memory()
    bound = question.method.bound
    question.method.estimator.check_applies(question.quantity.outcome.spec)
    if question.quantity.has_two_sides:
        _check_two_sides(question.method)
    if data.spec.set_aside and bound.anytime:
        raise ValueError(
            f"{bound.name} needs a range that was fixed before the log began; in place "
            "of spec='auto', declare return_range with clip=True (--return-range and --clip)"
        )
    if in_memory is not None:
        _check_size(len(in_memory), question.method, counted="episodes")
    settled = question.settled(survey, delta)
    estimator = settled.method.estimator
    if estimator.needs_memory and in_memory is None:
        raise ValueError(
            f"{estimator} needs every step in memory; use read_episodes, or estimator='wis'"
        )
    return settled


def _evidence_on(
    questions: Sequence[Question], candidate: Candidate, data: Log, n_jobs: int | None
) -> list[Evidence]:
    """Read the log once, and return the evidence on each settled question."""
    facts, answered = answers.read(candidate, data, questions, n_jobs)
    data.check_identities(facts.identities)
    found = []
    for question, answer in zip(questions, answered, strict=True):
        for group in question.quantity.groups:
            group.check_values(answer.group_values, data)
        paired.check_adds_up(answer.shortfalls)
        answer.design.check_bound(question.method.bound)
        samples = answer.design.independent(answer.samples)
        _check_sample_count(question, len(samples), answer.design)
        _check_behavior_policies(question, facts)
        evidence = Evidence(
            quantity=question.quantity,
            method=question.method,
            samples=samples,
            by_episode=answer.samples,
            design=answer.design,
            extremes=answer.extremes,
            log=facts,
            outliers=_outliers(question.quantity.comparator, samples),
            candidate=candidate,
            data=data,
            pilot=question.pilot,
        )
        found.append(evidence)
    return found


def _outliers(comparator: Comparator, samples: Samples) -> np.ndarray:
    """Return the samples that are too heavy to trust, by the weights of either side."""
    found = guards.outliers(samples.against(1.0))
    other_side = samples.with_comparator_weights()
    if other_side is None:
        return found
    with blaming(comparator) if isinstance(comparator, OtherPolicy) else nullcontext():
        return np.union1d(found, guards.outliers(other_side.against(1.0)))


def _check_size(size: int, method: Method, *, counted: str) -> None:
    if size < method.least_samples:
        raise ValueError(
            f"too few {counted}: got {size}; collect at least {method.least_samples}, and usually "
            "hundreds"
        )


def _check_sample_count(question: Question, size: int, design: Design) -> None:
    """Refuse a question that is left with too few independent samples."""
    groups = " or that where ".join(map(str, question.quantity.groups))
    if groups and size < question.method.least_samples:
        raise ValueError(
            f"the subgroup where {groups} is empty or nearly so: it has {size} of the "
            "episodes to test; check its values, or collect more episodes"
        )
    _check_size(size, question.method, counted="episodes" if design.units is None else "units")


def _check_behavior_policies(question: Question, facts: LogFacts) -> None:
    """Refuse a log of several behaviour policies, if the bound or the comparison needs just one."""
    bound = question.method.bound
    count = len(facts.behaviors)
    if bound.needs_identical and count > 1:
        raise ValueError(
            f"{bound.name} needs a single behaviour policy, and these episodes come from "
            f"{count}; use gaffke or cut"
        )
    is_one_known_policy = count == 1 and facts.behaviors[0] != 0
    if question.quantity.comparator.is_logger and not is_one_known_policy:
        raise ValueError(
            "'incumbent' needs episodes that all come from that one policy; collect them "
            "with it, declare an imported log's with behavior= (--behavior), or pass a number"
        )
