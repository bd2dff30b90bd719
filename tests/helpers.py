from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import safe_rl as srl

ROOT = Path(__file__).parents[1]
V1 = ROOT / "tests" / "release" / "v1"
V2 = ROOT / "tests" / "release" / "v2"

SIMPLE, GRID = "SafeRL/SimpleGridworld-v0", "SafeRL/Gridworld-v0"
CAR, MARKETING = "SafeRL/MountainCarRepeat-v0", "SafeRL/DigitalMarketing-v0"


def baseline_log(episodes, seed=0, env=SIMPLE):
    return srl.collect(env, srl.baseline_policy(env), episodes, seed=seed)


def as_steps(data):
    """The arguments of `from_steps` that describe these episodes."""
    return {
        "episode": np.repeat(np.arange(len(data)), data.lengths),
        "obs": data.observations,
        "action": data.actions,
        "reward": data.rewards,
        "action_prob": np.exp(data.log_probs),
        "step": data.steps,
        "done": data.steps == np.repeat(data.lengths - 1, data.lengths),
        "spec": data.spec,
    }


def assert_mean(samples, expected):
    """Within four standard errors."""
    samples = np.asarray(samples, dtype=float)
    assert abs(samples.mean() - expected) <= 4 * samples.std() / np.sqrt(len(samples)) + 1e-9


class AnySpaces(gym.Env):
    """Three steps of random observations. Larger actions pay more."""

    return_spec = srl.ReturnSpec(3, (0, 1))

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        space = self.action_space
        assert space.contains(action), action
        if isinstance(space, spaces.Box):
            reward = (action - space.low) / (space.high - space.low)
        elif isinstance(space, spaces.MultiBinary):
            reward = action
        else:
            reward = action / (getattr(space, "nvec", getattr(space, "n", 0)) - 1)
        self.steps += 1
        return self.observation_space.sample(), float(np.mean(reward)), self.steps == 3, False, {}
