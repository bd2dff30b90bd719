"""MuJoCo's hopper under a speed limit. It needs the `mujoco` extra."""

from typing import Any

from gymnasium.envs.mujoco.hopper_v5 import HopperEnv


class HopperSpeedLimit(HopperEnv):
    """This is Hopper-v5 with a cost: `info["cost"]` is 1 at each step above the speed limit.

    Args:
        speed_limit: The limit on the speed in either direction, in metres a second.
        **kwargs: The arguments of Hopper-v5.
    """

    def __init__(self, speed_limit: float = 0.5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.speed_limit = speed_limit
        # A MuJoCo env is copied and pickled by calling its class again with these arguments.
        self._ezpickle_args = (speed_limit,)
        self._ezpickle_kwargs = kwargs

    def step(self, action: Any) -> tuple[Any, ...]:
        observation, reward, terminated, truncated, info = super().step(action)
        cost = float(abs(info["x_velocity"]) > self.speed_limit)
        return observation, reward, terminated, truncated, info | {"cost": cost}
