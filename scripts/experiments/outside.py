"""Agents that are fed episodes from outside, beside the same agents stepping their own env."""

import itertools
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from scipy import stats

import safe_rl as srl
from experiments.learning import BASELINE_VALUES, MARKETING, SIMPLE, true_value
from experiments.levels import fresh_returns
from experiments.limits import COST, ROAD
from experiments.trials import Study

CARTPOLE = "CartPole-v1"
_MOST_RATIO = 1.25
_GIVE_UP = 20_000  # episodes


@dataclass(frozen=True)
class Task:
    """An agent, with or without its env, and the level that its policy is to reach."""

    build: Callable[..., srl.Daedalus]
    level: float
    signals: tuple[str, ...] = ()


def _daedalus(name: str, rho_minus: float, **settings: Any) -> Callable[..., srl.Daedalus]:
    def build(env: str | None, seed: int) -> srl.Daedalus:
        spec = srl.ReturnSpec.for_env(name)
        start = srl.baseline_policy(name)
        return srl.Daedalus(start, env, rho_minus, spec=spec, seed=seed, **settings)

    return build


def _safe_ppo(env: str | None, seed: int) -> srl.Daedalus:
    made = gym.make(CARTPOLE)
    spaces = None if env else (made.observation_space, made.action_space)
    return srl.SafePPO(
        "MlpPolicy", env, spaces=spaces, spec=srl.ReturnSpec.for_env(made), seed=seed
    )


TASKS = {
    SIMPLE: Task(_daedalus(SIMPLE, BASELINE_VALUES[SIMPLE]), level=-6.1),
    ROAD: Task(_daedalus(ROAD, 12, constraints=[COST]), level=18, signals=("cost",)),
    CARTPOLE: Task(_safe_ppo, level=475),
}
_MARKETING = Task(
    _daedalus(MARKETING, BASELINE_VALUES[MARKETING], episodes_per_iteration=25_000), level=0.055
)


def _has_reached(name: str, level: float, agent: srl.Daedalus) -> bool:
    """Return whether the running policy reaches the level. It is measured after each change."""
    if name == ROAD:
        return srl.envs.exact_value(name, agent.policy) >= level
    if name != CARTPOLE:
        return true_value(name, agent.policy) >= level
    if agent.history[-1].mean_return < level / 2:
        return False
    return fresh_returns(name, agent.policy, 50, agent.num_episodes).mean() >= level


def episodes_needed(name: str, batch: int, seed: int) -> float:
    """Return the episodes until the level, by `learn` for a batch of 0, and else by `observe`."""
    torch.set_num_threads(1)
    task = TASKS.get(name, _MARKETING)
    agent = task.build(None if batch else name, seed)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        for number in itertools.count():
            before = agent.policy.fingerprint
            if batch:
                played = srl.collect(
                    name, agent.policy, batch, seed=10**6 * seed + number, signals=task.signals
                )
                agent.observe(played)
                agent.save(Path(folder, "agent.zip"))
                agent = srl.Daedalus.load(Path(folder, "agent.zip"))
            else:
                agent.learn(total_timesteps=1)  # one whole iteration
            if agent.policy.fingerprint != before and _has_reached(name, task.level, agent):
                return agent.num_episodes
            if agent.num_episodes > _GIVE_UP and number > 40:
                break
    return np.inf


def outside(study: Study) -> bool:
    """The mean episodes to a level, with a save and a load after every batch."""
    rows = []
    for name, task in TASKS.items():
        means = {}
        seeds = study.seeds(1, 20 if name == SIMPLE else 5)  # it needs only a few iterations
        for batch in (0, 1, 35):
            cases = [(name, batch, seed) for seed in seeds]
            means[batch] = np.mean(study.map(episodes_needed, cases, f"{name} by {batch}"))
        is_met = all(means[batch] <= _MOST_RATIO * means[0] + batch for batch in (1, 35))
        rows.append([name, task.level, *(f"{each:,.0f}" for each in means.values()), is_met])
    header = ["Environment", "Level", "`learn`", "Batches of 1", "Batches of 35"]
    return study.table("outside", header, rows)


def large_batches(study: Study) -> bool:
    """Batches of 30,000 on the marketing domain, whose iterations have 25,000."""
    means = []
    cells = []
    for batch, size in ((0, 25_000), (30_000, 30_000)):
        cases = [(MARKETING, batch, seed) for seed in study.seeds(2, 40)]
        counts = np.array(study.map(episodes_needed, cases, MARKETING)) / size
        means.append(counts.mean())
        cells.append(f"{counts.mean():.1f} ± {stats.sem(counts):.1f}")
    row = [MARKETING, _MARKETING.level, *cells, means[1] <= means[0]]
    return study.table("large_batches", ["Environment", "Level", "Iterations", "Batches"], [row])
