"""`estimator="auto"`: the choice among NPDIS, IS and the estimators that correct the weights.

Nothing here may see the episodes that are tested.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from safe_rl import identity
from safe_rl.bounds.base import BoundMethod
from safe_rl.bounds.gaffke import saddlepoint_bound, summarise
from safe_rl.data.labelled import has_features
from safe_rl.data.returns import ReturnSpec
from safe_rl.estimators.base import Estimator, Plan
from safe_rl.estimators.budgeted import Budgeted, corrections, for_caps
from safe_rl.estimators.design import Design
from safe_rl.estimators.doubly_robust import Modelled, fitted_centres
from safe_rl.estimators.importance import IS
from safe_rl.estimators.per_decision import NPDIS
from safe_rl.estimators.samples import Samples
from safe_rl.estimators.self_normalised import steadiest
from safe_rl.estimators.stopped import Stopped, stop
from safe_rl.estimators.survey import Pilot, Survey
from safe_rl.estimators.trace import Trace
from safe_rl.estimators.weighted import weighted_mean
from safe_rl.objectives.outcomes import Outcome
from safe_rl.objectives.statistics import Statistic

_LEAST_FOR_PILOT, _LEAST_IN_GROUP, _LEAST_FOR_MODEL = 100, 20, 200
_CLEAR_GAIN = 0.75  # another estimator must cut the predicted loss to this share of the default's
_NEAR_BEST = 1.1


@dataclass(frozen=True)
class _Option:
    """An estimator on training episodes, with the value that it is expected to give up."""

    estimator: Estimator
    samples: Samples
    given_up: float
    cap: float = np.inf


class Auto(Estimator):
    """Stands for another estimator, which `chosen_on` or `chosen_for` picks."""

    name = "auto"

    def samples(self, trace: Trace, outcome: Outcome, max_ratio: float = np.inf) -> Samples:
        raise ValueError(f"{self.name!r} chooses for a bound; name the estimator, such as cwpdis")

    def objection(self, bound: BoundMethod) -> None:
        return None

    def chosen_on(self, train: Trace, plan: Plan, size: int) -> Estimator:
        spec, group = plan.quantity.outcome.spec, plan.quantity.group
        if group is not None:
            inside = group.members(train.data)
            size = max(round(size * (inside.sum() + 1) / (len(inside) + 1)), 2)
            train = train.of(inside) if inside.sum() >= _LEAST_IN_GROUP else train
        if not self._compares(plan.bound) or not self._has_rivals(train, spec):
            return _from_size(plan.bound, spec, size)
        return self._choose(_Contest(train, plan, size))

    def chosen_for(self, survey: Survey, plan: Plan) -> tuple[Estimator, Pilot]:
        spec = plan.quantity.outcome.spec
        by_size = _from_size(plan.bound, spec, survey.rough_size)
        if not self._compares(plan.bound):
            return by_size, Pilot()
        if survey.on_policy:
            return IS, Pilot()  # the samples are the outcomes themselves
        if not self._has_rivals(survey.glimpse, spec):
            return by_size, Pilot()
        if survey.size < _LEAST_FOR_PILOT:
            return _from_size(plan.bound, spec, survey.size), Pilot()
        return self.chosen_on(
            survey.trace, plan, survey.size - len(survey.trace.data)
        ), survey.pilot

    def _compares(self, bound: BoundMethod) -> bool:
        return bound.predict_rows is not None

    def _has_rivals(self, trace: Trace, spec: ReturnSpec) -> bool:
        """Whether anything could beat the default. What happened in the log plays no part."""
        listed = trace.log_max_ratios is not None or bool(trace.tables)
        return listed or (spec.by_step and NPDIS.floor(spec) < -1e-9)

    def _choose(self, contest: "_Contest") -> Estimator:
        options, listed = list(contest.plain()), bool(contest.trace.tables)
        if (
            contest.by_step or not listed
        ):  # only a sum of bounded rewards has anything to show early
            options += contest.stopped()
        options += contest.budgeted() if listed else ()
        options += contest.modelled() if listed and has_features(contest.trace.data) else ()
        losses = contest.losses(options)
        if losses.min() >= _CLEAR_GAIN * losses[0]:
            return options[0].estimator
        return _near_best(options, losses)


class Tuned(Auto):
    """Stands for one family of estimators, with the cap that `auto` would give it."""

    def __init__(
        self, kind: type[Estimator], family: Callable[["_Contest"], Iterator[_Option]]
    ) -> None:
        self.name, self.needs_tables = kind.name, kind.needs_tables  # type: ignore[misc]
        self._family = family

    def _compares(self, bound: BoundMethod) -> bool:
        return bound.needs_floor and not (bound.needs_ceiling or bound.needs_weights)

    def _has_rivals(self, trace: Trace, spec: ReturnSpec) -> bool:
        return trace.log_reach is not None  # which is an error without every action's probability

    def _choose(self, contest: "_Contest") -> Estimator:
        options = list(self._family(contest)) or list(contest.budgeted())
        return _near_best(options, contest.losses(options))


def _from_size(bound: BoundMethod, spec: ReturnSpec, size: int) -> Estimator:
    """The choice without data: the thesis's for its bounds, else NPDIS if its floor is cheap."""
    if bound.of_statistic is not None:
        return steadiest(spec)
    if not spec.by_step:
        return IS
    size = 1000 if bound.anytime else size  # a watched bound must not change as data arrives
    # A floor of −f costs an exact bound about 3f/n.
    costly = bound.needs_floor and -3 * NPDIS.floor(spec) / size > 0.1
    return IS if costly or bound.needs_weights else NPDIS


