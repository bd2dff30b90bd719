"""Candidate selection by CMA-ES, plain and k-fold (thesis Algorithms 5.4 to 5.6).

The weights of a few dozen episodes cannot fix as many parameters, so CMA-ES does not move those one
by one. The search first walks a path of natural-gradient steps, called legs, which learn from every
transition. CMA-ES then looks for the best combination of those legs.
"""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from safe_rl import _parallel
from safe_rl.data import scoring
from safe_rl.data.episodes import Episodes
from safe_rl.estimators.base import Estimator
from safe_rl.estimators.trace import Trace, ratios
from safe_rl.gate import Rung
from safe_rl.policies import Policy, network
from safe_rl.policies.blends import blend
from safe_rl.policies.mixture import towards
from safe_rl.policies.parametric import Parametric
from safe_rl.search import critic, forecast, tradeoff
from safe_rl.search.fisher import Fisher, ScoreMatrix
from safe_rl.search.local import LocalSearch
from safe_rl.search.proposal import EXPLORE, Proposal
from safe_rl.search.upcoming import UpcomingTest

# These are tuned choices. A longer or wider search costs time, and fits more noise.
_GENERATIONS = 10
_SIGMA = 0.2  # CMA-ES's first step size, in legs
_MOST_LEGS = 12
_LEGS_PAST_BEST = 2  # how far the path goes on without finding a better point
_FIRST_LEG_STOPS = (0.25, 0.5, 1)  # with few episodes, even one whole leg may be too far
_MIXING_WEIGHTS = (0.2, 0.4, 0.6, 0.8, 1.0)  # the values of λ that cross-validation compares
_FOLDS = 4  # the thesis has 20, and each fold costs about as much as a plain search


class CMASearch(LocalSearch):
    """`search="cma"` is Algorithm 5.4."""

    train_fraction = 0.2  # the thesis's fifth

    def search_from(
        self,
        start: Parametric,
        train: Episodes,
        upcoming: UpcomingTest,
        rng: np.random.Generator,
        n_jobs: int | None,
    ) -> Proposal:
        return _search(start, train, upcoming, rng, mixing=1.0)


