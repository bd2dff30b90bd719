"""Agents in envs with a rare crash, or in a world that changes under them."""

import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

import safe_rl as srl
from experiments.trials import Study

_CRASH = -200.0
_QUICK_LEARNER = {"n_steps": 32, "n_epochs": 2, "learning_rate": 0.01}
_FLOORS: dict[str, dict[str, Any]] = {
    "0.9": {"rho_minus": 0.9},
    '`"best"`': {"rho_minus": "best", "margin": "10%"},
    '`"initial"`': {"rho_minus": "initial", "margin": "10%"},
    '`"incumbent"`': {"rho_minus": "incumbent", "margin": "10%"},
}
_EPISODES_BEFORE = 600  # both agents have learnt the fast setting by then
_ITERATIONS_ALLOWED = 3


class Press(gym.Env):
    """One step. The slow setting pays about 1, and the fast one about 1.5 unless it crashes."""

    observation_space = gym.spaces.Discrete(1)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, crash_chance: float) -> None:
        self.crash_chance = crash_chance

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        crashed = action == 1 and self.np_random.random() < self.crash_chance
        reward = _CRASH if crashed else self.np_random.normal(1 + action / 2, 0.3)
        return 0, reward, True, False, {}


def press(crash_chance: float) -> Callable[[], gym.Env]:
    """Return a factory of such envs."""
    return lambda: gym.wrappers.TimeLimit(Press(crash_chance), 1)


def rare_crash(seed: int, worst_return: float | None = None) -> srl.Decision:
    """Return SafePPO's first pass, or its last refusal. No policy is worth more than 1."""
    agent = srl.SafePPO(
        "MlpPolicy", press(0.01), 1.01, worst_return=worst_return, seed=seed, **_QUICK_LEARNER
    )
    for _ in range(4):
        decision = agent.learn(1).history[-1].decision
        if decision.passed:
            break
    return decision


SCENARIOS: dict[str, Callable[[int], srl.Decision]] = {
    "`SafePPO` with a rare crash, under a measured range": rare_crash,
    "`SafePPO` with a rare crash, under `worst_return`": functools.partial(
        rare_crash, worst_return=_CRASH
    ),
}


def wearing_out(agent_name: str, floor: str, seed: int) -> list[int]:
    """Return the false alarms before the press wears out, and the iterations to go back after."""
    options = _FLOORS[floor] | {"seed": seed, "spec": "auto"}
    if agent_name == "SafePPO":
        agent = srl.SafePPO("MlpPolicy", press(0), **options, **_QUICK_LEARNER)
    else:
        agent = srl.Daedalus("TabularPolicy", press(0), **options)
    with warnings.catch_warnings(action="ignore"):
        while agent.num_episodes < _EPISODES_BEFORE:
            agent.learn(1)
        false_alarms = sum(record.went_back for record in agent.history)
        agent.set_env(press(0.1))
        iterations = 1
        while not agent.learn(1).history[-1].went_back and iterations <= _ITERATIONS_ALLOWED:
            iterations += 1
    return [false_alarms, iterations]


def going_back(study: Study) -> bool:
    """The fast setting begins to crash one time in ten, after the agent has learnt to use it."""
    rows = []
    seeds = study.seeds(3, 20)
    for agent_name, floor in itertools.product(("Daedalus", "SafePPO"), _FLOORS):
        cases = [(agent_name, floor, seed) for seed in seeds]
        false_alarms, iterations = np.transpose(study.map(wearing_out, cases, agent_name))
        in_time = int((iterations <= _ITERATIONS_ALLOWED).sum())
        rows.append(
            [
                f"`{agent_name}`",
                floor,
                f"{np.count_nonzero(false_alarms)} of {len(seeds)}",
                f"{in_time} of {len(seeds)}",
                f"{iterations.mean():.2f}",
                in_time == len(seeds) and np.count_nonzero(false_alarms) <= len(seeds) / 10,
            ]
        )
    header = ["Agent", "Floor", "Went back before", "Within 3 iterations after", "Mean iterations"]
    return study.table("going_back", header, rows)
