"""Classes that go into an SB3 model's zip, and load where this package is not installed.

SB3 saves a class whole if it cannot be imported, so these are made when they are needed. Their
methods are saved as source text, because bytecode runs only on the Python that compiled it. Each
of those functions therefore imports what it uses, and reads nothing else from this module.
"""

import dataclasses
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from safe_rl.policies.sb3.inputs import Statistics

# Saved models hold these attributes of their classes, so the names must not change.
_ACTING = "certified_acting"
_NETWORK = "certified_network"
_STATISTICS = "certified_statistics"


@dataclass(frozen=True)
class Acting:
    """An `Acting` says how a certified network chooses its actions.

    Attributes:
        deterministic: Whether the network always takes its likeliest action.
        epsilon: For a network of action values, the chance of a uniform action.
        needs_masks: Whether the network must be told which actions are allowed.
    """

    deterministic: bool
    epsilon: float | None
    needs_masks: bool


def acting_as_certified(network: type, acting: Acting) -> type:
    """Return a subclass of an SB3 network that acts as certified, whatever `deterministic` is."""
    members = {_ACTING: dataclasses.asdict(acting), "_predict": _SavedAsSource(_predict)}
    # Training explores through `forward`, so that of a deterministic network must still sample.
    if issubclass(network, ActorCriticPolicy) or acting.needs_masks:
        members["forward"] = _SavedAsSource(_forward)
    members[_NETWORK] = network
    return type(f"Certified{network.__name__}", (network,), members)


def acting_of(network: type) -> Acting | None:
    """Return how a class from `acting_as_certified` acts, or None for any other class."""
    stored = vars(network).get(_ACTING)
    return None if stored is None else Acting(**stored)


def original_network(network: type) -> type:
    """Return the class that `acting_as_certified` made `network` of, or else `network` itself."""
    return vars(network).get(_NETWORK, network)


def normalising(statistics: Statistics) -> type:
    """Return a class of features extractor that does what a frozen VecNormalize does."""
    moments = {
        key: [moment.tolist() for moment in pair] for key, pair in statistics["moments"].items()
    }
    members = {
        _STATISTICS: {"clip": statistics["clip"], "moments": moments},
        "__init__": _SavedAsSource(_start_normalising),
        "forward": _SavedAsSource(_normalise),
    }
    return type("Normalising", (BaseFeaturesExtractor,), members)


def statistics_of(extractor: object) -> Statistics | None:
    """Return the statistics of a class that `normalising` made, or None for any other."""
    stored = getattr(extractor, _STATISTICS, None)
    if stored is None:
        return None
    moments = {
        key: [np.array(moment) for moment in pair] for key, pair in stored["moments"].items()
    }
    return {"clip": stored["clip"], "moments": moments}


class _SavedAsSource:
    """A `_SavedAsSource` is a method that is pickled as source, and unpickled as a function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self._function.__get__(instance, owner)

    def __reduce__(self) -> tuple[Any, ...]:
        source = "from __future__ import annotations\n" + inspect.getsource(self._function)
        define_and_return = f"exec(source, globals()) or {self._function.__name__}"
        return eval, (define_and_return, {"source": source})


def _predict(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Call the network's own `_predict`, behind every kind of `predict`, as it was certified."""
    import inspect

    import torch

    acting = self.certified_acting
    # SB3's hook has no public name.
    own_predict = self.certified_network._predict  # noqa: SLF001
    call = inspect.signature(own_predict).bind(self, *args, **kwargs)
    call.arguments["deterministic"] = acting["deterministic"]
    if acting["needs_masks"] and call.arguments.get("action_masks") is None:
        raise ValueError(
            "this model was certified under action masks; pass action_masks=, as "
            "sb3_contrib.common.maskable.evaluation.evaluate_policy does"
        )
    actor = getattr(self, "actor", self)
    if getattr(actor, "use_sde", False) and not acting["deterministic"]:
        # gSDE holds its noise across steps, where the certified policy draws it for each row.
        observations = call.args[1]
        if isinstance(observations, dict):
            observations = next(iter(observations.values()))
        self.reset_noise(len(observations))
    actions = own_predict(*call.args, **call.kwargs)
    if acting["epsilon"]:
        explores = torch.rand(actions.shape, device=actions.device) < acting["epsilon"]
        actions = torch.where(explores, torch.randint_like(actions, self.action_space.n), actions)
    return actions


def _forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Call an actor-critic's own `forward`, deterministically only if that was certified."""
    import inspect

    call = inspect.signature(self.certified_network.forward).bind(self, *args, **kwargs)
    if not self.certified_acting["deterministic"] and "deterministic" in call.arguments:
        call.arguments["deterministic"] = False
    return self.certified_network.forward(*call.args, **call.kwargs)


def _start_normalising(self: Any, observation_space: Any) -> None:
    """Set up the features extractor. This is its `__init__`."""
    from stable_baselines3.common.preprocessing import get_flattened_obs_dim
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

    size = get_flattened_obs_dim(observation_space)
    BaseFeaturesExtractor.__init__(self, observation_space, size)
    self.keys = list(getattr(observation_space, "spaces", [""]))


def _normalise(self: Any, observations: Any) -> Any:
    """Return the flat features. They are normalised in float64, as VecNormalize does it."""
    import torch

    clip = self.certified_statistics["clip"]
    moments = self.certified_statistics["moments"]
    parts = []
    for key in self.keys:
        part = (observations[key] if key else observations).flatten(1)
        if key in moments:
            precise = torch.float32 if part.device.type == "mps" else torch.float64  # MPS has none
            mean, deviation = part.new_tensor(moments[key], dtype=precise).reshape(2, -1)
            part = ((part - mean) / deviation).clamp(-clip, clip).float()
        parts.append(part)
    return torch.cat(parts, dim=1)
