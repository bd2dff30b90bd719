"""The work of `from_sb3`: gathering a policy's parts from a live model, a zip or an rl-zoo run."""

import dataclasses
import os
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from safe_rl import _checks
from safe_rl._types import CustomObjects, PathLike
from safe_rl.env_checks.wrappers import is_a, shell
from safe_rl.policies.probes import probe_inputs
from safe_rl.policies.sb3 import files, inputs, normalisers, standalone, zoo
from safe_rl.policies.sb3.network import Blueprint, is_recurrent
from safe_rl.policies.sb3.policy import SB3Policy
from safe_rl.policies.sb3.recurrent import RecurrentPolicy
from safe_rl.storage import archive

# How far a copy's outputs may lie from the live network's. They are loose, because the live network
# may be on a GPU, and the check only has to notice another architecture.
_RELATIVE_TOLERANCE = 1e-2
_ABSOLUTE_TOLERANCE = 1e-3


@dataclass(frozen=True)
class _ModelParts:
    """What is read off a model, live or saved.

    Attributes:
        attributes: The model's attributes, by SB3's names.
        weights: The state dict of its network.
        vec_normalize: A `VecNormalize` or its path; None or False if there is none.
        frame_stack: How many frames the policy must stack, unless the caller says otherwise.
        run: The rl-zoo run that the model belongs to, if any.
        live_network: The network itself, if the model is live.
    """

    attributes: dict[str, Any]
    weights: Any
    vec_normalize: Any
    frame_stack: int
    run: zoo.Run | None = None
    live_network: Any = None


def convert(
    model: Any,
    *,
    vec_normalize: Any,
    epsilon: float | None,
    noise: float | None,
    frame_stack: int | None,
    custom_objects: CustomObjects,
    deterministic: bool | None,
) -> SB3Policy:
    """Return a model's policy. `from_sb3` describes the arguments."""
    _check_options(deterministic=deterministic, epsilon=epsilon, noise=noise)
    if isinstance(model, str | os.PathLike):
        parts = _read_saved(model, vec_normalize, custom_objects)
    else:
        parts = _read_live(model, vec_normalize)

    blueprint = Blueprint.of(parts.attributes, parts.weights)
    statistics = _statistics_of(parts.vec_normalize)
    is_same_network = True
    if statistics is None:
        blueprint, statistics = _without_normalising(blueprint)
        is_same_network = statistics is None

    # A model from `to_sb3` acts as it was certified, unless the caller says otherwise.
    certified = standalone.acting_of(parts.attributes["policy_class"])
    if certified is not None and epsilon is None and noise is None:
        if deterministic is None:
            deterministic = certified.deterministic
        epsilon = certified.epsilon or None
    if deterministic and isinstance(blueprint.action_space, Box):
        noise = 0.0
        epsilon = None
    elif deterministic:
        epsilon = 0.0

    if frame_stack is None:
        frame_stack = parts.frame_stack
    policy_class = RecurrentPolicy if is_recurrent(blueprint.kind) else SB3Policy
    policy = policy_class(
        blueprint, statistics, frame_stack=frame_stack, epsilon=epsilon, noise=noise
    )
    if parts.run:
        policy = policy.with_provenance(env_recipe=parts.run.recipe)

    policy.probe()  # statistics or weights that do not fit should fail here, not in service
    if parts.live_network is not None and is_same_network:
        _check_copy(policy, parts.live_network)
    if blueprint.kwargs.get("use_sde") and noise is None and certified is None:
        warnings.warn(
            "gSDE noise is drawn afresh at every step, since held noise has no per-step "
            "probability. That is a different policy from the model's, and it is the one to deploy",
            stacklevel=3,
        )
    return policy


def _check_options(
    *, deterministic: bool | None, epsilon: float | None, noise: float | None
) -> None:
    if deterministic is not None:
        _checks.flag("deterministic", deterministic)
    if deterministic and (epsilon or noise is not None):
        raise ValueError("a deterministic policy has no epsilon or noise; pass one or the other")
    if noise == 0:
        raise ValueError("noise must be positive; for none at all, pass deterministic=True")


def _read_live(model: Any, vec_normalize: Any) -> _ModelParts:
    if not hasattr(model, "policy_class"):
        raise ValueError(f"got a {type(model).__name__}; pass an SB3 model, zip or rl-zoo run")
    if vec_normalize is None:
        vec_normalize = normalisers.of_live(model)
    return _ModelParts(
        attributes=vars(model),
        weights=model.policy.state_dict(),
        vec_normalize=vec_normalize,
        frame_stack=_frames_stacked_after_normalising(model.get_env()),
        live_network=model.policy,
    )


def _read_saved(path: PathLike, vec_normalize: Any, custom_objects: CustomObjects) -> _ModelParts:
    file, run = zoo.locate(path)
    attributes, weights = files.read_model(file, custom_objects)
    if vec_normalize is None:
        vec_normalize = normalisers.of_saved(file, attributes, run)
    return _ModelParts(
        attributes=attributes,
        weights=weights,
        vec_normalize=vec_normalize,
        frame_stack=run.frame_stack if run else 1,
        run=run,
    )


def _statistics_of(vec_normalize: Any) -> inputs.Statistics | None:
    """Return the observation statistics of a `VecNormalize` or of its file, if there is one."""
    if isinstance(vec_normalize, str | os.PathLike):
        vec_normalize = files.read_pickle(archive.existing(vec_normalize))
    if vec_normalize is None or vec_normalize is False:
        return None
    return inputs.statistics_of(vec_normalize)


def _without_normalising(blueprint: Blueprint) -> tuple[Blueprint, inputs.Statistics | None]:
    """Split off the statistics that `to_sb3` has put into a network, if it has put any."""
    kwargs = dict(blueprint.kwargs)
    statistics = standalone.statistics_of(kwargs.pop("features_extractor_class", None))
    if statistics is None:
        return blueprint, None
    return dataclasses.replace(blueprint, kwargs=kwargs), statistics


def _frames_stacked_after_normalising(env: Any) -> int:
    """Return the depth of a `VecFrameStack` that wraps a `VecNormalize`, or else 1.

    The policy normalises raw observations itself, so it must also do whatever came after that.
    """
    depth = 1
    for layer in shell(env):  # from the outside in
        if is_a(layer, "VecNormalize"):
            return depth
        if is_a(layer, "VecFrameStack"):
            depth = layer.stacked_obs.n_stack
    return 1


def _check_copy(policy: SB3Policy, live_network: Any) -> None:
    """Refuse a policy whose rebuilt network does not give the live network's outputs."""
    view, _ = probe_inputs(policy)
    if policy.traits.recurrent_parts:  # the two are compared on the first step of an episode
        view = policy.view_after(None, view.observations, view.masks, starts=True)
    was_training = live_network.training
    live_network.set_training_mode(False)
    try:
        copied_outputs = policy.outputs(view)
        live_outputs = policy.outputs(view, live_network)
    finally:
        live_network.set_training_mode(was_training)
    for copied, live in zip(copied_outputs, live_outputs, strict=True):
        if not np.allclose(copied, live, rtol=_RELATIVE_TOLERANCE, atol=_ABSOLUTE_TOLERANCE):
            raise ValueError(
                "the model's network was changed after it was built, so it cannot be copied; "
                "express the change through policy_kwargs or a policy class"
            )
