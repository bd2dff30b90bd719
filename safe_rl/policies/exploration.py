"""Making a rule or a model explore, so that its episodes can test other policies."""

from typing import Any

import numpy as np
from gymnasium import spaces

from safe_rl import _checks, _spaces
from safe_rl._cells import Cell, Rows
from safe_rl._types import CustomObjects
from safe_rl.policies.base import Policy
from safe_rl.policies.distributions import Categorical, Distribution, Factored
from safe_rl.policies.masks import masked
from safe_rl.policies.mixture import Mixture
from safe_rl.policies.view import View


class Uniform(Policy):
    """A `Uniform` policy gives every action the same probability, whatever it observes."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        labels: tuple[Cell, ...] | None,
    ) -> None:
        super().__init__(observation_space, action_space)
        self._declare(action_labels=labels)

    def at(self, view: View) -> Distribution:
        space = self.action_space
        if isinstance(space, spaces.Discrete):
            logits = np.zeros((len(view), int(space.n)))
            return Categorical(logits=logits, open_ended=self.action_labels is not None)
        sizes = np.broadcast_to(getattr(space, "nvec", 2), space.shape or ()).ravel()
        return Factored([Categorical(logits=np.zeros((len(view), size))) for size in sizes])

    def _state(self) -> dict[str, Any]:
        return {"labels": self.action_labels}

    def _fingerprinted(self) -> Any:
        return [self.action_labels, _spaces.to_state(self.action_space)]

    @classmethod
    def rebuild(cls, state: dict[str, Any], custom_objects: CustomObjects) -> Policy:
        labels = None if state["labels"] is None else tuple(state["labels"])
        return cls(state["observation_space"], state["action_space"], labels)


def exploring(policy: Policy, share: float) -> Policy:
    """Return the policy that acts at random in a share of its steps, and else as `policy` does.

    A rule that always takes one action shows nothing of the others, so nothing could be learnt or
    tested from its episodes. Each of k actions now has a probability of at least `share`/k.

    Args:
        policy: A policy with discrete actions, such as one from `from_function` or `from_sb3`.
        share: The chance of a random action at each step, in (0, 1].

    Examples:
        >>> import numpy as np, safe_rl as srl
        >>> rule = srl.from_function(lambda rows: [[1, 0]] * len(rows), labels=["a", "b"])
        >>> policy = srl.policies.exploring(rule, 0.2)
        >>> np.exp(policy.log_prob({"age": 40}, "b")).round(2).tolist()
        [0.1]
    """
    if not isinstance(policy, Policy):
        raise ValueError("exploring takes a policy; convert yours with from_function or from_sb3")
    if not 0 < _checks.finite("share", share) <= 1:
        raise ValueError(f"share is {share!r}; pass a number in (0, 1], such as 0.2")
    if not _spaces.choices(policy.action_space):
        raise ValueError("exploring goes with discrete actions; for a Box, use from_sb3(noise=...)")
    if policy.observation_space == Rows() and policy.action_labels is None:
        raise ValueError("exploring must know the actions; pass labels= to from_function")
    uniform: Policy = Uniform(policy.observation_space, policy.action_space, policy.action_labels)
    if policy.needs_masks:
        uniform = masked(uniform)
    return Mixture(policy, uniform, share)
