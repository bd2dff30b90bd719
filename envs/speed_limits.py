"""MuJoCo's hopper and half-cheetah under speed limits. They need the `mujoco` extra."""

from typing import Any

from gymnasium.envs.mujoco.half_cheetah_v5 import HalfCheetahEnv
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv


class SpeedLimit:
    """This mixin gives a MuJoCo env a cost: `info["cost"]` is 1 at each step above a speed limit.

    Args:
        speed_limit: The limit on the speed in either direction, in metres a second.
        **kwargs: The arguments of the MuJoCo env.
    """

    def __init__(self, speed_limit: float = 0.5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.speed_limit = speed_limit
        # A MuJoCo env is copied and pickled by calling its class again with these arguments.
        self._ezpickle_args: Any = (speed_limit,)
        self._ezpickle_kwargs = kwargs

    def step(self, action: Any) -> tuple[Any, ...]:
        observation, reward, terminated, truncated, info = super().step(action)  # type: ignore[misc]
        cost = float(abs(info["x_velocity"]) > self.speed_limit)
        return observation, reward, terminated, truncated, info | {"cost": cost}


class HopperSpeedLimit(SpeedLimit, HopperEnv):
    """This is Hopper-v5 under a speed limit."""


class HalfCheetahSpeedLimit(SpeedLimit, HalfCheetahEnv):
    """This is HalfCheetah-v5 under a speed limit."""
