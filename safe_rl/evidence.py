"""What a log says about one candidate, reduced to a few numbers an episode."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from safe_rl import _checks, _parallel, _random, guards, identity
from safe_rl.bounds import methods
from safe_rl.bounds.base import BoundMethod
from safe_rl.data import ranges
from safe_rl.data.episodes import Episodes
from safe_rl.data.labelled import check_labels
from safe_rl.data.log import Log
from safe_rl.environment import conditions
from safe_rl.estimators import table
from safe_rl.estimators.base import UNCOVERED, Estimator, Plan, Quantity
from safe_rl.estimators.samples import Samples
from safe_rl.estimators.survey import NO_PILOT, Pilot, Survey
from safe_rl.estimators.trace import Candidate, capped, trace
from safe_rl.results import Bound, Clipping

_LEAST_FOR_PIVOT = 30  # episodes


@dataclass(frozen=True)
class Method:
    """An estimator and a bound that go together."""

    estimator: Estimator
    bound: BoundMethod
    seed: int | None
    max_ratio: float | None

    @classmethod
    def named(
        cls,
        estimator: table.EstimatorLike = "auto",
        bound: str = "gaffke",
        seed: int | None = 0,
        max_ratio: float | None = None,
    ) -> "Method":
        """The entrance: here the names become objects, and nothing below compares one."""
        if seed is not None:
            _checks.count("seed", seed, least=0)
        if max_ratio is not None and _checks.finite("max_ratio", max_ratio) < 1:
            raise ValueError(f"max_ratio is {max_ratio}; the largest ratio is at least 1")
        return cls(table.named(estimator), methods.named(bound), seed, max_ratio)

    def __post_init__(self) -> None:
        if reason := self.estimator.objection(self.bound):
            raise ValueError(f"{self.estimator} cannot go with {self.bound.name}: {reason}")

    def using(self, estimator: table.EstimatorLike | None) -> "Method":
        """The same method with another estimator, if one is given."""
        return dataclasses.replace(self, estimator=table.named(estimator or self.estimator))


@dataclass(frozen=True)
class Provenance:
    """What is known of the episodes behind some evidence.

    Attributes:
        identities: Of every episode used, including any that chose the estimator.
        behaviors: The distinct fingerprints of the logging policies.
        uncovered: Whether the candidate is seen to take an action that they never do.
        overlap: Where the probabilities were estimated, the steps, and how many of them the
            candidate is expected to spend on actions that are not rare in the log.
    """

    identities: np.ndarray
    behaviors: np.ndarray
    uncovered: bool
    in_start_order: bool
    assumptions: tuple[str, ...]
    overlap: np.ndarray | None

    @classmethod
    def joined(cls, parts: Sequence["Provenance"]) -> "Provenance":
        """Of the parts of one log."""
        return cls(
            np.concatenate([part.identities for part in parts]),
            np.unique(np.concatenate([part.behaviors for part in parts])),
            any(part.uncovered for part in parts),
            all(part.in_start_order for part in parts),
            tuple(dict.fromkeys(text for part in parts for text in part.assumptions)),
            np.sum(shares, axis=0)
            if (shares := [p.overlap for p in parts if p.overlap is not None])
            else None,
        )


@dataclass(frozen=True)
class Evidence:
    """The samples of one quantity on the episodes that are tested.

    Attributes:
        method: With the estimator that "auto" stood for.
        outliers: The samples that are too heavy to trust.
        candidate, data: What it came from, for a report that asks more of them.
    """

    quantity: Quantity
    method: Method
    samples: Samples
    log: Provenance
    outliers: np.ndarray
    candidate: Candidate
    data: Log

    @property
    def weights_fingerprint(self) -> str:
        """Stands for a candidate that is known only by a column of probabilities."""
        rounded = self.samples.log_weights.round(6) + 0.0
        return f"{_random.mix(rounded.view(np.uint64)).sum():016x}"

    @_parallel.one_thread()
    def lower(self, delta: float) -> float:
        """The 1−δ lower bound in the user's units."""
        bound, versions = self.method.bound, [self.samples]
        if len(self.outliers) and np.isfinite(self.samples.low):
            values = self.samples.values.copy()
            values[self.outliers] = self.samples.low
            # The lesser of two bounds is as valid as the first.
            versions.append(dataclasses.replace(self.samples, values=values))
        if bound.needs_mixing and not self.log.in_start_order:
            # Any fixed shuffle would be matched by some sorted log, so this one follows the log.
            rng = np.random.default_rng(identity.digest(self.log.identities))
            order = rng.permutation(len(self.samples))
            versions = [version[order] for version in versions]
        options = (bound, delta, self.method.seed, self.log.in_start_order)
        return self._possible(np.min([version.lower(*options) for version in versions]))

    @_parallel.one_thread()
    def predict(self, delta: float, size: int) -> float:
        """The bound that `size` such episodes would give, in the user's units."""
        return self._possible(
            self.samples.predict(self.method.bound, delta, size, self.method.seed)
        )

    def _possible(self, bound: float) -> float:
        least = self.quantity.least
        return self.quantity.in_user_units(
            np.clip(bound, least, 1) if np.isfinite(bound) else least
        )

    def subset(self, index: np.ndarray) -> "Evidence":
        """The evidence of some of the tested episodes. CWPDIS becomes WIS."""
        outliers = np.flatnonzero(np.isin(index, self.outliers))
        return dataclasses.replace(self, samples=self.samples[index], outliers=outliers)

    def is_exact(self, caveats: tuple[str, ...]) -> bool:
        """Whether a bound on it errs at most δ of the time. Any caveat rules that out."""
        sound = self.method.bound.exact and self.method.estimator.exact
        sound &= self.log.overlap is None
        return sound and not caveats and not self._lacks_support

    @property
    def _lacks_support(self) -> bool:
        spec = self.quantity.outcome.spec
        return self.log.uncovered and not self.method.estimator.valid_without_support(spec)

    @property
    def overlap(self) -> float | None:
        """The share of the candidate's choices that estimated probabilities cover."""
        found = self.log.overlap
        return None if found is None else float(min(found[1] / found[0], 1))

    @property
    def clipping(self) -> Clipping | None:
        """What clipping did to the tested episodes, if the return is clipped."""
        spec, excess = self.quantity.outcome.spec, self.samples.excess
        if excess is None:
            return None
        raw = self.quantity.in_user_units(self.samples.unclipped)
        counts = int((excess < 0).sum()), int((excess > 0).sum())
        return Clipping(spec.low, spec.high, *counts, spec.automatic, raw)

    def _notes(self) -> list[str]:
        spec, estimator, bound = (
            self.quantity.outcome.spec,
            self.method.estimator,
            self.method.bound,
        )
        notes = [f"{UNCOVERED}{estimator} is not valid."] * self._lacks_support
        notes += [*self.quantity.outcome.notes, *self.log.assumptions]
        if self.overlap is not None:
            notes.append(
                f"{guards.ESTIMATED} Overlap: {self.overlap:.1%} of the candidate's choices had an "
                f"estimated chance of at least {guards.RARE:.0%} in the log."
            )
        if (group := self.quantity.group) is not None:
            names = " and ".join(name for name, _ in group.terms)
            notes.append(f"An episode's first row has the {names} from before its first action.")
        if (clipping := self.clipping) is not None:
            shares = (f"{n / len(self.samples):.1%}" for n in (clipping.below, clipping.above))
            notes.append(
                f"What is certified is the return {clipping} ({' and '.join(shares)})."
                + " The range comes from episodes that were not tested." * spec.automatic
            )
        if self.log.uncovered and not self._lacks_support:
            notes.append(f"{UNCOVERED}the bound is valid but loose.")
        elif estimator.needs_support and not self.log.uncovered:
            notes.append("The logging policy can take every action that the candidate can.")
        if len(self.outliers):
            notes.append(
                f"{len(self.outliers):,} of the episodes weigh more than true probabilities are "
                "likely to allow, and earn the candidate nothing; check the smallest action_prob."
            )
        if bound.needs_identical and not self.log.behaviors[0]:
            notes.append("One policy wrote the whole log.")
        if bound.anytime and not self.log.in_start_order:
            notes.append(
                "The log holds every episode that began before some moment. Without "
                "in_start_order=True, the bound is the one that holds however they are shuffled."
            )
        return notes

    @_parallel.one_thread()
    def describe(self, delta: float, caveats: tuple[str, ...] = ()) -> Bound:
        """The bound with its diagnostics."""
        samples, in_user_units = self.samples, self.quantity.in_user_units
        return Bound(
            lower=self.lower(delta),
            estimate=in_user_units(samples.estimate),
            weighted_estimate=in_user_units(samples.steady),
            exact=self.is_exact(caveats),
            delta=delta,
            estimator=str(self.method.estimator),
            method=self.method.bound.name,
            episodes=len(samples),
            effective_sample_size=samples.effective_size,
            mean_weight=float(capped(samples.log_weights).mean()),
            relative=samples.is_gain,
            notes=(*caveats, *self._notes()),
            clipping=self.clipping,
            overlap=self.overlap,
        )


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
        """With the pivot and the estimator that the log's pilot chooses."""
        quantity, pilot = self.quantity, self.pilot
        if quantity.outcome.needs_tuning and not self.tuned and survey.size >= _LEAST_FOR_PIVOT:
            quantity, pilot = quantity.tuned(survey.trace), survey.pilot
        plan = Plan(quantity, self.method.bound, delta)
        estimator, used = self.method.estimator.chosen_for(survey, plan)
        return Question(quantity, self.method.using(estimator), True, max(pilot, used))


