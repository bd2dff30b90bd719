"""`estimator="auto"`: the choice among NPDIS, IS and the stopped estimator.

Nothing here may see the episodes that are tested.
"""

from collections.abc import Callable

import numpy as np

from safe_rl.bounds.base import BoundMethod
from safe_rl.bounds.gaffke import summarise
from safe_rl.data.behavior import tag
from safe_rl.data.episodes import Episodes, concatenate
from safe_rl.data.log import Log
from safe_rl.estimators.base import Estimator, Pilot, Plan
from safe_rl.estimators.importance import IS
from safe_rl.estimators.per_decision import NPDIS
from safe_rl.estimators.samples import Samples
from safe_rl.estimators.self_normalised import steadiest
from safe_rl.estimators.stopped import Stopped, stop
from safe_rl.estimators.trace import Candidate, Trace, trace
from safe_rl.estimators.weighted import weighted_mean
from safe_rl.outcomes import Outcome
from safe_rl.returns import ReturnSpec

_PILOT_SHARE, _LARGEST_PILOT, _LEAST_FOR_PILOT = 0.1, 5000, 100
_CLEAR_GAIN = 0.75  # another estimator must cut the predicted loss to this share of the default's
_NEAR_BEST = 1.1
_MANY = 10**6  # stands for the size of a log that is too large to hold


class Auto(Estimator):
    """Stands for another estimator, which `chosen_on` or `chosen_for` picks."""

    name = "auto"

    def samples(self, trace: Trace, outcome: Outcome, max_ratio: float = np.inf) -> Samples:
        raise ValueError("'auto' chooses for a bound; name the estimator, such as cwpdis")

    def objection(self, bound: BoundMethod) -> None:
        return None

    def chosen_on(self, train: Trace, plan: Plan, size: int) -> Estimator:
        spec = plan.quantity.outcome.spec
        if plan.bound.predict_rows is None or not _has_rivals(train, spec):
            return _from_size(plan.bound, spec, size)
        return _choose(train, plan, plan.bound.predict_rows, size)

    def chosen_for(
        self, candidate: Candidate, data: Log, plan: Plan, n_jobs: int | None
    ) -> tuple[Estimator, Pilot]:
        whole, spec = data.in_memory(), plan.quantity.outcome.spec
        by_size = _from_size(plan.bound, spec, _MANY if whole is None else len(whole))
        if plan.bound.predict_rows is None:
            return by_size, Pilot()
        if whole and not isinstance(candidate, str) and (whole.behaviors == tag(candidate)).all():
            return IS, Pilot()  # on-policy: the samples are the outcomes themselves
        first = data.first()
        if not _has_rivals(trace(candidate, first[:1]), spec):
            return by_size, Pilot()
        total, pilot = 0, first[:0]
        for size, part in data.map(_earliest, n_jobs):
            total, pilot = total + size, _earliest(concatenate([pilot, part]))[1]
        if total < _LEAST_FOR_PILOT:
            return _from_size(plan.bound, spec, total), Pilot()
        places = Pilot.places(pilot.identities)
        cutoff = np.sort(places)[min(int(_PILOT_SHARE * total), len(pilot)) - 1]
        pilot = pilot[np.argsort(places)[: np.sum(places <= cutoff)]]
        return self.chosen_on(trace(candidate, pilot), plan, total - len(pilot)), Pilot(cutoff)


ESTIMATORS = [Auto()]


def _earliest(data: Episodes) -> tuple[int, Episodes]:
    """The number of episodes, and those first in line for the pilot."""
    if len(data) <= _LARGEST_PILOT:
        return len(data), data
    places = Pilot.places(data.identities)
    return len(data), data[places <= np.partition(places, _LARGEST_PILOT - 1)[_LARGEST_PILOT - 1]]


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


def _has_rivals(trace: Trace, spec: ReturnSpec) -> bool:
    """Whether anything could beat the default. What happened in the log plays no part."""
    return trace.log_max_ratios is not None or (spec.by_step and NPDIS.floor(spec) < -1e-9)


def _choose(trace: Trace, plan: Plan, predict: Callable[..., np.ndarray], size: int) -> Estimator:
    """The estimator whose bound on `size` other episodes is predicted to lose least.

    The loss is the bound's distance below the samples' mean, plus the value that stopping gives up.
    The mean itself is left out: every estimator aims at the same one, and it is mostly noise.
    """
    outcome, n = plan.quantity.outcome, len(trace.data)
    default = _from_size(plan.bound, outcome.spec, size)
    options: list[Estimator] = [default]
    options += [IS if default is NPDIS else NPDIS] * outcome.spec.by_step
    rows = [option.samples(trace, outcome) for option in options]
    caps, given_up = [np.inf] * len(rows), [0.0] * len(rows)
    if trace.log_max_ratios is not None:
        value = weighted_mean(trace.final_log_weights, rows[0].outcomes)
        stop_chance = _stop_chance(trace)
        # Weights near `size` are too rare to show up in a test, so even IS gives some value up.
        given_up = [value * stop_chance(size) / 2] * len(rows)
        at_stake = max(value, 1 / n)  # rewards too rare to show up here are still worth something
        for cap in 1 + np.geomspace(0.25, max(size / 3, 1), 9):
            at = stop(trace, outcome, cap)
            seen = at.weights @ (at.stopped * np.maximum(at_stake - at.least, 0)) / n
            for centre in (value, value / 2):
                options.append(option := Stopped(float(cap), min(centre, 1.0)))
                rows.append(option.centred(at))
                caps.append(cap)
                given_up.append(max(seen, value * stop_chance(cap)))
    x = np.maximum([row.values - row.low for row in map(plan.quantity.of, rows)], 0)
    values, counts = summarise(x)
    losses = x.mean(axis=1) - predict(values, counts * size / n, plan.delta) + given_up
    if losses.min() >= _CLEAR_GAIN * losses[0]:
        return default
    # Of the near-best, the largest cap: stops too rare to show up here would still cost value.
    near = np.flatnonzero(losses <= max(_NEAR_BEST * losses.min(), losses.min()))
    return options[max(near, key=lambda i: (caps[i], -losses[i]))]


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
