"""The base class of the policies that a search can move."""

from typing import Self

import numpy as np

from safe_rl import _trees
from safe_rl.policies import network
from safe_rl.policies.base import Policy
from safe_rl.policies.network import Neighbourhood
from safe_rl.policies.view import View


class Parametric(Policy):
    """A `Parametric` policy shifts a base distribution by the outputs of a small network.

    Attributes:
        layers: The network's weights, which are what a search moves.
    """

    layers: tuple[np.ndarray, ...]

    def neighbourhood(self, view: View) -> Neighbourhood:
        """Return what a search needs to score this policy and its neighbours on one batch.

        Args:
            view: The batch.
        """
        raise NotImplementedError

    @property
    def n_parameters(self) -> int:
        """The number of weights, which is the length of a step."""
        return sum(layer.size for layer in self.layers)

    def moved(self, step: np.ndarray) -> Self:
        """Return the policy with `step` added to its weights.

        Args:
            step: A vector of length `n_parameters`.
        """
        return self._with_layers(network.moved(self.layers, step))

    def _with_layers(self, layers: network.Layers) -> Self:
        """Return a copy that takes these very arrays over, and makes them read-only."""
        frozen = tuple(_trees.frozen(np.asarray(layer, dtype=float)) for layer in layers)
        return self._copy_with(layers=frozen)

    def _open_ended_state(self) -> dict[str, bool]:
        """Return the flag to store. It is left out when false, as older fingerprints require."""
        return {"open_ended": True} if self._open_ended else {}
