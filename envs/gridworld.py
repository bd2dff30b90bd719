"""The 4×4 gridworlds of the thesis's §2.5 and §5.6, and policies for them.

The cells are numbered row by row from the top left. The agent starts in cell 0.

     0   1   2   3
     4   5   6   7        5 is the pit
     8   9  10  11
    12  13  14  15        13 is the reward cell, and 15 the goal
"""

from typing import Any

import numpy as np
from gymnasium import spaces

from safe_rl.data.returns import ReturnSpec
from safe_rl.envs import colours
from safe_rl.envs.base import Domain
from safe_rl.policies import Policy, TabularPolicy
from safe_rl.policies.view import View

UP, DOWN, LEFT, RIGHT = range(4)
PIT = 5  # the thesis's cell (2, 2)
REWARD_CELL = 13  # (2, 4)
GOAL = 15  # (4, 4)

_STATES = np.arange(16)
_CELL_PIXELS = 64


def _next_states() -> np.ndarray:
    """Return the cell that each action leads to from each cell, with shape (cells, actions)."""
    row, column = np.divmod(_STATES[:, None], 4)
    next_row = np.clip(row + np.array([-1, 1, 0, 0]), 0, 3)
    next_column = np.clip(column + np.array([0, 0, -1, 1]), 0, 3)
    return 4 * next_row + next_column


_NEXT_STATE = _next_states()
_MOVES_CLOSER = _STATES[:, None] < _NEXT_STATE  # down and right, unless an edge is in the way


