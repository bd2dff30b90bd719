"""From a network of PPO to the network of MaskablePPO that has the same weights."""

from types import ModuleType

import numpy as np
from gymnasium import spaces
from stable_baselines3 import PPO

from safe_rl.policies.sb3.network import Blueprint, is_maskable

# Arguments of PPO's networks that only concern Box actions, and that MaskablePPO's do not take.
_FOR_GAUSSIANS = ("use_sde", "log_std_init", "full_std", "use_expln", "squash_output")


def contrib() -> ModuleType:
    """Return the package sb3-contrib, which is optional."""
    try:
        import sb3_contrib
    except ImportError as error:
        raise ValueError(
            "a network keeps to action masks through sb3-contrib's MaskablePPO; "
            "run pip install 'daedalus-rl[contrib]'"
        ) from error
    return sb3_contrib


def maskable(blueprint: Blueprint) -> Blueprint:
    """Return the network that acts as `blueprint`'s does, given that the action is allowed."""
    if is_maskable(blueprint.kind):
        return blueprint
    names = {kind: name for name, kind in PPO.policy_aliases.items()}
    if blueprint.kind not in names:
        raise ValueError(
            f"the actions have masks, which a {blueprint.kind.__name__} cannot keep to; derive "
            "that class from sb3-contrib's MaskableActorCriticPolicy"
        )
    weights = dict(blueprint.weights)
    if isinstance(blueprint.action_space, spaces.MultiBinary):
        for name in ("action_net.weight", "action_net.bias"):
            weights[name] = _two_logits_per_bit(weights[name])
    return Blueprint(
        kind=contrib().MaskablePPO.policy_aliases[names[blueprint.kind]],
        kwargs={key: value for key, value in blueprint.kwargs.items() if key not in _FOR_GAUSSIANS},
        observation_space=blueprint.observation_space,
        action_space=blueprint.action_space,
        weights=weights,
    )


def _two_logits_per_bit(rows: np.ndarray) -> np.ndarray:
    """Return an output layer's rows with a row of zeros before each.

    PPO has one logit for each bit, that of its being 1. MaskablePPO also has one for its being 0.
    """
    doubled = np.zeros((2 * len(rows), *rows.shape[1:]), rows.dtype)
    doubled[1::2] = rows
    return doubled
