"""Candidate selection by CMA-ES, plain and k-fold (thesis Algorithms 5.4 to 5.6)."""

import functools
import warnings
from typing import Any

import numpy as np

from safe_rl import _parallel
from safe_rl.data.episodes import Episodes
from safe_rl.estimators.base import Estimator
from safe_rl.estimators.trace import Trace, ratios
from safe_rl.gate import Rung
from safe_rl.policies.distributions import blend
from safe_rl.policies.mixture import towards
from safe_rl.policies.parametric import Parametric
from safe_rl.search.goal import EXPLORE, Goal, Proposal

GENERATIONS = 40
_SIGMA = 0.3
_RETUNE = 10  # generations between choices of the estimator
_MIXING = (0.2, 0.4, 0.6, 0.8, 1.0)  # the values of λ that cross-validation compares
_MOST_FOLDS = 20
_PLENTY, _FOLDS_WHEN_PLENTY = 1000, 5  # episodes past which more folds only cost time


class Objective:
    """f of §5.4.2 on fixed episodes, for the mixed policy μ(λ, π₀, π₀ moved by a step)."""

    def __init__(self, policy: Parametric, data: Episodes, goal: Goal) -> None:
        self.data, self.goal, self.size = data, goal, policy.n_parameters
        self._near = policy.neighbourhood(data.view(slice(None), policy.memory))
        self._start = self._near.at()

    def trace(self, step: np.ndarray, mixing: float, *, full: bool = True) -> Trace:
        """The mixed policy's trace; without `full`, too little of it for the stopped estimator."""
        mixed, data = blend(self._start, self._near.at(step), mixing), self.data
        if full:
            return Trace(data, *ratios(mixed, data))
        return Trace(data, mixed.log_prob(data.actions) - data.log_probs)

    def __call__(self, step: np.ndarray, mixing: float, estimator: Estimator) -> float:
        """The estimated value if the test is predicted to pass, and else the predicted bound."""
        scored, goal = self.trace(step, mixing, full=estimator.needs_every_action), self.goal
        samples = goal.samples(scored, estimator)
        value, bound = samples.steady, goal.bound(samples)
        if goal.plan.bound.easily_flattered:
            # The forecast is widened as the weights thin out.
            mean = samples.estimate
            thinning = max(goal.size, len(samples)) / max(samples.effective_size, 1)
            bound = min(mean, value) - (mean - bound) * np.sqrt(thinning)
        if not bound >= goal.threshold:
            return bound if np.isfinite(bound) else -1e300
        return max(value, goal.threshold)


def maximise(
    objective: Objective,
    mixing: float,
    start: np.ndarray,
    generations: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, Estimator]:
    """The best step that CMA-ES finds, and the estimator that it was scored with."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import cma

    options = {
        "seed": np.nan,  # any other value reseeds NumPy's global generator
        "randn": lambda *shape: rng.standard_normal(shape),
        "verbose": -10,
        "CMA_diagonal": objective.size > 100,
        # The default for 300 parameters or more draws from the global generator.
        "AdaptSigma": cma.sigma_adaptation.CMAAdaptSigmaCSA,
    }
    strategy, best = cma.CMAEvolutionStrategy(start, _SIGMA, options), start
    for generation in range(generations):
        population = strategy.ask()
        if generation % _RETUNE == 0:
            estimator = objective.goal.estimator(objective.trace(population[0], mixing))
            best_score = objective(best, mixing, estimator)
        scores = np.array([objective(step, mixing, estimator) for step in population])
        strategy.tell(population, list(-scores))
        if scores.max() > best_score:
            best, best_score = np.array(population[scores.argmax()]), scores.max()
    return best, estimator


def search(
    policy: Parametric, train: Episodes, goal: Goal, rng: np.random.Generator, mixing: float = 1.0
) -> Proposal:
    """Algorithm 5.4, or lines 2 and 3 of Algorithm 5.5 for a given λ."""
    objective = Objective(policy, train, goal)
    step, estimator = maximise(objective, mixing, np.zeros(objective.size), GENERATIONS, rng)
    found: Any = policy.moved(step)
    found = found if mixing == 1 else towards(policy, found, mixing)
    rung = Rung(found, estimator, if_uncovered=EXPLORE)
    return Proposal([rung], objective(step, mixing, estimator) >= goal.threshold)


def search_kfold(
    policy: Parametric, train: Episodes, goal: Goal, rng: np.random.Generator, n_jobs: int | None
) -> Proposal:
    """Algorithm 5.5, with its k = min(20, n/2) unless there are plenty of episodes."""
    k = _FOLDS_WHEN_PLENTY if len(train) > _PLENTY else min(_MOST_FOLDS, len(train) // 2)
    if k < 2:
        return search(policy, train, goal, rng, _MIXING[0])
    folds = rng.permutation(len(train)) % k
    jobs = [(folds == fold, stream) for fold, stream in enumerate(rng.spawn(k))]
    scores = _parallel.imap(functools.partial(_validate, policy, train, goal), jobs, n_jobs)
    return search(policy, train, goal, rng, _MIXING[np.argmax(np.mean(list(scores), axis=0))])


def _validate(
    policy: Parametric, train: Episodes, goal: Goal, job: tuple[np.ndarray, np.random.Generator]
) -> list[float]:
    """One fold of Algorithm 5.6, for every λ.

    Each λ starts from the optimum of the one before, so all of them share one search's budget.
    Nothing carries over between folds: that would leak their held-out episodes.
    """
    held_out, rng = job
    fit, check = (Objective(policy, train[part], goal) for part in (~held_out, held_out))
    step, scores = np.zeros(fit.size), []
    for mixing in _MIXING:
        step, estimator = maximise(fit, mixing, step, GENERATIONS // len(_MIXING), rng)
        scores.append(check(step, mixing, estimator))
    return scores
