"""Finding the env below a model's VecNormalize, and refusing one that would void the promise."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from safe_rl.agents.learning.budgeted.accounts import MOST_STEPS
from safe_rl.data import returns
from safe_rl.data.returns import ReturnSpec, SpecLike
from safe_rl.env_checks import independence, limits, noise, wrappers

SHARED_WITH_A_CALLBACK = (
    "a callback plays episodes in the training env, where no budget would pay for them; give it "
    "an env of its own"
)
# A frozen policy repeats what the first two do to observations. The others leave those alone.
_ALLOWED_OVER_NORMALISER = (
    "VecFrameStack",
    "VecTransposeImage",
    "VecMonitor",
    "VecCheckNan",
    "VecVideoRecorder",
)


def raw_env(model: BaseAlgorithm) -> VecEnv:
    """Return the env that gives raw observations and rewards: the one under any VecNormalize."""
    env = model.get_env()
    if env is None:
        raise ValueError("the model has no env; load it with env=, or call its set_env")
    normaliser = model.get_vec_normalize_env()
    if normaliser is None:
        return env
    stack = wrappers.shell(env)
    for layer in stack[: stack.index(normaliser)]:
        if wrappers.library_name(layer) not in _ALLOWED_OVER_NORMALISER:
            raise ValueError(
                f"{type(layer).__name__} wraps the VecNormalize, so a served policy could not "
                "repeat what it does; put it under the VecNormalize"
            )
    return normaliser.venv


def unnormalised(model: BaseAlgorithm, observation: Any) -> Any:
    """Return the raw form of an observation that the model's VecNormalize gave."""
    normaliser = model.get_vec_normalize_env()
    if normaliser is None or normaliser.observation_space != model.observation_space:
        raise ValueError("this env's observations cannot be made raw; call agent.policy.predict")
    return normaliser.unnormalize_obs(observation)


def spec_of(env: VecEnv, spec: SpecLike, worst_return: float | None) -> ReturnSpec:
    """Return the spec of the env's return, without copying the env or taking a step in it."""
    if type(env).step is not VecEnv.step:
        raise ValueError(
            f"{type(env).__name__} has a step of its own, which would bypass the budget; define "
            "step_async and step_wait instead, as SB3's own wrappers do"
        )
    independence.check_layers(env)
    try:
        return returns.of_env(env, spec, worst_return)
    except limits.NoTimeLimit:  # the env ends its episodes itself
        return returns.unmeasured(MOST_STEPS, worst_return)


def own_noise(env: VecEnv, rng: np.random.Generator) -> AbstractContextManager[list[str]]:
    """Return a block in which no copy of the env replays noise that it or another has used.

    An env that reseeds itself at every reset is refused when the block ends.
    """
    return noise.own_noise(env, int(rng.integers(2**62)), watch_resets=True)


def check_evaluated_elsewhere(callbacks: Sequence[BaseCallback], env: VecEnv) -> None:
    """Refuse an `EvalCallback` that was given the very env in which the model trains."""
    for callback in _with_children(callbacks):
        evaluated = getattr(callback, "eval_env", None)
        if evaluated is not None and wrappers.layers(evaluated)[-1] is wrappers.layers(env)[-1]:
            raise ValueError(SHARED_WITH_A_CALLBACK)


def _with_children(callbacks: Sequence[BaseCallback]) -> Iterator[BaseCallback]:
    for callback in callbacks:
        yield callback
        children = [*getattr(callback, "callbacks", ()), getattr(callback, "callback", None)]
        yield from _with_children([child for child in children if isinstance(child, BaseCallback)])
