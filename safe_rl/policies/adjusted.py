"""A linear correction, through which a search can move any policy."""

from functools import cached_property
from typing import Any

import numpy as np

from safe_rl import _trees
from safe_rl._types import CustomObjects
from safe_rl.policies import network
from safe_rl.policies.base import Policy
from safe_rl.policies.distributions import Distribution, Movable, movable
from safe_rl.policies.features import Features
from safe_rl.policies.network import Neighbourhood
from safe_rl.policies.parametric import Parametric
from safe_rl.policies.probes import probe_inputs
from safe_rl.policies.view import View


class AdjustedPolicy(Parametric):
    """An `AdjustedPolicy` adds a linear correction to a policy's logits or Gaussian parameters.

    For an SB3 network the correction reads the last hidden layer, so searching it retrains the
    output layer. For any other policy it reads `Features`. An action that the original policy never
    takes stays impossible.

    Args:
        original: The policy to correct.
        layers: The correction's one matrix, in a list. It is zero by default.
    """

    original: Any

    def __init__(self, original: Policy, layers: network.Layers | None = None) -> None:
        super().__init__(original.observation_space, original.action_space)
        self._set_up(original, layers, is_count=original.traits.is_open_ended)

    def _set_up(self, original: Policy, layers: network.Layers | None, *, is_count: bool) -> None:
        self.original = original.frozen()
        self._is_count = is_count
        self._inherit_from(original)
        view, _ = probe_inputs(self)
        base, inputs = self._base_and_inputs(view[:2])  # only to learn their sizes
        if layers is None:
            layers = [np.zeros((inputs.shape[1], base.size))]
        network.check(layers, inputs=inputs.shape[1], outputs=base.size)
        self.layers = tuple(map(_trees.frozen, layers))

    @cached_property
    def features(self) -> Features:
        """The features that the correction reads, unless it reads a network's hidden layer."""
        return Features(self.observation_space, open_ended=self._is_count)

    def at(self, view: View) -> Distribution:
        if self._reads_hidden_layer:
            return self.neighbourhood(view).at()
        return self._base(view).shifted(self.features.through(self.layers, view.observations))

    def neighbourhood(self, view: View) -> Neighbourhood:
        base, inputs = self._base_and_inputs(view)
        return Neighbourhood(base, inputs, self.layers)

    @property
    def _reads_hidden_layer(self) -> bool:
        return hasattr(self.original, "with_hidden")  # importing `SB3Policy` would import torch

    def _base(self, view: View) -> Movable:
        """Return the distribution before the correction."""
        return movable(self.original.at(view))

    def _base_and_inputs(self, view: View) -> tuple[Movable, Any]:
        """Return the distribution before the correction, and what the correction reads."""
        if self._reads_hidden_layer:
            base, hidden = self.original.with_hidden(view)
            return movable(base), np.hstack([hidden, np.ones((len(hidden), 1))])
        return self._base(view), self.features.for_search(view.observations)

    def _state(self) -> dict[str, Any]:
        return {"original": self.original.to_state(), "layers": self.layers}

    def _fingerprinted(self) -> Any:
        return [self.original.fingerprint, self.layers]

    @classmethod
    def rebuild(cls, state: dict[str, Any], custom_objects: CustomObjects) -> Policy:
        return cls(state["original"], state["layers"])
