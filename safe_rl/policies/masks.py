"""Keeping a policy to the actions that are allowed."""

from typing import TYPE_CHECKING, Any, Self

import numpy as np

from safe_rl import _spaces
from safe_rl._types import CustomObjects
from safe_rl.policies.adjusted import AdjustedPolicy
from safe_rl.policies.base import Policy
from safe_rl.policies.distributions import Distribution, Movable, movable
from safe_rl.policies.mixture import Mixture, components, merged, mix
from safe_rl.policies.network import Neighbourhood
from safe_rl.policies.parametric import Parametric
from safe_rl.policies.view import View

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm


class Masked(Parametric):
    """A `Masked` policy acts as `original` does, given that the action is allowed.

    `masked` builds it. A search can move it if the search can move `original`.
    """

    original: Any

    def __init__(self, original: Policy) -> None:
        super().__init__(original.observation_space, original.action_space)
        self.original = original.frozen()
        self.layers = getattr(original, "layers", ())
        self._inherit_from(original)
        self._declare(needs_masks=True)

    def at(self, view: View) -> Distribution:
        return _restricted(self.original.at(view), view)

    def neighbourhood(self, view: View) -> Neighbourhood:
        unmasked = self.original.neighbourhood(view)
        return Neighbourhood(_restricted(unmasked.base, view), unmasked.inputs, unmasked.layers)

    def moved(self, step: np.ndarray) -> Self:
        return type(self)(self.original.moved(step)).derived_from(self)

    def to_sb3(
        self, *, device: str = "auto", algorithm: "type[BaseAlgorithm] | None" = None
    ) -> "BaseAlgorithm":
        is_network = hasattr(self.original, "with_masks")
        if not is_network or self.original.epsilon is not None:
            return super().to_sb3(device=device)  # which refuses
        return self.original.with_masks().to_sb3(device=device, algorithm=algorithm)

    def _state(self) -> dict[str, Any]:
        return {"original": self.original.to_state()}

    def _fingerprinted(self) -> Any:
        return [self.original.fingerprint]

    @classmethod
    def rebuild(cls, state: dict[str, Any], custom_objects: CustomObjects) -> Policy:
        return cls(state["original"])


def _restricted(distribution: Distribution, view: View) -> Movable:
    if view.masks is None:
        raise ValueError("this policy keeps to action masks; pass action_masks=")
    return movable(distribution).restricted(view.masks)


def masked(policy: Policy) -> Policy:
    """Return the policy that acts as `policy` does, given that the action is allowed.

    The result is a new policy, so it needs its own test. It must be given `action_masks` whenever
    it acts. Where `policy` takes none of the allowed actions, the result is uniform over them. Each
    component of a mixture is restricted apart, and keeps its share.

    Args:
        policy: A policy with Discrete, MultiDiscrete or MultiBinary actions.

    Examples:
        >>> import numpy as np, safe_rl as srl
        >>> policy = srl.policies.masked(srl.TabularPolicy.from_probs([[0.1, 0.3, 0.6]]))
        >>> np.exp(policy.log_prob(0, 1, action_masks=[True, True, False])).round(2).tolist()
        [0.75]
    """
    if not isinstance(policy, Policy):
        raise ValueError("masked takes a policy; convert an SB3 model with from_sb3")
    if not _spaces.choices(policy.action_space):
        raise ValueError("action masks go with discrete actions, and this policy's are a Box")
    if _keeps_to_masks(policy):
        return policy
    parts = [
        (part if _keeps_to_masks(part) else Masked(part), share)
        for part, share in components(policy)
    ]
    return mix(merged(parts)).derived_from(policy)


def _keeps_to_masks(policy: Policy) -> bool:
    """Return whether a policy is known never to take a forbidden action."""
    if policy.traits.is_custom:  # it may ask for masks, and yet ignore them
        return False
    if isinstance(policy, Mixture):
        return _keeps_to_masks(policy.base) and _keeps_to_masks(policy.other)
    if isinstance(policy, AdjustedPolicy):
        return _keeps_to_masks(policy.original)
    return policy.needs_masks
