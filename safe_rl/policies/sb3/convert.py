"""Gathering a policy's parts from a live model, a zip or an rl-zoo run."""

import dataclasses
import os
import warnings
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from safe_rl import _checks
from safe_rl.env_checks.wrappers import is_a, shell
from safe_rl.policies.probes import probe_inputs
from safe_rl.policies.sb3 import files, inputs, normalisers, standalone, zoo
from safe_rl.policies.sb3.network import Blueprint, is_recurrent
from safe_rl.policies.sb3.policy import SB3Policy
from safe_rl.policies.sb3.recurrent import RecurrentPolicy
from safe_rl.storage import archive


def convert(
    model: Any,
    *,
    normaliser: Any,
    epsilon: float | None,
    noise: float | None,
    frame_stack: int | None,
    custom_objects: dict[str, Any],
    deterministic: bool | None,
) -> SB3Policy:
    """Do the work of `from_sb3`, which describes the arguments."""
    if deterministic is not None:
        _checks.flag("deterministic", deterministic)
    if deterministic and (epsilon or noise is not None):
        raise ValueError("a deterministic policy has no epsilon or noise; pass one or the other")
    if noise == 0:
        raise ValueError("noise must be positive; for none at all, pass deterministic=True")
    live = not isinstance(model, str | os.PathLike)
    if live:
        if not hasattr(model, "policy_class"):
            raise ValueError(f"got a {type(model).__name__}; pass an SB3 model, zip or rl-zoo run")
        run = None
        attributes = vars(model)
        weights = model.policy.state_dict()
        normaliser = normalisers.of_live(model) if normaliser is None else normaliser
        depth = _stack_over_normaliser(model.get_env())
    else:
        path, run = zoo.locate(model)
        attributes, weights = files.read_model(path, custom_objects)
        if normaliser is None:
            normaliser = normalisers.of_saved(path, attributes, run)
        depth = run.frame_stack if run else 1
    blueprint = Blueprint.of(attributes, weights)
    if isinstance(normaliser, str | os.PathLike):
        normaliser = files.read_pickle(archive.existing(normaliser))
    raw = normaliser is None or normaliser is False
    statistics = None if raw else inputs.statistics_of(normaliser)
    is_copy = live
    if statistics is None:
        blueprint, statistics = _without_normalising(blueprint)
        is_copy = live and statistics is None

    certified = standalone.acting_of(attributes["policy_class"])
    if certified is not None and epsilon is None and noise is None:
        if deterministic is None:
            deterministic = certified.deterministic
        epsilon = certified.epsilon or None
    if deterministic and isinstance(blueprint.action_space, Box):
        noise = 0.0
        epsilon = None
    elif deterministic:
        epsilon = 0.0
    policy = (RecurrentPolicy if is_recurrent(blueprint.kind) else SB3Policy)(
        blueprint, statistics, depth if frame_stack is None else frame_stack, epsilon, noise
    )
    if run:
        policy = policy.with_provenance(env_recipe=run.recipe)
    policy.probe()  # statistics or weights that do not fit should fail here, not in service
    if is_copy:
        _check_copy(policy, model.policy)
    if blueprint.kwargs.get("use_sde") and noise is None and certified is None:
        warnings.warn(
            "gSDE noise is drawn afresh at every step, since held noise has no per-step "
            "probability. That is a different policy from the model's, and it is the one to deploy",
            stacklevel=3,
        )
    return policy


def _without_normalising(blueprint: Blueprint) -> tuple[Blueprint, inputs.Statistics | None]:
    """Take back out the statistics that `to_sb3` has put into a network, if it has."""
    kwargs = dict(blueprint.kwargs)
    statistics = standalone.statistics_of(kwargs.pop("features_extractor_class", None))
    if statistics is None:
        return blueprint, None
    return dataclasses.replace(blueprint, kwargs=kwargs), statistics


def _stack_over_normaliser(env: Any) -> int:
    """Frames stacked after normalising are the policy's to stack, since it takes raw ones."""
    depth = 1
    for layer in shell(env):
        if is_a(layer, "VecNormalize"):
            return depth
        if is_a(layer, "VecFrameStack"):
            depth = layer.stacked_obs.n_stack
    return 1


def _check_copy(policy: SB3Policy, original: Any) -> None:
    view, training = probe_inputs(policy)[0], original.training
    view = (
        policy.view_after(None, view.observations, view.masks, True)
        if policy.traits.recurrent_parts
        else view
    )
    original.set_training_mode(False)
    try:
        pairs = zip(policy.outputs(view), policy.outputs(view, original), strict=True)
    finally:
        original.set_training_mode(training)
    if not all(np.allclose(ours, theirs, rtol=1e-2, atol=1e-3) for ours, theirs in pairs):
        raise ValueError(
            "the model's network was changed after it was built, so it cannot be copied; "
            "express the change through policy_kwargs or a policy class"
        )
