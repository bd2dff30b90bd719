"""The base class of the policies that a search can move."""

import copy
from typing import Self

import numpy as np

from safe_rl import _trees
from safe_rl.policies import network
from safe_rl.policies.base import Policy
from safe_rl.policies.network import Neighbourhood
from safe_rl.policies.view import View


class Parametric(Policy):
    """A base distribution shifted by the outputs of a network, whose `layers` are searched."""

    layers: tuple[np.ndarray, ...]

    def neighbourhood(self, view: View) -> Neighbourhood:
        """What a search needs to score this policy and its neighbours on one batch.

        Args:
            view: The batch.
        """
        raise NotImplementedError

    @property
    def n_parameters(self) -> int:
        """The length of a step."""
        return sum(layer.size for layer in self.layers)

    def moved(self, step: np.ndarray) -> Self:
        """The policy with `step` added to its parameters.

        Args:
            step: A vector of length `n_parameters`.
        """
        return self._with_layers(network.moved(self.layers, step))

    def _with_layers(self, layers: network.Layers) -> Self:
        """A copy that holds these very arrays, which nobody else may keep."""
        policy = copy.copy(self)
        for cached in ("_fingerprint", "_probe"):
            vars(policy).pop(cached, None)
        vars(policy)["layers"] = tuple(_trees.frozen(np.asarray(x, dtype=float)) for x in layers)
        return policy

    def _flags(self) -> dict[str, bool]:
        """Stored only when set, so that it alters no other policy's fingerprint."""
        return {"open_ended": True} if self._open_ended else {}
