"""The 4×4 gridworlds of the thesis's §2.5 and §5.6."""

from typing import Any

import numpy as np
from gymnasium import spaces

from safe_rl.data.returns import ReturnSpec
from safe_rl.envs.base import Domain
from safe_rl.policies import Policy, TabularPolicy
from safe_rl.policies.view import View

UP, DOWN, LEFT, RIGHT = range(4)
_PI3_SHARE = 0.71016  # makes π2 worth −2.2
PIT, PERCH, GOAL = 5, 13, 15  # the cells (2, 2), (2, 4) and (4, 4)
_STATES = np.arange(16)
_Y, _X = np.divmod(_STATES[:, None], 4)
_NEXT = 4 * np.clip(_Y + np.array([-1, 1, 0, 0]), 0, 3) + np.clip(
    _X + np.array([0, 0, -1, 1]), 0, 3
)


class Gridworld(Domain):
    """Walk from (1, 1) to (4, 4), within 100 steps.

    Observation: `Discrete(16)`, the cell (x, y) as 4·(y−1) + (x−1), with y growing downwards.
    Actions: 0 up, 1 down, 2 left, 3 right; a move into the edge stays put.
    Reward: by the cell entered, −10 for (2, 2), +1 for (2, 4), +10 for (4, 4) and −1 elsewhere.
    """

    return_spec = ReturnSpec(100, (-10, 10), return_range=(-1000, 109))
    rewards = np.select([_STATES == PIT, _STATES == PERCH, _STATES == GOAL], [-10.0, 1, 10], -1)

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.observation_space, self.action_space = spaces.Discrete(16), spaces.Discrete(4)

    def initial(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return np.zeros(n, dtype=np.int64)

    def advance(self, state: Any, action: Any, rng: np.random.Generator) -> tuple[Any, Any, Any]:
        state = _NEXT.take(4 * state + action)
        return state, self.rewards[state], state == GOAL

    def baseline_policy(self) -> Policy:
        return TabularPolicy(self.observation_space, self.action_space)

    def exact_value(self, policy: Policy, spec: ReturnSpec) -> float:
        """The expected return, by backward induction over the horizon."""
        policy.check_spaces(self.observation_space, self.action_space)
        probs, value = np.exp(np.asarray(policy.at(View(_STATES)).table())), np.zeros(16)
        for _ in range(spec.horizon):
            value = (probs * (self.rewards + spec.gamma * value)[_NEXT]).sum(axis=1)
            value[GOAL] = 0
        return float(value[0])

    def text(self, state: Any) -> str:
        cells = np.where(self.rewards < -1, "X", np.where(self.rewards > 0, "+", "."))
        cells[GOAL], cells[state] = "G", "A"
        return "".join(" ".join(row) + "\n" for row in cells.reshape(4, 4))

    def picture(self, state: Any) -> np.ndarray:
        colours = np.full((16, 3), 235, dtype=np.uint8)
        colours[self.rewards < -1], colours[self.rewards > 0] = (214, 96, 77), (184, 225, 134)
        colours[GOAL] = (77, 172, 38)
        image = colours.reshape(4, 4, 3).repeat(64, axis=0).repeat(64, axis=1)
        image[::64] = image[:, ::64] = 120
        y, x = np.ogrid[:256, :256]
        image[np.hypot(y - 64 * (state // 4) - 32, x - 64 * (state % 4) - 32) < 18] = (33, 102, 172)
        return image


class SimpleGridworld(Gridworld):
    """`Gridworld` with every reward −1 and 10 steps. The baseline is worth −9.12, the best −6."""

    return_spec = ReturnSpec(10, (-1, 0), return_range=(-10, -6))
    rewards = np.full(16, -1.0)

    def baseline_policy(self) -> Policy:
        return towards_goal(0.66808)


GridworldVector, SimpleGridworldVector = Gridworld.make_vector, SimpleGridworld.make_vector


def _favouring(favoured: np.ndarray, share: float) -> np.ndarray:
    """`share` spread evenly over each state's favoured actions, and the rest over the others."""
    count = favoured.sum(axis=1, keepdims=True)
    table = np.where(favoured, share / np.maximum(count, 1), (1 - share) / (4 - count))
    return table / table.sum(axis=1, keepdims=True)


_CLOSER = _STATES[:, None] < _NEXT  # down and right, where they move


def towards_goal(share: float) -> TabularPolicy:
    """Go down or right, where that moves, with total probability `share`."""
    return TabularPolicy.from_probs(_favouring(_CLOSER, share))


def around_pit(share: float) -> TabularPolicy:
    """`towards_goal`, without favouring the moves into (2, 2)."""
    return TabularPolicy.from_probs(_favouring(_CLOSER & (_NEXT != PIT), share))


def thesis_policy(number: int) -> TabularPolicy:
    """π1 to π5. The thesis gives no tables; these match the figures that it does give."""
    if number not in range(1, 6):
        raise ValueError(f"the gridworld policies are numbered 1 to 5, not {number!r}")
    if number <= 3:
        table, power = around_pit(_PI3_SHARE).probs, (0, 1 / 1.1, 1)[number - 1]
        table[PERCH] = (0.0985, 0.340, 0.0985, 0.463)
    else:
        route = [DOWN, LEFT, LEFT, LEFT, DOWN, DOWN, DOWN, DOWN]
        route += [DOWN, DOWN, LEFT, LEFT, RIGHT, DOWN, RIGHT, RIGHT]
        table, power = _favouring(np.eye(4, dtype=bool)[route], 0.99), (1, 1.05)[number - 4]
        table[PERCH] = (0.0005, 0.993, 0.0005, 0.006)
    table **= power
    return TabularPolicy.from_probs(table / table.sum(axis=1, keepdims=True))
