"""MuJoCo's hopper under a speed limit. It needs the `mujoco` extra."""

from typing import Any

from gymnasium.envs.mujoco.hopper_v5 import HopperEnv


class HopperSpeedLimit(HopperEnv):
    """Hopper-v5, whose `info["cost"]` is 1 at each step faster than `speed_limit`, in m/s."""

    def __init__(self, speed_limit: float = 0.5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.speed_limit = speed_limit
        self._ezpickle_args, self._ezpickle_kwargs = (speed_limit,), kwargs

    def step(self, action: Any) -> tuple[Any, ...]:
        *results, info = super().step(action)
        return *results, info | {"cost": float(abs(info["x_velocity"]) > self.speed_limit)}
