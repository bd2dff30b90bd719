"""From a frozen network back to a Stable-Baselines3 model."""

import sys
import warnings
from typing import Any

import gymnasium as gym
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from safe_rl import _spaces
from safe_rl.policies.sb3 import maskable, standalone
from safe_rl.policies.sb3.inputs import Statistics
from safe_rl.policies.sb3.network import Blueprint, is_ars, is_maskable

_ALGORITHMS = (
    "PPO",
    "DQN",
    "SAC",
    "TD3",
    "ARS",
    "CrossQ",
    "MaskablePPO",
    "QRDQN",
    "RecurrentPPO",
    "TQC",
)


class _Spaces(gym.Env):
    """Shows a model the spaces, so that it checks them and transposes images as it always does."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.observation_space = observation_space
        self.action_space = action_space


def _new_model(
    algorithm: Any, kind: Any, env: _Spaces, policy_kwargs: dict[str, Any], options: dict[str, Any]
) -> Any:
    """A model with no env. Its weights are drawn from torch's global generator."""
    policy_kwargs = dict(policy_kwargs)
    if policy_kwargs.pop("use_sde", False):
        options = options | {"use_sde": True}
    with warnings.catch_warnings(action="ignore"):
        model = algorithm(kind, env, policy_kwargs=policy_kwargs, **options)
    model.env = None
    return model


def new_ppo(
    kind: Any,
    observation_space: spaces.Space,
    action_space: spaces.Space,
    policy_kwargs: dict[str, Any],
    **options: Any,
) -> PPO:
    """A PPO with no env, or a MaskablePPO if `kind` is one of its networks."""
    keeps_to_masks = isinstance(kind, type) and is_maskable(kind)
    algorithm = maskable.contrib().MaskablePPO if keeps_to_masks else PPO
    env = _Spaces(observation_space, action_space)
    try:
        return _new_model(algorithm, kind, env, policy_kwargs, options)
    except (AssertionError, NotImplementedError, ValueError, TypeError, RuntimeError) as error:
        raise ValueError(
            f"PPO cannot build {getattr(kind, '__name__', kind)} for the observation space "
            f"{_spaces.one_line(observation_space)} and the action space "
            f"{_spaces.one_line(action_space)}: {_spaces.one_line(str(error)):.300}"
        ) from error


def to_model(
    blueprint: Blueprint, statistics: Statistics | None, acting: standalone.Acting, device: str
) -> BaseAlgorithm:
    """A model with this network, which takes raw observations and acts only as `acting` says."""
    algorithm = _algorithm(blueprint.kind)
    policy_kwargs = dict(blueprint.kwargs)
    if statistics is not None:
        if not _takes_normalising(blueprint):
            raise ValueError(
                f"observation statistics cannot go in front of this {blueprint.kind.__name__}'s "
                "features extractor; serve the policy's own predict, or export it to ONNX"
            )
        policy_kwargs["features_extractor_class"] = standalone.normalising(statistics)
    options: dict[str, Any] = {"device": device}
    if issubclass(algorithm, OffPolicyAlgorithm):
        options["buffer_size"] = 1
    kind = standalone.acting_as_certified(blueprint.kind, acting)
    env = _Spaces(blueprint.observation_space, blueprint.action_space)
    with torch.random.fork_rng(devices=[]):
        model = _new_model(algorithm, kind, env, policy_kwargs, options)
    weights = {name: torch.tensor(array) for name, array in blueprint.weights.items()}
    model.policy.load_state_dict(weights, strict=False)
    model.policy.set_training_mode(False)
    if hasattr(model, "exploration_rate"):
        model.exploration_rate = 0.0  # its network tosses the coins, one for each observation
    return model


def _takes_normalising(blueprint: Blueprint) -> bool:
    """Whether the network only flattens its observations, so that its extractor can be replaced."""
    names = {*blueprint.kwargs, *blueprint.weights} - {"share_features_extractor"}
    return not is_ars(blueprint.kind) and not any("features_extractor" in name for name in names)


def _algorithm(kind: type) -> Any:
    """The algorithm whose own network is the nearest ancestor of `kind`."""
    libraries = [stable_baselines3, sys.modules.get("sb3_contrib")]  # loaded, if `kind` is of it
    known = [
        getattr(library, n) for n in _ALGORITHMS for library in libraries if hasattr(library, n)
    ]
    for ancestor in kind.__mro__:
        for algorithm in known:
            if ancestor in algorithm.policy_aliases.values():
                return algorithm
    raise ValueError(f"no SB3 algorithm has a {kind.__name__}; serve the policy's own predict")
