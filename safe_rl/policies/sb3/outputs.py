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

# SB3's own actor-critics, whose layers may be called directly. A subclass might act otherwise.
_STOCK_ACTOR_CRITICS = (ActorCriticPolicy, ActorCriticCnnPolicy, MultiInputActorCriticPolicy)
_ACTION_VALUE_HEADS = ("q_net", "quantile_net")  # of DQN and of QR-DQN
_HEADS = ("action_net", *_ACTION_VALUE_HEADS)


def is_stochastic(network: Any) -> bool:
    """Return whether a network has a distribution of its own."""
    return hasattr(network, "get_distribution") or _has_gaussian_actor(network)


def gives_action_values(network: Any) -> bool:
    """Return whether a network is like DQN's, and gives a value for each action."""
    return any(hasattr(network, name) for name in _ACTION_VALUE_HEADS)


def _has_gaussian_actor(network: Any) -> bool:
    """Return whether a network is like SAC's."""
    return hasattr(getattr(network, "actor", None), "get_action_dist_params")


def last_layer(network: Any) -> torch.nn.Linear:
    """Return the layer that gives the logits, the action values or the mean."""
    heads = (getattr(network, name) for name in _HEADS if hasattr(network, name))
    head = next(heads, None) or network.actor.mu
    return [layer for layer in head.modules() if isinstance(layer, torch.nn.Linear)][-1]


def actor_features(network: Any, observations: Any) -> torch.Tensor:
    """Return the features that an actor-critic's actor reads."""
    return BaseModel.extract_features(network, observations, network.pi_features_extractor)


def parameters(network: Any, observations: Any) -> list[torch.Tensor]:
    """Return what a network says of a batch of observations, as a list of tensors.

    For discrete actions the list holds the logits or the action values of each choice. For a Box it
    holds a Gaussian's mean and deviation, or only the action of a deterministic actor.
    """
    if original_network(type(network)) in _STOCK_ACTOR_CRITICS:
        return of_actor(network, actor_features(network, observations))
    if hasattr(network, "get_distribution"):
        return _of_distribution(network.get_distribution(observations))
    if _has_gaussian_actor(network):
        mean, log_std, latent = network.actor.get_action_dist_params(observations)
        if not latent:  # which only gSDE has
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
    return [network.actor(observations)]  # TD3 and DDPG


def shortcut(network: Any) -> Callable[[torch.Tensor], list[torch.Tensor]] | None:
    """Return a faster `parameters` for SB3's usual networks on a flat Box, and None for others.

    It does the same sums. On one observation, calling torch's modules costs more than the sums do.
    """
    space = network.observation_space
    if not (isinstance(space, spaces.Box) and len(space.shape) == 1):
        return None
    std = None
    if type(network) is DQNPolicy:
        owner: Any = network.q_net
        layers = [*owner.q_net]
    elif type(network) is TD3Policy:
        owner = network.actor
        layers = [*owner.mu]
    elif type(network) is ActorCriticPolicy and not _needs_distribution(network):
        owner = network
        layers = [*owner.mlp_extractor.policy_net, owner.action_net]
        if hasattr(network, "log_std"):
            std = network.log_std.exp()
    else:
        return None
    if type(owner.features_extractor) is not FlattenExtractor:
        return None
    return functools.partial(_run_layers, [_plain_function(layer) for layer in layers], std)


def _plain_function(layer: torch.nn.Module) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return what a layer computes, without the hooks and look-ups of calling a module."""
    if type(layer) is torch.nn.Linear:
        return functools.partial(torch.nn.functional.linear, weight=layer.weight, bias=layer.bias)
    return layer.forward


def _run_layers(layers: list[Any], std: torch.Tensor | None, x: torch.Tensor) -> list[torch.Tensor]:
    for layer in layers:
        x = layer(x)
    return [x] if std is None else [x, std.expand_as(x)]


def _needs_distribution(network: Any) -> bool:
    """Return whether an actor-critic's parameters can be had only from its distribution object."""
    return network.use_sde or not isinstance(network.action_space, spaces.Discrete | spaces.Box)


def of_actor(network: Any, features: torch.Tensor) -> list[torch.Tensor]:
    """Return the `parameters` of an actor-critic, from its features or from its LSTM's output."""
    latent = network.mlp_extractor.forward_actor(features)
    if _needs_distribution(network):
        # SB3 has no public way from the latent to the distribution.
        distribution = network._get_action_dist_from_latent(latent)  # noqa: SLF001
        return _of_distribution(distribution)
    # Building torch's distribution would cost more than the network does.
    outputs = network.action_net(latent)
    if isinstance(network.action_space, spaces.Discrete):
        return [outputs]
    return [outputs, network.log_std.exp().expand_as(outputs)]


def _of_distribution(wrapper: Any) -> list[torch.Tensor]:
    """Return the `parameters` of one of SB3's distributions, which wraps one or more of torch's."""
    found = getattr(wrapper, "distributions", None) or wrapper.distribution
    if isinstance(found, torch.distributions.Normal):
        return [found.loc, found.scale]
    if isinstance(found, torch.distributions.Bernoulli):  # each bit is a choice between two
        return [torch.stack([torch.zeros_like(bit), bit], dim=1) for bit in found.logits.unbind(1)]
    choices = found if isinstance(found, list) else [found]
    return [choice.logits for choice in choices]
