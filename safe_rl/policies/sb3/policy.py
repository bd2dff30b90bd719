"""A frozen SB3 network as a Policy. We read its parameters, then sample and score ourselves."""

import dataclasses
import threading
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import spaces

from safe_rl import _checks, _trees
from safe_rl.policies import heap
from safe_rl.policies.base import Policy
from safe_rl.policies.distributions import Categorical, Distribution, Factored
from safe_rl.policies.gaussian import Gaussian, centre_and_radius
from safe_rl.policies.point import Point
from safe_rl.policies.sb3 import inputs, maskable, outputs, standalone
from safe_rl.policies.sb3.network import Blueprint, is_maskable
from safe_rl.policies.view import View, blocks

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm

_FLOAT_BYTES = 4  # a network turns every input into float32
_FEW = 16  # rows, which are never cut into blocks
_LOCK = threading.Lock()  # every call of an SB3 network overwrites its one distribution object


class SB3Policy(Policy):
    """Built by `from_sb3`. With an `epsilon` or a `noise` of 0, it is SB3's deterministic one."""

    def __init__(
        self,
        blueprint: Blueprint,
        statistics: inputs.Statistics | None,
        frame_stack: int,
        epsilon: float | None,
        noise: float | None,
    ) -> None:
        self._declare(memory=_checks.count("frame_stack", frame_stack))
        space = inputs.unstacked(blueprint.observation_space, self.memory)
        super().__init__(space, blueprint.action_space)
        self._network = blueprint.build()
        self.blueprint = blueprint.sharing_weights_with(self._network)
        self._statistics = statistics
        self._shortcut = outputs.shortcut(self._network)
        self._lacks_statistics = statistics is None
        self._declare(needs_masks=is_maskable(blueprint.kind))
        self.epsilon = (
            None if epsilon is None else _checks.fraction("epsilon", epsilon, closed=True)
        )
        self.noise = None if noise is None else _checks.finite("noise", noise)
        self._declare(deterministic=0 in (self.epsilon, self.noise))
        self._check_randomness()

    def _check_randomness(self) -> None:
        network, actions = self._network, self.action_space
        is_box = isinstance(actions, spaces.Box)
        if self.epsilon is not None and (is_box or (self.epsilon and actions.shape)):
            raise ValueError("epsilon goes with Discrete actions; for a Box, pass noise=")
        if self.noise is not None and not (is_box and self.noise >= 0):
            raise ValueError(
                "noise goes with Box actions, and must be positive; otherwise pass epsilon="
            )
        if not outputs.is_stochastic(network) and self.epsilon is None and self.noise is None:
            remedy = "epsilon" if isinstance(actions, spaces.Discrete) else "noise"
            raise ValueError(
                f"a {type(network).__name__} is deterministic, so it gives no probabilities; "
                f"say how it is run with from_sb3(model, deterministic=True) or {remedy}=..., "
                f"which are --deterministic and --{remedy} on the command line"
            )

    @property
    def statistics(self) -> inputs.Statistics | None:
        """The frozen statistics by which it normalises observations, if it has any."""
        return self._statistics

    def with_weights(self, weights: dict[str, np.ndarray]) -> "SB3Policy":
        """The same kind of policy with other weights."""
        return self._rebuilt(dataclasses.replace(self.blueprint, weights=weights), self._statistics)

    def with_statistics(self, statistics: inputs.Statistics | None) -> "SB3Policy":
        """The same network behind other observation statistics."""
        return self._rebuilt(self.blueprint, statistics)

    def with_masks(self) -> "SB3Policy":
        """The network of MaskablePPO that acts as this one does, among the allowed actions."""
        return self._rebuilt(maskable.maskable(self.blueprint), self._statistics)

    def _rebuilt(self, blueprint: Blueprint, statistics: inputs.Statistics | None) -> "SB3Policy":
        """A policy with this one's options and marks."""
        policy = type(self)(blueprint, statistics, self.memory, self.epsilon, self.noise)
        return policy.derived_from(self)

    def to_sb3(self, *, device: str = "auto") -> "BaseAlgorithm":
        from safe_rl.policies.sb3.export import certified_model

        if self.memory > 1:
            raise ValueError("an SB3 model cannot stack frames itself; serve the policy's predict")
        if self.noise or (
            self.epsilon and not any(hasattr(self._network, n) for n in ("q_net", "quantile_net"))
        ):
            raise ValueError(
                "this kind of SB3 model cannot add epsilon or noise as the policy does; serve the "
                "policy's own predict, or export it to ONNX"
            )
        acting = standalone.Acting(
            deterministic=self.deterministic, epsilon=self.epsilon, needs_masks=self.needs_masks
        )
        return certified_model(self.blueprint, self._statistics, acting, device)

    def _prepared(self, view: View) -> Any:
        batch = inputs.prepare(view, self.observation_space, self._statistics, self.memory)
        for x in [batch] if isinstance(batch, np.ndarray) else _trees.leaves(batch):
            if x.dtype.kind == "f" and not np.isfinite(x).all():
                raise ValueError("an observation is NaN or infinite; fix the env or the log")
        return batch

    def inputs(self, view: View, network: Any) -> Any:
        """The tensors that such a network takes."""
        copied = _trees.map(np.array, self._prepared(view))  # torch may write to them
        heap.note_garbage(sum(x.size for x in _trees.leaves(copied)) * _FLOAT_BYTES)
        return network.obs_to_tensor(copied)[0]

    def outputs(self, view: View, network: Any = None, hidden: bool = False) -> list[np.ndarray]:
        """The parameters that the network gives, and with `hidden` its last hidden layer too."""
        if self._shortcut and network is None and not hidden and len(view) <= _FEW:
            batch = torch.from_numpy(self._prepared(view).astype(np.float32))
            return [tensor.numpy() for tensor in self._shortcut(batch)]
        network, pieces = self._network if network is None else network, []
        for rows in blocks(view.observations, self.memory) if len(view) > _FEW else [None]:
            with _LOCK, torch.no_grad():
                read = self._with_hidden if hidden else self._parameters
                found = read(view if rows is None else view[rows], network)
            pieces.append([tensor.cpu().numpy() for tensor in found])
        if len(pieces) == 1:
            return pieces[0]
        return [np.concatenate(parts) for parts in zip(*pieces, strict=True)]

    def _parameters(self, view: View, network: Any) -> list[torch.Tensor]:
        return outputs.parameters(network, self.inputs(view, network))

    def _with_hidden(self, view: View, network: Any) -> list[torch.Tensor]:
        seen: list[torch.Tensor] = []
        with outputs.last_layer(network).register_forward_pre_hook(lambda _, x: seen.append(x[0])):
            return [*self._parameters(view, network), seen[-1]]

    def at(self, view: View) -> Distribution:
        return self._distribution(self.outputs(view), view.masks)

    def with_hidden(self, view: View) -> tuple[Distribution, np.ndarray]:
        """The distribution, and the last hidden layer, from one pass."""
        *parameters, hidden = self.outputs(view, hidden=True)
        return self._distribution(parameters, view.masks), hidden

    def _distribution(self, parameters: list[np.ndarray], masks: Any) -> Distribution:
        space = self.action_space
        if isinstance(space, spaces.Box):
            return (self._point if self.deterministic else self._gaussian)(parameters, space)
        allowed = masks if self.needs_masks else None
        if allowed is not None:
            widths = [logits.shape[1] for logits in parameters]
            if allowed.shape[1] != sum(widths):
                raise ValueError(f"an action mask must have {sum(widths)} entries; check the masks")
            parts = np.split(allowed, np.cumsum(widths)[:-1], axis=1)
            parameters = [np.where(m, x, -np.inf) for m, x in zip(parts, parameters, strict=True)]
        if self.epsilon is None:
            choices = [Categorical(logits=logits) for logits in parameters]
        else:
            choices = [_greedy(values, self.epsilon) for values in parameters]
        return choices[0] if isinstance(space, spaces.Discrete) else Factored(choices)

    def _point(self, parameters: list[np.ndarray], space: spaces.Box) -> Point:
        """By SB3's own arithmetic, so that the actions are the same to the last bit."""
        network, actions = self._network, parameters[0].reshape(-1, *space.shape)
        if not network.squash_output:
            return Point(actions.clip(space.low, space.high).reshape(len(actions), -1))
        if len(parameters) == 2:  # a deterministic actor's output has been through tanh already
            actions = torch.from_numpy(actions).tanh().numpy()
        return Point(network.unscale_action(actions).reshape(len(actions), -1))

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
    def rebuild(cls, state: dict[str, Any], custom_objects: dict[str, Any]) -> Policy:
        blueprint = Blueprint.from_state(state["network"], custom_objects)
        return cls(blueprint, state["statistics"], *state["options"])


def _greedy(values: np.ndarray, epsilon: float) -> Categorical:
    """The best action, or with chance ε any that is allowed. A forbidden one has the value −∞."""
    best = np.arange(len(values)), values.argmax(axis=1)
    if not np.isfinite(values[best]).all():  # argmax finds a NaN too
        raise ValueError("the policy gives NaN, or allows no action; check its weights and masks")
    if not epsilon:
        log_probs = np.full(values.shape, -np.inf, order="F")
        log_probs[best] = 0
        return Categorical.normalised(log_probs)
    allowed = values > -np.inf
    probs = epsilon * allowed / allowed.sum(axis=1, keepdims=True)
    probs[best] += 1 - epsilon
    with np.errstate(divide="ignore"):
        return Categorical.normalised(np.asfortranarray(np.log(probs)))
