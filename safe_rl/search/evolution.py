"""Candidate selection by CMA-ES, plain and k-fold (thesis Algorithms 5.4 to 5.6).

A few dozen episodes' weights cannot fix as many parameters, so CMA-ES does not move those one by
one. It combines the legs of a path of natural-gradient steps, which learn from every transition.
"""

import dataclasses
import functools
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from safe_rl import _parallel
from safe_rl.data import behavior
from safe_rl.data.episodes import Episodes
from safe_rl.estimators.base import Estimator
from safe_rl.estimators.trace import Trace, ratios
from safe_rl.gate import Rung
from safe_rl.policies import network
from safe_rl.policies.distributions import blend
from safe_rl.policies.mixture import towards
from safe_rl.policies.parametric import Parametric
from safe_rl.search import critic, tradeoff
from safe_rl.search.fisher import Fisher, Slopes
from safe_rl.search.forecast import Forecast, for_limit, forecast
from safe_rl.search.goal import EXPLORE, Proposal, TestForecast

GENERATIONS = 10
_SIGMA = 0.2  # in legs
_MOST_LEGS = 12
_PATIENCE = 2  # legs that the path goes on past its best point
_LARGEST_RATIO = 2.0
_MIXING = (0.2, 0.4, 0.6, 0.8, 1.0)  # the values of λ that cross-validation compares
_FOLDS = 4


@dataclass(frozen=True)
class Point:
    """A step in the policy's parameters, the estimators to test it with, and its prospects."""

    step: np.ndarray
    estimators: tuple[Estimator, ...]
    forecast: Forecast


def _best(*points: Point) -> Point:
    return max(points, key=lambda point: point.forecast.score)


class Objective:
    """The mixed policies μ(λ, π₀, π₀ moved by a step) of §5.4.2, on fixed episodes."""

    def __init__(self, policy: Parametric, data: Episodes, goal: TestForecast) -> None:
        self.data, self.goal, self.size = data, goal, policy.n_parameters
        self._near = policy.neighbourhood(behavior.view(policy, data))
        self._start = self._near.at()

    def trace(self, step: np.ndarray, mixing: float, *, full: bool = True) -> Trace:
        """The mixed policy's trace; without `full`, too little of it for the stopped estimator."""
        mixed, data = blend(self._start, self._near.at(step), mixing), self.data
        if full:
            return Trace(data, *ratios(mixed, data))
        return Trace(data, mixed.log_prob(data.actions) - data.log_probs)

    def __call__(self, step: np.ndarray, mixing: float, like: Point | None = None) -> Point:
        """The mixed policy's prospects, with the estimators of `like` or those that suit it."""
        full = like is None or any(each.needs_every_action for each in like.estimators)
        return assess(step, self.trace(step, mixing, full=full), self.goal, like)

    def legs(self, step: np.ndarray, rng: np.random.Generator, needs: np.ndarray) -> np.ndarray:
        """The way on from `step`, scaled to give log-weights a deviation of about 1.

        With constraints it meets their `needs`, and each one's own natural gradient follows it.
        """
        data, goal = self.data, self.goal
        near = dataclasses.replace(self._near, layers=network.moved(self._near.layers, step))
        here = near.at()
        log_ratios = here.log_prob(data.actions) - data.log_probs
        ratio = np.exp(np.minimum(log_ratios, np.log(_LARGEST_RATIO)))
        fisher = Fisher([Slopes(near, here.score(data.actions))])
        logs = (
            [tradeoff.as_rewards(x, data) for x in (goal, *goal.limits)] if goal.limits else [data]
        )
        advantages = np.array([critic.advantages(near.inputs, log, ratio, rng) for log in logs])
        legs = np.array([fisher.natural_gradient(each, ratio) for each in advantages])
        changes = np.array([fisher.times(leg) for leg in legs])
        lengths = np.sqrt(changes**2 @ ratio / len(data))[:, None]
        lengths[lengths == 0] = 1
        legs, changes = legs / lengths, changes / lengths
        if goal.limits:
            effects, spreads = (x * ratio @ changes.T / len(data) for x in (advantages, changes))
            legs[0] = tradeoff.weigh(effects, spreads, needs, 1) @ legs
        return legs


def assess(step: np.ndarray, scored: Trace, goal: TestForecast, like: Point | None = None) -> Point:
    """The prospects of a step with that trace. While a limit is eased, gain means nearing it."""
    # Levelled weights flatter the budgeted estimator, so `auto` is not offered it for the return.
    plain = scored if goal.asked.needs_tables else dataclasses.replace(scored, tables=())
    estimators = (
        like.estimators
        if like
        else (goal.estimator(plain), *(x.estimator(scored) for x in goal.limits))
    )
    first = forecast(plain, estimators[0], goal)
    others = [for_limit(scored, *pair) for pair in zip(estimators[1:], goal.limits, strict=True)]
    gains = [x.gain for x, limit in zip(others, goal.limits, strict=True) if limit.eased]
    gain = min(gains, default=first.gain)
    return Point(step, estimators, dataclasses.replace(first, gain=gain, limits=tuple(others)))


