"""From a frozen network back to a Stable-Baselines3 model."""

import warnings
from typing import Any

import gymnasium as gym
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import get_flattened_obs_dim
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from safe_rl import _spaces
from safe_rl.policies.sb3.inputs import Statistics
from safe_rl.policies.sb3.network import Blueprint


class _Spaces(gym.Env):
    """Shows PPO the spaces, so that it checks them and transposes images as it always does."""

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


def to_ppo(blueprint: Blueprint, statistics: Statistics | None, device: str) -> PPO:
    """A PPO whose network is this one, and which takes raw observations."""
    if not issubclass(blueprint.kind, ActorCriticPolicy):
        raise ValueError(
            f"a {blueprint.kind.__name__} is not one of PPO's networks; keep the model that it "
            "came from, or serve the policy's own predict"
        )
    both, kwargs = (blueprint.observation_space, blueprint.action_space), blueprint.kwargs
    if statistics is not None:
        if any("features_extractor" in key for key in (*kwargs, *blueprint.weights)):
            raise ValueError(
                "observation statistics cannot be put in front of this network's own features "
                "extractor; serve the policy's own predict"
            )
        kwargs = kwargs | {"features_extractor_class": _normalising(statistics)}
    if kwargs.get("use_sde"):
        warnings.warn(
            "SB3 holds gSDE noise across steps, and the certified policy draws it afresh; "
            "call model.policy.reset_noise(n) before each predict on n observations",
            stacklevel=3,
        )
    with torch.random.fork_rng(devices=[]):
        model = new_ppo(blueprint.kind, both, kwargs, device=device)
    weights = {name: torch.tensor(array) for name, array in blueprint.weights.items()}
    model.policy.load_state_dict(weights, strict=False)
    model.policy.set_training_mode(False)
    return model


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
