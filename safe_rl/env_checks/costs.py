"""Envs whose `step` returns a cost as one of six values, as those of Safety-Gymnasium do."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium as gym

VALUES_WITH_COST = 6  # Gymnasium's own `step` returns five


def with_cost(result: tuple[Any, ...]) -> tuple[Any, ...]:
    """Turn six values from `step` into Gymnasium's five, with the cost in the info as "cost".

    The cost may come after the reward, or after the info.
    """
    if isinstance(result[-1], Mapping):
        observation, reward, cost, terminated, truncated, info = result
    else:
        observation, reward, terminated, truncated, info, cost = result
    # In a vector env's infos, "_cost" flags the copies that reported a cost. Now all of them do.
    info = {key: value for key, value in info.items() if key != "_cost"}
    info["cost"] = cost
    return observation, reward, terminated, truncated, info


@contextmanager
def five_values(envs: Sequence[gym.Env]) -> Iterator[None]:
    """Within this context, let envs that return six values run under Gymnasium's wrappers.

    Those wrappers unpack exactly five values. So the `step` of the layer below them is replaced, on
    that instance, by one that moves the cost into the info.
    """
    patched = []
    for env in envs:
        layer = _below_gymnasiums_wrappers(env)
        if layer is not env and "step" not in vars(layer) and not _has_gymnasiums_step(layer):
            patched.append(layer)
    for layer in patched:
        vars(layer)["step"] = functools.partial(_step_with_five_values, layer.step)
    try:
        yield
    finally:
        for layer in patched:
            vars(layer).pop("step", None)


def _step_with_five_values(step: Callable[[Any], Any], action: Any) -> Any:
    result = step(action)
    return with_cost(result) if len(result) == VALUES_WITH_COST else result


def _has_gymnasiums_step(layer: Any) -> bool:
    """Return whether the layer's `step` is Gymnasium's own, or rl-zoo's patch of one."""
    return type(layer).step.__module__.startswith(("gymnasium.", "rl_zoo3."))


def _below_gymnasiums_wrappers(env: Any) -> Any:
    """Return the outermost layer that is not a wrapper with Gymnasium's own `step`."""
    while isinstance(env, gym.Wrapper) and _has_gymnasiums_step(env):
        env = env.env
    return env
