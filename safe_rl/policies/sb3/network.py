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

_ALLOWED = ("torch.nn.", "stable_baselines3.", "sb3_contrib.")
_TRAINING_ONLY = ("optimizer_class", "optimizer_kwargs", "device")
# Weights that play no part in acting, and aliases that older versions of SB3 did not save.
_UNUSED = ("critic", "actor_target", "q_net_target", "quantile_net_target")
_ALIASES = ("pi_features_extractor.", "vf_features_extractor.")


@dataclass(frozen=True)
class Blueprint:
    """All that it takes to rebuild a network."""

    kind: type
    kwargs: dict[str, Any]
    observation_space: spaces.Space
    action_space: spaces.Space
    weights: dict[str, np.ndarray]

    @classmethod
    def of(cls, attributes: dict[str, Any], state_dict: dict[str, torch.Tensor]) -> "Blueprint":
        """From a model's attributes, live or saved, and its policy's weights."""
        kind = standalone.original_network(attributes["policy_class"])
        given = attributes.get("policy_kwargs") or {}
        kwargs = {key: value for key, value in given.items() if key not in _TRAINING_ONLY}
        if kwargs.get("sde_net_arch", 0) is None:
            del kwargs["sde_net_arch"]
        if issubclass(kind, ActorCriticPolicy):
            kwargs["use_sde"] = bool(attributes.get("use_sde"))
        weights = {
            name: tensor.detach().cpu().numpy().copy()
            for name, tensor in state_dict.items()
            if not name.startswith(_UNUSED)
        }
        both = (attributes["observation_space"], attributes["action_space"])
        observations, actions = (_spaces.from_state(_spaces.to_state(space)) for space in both)
        _spaces.check_action_space(actions)
        return cls(kind, kwargs, observations, actions, weights)

    def build(self) -> Any:
        """A new network on the CPU, in evaluation mode. Global generators are left as they were."""
        both, weights = (self.observation_space, self.action_space), self.weights
        schedule = [] if is_ars(self.kind) else [lambda _: 0.0]
        try:
            with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                network = self.kind(*both, *schedule, **self.kwargs)
                tensors = {name: torch.as_tensor(array) for name, array in weights.items()}
            missing, unexpected = network.load_state_dict(tensors, strict=False)
        except (TypeError, RuntimeError, AssertionError) as error:
            raise self._misfit(str(error)) from error
        if odd := unexpected + [k for k in missing if not k.startswith(_UNUSED + _ALIASES)]:
            raise self._misfit(f"its layer {odd[0]} does not match")
        network.set_training_mode(False)
        return network.requires_grad_(False)

    def sharing_weights_with(self, network: Any) -> "Blueprint":
        """An equal blueprint, whose arrays are the memory of a network that `build` made of it.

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
        """Classes and other objects are stored by name only."""
        return {
            "kind": _encode(self.kind, ""),
            "kwargs": _encode(self.kwargs, ""),
            "spaces": [_spaces.to_state(s) for s in (self.observation_space, self.action_space)],
            "weights": dict(sorted(self.weights.items())),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], custom_objects: dict[str, Any]) -> "Blueprint":
        """The inverse of `to_state`."""
        kind, kwargs = (_decode(state[key], custom_objects) for key in ("kind", "kwargs"))
        observations, actions = map(_spaces.from_state, state["spaces"])
        return cls(kind, kwargs, observations, actions, state["weights"])


def is_recurrent(kind: type) -> bool:
    """Whether it is one of RecurrentPPO's networks."""
    return any(base.__name__ == "RecurrentActorCriticPolicy" for base in kind.__mro__)


def is_maskable(kind: type) -> bool:
    """Whether it is one of MaskablePPO's networks."""
    return any(base.__name__ == "MaskableActorCriticPolicy" for base in kind.__mro__)


def is_ars(kind: type) -> bool:
    """ARS's networks have no optimiser and no actor."""
    return any(base.__name__ == "ARSPolicy" for base in kind.__mro__)


def _encode(value: Any, key: str) -> Any:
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
    if isinstance(value, list):
        return [_decode(item, custom_objects) for item in value]
    if not isinstance(value, dict):
        return value
    if "$name" not in value:
        return {key: _decode(item, custom_objects) for key, item in value.items()}
    name, module = value["$name"], value["$module"]
    if name in custom_objects:
        return custom_objects[name]
    if module.startswith(_ALLOWED):
        try:
            found = getattr(importlib.import_module(module), name, None)
        except ModuleNotFoundError as error:
            raise ValueError(f"the network needs {error.name}; install that package") from error
        if isinstance(found, type) and issubclass(found, torch.nn.Module):
            return found
    raise ValueError(f"the network uses your own {name}; pass custom_objects={{{name!r}: ...}}")
