"""A small tanh network in NumPy, with its derivatives. Without hidden layers it is a linear map.

Each layer is a matrix of shape (inputs, outputs). The last input of every layer is the constant 1,
so the layer's last row is its bias.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from safe_rl.policies.distributions import Movable

Layers = Sequence[np.ndarray]
LinearMap = Callable[[np.ndarray], np.ndarray]


def check(layers: Layers, inputs: int, outputs: int) -> None:
    """Refuse stored layers that do not lead from that many inputs to that many outputs."""
    if not (all(map(_is_matrix, layers)) and _connects(layers, inputs, outputs)):
        raise ValueError("the policy's weights do not fit its spaces; restore its file from a copy")


def _is_matrix(layer: Any) -> bool:
    if not isinstance(layer, np.ndarray):
        return False
    return layer.ndim == 2 and layer.size > 0 and layer.dtype == float


def _connects(layers: Layers, inputs: int, outputs: int) -> bool:
    needed_rows = [inputs, *(layer.shape[1] + 1 for layer in layers[:-1])]
    return [len(layer) for layer in layers] == needed_rows and layers[-1].shape[1] == outputs


def unflatten(vector: np.ndarray, like: Layers) -> list[np.ndarray]:
    """Cut a flat vector into arrays that are shaped like some layers."""
    ends = np.cumsum([layer.size for layer in like])
    return [
        vector[end - layer.size : end].reshape(layer.shape)
        for layer, end in zip(like, ends, strict=True)
    ]


def moved(layers: Layers, step: np.ndarray) -> list[np.ndarray]:
    """Return the layers with a flat step added."""
    return [layer + change for layer, change in zip(layers, unflatten(step, layers), strict=True)]


def product(inputs: Any, layer: np.ndarray) -> np.ndarray:
    """Return `inputs @ layer`; for dense inputs column-major, as the distributions like it best."""
    if isinstance(inputs, np.ndarray):
        return (layer.T @ inputs.T).T
    return inputs @ layer


def _hidden_layer(inputs: Any, layer: np.ndarray) -> np.ndarray:
    return np.hstack([np.tanh(inputs @ layer), np.ones((inputs.shape[0], 1))])


def activations(layers: Layers, inputs: Any) -> list[Any]:
    """Return the input of each layer. `inputs` is (n, features): dense, sparse or an operator."""
    return list(itertools.accumulate(layers[:-1], _hidden_layer, initial=inputs))


def forward(layers: Layers, inputs: Any) -> np.ndarray:
    """Return the network's outputs, shape (n, outputs)."""
    last_hidden = functools.reduce(_hidden_layer, layers[:-1], inputs)
    return product(last_hidden, layers[-1])


def pushforward(layers: Layers, inputs: Any) -> LinearMap:
    """Return the map from a flat step in the weights to the first-order change in the outputs.

    That is the product with the outputs' Jacobian, by forward-mode differentiation.
    """
    layer_inputs = activations(layers, inputs)
    tanh_slopes = [1 - hidden[:, :-1] ** 2 for hidden in layer_inputs[1:]]

    def push(step: np.ndarray) -> np.ndarray:
        steps = unflatten(step, layers)
        change = product(layer_inputs[0], steps[0])
        for index, slope in enumerate(tanh_slopes, start=1):
            through_inputs = (change * slope) @ layers[index][:-1]
            change = through_inputs + layer_inputs[index] @ steps[index]
        return change

    return push


@dataclass(frozen=True)
class Neighbourhood:
    """A `Neighbourhood` scores a policy, and those near it in its weights, on one fixed batch.

    Attributes:
        base: The distributions before the network's outputs shift them.
        inputs: The network's inputs on the batch.
        layers: The network's weights.
    """

    base: Movable
    inputs: Any
    layers: Layers

    def at(self, step: np.ndarray | None = None) -> Movable:
        """Return the distributions of the policy, after moving its weights by `step`."""
        layers = self.layers if step is None else moved(self.layers, step)
        return self.base.shifted(forward(layers, self.inputs))
