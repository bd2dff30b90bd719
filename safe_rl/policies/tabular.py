"""A table of action probabilities."""

from typing import Any, Self

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from safe_rl import _spaces, _trees
from safe_rl.policies.base import Policy
from safe_rl.policies.distributions import Categorical
from safe_rl.policies.network import Neighbourhood
from safe_rl.policies.parametric import Parametric
from safe_rl.policies.view import View


class TabularPolicy(Parametric):
    """A softmax of `logits` (states, actions) for each state; uniform by default."""

    def __init__(
        self, observation_space: Any, action_space: Any, *, logits: ArrayLike | None = None
    ) -> None:
        super().__init__(observation_space, action_space)
        both = (observation_space, action_space)
        if not all(isinstance(space, spaces.Discrete) and space.start == 0 for space in both):
            raise ValueError(
                "TabularPolicy needs Discrete observations and actions numbered from 0; "
                "use LinearPolicy or MlpPolicy"
            )
        shape = (int(observation_space.n), int(action_space.n))
        logits = np.zeros(shape) if logits is None else np.asarray(logits)
        if logits.shape != shape:
            raise ValueError(f"the logits have shape {logits.shape}; pass a table shaped {shape}")
        self.layers = (_trees.frozen(Categorical(logits=logits).log_probs),)

    @classmethod
    def from_probs(cls, table: ArrayLike) -> Self:
        """From probabilities (states, actions). A zero stays zero in every search."""
        logits = Categorical(probs=table).log_probs
        return cls(*map(spaces.Discrete, logits.shape), logits=logits)

    @property
    def probs(self) -> np.ndarray:
        """The table (states, actions)."""
        return np.exp(self.layers[0])

    def _states(self, observations: np.ndarray) -> np.ndarray:
        return _spaces.indices(np.asarray(observations), len(self.layers[0]), "observation")

    def distribution(self, observations: Any) -> Categorical:
        return Categorical.normalised(self.layers[0].T.take(self._states(observations), axis=1).T)

    def neighbourhood(self, view: View) -> Neighbourhood:
        from scipy import sparse

        states, table = self._states(view.observations), self.layers[0]
        n = len(states)
        one_hot = sparse.csr_array((np.ones(n), states, np.arange(n + 1)), (n, len(table)))
        return Neighbourhood(self.distribution(states), one_hot, [np.zeros(table.shape)])

    def moved(self, step: np.ndarray) -> Self:
        logits = self.layers[0] + step.reshape(self.layers[0].shape)
        return self._with_layers([Categorical(logits=logits).log_probs])

    def _state(self) -> dict[str, Any]:
        return {"layers": self.layers}

    @classmethod
    def _from_state(cls, state: dict[str, Any], custom_objects: dict[str, Any]) -> Policy:
        return cls(state["observation_space"], state["action_space"])._with_layers(state["layers"])


def probability_table(policy: Any) -> np.ndarray | None:
    """The table (states, actions) of a policy that reads nothing but one discrete observation."""
    if not isinstance(policy, Policy) or policy.memory > 1 or policy.needs_masks:
        return None
    states, actions = policy.observation_space, policy.action_space
    if not (isinstance(states, spaces.Discrete) and isinstance(actions, spaces.Discrete)):
        return None
    if states.n * actions.n > 1 << 16 or states.n > 2048:
        return None
    table = policy.at(View(np.arange(states.n) + states.start)).table()
    return None if table is None else np.exp(table)
