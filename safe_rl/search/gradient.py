"""A ladder of steps along the natural gradient."""

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from safe_rl.data.episodes import Episodes
from safe_rl.estimators.trace import Trace, ratios
from safe_rl.policies import network
from safe_rl.policies.parametric import Parametric
from safe_rl.search import critic, ladder
from safe_rl.search.goal import Goal, Proposal

# A step of 1 gives episodes' log-weights a standard deviation of about 1.
_STEPS = [0.125 * 2 ** (rung / 2) for rung in range(11)]
_FOLDS = 4
_ITERATIONS = 20
_DAMPING = 1e-3
_PRIOR = 3.0
_LARGEST_RATIO = 2.0


def search(policy: Parametric, train: Episodes, goal: Goal, rng: np.random.Generator) -> Proposal:
    """Fit a direction on all the training episodes, and forecast it by cross-fitting.

    A forecast on the episodes that fitted the direction would flatter it, and waste tests.
    """
    near = policy.neighbourhood(train.view(slice(None), policy.memory))
    here = near.at()
    ratio = np.exp(
        np.minimum(here.log_prob(train.actions) - train.log_probs, np.log(_LARGEST_RATIO))
    )
    advantage, score = critic.advantages(near.inputs, train, ratio, rng), here.score(train.actions)
    score = np.asfortranarray(score)
    push, pull = network.linearise(near.layers, near.inputs)

    alike = np.isin(train.behaviors, goal.behaviors)
    if alike.sum() < 2:
        alike[:] = True
    alike_rows, folds = np.repeat(alike, train.lengths), rng.permutation(len(train)) % _FOLDS
    folds = np.repeat(folds, train.lengths)

    def direction(weights: np.ndarray) -> np.ndarray:
        step = natural_gradient(push, pull, score, advantage, weights, policy.n_parameters)
        spread = np.sum(ratio * alike_rows * (score * push(step)).sum(axis=1) ** 2) / alike.sum()
        return step / np.sqrt(spread) if spread > 0 else step

    change = np.zeros_like(score)
    for fold in range(_FOLDS):
        change += push(direction(ratio * (folds != fold))) * (folds == fold)[:, None]
    whole = direction(ratio)
    if not alike.all():
        train, change = train[alike], np.asfortranarray(change[alike_rows])
        here = policy.neighbourhood(train.view(slice(None), policy.memory)).at()

    def forecast(step: float) -> Trace:
        return Trace(train, *ratios(here.shifted(step * change), train))

    return ladder.lay(_STEPS, forecast, lambda s: policy.moved(s * whole), goal, climbing=True)


def natural_gradient(
    push: network.LinearMap,
    pull: network.LinearMap,
    score: np.ndarray,
    advantage: np.ndarray,
    weights: np.ndarray,
    size: int,
) -> np.ndarray:
    """The ridge regression of advantages on ∇ log π, which is F⁻¹∇ρ (Kakade, 2001).

    The ridge holds back the parameters that few steps speak about.
    """
    gradient = pull(score * (weights * advantage)[:, None])
    if not gradient.any():
        return gradient

    def fisher(step: np.ndarray) -> np.ndarray:
        return pull(score * (weights * (score * push(step)).sum(axis=1))[:, None])

    signs = np.random.default_rng(0).choice([-1.0, 1.0], size)
    typical = abs(signs @ fisher(signs)) / size  # the mean of F's diagonal, roughly
    ridge = typical * (_DAMPING + _PRIOR / max(weights.sum(), 1) * size)
    operator = LinearOperator((size, size), lambda step: fisher(step) + ridge * step, dtype=float)
    return cg(operator, gradient, rtol=1e-3, maxiter=_ITERATIONS)[0]
