"""A frozen SB3 network as a `Policy`.

The network only gives the parameters of a distribution. Sampling and scoring are our own, so that
they are in float64, use the generator that is passed in, and agree with each other.
"""

import dataclasses
import threading
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
from gymnasium import spaces

from safe_rl import _checks, _spaces, _trees
from safe_rl._types import CustomObjects
from safe_rl.policies import heap
from safe_rl.policies.base import Policy
from safe_rl.policies.distributions import Categorical, Distribution, Factored
from safe_rl.policies.gaussian import Gaussian
from safe_rl.policies.point import PointMass
from safe_rl.policies.sb3 import export, inputs, maskable, outputs, standalone
from safe_rl.policies.sb3.network import Blueprint, is_maskable
from safe_rl.policies.view import FEWEST_BLOCK_ROWS, View, blocks

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm

_FLOAT_BYTES = 4  # a network turns every input into float32
_LOCK = threading.Lock()  # every call of an SB3 network overwrites its one distribution object


def _of_torch_module(name: str) -> property:
    """Return a property that refuses a method of SB3's own policies, and says where to find it."""

    def refuse(policy: object) -> NoReturn:
        raise AttributeError(
            f"a policy has no {name}, because it is frozen and no torch module; use "
            f"to_sb3().policy.{name}, which works on a copy"
        )

    return property(refuse)


