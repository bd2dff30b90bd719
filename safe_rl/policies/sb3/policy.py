"""A frozen SB3 network as a Policy. We read its parameters, then sample and score ourselves."""

import dataclasses
import threading
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import (
    ActorCriticCnnPolicy,
    ActorCriticPolicy,
    BaseModel,
    MultiInputActorCriticPolicy,
)

from safe_rl import _checks, _trees
from safe_rl.policies.base import Policy
from safe_rl.policies.distributions import Categorical, Distribution, Factored
from safe_rl.policies.gaussian import Gaussian, centre_and_radius
from safe_rl.policies.sb3 import inputs
from safe_rl.policies.sb3.network import Blueprint, is_ars
from safe_rl.policies.view import View, blocks

if TYPE_CHECKING:
    from stable_baselines3 import PPO

_PLAIN = (ActorCriticPolicy, ActorCriticCnnPolicy, MultiInputActorCriticPolicy)
_LOCK = threading.Lock()  # every call of an SB3 network overwrites its one distribution object


class SB3Policy(Policy):
    """Built by `from_sb3`."""

    def __init__(
        self,
        blueprint: Blueprint,
        statistics: inputs.Statistics | None,
        frame_stack: int,
        epsilon: float | None,
        noise: float | None,
    ) -> None:
        self.memory = _checks.count("frame_stack", frame_stack)
        space = inputs.unstacked(blueprint.observation_space, self.memory)
        super().__init__(space, blueprint.action_space)
        self.blueprint, self._statistics, self._network = blueprint, statistics, blueprint.build()
        self._lacks_statistics = statistics is None
        self.needs_masks = any("Maskable" in base.__name__ for base in blueprint.kind.__mro__)
        self.epsilon = (
            None if epsilon is None else _checks.fraction("epsilon", epsilon, closed=True)
        )
        self.noise = None if noise is None else _checks.finite("noise", noise)
        self._check_randomness()

    def _check_randomness(self) -> None:
        network, actions = self._network, self.action_space
        if self.epsilon is not None and not isinstance(actions, spaces.Discrete):
            raise ValueError("epsilon goes with Discrete actions; for a Box, pass noise=")
        if self.noise is not None and not (isinstance(actions, spaces.Box) and self.noise > 0):
            raise ValueError(
                "noise goes with Box actions, and must be positive for actions to have a density; "
                "pass a small one such as 0.01, or epsilon= for Discrete actions"
            )
        stochastic = hasattr(network, "get_distribution") or _has_gaussian_actor(network)
        if not stochastic and self.epsilon is None and self.noise is None:
            remedy = "epsilon" if isinstance(actions, spaces.Discrete) else "noise"
            raise ValueError(
                f"a {type(network).__name__} is deterministic, so it gives no probabilities; "
                f"say how it is run with from_sb3(model, {remedy}=...) or --{remedy}"
            )

    def with_weights(self, weights: dict[str, np.ndarray]) -> "SB3Policy":
        """The same kind of policy with other weights, and this one's marks."""
        blueprint = dataclasses.replace(self.blueprint, weights=weights)
        options = (self.memory, self.epsilon, self.noise)
        return SB3Policy(blueprint, self._statistics, *options)._standing_for(self)

    def to_sb3(self, *, device: str = "auto") -> "PPO":
        from safe_rl.policies.sb3.export import to_ppo

        if self.memory > 1 or self.epsilon is not None or self.noise is not None:
            raise ValueError(
                "an SB3 model cannot stack frames or add epsilon or noise as this policy does; "
                "serve the policy's own predict"
            )
        return to_ppo(self.blueprint, self._statistics, device)

    def inputs(self, view: View, network: Any) -> Any:
        """The tensors that such a network takes."""
        batch = inputs.prepare(view, self.observation_space, self._statistics, self.memory)
        if not all(np.isfinite(x).all() for x in _trees.leaves(batch) if x.dtype.kind == "f"):
            raise ValueError("an observation is NaN or infinite; fix the env or the log")
        return network.obs_to_tensor(_trees.map(np.array, batch))[0]  # torch may write to them

    def outputs(self, view: View, network: Any = None, hidden: bool = False) -> list[np.ndarray]:
        """The parameters that the network gives, and with `hidden` its last hidden layer too."""
        network, pieces = self._network if network is None else network, []
        for rows in blocks(view.observations, self.memory):
            batch = self.inputs(view[rows], network)
            with _LOCK, torch.no_grad():
                found = _read(network, batch, hidden)
            pieces.append([tensor.cpu().numpy() for tensor in found])
        return (
            pieces[0]
            if len(pieces) == 1
            else [np.concatenate(p) for p in zip(*pieces, strict=True)]
        )

    def at(self, view: View) -> Distribution:
        return self._distribution(self.outputs(view), view.masks)

    def with_hidden(self, view: View) -> tuple[Distribution, np.ndarray]:
        """The distribution, and the last hidden layer, from one pass."""
        *parameters, hidden = self.outputs(view, hidden=True)
        return self._distribution(parameters, view.masks), hidden

    def _distribution(self, parameters: list[np.ndarray], masks: Any) -> Distribution:
        space = self.action_space
        if isinstance(space, spaces.Box):
            return self._gaussian(parameters, space)
        allowed = masks if self.needs_masks else None
        if allowed is not None:
            widths = [logits.shape[1] for logits in parameters]
            if allowed.shape[1] != sum(widths):
                raise ValueError(f"an action mask must have {sum(widths)} entries; check the masks")
            parts = np.split(allowed, np.cumsum(widths)[:-1], axis=1)
            parameters = [np.where(m, x, -np.inf) for m, x in zip(parts, parameters, strict=True)]
        choices = [Categorical(logits=logits) for logits in parameters]
        if not isinstance(space, spaces.Discrete):
            return Factored(choices)
        if self.epsilon is None:
            return choices[0]
        allowed = np.ones(parameters[0].shape) if allowed is None else allowed
        probs = self.epsilon * allowed / allowed.sum(axis=1, keepdims=True)
        probs[np.arange(len(probs)), parameters[0].argmax(axis=1)] += 1 - self.epsilon
        with np.errstate(divide="ignore"):
            return Categorical.normalised(np.asfortranarray(np.log(probs)))

    def _gaussian(self, parameters: list[np.ndarray], space: spaces.Box) -> Gaussian:
        squash = bool(self._network.squash_output)
        if self.noise is None:
            mean, deviation = parameters
            return Gaussian(mean, np.log(deviation), space, squash=squash)
        centre, radius = centre_and_radius(space)
        action = parameters[0].astype(float)
        if squash:  # a deterministic actor's output has been through tanh already
            action = centre + radius * (np.tanh(action) if len(parameters) == 2 else action)
        action = np.clip(action, space.low.ravel(), space.high.ravel())
        return Gaussian(action, np.log(self.noise * radius), space)

    def _state(self) -> dict[str, Any]:
        return {
            "network": self.blueprint.to_state(),
            "statistics": self._statistics,
            "options": [self.memory, self.epsilon, self.noise],
        }

    @classmethod
    def _from_state(cls, state: dict[str, Any], custom_objects: dict[str, Any]) -> Policy:
        blueprint = Blueprint.from_state(state["network"], custom_objects)
        return cls(blueprint, state["statistics"], *state["options"])


