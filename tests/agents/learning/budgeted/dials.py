"""Small envs whose returns are known, and SB3 learners whose weights a test moves at will."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import A2C, TD3
from stable_baselines3.common.vec_env import DummyVecEnv

import safe_rl as srl

UNIT = srl.ReturnSpec(50, return_range=(0, 1))


class Dial(gym.Env):
    """An episode returns (1 + its mean action) / 2, and costs 10 times what that exceeds 0.8.

    It ends itself after a random number of steps, and notes every episode in `log` as it starts.
    """

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, log=None, lengths=(2, 2), coin=False):
        self.log = [] if log is None else log
        self.lengths = lengths
        self.coin = coin
        self.breaks_above = np.inf

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.length = int(self.np_random.integers(*self.lengths, endpoint=True))
        self.episode = {"actions": [], "return": None}
        return np.ones(1, np.float32), {}

    def step(self, action):
        actions = self.episode["actions"]
        if not actions:
            self.log.append(self.episode)
        actions.append(float(action[0]))
        observation = np.array([1 - len(actions) / self.length], np.float32)
        if len(actions) < self.length:
            return observation, 0.0, False, False, {"cost": 0.0}
        value = (1 + np.mean(actions)) / 2
        if value > self.breaks_above:
            value = 0.0
        reward = float(self.np_random.random() < value) if self.coin else value
        self.episode["return"] = reward
        return observation, reward, False, True, {"cost": 10 * max(value - 0.8, 0)}


def dials(n_envs=1, **options):
    """Return a VecEnv of dials, and the log that they share."""
    log = []
    return DummyVecEnv([lambda: Dial(log, **options)] * n_envs), log


def set_value(model, value):
    """Make the model's episodes worth `value`, whether it samples or not."""
    action = 2 * value - 1
    with torch.no_grad():
        if isinstance(model, TD3):
            layer = model.actor.mu[-2]
            action = np.arctanh(np.clip(action, -0.9999, 0.9999))
        else:
            layer = model.policy.action_net
            model.policy.log_std.fill_(-10)
        layer.weight.zero_()
        layer.bias.fill_(action)


class _Scripted:
    """Takes the value that `script(model)` gives at each update, unless that is None."""

    def train(self, *args, **kwargs):
        if (value := self.script(self)) is not None:
            set_value(self, value)

    def _excluded_save_params(self):
        return [*super()._excluded_save_params(), "script"]


class ScriptedA2C(_Scripted, A2C):
    pass


class ScriptedTD3(_Scripted, TD3):
    pass


def scripted(env, start, script, kind=ScriptedA2C, seed=0):
    """Return a learner that starts at one value, and then follows a script."""
    options = {"learning_starts": 0, "buffer_size": 20_000} if kind is ScriptedTD3 else {}
    model = kind("MlpPolicy", env, policy_kwargs={"net_arch": [2]}, seed=seed, **options)
    model.script = script
    set_value(model, start)
    return model


def worst_overdraft(episodes, returns):
    """Return how far any stretch that ends with an uncertified episode exceeds its budget.

    It tries every stretch, and knows nothing of the running debt.
    """
    short = np.append(0, np.cumsum(episodes["floor"].to_numpy() - returns))
    ends = np.flatnonzero(episodes["actor"] != "certified")
    return max((short[end + 1] - short[: end + 1]).max() - episodes["budget"][end] for end in ends)