class Gridworld(Domain):
    """In this env the agent walks from the cell (1, 1) to the cell (4, 4), within 100 steps.

    Observation: `Discrete(16)`. The cell (x, y) is 4·(y−1) + (x−1), with y growing downwards.
    Actions: 0 up, 1 down, 2 left, 3 right. A move into the edge leaves the agent where it is.
    Reward: −10 for entering (2, 2), +1 for (2, 4), +10 for (4, 4) and −1 for any other cell.
    """

    # No return can exceed 99 rewards of +1 followed by the goal's +10.
    return_spec = ReturnSpec(100, (-10, 10), return_range=(-1000, 109))
    rewards = np.select(
        [_STATES == PIT, _STATES == REWARD_CELL, _STATES == GOAL], [-10.0, 1, 10], default=-1
    )

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.observation_space = spaces.Discrete(16)
        self.action_space = spaces.Discrete(4)

    def initial(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return np.zeros(n, dtype=np.int64)

    def advance(self, state: Any, action: Any, rng: np.random.Generator) -> tuple[Any, Any, Any]:
        state = _NEXT_STATE.take(4 * state + action)  # quicker than [state, action]
        return state, self.rewards[state], state == GOAL

    def baseline_policy(self) -> Policy:
        """Return the uniform policy."""
        return TabularPolicy(self.observation_space, self.action_space)

    def exact_value(self, policy: Policy, spec: ReturnSpec) -> float:
        """Return a policy's expected return, by backward induction over the horizon."""
        policy.check_spaces(self.observation_space, self.action_space)
        probs = np.exp(np.asarray(policy.at(View(_STATES)).table()))
        values = np.zeros(len(_STATES))
        for _ in range(spec.horizon):
            action_values = (self.rewards + spec.gamma * values)[_NEXT_STATE]
            values = (probs * action_values).sum(axis=1)
            values[GOAL] = 0
        return float(values[0])

    def text(self, state: Any) -> str:
        cells = np.full(len(_STATES), ".")
        cells[self.rewards < -1] = "X"
        cells[self.rewards > 0] = "+"
        cells[GOAL] = "G"
        cells[state] = "A"
        return "".join(" ".join(row) + "\n" for row in cells.reshape(4, 4))

    def picture(self, state: Any) -> np.ndarray:
        cells = np.full((len(_STATES), 3), 235, dtype=np.uint8)
        cells[self.rewards < -1] = (214, 96, 77)  # red
        cells[self.rewards > 0] = (184, 225, 134)  # light green
        cells[GOAL] = colours.GOAL
        image = cells.reshape(4, 4, 3).repeat(_CELL_PIXELS, axis=0).repeat(_CELL_PIXELS, axis=1)
        image[::_CELL_PIXELS] = colours.LINE
        image[:, ::_CELL_PIXELS] = colours.LINE

        row, column = divmod(state, 4)
        y, x = np.ogrid[: 4 * _CELL_PIXELS, : 4 * _CELL_PIXELS]
        distance = np.hypot(y - _CELL_PIXELS * (row + 0.5), x - _CELL_PIXELS * (column + 0.5))
        image[distance < 18] = colours.AGENT
        return image


class SimpleGridworld(Gridworld):
    """This is `Gridworld` with every reward −1, and with only 10 steps.

    The baseline policy is worth −9.12, and the best policy −6.
    """

    return_spec = ReturnSpec(10, (-1, 0), return_range=(-10, -6))
    rewards = np.full(16, -1.0)

    def baseline_policy(self) -> Policy:
        """Return a policy that is tuned to the thesis's starting value, 0.22 when normalised."""
        return towards_goal(0.66808)


GridworldVector = Gridworld.make_vector
SimpleGridworldVector = SimpleGridworld.make_vector


def towards_goal(share: float) -> TabularPolicy:
    """Return a policy that moves closer to the goal, down or right, with probability `share`."""
    return TabularPolicy.from_probs(_favouring(_MOVES_CLOSER, share))


def around_pit(share: float) -> TabularPolicy:
    """Return a policy like that of `towards_goal` which does not favour moves into the pit."""
    return TabularPolicy.from_probs(_favouring(_MOVES_CLOSER & (_NEXT_STATE != PIT), share))


def thesis_policy(number: int) -> TabularPolicy:
    """Return one of the policies π1 to π5 of the thesis's §3.12.

    The thesis gives no tables for them. These are built to match the figures that it does give:
    their values, and the probabilities of down and right in the reward cell. π1, π2 and π5 are π3
    or π4 with every probability raised to a power, which flattens or sharpens the policy.
    """
    if number not in range(1, 6):
        raise ValueError(f"the gridworld policies are numbered 1 to 5, not {number!r}")
    table = _pi3_table() if number <= 3 else _pi4_table()
    powers = {1: 0, 2: 1 / 1.1, 3: 1, 4: 1, 5: 1.05}
    table **= powers[number]
    return TabularPolicy.from_probs(table / table.sum(axis=1, keepdims=True))


def _pi3_table() -> np.ndarray:
    """Return the probabilities of π3, which drifts towards the goal and around the pit."""
    table = around_pit(0.71016).probs  # this share is tuned to make π2 worth −2.2
    table[REWARD_CELL] = (0.0985, 0.340, 0.0985, 0.463)
    return table


def _pi4_table() -> np.ndarray:
    """Return the probabilities of π4, which walks to the reward cell and mostly stays there."""
    route = [
        [DOWN, LEFT, LEFT, LEFT],
        [DOWN, DOWN, DOWN, DOWN],
        [DOWN, DOWN, LEFT, LEFT],
        [RIGHT, DOWN, RIGHT, RIGHT],
    ]
    table = _favouring(np.eye(4, dtype=bool)[np.ravel(route)], 0.99)
    table[REWARD_CELL] = (0.0005, 0.993, 0.0005, 0.006)
    return table


def _favouring(favoured: np.ndarray, share: float) -> np.ndarray:
    """Return probabilities that spread `share` evenly over each cell's favoured actions.

    The rest is spread evenly over the other actions. A cell with no favoured action is uniform.
    """
    count = favoured.sum(axis=1, keepdims=True)
    table = np.where(favoured, share / np.maximum(count, 1), (1 - share) / (4 - count))
    return table / table.sum(axis=1, keepdims=True)
