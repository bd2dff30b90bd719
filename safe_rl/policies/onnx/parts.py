"""Each kind of policy that can be exported, as a module that gives its distribution."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from safe_rl import _spaces
from safe_rl.policies.base import Policy
from safe_rl.policies.gaussian import centre_and_radius
from safe_rl.policies.linear import LinearPolicy, MlpPolicy
from safe_rl.policies.masks import Masked
from safe_rl.policies.mixture import Mixture
from safe_rl.policies.sb3 import outputs
from safe_rl.policies.sb3.policy import SB3Policy

Masks = torch.Tensor | None


class Part(torch.nn.Module):
    """Gives the probabilities of each choice; or a Gaussian's mean and deviation; or an action.

    Attributes:
        squash: Whether tanh takes the Gaussian's draw into the Box, where otherwise it is clipped.
    """

    squash = False


def of(policy: Policy) -> Part:
    """The part for a policy, or an error that names what is in the way."""
    observations, kind = policy.observation_space, type(policy)
    chooses = isinstance(policy.action_space, spaces.Discrete)
    if type(policy) is SB3Policy:
        return Network(policy)
    if type(policy) is Masked:
        return Restricted(policy)
    if policy.traits.is_open_ended:
        raise ValueError(
            f"this {kind.__name__} serves values outside the spaces that its log showed, which an "
            "export would not; serve its own predict"
        )
    if chooses and _spaces.counts_from_zero(observations) and not policy.needs_masks:
        return Table(policy)
    if chooses and type(policy) is Mixture:
        return Mixed(policy)
    flat = isinstance(observations, spaces.Box) and len(observations.shape) == 1
    if kind in (LinearPolicy, MlpPolicy) and flat and (chooses or _is_box(policy)):
        return Layers(policy)
    raise ValueError(
        f"a {kind.__name__} from {_spaces.one_line(observations)} to "
        f"{_spaces.one_line(policy.action_space)} cannot be exported; serve its own predict"
    )


def _is_box(policy: Policy) -> bool:
    return isinstance(policy.action_space, spaces.Box)


def _constant(values: Any) -> torch.Tensor:
    return torch.tensor(np.array(values, dtype=np.float32))


def into_box(draw: torch.Tensor, space: spaces.Box, squash: bool) -> torch.Tensor:
    """A flat draw as the env receives it."""
    low, high = _constant(space.low.ravel()), _constant(space.high.ravel())
    draw = low + 0.5 * (draw.tanh() + 1) * (high - low) if squash else draw
    return torch.minimum(torch.maximum(draw, low), high)


class Table(Part):
    """Any policy with Discrete observations and actions."""

    def __init__(self, policy: Any) -> None:
        super().__init__()
        table = policy.distribution(np.arange(policy.observation_space.n)).table()
        self.register_buffer("probs", _constant(np.exp(table)))

    def forward(self, observations: torch.Tensor, masks: Masks) -> list[torch.Tensor]:
        return [self.get_buffer("probs").index_select(0, observations)]


class Mixed(Part):
    """A mixture over Discrete actions."""

    def __init__(self, policy: Mixture) -> None:
        super().__init__()
        self.base, self.other, self.weight = of(policy.base), of(policy.other), policy.weight

    def forward(self, observations: Any, masks: Masks) -> list[torch.Tensor]:
        (base,), (other,) = self.base(observations, masks), self.other(observations, masks)
        return [(1 - self.weight) * base + self.weight * other]


class Restricted(Part):
    """A policy given that the action is allowed; uniform where it takes none of those."""

    def __init__(self, policy: Masked) -> None:
        super().__init__()
        self.original = of(policy.original)

    def forward(self, observations: Any, masks: torch.Tensor) -> list[torch.Tensor]:
        tables = self.original(observations, masks)
        flags = masks.float().split([probs.shape[1] for probs in tables], dim=1)
        restricted = []
        for probs, allowed in zip(tables, flags, strict=True):
            kept = probs * allowed
            kept = torch.where(kept.sum(dim=1, keepdim=True) > 0, kept, allowed)
            restricted.append(kept / kept.sum(dim=1, keepdim=True))
        return restricted


class Layers(Part):
    """`LinearPolicy` and `MlpPolicy` on a flat Box."""

    def __init__(self, policy: Any) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, x: torch.Tensor, masks: Masks) -> list[torch.Tensor]:
        features, space = self.policy.features, self.policy.action_space
        centre, radius = map(_constant, centre_and_radius(features.space))
        x, ones = (x - centre) / radius, torch.ones_like(x[:, :1])
        if features.fourier_order:
            x = torch.where(torch.tensor(features._bounded), x.clamp(-1, 1), x.tanh())
            x = torch.cos((x + 1) / 2 @ _constant(features._frequencies))
        else:
            x = torch.cat([x, ones], dim=1)
        *hidden, last = map(_constant, self.policy.layers)
        for layer in hidden:
            x = torch.cat([(x @ layer).tanh(), ones], dim=1)
        if not isinstance(space, spaces.Box):
            return [(x @ last).softmax(dim=1)]
        (centre, radius), (mean, log_std) = (
            map(_constant, centre_and_radius(space)),
            (x @ last).chunk(2, 1),
        )
        return [centre + radius * mean, radius / 2 * log_std.clamp(-10, 10).exp()]


class Network(Part):
    """An SB3 network behind its observation statistics."""

    def __init__(self, policy: SB3Policy) -> None:
        super().__init__()
        self.policy, self.network = policy, policy.blueprint.build()
        self.squash = bool(self.network.squash_output) and policy.noise is None

    def _standardised(self, x: torch.Tensor, key: str) -> torch.Tensor:
        statistics = self.policy.statistics
        if statistics is None or key not in statistics["moments"]:
            return x
        mean, deviation = map(_constant, statistics["moments"][key])
        return ((x - mean) / deviation).clamp(-statistics["clip"], statistics["clip"])

    def forward(self, x: Any, masks: Masks) -> list[torch.Tensor]:
        if isinstance(x, dict):
            x = {key: self._standardised(part, key) for key, part in x.items()}
        else:
            x = self._standardised(x, "")
        found, policy = outputs.parameters(self.network, x), self.policy
        if isinstance(space := policy.action_space, spaces.Box):
            return found if policy.noise is None else self._around_its_action(found, space)
        if masks is not None and policy.needs_masks:
            allowed = masks.split([values.shape[1] for values in found], dim=1)
        else:
            allowed = tuple(torch.ones_like(values, dtype=torch.bool) for values in found)
        return [self._probs(*pair) for pair in zip(found, allowed, strict=True)]

    def _probs(self, values: torch.Tensor, allowed: torch.Tensor) -> torch.Tensor:
        values, epsilon = values.masked_fill(~allowed, -torch.inf), self.policy.epsilon
        if epsilon is None:
            return values.softmax(dim=1)
        best = values.argmax(dim=1, keepdim=True) == torch.arange(values.shape[1])
        even = allowed.float() / allowed.float().sum(dim=1, keepdim=True)
        return (1 - epsilon) * best.float() + epsilon * even

    def _around_its_action(self, found: list[torch.Tensor], space: Any) -> list[torch.Tensor]:
        action, squash = found[0], bool(self.network.squash_output)
        centre, radius = map(_constant, centre_and_radius(space))
        if squash and len(found) == 1:  # it has been through tanh already
            action, squash = centre + radius * action, False
        return [into_box(action, space, squash), (self.policy.noise or 0) * radius]
