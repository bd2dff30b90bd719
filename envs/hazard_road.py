"""A road with hazards, on which the best policy within a limit on the cost is known exactly.

The road is our own invention, and its numbers are arbitrary. They make speed and safety conflict.
"""

from typing import Any

import numpy as np
from gymnasium import spaces

from safe_rl.data.returns import ReturnSpec
from safe_rl.envs import colours
from safe_rl.envs.base import Domain
from safe_rl.policies import Policy, TabularPolicy
from safe_rl.policies.view import View

LENGTH = 10  # stretches of road, each of which takes one step
LANES = 3
_N_ACTIONS = 3
_N_CELLS = LENGTH * LANES  # a cell is one lane of one stretch, numbered LANES·stretch + lane

_START = np.array([0.5, 0.5, 0.0])  # the chance of starting in each lane
_LANE_REWARD = np.arange(1, LANES + 1)
# The chance of a hit. It is written with a row for each lane, and indexed by [stretch, lane].
HAZARD = np.array(
    [
        [0.00, 0.00, 0.00, 0.00, 0.00, 0.00, 0.00, 0.00, 0.00, 0.00],
        [0.02, 0.02, 0.05, 0.30, 0.30, 0.02, 0.02, 0.05, 0.20, 0.30],
        [0.10, 0.10, 0.50, 0.70, 0.60, 0.30, 0.05, 0.10, 0.60, 0.70],
    ]
).T
_SLIP = 0.1  # the chance that a change of lane fails
# The lane that an action aims for, indexed by [lane, action].
_TARGET_LANE = np.clip(np.arange(LANES)[:, None] + np.array([-1, 0, 1]), 0, LANES - 1)
# The chance of each next lane, indexed by [lane, action, next lane].
_TRANSITIONS = (1 - _SLIP) * np.eye(LANES)[_TARGET_LANE] + _SLIP * np.eye(LANES)[:, None]