def walk(objective: Objective, rng: np.random.Generator) -> tuple[np.ndarray, list[Point]]:
    """The legs of a path uphill, one a row, and unmixed policies along it."""
    legs: list[np.ndarray] = []
    step, points, past_best = np.zeros(objective.size), [], 0
    needs = np.array([each.need for each in (objective.goal, *objective.goal.limits)])
    while len(legs) < _MOST_LEGS and past_best < _PATIENCE:
        leg, *aside = objective.legs(step, rng, needs)
        stops = [objective(step + share * leg, 1) for share in ((1,) if legs else (0.25, 0.5, 1))]
        legs.append(leg)
        points += stops
        step, best = step + leg, _best(*points)
        past_best = 0 if any(stop is best for stop in stops) else past_best + 1
        last = stops[-1].forecast
        needs = np.array([each.error - each.slack for each in (last, *last.limits)])
    return np.array(legs + aside), points


def maximise(
    objective: Objective,
    path: tuple[np.ndarray, list[Point]],
    mixing: float,
    generations: int,
    rng: np.random.Generator,
) -> Point:
    """The best combination of the path's legs that CMA-ES finds, from the path's best point."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import cma

    legs, points = path
    best = start = _best(*(p if mixing == 1 else objective(p.step, mixing) for p in points))
    options = {
        "seed": np.nan,  # any other value reseeds NumPy's global generator
        "randn": lambda *shape: rng.standard_normal(shape),
        "verbose": -10,
    }
    strategy = cma.CMAEvolutionStrategy(np.zeros(len(legs)), _SIGMA, options)
    for _ in range(generations):
        population = strategy.ask()
        found = [objective(start.step + x @ legs, mixing, start) for x in population]
        strategy.tell(population, [-point.forecast.score for point in found])
        best = _best(best, *found)
    return best


def search(
    policy: Parametric,
    train: Episodes,
    goal: TestForecast,
    rng: np.random.Generator,
    mixing: float = 1.0,
) -> Proposal:
    """Algorithm 5.4, or lines 2 and 3 of Algorithm 5.5 for a given λ."""
    objective = Objective(policy, train, goal)
    best = maximise(objective, walk(objective, rng), mixing, GENERATIONS, rng)
    found: Any = policy.moved(best.step)
    found = found if mixing == 1 else towards(policy, found, mixing)
    first, *others = best.estimators
    tunings = goal.tunings(objective.trace(best.step, mixing), others) if others else ()
    return Proposal(
        [Rung(found, first, if_uncovered=EXPLORE, tunings=tunings)], best.forecast.passes
    )


def search_kfold(
    policy: Parametric,
    train: Episodes,
    goal: TestForecast,
    rng: np.random.Generator,
    n_jobs: int | None,
) -> Proposal:
    """Algorithm 5.5. The folds' held-out episodes are scored together: one fold's are too few."""
    k = min(_FOLDS, len(train) // 2)
    if k < 2:
        return search(policy, train, goal, rng, _MIXING[0])
    folds = rng.permutation(len(train)) % k
    jobs = [(folds == fold, stream) for fold, stream in enumerate(rng.spawn(k))]
    results = list(_parallel.imap(functools.partial(_validate, policy, train, goal), jobs, n_jobs))
    # The steps, as the folds return them one after another, back in the log's order.
    order = np.argsort(np.argsort(np.repeat(folds, train.lengths), kind="stable"))
    scores = []
    for by_fold in zip(*results, strict=True):
        taken, largest, *parts = zip(*by_fold, strict=True)
        listed = None if largest[0] is None else np.concatenate(largest)[order]
        tables = [np.concatenate(table)[order] for table in parts]
        pooled = Trace(train, np.concatenate(taken)[order], listed, tables)
        scores.append(assess(np.zeros(0), pooled, goal).forecast.score)
    return search(policy, train, goal, rng, _MIXING[np.argmax(scores)])


def _validate(
    policy: Parametric,
    train: Episodes,
    goal: TestForecast,
    job: tuple[np.ndarray, np.random.Generator],
) -> list[tuple[Any, ...]]:
    """One fold of Algorithm 5.6: for every λ, the columns of the held-out episodes' trace.

    The values of λ share one path and one search's generations. Nothing carries over between
    folds: that would leak their held-out episodes.
    """
    held_out, rng = job
    fit, check = (Objective(policy, train[part], goal) for part in (~held_out, held_out))
    path, columns = walk(fit, rng), []
    for mixing in _MIXING:
        best = maximise(fit, path, mixing, GENERATIONS // len(_MIXING), rng)
        scored = check.trace(best.step, mixing)
        columns.append((scored.log_ratios, scored.log_max_ratios, *scored.tables))
    return columns
