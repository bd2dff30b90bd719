"""The work of `to_sb3`: from a frozen network back to a Stable-Baselines3 model."""

from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from safe_rl.policies.sb3 import models, standalone
from safe_rl.policies.sb3.inputs import Statistics
from safe_rl.policies.sb3.network import Blueprint, is_ars


def certified_model(
    blueprint: Blueprint,
    statistics: Statistics | None,
    acting: standalone.Acting,
    *,
    device: str,
    algorithm: Any,
) -> BaseAlgorithm:
    """Return a model with this network, which takes raw observations and acts as `acting` says."""
    algorithm = models.algorithm_for(blueprint.kind, wanted=algorithm)
    policy_kwargs = dict(blueprint.kwargs)
    if statistics is not None:
        if not _has_replaceable_extractor(blueprint):
            raise ValueError(
                f"observation statistics cannot go in front of this {blueprint.kind.__name__}'s "
                "features extractor; serve the policy's own predict, or export it to ONNX"
            )
        policy_kwargs["features_extractor_class"] = standalone.normalising(statistics)
    options: dict[str, Any] = {"device": device}
    if issubclass(algorithm, OffPolicyAlgorithm):
        options["buffer_size"] = 1  # the model only serves, and the default holds a million steps
    with torch.random.fork_rng(devices=[]):
        model = models.new_model(
            algorithm,
            standalone.acting_as_certified(blueprint.kind, acting),
            observation_space=blueprint.observation_space,
            action_space=blueprint.action_space,
            policy_kwargs=policy_kwargs,
            **options,
        )
    weights = {name: torch.tensor(array) for name, array in blueprint.weights.items()}
    model.policy.load_state_dict(weights, strict=False)  # a blueprint has no critics or targets
    model.policy.set_training_mode(False)
    if hasattr(model, "exploration_rate"):
        model.exploration_rate = 0.0  # the network explores by itself, for each observation apart
    return model


def _has_replaceable_extractor(blueprint: Blueprint) -> bool:
    """Return whether the network's features extractor does nothing but flatten observations."""
    names = {*blueprint.kwargs, *blueprint.weights} - {"share_features_extractor"}
    return not is_ars(blueprint.kind) and not any("features_extractor" in name for name in names)