@_parallel.one_thread()
def gather(
    candidate: Candidate,
    data: Log,
    questions: Sequence[Question],
    delta: float,
    n_jobs: int | None = None,
    survey: Survey | None = None,
) -> list[Evidence]:
    """Score a candidate once for all the questions, and refuse what would void a bound."""
    whole, settled, survey = data.in_memory(), [], survey or Survey(candidate, data, n_jobs)
    if not isinstance(candidate, str) and candidate.action_labels is not None:
        check_labels(candidate, data.first(), whole=whole is not None)
    if data.spec.set_aside:
        ranges.require_rewards(data.spec)
    for question in questions:
        quantity, method = question.quantity, question.method
        method.estimator.check_applies(quantity.outcome.spec)
        if data.spec.set_aside and method.bound.anytime:
            raise ValueError(
                f"{method.bound.name} needs a range that was fixed before the log began; in place "
                "of spec='auto', declare return_range with clip=True (--return-range and --clip)"
            )
        if whole is not None:
            _check_size(len(whole), method.bound)
        settled.append(question.settled(survey, delta))
        estimator = settled[-1].method.estimator
        if estimator.needs_memory and whole is None:
            raise ValueError(
                f"{estimator} needs every step in memory; use read_episodes, or estimator='wis'"
            )
    log, columns = _join(list(data.map(functools.partial(_reduce, candidate, settled), n_jobs)))
    data.check_identities(log.identities)
    found = []
    for question, samples in zip(settled, columns, strict=True):
        quantity, method = question.quantity, question.method
        _check(quantity, method.bound, len(samples), log.behaviors)
        found.append(
            Evidence(quantity, method, samples, log, guards.outliers(samples), candidate, data)
        )
    return found


