"""A linear critic, which estimates the advantage of each logged action under the current policy.

Only searches use these estimates. So their errors can slow learning, but cannot cause a false pass.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import LinearOperator, cg, splu

from safe_rl.data.collect.open_ended import WHOLE_EPISODES
from safe_rl.data.episodes import Episodes
from safe_rl.data.offsets import sums_to_go

# A regression on fixed features: it takes a target for each step, and returns the fitted values.
Fit = Callable[[np.ndarray], np.ndarray]

# The cap on a step's importance ratio, wherever a search weights a gradient by it. It is a tuned
# choice: a higher cap leaves less bias from older policies' steps, and more noise.
MAX_RATIO = 2.0

# The values below are tuned choices too. Each trades the critic's accuracy against time or noise.
_GAE_LAMBDA = 0.9  # nearer 1, advantages lean less on the critic and are noisier
_SWEEPS = 4  # rounds of refitting the values, after a first fit to whole returns
_FEW_INPUTS = 12  # a linear function of no more inputs than this is too stiff for most values
_RANDOM_FEATURES = 32  # the nonlinear features that are then added
_MOST_SOLVED = 320  # inputs: TD3's last layer of 300 fits; an exact solve costs their number cubed
_CG_ITERATIONS = 10  # for each fit past that size, which goes on from the last fit's weights


def capped_ratios(log_ratios: np.ndarray) -> np.ndarray:
    """Return importance ratios from their logarithms, each at most `MAX_RATIO`."""
    return np.exp(np.minimum(log_ratios, np.log(MAX_RATIO)))


def discounts_to_next(data: Episodes) -> np.ndarray:
    """Return the factor by which each step counts the next row's value: γ, or 0 at an ending."""
    discounts = np.full(len(data.rewards), data.spec.gamma)
    discounts[data.offsets[1:] - 1] = 0
    return discounts


def advantages(
    inputs: Any, data: Episodes, ratios: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return generalised advantages from a linear value function, fitted to V-trace targets.

    With temporal differences δ and ratios ρ capped at 1, Aₜ = δₜ + γλ·ρₜ₊₁·Aₜ₊₁.

    Args:
        inputs: The policy's features at each step, of shape (steps, features). They may be dense,
            sparse or a linear operator.
        data: The episodes.
        ratios: For each action taken, its probability under the current policy over that under the
            behaviour policy.
        rng: For the random features.
    """
    # Without a time limit, the horizon is so far off that the time left would hardly vary.
    duration = data.lengths.max() if WHOLE_EPISODES in data.assumptions else data.spec.horizon
    time_left = (1 - data.steps / duration)[:, None]
    is_one_hot = sparse.issparse(inputs) and inputs.nnz <= 2 * len(time_left)
    if is_one_hot or inputs.shape[1] <= _MOST_SOLVED:
        fit = _exact_regression(_features(inputs, time_left, rng))
    else:
        fit = _iterative_regression(inputs, time_left)

    discounts = discounts_to_next(data)
    ratios = np.minimum(ratios, 1)
    values = np.zeros(len(ratios))
    for gae_lambda in [1.0] + [_GAE_LAMBDA] * _SWEEPS:
        td_errors = data.rewards + discounts * np.roll(values, -1) - values
        decay = gae_lambda * data.spec.gamma * ratios
        advantage = sums_to_go(td_errors, data.offsets, decay=decay)
        values = fit(values + ratios * advantage)
    return advantage


def _features(inputs: Any, time_left: np.ndarray, rng: np.random.Generator) -> Any:
    """Return the critic's features, of shape (steps, features).

    They are the inputs, the inputs times the time left, and powers of the time left. A few dense
    inputs also get random tanh features.
    """
    if sparse.issparse(inputs):
        blocks = [inputs, inputs.multiply(time_left), time_left, time_left**2, time_left**0]
        return sparse.hstack(blocks, format="csr")

    width = inputs.shape[1]
    n_random = _RANDOM_FEATURES if width <= _FEW_INPUTS else 0
    # To save copies, the four blocks are views of one array, which has a row for each feature.
    features = np.empty((2 * width + n_random + 3, len(time_left)), dtype=np.float32)
    plain, timed, random, powers = np.split(features, [width, 2 * width, 2 * width + n_random])

    plain[:] = inputs.T
    plain -= plain.mean(axis=1, keepdims=True)
    plain /= plain.std(axis=1, keepdims=True) + 1e-3  # a constant input stays 0
    powers[:] = time_left.T ** np.arange(3)[:, None]
    np.multiply(plain, powers[1], out=timed)

    projection = rng.normal(0, width**-0.5, (n_random, width)).astype(np.float32)
    np.matmul(projection, plain, out=random)
    random += rng.normal(size=(n_random, 1)).astype(np.float32)
    np.tanh(random, out=random)
    random *= np.sqrt(powers[1])  # values shrink as the time runs out
    return features.T


def _exact_regression(features: Any) -> Fit:
    """Return a ridge regression on the features, which factorises their Gram matrix once."""
    n_steps, width = features.shape
    gram = features.T @ features
    if sparse.issparse(gram):
        solve = splu(sparse.csc_matrix(gram + sparse.eye(width))).solve
    else:
        ridge = 1 + 1e-4 * n_steps  # arbitrary, and weak beside the features' unit variance
        solve = linalg.pinvh(gram.astype(float) + ridge * np.eye(width)).dot

    def fit(targets: np.ndarray) -> np.ndarray:
        mean = targets.mean()
        weights = solve(features.T @ (targets - mean).astype(features.dtype))
        return mean + (features @ weights.astype(features.dtype)).astype(float)

    return fit


def _iterative_regression(inputs: Any, time_left: np.ndarray) -> Fit:
    """Return a ridge regression on the inputs, and on the inputs times the time left.

    It uses conjugate gradients, which need only products with the inputs, and no Gram matrix.
    """
    width = inputs.shape[1]
    n_weights = 2 * width
    factors = np.hstack([np.ones_like(time_left), time_left])
    orthonormal_powers, _ = np.linalg.qr(time_left ** np.arange(3))
    time_basis = orthonormal_powers[:, : min(len(np.unique(time_left)), 3)]

    def without_time(values: np.ndarray) -> np.ndarray:
        """Subtract what the time alone explains, which also centres the inputs."""
        return values - time_basis @ (time_basis.T @ values)

    def predict(weights: np.ndarray) -> np.ndarray:
        return without_time((inputs @ weights.reshape(width, 2) * factors).sum(axis=1))

    def correlate(residuals: np.ndarray) -> np.ndarray:
        """Apply the transpose of `predict`."""
        return (inputs.T @ (without_time(residuals)[:, None] * factors)).ravel()

    # The ridge is as strong as the mean square of a row, so that a fit cannot recite the targets.
    random_signs = np.random.default_rng(0).choice([-1.0, 1.0], n_weights)
    ridge = 1e-9 + np.mean(predict(random_signs) ** 2)

    def normal_product(weights: np.ndarray) -> np.ndarray:
        return correlate(predict(weights)) + ridge * weights

    operator = LinearOperator((n_weights, n_weights), normal_product, dtype=float)
    weights = np.zeros(n_weights)

    def fit(targets: np.ndarray) -> np.ndarray:
        weights[:], _ = cg(operator, correlate(targets), weights, rtol=1e-2, maxiter=_CG_ITERATIONS)
        return targets - without_time(targets) + predict(weights)

    return fit
