"""A policy as a torch module: from raw observations and noise to an action and its distribution."""

from typing import Any, TypeGuard

import numpy as np
import torch
from gymnasium import spaces

from safe_rl import _spaces, _trees
from safe_rl.policies.base import Policy
from safe_rl.policies.mixture import Mixture
from safe_rl.policies.onnx import draws, parts
from safe_rl.policies.view import View

MASKS = "action_masks"
NOISE = "noise"
Outputs = dict[str, torch.Tensor]


class Graph(torch.nn.Module):
    """A `Graph` is a whole policy. It holds no generator, so equal inputs give equal actions.

    Attributes:
        input_names: The observations, then the masks and the noise if it takes them.
        output_names: The action, then the parameters of its distribution.
        extras: The names of the inputs that follow the observations.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        if policy.traits.has_state:
            kind = "is recurrent" if policy.traits.recurrent_parts else "stacks frames"
            raise ValueError(f"a policy that {kind} cannot be exported; serve its own predict")
        self.observation_space = policy.observation_space
        self.head = _head(policy)
        self.output_names = self.head.names
        extras = []
        if policy.needs_masks:
            extras.append(MASKS)
        if self.head.noise_width:
            extras.append(NOISE)
        reserved = [*extras, *self.output_names]
        self.input_names = [*_observation_names(self.observation_space, reserved), *extras]
        self.extras = extras
        self.eval()

    def feeds(self, view: View, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Return the graph's inputs for a view, by name, with noise from `rng`."""
        arrays = _trees.leaves(_trees.map(_typed, self.observation_space, view.observations))
        if MASKS in self.extras:
            arrays.append(np.asarray(view.masks))
        if NOISE in self.extras:
            arrays.append(rng.random((len(view), self.head.noise_width), dtype=np.float32))
        return dict(zip(self.input_names, arrays, strict=True))

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        observations: Any = inputs[0]
        if isinstance(self.observation_space, spaces.Dict):
            observations = dict(zip(self.observation_space, inputs, strict=False))
        n_observations = len(inputs) - len(self.extras)
        extras = dict(zip(self.extras, inputs[n_observations:], strict=True))
        noise = draws.uniform(extras[NOISE]) if NOISE in extras else None
        outputs = self.head(observations, extras.get(MASKS), noise)
        return tuple(outputs[name] for name in self.output_names)


def _observation_names(space: spaces.Space, reserved: list[str]) -> list[str]:
    """Return the name "obs", or a Dict's keys. A key that is taken gets "obs_" before it."""
    if not isinstance(space, spaces.Dict):
        return ["obs"]
    keys = [str(key) for key in space]
    names: list[str] = []
    for key in keys:
        other_keys = [other for other in keys if other != key]
        taken = {"", *reserved, *names, *other_keys}
        name = key
        while name in taken:
            name = f"obs_{name}"
        names.append(name)
    return names


def _typed(space: spaces.Space, values: np.ndarray) -> np.ndarray:
    """Return values as the graph takes them: int64 if discrete, uint8 if images, else float32."""
    if not isinstance(space, spaces.Box):
        return values.astype(np.int64)
    is_image = len(space.shape) == 3 and space.dtype == np.uint8
    return values.astype(np.uint8 if is_image else np.float32)


class _Head(torch.nn.Module):
    """A `_Head` gives the graph's outputs from observations, masks and noise.

    Attributes:
        names: The names of the outputs.
        noise_width: How many uniform numbers the head takes for each observation.
    """

    names: list[str]
    noise_width: int


def is_mixture_of_actions(policy: Policy) -> TypeGuard[Mixture]:
    """Return whether a policy is a mixture that no single table of probabilities describes."""
    return type(policy) is Mixture and not isinstance(policy.action_space, spaces.Discrete)


def _head(policy: Policy) -> _Head:
    if is_mixture_of_actions(policy):
        return _MixtureHead(policy)
    if isinstance(policy.action_space, spaces.Box):
        return _BoxHead(policy)
    return _DiscreteHead(policy)


class _DiscreteHead(_Head):
    """The head for Discrete, MultiDiscrete and MultiBinary actions takes one number a choice."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.part = parts.part_for(policy)
        self.shape = policy.action_space.shape or ()
        self.names = ["action", "probs"]
        self.noise_width = 0 if policy.deterministic is True else int(np.prod(self.shape))

    def forward(self, observations: Any, masks: parts.Masks, noise: Any) -> Outputs:
        tables = self.part(observations, masks)
        if self.noise_width:
            chosen = [draws.choice(probs, noise[:, i : i + 1]) for i, probs in enumerate(tables)]
        else:
            chosen = [probs.argmax(dim=1) for probs in tables]
        action = torch.stack(chosen, dim=1).reshape(-1, *self.shape)
        return {"action": action, "probs": torch.cat(tables, dim=1)}


class _BoxHead(_Head):
    """The head for Box actions takes two numbers of noise for each dimension."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.part = parts.part_for(policy)
        self.space: Any = policy.action_space
        if policy.deterministic is True:
            self.names = ["action"]
            self.noise_width = 0
        else:
            self.names = ["action", "mean", "std"]
            self.noise_width = 2 * _spaces.values(self.space)

    def forward(self, observations: Any, masks: parts.Masks, noise: Any) -> Outputs:
        mean, std = self.part(observations, masks)
        if not self.noise_width:
            return {"action": mean.reshape(-1, *self.space.shape)}
        draw = mean + std * draws.standard_normal(noise[:, : self.noise_width])
        action = parts.into_box(draw, self.space, squash=self.part.squash)
        return {
            "action": action.reshape(-1, *self.space.shape),
            "mean": mean,
            "std": std + 0 * mean,  # broadcast to the batch
        }


class _MixtureHead(_Head):
    """The head for a mixture of whole actions picks a side by the first number of noise."""

    def __init__(self, policy: Mixture) -> None:
        super().__init__()
        self.base = _head(policy.base)
        self.other = _head(policy.other)
        self.weight = policy.weight
        self.names = ["action"]
        self.noise_width = 1 + max(self.base.noise_width, self.other.noise_width)

    def forward(self, observations: Any, masks: parts.Masks, noise: Any) -> Outputs:
        base = self.base(observations, masks, noise[:, 1:])["action"]
        other = self.other(observations, masks, noise[:, 1:])["action"]
        takes_other = (noise[:, 0] < self.weight).reshape(-1, *[1] * (base.ndim - 1))
        return {"action": torch.where(takes_other, other, base)}
