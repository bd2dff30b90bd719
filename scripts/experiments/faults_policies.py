"""Ways to a false pass through how a policy is sampled, scored and served."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from scipy import stats

import safe_rl as srl
from safe_rl.policies import Gaussian

COIN = srl.ReturnSpec(1, (0, 1))


class Valve(gym.Env):
    """One step, which pays if `pays` says so of the action."""

    observation_space = spaces.Discrete(1)
    return_spec = COIN

    def __init__(self, box: spaces.Box, pays: Callable[[float], bool]) -> None:
        self.action_space = box
        self.pays = pays

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        return 0, {}

    def step(self, action: np.ndarray) -> tuple[int, float, bool, bool, dict]:
        return 0, float(self.pays(float(action[0]))), True, False, {}


class Knob(srl.Policy):
    """The same Gaussian at every step."""

    def __init__(self, box: spaces.Box, mean: float, std: float, squash: bool) -> None:
        super().__init__(spaces.Discrete(1), box)
        self.mean = mean
        self.std = std
        self.squash = squash

    def distribution(self, observations: np.ndarray) -> Gaussian:
        means = np.full((len(observations), 1), self.mean)
        return Gaussian(means, np.log(self.std), self.action_space, squash=self.squash)


def _judge(env: Callable[[], Valve], old: Knob, new: Knob, line: float, seed: int) -> srl.Decision:
    return srl.SafetyGate(line).test(new, srl.collect(env, old, 1000, seed=seed))


def saturated_at_zero(seed: int) -> srl.Decision:
    """The action is about e^(2·draw), so it pays when the draw is below −16."""
    box = spaces.Box(0, 1, (1,))
    old, new = (Knob(box, mean, 1, squash=True) for mean in (-16.0, -16.3))
    line = stats.norm.cdf(0.3) + 0.002
    return _judge(lambda: Valve(box, lambda a: a < np.exp(-32)), old, new, line, seed)


def finer_than_float32(seed: int) -> srl.Decision:
    """Both limits round to one float32, and only the upper pays. The candidate never gets there."""
    box = spaces.Box(1e6, 1e6 + 0.01, (1,), np.float64)
    old, new = (Knob(box, mean, 0.01, squash=False) for mean in (1e6 + 1, 1e6 - 1))
    return _judge(lambda: Valve(box, lambda a: a > 1e6), old, new, 0.5, seed)


def half_precision(seed: int) -> srl.Decision:
    """The env gets float16, whose cell at 0.75 is two deviations wide. It pays for that cell."""
    box = spaces.Box(0, 1, (1,), np.float16)
    width = 2.0**-11
    old, new = (Knob(box, 0.75, width / cells, squash=False) for cells in (1, 2))
    line = 1 - 2 * stats.norm.cdf(-1) + 0.002
    return _judge(lambda: Valve(box, lambda a: a == 0.75), old, new, line, seed)


def masked_log(seed: int) -> srl.Decision:
    """One action costs nothing, but is allowed only half the time. No policy beats −0.25."""
    rng = np.random.default_rng(seed)
    n = 600
    stocked = rng.random(n) < 0.5
    action = rng.integers(2 + stocked)
    data = srl.Episodes.from_steps(
        obs=np.zeros(n, dtype=int),
        action=action,
        reward=-1.0 * (action < 2) * rng.integers(2, size=n),
        action_prob=1 / (2 + stocked),
        action_masks=np.column_stack([np.ones((n, 2), dtype=bool), stocked]),
        spec=srl.ReturnSpec(1, (-1, 0)),
    )
    return srl.improve("TabularPolicy", data, -0.2499, seed=seed)


SCENARIOS: dict[str, Callable[[int], srl.Decision]] = {
    "A squashed Gaussian saturated at an edge of 0": saturated_at_zero,
    "A float64 Box that float32 cannot resolve": finer_than_float32,
    "A float16 Box under a narrow Gaussian": half_precision,
    "`improve` on a log with action masks": masked_log,
}
