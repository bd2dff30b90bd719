"""How often `SafeLearner` promotes a learner that is just below its floor."""

import warnings
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import A2C
from stable_baselines3.common.vec_env import DummyVecEnv

import safe_rl as srl
from experiments.audit import DELTA, within_delta
from experiments.trials import Study

_FLOOR = 0.6
_SPEC = srl.ReturnSpec(10, return_range=(0, 1))


class Lure(gym.Env):
    """Pays 1 with a chance that tells apart the three ways in which a test's policies act.

    An action of exactly 0 is the starting policy's, and is worth just over the floor. An action of
    exactly 0.5 is the frozen learner's, and is worth just under it. Any other action is the
    exploring learner's, which looks excellent, so that tests are frequent. Wins end at once and
    losses take long, which would fool a test that took episodes in the order in which they end.
    """

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Box(-10, 10, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.steps_left: int | None = None
        return np.zeros(1, np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        if self.steps_left is None:
            chance = {0.0: _FLOOR + 0.01, 0.5: _FLOOR - 1e-9}.get(float(action[0]), 0.95)
            self.wins = self.np_random.random() < chance
            self.steps_left = 1 if self.wins else 4
        self.steps_left -= 1
        has_ended = self.steps_left == 0
        return np.zeros(1, np.float32), float(has_ended and self.wins), has_ended, False, {}


class Lured(A2C):
    """A learner whose mean action becomes 0.5, and whose weights differ at every update."""

    def train(self) -> None:
        with torch.no_grad():
            self.policy.action_net.bias.fill_(0.5)
            self.policy.log_std.uniform_(-2, -1)


def promotions(n_envs: int, delta: float, seed: int, steps: int) -> list[int]:
    """Return the tests and the passes of one run, up to its first pass. Every pass is false."""
    torch.set_num_threads(1)
    env = DummyVecEnv([Lure] * n_envs)
    model = Lured("MlpPolicy", env, policy_kwargs={"net_arch": []}, seed=seed)
    agent = srl.SafeLearner(model, _FLOOR, delta, loss_budget=1000, spec=_SPEC, seed=seed)
    with warnings.catch_warnings(action="ignore"):
        agent.learn(steps, callback=lambda *_: not any(each.decision for each in agent.history))
    verdicts = [record.decision.passed for record in agent.history]
    return [len(verdicts), sum(verdicts)]


def budget(study: Study) -> bool:
    """Print the share of tests that passed. The last row must exceed δ, to show that it can."""
    rows = []
    for name, n_envs, delta in (
        ("One env", 1, DELTA),
        ("8 episodes in flight, wins first", 8, DELTA),
        ("With δ = 0.9, which must exceed 0.05", 8, 0.9),
    ):
        cases = [(n_envs, delta, seed, 4000) for seed in study.seeds(3, 20)]
        tests, passes = np.sum(study.map(promotions, cases, name), axis=0)
        is_met = within_delta(passes, tests) == (delta == DELTA)
        rows.append([name, tests, f"{passes / tests:.3f}", is_met])
    return study.table("budget", ["Run", "Tests", "False passes"], rows)
