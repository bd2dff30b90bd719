"""Each kind of policy that can be exported, as a torch module that gives its distribution.

These modules repeat the policies' NumPy arithmetic in torch. The export checks that the two agree.
"""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from safe_rl import _spaces
from safe_rl.policies.base import Policy
from safe_rl.policies.gaussian import LOG_STD_SHIFT_LIMIT
from safe_rl.policies.linear import LinearPolicy, MlpPolicy
from safe_rl.policies.masks import Masked
from safe_rl.policies.mixture import Mixture
from safe_rl.policies.sb3 import outputs
from safe_rl.policies.sb3.policy import SB3Policy

Masks = torch.Tensor | None


class Part(torch.nn.Module):
    """A `Part` maps observations and masks to a list of tensors that describe a distribution.

    For discrete actions the list holds the probabilities of each choice. For a Box it holds a mean
    and a deviation, and the mean of a deterministic policy is its action.

    Attributes:
        squash: Whether tanh takes the Gaussian's draw into the Box. Otherwise the draw is clipped.
    """

    squash = False


def part_for(policy: Policy) -> Part:
    """Return the part for a policy, or raise an error that names what is in the way."""
    if type(policy) is SB3Policy:
        return _SB3Part(policy)
    if type(policy) is Masked:
        return _MaskedPart(policy)
    name = type(policy).__name__
    if policy.traits.is_open_ended:
        raise ValueError(
            f"this {name} serves values outside the spaces that its log showed, which an "
            "export would not; serve its own predict"
        )
    observations = policy.observation_space
    actions = policy.action_space
    if isinstance(actions, spaces.Discrete):
        if _spaces.counts_from_zero(observations) and not policy.needs_masks:
            return _TablePart(policy)
        if type(policy) is Mixture:
            return _MixturePart(policy)
    is_linear = type(policy) in (LinearPolicy, MlpPolicy)
    observes_flat_box = isinstance(observations, spaces.Box) and len(observations.shape) == 1
    if is_linear and observes_flat_box and isinstance(actions, spaces.Discrete | spaces.Box):
        return _LinearPart(policy)
    raise ValueError(
        f"a {name} from {_spaces.one_line(observations)} to "
        f"{_spaces.one_line(actions)} cannot be exported; serve its own predict"
    )


def into_box(draw: torch.Tensor, space: spaces.Box, *, squash: bool) -> torch.Tensor:
    """Return a flat draw as the env receives it: squashed into the Box, or clipped to it."""
    low = _constant(space.low.ravel())
    high = _constant(space.high.ravel())
    if squash:
        draw = low + 0.5 * (draw.tanh() + 1) * (high - low)
    return torch.minimum(torch.maximum(draw, low), high)


def _constant(values: Any) -> torch.Tensor:
    return torch.tensor(np.array(values, dtype=np.float32))


def _centre_and_radius(space: spaces.Box) -> tuple[torch.Tensor, torch.Tensor]:
    centre, radius = _spaces.centre_and_radius(space)
    return _constant(centre), _constant(radius)


class _TablePart(Part):
    """Any policy with Discrete observations and actions is exported as its table."""

    def __init__(self, policy: Any) -> None:
        super().__init__()
        table = policy.distribution(np.arange(policy.observation_space.n)).table()
        self.register_buffer("probs", _constant(np.exp(table)))

    def forward(self, observations: torch.Tensor, masks: Masks) -> list[torch.Tensor]:
        return [self.get_buffer("probs").index_select(0, observations)]


class _MixturePart(Part):
    """A mixture over Discrete actions weighs the probabilities of its two sides."""

    def __init__(self, policy: Mixture) -> None:
        super().__init__()
        self.base = part_for(policy.base)
        self.other = part_for(policy.other)
        self.weight = policy.weight

    def forward(self, observations: Any, masks: Masks) -> list[torch.Tensor]:
        (base,) = self.base(observations, masks)
        (other,) = self.other(observations, masks)
        return [(1 - self.weight) * base + self.weight * other]


class _MaskedPart(Part):
    """A masked policy keeps the allowed actions, and is uniform where it takes none of them."""

    def __init__(self, policy: Masked) -> None:
        super().__init__()
        self.original = part_for(policy.original)

    def forward(self, observations: Any, masks: torch.Tensor) -> list[torch.Tensor]:
        tables = self.original(observations, masks)
        flags = masks.float().split([probs.shape[1] for probs in tables], dim=1)
        restricted = []
        for probs, allowed in zip(tables, flags, strict=True):
            kept = probs * allowed
            kept = torch.where(kept.sum(dim=1, keepdim=True) > 0, kept, allowed)
            restricted.append(kept / kept.sum(dim=1, keepdim=True))
        return restricted


