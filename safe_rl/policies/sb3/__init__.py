"""Stable-Baselines3 models as policies. Importing this package does not import torch."""

import os
from typing import Any

from safe_rl import _archive
from safe_rl.policies.base import Policy
from safe_rl.policies.sb3.zoo import read_run
from safe_rl.policies.storage import load_policy


def from_sb3(
    model: Any,
    *,
    vec_normalize: Any = None,
    epsilon: float | None = None,
    noise: float | None = None,
    frame_stack: int | None = None,
    custom_objects: dict[str, Any] | None = None,
) -> Policy:
    """A frozen copy of an SB3 model's policy, which takes the env's raw observations.

    Args:
        model: A model, a path to its zip, or an rl-zoo run folder. Files of SB3 hold pickles,
            so load only those that you trust.
        vec_normalize: A VecNormalize or a path to one. A live model's or a run's is found itself.
        epsilon: For DQN and QR-DQN, the chance of a uniform action; 0 means greedy.
        noise: For TD3 and DDPG, the deviation of Gaussian noise on actions scaled to [−1, 1].
        frame_stack: The depth of a VecFrameStack that the policy should do itself.
        custom_objects: Replacements for entries of the zip, as in SB3's `load`.
    """
    from safe_rl.policies.sb3.convert import convert

    return convert(model, vec_normalize, epsilon, noise, frame_stack, custom_objects or {})


def as_policy(policy: Any) -> Policy:
    """A policy from a policy, an agent, an SB3 model, or a path to any of these."""
    if isinstance(policy, Policy):
        return policy
    if isinstance(inner := getattr(policy, "policy", None), Policy):
        return inner
    if isinstance(policy, str | os.PathLike):
        path = _archive.existing(policy)
        file = run.model if path.is_dir() and (run := read_run(path)) else path
        return load_policy(file) if _archive.kind(file) else from_sb3(path)
    if not hasattr(policy, "policy_class"):
        raise ValueError(f"got a {type(policy).__name__}; pass a safe_rl Policy or an SB3 model")
    return from_sb3(policy)
