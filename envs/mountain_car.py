"""Mountain car with each action held for 20 steps, as in the thesis's §4.10.2."""

from typing import Any

import numpy as np
from gymnasium import spaces

from safe_rl import _checks
from safe_rl.data.returns import ReturnSpec
from safe_rl.envs import colours
from safe_rl.envs.base import Domain
from safe_rl.policies import LinearPolicy, Policy

# Sutton and Barto's constants, which Gymnasium's MountainCar-v0 uses too.
_LEFT_WALL = -1.2
_GOAL = 0.5
_TOP_SPEED = 0.07
_FORCE = 0.001
_GRAVITY = 0.0025


class MountainCarRepeat(Domain):
    """This is Sutton and Barto's mountain car, in which the agent makes at most 100 decisions.

    Observation: The position in [−1.2, 0.5], and the velocity in [−0.07, 0.07]. The car starts at
        rest, uniformly in [−0.6, −0.4]. The episode ends when it reaches 0.5.
    Actions: 0 reverses, 1 coasts, and 2 drives forward. Each is held for `repeat` steps, or until
        the goal is reached.
    Reward: −1 for each decision. The baseline policy is uniform, and needs 28.5 on average.
    """

    return_spec = ReturnSpec(100, (-1, 0))

    def __init__(self, render_mode: str | None = None, repeat: int = 20) -> None:
        super().__init__(render_mode)
        self.repeat = _checks.count("repeat", repeat)
        self.observation_space = spaces.Box(
            low=np.array([_LEFT_WALL, -_TOP_SPEED], dtype=np.float32),
            high=np.array([_GOAL, _TOP_SPEED], dtype=np.float32),
        )
        self.action_space = spaces.Discrete(3)

    def initial(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return np.column_stack([rng.uniform(-0.6, -0.4, n), np.zeros(n)])

    def advance(self, state: Any, action: Any, rng: np.random.Generator) -> tuple[Any, Any, Any]:
        position, velocity = state.T
        push = _FORCE * (action - 1)
        arrived = position >= _GOAL
        for _ in range(self.repeat):
            velocity = velocity + push - _GRAVITY * np.cos(3 * position)
            velocity = np.minimum(np.maximum(velocity, -_TOP_SPEED), _TOP_SPEED)
            position = np.maximum(position + velocity, _LEFT_WALL)
            velocity = velocity * (position > _LEFT_WALL)  # the wall stops the car
            arrived = arrived | (position >= _GOAL)
        # A car that arrived on the way has been simulated further, so it is put back at the goal.
        state = np.array([np.where(arrived, _GOAL, position), velocity * ~arrived]).T
        return state, np.full_like(position, -1), arrived

    def baseline_policy(self) -> Policy:
        """Return the uniform policy."""
        return LinearPolicy(self.observation_space, self.action_space)

    def picture(self, state: Any) -> np.ndarray:
        position = state[0]
        y, x = np.ogrid[1.35:-1.15:240j, _LEFT_WALL - 0.05 : _GOAL + 0.1 : 400j]
        ground = np.sin(3 * x)
        flag = (abs(x - _GOAL) < 0.008) & (y > ground) & (y < 1.3)
        car = np.hypot((x - position) / 0.045, (y - np.sin(3 * position) - 0.1) / 0.1) < 1
        image = np.full((240, 400, 3), 245, dtype=np.uint8)
        image[y < ground] = (166, 140, 105)  # brown
        image[flag] = colours.GOAL
        image[car] = colours.AGENT
        return image


MountainCarRepeatVector = MountainCarRepeat.make_vector