class _LinearPart(Part):
    """A `LinearPolicy` or an `MlpPolicy` on a flat Box runs its features, then its layers."""

    def __init__(self, policy: Any) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, observations: torch.Tensor, masks: Masks) -> list[torch.Tensor]:
        ones = torch.ones_like(observations[:, :1])
        x = self._features(observations, ones)
        *hidden_layers, last_layer = map(_constant, self.policy.layers)
        for layer in hidden_layers:
            x = torch.cat([(x @ layer).tanh(), ones], dim=1)
        x = x @ last_layer
        space = self.policy.action_space
        if not isinstance(space, spaces.Box):
            return [x.softmax(dim=1)]
        centre, radius = _centre_and_radius(space)
        mean_shift, log_std_shift = x.chunk(2, dim=1)
        log_std_shift = log_std_shift.clamp(-LOG_STD_SHIFT_LIMIT, LOG_STD_SHIFT_LIMIT)
        return [centre + radius * mean_shift, radius / 2 * log_std_shift.exp()]

    def _features(self, observations: torch.Tensor, ones: torch.Tensor) -> torch.Tensor:
        features = self.policy.features
        centre, radius = _centre_and_radius(features.space)
        scaled = (observations - centre) / radius
        if not features.fourier_order:
            return torch.cat([scaled, ones], dim=1)
        x = torch.where(torch.tensor(features.is_bounded), scaled.clamp(-1, 1), scaled.tanh())
        return torch.cos((x + 1) / 2 @ _constant(features.frequencies))


class _SB3Part(Part):
    """An SB3 network runs behind its observation statistics."""

    def __init__(self, policy: SB3Policy) -> None:
        super().__init__()
        self.policy = policy
        self.network = policy.blueprint.build()
        self.squash = bool(self.network.squash_output) and policy.noise is None

    def forward(self, observations: Any, masks: Masks) -> list[torch.Tensor]:
        if isinstance(observations, dict):
            inputs: Any = {key: self._normalised(x, key) for key, x in observations.items()}
        else:
            inputs = self._normalised(observations, "")
        parameters = outputs.parameters(self.network, inputs)
        space = self.policy.action_space
        if isinstance(space, spaces.Box):
            if self.policy.noise is None:
                return parameters
            return self._action_and_noise(parameters, space)
        if masks is not None and self.policy.needs_masks:
            flags = masks.split([values.shape[1] for values in parameters], dim=1)
        else:
            flags = tuple(torch.ones_like(values, dtype=torch.bool) for values in parameters)
        return [
            self._probs(values, allowed) for values, allowed in zip(parameters, flags, strict=True)
        ]

    def _normalised(self, x: torch.Tensor, key: str) -> torch.Tensor:
        statistics = self.policy.statistics
        if statistics is None or key not in statistics["moments"]:
            return x
        mean, deviation = map(_constant, statistics["moments"][key])
        return ((x - mean) / deviation).clamp(-statistics["clip"], statistics["clip"])

    def _probs(self, values: torch.Tensor, allowed: torch.Tensor) -> torch.Tensor:
        """Return the softmax of logits, or the ε-greedy probabilities of action values."""
        values = values.masked_fill(~allowed, -torch.inf)
        epsilon = self.policy.epsilon
        if epsilon is None:
            return values.softmax(dim=1)
        is_best = values.argmax(dim=1, keepdim=True) == torch.arange(values.shape[1])
        uniform = allowed.float() / allowed.float().sum(dim=1, keepdim=True)
        return (1 - epsilon) * is_best.float() + epsilon * uniform

    def _action_and_noise(
        self, parameters: list[torch.Tensor], space: spaces.Box
    ) -> list[torch.Tensor]:
        """Return the network's deterministic action, and the deviation of the noise around it."""
        action = parameters[0]
        squash = bool(self.network.squash_output)
        centre, radius = _centre_and_radius(space)
        if squash and len(parameters) == 1:  # a deterministic actor has applied tanh already
            action = centre + radius * action
            squash = False
        return [into_box(action, space, squash=squash), (self.policy.noise or 0) * radius]