def _has_gaussian_actor(network: Any) -> bool:
    return hasattr(getattr(network, "actor", None), "get_action_dist_params")


def _read(network: Any, observations: Any, hidden: bool) -> list[torch.Tensor]:
    if not hidden:
        return _parameters(network, observations)
    names = ("action_net", "q_net", "quantile_net")
    head = (
        next((getattr(network, n) for n in names if hasattr(network, n)), None) or network.actor.mu
    )
    last = [layer for layer in head.modules() if isinstance(layer, torch.nn.Linear)][-1]
    seen: list[torch.Tensor] = []
    with last.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0])):
        return [*_parameters(network, observations), seen[-1]]


def _parameters(network: Any, observations: Any) -> list[torch.Tensor]:
    """Logits or action values for each choice; a Gaussian's mean and deviation; or an action."""
    plain = type(network) in _PLAIN and not network.use_sde
    if plain and isinstance(network.action_space, spaces.Discrete | spaces.Box):
        # Building torch's distribution would cost more than the network does.
        features = BaseModel.extract_features(network, observations, network.pi_features_extractor)
        outputs = network.action_net(network.mlp_extractor.forward_actor(features))
        if isinstance(network.action_space, spaces.Discrete):
            return [outputs]
        return [outputs, network.log_std.exp().expand_as(outputs)]
    if hasattr(network, "get_distribution"):
        wrapper = network.get_distribution(observations)
        found = getattr(wrapper, "distributions", None) or wrapper.distribution
    elif _has_gaussian_actor(network):
        mean, log_std, latent = network.actor.get_action_dist_params(observations)
        found = network.actor.action_dist.proba_distribution(mean, log_std, **latent).distribution
    elif hasattr(network, "q_net"):
        return [network.q_net(observations)]
    elif hasattr(network, "quantile_net"):
        return [network.quantile_net(observations).mean(dim=1)]
    elif is_ars(type(network)):
        features = network.extract_features(observations, network.features_extractor)
        return [network.action_net(features)]
    else:
        return [network.actor(observations)]
    if isinstance(found, torch.distributions.Normal):
        return [found.loc, found.scale]
    if isinstance(found, torch.distributions.Bernoulli):
        return [torch.stack([torch.zeros_like(bit), bit], dim=1) for bit in found.logits.T]
    return [part.logits for part in (found if isinstance(found, list) else [found])]