class SB3Policy(Policy):
    """An `SB3Policy` is what `from_sb3` builds: a network, behind what its vector wrappers did.

    Args:
        blueprint: The network.
        statistics: Those of the `VecNormalize` that the network reads through, if it has one.
        frame_stack: How many of the latest observations the network reads.
        epsilon: As in `from_sb3`. With 0, the policy is SB3's deterministic one.
        noise: As in `from_sb3`. With 0, the policy is SB3's deterministic one.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        statistics: inputs.Statistics | None = None,
        frame_stack: int = 1,
        epsilon: float | None = None,
        noise: float | None = None,
    ) -> None:
        frame_stack = _checks.count("frame_stack", frame_stack)
        frame_space = inputs.unstacked(blueprint.observation_space, frame_stack)
        super().__init__(frame_space, blueprint.action_space)
        self._network = blueprint.build()
        self.blueprint = blueprint.sharing_weights_with(self._network)
        self._statistics = statistics
        self._lacks_statistics = statistics is None
        self._shortcut = outputs.shortcut(self._network)
        if epsilon is not None:
            epsilon = _checks.fraction("epsilon", epsilon, closed=True)
        if noise is not None:
            noise = _checks.finite("noise", noise)
        self.epsilon = epsilon
        self.noise = noise
        self._declare(
            memory=frame_stack,
            needs_masks=is_maskable(blueprint.kind),
            deterministic=epsilon == 0 or noise == 0,
        )
        self._check_randomness()

    def _check_randomness(self) -> None:
        """Refuse an `epsilon` or a `noise` that does not suit the network, or the lack of both."""
        actions = self.action_space
        is_box = isinstance(actions, spaces.Box)
        # An epsilon of 0 means greedy, which suits MultiDiscrete and MultiBinary actions too.
        if self.epsilon is not None and (is_box or (self.epsilon and actions.shape)):
            raise ValueError("epsilon goes with Discrete actions; for a Box, pass noise=")
        if self.noise is not None and not (is_box and self.noise >= 0):
            raise ValueError(
                "noise goes with Box actions, and must be positive; otherwise pass epsilon="
            )
        if not outputs.is_stochastic(self._network) and self.epsilon is None and self.noise is None:
            remedy = "epsilon" if isinstance(actions, spaces.Discrete) else "noise"
            raise ValueError(
                f"a {type(self._network).__name__} is deterministic, so it gives no probabilities; "
                f"say how it is run with from_sb3(model, deterministic=True) or {remedy}=..., "
                f"which are --deterministic and --{remedy} on the command line"
            )

    @property
    def statistics(self) -> inputs.Statistics | None:
        """The frozen statistics by which the policy normalises observations, if it has any."""
        return self._statistics

    # What scripts for SB3 expect of `model.policy`

    state_dict = _of_torch_module("state_dict")
    load_state_dict = _of_torch_module("load_state_dict")
    named_parameters = _of_torch_module("named_parameters")
    optimizer = _of_torch_module("optimizer")
    obs_to_tensor = _of_torch_module("obs_to_tensor")
    get_distribution = _of_torch_module("get_distribution")
    evaluate_actions = _of_torch_module("evaluate_actions")
    predict_values = _of_torch_module("predict_values")

    # Related policies

    def with_weights(self, weights: dict[str, np.ndarray]) -> "SB3Policy":
        """Return the same kind of policy with other weights."""
        return self._variant(dataclasses.replace(self.blueprint, weights=weights), self._statistics)

    def with_statistics(self, statistics: inputs.Statistics | None) -> "SB3Policy":
        """Return the same network behind other observation statistics."""
        return self._variant(self.blueprint, statistics)

    def with_masks(self) -> "SB3Policy":
        """Return the MaskablePPO network that acts as this one does, among the allowed actions."""
        return self._variant(maskable.maskable(self.blueprint), self._statistics)

    def _variant(self, blueprint: Blueprint, statistics: inputs.Statistics | None) -> "SB3Policy":
        """Return a new policy with this one's options and provenance."""
        policy = type(self)(
            blueprint, statistics, frame_stack=self.memory, epsilon=self.epsilon, noise=self.noise
        )
        return policy.derived_from(self)

    def to_sb3(
        self, *, device: str = "auto", algorithm: "type[BaseAlgorithm] | None" = None
    ) -> "BaseAlgorithm":
        if self.memory > 1:
            raise ValueError("an SB3 model cannot stack frames itself; serve the policy's predict")
        if self.noise or (self.epsilon and not outputs.gives_action_values(self._network)):
            raise ValueError(
                "this kind of SB3 model cannot add epsilon or noise as the policy does; serve the "
                "policy's own predict, or export it to ONNX"
            )
        acting = standalone.Acting(
            deterministic=self.deterministic, epsilon=self.epsilon, needs_masks=self.needs_masks
        )
        return export.certified_model(
            self.blueprint, self._statistics, acting, device=device, algorithm=algorithm
        )

    # From a view to the network's outputs

    def inputs(self, view: View, network: Any) -> Any:
        """Return a view as the tensors that `network`, which is of this policy's kind, takes."""
        copied = _trees.map(np.array, self._prepared(view))  # torch may write to them
        heap.note_garbage(sum(leaf.size for leaf in _trees.leaves(copied)) * _FLOAT_BYTES)
        tensors, _ = network.obs_to_tensor(copied)
        return tensors

    def outputs(self, view: View, network: Any = None, *, hidden: bool = False) -> list[np.ndarray]:
        """Return the parameters of the distribution, as `outputs.parameters` lists them.

        Args:
            network: Another network of this policy's kind, to read in place of its own.
            hidden: Whether to append the network's last hidden layer to the list.
        """
        is_one_block = len(view) <= FEWEST_BLOCK_ROWS
        if self._shortcut and network is None and not hidden and is_one_block:
            batch = torch.from_numpy(self._prepared(view).astype(np.float32))
            return [tensor.numpy() for tensor in self._shortcut(batch)]
        if network is None:
            network = self._network
        read = self._parameters_and_hidden if hidden else self._parameters
        if is_one_block:
            block_views = [view]
        else:
            block_views = [view[rows] for rows in blocks(view.observations, self.memory)]
        pieces = []
        for block_view in block_views:
            with _LOCK, torch.no_grad():
                tensors = read(block_view, network)
            pieces.append([tensor.cpu().numpy() for tensor in tensors])
        if len(pieces) == 1:
            return pieces[0]
        return [np.concatenate(parts) for parts in zip(*pieces, strict=True)]

    def _prepared(self, view: View) -> Any:
        """Return the observations normalised and stacked, as the network was trained on them."""
        batch = inputs.prepare(view, self.observation_space, self._statistics, self.memory)
        leaves = [batch] if isinstance(batch, np.ndarray) else _trees.leaves(batch)
        for leaf in leaves:
            if leaf.dtype.kind == "f" and not np.isfinite(leaf).all():
                raise ValueError("an observation is NaN or infinite; fix the env or the log")
        return batch

    def _parameters(self, view: View, network: Any) -> list[torch.Tensor]:
        return outputs.parameters(network, self.inputs(view, network))

    def _parameters_and_hidden(self, view: View, network: Any) -> list[torch.Tensor]:
        layer_inputs: list[torch.Tensor] = []

        def keep_input(layer: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
            layer_inputs.append(arguments[0])

        with outputs.last_layer(network).register_forward_pre_hook(keep_input):
            parameters = self._parameters(view, network)
        return [*parameters, layer_inputs[-1]]

    # From the network's outputs to a distribution

    def at(self, view: View) -> Distribution:
        return self._distribution(self.outputs(view), view.masks)

    def with_hidden(self, view: View) -> tuple[Distribution, np.ndarray]:
        """Return the distribution and the network's last hidden layer, from one pass."""
        *parameters, hidden = self.outputs(view, hidden=True)
        return self._distribution(parameters, view.masks), hidden

    def _distribution(self, parameters: list[np.ndarray], masks: Any) -> Distribution:
        space = self.action_space
        if isinstance(space, spaces.Box):
            if self.deterministic:
                return self._point_mass(parameters, space)
            return self._gaussian(parameters, space)
        if self.needs_masks and masks is not None:
            parameters = _without_forbidden(parameters, masks)
        if self.epsilon is None:
            choices = [Categorical(logits=logits) for logits in parameters]
        else:
            choices = [_epsilon_greedy(values, self.epsilon) for values in parameters]
        return choices[0] if isinstance(space, spaces.Discrete) else Factored(choices)

    def _point_mass(self, parameters: list[np.ndarray], space: spaces.Box) -> PointMass:
        """Return the deterministic action, by SB3's own arithmetic so that every bit agrees."""
        actions = parameters[0].reshape(-1, *space.shape)
        if self._network.squash_output:
            if _is_gaussian(parameters):
                actions = torch.from_numpy(actions).tanh().numpy()
            actions = self._network.unscale_action(actions)
        else:
            actions = actions.clip(space.low, space.high)
        return PointMass(actions.reshape(len(actions), -1))

    def _gaussian(self, parameters: list[np.ndarray], space: spaces.Box) -> Gaussian:
        """Return the network's own Gaussian, or `noise` around its deterministic action."""
        squash = bool(self._network.squash_output)
        if self.noise is None:
            mean, deviation = parameters
            return Gaussian(mean, np.log(deviation), space, squash=squash)
        centre, radius = _spaces.centre_and_radius(space)
        action = parameters[0].astype(float)
        if squash:
            if _is_gaussian(parameters):
                action = np.tanh(action)
            action = centre + radius * action
        action = np.clip(action, space.low.ravel(), space.high.ravel())
        return Gaussian(action, np.log(self.noise * radius), space)

    # The stored form

    def _state(self) -> dict[str, Any]:
        return {
            "network": self.blueprint.to_state(),
            "statistics": self._statistics,
            "options": [self.memory, self.epsilon, self.noise],
        }

    @classmethod
    def rebuild(cls, state: dict[str, Any], custom_objects: CustomObjects) -> Policy:
        blueprint = Blueprint.from_state(state["network"], custom_objects)
        frame_stack, epsilon, noise = state["options"]
        return cls(
            blueprint, state["statistics"], frame_stack=frame_stack, epsilon=epsilon, noise=noise
        )


def _is_gaussian(parameters: list[np.ndarray]) -> bool:
    """Return whether the outputs for a Box are a mean and a deviation, and not an action.

    Under `squash_output`, a mean has yet to go through tanh, and an action has been through it.
    """
    return len(parameters) == 2


def _without_forbidden(parameters: list[np.ndarray], masks: np.ndarray) -> list[np.ndarray]:
    """Return the logits of each choice, with −∞ for the options that the masks forbid."""
    widths = [logits.shape[1] for logits in parameters]
    if masks.shape[1] != sum(widths):
        raise ValueError(f"an action mask must have {sum(widths)} entries; check the masks")
    flags = np.split(masks, np.cumsum(widths)[:-1], axis=1)
    return [
        np.where(allowed, logits, -np.inf)
        for allowed, logits in zip(flags, parameters, strict=True)
    ]


def _epsilon_greedy(values: np.ndarray, epsilon: float) -> Categorical:
    """Return the best action, or with chance ε any allowed one. A forbidden one's value is −∞."""
    best = (np.arange(len(values)), values.argmax(axis=1))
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
