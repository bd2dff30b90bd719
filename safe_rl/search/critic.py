"""Advantages of logged actions under the current policy. Their errors cost progress, not safety."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import LinearOperator, cg, splu

from safe_rl.data.episodes import Episodes

_TRACE_DECAY = 0.9
_SWEEPS = 4
_RANDOM_FEATURES, _FEW_INPUTS = 32, 12
_MOST_SOLVED = 320  # inputs; solving exactly for more takes time in the cube of their number
_ITERATIONS = 10


def advantages(
    inputs: Any, data: Episodes, ratios: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Generalised advantages from a linear value function, fitted to V-trace targets.

    Args:
        inputs: The policy's features at each step, (steps, features): dense, sparse or a linear
            operator.
        ratios: Of the current policy to the logging one, for each action taken.
    """
    left = (1 - data.steps / data.spec.horizon)[:, None]
    one_hot = sparse.issparse(inputs) and inputs.nnz <= 2 * len(left)
    if one_hot or inputs.shape[1] <= _MOST_SOLVED:
        fit = _regression(_features(inputs, left, rng))
    else:
        fit = _iterative_regression(inputs, left)
    carry = np.full(len(ratios), data.spec.gamma)
    carry[data.offsets[1:] - 1] = 0
    ratios, values = np.minimum(ratios, 1), np.zeros(len(ratios))
    for decay in [1.0] + [_TRACE_DECAY] * _SWEEPS:
        errors = data.rewards + carry * np.roll(values, -1) - values
        # Aₜ = δₜ + γλ·ρₜ₊₁·Aₜ₊₁ is one bidiagonal system over all the steps.
        bands = np.ones((2, len(errors)), order="F")
        bands[0] = -decay * np.roll(carry, 1) * ratios
        advantage = linalg.lapack.dtbtrs(bands, errors, diag="U")[0]
        values = fit(values + ratios * advantage)
    return advantage


def _features(inputs: Any, left: np.ndarray, rng: np.random.Generator) -> Any:
    """The inputs, their products with the time left, and random bends of them if they are few."""
    if sparse.issparse(inputs):
        return sparse.hstack([inputs, inputs.multiply(left), left, left**2, left**0], format="csr")
    width = inputs.shape[1]
    bends = _RANDOM_FEATURES if width <= _FEW_INPUTS else 0
    rows = np.empty((2 * width + bends + 3, len(left)), dtype=np.float32)  # a row a feature
    plain, timed, bent, clock = np.split(rows, [width, 2 * width, 2 * width + bends])
    plain[:] = inputs.T
    plain -= plain.mean(axis=1, keepdims=True)
    plain /= plain.std(axis=1, keepdims=True) + 1e-3
    clock[:] = left.T ** np.arange(3)[:, None]
    np.multiply(plain, clock[1], out=timed)
    np.matmul(rng.normal(0, width**-0.5, (bends, width)).astype(np.float32), plain, out=bent)
    bent += rng.normal(size=(bends, 1)).astype(np.float32)
    np.tanh(bent, out=bent)
    bent *= np.sqrt(clock[1])
    return rows.T


def _regression(features: Any) -> Callable[[np.ndarray], np.ndarray]:
    """The function from targets to their ridge fit."""
    n, width = features.shape
    gram = features.T @ features
    if sparse.issparse(gram):
        solve = splu(sparse.csc_matrix(gram + sparse.eye(width))).solve
    else:
        solve = linalg.pinvh(gram.astype(float) + (1 + 1e-4 * n) * np.eye(width)).dot

    def fit(targets: np.ndarray) -> np.ndarray:
        mean = targets.mean()
        weights = solve(features.T @ (targets - mean).astype(features.dtype))
        return mean + (features @ weights.astype(features.dtype)).astype(float)

    return fit


def _iterative_regression(inputs: Any, left: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """The same for many inputs, by conjugate gradients, which need only products with them."""
    width = inputs.shape[1]
    clock = np.linalg.qr(left ** np.arange(3))[0][:, : min(len(np.unique(left)), 3)]
    factors = np.hstack([np.ones_like(left), left])

    def untimed(values: np.ndarray) -> np.ndarray:
        """Less what the time alone explains, which also centres the inputs."""
        return values - clock @ (clock.T @ values)

    def predict(weights: np.ndarray) -> np.ndarray:
        return untimed((inputs @ weights.reshape(width, 2) * factors).sum(axis=1))

    def gather(residuals: np.ndarray) -> np.ndarray:
        return (inputs.T @ (untimed(residuals)[:, None] * factors)).ravel()

    # As strong as the mean square of a row, so that a fit cannot just recite the targets.
    ridge = 1e-9 + np.mean(predict(np.random.default_rng(0).choice([-1.0, 1.0], 2 * width)) ** 2)
    operator = LinearOperator(
        (2 * width,) * 2, lambda w: gather(predict(w)) + ridge * w, dtype=float
    )
    weights = np.zeros(2 * width)

    def fit(targets: np.ndarray) -> np.ndarray:
        weights[:] = cg(operator, gather(targets), weights, rtol=1e-2, maxiter=_ITERATIONS)[0]
        return targets - untimed(targets) + predict(weights)

    return fit
