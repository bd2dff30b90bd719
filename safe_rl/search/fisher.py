"""The score ∇ log π at each logged step, and the natural gradient that the scores give."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from safe_rl import _spaces
from safe_rl.data.episodes import Episodes
from safe_rl.policies import network
from safe_rl.policies.network import Neighbourhood
from safe_rl.policies.parametric import Parametric

# These three are tuned choices. Fewer iterations or a stronger ridge give a direction that is less
# noisy, and nearer to the plain gradient. The ridge is a multiple of the mean of F's diagonal.
_CG_ITERATIONS = 20
_DAMPING = 1e-3  # the multiple that remains however many steps there are
_PRIOR_STEPS = 3.0  # imagined steps for each parameter, which all say that it should not move

# These two only bound memory.
_MANY_ACTIONS = 64  # past this, a table with a column for each action outweighs the log itself
_LARGEST_TABLE = 1 << 21  # numbers in one piece of such a table: 16 MB as float64


def pieces(policy: Parametric, data: Episodes) -> list[slice]:
    """Cut the steps into slices, so that a table with a column for each action stays small."""
    n_steps = len(data.rewards)
    n_actions = _spaces.choices(policy.action_space)
    size = n_steps if n_actions <= _MANY_ACTIONS else max(_LARGEST_TABLE // n_actions, 1)
    return [slice(start, start + size) for start in range(0, n_steps, size)]


class ScoreMatrix:
    """The matrix that has ∇ log π of each logged step as a row, with a column for each parameter.

    The matrix is never formed. Within a layer, a row is the outer product of that layer's input and
    the gradient in its output, so only those two factors are held.

    Args:
        near: The policy on the steps' observations.
        score: The gradient of log π in the network's outputs, of shape (steps, outputs).

    Attributes:
        size: The number of steps.
    """

    def __init__(self, near: Neighbourhood, score: np.ndarray) -> None:
        self.size = len(score)
        self._layers = near.layers
        self._inputs = network.activations(near.layers, near.inputs)

        # A table of many actions is the largest thing that a search holds, so it is float32.
        has_many_actions = score.shape[1] > _MANY_ACTIONS
        gradient = np.asfortranarray(score, np.float32 if has_many_actions else float)
        self._gradients = [gradient]
        for index in reversed(range(1, len(near.layers))):  # backpropagate through each tanh
            weights = near.layers[index][:-1]  # the last row is the bias
            hidden = self._inputs[index][:, :-1]
            gradient = (gradient @ weights.T.astype(gradient.dtype)) * (1 - hidden**2)
            self._gradients.insert(0, gradient)

        has_few_inputs = near.inputs.shape[1] <= _MANY_ACTIONS
        if has_many_actions and has_few_inputs and sparse.issparse(near.inputs):
            self._inputs[0] = near.inputs.toarray()  # which allows the cheaper order of products

    def times(self, direction: np.ndarray) -> np.ndarray:
        """Return how much each step's log-probability changes along a direction, to first order."""
        total = np.zeros(self.size)
        parts = network.unflatten(direction, self._layers)
        for inputs, gradient, part in zip(self._inputs, self._gradients, parts, strict=True):
            if _is_narrower(inputs, gradient):
                total += np.einsum("ij,ij->i", inputs, gradient @ part.T.astype(gradient.dtype))
            else:
                total += (gradient * network.product(inputs, part)).sum(axis=1)
        return total

    def summed(self, weights: np.ndarray) -> np.ndarray:
        """Return the sum of the rows, with a weight for each step."""
        column = weights[:, None]
        parts = []
        for inputs, gradient in zip(self._inputs, self._gradients, strict=True):
            if _is_narrower(inputs, gradient):
                part = (inputs * column).T.astype(gradient.dtype) @ gradient
            else:
                part = inputs.T @ (gradient * column)
            parts.append(part.ravel())
        return np.concatenate(parts, dtype=float)


def _is_narrower(inputs: object, gradient: np.ndarray) -> bool:
    """Return whether a temporary shaped like the inputs is smaller than one like the gradient."""
    return isinstance(inputs, np.ndarray) and inputs.shape[1] < gradient.shape[1]


class Fisher:
    """A `Fisher` joins the `ScoreMatrix` of each piece of a log, and solves with their matrix F.

    F is the Fisher information: the weighted sum of each score's outer product with itself.
    """

    def __init__(self, slopes: Sequence[ScoreMatrix]) -> None:
        self._slopes = slopes
        self._boundaries = np.cumsum([piece.size for piece in slopes])[:-1]

    def times(self, direction: np.ndarray) -> np.ndarray:
        """Return how much each step's log-probability changes along a direction, to first order."""
        return np.concatenate([piece.times(direction) for piece in self._slopes])

    def _summed(self, weights: np.ndarray) -> np.ndarray:
        pairs = zip(self._slopes, np.split(weights, self._boundaries), strict=True)
        return np.asarray(sum(piece.summed(its_weights) for piece, its_weights in pairs))

    def natural_gradient(self, advantage: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return F⁻¹∇ρ (Kakade, 2001), as the ridge regression of advantages on ∇ log π.

        The ridge holds back the parameters that few steps speak about.
        """
        gradient = self._summed(weights * advantage)
        if not gradient.any():
            return gradient
        size = len(gradient)
        random_signs = np.random.default_rng(0).choice([-1.0, 1.0], size)
        mean_diagonal = weights @ self.times(random_signs) ** 2 / size  # Hutchinson's estimate
        ridge = mean_diagonal * (_DAMPING + _PRIOR_STEPS / max(weights.sum(), 1) * size)

        def damped_product(direction: np.ndarray) -> np.ndarray:
            return self._summed(weights * self.times(direction)) + ridge * direction

        operator = LinearOperator((size, size), damped_product, dtype=float)
        with np.errstate(all="ignore"):  # F underflows where the policy is all but certain
            solution, _ = cg(operator, gradient, rtol=1e-3, maxiter=_CG_ITERATIONS)
        return solution if np.isfinite(solution).all() else np.zeros(size)
