"""Reading the parameters of a distribution over actions off each kind of SB3 network."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import (
    ActorCriticCnnPolicy,
    ActorCriticPolicy,
    BaseModel,
    MultiInputActorCriticPolicy,
)
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.td3.policies import TD3Policy

from safe_rl.policies.sb3.network import is_ars
from safe_rl.policies.sb3.standalone import original_network

_PLAIN = (ActorCriticPolicy, ActorCriticCnnPolicy, MultiInputActorCriticPolicy)
_HEADS = ("action_net", "q_net", "quantile_net")


def is_stochastic(network: Any) -> bool:
    """Whether it has a distribution of its own."""
    return hasattr(network, "get_distribution") or _has_gaussian_actor(network)


def _has_gaussian_actor(network: Any) -> bool:
    return hasattr(getattr(network, "actor", None), "get_action_dist_params")


def last_layer(network: Any) -> torch.nn.Linear:
    """The layer that gives the logits, the action values or the mean."""
    heads = (getattr(network, name) for name in _HEADS if hasattr(network, name))
    head = next(heads, None) or network.actor.mu
    return [layer for layer in head.modules() if isinstance(layer, torch.nn.Linear)][-1]


def actor_features(network: Any, observations: Any) -> torch.Tensor:
    """What an actor-critic's actor reads."""
    return BaseModel.extract_features(network, observations, network.pi_features_extractor)


def parameters(network: Any, observations: Any) -> list[torch.Tensor]:
    """Logits or action values for each choice; a Gaussian's mean and deviation; or an action."""
    if original_network(type(network)) in _PLAIN:
        return of_actor(network, actor_features(network, observations))
    if hasattr(network, "get_distribution"):
        return _of_distribution(network.get_distribution(observations))
    if _has_gaussian_actor(network):
        mean, log_std, latent = network.actor.get_action_dist_params(observations)
        if not latent:
            return [mean, log_std.exp()]
        return _of_distribution(
            network.actor.action_dist.proba_distribution(mean, log_std, **latent)
        )
    if hasattr(network, "q_net"):
        return [network.q_net(observations)]
    if hasattr(network, "quantile_net"):
        return [network.quantile_net(observations).mean(dim=1)]
    if is_ars(type(network)):
        features = network.extract_features(observations, network.features_extractor)
        return [network.action_net(features)]
    return [network.actor(observations)]


def shortcut(network: Any) -> Callable[[torch.Tensor], list[torch.Tensor]] | None:
    """`parameters` for SB3's usual networks on a flat Box, if this is one.

    It does the same sums. On one observation, calling torch's modules costs more than those do.
    """
    space, kind, std = network.observation_space, type(network), []
    if not (isinstance(space, spaces.Box) and len(space.shape) == 1):
        return None
    if kind is DQNPolicy:
        owner, layers = network.q_net, [*network.q_net.q_net]
    elif kind is TD3Policy:
        owner, layers = network.actor, [*network.actor.mu]
    elif kind is ActorCriticPolicy and not _needs_distribution(network):
        owner, layers = network, [*network.mlp_extractor.policy_net, network.action_net]
        std = [network.log_std.exp()] if hasattr(network, "log_std") else []
    else:
        return None
    if type(owner.features_extractor) is not FlattenExtractor:
        return None
    steps = [
        functools.partial(torch.nn.functional.linear, weight=x.weight, bias=x.bias)
        if type(x) is torch.nn.Linear
        else x.forward
        for x in layers
    ]
    return functools.partial(_through, steps, std)


def _through(steps: list[Any], std: list[torch.Tensor], x: torch.Tensor) -> list[torch.Tensor]:
    for step in steps:
        x = step(x)
    return [x, *(deviation.expand_as(x) for deviation in std)]


def _needs_distribution(network: Any) -> bool:
    return network.use_sde or not isinstance(network.action_space, spaces.Discrete | spaces.Box)


def of_actor(network: Any, features: torch.Tensor) -> list[torch.Tensor]:
    """`parameters` of an actor-critic, from its features or from its LSTM's output."""
    latent = network.mlp_extractor.forward_actor(features)
    if _needs_distribution(network):
        return _of_distribution(network._get_action_dist_from_latent(latent))
    # Building torch's distribution would cost more than the network does.
    outputs = network.action_net(latent)
    if isinstance(network.action_space, spaces.Discrete):
        return [outputs]
    return [outputs, network.log_std.exp().expand_as(outputs)]


def _of_distribution(wrapper: Any) -> list[torch.Tensor]:
    found = getattr(wrapper, "distributions", None) or wrapper.distribution
    if isinstance(found, torch.distributions.Normal):
        return [found.loc, found.scale]
    if isinstance(found, torch.distributions.Bernoulli):
        return [torch.stack([torch.zeros_like(bit), bit], dim=1) for bit in found.logits.unbind(1)]
    return [part.logits for part in (found if isinstance(found, list) else [found])]
