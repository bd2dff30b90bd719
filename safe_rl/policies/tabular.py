"""The policy that is a table of action probabilities."""

from typing import Any, Self

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from safe_rl import _spaces, _trees
from safe_rl._types import CustomObjects
from safe_rl.policies import network
from safe_rl.policies.base import Policy
from safe_rl.policies.distributions import Categorical
from safe_rl.policies.network import Neighbourhood
from safe_rl.policies.parametric import Parametric
from safe_rl.policies.view import View

# `probability_table` lists no larger table than this. Both limits are arbitrary, and keep a table
# that is stored with a log small.
_MOST_TABLE_ENTRIES = 1 << 16
_MOST_TABLE_STATES = 2048


class TabularPolicy(Parametric):
    """A `TabularPolicy` holds a softmax over the actions for each state.

    Args:
        observation_space: Discrete, and numbered from 0.
        action_space: Discrete, and numbered from 0.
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
        shape = self._set_up(observation_space, action_space, open_ended=open_ended)
        logits = np.zeros(shape) if logits is None else np.asarray(logits)
        if logits.shape != shape:
            raise ValueError(f"the logits have shape {logits.shape}; pass a table shaped {shape}")
        self.layers = (_trees.frozen(Categorical(logits=logits).log_probs),)

    def _set_up(
        self, observation_space: Any, action_space: Any, *, open_ended: bool
    ) -> tuple[int, int]:
        """Set up all but the table, and return the table's shape."""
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
        """Return the policy with these probabilities. A zero stays zero in every search.

        Args:
            table: Shape (states, actions), with rows that sum to 1.
        """
        logits = Categorical(probs=table).log_probs
        n_states, n_actions = logits.shape
        return cls(spaces.Discrete(n_states), spaces.Discrete(n_actions), logits=logits)

    @property
    def probs(self) -> np.ndarray:
        """The probabilities, shape (states, actions)."""
        return np.exp(self.layers[0])

    def distribution(self, observations: _trees.Batch) -> Categorical:
        # Taking from the transpose leaves the result column-major, as `Categorical` likes it.
        log_probs = self.layers[0].T.take(self._row_numbers(observations), axis=1).T
        return Categorical.normalised(log_probs, open_ended=self._open_ended)

    def neighbourhood(self, view: View) -> Neighbourhood:
        from scipy import sparse

        states = self._row_numbers(view.observations)
        table = self.layers[0]
        n = len(states)
        one_hot = sparse.csr_array((np.ones(n), states, np.arange(n + 1)), (n, len(table)))
        # The table may hold −∞, so it is the base, and a step moves a layer of zeros.
        return Neighbourhood(self.distribution(states), one_hot, [np.zeros(table.shape)])

    def moved(self, step: np.ndarray) -> Self:
        return self.with_logits(self.layers[0] + step.reshape(self.layers[0].shape))

    def with_logits(self, logits: np.ndarray) -> Self:
        """Return the policy with another table, and this one's spaces and provenance.

        Args:
            logits: Of the same shape as `probs`.
        """
        if logits.shape != self.layers[0].shape:
            raise ValueError(
                f"the logits have shape {logits.shape}; pass a table shaped {self.layers[0].shape}"
            )
        return self._with_layers([Categorical(logits=logits).log_probs])

    def _row_numbers(self, observations: _trees.Batch) -> np.ndarray:
        values = np.asarray(observations)
        n_states = len(self.layers[0])
        if self._open_ended:
            return _spaces.nearest(values, n_states)
        return _spaces.indices(values, n_states, "observation")

    def _state(self) -> dict[str, Any]:
        return {"layers": self.layers} | self._open_ended_state()

    @classmethod
    def rebuild(cls, state: dict[str, Any], custom_objects: CustomObjects) -> Policy:
        # The constructor would allocate whatever the file's spaces claim, before any check.
        policy = object.__new__(cls)
        n_states, n_actions = policy._set_up(
            state["observation_space"],
            state["action_space"],
            open_ended=state.get("open_ended", False),
        )
        layers = state["layers"][:1]
        network.check(layers, inputs=n_states, outputs=n_actions)
        return policy._with_layers(layers)


def probability_table(policy: Any) -> np.ndarray | None:
    """Return any policy's probabilities, shape (states, actions), if a small table describes it.

    That takes Discrete observations and actions, and a policy without memory or masks.
    """
    if not isinstance(policy, Policy) or policy.memory > 1 or policy.needs_masks:
        return None
    states = policy.observation_space
    actions = policy.action_space
    if not (isinstance(states, spaces.Discrete) and isinstance(actions, spaces.Discrete)):
        return None
    if states.n * actions.n > _MOST_TABLE_ENTRIES or states.n > _MOST_TABLE_STATES:
        return None
    log_probs = policy.at(View(np.arange(states.n) + states.start)).table()
    return None if log_probs is None else np.exp(log_probs)
