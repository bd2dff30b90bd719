"""The units that the learner works in.

It sees standardised features and predicts standardised values, while every policy takes raw
observations. Both scalings are affine, so they fold exactly into the layers next to them.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from safe_rl.search.ppo.experience import Experience

Weights = dict[str, np.ndarray]
_ROWS = 4096  # on which the features are measured: a mean is then within 2% of their spread
_LEAST_SPREAD = 1e-3  # of a feature's mean: float32 could not undo a finer scaling


@dataclass(frozen=True)
class Scaling:
    """A feature is standardised as (x − centre)/spread, and a value as (v − level)/unit.

    Attributes:
        first: The layers that read the features; none if those are learnt, as from images.
    """

    first: tuple[str, ...]
    centre: np.ndarray
    spread: np.ndarray
    level: float
    unit: float

    @classmethod
    def of(cls, network: Any, experience: Experience, returns: np.ndarray) -> "Scaling":
        """From the observations, and the discounted returns that the critic is to predict."""
        values = float(returns.mean()), float(returns.std()) or 1.0
        if any(True for _ in network.features_extractor.parameters()):
            return cls((), np.zeros(0), np.ones(0), *values)
        observations = experience.observations(experience.some_rows(_ROWS))
        with torch.no_grad():
            x = network.extract_features(observations)
        x = (x[0] if isinstance(x, tuple) else x).cpu().numpy()
        # Flags, such as those of a one-hot code, are left as they are: a rare one would be huge.
        flags = ((x == 0) | (x == 1)).all(axis=0)
        centre, spread = x.mean(axis=0, dtype=float), x.std(axis=0, dtype=float)
        spread = np.where(
            spread > 0, np.maximum(spread, _LEAST_SPREAD * abs(centre)), 1 + abs(centre)
        )
        names = network.state_dict()
        sides = (
            ("mlp_extractor.policy_net.0", "action_net"),
            ("mlp_extractor.value_net.0", "value_net"),
        )
        first = tuple(hidden if f"{hidden}.weight" in names else head for hidden, head in sides)
        if flags.all() or not _is_plain(network):
            first = ()
        return cls(first, np.where(flags, 0, centre), np.where(flags, 1, spread), *values)

    def inward(self, weights: Weights) -> Weights:
        """The weights that compute the same in the learner's units."""
        weights = _reading(weights, self.first, self.spread, self.centre)
        return _giving(weights, 1 / self.unit, -self.level / self.unit)

    def outward(self, weights: Weights) -> Weights:
        """The inverse of `inward`."""
        weights = _reading(weights, self.first, 1 / self.spread, -self.centre / self.spread)
        return _giving(weights, self.unit, self.level)

    @contextmanager
    def applied(self, network: Any) -> Iterator[None]:
        """Standardise the network's features for a while."""
        centre, spread = (
            torch.tensor(x, dtype=torch.float32, device=network.device)
            for x in (self.centre, self.spread)
        )
        extractors = {network.pi_features_extractor, network.vf_features_extractor}
        with ExitStack() as hooks:
            for extractor in extractors if self.first else ():
                hook = extractor.register_forward_hook(lambda _, __, x: (x - centre) / spread)
                hooks.enter_context(hook)
            yield


def _is_plain(network: Any) -> bool:
    """Whether the features go nowhere but into those first layers."""
    ours = (
        type(part).__module__.startswith(("stable_baselines3.", "sb3_contrib."))
        for part in (network, network.mlp_extractor)
    )
    uses_sde = getattr(network, "use_sde", False)  # MaskablePPO's networks do not say
    noise_reads_features = uses_sde and not len(network.mlp_extractor.policy_net)
    return all(ours) and not noise_reads_features


def _reading(weights: Weights, layers: tuple[str, ...], scale: Any, shift: Any) -> Weights:
    """Layers that give for x what they gave for scale·x + shift."""
    changed = {}
    for layer in layers:
        matrix, bias = weights[f"{layer}.weight"], weights[f"{layer}.bias"]
        changed[f"{layer}.weight"] = (matrix * scale).astype(matrix.dtype)
        changed[f"{layer}.bias"] = (bias + matrix @ shift).astype(bias.dtype)
    return weights | changed


def _giving(weights: Weights, scale: float, shift: float) -> Weights:
    """A critic that gives scale·v + shift where it gave v."""
    matrix, bias = weights["value_net.weight"], weights["value_net.bias"]
    return weights | {"value_net.weight": matrix * scale, "value_net.bias": bias * scale + shift}
