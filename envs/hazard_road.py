"""A road with hazards, whose best policy within a limit on the cost is known exactly."""

from typing import Any

import numpy as np
from gymnasium import spaces

from safe_rl.data.returns import ReturnSpec
from safe_rl.envs.base import Domain
from safe_rl.policies import Policy, TabularPolicy
from safe_rl.policies.view import View

LENGTH, LANES = 10, 3
SLOWER, SAME, FASTER = range(3)
_SLIP = 0.1  # the chance that a change of lane fails
_PAY = np.arange(1, LANES + 1)
# The chance of a hit in each lane, on each stretch.
HAZARD = np.array(
    [
        [0.00, 0.00, 0.00, 0.00, 0.00, 0.00, 0.00, 0.00, 0.00, 0.00],
        [0.02, 0.02, 0.05, 0.30, 0.30, 0.02, 0.02, 0.05, 0.20, 0.30],
        [0.10, 0.10, 0.50, 0.70, 0.60, 0.30, 0.05, 0.10, 0.60, 0.70],
    ]
).T
_CELLS = np.arange(LENGTH * LANES)
_AIMED = np.clip(np.arange(LANES)[:, None] + np.arange(-1, 2), 0, LANES - 1)
# The chance of each next lane, by lane and action.
_MOVES = (1 - _SLIP) * np.eye(LANES)[_AIMED] + _SLIP * np.eye(LANES)[:, None]
_START = np.array([0.5, 0.5, 0.0])


class HazardRoad(Domain):
    """Drive ten stretches of a road with three lanes. Faster lanes pay more, and hold more hazards.

    Observation: `Discrete(31)`, 3·stretch + lane, and 30 at the end. It starts in lane 0 or 1.
    Actions: 0 a lane slower, 1 the same, 2 a lane faster. One change in ten fails.
    Reward: 1, 2 or 3 by the lane driven in.
    Info: "cost" is 1 for a hit and otherwise 0. That of `reset` has the "lane".
    """

    return_spec = ReturnSpec(LENGTH, (0, LANES), return_range=(LENGTH, LANES * LENGTH))

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.observation_space = spaces.Discrete(LENGTH * LANES + 1)
        self.action_space = spaces.Discrete(3)

    # A state is 2·cell, plus 1 just after a hit.
    def initial(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return 2 * rng.integers(2, size=n)

    def advance(self, state: Any, action: Any, rng: np.random.Generator) -> tuple[Any, Any, Any]:
        stretch, lane = np.divmod(state // 2 % len(_CELLS), LANES)
        lane = np.where(rng.random(np.shape(state)) < _SLIP, lane, _AIMED[lane, action])
        hit = rng.random(np.shape(state)) < HAZARD[stretch, lane]
        cell = LANES * (stretch + 1) + lane
        return 2 * cell + hit, 1.0 * _PAY[lane], stretch == LENGTH - 1

    def observe(self, state: Any) -> Any:
        return np.minimum(state // 2, len(_CELLS))

    def info(self, state: Any) -> dict[str, Any]:
        return {"cost": 1.0 * (state % 2), "lane": state // 2 % LANES}

    def baseline_policy(self) -> Policy:
        return TabularPolicy.from_probs([[0.6, 0.25, 0.15]] * (len(_CELLS) + 1))

    def exact_totals(self, policy: Policy, lane: int | None = None) -> np.ndarray:
        """The chance of each return (rows) with each cost (columns), from either or one lane."""
        policy.check_spaces(self.observation_space, self.action_space)
        probs = np.exp(np.asarray(policy.at(View(_CELLS)).table())).reshape(LENGTH, LANES, -1)
        chances = np.zeros((LANES, LANES * LENGTH + 1, LENGTH + 1))
        chances[:, 0, 0] = _START if lane is None else np.eye(LANES)[lane]
        for table, hazards in zip(probs, HAZARD, strict=True):
            chances = np.einsum("la,lan,lrc->nrc", table, _MOVES, chances)
            for now, pay, hazard in zip(chances, _PAY, hazards, strict=True):
                paid = np.roll(now, pay, axis=0)
                now[:] = (1 - hazard) * paid + hazard * np.roll(paid, 1, axis=1)
        return chances.sum(axis=0)

    def exact_value(self, policy: Policy, spec: ReturnSpec) -> float:
        """The expected return."""
        if (spec.horizon, spec.gamma) != (LENGTH, 1):
            raise ValueError("this road's exact values are for its own horizon, without discount")
        chances = self.exact_totals(policy).sum(axis=1)
        return float(chances @ np.arange(len(chances)))

    def exact_cost(self, policy: Policy) -> float:
        """The expected number of hits."""
        return float(self.exact_totals(policy).sum(axis=0) @ np.arange(LENGTH + 1))

    def best_policy(self, at_most: float) -> TabularPolicy:
        """The best of all whose expected cost is at most that, by linear programming.

        The unknowns are how often each action is taken in each cell (Altman, 1999).
        """
        from scipy.optimize import linprog

        leaving = np.kron(np.eye(len(_CELLS)), np.ones(3))
        arriving = np.kron(np.eye(LENGTH, k=-1), _MOVES.reshape(-1, LANES).T)
        rewards = np.tile(_MOVES @ _PAY, (LENGTH, 1, 1)).ravel()
        costs = np.einsum("lan,sn->sla", _MOVES, HAZARD).ravel()
        start = np.pad(_START, (0, len(_CELLS) - LANES))
        found = linprog(-rewards, [costs], [at_most], leaving - arriving, start)
        if not found.success:
            raise ValueError(f"no policy has an expected cost of at most {at_most}; raise it")
        counts = np.vstack([found.x.reshape(-1, 3), np.ones(3)]).clip(0) + 1e-15
        return TabularPolicy.from_probs(counts / counts.sum(axis=1, keepdims=True))

    def text(self, state: Any) -> str:
        cells = np.where(np.pad(HAZARD, ((1, 0), (0, 0))) >= 0.2, "!", ".")
        cells.flat[state // 2] = "X" if state % 2 else "A"
        return "".join(" ".join(lane) + "\n" for lane in cells.T[::-1])

    def picture(self, state: Any) -> np.ndarray:
        hazards = np.pad(HAZARD, ((1, 0), (0, 0)))[..., None]
        colours = (235 - hazards * np.array([30, 200, 220])).astype(np.uint8)
        colours.reshape(-1, 3)[state // 2] = (0, 0, 0) if state % 2 else (33, 102, 172)
        return colours.transpose(1, 0, 2)[::-1].repeat(40, axis=0).repeat(40, axis=1)


HazardRoadVector = HazardRoad.make_vector
