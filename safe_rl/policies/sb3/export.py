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
from stable_baselines3.common.preprocessing import get_flattened_obs_dim
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from safe_rl import _spaces
from safe_rl.policies.sb3.inputs import Statistics
from safe_rl.policies.sb3.network import Blueprint, is_ars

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
        self.observation_space, self.action_space = observation_space, action_space


def new_ppo(
    kind: Any, both: tuple[spaces.Space, spaces.Space], kwargs: dict[str, Any], **options: Any
) -> PPO:
    """A PPO with no env. Its weights are drawn from torch's global generator."""
    kwargs = dict(kwargs)
    use_sde = kwargs.pop("use_sde", False)
    try:
        with warnings.catch_warnings(action="ignore"):
            model = PPO(kind, _Spaces(*both), policy_kwargs=kwargs, use_sde=use_sde, **options)
    except (AssertionError, NotImplementedError, ValueError, TypeError, RuntimeError) as error:
        observations, actions = map(_spaces.one_line, both)
        raise ValueError(
            f"PPO cannot build {getattr(kind, '__name__', kind)} for the observation space "
            f"{observations} and the action space {actions}: {_spaces.one_line(str(error)):.300}"
        ) from error
    model.env = None
    return model


def to_model(
    blueprint: Blueprint, statistics: Statistics | None, epsilon: float | None, device: str
) -> BaseAlgorithm:
    """A model whose network is this one, and which takes raw observations."""
    algorithm, kwargs = _algorithm(blueprint.kind), dict(blueprint.kwargs)
    if statistics is not None:
        if is_ars(blueprint.kind) or any(
            "features_extractor" in k
            for k in (*kwargs, *blueprint.weights)
            if k != "share_features_extractor"
        ):
            raise ValueError(
                f"observation statistics cannot go in front of this {blueprint.kind.__name__}'s "
                "features extractor; serve the policy's own predict, or export it to ONNX"
            )
        kwargs["features_extractor_class"] = _normalising(statistics)
    options = {"use_sde": True} if kwargs.pop("use_sde", False) else {}
    if options:
        warnings.warn(
            "SB3 holds gSDE noise across steps, and a policy that samples draws it afresh; "
            "reset the network's noise before each predict that is not deterministic",
            stacklevel=3,
        )
    env = _Spaces(blueprint.observation_space, blueprint.action_space)
    small = {"buffer_size": 1} if issubclass(algorithm, OffPolicyAlgorithm) else {}
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        model = algorithm(
            blueprint.kind, env, policy_kwargs=kwargs, device=device, **options, **small
        )
    model.env = None
    weights = {name: torch.tensor(array) for name, array in blueprint.weights.items()}
    model.policy.load_state_dict(weights, strict=False)
    model.policy.set_training_mode(False)
    if hasattr(model, "exploration_rate"):
        model.exploration_rate = epsilon
    return model


def _algorithm(kind: type) -> Any:
    """The one whose own network is the nearest ancestor of `kind`."""
    libraries = [stable_baselines3, sys.modules.get("sb3_contrib")]  # loaded, if `kind` is of it
    known = [
        getattr(library, n) for n in _ALGORITHMS for library in libraries if hasattr(library, n)
    ]
    for ancestor in kind.__mro__:
        for algorithm in known:
            if ancestor in algorithm.policy_aliases.values():
                return algorithm
    raise ValueError(f"no SB3 algorithm has a {kind.__name__}; serve the policy's own predict")


def _normalising(statistics: Statistics) -> type:
    """A local class, which SB3 saves whole, so that the model loads without this package."""
    clip = statistics["clip"]
    moments = {
        key: [x.ravel().tolist() for x in pair] for key, pair in statistics["moments"].items()
    }

    class Normalising(BaseFeaturesExtractor):
        def __init__(self, space: spaces.Space) -> None:
            super().__init__(space, get_flattened_obs_dim(space))
            self.keys = list(getattr(space, "spaces", [""]))

        def forward(self, observations: Any) -> torch.Tensor:
            parts = []
            for key in self.keys:
                x = (observations[key] if key else observations).flatten(1)
                if key in moments:
                    mean, deviation = x.new_tensor(moments[key])
                    x = ((x - mean) / deviation).clamp(-clip, clip)
                parts.append(x)
            return torch.cat(parts, dim=1)

    return Normalising