class HazardRoad(Domain):
    """In this env the agent drives along ten stretches of a road with three lanes.

    Faster lanes pay more, and hold more hazards. The state is 2·cell, plus 1 just after a hit.

    Observation: `Discrete(31)`: 3·stretch + lane, and 30 at the end. It starts in lane 0 or 1.
    Actions: 0 moves to the next slower lane, 1 stays, and 2 moves to the next faster lane. One
        change of lane in ten fails.
    Reward: 1, 2 or 3, by the lane that the stretch is driven in.
    Info: "cost" is 1 after a hit and otherwise 0. "lane" is the present lane, so the info of
        `reset` can define subgroups by the starting lane.
    """

    return_spec = ReturnSpec(LENGTH, (0, LANES), return_range=(LENGTH, LANES * LENGTH))

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.observation_space = spaces.Discrete(_N_CELLS + 1)
        self.action_space = spaces.Discrete(_N_ACTIONS)

    def initial(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return 2 * rng.integers(2, size=n)

    def advance(self, state: Any, action: Any, rng: np.random.Generator) -> tuple[Any, Any, Any]:
        # A vector env also steps the copies that have ended, so their cells are wrapped around.
        stretch, lane = np.divmod(state // 2 % _N_CELLS, LANES)
        slips = rng.random(np.shape(state)) < _SLIP
        lane = np.where(slips, lane, _TARGET_LANE[lane, action])
        hit = rng.random(np.shape(state)) < HAZARD[stretch, lane]
        next_cell = LANES * (stretch + 1) + lane
        return 2 * next_cell + hit, 1.0 * _LANE_REWARD[lane], stretch == LENGTH - 1

    def observe(self, state: Any) -> Any:
        return np.minimum(state // 2, _N_CELLS)

    def info(self, state: Any) -> dict[str, Any]:
        return {"cost": 1.0 * (state % 2), "lane": state // 2 % LANES}

    def baseline_policy(self) -> Policy:
        """Return a cautious policy, which mostly moves towards the slowest lane."""
        return TabularPolicy.from_probs([[0.6, 0.25, 0.15]] * (_N_CELLS + 1))

    def exact_totals(self, policy: Policy, lane: int | None = None) -> np.ndarray:
        """Return the joint distribution of an episode's totals, indexed by [return, cost].

        Args:
            policy: The policy that drives.
            lane: The starting lane to condition on, if any.
        """
        policy.check_spaces(self.observation_space, self.action_space)
        log_probs = policy.at(View(np.arange(_N_CELLS))).table()
        probs = np.exp(np.asarray(log_probs)).reshape(LENGTH, LANES, -1)
        # The chance of being in a lane, with some return and cost so far: [lane, return, cost].
        chances = np.zeros((LANES, LANES * LENGTH + 1, LENGTH + 1))
        chances[:, 0, 0] = _START if lane is None else np.eye(LANES)[lane]
        for stretch in range(LENGTH):
            # l: lane, a: action, n: next lane, r: return, c: cost
            chances = np.einsum("la,lan,lrc->nrc", probs[stretch], _TRANSITIONS, chances)
            for next_lane in range(LANES):
                rewarded = np.roll(chances[next_lane], _LANE_REWARD[next_lane], axis=0)
                with_hit = np.roll(rewarded, 1, axis=1)
                hazard = HAZARD[stretch, next_lane]
                chances[next_lane] = (1 - hazard) * rewarded + hazard * with_hit
        return chances.sum(axis=0)

    def exact_value(self, policy: Policy, spec: ReturnSpec) -> float:
        """Return a policy's expected return."""
        if (spec.horizon, spec.gamma) != (LENGTH, 1):
            raise ValueError("this road's exact values are for its own horizon, without discount")
        chances = self.exact_totals(policy).sum(axis=1)
        return float(chances @ np.arange(len(chances)))

    def exact_cost(self, policy: Policy) -> float:
        """Return a policy's expected number of hits."""
        chances = self.exact_totals(policy).sum(axis=0)
        return float(chances @ np.arange(len(chances)))

    def best_policy(self, at_most: float) -> TabularPolicy:
        """Return the best policy whose expected cost is at most `at_most`, by linear programming.

        The unknowns are the occupancy measure: how often each action is taken in each cell (Altman,
        1999). What leaves each cell must equal what arrives there or starts there.
        """
        from scipy.optimize import linprog

        leaving = np.kron(np.eye(_N_CELLS), np.ones(_N_ACTIONS))
        arriving = np.kron(np.eye(LENGTH, k=-1), _TRANSITIONS.reshape(-1, LANES).T)
        starting = np.pad(_START, (0, _N_CELLS - LANES))
        rewards = np.tile(_TRANSITIONS @ _LANE_REWARD, (LENGTH, 1, 1)).ravel()
        costs = np.einsum("lan,sn->sla", _TRANSITIONS, HAZARD).ravel()
        solution = linprog(
            -rewards, A_ub=[costs], b_ub=[at_most], A_eq=leaving - arriving, b_eq=starting
        )
        if not solution.success:
            raise ValueError(f"no policy has an expected cost of at most {at_most}; raise it")
        # The last row is for the end of the road. The tiny term makes unvisited cells uniform.
        occupancy = np.vstack([solution.x.reshape(-1, _N_ACTIONS), np.ones(_N_ACTIONS)])
        occupancy = occupancy.clip(0) + 1e-15
        return TabularPolicy.from_probs(occupancy / occupancy.sum(axis=1, keepdims=True))

    def text(self, state: Any) -> str:
        cell, was_hit = divmod(state, 2)
        cells = np.where(_hazards_by_cell() >= 0.2, "!", ".")
        cells.flat[cell] = "X" if was_hit else "A"
        return "".join(" ".join(lane) + "\n" for lane in cells.T[::-1])

    def picture(self, state: Any) -> np.ndarray:
        cell, was_hit = divmod(state, 2)
        # The greater the hazard, the redder the cell.
        cells = (235 - _hazards_by_cell()[..., None] * np.array([30, 200, 220])).astype(np.uint8)
        cells.reshape(-1, 3)[cell] = (0, 0, 0) if was_hit else colours.AGENT
        fastest_lane_on_top = cells.transpose(1, 0, 2)[::-1]
        return fastest_lane_on_top.repeat(40, axis=0).repeat(40, axis=1)


HazardRoadVector = HazardRoad.make_vector


def _hazards_by_cell() -> np.ndarray:
    """Return the chance of a hit on entering each cell, with zeros for the starting stretch."""
    return np.pad(HAZARD, ((1, 0), (0, 0)))
