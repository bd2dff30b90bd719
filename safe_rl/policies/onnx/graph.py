"""A policy as a torch module: from raw observations to an action and its distribution."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from safe_rl import _trees
from safe_rl.policies.base import Policy
from safe_rl.policies.onnx import parts
from safe_rl.policies.view import View

_MASKS = "action_masks"


class Graph(torch.nn.Module):
    """It draws the action itself, so that whoever serves it need not."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        if policy._has_state:
            kind = "is recurrent" if policy._recurrent else "stacks frames"
            raise ValueError(f"a policy that {kind} cannot be exported; serve its own predict")
        self.observations, self.actions = policy.observation_space, policy.action_space
        self.masked, self.deterministic = policy.needs_masks, policy.deterministic is True
        self.part = parts.of(policy)
        self.eval()

    def feeds(self, view: View) -> dict[str, np.ndarray]:
        """The inputs by name: float32 for real numbers, int64 for choices, uint8 for images."""
        typed = _trees.map(_typed, self.observations, view.observations)
        named = dict(typed) if isinstance(typed, dict) else {"obs": typed}
        return named | ({_MASKS: np.asarray(view.masks)} if self.masked else {})

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.named(*inputs).values())

    def named(self, *inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        """The outputs by name."""
        observations: Any = inputs[0]
        if isinstance(self.observations, spaces.Dict):
            observations = dict(zip(self.observations, inputs, strict=False))
        found, space = self.part(observations, inputs[-1] if self.masked else None), self.actions
        if not isinstance(space, spaces.Box):
            choices = torch.stack([self._choice(probs) for probs in found], dim=1)
            return {"action": choices.reshape(-1, *space.shape or ()), "probs": torch.cat(found, 1)}
        if self.deterministic:
            return {"action": found[0].reshape(-1, *space.shape)}
        mean, std = found
        action = parts.into_box(mean + std * torch.randn_like(mean), space, self.part.squash)
        return {"action": action.reshape(-1, *space.shape), "mean": mean, "std": std + 0 * mean}

    def _choice(self, probs: torch.Tensor) -> torch.Tensor:
        if self.deterministic:
            return probs.argmax(dim=1)
        # The first of exponential clocks to ring. One at the rate 0 never does.
        waits = -torch.rand_like(probs).clamp(1e-30, 1 - 1e-7).log()
        return (probs / waits).argmax(dim=1)


def _typed(space: spaces.Space, values: np.ndarray) -> np.ndarray:
    if not isinstance(space, spaces.Box):
        return values.astype(np.int64)
    is_image = len(space.shape) == 3 and space.dtype == np.uint8
    return values.astype(np.uint8 if is_image else np.float32)
