"""A small tanh network with its derivatives. Without hidden layers it is a linear map."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from safe_rl.policies.distributions import Movable

Layers = Sequence[np.ndarray]  # each (inputs, outputs); a hidden layer's bias is its last row
LinearMap = Callable[[np.ndarray], np.ndarray]


def unflatten(vector: np.ndarray, like: Layers) -> list[np.ndarray]:
    """Cut a flat vector into arrays shaped like the layers."""
    ends = np.cumsum([layer.size for layer in like])
    return [
        vector[end - layer.size : end].reshape(layer.shape)
        for layer, end in zip(like, ends, strict=True)
    ]


def check(layers: Layers, inputs: int, outputs: int) -> None:
    """Refuse stored layers that do not lead from that many inputs to that many outputs."""
    sound = all(
        isinstance(x, np.ndarray) and x.ndim == 2 and x.size and x.dtype == float for x in layers
    )
    if not (
        sound
        and [len(x) for x in layers] == [inputs, *(x.shape[1] + 1 for x in layers[:-1])]
        and layers[-1].shape[1] == outputs
    ):
        raise ValueError("the policy's weights do not fit its spaces; restore its file from a copy")


def moved(layers: Layers, step: np.ndarray) -> list[np.ndarray]:
    """The layers with a flat step added."""
    return [layer + part for layer, part in zip(layers, unflatten(step, layers), strict=True)]


def product(x: Any, layer: np.ndarray) -> np.ndarray:
    """x @ layer in column-major order, which the distributions work fastest on."""
    return (layer.T @ x.T).T if isinstance(x, np.ndarray) else x @ layer


def _hidden(x: Any, layer: np.ndarray) -> np.ndarray:
    return np.hstack([np.tanh(x @ layer), np.ones((x.shape[0], 1))])


def activations(layers: Layers, inputs: Any) -> list[Any]:
    """The input of each layer. `inputs` is (n, features): dense, sparse or a linear operator."""
    return list(itertools.accumulate(layers[:-1], _hidden, initial=inputs))


def forward(layers: Layers, inputs: Any) -> np.ndarray:
    """The outputs, shape (n, outputs)."""
    return product(functools.reduce(_hidden, layers[:-1], inputs), layers[-1])


def pushforward(layers: Layers, inputs: Any) -> LinearMap:
    """The product with the outputs' Jacobian in the flat parameters."""
    xs = activations(layers, inputs)
    slopes = [1 - x[:, :-1] ** 2 for x in xs[1:]]

    def push(step: np.ndarray) -> np.ndarray:
        parts = unflatten(step, layers)
        change = product(xs[0], parts[0])
        for x, slope, layer, part in zip(xs[1:], slopes, layers[1:], parts[1:], strict=True):
            change = (change * slope) @ layer[:-1] + x @ part
        return change

    return push


@dataclass(frozen=True)
class Neighbourhood:
    """A policy and those near it, on a fixed batch: `base`, shifted by the network's outputs."""

    base: Movable
    inputs: Any
    layers: Layers

    def at(self, step: np.ndarray | None = None) -> Movable:
        """The distributions of the policy moved by `step`."""
        layers = self.layers if step is None else moved(self.layers, step)
        return self.base.shifted(forward(layers, self.inputs))