def _near_best(options: list[_Option], losses: np.ndarray) -> Estimator:
    """Of the near-best, the largest cap: stops too rare to show up here would still cost value."""
    near = np.flatnonzero(losses <= max(_NEAR_BEST * losses.min(), losses.min()))
    return options[max(near, key=lambda i: (options[i].cap, -losses[i]))].estimator


class _Contest:
    """The estimators' prospects on `size` other episodes, by these training episodes."""

    def __init__(self, trace: Trace, plan: Plan, size: int) -> None:
        self._units = Design(units=identity.units(trace.data.identities))
        if self._units.units is not None:  # the bound will see one sample a unit
            size = max(round(size * self._units.shares(len(trace.data)).mean()), 2)
        self.trace, self._plan, self._size = trace, plan, size
        self._outcome, self._n = plan.quantity.outcome, len(trace.data)
        self.by_step = self._outcome.spec.by_step
        self._whole = IS.samples(trace, self._outcome)
        self._value = min(weighted_mean(trace.final_log_weights, self._whole.outcomes), 1.0)
        self._caps: list[float] = (1 + np.geomspace(0.25, max(size / 3, 1), 9)).tolist()
        self._listed, self._unseen = trace.log_max_ratios is not None, 0.0
        if self._listed:
            if "stop chance" not in trace.memo:
                trace.memo["stop chance"] = _stop_chance(trace)
            self._stop_chance = trace.memo["stop chance"]
            # Weights near `size` are too rare to show up in a test, so even IS gives some value up.
            self._unseen = self._value * self._stop_chance(size) / 2
        lead = NPDIS.lead(trace, self._outcome) if self.by_step else 0.0
        self._lost_by_step = self._unseen + max(-lead, 0)
        self._lost_whole = self._unseen + max(lead, 0)

    def plain(self) -> Iterator[_Option]:
        """The default, and then the other of IS and NPDIS."""
        spec = self._outcome.spec
        default = _from_size(self._plan.bound, spec, self._size)
        for each in (default, *[IS if default is NPDIS else NPDIS] * spec.by_step):
            samples = self._whole if each is IS else each.samples(self.trace, self._outcome)
            yield _Option(each, samples, self._lost_whole if each is IS else self._lost_by_step)

    def stopped(self) -> Iterator[_Option]:
        at_stake = max(self._value, 1 / self._n)  # rewards too rare to show up are worth something
        for cap in self._caps if self._listed else ():
            at = stop(self.trace, self._outcome, cap, self._whole.outcomes)
            seen = at.weights @ (at.stopped * np.maximum(at_stake - at.least, 0)) / self._n
            given_up = max(seen, self._value * self._stop_chance(cap))
            for centre in (self._value, self._value / 2):
                yield _Option(each := Stopped(cap, centre), each.centred(at), given_up, cap)

    def budgeted(self) -> Iterator[_Option]:
        for cap, correction in zip(self._caps, for_caps(self.trace, self._caps), strict=True):
            for centre in (self._value, self._value / 2):
                each = Budgeted(cap, centre)
                yield _Option(each, each.corrected(self._whole, correction), self._lost_whole, cap)

    def modelled(self) -> Iterator[_Option]:
        """Each episode is judged by a model that did not see it."""
        if self._n < _LEAST_FOR_MODEL:
            return
        model, centres = fitted_centres(self.trace.data, self._outcome)
        found = corrections(self.trace, np.array(self._caps), centres)
        for cap, correction in zip(self._caps, found, strict=True):
            each = Modelled(cap, model)
            yield _Option(each, each.corrected(self._whole, correction), self._lost_whole, cap)

    def losses(self, options: list[_Option]) -> np.ndarray:
        """The bound's distance below the samples' mean, plus the value that is given up.

        The mean itself is left out: but for what is given up, all share it, and it is mostly noise.
        """
        rows = (self._units.independent(self._plan.quantity.of(each.samples)) for each in options)
        x = np.maximum([row.values - row.low for row in rows], 0)
        values, counts = summarise(x)
        predict = self._plan.bound.predict_rows or saddlepoint_bound
        bounds = predict(values, counts * self._size / x.shape[1], self._plan.delta)
        # A limit's outcome lies near its ceiling, where what all give up would hide any difference.
        shared = self._unseen * isinstance(self._outcome, Statistic)
        return x.mean(axis=1) - bounds + [option.given_up - shared for option in options]


def _stop_chance(trace: Trace) -> Callable[[float], float]:
    """The chance that a cap stops an episode of the candidate, beyond what the log can show.

    Such episodes are `cap` times rarer in the log, so a small one seldom holds any. The tail of the
    episodes' peak weights is extrapolated instead, as a power law with Hill's exponent.
    """
    peaks = np.sort(np.fmax.reduceat(trace.log_reach, trace.data.offsets[:-1]))
    peaks = peaks[np.isfinite(peaks)]  # an action outside the log's support is lost at any cap
    tail = min(int(2 * np.sqrt(len(peaks))), len(peaks) - 1)
    if tail < 1:
        return lambda cap: 0.0
    start = peaks[-tail - 1]
    decay = max(1 / max(np.mean(peaks[-tail:] - start), 1e-9) - 1, 0)
    at_start = min(np.log(tail / len(trace.data)) + start, 0)
    return lambda cap: np.exp(at_start - decay * max(np.log(cap) - start, 0))


AUTO = Auto()
ESTIMATORS = [
    AUTO,
    Tuned(Stopped, _Contest.stopped),
    Tuned(Budgeted, _Contest.budgeted),
    Tuned(Modelled, _Contest.modelled),
]
