"""The units that the learner works in.

The learner sees standardised features and predicts standardised values, while every policy takes
raw observations. Both scalings are affine, so they fold exactly into the layers next to them.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from safe_rl.search.ppo.experience import Experience

Weights = dict[str, np.ndarray]  # by their names in the network's `state_dict`

_MEASURED_ROWS = 4096  # on these, a feature's mean is found to within 2% of its spread
_LEAST_STD = 1e-3  # as a share of a feature's mean: float32 could not undo a finer scaling


@dataclass(frozen=True)
class Scaling:
    """A `Scaling` holds the means and standard deviations by which the learner standardises.

    Attributes:
        first_layers: The names of the layers that read the features. It is empty where features are
            left as they are, as when they are learnt from images.
    """

    first_layers: tuple[str, ...]
    feature_mean: np.ndarray
    feature_std: np.ndarray
    value_mean: float
    value_std: float

    @classmethod
    def of(cls, network: Any, experience: Experience, returns: np.ndarray) -> "Scaling":
        """Measure the features, and the discounted returns that the critic is to predict."""
        first_layers: tuple[str, ...] = ()
        feature_mean = np.zeros(0)
        feature_std = np.ones(0)
        if not has_parameters(network.features_extractor):
            features = _some_features(network, experience)
            # Flags, such as those of a one-hot code, stay as they are: a rare one would be huge.
            is_flag = ((features == 0) | (features == 1)).all(axis=0)
            mean, std = _moments(features)
            feature_mean = np.where(is_flag, 0, mean)
            feature_std = np.where(is_flag, 1, std)
            if not is_flag.all() and _only_first_layers_read_features(network):
                first_layers = _first_layers(network)
        return cls(
            first_layers=first_layers,
            feature_mean=feature_mean,
            feature_std=feature_std,
            value_mean=float(returns.mean()),
            value_std=float(returns.std()) or 1.0,
        )

    def to_learner_units(self, weights: Weights) -> Weights:
        """Return weights that compute the same as these raw ones, in the learner's units."""
        weights = _with_inputs_mapped(
            weights, self.first_layers, scale=self.feature_std, shift=self.feature_mean
        )
        return _with_values_mapped(
            weights, scale=1 / self.value_std, shift=-self.value_mean / self.value_std
        )

    def to_raw_units(self, weights: Weights) -> Weights:
        """Undo `to_learner_units`."""
        weights = _with_inputs_mapped(
            weights,
            self.first_layers,
            scale=1 / self.feature_std,
            shift=-self.feature_mean / self.feature_std,
        )
        return _with_values_mapped(weights, scale=self.value_std, shift=self.value_mean)

    @contextmanager
    def applied(self, network: Any) -> Iterator[None]:
        """Standardise the network's features for the length of a `with` block."""
        mean = torch.tensor(self.feature_mean, dtype=torch.float32, device=network.device)
        std = torch.tensor(self.feature_std, dtype=torch.float32, device=network.device)

        def standardise(module: Any, inputs: Any, features: torch.Tensor) -> torch.Tensor:
            return (features - mean) / std

        with ExitStack() as hooks:
            if self.first_layers:
                # A set, because the actor and the critic may share one extractor.
                for extractor in {network.pi_features_extractor, network.vf_features_extractor}:
                    hooks.enter_context(extractor.register_forward_hook(standardise))
            yield


def has_parameters(module: torch.nn.Module) -> bool:
    """Return whether a part of a network has anything to learn."""
    return next(module.parameters(), None) is not None


@torch.no_grad()
def _some_features(network: Any, experience: Experience) -> np.ndarray:
    """Return the actor's features at randomly drawn steps."""
    observations = experience.observations(experience.random_rows(_MEASURED_ROWS))
    features = network.extract_features(observations)
    if isinstance(features, tuple):  # the actor's and the critic's
        features = features[0]
    return features.cpu().numpy()


def _moments(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each feature's mean, and a standard deviation that is safe to divide by."""
    mean = features.mean(axis=0, dtype=float)
    std = features.std(axis=0, dtype=float)
    return mean, np.where(std > 0, np.maximum(std, _LEAST_STD * abs(mean)), 1 + abs(mean))


def _first_layers(network: Any) -> tuple[str, ...]:
    """Return the names of the actor's and the critic's first hidden layers, or else their heads."""
    names = network.state_dict()
    hidden_and_head = (
        ("mlp_extractor.policy_net.0", "action_net"),
        ("mlp_extractor.value_net.0", "value_net"),
    )
    return tuple(
        hidden if f"{hidden}.weight" in names else head for hidden, head in hidden_and_head
    )


def _only_first_layers_read_features(network: Any) -> bool:
    """Return whether the features go nowhere else. That is known only of SB3's own classes."""
    is_of_sb3 = all(
        type(part).__module__.startswith(("stable_baselines3.", "sb3_contrib."))
        for part in (network, network.mlp_extractor)
    )
    uses_sde = getattr(network, "use_sde", False)  # MaskablePPO's networks do not say
    noise_reads_features = uses_sde and not len(network.mlp_extractor.policy_net)
    return is_of_sb3 and not noise_reads_features


def _with_inputs_mapped(
    weights: Weights, layers: tuple[str, ...], *, scale: np.ndarray, shift: np.ndarray
) -> Weights:
    """Return weights whose `layers` give for x what they used to give for scale·x + shift."""
    changed = {}
    for layer in layers:
        matrix = weights[f"{layer}.weight"]
        bias = weights[f"{layer}.bias"]
        changed[f"{layer}.weight"] = (matrix * scale).astype(matrix.dtype)
        changed[f"{layer}.bias"] = (bias + matrix @ shift).astype(bias.dtype)
    return weights | changed


def _with_values_mapped(weights: Weights, *, scale: float, shift: float) -> Weights:
    """Return weights whose critic gives scale·v + shift where it used to give v."""
    return weights | {
        "value_net.weight": weights["value_net.weight"] * scale,
        "value_net.bias": weights["value_net.bias"] * scale + shift,
    }
