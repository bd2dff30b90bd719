"""An SB3 policy network as plain data: class names, JSON arguments, spaces and arrays."""

import importlib
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy

from safe_rl import _spaces, _trees
from safe_rl.policies.sb3 import standalone

# A file may name a class from these packages alone. Any other comes through `custom_objects`.
_TRUSTED_MODULES = ("torch.nn.", "stable_baselines3.", "sb3_contrib.")
# Arguments of a network that play no part in acting.
_TRAINING_ONLY = ("optimizer_class", "optimizer_kwargs", "device")
# How the names of the weights that play no part in acting start.
_UNUSED = ("critic", "actor_target", "q_net_target", "quantile_net_target")
# Second names of a shared features extractor, which older versions of SB3 did not save.
_ALIASES = ("pi_features_extractor.", "vf_features_extractor.")


@dataclass(frozen=True)
class Blueprint:
    """A `Blueprint` holds all that it takes to rebuild a network.

    Attributes:
        kind: The network's class, which SB3 calls the policy class.
        kwargs: The arguments of that class, which SB3 calls `policy_kwargs`.
        observation_space: What the network reads, after any stacking and transposing.
        action_space: The env's actions.
        weights: The network's state dict, without the critics and targets of an off-policy model.
    """

    kind: type
    kwargs: dict[str, Any]
    observation_space: spaces.Space
    action_space: spaces.Space
    weights: dict[str, np.ndarray]

    @classmethod
    def of(cls, attributes: dict[str, Any], state_dict: dict[str, torch.Tensor]) -> "Blueprint":
        """Return the blueprint for a live or saved model's attributes and its network's weights."""
        kind = standalone.original_network(attributes["policy_class"])
        given = attributes.get("policy_kwargs") or {}
        kwargs = {key: value for key, value in given.items() if key not in _TRAINING_ONLY}
        if "sde_net_arch" in kwargs and kwargs["sde_net_arch"] is None:  # gone from SB3 since
            del kwargs["sde_net_arch"]
        if issubclass(kind, ActorCriticPolicy):
            kwargs["use_sde"] = bool(attributes.get("use_sde"))
        weights = {
            name: tensor.detach().cpu().numpy().copy()
            for name, tensor in state_dict.items()
            if not name.startswith(_UNUSED)
        }
        observation_space = _plain_copy(attributes["observation_space"])
        action_space = _plain_copy(attributes["action_space"])
        _spaces.check_action_space(action_space)
        return cls(
            kind=kind,
            kwargs=kwargs,
            observation_space=observation_space,
            action_space=action_space,
            weights=weights,
        )

    def build(self) -> Any:
        """Return a new network on the CPU, in evaluation mode. Global generators are left alone."""
        # Every network but ARS's builds an optimiser, and so takes a schedule of learning rates.
        schedule = [] if is_ars(self.kind) else [lambda _: 0.0]
        try:
            with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
                network = self.kind(
                    self.observation_space, self.action_space, *schedule, **self.kwargs
                )
                tensors = {name: torch.as_tensor(array) for name, array in self.weights.items()}
            missing, unexpected = network.load_state_dict(tensors, strict=False)
        except (TypeError, RuntimeError, AssertionError) as error:
            raise self._misfit(str(error)) from error
        needed = [name for name in missing if not name.startswith(_UNUSED + _ALIASES)]
        unmatched = unexpected + needed
        if unmatched:
            raise self._misfit(f"its layer {unmatched[0]} does not match")
        network.set_training_mode(False)
        return network.requires_grad_(False)

    def sharing_weights_with(self, network: Any) -> "Blueprint":
        """Return an equal blueprint, whose arrays share the memory of a network from `build`.

        SB3 lists a shared features extractor under three names, so a policy for images would
        otherwise hold its weights four times.
        """
        tensors = network.state_dict()
        views: dict[int, np.ndarray] = {}
        weights = {}
        for name, array in self.weights.items():
            view = views.setdefault(tensors[name].data_ptr(), tensors[name].numpy())
            is_equal = view.dtype == array.dtype and np.array_equal(view, array)
            weights[name] = _trees.frozen(view) if is_equal else array
        return replace(self, weights=weights)

    def _misfit(self, cause: str) -> ValueError:
        return ValueError(
            f"cannot rebuild the {self.kind.__name__} ({_spaces.one_line(cause):.200}); "
            "save it again with this version of SB3, or pass the classes that it was built with"
        )

    def to_state(self) -> dict[str, Any]:
        """Return the blueprint as plain values and arrays. Classes are stored by name only."""
        return {
            "kind": _encode(self.kind, ""),
            "kwargs": _encode(self.kwargs, ""),
            "spaces": [
                _spaces.to_state(self.observation_space),
                _spaces.to_state(self.action_space),
            ],
            "weights": dict(sorted(self.weights.items())),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], custom_objects: dict[str, Any]) -> "Blueprint":
        """Return the blueprint that `to_state` described."""
        observation_space, action_space = map(_spaces.from_state, state["spaces"])
        return cls(
            kind=_decode(state["kind"], custom_objects),
            kwargs=_decode(state["kwargs"], custom_objects),
            observation_space=observation_space,
            action_space=action_space,
            weights=state["weights"],
        )


def is_recurrent(kind: type) -> bool:
    """Return whether a class is one of RecurrentPPO's networks."""
    return _descends_from(kind, "RecurrentActorCriticPolicy")


def is_maskable(kind: type) -> bool:
    """Return whether a class is one of MaskablePPO's networks."""
    return _descends_from(kind, "MaskableActorCriticPolicy")


def is_ars(kind: type) -> bool:
    """Return whether a class is one of ARS's networks, which have no optimiser and no actor."""
    return _descends_from(kind, "ARSPolicy")


def _descends_from(kind: type, name: str) -> bool:
    """Look for an ancestor by name, since sb3-contrib may not be installed."""
    return any(base.__name__ == name for base in kind.__mro__)


def _plain_copy(space: spaces.Space) -> spaces.Space:
    """Return a space as it will be after saving and loading, without whatever else it held."""
    return _spaces.from_state(_spaces.to_state(space))


def _encode(value: Any, key: str) -> Any:
    """Return a value fit for JSON. A class goes by its name, and any other object by its `key`."""
    if isinstance(value, dict):
        return {name: _encode(value[name], name) for name in sorted(value)}
    if isinstance(value, list | tuple):
        return [_encode(item, key) for item in value]
    if isinstance(value, type):
        return {"$name": value.__name__, "$module": value.__module__}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str | np.ndarray):
        return value
    return {"$name": key, "$module": ""}


def _decode(value: Any, custom_objects: dict[str, Any]) -> Any:
    """Return the value that `_encode` described, with its classes and objects looked up."""
    if isinstance(value, list):
        return [_decode(item, custom_objects) for item in value]
    if not isinstance(value, dict):
        return value
    if "$name" not in value:
        return {key: _decode(item, custom_objects) for key, item in value.items()}
    name = value["$name"]
    module = value["$module"]
    if name in custom_objects:
        return custom_objects[name]
    if module.startswith(_TRUSTED_MODULES):
        try:
            found = getattr(importlib.import_module(module), name, None)
        except ModuleNotFoundError as error:
            raise ValueError(f"the network needs {error.name}; install that package") from error
        if isinstance(found, type) and issubclass(found, torch.nn.Module):
            return found
    raise ValueError(f"the network uses your own {name}; pass custom_objects={{{name!r}: ...}}")
