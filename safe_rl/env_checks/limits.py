"""The horizons and reward ranges of the envs that we know."""

import dataclasses
from typing import Any

import gymnasium as gym
import numpy as np

from safe_rl.env_checks import wrappers
from safe_rl.env_checks.recipes import make_env

Limits = dict[str, Any]  # the arguments of ReturnSpec

# One step's rewards in Gymnasium's classic control and toy text, by the class's name.
_REWARD_RANGES = {
    "AcrobotEnv": (-1, 0),
    "BlackjackEnv": (-1, 1.5),
    "CartPoleEnv": (0, 1),
    "CartPoleVectorEnv": (0, 1),
    "CliffWalkingEnv": (-100, 0),
    "Continuous_MountainCarEnv": (-0.1, 100),
    "MountainCarEnv": (-1, 0),
    "PendulumEnv": (-(np.pi**2 + 0.1 * 8**2 + 0.001 * 2**2), 0),
    "TaxiEnv": (-10, 20),
}
_OWN_HORIZONS = {"BlackjackEnv": 22, "CliffWalkingEnv": 200}  # these have no time limit
_KEEP_REWARDS = {
    *("TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "Monitor"),
    *("RecordVideo", "HumanRendering", "RenderCollection", "ClipAction", "RescaleAction"),
    *("FlattenObservation", "TransformObservation", "RescaleObservation", "DtypeObservation"),
    *("FilterObservation", "ReshapeObservation", "TimeAwareObservation", "FrameStackObservation"),
    *("TimeFeatureWrapper", "ActionMasker", "MaskVelocityWrapper", "HistoryWrapper"),
    *("VecMonitor", "VecNormalize", "VecFrameStack", "VecTransposeImage", "VecCheckNan"),
}


def of(env: Any) -> Limits:
    """The limits of an env, an id or a factory, or an error that asks for them."""
    if isinstance(env, str):
        with make_env(env) as made:
            return of(made)
    if callable(env):
        return of(env())
    _check_wrappers(wrappers.over_copies(env))
    first, *others = wrappers.by_copy(env, _of_copy)
    if any(other != first for other in others):
        raise _unknown("the copies of this env differ in their limits")
    return first


def keeps_returns(wrapper: type) -> bool:
    """Whether a class of wrappers leaves rewards and endings as they are."""
    name = wrappers.library_name(object.__new__(wrapper))
    translators = (gym.ObservationWrapper.step, gym.ActionWrapper.step)
    return name in _KEEP_REWARDS - {"TimeLimit"} or getattr(wrapper, "step", None) in translators


def _check_wrappers(stack: list[Any]) -> None:
    for wrapper in stack:
        if wrappers.library_name(wrapper) not in _KEEP_REWARDS:
            raise _unknown(f"the wrapper {type(wrapper).__name__} may change rewards or endings")


def _of_copy(env: Any) -> Limits:
    stack = wrappers.shell(env)
    _check_wrappers(stack[:-1])
    limit, own = wrappers.time_limit(stack), getattr(stack[-1], "return_spec", None)
    if own is None:
        return _of_gymnasium(stack[-1], limit)
    if not dataclasses.is_dataclass(own) or isinstance(own, type):
        raise ValueError(f"the env's return_spec is {own!r}; make it a ReturnSpec")
    fields = dataclasses.asdict(own)
    if limit in (None, fields["horizon"]):
        return fields
    return fields | {"horizon": limit, "return_range": None}


def _of_gymnasium(core: Any, limit: int | None) -> Limits:
    name = type(core).__name__
    if not type(core).__module__.startswith("gymnasium.envs."):
        raise _unknown(f"the rewards of {name} are unknown")
    rewards, returns = _REWARD_RANGES.get(name), None
    if name == "FrozenLakeEnv":
        moves = [move for state in core.P.values() for moves in state.values() for move in moves]
        paid = [reward for _, _, reward, _ in moves]
        rewards = (min(paid), max(paid))
        returns = rewards if all(ends for _, _, reward, ends in moves if reward) else None
    elif name == "BlackjackEnv":
        rewards = returns = (-1, 1.5 if core.natural else 1)
    elif getattr(core, "_sutton_barto_reward", False):
        rewards = returns = (-1, 0)
    if rewards is None:
        raise _unknown(f"the rewards of {name} are unknown")
    horizon = limit or _OWN_HORIZONS.get(name)
    if horizon is None:
        raise _unknown(f"this {name} has no time limit")
    if name == "Continuous_MountainCarEnv":
        returns = (-0.1 * horizon, 100)
    return {"horizon": horizon, "reward_range": rewards, "return_range": returns}


def horizon(env: Any) -> int:
    """The time limit of an env whose rewards are unknown; of its copies' limits, the longest."""
    found = wrappers.by_copy(env, _time_limit)
    if None in found:
        raise ValueError(
            "the env has no time limit, so spec='auto' has no horizon; make it with "
            "max_episode_steps= (--env-kwargs max_episode_steps:N), wrap it in TimeLimit, or pass "
            "spec=ReturnSpec(horizon, return_range=(low, high), clip=True)"
        )
    return max(filter(None, found))


def _time_limit(env: Any) -> int | None:
    stack = wrappers.shell(env)
    return wrappers.time_limit(stack) or _OWN_HORIZONS.get(type(stack[-1]).__name__)


class Unknown(ValueError):
    """The env does not say what its limits are."""


def _unknown(cause: str) -> Unknown:
    return Unknown(
        f"{cause}; pass spec='auto' (--spec auto) to certify a return clipped to a measured range, "
        "or spec=ReturnSpec(horizon=..., reward_range=(low, high)) (--horizon and --reward-range)"
    )
