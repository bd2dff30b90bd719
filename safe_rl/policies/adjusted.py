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
from safe_rl.policies.layered import Parametric
from safe_rl.policies.network import Neighbourhood
from safe_rl.policies.probes import probe_inputs
from safe_rl.policies.view import View


class AdjustedPolicy(Parametric):
    """Any policy, with a linear correction of its logits or of its Gaussian's parameters.

    An SB3 network's correction reads its last hidden layer, so this retrains the output layer.
    Other policies' reads `Features`. Actions that the original never takes stay impossible.
    """

    original: Any

    def __init__(self, original: Policy, layers: network.Layers | None = None) -> None:
        super().__init__(original.observation_space, original.action_space)
        self._hold(original, layers, original.traits.is_open_ended)

    def _hold(self, original: Policy, layers: network.Layers | None, is_count: bool) -> None:
        self.original, self._is_count = original.frozen(), is_count
        self._inherit_from(original)
        base, inputs = self._parts(probe_inputs(self)[0][:2])
        if layers is None:
            layers = [np.zeros((inputs.shape[1], base.size))]
        network.check(layers, inputs.shape[1], base.size)
        self.layers = tuple(map(_trees.frozen, layers))

    @cached_property
    def features(self) -> Features:
        """What the correction reads, unless it is a network's hidden layer."""
        return Features(self.observation_space, None, None, self._is_count)

    def _base(self, view: View) -> Movable:
        return movable(self.original.at(view))

    @property
    def _reads_hidden(self) -> bool:
        return hasattr(self.original, "with_hidden")

    def _parts(self, view: View) -> tuple[Movable, Any]:
        if self._reads_hidden:
            base, hidden = self.original.with_hidden(view)
            return movable(base), np.hstack([hidden, np.ones((len(hidden), 1))])
        return self._base(view), self.features.for_search(view.observations)

    def neighbourhood(self, view: View) -> Neighbourhood:
        return Neighbourhood(*self._parts(view), self.layers)

    def at(self, view: View) -> Distribution:
        if self._reads_hidden:
            return self.neighbourhood(view).at()
        return self._base(view).shifted(self.features.through(self.layers, view.observations))

    def _state(self) -> dict[str, Any]:
        return {"original": self.original.to_state(), "layers": self.layers}

    def _fingerprinted(self) -> Any:
        return [self.original.fingerprint, self.layers]

    @classmethod
    def rebuild(cls, state: dict[str, Any], custom_objects: CustomObjects) -> Policy:
        return cls(state["original"], state["layers"])
