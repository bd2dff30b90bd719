"""Building the learner, and the policy that it starts from."""

import dataclasses
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import ActorCriticPolicy

from safe_rl import _spaces
from safe_rl.policies.base import Policy
from safe_rl.policies.sb3.models import new_model, ppo_for
from safe_rl.policies.sb3.network import Blueprint, is_maskable
from safe_rl.policies.sb3.policy import SB3Policy
from safe_rl.search.ppo import settings
from safe_rl.search.ppo.experience import input_bytes

# The names of the weights of the actor's and the critic's last layers, in SB3's networks.
HEADS = ("action_net.weight", "value_net.weight")
# The most that a default minibatch's inputs take: 128 stacks of four 84×84 frames, as float32.
# Training NatureCNN on them takes about six times that.
_MINIBATCH_BYTES = 128 * (4 * 84 * 84) * 4
_SMALLEST_MINIBATCH = 32  # fewer rows would leave normalised advantages too noisy
_NO_BUFFER = 2  # the fewest `n_steps` that PPO takes; its own rollout buffer is never used


def new_policy(
    kind: Any, observations: spaces.Space, actions: spaces.Space, kwargs: dict[str, Any], seed: int
) -> SB3Policy:
    """Return an untrained network whose heads are 0, so that it acts alike whatever it sees."""
    _spaces.check_action_space(actions)
    parts = observations.values() if isinstance(observations, spaces.Dict) else [observations]
    if any(np.any(getattr(part, "start", 0)) for part in parts):
        raise ValueError(
            f"PPO numbers observations from 0, and the observation space is "
            f"{_spaces.one_line(observations)}; shift them in a wrapper"
        )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = new_model(
            ppo_for(kind),
            kind,
            observation_space=observations,
            action_space=actions,
            policy_kwargs=kwargs,
            n_steps=_NO_BUFFER,
            device="cpu",
        )
    blueprint = Blueprint.of(vars(model), model.policy.state_dict())
    heads = {name: np.zeros_like(blueprint.weights[name]) for name in HEADS}
    blueprint = dataclasses.replace(blueprint, weights=blueprint.weights | heads)
    return SB3Policy(blueprint, statistics=None, frame_stack=1, epsilon=None, noise=None)


def learnable(policy: Policy) -> SB3Policy:
    """Return the policy, or raise `ValueError` if PPO cannot train it."""
    kind = policy.blueprint.kind if isinstance(policy, SB3Policy) else type(policy)
    is_actor_critic = issubclass(kind, ActorCriticPolicy) or is_maskable(kind)
    if type(policy) is not SB3Policy or not is_actor_critic:
        raise ValueError(
            f"PPO cannot train a {kind.__name__} from {kind.__module__}; start from MlpPolicy, "
            "CnnPolicy or MultiInputPolicy, or from a PPO, MaskablePPO, A2C or TRPO model. "
            "Daedalus with search='gradient' takes any policy"
        )
    if policy.epsilon is not None or policy.noise is not None:
        raise ValueError(
            "PPO trains a model's own distribution; leave deterministic, epsilon and noise out"
        )
    return policy


def learner_for(policy: SB3Policy, options: dict[str, Any], device: str) -> PPO:
    """Return a PPO model with the policy's kind of network. Each update sets its weights."""
    blueprint = policy.blueprint
    arguments, optimiser = settings.for_ppo(options)
    least_steps = arguments.pop("n_steps")
    if "batch_size" not in options:
        affordable = max(_MINIBATCH_BYTES // input_bytes(policy), _SMALLEST_MINIBATCH)
        arguments["batch_size"] = min(arguments["batch_size"], affordable)
    with torch.random.fork_rng(devices=[]):
        model = new_model(
            ppo_for(blueprint.kind),
            blueprint.kind,
            observation_space=blueprint.observation_space,
            action_space=blueprint.action_space,
            policy_kwargs=blueprint.kwargs | optimiser,
            n_steps=_NO_BUFFER,
            device=device,
            **arguments,
        )
    model.n_steps = least_steps  # only now, so that no buffer of that size is allocated
    model.set_logger(Logger(None, []))
    return model
