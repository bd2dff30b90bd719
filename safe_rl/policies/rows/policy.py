"""The policy that `improve` builds for a log with features."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from safe_rl import _trees
from safe_rl._cells import Cell, Rows
from safe_rl._types import CustomObjects
from safe_rl.policies import network
from safe_rl.policies.base import Policy
from safe_rl.policies.distributions import Categorical, movable
from safe_rl.policies.layered import Parametric
from safe_rl.policies.network import Neighbourhood
from safe_rl.policies.rows.encoding import Encoding
from safe_rl.policies.view import View


class RowPolicy(Parametric):
    """A softmax over action labels, by a network on encoded features. It holds its encoding.

    Args:
        original: A policy whose logits the network corrects, in place of uniform ones.
    """

    def __init__(
        self,
        encoding: Encoding,
        labels: Sequence[Cell],
        layers: network.Layers,
        original: Policy | None = None,
    ) -> None:
        super().__init__(Rows(), spaces.Discrete(len(labels)))
        self.encoding, self.original = encoding, original
        if original is not None:
            self._inherit_from(original)
        self._declare(action_labels=tuple(labels))
        network.check(layers, encoding(encoding.examples(1)).shape[1], len(labels))
        self.layers = tuple(map(_trees.frozen, layers))

    @property
    def features(self) -> list[str]:
        """The names of the cells that it reads."""
        return self.encoding.names

    def neighbourhood(self, view: View) -> Neighbourhood:
        size = self.layers[-1].shape[1]
        if self.original is None:
            uniform = np.broadcast_to(-np.log(size), (len(view), size))
            base: Any = Categorical.normalised(uniform, open_ended=True)
        else:
            base = movable(self.original.at(view))
        return Neighbourhood(base, self.encoding(view.observations), self.layers)

    def at(self, view: View) -> Any:
        return self.neighbourhood(view).at()

    @cached_property
    def _probe(self) -> np.ndarray:
        rows = self.encoding.examples(16)
        return _trees.frozen(np.resize(network.forward(self.layers, self.encoding(rows)), 32))

    def _state(self) -> dict[str, Any]:
        held = {} if self.original is None else {"original": self.original.to_state()}
        return self._own | held

    @property
    def _own(self) -> dict[str, Any]:
        labels = list(self.action_labels or ())
        return {"encoding": self.encoding.to_state(), "labels": labels, "layers": self.layers}

    def _fingerprinted(self) -> Any:
        return [self._own, self.original and self.original.fingerprint]

    @classmethod
    def rebuild(cls, state: dict[str, Any], custom_objects: CustomObjects) -> Policy:
        encoding = Encoding.from_state(state["encoding"])
        return cls(encoding, state["labels"], state["layers"], state.get("original"))
