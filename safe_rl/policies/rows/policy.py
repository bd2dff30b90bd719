"""The policy that `improve` builds for a log with features."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from safe_rl import _trees
from safe_rl._cells import Cell, Rows
from safe_rl._types import CustomObjects
from safe_rl.policies import network, probes
from safe_rl.policies.base import Policy
from safe_rl.policies.distributions import Categorical, Movable, movable
from safe_rl.policies.network import Neighbourhood
from safe_rl.policies.parametric import Parametric
from safe_rl.policies.rows.encoding import Encoding
from safe_rl.policies.view import View

_PROBE_ROWS = 16  # arbitrary, but stored probes depend on it


class RowPolicy(Parametric):
    """A `RowPolicy` encodes a raw row, and gives a softmax over action labels by a small network.

    Args:
        encoding: Turns a row's cells into the network's inputs.
        labels: The actions, as the log writes them.
        layers: The network's weights.
        original: A policy whose logits the network corrects. By default it corrects uniform ones.
    """

    def __init__(
        self,
        encoding: Encoding,
        labels: Sequence[Cell],
        layers: network.Layers,
        original: Policy | None = None,
    ) -> None:
        super().__init__(Rows(), spaces.Discrete(len(labels)))
        self.encoding = encoding
        self.original = original
        if original is not None:
            self._inherit_from(original)
        self._declare(action_labels=tuple(labels))
        n_inputs = encoding(encoding.examples(1)).shape[1]
        network.check(layers, inputs=n_inputs, outputs=len(labels))
        self.layers = tuple(map(_trees.frozen, layers))

    @property
    def features(self) -> list[str]:
        """The names of the cells that the policy reads."""
        return self.encoding.names

    def at(self, view: View) -> Any:
        return self.neighbourhood(view).at()

    def neighbourhood(self, view: View) -> Neighbourhood:
        return Neighbourhood(self._base(view), self.encoding(view.observations), self.layers)

    def _base(self, view: View) -> Movable:
        """Return the distribution before the network's outputs shift it."""
        if self.original is not None:
            return movable(self.original.at(view))
        n_actions = self.layers[-1].shape[1]
        uniform = np.broadcast_to(-np.log(n_actions), (len(view), n_actions))
        return Categorical.normalised(uniform, open_ended=True)

    @cached_property
    def _probe(self) -> np.ndarray:
        """The network's own outputs on fixed rows, since `original` may refuse made-up ones."""
        inputs = self.encoding(self.encoding.examples(_PROBE_ROWS))
        return _trees.frozen(np.resize(network.forward(self.layers, inputs), probes.COUNT))

    def _own_state(self) -> dict[str, Any]:
        labels = list(self.action_labels or ())
        return {"encoding": self.encoding.to_state(), "labels": labels, "layers": self.layers}

    def _state(self) -> dict[str, Any]:
        if self.original is None:
            return self._own_state()
        return self._own_state() | {"original": self.original.to_state()}

    def _fingerprinted(self) -> Any:
        return [self._own_state(), self.original and self.original.fingerprint]

    @classmethod
    def rebuild(cls, state: dict[str, Any], custom_objects: CustomObjects) -> Policy:
        encoding = Encoding.from_state(state["encoding"])
        return cls(encoding, state["labels"], state["layers"], state.get("original"))
