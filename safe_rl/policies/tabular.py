"""A table of action probabilities."""

from typing import Any, Self

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from safe_rl import _spaces, _trees
from safe_rl._types import CustomObjects
from safe_rl.policies import network
from safe_rl.policies.base import Policy
from safe_rl.policies.distributions import Categorical
from safe_rl.policies.layered import Parametric
from safe_rl.policies.network import Neighbourhood
from safe_rl.policies.view import View


class TabularPolicy(Parametric):
    """A softmax over the actions for each state.

    Args:
        observation_space: Discrete, and numbered from 0.
        action_space: Likewise.
        logits: Shape (states, actions); uniform by default.
        open_ended: For spaces that were read off a log, and may be too small. An observation
            outside its space is read as the nearest state, and a greater action has probability 0.

    Examples:
        >>> import safe_rl as srl
        >>> from gymnasium import spaces
        >>> srl.TabularPolicy(spaces.Discrete(1), spaces.Discrete(2)).probs.tolist()
        [[0.5, 0.5]]
        >>> srl.TabularPolicy.from_probs([[1, 0], [0, 1]]).act(1, rng=0).action
        1
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        logits: ArrayLike | None = None,
        open_ended: bool = False,
    ) -> None:
        shape = self._frame(observation_space, action_space, open_ended)
        logits = np.zeros(shape) if logits is None else np.asarray(logits)
        if logits.shape != shape:
            raise ValueError(f"the logits have shape {logits.shape}; pass a table shaped {shape}")
        self.layers = (_trees.frozen(Categorical(logits=logits).log_probs),)

    def _frame(
        self, observation_space: Any, action_space: Any, open_ended: bool
    ) -> tuple[int, int]:
        """Set up all but the table, and give its shape."""
        super().__init__(observation_space, action_space)
        if not all(map(_spaces.counts_from_zero, (observation_space, action_space))):
            raise ValueError(
                "TabularPolicy needs Discrete observations and actions numbered from 0; "
                "use LinearPolicy or MlpPolicy"
            )
        if open_ended:
            self._open_ended = True
        return int(observation_space.n), int(action_space.n)

    @classmethod
    def from_probs(cls, table: ArrayLike) -> Self:
        """The policy with these probabilities. A zero stays zero in every search.

        Args:
            table: Shape (states, actions), with rows that sum to 1.
        """
        logits = Categorical(probs=table).log_probs
        return cls(*map(spaces.Discrete, logits.shape), logits=logits)

    @property
    def probs(self) -> np.ndarray:
        """The table (states, actions)."""
        return np.exp(self.layers[0])

    def _states(self, observations: _trees.Batch) -> np.ndarray:
        values, size = np.asarray(observations), len(self.layers[0])
        if self._open_ended:
            return _spaces.nearest(values, size)
        return _spaces.indices(values, size, "observation")

    def distribution(self, observations: _trees.Batch) -> Categorical:
        rows = self.layers[0].T.take(self._states(observations), axis=1).T
        return Categorical.normalised(rows, open_ended=self._open_ended)

    def neighbourhood(self, view: View) -> Neighbourhood:
        from scipy import sparse

        states, table = self._states(view.observations), self.layers[0]
        n = len(states)
        one_hot = sparse.csr_array((np.ones(n), states, np.arange(n + 1)), (n, len(table)))
        return Neighbourhood(self.distribution(states), one_hot, [np.zeros(table.shape)])

    def moved(self, step: np.ndarray) -> Self:
        return self.with_logits(self.layers[0] + step.reshape(self.layers[0].shape))

    def with_logits(self, logits: np.ndarray) -> Self:
        """Return the policy with another table, and this one's spaces and provenance.

        Args:
            logits: Shape (states, actions).
        """
        return self._with_layers([Categorical(logits=logits).log_probs])

    def _state(self) -> dict[str, Any]:
        return {"layers": self.layers} | self._flags()

    @classmethod
    def rebuild(cls, state: dict[str, Any], custom_objects: CustomObjects) -> Policy:
        policy = object.__new__(cls)  # the constructor would allocate whatever the spaces claim
        both, layers = (state["observation_space"], state["action_space"]), state["layers"][:1]
        network.check(layers, *policy._frame(*both, state.get("open_ended", False)))
        return policy._with_layers(layers)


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
