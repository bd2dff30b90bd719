"""False passes of agents that set their own range, floor and batch sizes, against exact values."""

import itertools
import warnings
from functools import partial
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np

import safe_rl as srl
from experiments.audit import within_delta
from experiments.trials import Study
from safe_rl.agents.learning import setbacks

_HORIZON = 3
_STATES = 4
_BATCH = 10
_LAX = "`SafePPO` with δ = 0.95 and a floor just out of reach, which must exceed 0.05"
_GOING_BACK = '`SafePPO`, `"best"`, free to go back'
_LUCK = 0.3  # standard deviations: about what a level takes off the first batch's mean
_LEARNER = {"n_steps": 32, "batch_size": 64, "n_epochs": 3, "learning_rate": 0.02}
# Each arm's chances of the rewards. No policy is better than the uniform one by much, or at all.
ARMS = {
    "all arms equal": ([[0.5, 0.5]] * 3, [-1.0, 2.0]),
    "long lower tail": ([[0.5, 0.5, 0, 0], [0.4, 0.57, 0.02, 0.01]], [0.0, 1.0, -3.0, -8.0]),
}
AGENTS: dict[str, dict[str, Any]] = {
    '`SafePPO`, `"best"`': {"search": "sb3", "rho_minus": "best"},
    '`SafePPO`, `"initial"`': {"search": "sb3", "rho_minus": "initial"},
    '`Daedalus`, `"best"`': {"search": "gradient", "rho_minus": "best"},
    _GOING_BACK: {"search": "sb3", "rho_minus": "best"},
    _LAX: {"search": "sb3", "rho_minus": 1.501, "margin": 0, "delta": 0.95},
}


class Arms(gym.Env):
    """An env that states no limits. Its states are random and harmless."""

    def __init__(self, name: str) -> None:
        self.chances, self.rewards = map(np.array, ARMS[name])
        self.observation_space = gym.spaces.Discrete(_STATES)
        self.action_space = gym.spaces.Discrete(len(self.chances))
        self._totals = self.chances.cumsum(axis=1)[:, :-1]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        return int(_STATES * self.np_random.random()), {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        reward = self.rewards[self._totals[action].searchsorted(self.np_random.random())]
        return int(_STATES * self.np_random.random()), reward, False, False, {}

    def value(self, policy: srl.Policy, low: float = -np.inf, high: float = np.inf) -> float:
        """The expected clipped return, over all sequences of rewards."""
        chances = np.exp(policy.distribution(np.arange(_STATES)).table()).mean(0) @ self.chances
        paths = np.array(list(itertools.product(range(len(chances)), repeat=_HORIZON)))
        return float(chances[paths].prod(axis=1) @ self.rewards[paths].sum(axis=1).clip(low, high))


def limited(name: str, luck: float = 0.0) -> gym.Env:
    """With its time limit, and with rewards raised by so many of their standard deviations."""
    env = Arms(name)
    chances = env.chances.mean(axis=0)
    env.rewards += luck * np.sqrt(chances @ env.rewards**2 - (chances @ env.rewards) ** 2)
    return gym.wrappers.TimeLimit(env, _HORIZON)


def floor_trials(name: str, agent: str, seeds: range) -> np.ndarray:
    """Tests, passes, and false passes by the clipped and by the raw return; then tempting tests.

    A test is tempting if the running policy is itself below the floor. An agent would soon go back
    or measure such a floor again, and leave the gate little to refuse. So all but one may not.
    """
    if agent == _GOING_BACK:
        return _count_passes(name, agent, seeds)
    with mock.patch.object(setbacks, "find", return_value=None):
        return _count_passes(name, agent, seeds)


def _count_passes(name: str, agent: str, seeds: range) -> np.ndarray:
    counts = np.zeros(5, dtype=int)
    arms = Arms(name)
    for seed in seeds:
        learns = AGENTS[agent]["search"] == "sb3"
        options = {"margin": "1%", "seed": seed, "n_envs": 8} | AGENTS[agent]
        options |= _LEARNER if learns else {}
        luck = _LUCK if learns else 0.0  # the gradient search tests only what it expects to pass
        run = srl.SafePPO(
            "MlpPolicy" if learns else "TabularPolicy", partial(limited, name, luck), **options
        )
        run.learn(1).set_env(lambda: limited(name))
        while run.num_episodes < 1000:
            spec = run.spec
            before = run.policy
            with warnings.catch_warnings(action="ignore"):
                decision = run.learn(1).history[-1].decision
            if decision.tested:
                clipping = decision.bound.clipping or spec
                limits = (clipping.low, clipping.high)
                floor = decision.threshold
                values = [arms.value(run.policy, *limits), arms.value(run.policy)]
                false = [decision.passed and value < floor for value in values]
                counts += [1, decision.passed, *false, arms.value(before, *limits) < floor]
    return counts


def floors(study: Study) -> bool:
    """A lucky first batch and a margin of 1% put the floor just beside the true value."""
    rows = []
    batches = [range(s, s + _BATCH) for s in range(0, len(study.seeds(_BATCH, 40)), _BATCH)]
    for agent, name in itertools.product(AGENTS, ARMS):
        cases = [(name, agent, batch) for batch in batches]
        tests, passes, false, raw, tempting = np.sum(study.map(floor_trials, cases, agent), axis=0)
        rates = (f"{count / max(tests, 1):.3f}" for count in (false, raw))
        met = within_delta(false, tests) != (agent == _LAX)
        rows.append([agent, name, tests, tempting, passes, *rates, met])
    header = ["Agent", "Problem", "Tests", "Tempting", "Passes", "False", "False, unclipped"]
    return study.table("floors", header, rows)
