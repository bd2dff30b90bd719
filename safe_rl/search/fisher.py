"""∇ log π at each logged step, and the natural gradient that it gives."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from safe_rl import _spaces
from safe_rl.data.episodes import Episodes
from safe_rl.policies import network
from safe_rl.policies.layered import Parametric
from safe_rl.policies.network import Neighbourhood

_ITERATIONS = 20
_DAMPING = 1e-3
_PRIOR = 3.0
_LARGEST_TABLE = 1 << 21  # numbers
_MANY_ACTIONS = 64


def pieces(policy: Parametric, data: Episodes) -> list[slice]:
    """The steps, cut so that a table with a column for each action stays small."""
    n, actions = len(data.rewards), _spaces.choices(policy.action_space)
    size = n if actions <= _MANY_ACTIONS else max(_LARGEST_TABLE // actions, 1)
    return [slice(start, start + size) for start in range(0, n, size)]


class Slopes:
    """The matrix with ∇ log π of each step as a row, held as the factors of its outer products.

    Args:
        score: The gradient of log π in the network's outputs, shape (steps, outputs).
    """

    def __init__(self, near: Neighbourhood, score: np.ndarray) -> None:
        self._layers, self._inputs = near.layers, network.activations(near.layers, near.inputs)
        # A table of many actions is the largest thing that a search holds.
        many = score.shape[1] > _MANY_ACTIONS
        self._outputs = [np.asfortranarray(score, np.float32 if many else float)]
        for x, layer in zip(self._inputs[:0:-1], near.layers[:0:-1], strict=True):
            back = self._outputs[0] @ layer[:-1].T.astype(self._outputs[0].dtype)
            self._outputs.insert(0, back * (1 - x[:, :-1] ** 2))
        if many and sparse.issparse(near.inputs) and near.inputs.shape[1] <= _MANY_ACTIONS:
            self._inputs[0] = near.inputs.toarray()
        self.size = len(score)

    def times(self, step: np.ndarray) -> np.ndarray:
        """How much each step's log-probability changes along `step`."""
        total = np.zeros(self.size)
        parts = network.unflatten(step, self._layers)
        for x, y, part in zip(self._inputs, self._outputs, parts, strict=True):
            if _narrower(x, y):
                total += np.einsum("ij,ij->i", x, y @ part.T.astype(y.dtype))
            else:
                total += (y * network.product(x, part)).sum(axis=1)
        return total

    def summed(self, weights: np.ndarray) -> np.ndarray:
        """The weighted sum of the rows."""
        column, parts = weights[:, None], []
        for x, y in zip(self._inputs, self._outputs, strict=True):
            part = (x * column).T.astype(y.dtype) @ y if _narrower(x, y) else x.T @ (y * column)
            parts.append(part.ravel())
        return np.concatenate(parts, dtype=float)


def _narrower(inputs: object, outputs: np.ndarray) -> bool:
    return isinstance(inputs, np.ndarray) and inputs.shape[1] < outputs.shape[1]


class Fisher:
    """The `Slopes` of consecutive pieces of a log, as one matrix."""

    def __init__(self, slopes: Sequence[Slopes]) -> None:
        self._slopes, self._cuts = slopes, np.cumsum([part.size for part in slopes])[:-1]

    def times(self, step: np.ndarray) -> np.ndarray:
        """How much each step's log-probability changes along `step`."""
        return np.concatenate([part.times(step) for part in self._slopes])

    def _summed(self, weights: np.ndarray) -> np.ndarray:
        pairs = zip(self._slopes, np.split(weights, self._cuts), strict=True)
        return np.asarray(sum(part.summed(share) for part, share in pairs))

    def natural_gradient(self, advantage: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The ridge regression of advantages on ∇ log π, which is F⁻¹∇ρ (Kakade, 2001).

        The ridge holds back the parameters that few steps speak about.
        """
        gradient = self._summed(weights * advantage)
        if not gradient.any():
            return gradient
        size = len(gradient)
        signs = np.random.default_rng(0).choice([-1.0, 1.0], size)
        typical = weights @ self.times(signs) ** 2 / size  # the mean of F's diagonal, roughly
        ridge = typical * (_DAMPING + _PRIOR / max(weights.sum(), 1) * size)

        def product(step: np.ndarray) -> np.ndarray:
            return self._summed(weights * self.times(step)) + ridge * step

        operator = LinearOperator((size, size), product, dtype=float)
        with np.errstate(all="ignore"):  # F underflows where the policy is all but certain
            solution = cg(operator, gradient, rtol=1e-3, maxiter=_ITERATIONS)[0]
        return solution if np.isfinite(solution).all() else np.zeros(size)
