"""The reward of a step that a time limit ends counts in what SafePPO learns."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import safe_rl as srl
from helpers import SIMPLE
from safe_rl.search.ppo.advantages import advantages

STEPS = 4


class Savings(gym.Env):
    """Action 0 pays `now` at once. Action 1 pays `later` at the last step, which is truncated."""

    observation_space = spaces.Box(0, 1, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, now, later, clock=True):
        self.now = now
        self.later = later
        self.clock = clock

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.saved = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.time += 1
        self.saved += int(action)
        reward = 0.0 if action else self.now
        if self.time == STEPS:
            reward += self.later * self.saved
        observation = np.float32([self.time if self.clock else 0, self.saved]) / STEPS
        return observation, reward, False, False, {}


def savings(**options):
    return lambda: gym.wrappers.TimeLimit(Savings(**options), STEPS)


def textbook(data, values, ratios, goes_on):
    """GAE with γ = 0.9 and λ = 0.8, one step at a time."""
    expected = np.zeros(len(values))
    for start, stop, ended in zip(data.offsets, data.offsets[1:], data.terminated, strict=False):
        last = stop - 1
        after = values[last] if goes_on and not ended else 0
        expected[last] = data.rewards[last] + 0.9 * after - values[last]
        for t in reversed(range(start, last)):
            later = 0.9 * 0.8 * min(ratios[t + 1], 1) * expected[t + 1]
            expected[t] = data.rewards[t] + 0.9 * values[t + 1] - values[t] + later
    return expected


@pytest.mark.parametrize("clock", [False, True])
def test_advantages_are_the_textbook_sums(clock):
    if clock:
        policy = srl.LinearPolicy(Savings.observation_space, Savings.action_space)
        data = srl.collect(savings(now=1, later=2), policy, 20, seed=0, spec="auto")
    else:
        data = srl.collect(SIMPLE, srl.baseline_policy(SIMPLE), 20, seed=0)
        assert 0 < data.terminated.sum() < 15
    rng = np.random.default_rng(0)
    values = rng.normal(size=len(data.rewards))
    ratios = rng.uniform(0, 2, len(data.rewards))
    found = advantages(data, values, ratios, gamma=0.9, gae_lambda=0.8)
    assert found == pytest.approx(textbook(data, values, ratios, goes_on=not clock))


@pytest.mark.parametrize(
    "options",
    [
        {"now": 0.0, "later": 0.25, "clock": False},
        {"now": 0.125, "later": 0.25},
        {"now": 0.25, "later": 0.125},
    ],
    ids=["only later", "more later", "more now"],
)
def test_the_last_reward_counts_once(options):
    """The best return is 1, and that of the start at most 0.75."""
    agent = srl.SafePPO("MlpPolicy", savings(**options), margin="20%", seed=0).learn(4000)
    assert agent.history[-1].mean_return > 0.9
