"""Policies that a search can move: linear, neural, and an adjustment of any other policy."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from safe_rl import _checks, _spaces, _trees
from safe_rl.policies import network, storage
from safe_rl.policies.base import Policy, probe_inputs
from safe_rl.policies.distributions import Categorical, Distribution, Factored, Movable, movable
from safe_rl.policies.features import Features
from safe_rl.policies.gaussian import Gaussian, centre_and_radius
from safe_rl.policies.network import Neighbourhood
from safe_rl.policies.view import View


class Parametric(Policy):
    """A base distribution shifted by the outputs of a network, whose `layers` are searched."""

    layers: tuple[np.ndarray, ...]

    def neighbourhood(self, view: View) -> Neighbourhood:
        """What a search needs to score this policy and its neighbours on one batch."""
        raise NotImplementedError

    @property
    def n_parameters(self) -> int:
        """The length of a step."""
        return sum(layer.size for layer in self.layers)

    def moved(self, step: np.ndarray) -> Self:
        """The policy with `step` added to its parameters."""
        return self._with_layers(network.moved(self.layers, step))

    def _with_layers(self, layers: network.Layers) -> Self:
        policy = copy.copy(self)
        vars(policy).pop("_fingerprint", None)
        vars(policy)["layers"] = tuple(_trees.frozen(np.array(x, dtype=float)) for x in layers)
        return policy


def uninformed(space: spaces.Space, n: int) -> Movable:
    """Uniform choices, or a Gaussian in the middle of the Box with half its radius as deviation."""
    if isinstance(space, spaces.Box):
        centre, radius = centre_and_radius(space)
        return Gaussian(np.tile(centre, (n, 1)), np.log(radius / 2), space)

    def uniform(size: int) -> Categorical:
        return Categorical.normalised(np.full((n, size), -np.log(size), order="F"))

    if isinstance(space, spaces.Discrete):
        return uniform(int(space.n))
    if isinstance(space, spaces.MultiDiscrete):
        return Factored([uniform(size) for size in space.nvec.ravel()])
    return Factored([uniform(2)] * spaces.flatdim(space))


class LinearPolicy(Parametric):
    """Softmax over discrete actions, or a clipped Gaussian over a Box, linear in fixed features.

    Args:
        weights: Shape (features, outputs); zeros by default, which is the uninformed policy. The
            outputs are logits, or the Gaussian's means and then its log deviations.
        fourier_order, input_range: See `Features`.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        weights: Any = None,
        fourier_order: int | None = None,
        input_range: Any = None,
    ) -> None:
        super().__init__(observation_space, action_space)
        self.features = Features(observation_space, fourier_order, input_range)
        shape = (self.features.size, uninformed(action_space, 1).size)
        weights = np.zeros(shape) if weights is None else np.array(weights, dtype=float)
        if weights.shape != shape or not np.isfinite(weights).all():
            raise ValueError(f"weights have shape {weights.shape}; pass finite ones shaped {shape}")
        self.layers = (_trees.frozen(weights),)

    def neighbourhood(self, view: View) -> Neighbourhood:
        inputs = self.features(view.observations)
        return Neighbourhood(uninformed(self.action_space, len(inputs)), inputs, self.layers)

    def distribution(self, observations: _trees.Tree) -> Distribution:
        if isinstance(self.action_space, spaces.Discrete):  # a uniform base adds nothing to logits
            return Categorical(logits=network.forward(self.layers, self.features(observations)))
        return self.neighbourhood(View(observations)).at()

    def _state(self) -> dict[str, Any]:
        return {
            "layers": self.layers,
            "fourier_order": self.features.fourier_order,
            "input_range": self.features.input_range,
        }

    def _essence(self) -> Any:
        both = (self.observation_space, self.action_space)
        return [self._state(), *(_spaces.to_state(space) for space in both)]

    @classmethod
    def _from_state(cls, state: dict[str, Any], custom_objects: dict[str, Any]) -> Policy:
        layers = state.pop("layers")
        return cls(**state)._with_layers(layers)


class MlpPolicy(LinearPolicy):
    """`LinearPolicy` with hidden tanh layers of the widths in `net_arch`. It starts uninformed."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        net_arch: Sequence[int] = (32,),
        fourier_order: int = 0,
        input_range: Any = None,
        seed: int = 0,
    ) -> None:
        super().__init__(
            observation_space, action_space, fourier_order=fourier_order, input_range=input_range
        )
        rng, (inputs, outputs) = np.random.default_rng(seed), self.layers[0].shape
        widths = [inputs, *(_checks.count("a width in net_arch", w) + 1 for w in net_arch)]
        hidden = [rng.normal(0, a**-0.5, (a, b - 1)) for a, b in itertools.pairwise(widths)]
        vars(self)["layers"] = tuple(map(_trees.frozen, [*hidden, np.zeros((widths[-1], outputs))]))


class AdjustedPolicy(Parametric):
    """Any policy, with a linear correction of its logits or of its Gaussian's parameters.

    An SB3 network's correction reads its last hidden layer, so this retrains the output layer.
    Other policies' reads `Features`. Actions that the original never takes stay impossible.
    """

    def __init__(self, original: Policy) -> None:
        super().__init__(original.observation_space, original.action_space)
        self.original = original.frozen()
        self._built_from(original)
        self._features = Features(self.observation_space, None, None)
        base, inputs = self._parts(probe_inputs(original)[0])
        self.layers = (_trees.frozen(np.zeros((inputs.shape[1], base.size))),)

    def _parts(self, view: View) -> tuple[Movable, np.ndarray]:
        if hasattr(self.original, "with_hidden"):
            base, hidden = self.original.with_hidden(view)
            return movable(base), np.hstack([hidden, np.ones((len(hidden), 1))])
        return movable(self.original.at(view)), self._features(view.observations)

    def neighbourhood(self, view: View) -> Neighbourhood:
        return Neighbourhood(*self._parts(view), self.layers)

    def at(self, view: View) -> Distribution:
        return self.neighbourhood(view).at()

    def _state(self) -> dict[str, Any]:
        return {"original": self.original.to_state(), "layers": self.layers}

    def _essence(self) -> Any:
        return [self.original.fingerprint, self.layers]

    @classmethod
    def _from_state(cls, state: dict[str, Any], custom_objects: dict[str, Any]) -> Policy:
        original = storage.from_state(state["original"], custom_objects)
        return cls(original)._with_layers(state["layers"])


def searchable(policy: Policy) -> Parametric:
    """A policy that acts like `policy` and that a search can move."""
    if isinstance(policy, Parametric) and not policy._is_custom:
        return policy
    return AdjustedPolicy(policy)
