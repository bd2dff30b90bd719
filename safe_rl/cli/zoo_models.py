"""Builds an SB3 model and its envs from hyperparameters in rl-zoo's form, without running any code.

rl-zoo passes some of its values through `eval`. Here they are parsed: beside literals, they may
name only the activations of `torch.nn` and the few classes that rl-zoo's own files use.
"""

import ast
import dataclasses
import importlib
import inspect
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import (
    ActionNoise,
    NormalActionNoise,
    OrnsteinUhlenbeckActionNoise,
)
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecFrameStack,
    VecNormalize,
)

from safe_rl import _checks
from safe_rl.cli import runs
from safe_rl.cli.environments import EnvFactory
from safe_rl.cli.hyperparams import Config
from safe_rl.env_checks import recipes

ENV_KEYS = (
    "n_envs",
    "normalize",
    "frame_stack",
    "env_kwargs",
    "env_wrapper",
    "vec_env_wrapper",
    "monitor_kwargs",
)
_NOISE_KEYS = ("noise_type", "noise_std")
_NOISES = {"normal": NormalActionNoise, "ornstein-uhlenbeck": OrnsteinUhlenbeckActionNoise}
_CLASSES = {"HerReplayBuffer": HerReplayBuffer, "RMSpropTFLike": RMSpropTFLike}
_PARSED_KEYS = ("policy_kwargs", "replay_buffer_kwargs", "replay_buffer_class")
_SET_BY_FLAGS = ("env", "seed", "verbose", "device", "tensorboard_log", "_init_setup_model")


def algorithm(name: str) -> type[BaseAlgorithm]:
    """Return the class that `--algo` names."""
    package, _, class_name = runs.SB3_ALGORITHMS[name].partition(".")
    try:
        return getattr(importlib.import_module(package), class_name)
    except ModuleNotFoundError as error:
        raise ValueError(f"--algo {name} needs sb3-contrib; install the contrib extra") from error


def model_keys(name: str) -> list[str]:
    """Return the hyperparameters that an algorithm takes."""
    parameters = inspect.signature(algorithm(name)).parameters
    keys = [key for key in parameters if key not in _SET_BY_FLAGS]
    return keys + list(_NOISE_KEYS) if "action_noise" in keys else keys


def make_env(factory: EnvFactory, config: Config, *, in_subprocesses: bool) -> VecEnv:
    """Return the training envs, under their wrappers in rl-zoo's order."""
    of_one_copy = dataclasses.replace(factory, recipe=factory.recipe | {"vec_env_wrapper": []})
    env = make_vec_env(
        of_one_copy,
        n_envs=_checks.count("n_envs", config.get("n_envs", 1)),
        vec_env_cls=SubprocVecEnv if in_subprocesses else DummyVecEnv,
        monitor_kwargs=config.get("monitor_kwargs"),
    )
    env = recipes.wrap(env, factory.recipe)
    normalize = config.get("normalize", False)
    depth = _checks.count("frame_stack", config.get("frame_stack", 1))
    if isinstance(normalize, dict) or _checks.flag("normalize", normalize):
        options = {"gamma": config["gamma"]} if "gamma" in config else {}
        env = VecNormalize(env, **options | (normalize if isinstance(normalize, dict) else {}))
    elif depth > 1:  # frames that are stacked over a VecNormalize are stacked by the policy itself
        env = VecNormalize(env, norm_obs=False, norm_reward=False)
    return VecFrameStack(env, depth) if depth > 1 else env


def model_arguments(name: str, config: Config, env: VecEnv) -> dict[str, Any]:
    """Return those of the hyperparameters that are the model's, as its constructor takes them."""
    parameters = inspect.signature(algorithm(name)).parameters
    arguments = {}
    for key, value in config.items():
        if key not in parameters:
            continue
        if key in _PARSED_KEYS and isinstance(value, str):
            value = _parse(key, value)
        elif isinstance(value, str) and value.startswith("lin_"):
            value = LinearSchedule(float(value.removeprefix("lin_")), end=0.0, end_fraction=1.0)
        elif key == "train_freq" and isinstance(value, list):
            value = tuple(value)
        elif type(parameters[key].default) is int and isinstance(value, float):
            value = _checks.count(key, value, least=-1)
        arguments[key] = value
    if config.get("noise_type"):
        arguments["action_noise"] = _action_noise(config, env.action_space)
    return arguments


def default_policy(name: str, observation_space: spaces.Space) -> str:
    """Return SB3's name for the network that suits these observations."""
    if isinstance(observation_space, spaces.Dict):
        inputs = "MultiInput"
    else:
        inputs = "Cnn" if is_image_space(observation_space) else "Mlp"
    return f"{inputs}LstmPolicy" if name == "ppo_lstm" else f"{inputs}Policy"


def _action_noise(config: Config, action_space: spaces.Space) -> ActionNoise:
    kind = _NOISES[_checks.choice("noise_type", config["noise_type"], _NOISES)]
    deviation = _checks.finite("noise_std", config.get("noise_std"))
    shape = action_space.shape or ()
    return kind(mean=np.zeros(shape), sigma=np.full(shape, deviation))


def _parse(key: str, text: str) -> Any:
    """Return the value that a text such as "dict(activation_fn=nn.ReLU)" spells."""
    try:
        return _evaluate(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError) as error:
        raise ValueError(
            f"{key} is {text!r}; it may hold literals, dict(...), an activation such as nn.ReLU, "
            f"{' and '.join(_CLASSES)}, since no code is run"
        ) from error


def _evaluate(node: ast.expr) -> Any:
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict" and not node.args:
        return {keyword.arg: _evaluate(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.Name) and node.id in _CLASSES:
        return _CLASSES[node.id]
    if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "nn":
        activations = torch.nn.modules.activation
        if node.attr in activations.__all__:
            return getattr(activations, node.attr)
    return ast.literal_eval(node)
