"""`SafePPO` on Gymnasium's toy text, where a policy's value is known by dynamic programming."""

import warnings

import gymnasium as gym
import numpy as np
import torch

import safe_rl as srl
from experiments.trials import Study

ENVS = ("Taxi-v4", "CliffWalking-v1", "FrozenLake8x8-v1")
HORIZON = 200
_MOST_STEPS = 2_000_000
_FURTHEST = 0.9  # of the gap: a run ends there


def exact_value(env: gym.Env, probs: np.ndarray | None) -> float:
    """Of a table of probabilities, by backward induction; for None, the best of any policy."""
    inner = env.unwrapped
    rows = [(s, a, *step) for s in inner.P for a in inner.P[s] for step in inner.P[s][a]]
    state, action, chance, following, reward, ends = map(np.array, zip(*rows, strict=True))
    values = np.zeros(inner.observation_space.n)
    for _ in range(HORIZON):
        q = np.zeros((len(values), inner.action_space.n))
        np.add.at(q, (state, action), chance * (reward + ~ends * values[following]))
        values = q.max(axis=1) if probs is None else (probs * q).sum(axis=1)
    return float(inner.initial_state_distrib @ values)


def run(name: str, seed: int) -> list[float]:
    """The first, the last and the best value, then the steps to half the gap and in all."""
    torch.set_num_threads(1)
    env = gym.make(name, max_episode_steps=HORIZON)
    agent = srl.SafePPO("MlpPolicy", env, seed=seed, device="cpu")

    def value() -> float:
        states = np.arange(env.observation_space.n)
        return exact_value(env, np.exp(agent.policy.distribution(states).table()))

    first = value()
    last = value()
    best = exact_value(env, None)
    half = np.inf
    while agent.num_timesteps < _MOST_STEPS and last - first < _FURTHEST * (best - first):
        with warnings.catch_warnings(action="ignore"):
            agent.learn(1)
        last = value()
        if last >= (first + best) / 2:
            half = min(half, agent.num_timesteps)
    return [first, last, best, half, agent.num_timesteps]


def toy_text(study: Study) -> bool:
    """The steps to close half the gap between the starting policy and the optimum."""
    rows = []
    for name in ENVS[: study.size(1, None)]:
        runs = np.array(study.map(run, [(name, seed) for seed in study.seeds(1, 3)], name))
        first, last, best, half, steps = np.median(runs, axis=0)
        values = (f"{value:.4g}" for value in (first, best))
        thousands = (f"{n / 1000:,.0f}" for n in (half, runs[:, 3].max(), steps))
        rows.append([name, *values, *thousands, f"{last:.4g}", half <= _MOST_STEPS])
    header = ["Environment", "Start", "Optimum", "Half the gap", "Slowest seed", "End", "Value"]
    return study.table("toy-text", header, rows)