class KFoldCMASearch(LocalSearch):
    """`search="cma-kfold"` is Algorithm 5.5, which guards against overfitting.

    Its candidate mixes the starting policy with the one that CMA-ES finds. Cross-validation chooses
    the mixing weight λ. The folds are scored together, since one fold has too few episodes.
    """

    train_fraction = CMASearch.train_fraction
    after_a_pass = CMASearch()  # §5.5: the folds help most while there are few episodes

    def search_from(
        self,
        start: Parametric,
        train: Episodes,
        upcoming: UpcomingTest,
        rng: np.random.Generator,
        n_jobs: int | None,
    ) -> Proposal:
        n_folds = min(_FOLDS, len(train) // 2)
        if n_folds < 2:
            return _search(start, train, upcoming, rng, mixing=_MIXING_WEIGHTS[0])
        folds = rng.permutation(len(train)) % n_folds
        jobs = [(folds == fold, fold_rng) for fold, fold_rng in enumerate(rng.spawn(n_folds))]
        validate = functools.partial(_validate, start, train, upcoming)
        by_fold = list(_parallel.imap(validate, jobs, n_jobs))
        scores = []
        for held_out in zip(*by_fold, strict=True):  # one tuple for each mixing weight
            pooled = _pooled(held_out, train, folds)
            scores.append(_assess(np.zeros(0), pooled, upcoming).forecast.score)
        return _search(start, train, upcoming, rng, mixing=_MIXING_WEIGHTS[np.argmax(scores)])


@dataclass(frozen=True)
class ScoredStep:
    """A `ScoredStep` is a change of the policy's parameters, with its prospects in the test.

    Attributes:
        estimators: The estimator to test each check with, the return's first.
    """

    step: np.ndarray
    estimators: tuple[Estimator, ...]
    forecast: forecast.Forecast


@dataclass(frozen=True)
class GradientPath:
    """A `GradientPath` is a walk uphill from the starting policy.

    Attributes:
        legs: The directions that CMA-ES may combine, one a row.
        stops: The points along the walk that were scored, as unmixed policies.
    """

    legs: np.ndarray
    stops: list[ScoredStep]


@dataclass(frozen=True)
class HeldOutRatios:
    """`HeldOutRatios` are the fields of a fold's `Trace` that a worker sends back."""

    log_ratios: np.ndarray
    log_max_ratios: np.ndarray | None = None
    tables: Sequence[np.ndarray] = ()


class Objective:
    """An `Objective` scores the mixed policies μ(λ, π₀, π₀ moved by a step) of §5.4.2."""

    def __init__(self, policy: Parametric, data: Episodes, upcoming: UpcomingTest) -> None:
        self.upcoming = upcoming
        self.n_parameters = policy.n_parameters
        self._data = data
        self._near = policy.neighbourhood(scoring.view(policy, data))
        self._start = self._near.at()

    def trace(self, step: np.ndarray, mixing: float, *, every_action: bool = True) -> Trace:
        """Return the mixed policy's trace. It is cheaper with only the actions taken."""
        data = self._data
        mixed = blend(self._start, self._near.at(step), mixing)
        if every_action:
            return Trace(data, *ratios(mixed, data))
        return Trace(data, mixed.log_prob(data.actions) - data.log_probs)

    def score(
        self, step: np.ndarray, mixing: float, estimators: tuple[Estimator, ...] = ()
    ) -> ScoredStep:
        """Score the mixed policy with the given estimators, or else with those that suit it."""
        every_action = not estimators or any(each.needs_every_action for each in estimators)
        scored = self.trace(step, mixing, every_action=every_action)
        return _assess(step, scored, self.upcoming, estimators)

    def directions(
        self, step: np.ndarray, needs: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return the next leg from `step`, and below it each constraint's own natural gradient.

        Each gradient is scaled to give episodes' log-weights a standard deviation of about 1.

        Args:
            needs: The change that each check's outcome must reach, which the leg tries to meet.
        """
        data = self._data
        near = dataclasses.replace(self._near, layers=network.moved(self._near.layers, step))
        here = near.at()
        weights = critic.capped_ratios(here.log_prob(data.actions) - data.log_probs)
        fisher = Fisher([ScoreMatrix(near, here.score(data.actions))])
        logs = tradeoff.logs_by_check(self.upcoming, data)
        advantages = np.array([critic.advantages(near.inputs, log, weights, rng) for log in logs])
        directions = np.array([fisher.natural_gradient(each, weights) for each in advantages])

        changes = np.array([fisher.times(direction) for direction in directions])
        lengths = np.sqrt(changes**2 @ weights / len(data))[:, None]
        lengths[lengths == 0] = 1
        directions = directions / lengths
        changes = changes / lengths
        if self.upcoming.on_limits:
            effects = advantages * weights @ changes.T / len(data)
            covariances = changes * weights @ changes.T / len(data)
            directions[0] = tradeoff.weigh(effects, covariances, needs, size=1) @ directions
        return directions


def _search(
    policy: Parametric,
    train: Episodes,
    upcoming: UpcomingTest,
    rng: np.random.Generator,
    mixing: float,
) -> Proposal:
    """Run Algorithm 5.4, or lines 2 and 3 of Algorithm 5.5 for a given mixing weight λ."""
    objective = Objective(policy, train, upcoming)
    path = _walk(objective, rng)
    best = _maximise(objective, path, rng, mixing=mixing, generations=_GENERATIONS)
    candidate: Policy = policy.moved(best.step)
    if mixing != 1:
        candidate = towards(policy, candidate, mixing)
    tunings = upcoming.tunings(best.estimators[1:])
    rung = Rung(candidate, best.estimators[0], if_uncovered=EXPLORE, tunings=tunings)
    return Proposal([rung], promising=best.forecast.passes)


def _walk(objective: Objective, rng: np.random.Generator) -> GradientPath:
    """Take natural-gradient steps for as long as they keep finding better points."""
    legs: list[np.ndarray] = []
    stops: list[ScoredStep] = []
    position = np.zeros(objective.n_parameters)
    needs = np.array([check.needed_change for check in objective.upcoming.checks])
    legs_past_best = 0
    while len(legs) < _MOST_LEGS and legs_past_best < _LEGS_PAST_BEST:
        leg, *limit_gradients = objective.directions(position, needs, rng)
        shares = (1,) if legs else _FIRST_LEG_STOPS
        new_stops = [objective.score(position + share * leg, mixing=1) for share in shares]
        legs.append(leg)
        stops += new_stops
        position = position + leg

        best = _best(stops)
        legs_past_best = 0 if any(stop is best for stop in new_stops) else legs_past_best + 1
        reached = new_stops[-1].forecast
        # The next leg aims to put each predicted bound one standard error above its threshold.
        needs = np.array([check.error - check.slack for check in (reached, *reached.limits)])
    return GradientPath(legs=np.array(legs + limit_gradients), stops=stops)


def _maximise(
    objective: Objective,
    path: GradientPath,
    rng: np.random.Generator,
    *,
    mixing: float,
    generations: int,
) -> ScoredStep:
    """Return the best combination of the path's legs that CMA-ES finds around its best stop."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import cma

    stops = path.stops
    if mixing != 1:
        stops = [objective.score(stop.step, mixing) for stop in stops]
    start = _best(stops)
    options = {
        "seed": np.nan,  # any other value reseeds NumPy's global generator
        "randn": lambda *shape: rng.standard_normal(shape),
        "verbose": -10,
    }
    strategy = cma.CMAEvolutionStrategy(np.zeros(len(path.legs)), _SIGMA, options)
    best = start
    for _ in range(generations):
        population = strategy.ask()
        scored = [
            objective.score(start.step + amounts @ path.legs, mixing, start.estimators)
            for amounts in population
        ]
        strategy.tell(population, [-each.forecast.score for each in scored])
        best = _best([best, *scored])
    return best


def _best(steps: Sequence[ScoredStep]) -> ScoredStep:
    return max(steps, key=lambda step: step.forecast.score)


def _assess(
    step: np.ndarray, scored: Trace, upcoming: UpcomingTest, estimators: tuple[Estimator, ...] = ()
) -> ScoredStep:
    """Score a step that has the trace `scored`. While a limit is eased, a gain is nearing it."""
    on_return = upcoming.on_return
    # The forecast rescales the weights, which flatters the budgeted estimator. Without tables,
    # "auto" cannot choose that one for the return.
    plain = scored if on_return.estimator.needs_tables else dataclasses.replace(scored, tables=())
    if not estimators:
        estimators = (on_return.choose_estimator(plain), *upcoming.choose_limit_estimators(scored))

    overall = forecast.for_return(plain, estimators[0], on_return)
    limits = []
    eased_gains = []
    for check, estimator in zip(upcoming.on_limits, estimators[1:], strict=True):
        limits.append(forecast.for_limit(scored, estimator, check))
        if check.eased:
            eased_gains.append(limits[-1].gain)
    gain = min(eased_gains, default=overall.gain)
    overall = dataclasses.replace(overall, gain=gain, limits=tuple(limits))
    return ScoredStep(step, estimators, overall)


def _validate(
    policy: Parametric,
    train: Episodes,
    upcoming: UpcomingTest,
    job: tuple[np.ndarray, np.random.Generator],
) -> list[HeldOutRatios]:
    """Run one fold of Algorithm 5.6, and return its held-out episodes' ratios for every λ.

    The values of λ share one path and one search's generations. Nothing carries over between
    folds, because that would leak their held-out episodes.
    """
    is_held_out, rng = job
    fitting = Objective(policy, train[~is_held_out], upcoming)
    checking = Objective(policy, train[is_held_out], upcoming)
    path = _walk(fitting, rng)
    generations = _GENERATIONS // len(_MIXING_WEIGHTS)
    found = []
    for mixing in _MIXING_WEIGHTS:
        best = _maximise(fitting, path, rng, mixing=mixing, generations=generations)
        scored = checking.trace(best.step, mixing)
        found.append(HeldOutRatios(scored.log_ratios, scored.log_max_ratios, scored.tables))
    return found


def _pooled(held_out: Sequence[HeldOutRatios], train: Episodes, folds: np.ndarray) -> Trace:
    """Join the folds' ratios into one trace, with the steps back in the log's order."""
    order = np.argsort(np.argsort(np.repeat(folds, train.lengths), kind="stable"))
    log_ratios = np.concatenate([fold.log_ratios for fold in held_out])[order]
    largest = [fold.log_max_ratios for fold in held_out if fold.log_max_ratios is not None]
    log_max_ratios = np.concatenate(largest)[order] if largest else None
    tables = [
        np.concatenate(blocks)[order]
        for blocks in zip(*(fold.tables for fold in held_out), strict=True)
    ]
    return Trace(train, log_ratios, log_max_ratios, tables)
