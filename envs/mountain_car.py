"""Mountain car with each action held for 20 steps (thesis §4.10.2)."""

from typing import Any

import numpy as np
from gymnasium import spaces

from safe_rl import _checks
from safe_rl.data.returns import ReturnSpec
from safe_rl.envs.base import Domain
from safe_rl.policies import LinearPolicy, Policy

_LEFT, _GOAL, _TOP_SPEED = -1.2, 0.5, 0.07


class MountainCarRepeat(Domain):
    """Sutton and Barto's mountain car, within 100 decisions.

    Observation: position in [−1.2, 0.5] and velocity in [−0.07, 0.07]. It starts at rest, uniformly
    in [−0.6, −0.4], and ends at 0.5.
    Actions: 0 reverse, 1 coast, 2 forward, each held for `repeat` steps or until the goal.
    Reward: −1 a decision. The baseline is uniform, and takes 28.5 decisions.
    """

    return_spec = ReturnSpec(100, (-1, 0))

    def __init__(self, render_mode: str | None = None, repeat: int = 20) -> None:
        super().__init__(render_mode)
        self.repeat = _checks.count("repeat", repeat)
        limits = np.array([[_LEFT, -_TOP_SPEED], [_GOAL, _TOP_SPEED]], dtype=np.float32)
        self.observation_space, self.action_space = spaces.Box(*limits), spaces.Discrete(3)

    def initial(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return np.column_stack([rng.uniform(-0.6, -0.4, n), np.zeros(n)])

    def advance(self, state: Any, action: Any, rng: np.random.Generator) -> tuple[Any, Any, Any]:
        position, velocity = state.T
        push, arrived = 0.001 * (action - 1), position >= _GOAL
        for _ in range(self.repeat):
            velocity = velocity + push - 0.0025 * np.cos(3 * position)
            velocity = np.minimum(np.maximum(velocity, -_TOP_SPEED), _TOP_SPEED)
            position = np.maximum(position + velocity, _LEFT)
            velocity = velocity * (position > _LEFT)
            arrived = arrived | (position >= _GOAL)
        state = np.array([np.where(arrived, _GOAL, position), velocity * ~arrived]).T
        return state, np.full_like(position, -1), arrived

    def baseline_policy(self) -> Policy:
        return LinearPolicy(self.observation_space, self.action_space)

    def picture(self, state: Any) -> np.ndarray:
        y, x = np.ogrid[1.35:-1.15:240j, _LEFT - 0.05 : _GOAL + 0.1 : 400j]
        image = np.full((240, 400, 3), 245, dtype=np.uint8)
        image[y < np.sin(3 * x)] = (166, 140, 105)
        image[(abs(x - _GOAL) < 0.008) & (y > np.sin(3 * x)) & (y < 1.3)] = (77, 172, 38)
        car = np.hypot((x - state[0]) / 0.045, (y - np.sin(3 * state[0]) - 0.1) / 0.1) < 1
        image[car] = (33, 102, 172)
        return image


MountainCarRepeatVector = MountainCarRepeat.make_vector
