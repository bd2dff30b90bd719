"""Freezing a live SB3 model as it will be served, and putting frozen weights back into it."""

import copy
import io
import math
from dataclasses import dataclass

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.save_util import (
    load_from_zip_file,
    recursive_getattr,
    save_to_zip_file,
)

from safe_rl.policies import Policy
from safe_rl.policies.sb3 import from_sb3, outputs

_NORMALISER_STATISTICS = ("obs_rms", "ret_rms")
_ROUNDING = 1e-4  # of float32 weights, and of the factorisation that made them orthogonal


@dataclass(frozen=True)
class Frozen:
    """The learner at one moment.

    Attributes:
        policy: The policy that would be served.
        weights: A zip in SB3's format, with all that is needed to learn on from that moment: the
            networks, the optimisers and the statistics of any VecNormalize.
    """

    policy: Policy
    weights: bytes


@dataclass(frozen=True)
class Learner:
    """The live model, and whether it is served as `predict(deterministic=True)` acts."""

    model: BaseAlgorithm
    deterministic: bool

    @property
    def steps_per_update(self) -> int:
        """The length of an on-policy model's rollout. Any other is taken to learn at each step."""
        model = self.model
        return model.n_steps * model.n_envs if isinstance(model, OnPolicyAlgorithm) else 1


def freeze(learner: Learner) -> Frozen:
    """Return a copy of the model that later learning does not change."""
    model = learner.model
    check_finite(model)
    policy = from_sb3(model, deterministic=learner.deterministic)
    _, names = model._get_torch_save_params()  # noqa: SLF001 (SB3 has no public name for it)
    variables = {name: recursive_getattr(model, name) for name in names}
    normaliser = model.get_vec_normalize_env()
    statistics = {
        name: vars(normaliser)[name]
        for name in _NORMALISER_STATISTICS
        if normaliser is not None and name in vars(normaliser)
    }
    file = io.BytesIO()
    save_to_zip_file(
        file, data=statistics, params=model.get_parameters(), pytorch_variables=variables
    )
    return Frozen(policy=policy, weights=file.getvalue())


def restore(model: BaseAlgorithm, weights: bytes) -> None:
    """Put frozen weights back into the model. Its replay buffer and its counters stay."""
    statistics, parameters, variables = load_from_zip_file(io.BytesIO(weights), device=model.device)
    model.set_parameters(parameters, exact_match=True, device=model.device)
    for name, variable in (variables or {}).items():
        if variable is not None:
            recursive_getattr(model, name).data = variable.data
    for name, running in (statistics or {}).items():
        setattr(model.get_vec_normalize_env(), name, copy.deepcopy(running))
    if model.use_sde:
        model.policy.reset_noise(model.n_envs)  # type: ignore[operator]


class Diverged(ValueError):
    """The learner's weights or actions are no longer finite numbers."""


def diverged(what: str) -> Diverged:
    """Return the error for a learner whose weights or actions have turned NaN."""
    return Diverged(
        f"the learner's {what} have turned NaN or infinite, so it was stopped and given the "
        "certified weights again; lower its learning rate, or check the env's observations and "
        "rewards"
    )


def can_sample(model: BaseAlgorithm) -> bool:
    """Return whether the model's network gives a distribution over actions, as DQN's does not."""
    return outputs.is_stochastic(model.policy)


def are_finite(model: BaseAlgorithm) -> bool:
    """Return whether none of the model's weights is NaN or infinite."""
    return all(weight.isfinite().all() for weight in model.policy.parameters())


def check_finite(model: BaseAlgorithm) -> None:
    """Refuse a model with a weight that is NaN or infinite."""
    if not are_finite(model):
        raise diverged("weights")


def is_untrained(model: BaseAlgorithm) -> bool:
    """Return whether the model is surely as SB3 built it.

    A count of 0 steps does not tell: a model that was cloned from demonstrations, or given its
    weights by hand, has that too. So every dense layer must also look freshly initialised.
    """
    layers = [layer for layer in model.policy.modules() if isinstance(layer, torch.nn.Linear)]
    with torch.no_grad():
        return model.num_timesteps == 0 and all(map(_is_as_initialised, layers))


def _is_as_initialised(layer: torch.nn.Linear) -> bool:
    """Return whether a layer has SB3's orthogonal start, or PyTorch's uniform one."""
    weight = layer.weight
    if layer.bias is None or not layer.bias.any():
        singular_values = torch.linalg.svdvals(weight)
        if singular_values.min() > (1 - _ROUNDING) * singular_values.max():
            return True
    limit = (1 + _ROUNDING) / math.sqrt(layer.in_features)
    return all(values.all() and values.abs().max() <= limit for values in layer.parameters())
