"""Envs whose `step` returns a cost among six values."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium as gym


def with_cost(result: tuple[Any, ...]) -> tuple[Any, ...]:
    """Six values from `step` as five, with the cost in the info.

    The cost may come after the reward, or after the info.
    """
    at = 2 if isinstance(result[-1], Mapping) else 5
    *others, info = result[:at] + result[at + 1 :]
    return *others, {**{k: v for k, v in info.items() if k != "_cost"}, "cost": result[at]}


@contextmanager
def five_values(envs: Sequence[gym.Env]) -> Iterator[None]:
    """For a while, hand five values to any of Gymnasium's wrappers, which take no more."""
    inner = [layer for env in envs if (layer := _below_wrappers(env)) is not env]
    inner = [x for x in inner if "step" not in vars(x) and not _is_gymnasiums(x)]
    for layer in inner:

        def step(action: Any, own: Any = layer.step) -> Any:
            result = own(action)
            return result if len(result) != 6 else with_cost(result)

        vars(layer)["step"] = step
    try:
        yield
    finally:
        for layer in inner:
            vars(layer).pop("step", None)


def _is_gymnasiums(layer: Any) -> bool:
    return type(layer).step.__module__.startswith(("gymnasium.", "rl_zoo3."))


def _below_wrappers(env: Any) -> Any:
    while isinstance(env, gym.Wrapper) and _is_gymnasiums(env):
        env = env.env
    return env
