"""The horizons and the reward ranges of the envs that we know."""

import dataclasses
from typing import Any

import gymnasium as gym
import numpy as np

from safe_rl.env_checks import wrappers
from safe_rl.env_checks.recipes import make_env

Limits = dict[str, Any]
"""The arguments of a `ReturnSpec`, which this package lies too low to import."""

# The least and the greatest reward of one step in Gymnasium's classic control and toy text, by the
# name of the class. They follow from each env's `step`. FrozenLake's are read from its own table.
_REWARD_RANGES = {
    "AcrobotEnv": (-1, 0),
    "BlackjackEnv": (-1, 1.5),
    "CartPoleEnv": (0, 1),
    "CartPoleVectorEnv": (0, 1),
    "CliffWalkingEnv": (-100, 0),
    "Continuous_MountainCarEnv": (-0.1, 100),
    "MountainCarEnv": (-1, 0),
    "PendulumEnv": (-(np.pi**2 + 0.1 * 8**2 + 0.001 * 2**2), 0),  # the worst angle, speed, torque
    "TaxiEnv": (-10, 20),
}
# These envs have no time limit. No hand of blackjack lasts longer than 22 steps, since each card
# adds at least 1. CliffWalking can go on for ever, and its horizon is an arbitrary choice.
_OWN_HORIZONS = {"BlackjackEnv": 22, "CliffWalkingEnv": 200}

# Library wrappers under which an env's limits still hold. (A TimeLimit changes the horizon, which
# is read from it. VecNormalize is taken off before any episode is played.)
_WRAPPERS_THAT_KEEP_LIMITS = {
    # They watch or check.
    "HumanRendering",
    "Monitor",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "VecCheckNan",
    "VecMonitor",
    # They change actions.
    "ActionMasker",
    "ClipAction",
    "RescaleAction",
    # They change observations.
    "DtypeObservation",
    "FilterObservation",
    "FlattenObservation",
    "FrameStackObservation",
    "HistoryWrapper",
    "MaskVelocityWrapper",
    "RescaleObservation",
    "ReshapeObservation",
    "TimeAwareObservation",
    "TimeFeatureWrapper",
    "TransformObservation",
    "VecFrameStack",
    "VecTransposeImage",
    # See above.
    "TimeLimit",
    "VecNormalize",
}


class UnknownLimits(ValueError):
    """This error says that we do not know an env's limits, so the user must give a spec."""


class NoTimeLimit(ValueError):
    """This error says that an env has no time limit, so an automatic spec has no horizon."""


def of(env: Any) -> Limits:
    """Return the limits of an env, an id or a factory.

    Raises:
        UnknownLimits: If the env, or one of its wrappers, is not one that we know.
    """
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


def horizon(env: Any) -> int:
    """Return the longest time limit among an env's copies. Its rewards need not be known.

    Raises:
        NoTimeLimit: If some copy has none.
    """
    time_limits = wrappers.by_copy(env, _time_limit)
    if None in time_limits:
        raise NoTimeLimit(
            "the env has no time limit, so spec='auto' has no horizon; make it with "
            "max_episode_steps= (--env-kwargs max_episode_steps:N), wrap it in TimeLimit, or pass "
            "spec=ReturnSpec(horizon, return_range=(low, high), clip=True)"
        )
    return max(filter(None, time_limits))


def keeps_returns(wrapper: type) -> bool:
    """Return whether a class of wrappers leaves an env's rewards and endings as they are."""
    name = wrappers.library_name(object.__new__(wrapper))
    if name in _WRAPPERS_THAT_KEEP_LIMITS and name != "TimeLimit":
        return True
    # These two base classes let a subclass change only the observations or only the actions.
    return getattr(wrapper, "step", None) in (gym.ObservationWrapper.step, gym.ActionWrapper.step)


def _check_wrappers(stack: list[Any]) -> None:
    """Raise `UnknownLimits` if any of these wrappers may change rewards or endings."""
    for wrapper in stack:
        if wrappers.library_name(wrapper) not in _WRAPPERS_THAT_KEEP_LIMITS:
            raise _unknown(f"the wrapper {type(wrapper).__name__} may change rewards or endings")


def _of_copy(env: Any) -> Limits:
    """Return the limits of one copy: from its `return_spec`, or else from what we know of it."""
    stack = wrappers.shell(env)
    *outer, core = stack
    _check_wrappers(outer)
    time_limit = wrappers.time_limit(stack)
    own_spec = getattr(core, "return_spec", None)
    if own_spec is None:
        return _of_gymnasium(core, time_limit)
    if not dataclasses.is_dataclass(own_spec) or isinstance(own_spec, type):
        raise ValueError(f"the env's return_spec is {own_spec!r}; make it a ReturnSpec")
    fields = dataclasses.asdict(own_spec)
    if time_limit in (None, fields["horizon"]):
        return fields
    # The env's range of returns holds only for its own horizon.
    return fields | {"horizon": time_limit, "return_range": None}


def _of_gymnasium(core: Any, time_limit: int | None) -> Limits:
    """Return the limits of one of Gymnasium's own envs."""
    name = type(core).__name__
    if not type(core).__module__.startswith("gymnasium.envs."):
        raise _unknown(f"the rewards of {name} are unknown")

    # Where only an episode's last step pays, the return has the range of one reward.
    reward_range = _REWARD_RANGES.get(name)
    pays_only_at_the_end = False
    if name == "FrozenLakeEnv":
        moves = [move for state in core.P.values() for moves in state.values() for move in moves]
        rewards = [reward for _, _, reward, _ in moves]
        reward_range = (min(rewards), max(rewards))
        pays_only_at_the_end = all(is_terminal for _, _, reward, is_terminal in moves if reward)
    elif name == "BlackjackEnv":
        reward_range = (-1, 1.5 if core.natural else 1)
        pays_only_at_the_end = True
    elif getattr(core, "_sutton_barto_reward", False):  # an option of CartPole: −1 for a fall
        reward_range = (-1, 0)
        pays_only_at_the_end = True
    if reward_range is None:
        raise _unknown(f"the rewards of {name} are unknown")
    return_range = reward_range if pays_only_at_the_end else None

    steps = time_limit or _OWN_HORIZONS.get(name)
    if steps is None:
        raise _unknown(f"this {name} has no time limit")
    if name == "Continuous_MountainCarEnv":  # each step may cost 0.1, and the goal pays 100 once
        return_range = (-0.1 * steps, 100)
    return {"horizon": steps, "reward_range": reward_range, "return_range": return_range}


def _time_limit(env: Any) -> int | None:
    """Return the time limit of one copy, or the horizon that we give to its class."""
    stack = wrappers.shell(env)
    return wrappers.time_limit(stack) or _OWN_HORIZONS.get(type(stack[-1]).__name__)


def _unknown(cause: str) -> UnknownLimits:
    return UnknownLimits(
        f"{cause}; pass spec='auto' (--spec auto) to certify a return clipped to a measured range, "
        "or spec=ReturnSpec(horizon=..., reward_range=(low, high)) (--horizon and --reward-range)"
    )