Part = tuple[Provenance, list[Samples]]


def _reduce(candidate: Candidate, settled: list[Question], data: Episodes) -> Part:
    recipe = None if isinstance(candidate, str) else candidate.env_recipe
    assumed = data.assumptions + conditions.check(recipe, data.conditions, data.lengths.max())
    tables = any(method.estimator.needs_tables for method in (q.method for q in settled))
    scored, columns = trace(candidate, data, tables=tables or data.estimated), []
    unseen = data.spec.set_aside and identity.position(data.identities) >= data.spec.set_aside
    for question in settled:
        quantity, method = question.quantity, question.method
        estimator, bound, ratio = method.estimator, method.bound, np.inf
        if data.prob_decimals is not None and not estimator.takes_rounded:
            raise ValueError(
                f"rounded probabilities are allowed for by is and npdis only, not {estimator}"
            )
        if estimator.needs_max_ratio(bound, quantity.outcome.spec):
            user = f"{estimator} with {bound.name}"
            ratio = guards.largest_ratio(candidate, scored, method.max_ratio, user)
        samples, group = quantity.samples(estimator, scored, ratio), quantity.group
        flags = (unseen, question.pilot.spares(data.identities), group and group.members(data))
        if kept := [each for each in flags if isinstance(each, np.ndarray)]:
            samples = samples[np.logical_and.reduce(kept)]
        columns.append(samples)
    overlap = guards.overlap(scored) if data.estimated else None
    who = (data.identities, np.unique(data.behaviors))
    return Provenance(*who, scored.uncovered, data.in_start_order, assumed, overlap), columns


def _join(parts: list[Part]) -> Part:
    if len(parts) == 1:
        return parts[0]
    logs, rows = zip(*parts, strict=True)
    parts.clear()
    log = Provenance.joined(logs)
    del logs  # each part's identities can go before the samples are copied
    return log, [first.joined(others) for first, *others in zip(*rows, strict=True)]


def _check_size(n: int, bound: BoundMethod) -> None:
    least = max(2, bound.least_samples)
    if n < least:
        raise ValueError(
            f"too few episodes: got {n}; collect at least {least}, and usually hundreds"
        )


def _check(quantity: Quantity, bound: BoundMethod, size: int, behaviors: np.ndarray) -> None:
    if quantity.group is not None and size < max(2, bound.least_samples):
        raise ValueError(
            f"the subgroup where {quantity.group} is empty or nearly so: it has {size} of the "
            "episodes to test; check its values, or collect more episodes"
        )
    _check_size(size, bound)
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
