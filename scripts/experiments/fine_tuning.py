"""What the gate buys: a good model, fine-tuned with a learning rate ten times too high."""

import warnings
from typing import Any

import numpy as np
import torch
from stable_baselines3 import PPO

import safe_rl as srl
from experiments import audit, figures
from experiments.levels import LEVELS, fresh_returns
from experiments.trials import Study
from safe_rl.report import plots

ENV = "CartPole-v1"
RATE = 1e-3
_EPISODES = 100  # fresh ones, for each policy
# Both learners get PPO's own settings, and so neither stops an update early.
_SETTINGS = {"learning_rate": 10 * RATE, "gae_lambda": 0.95, "ent_coef": 0.0, "target_kl": None}


def _good_model(seed: int) -> PPO:
    torch.set_num_threads(1)
    model = PPO("MlpPolicy", ENV, RATE, seed=seed, device="cpu").learn(10_000)
    while fresh_returns(ENV, model, 30, model.num_timesteps).mean() < LEVELS[ENV][0]:
        model.learn(model.n_steps, reset_num_timesteps=False)
    return model


def run(seed: int, updates: int) -> dict[str, Any]:
    """The raw mean return of each policy that ran, under PPO and under `SafePPO`."""
    good = _good_model(seed)
    seeds = iter(range(1000 * seed, 1000 * (seed + 1)))

    def value(policy: Any) -> float:
        return float(fresh_returns(ENV, policy, _EPISODES, next(seeds)).mean())

    plain = PPO("MlpPolicy", ENV, seed=seed, device="cpu", **_SETTINGS)
    plain.policy.load_state_dict(good.policy.state_dict())
    agent = srl.SafePPO(good, ENV, seed=seed, device="cpu", batch_size=64, **_SETTINGS).learn(1)
    start = value(good)
    found = {"plain": [start], "safe": [start], "floor": [agent.gate.threshold], "passed": [True]}
    for _ in range(updates):
        found["plain"].append(value(plain.learn(plain.n_steps, reset_num_timesteps=False)))
        with warnings.catch_warnings(action="ignore"):
            decision = agent.learn(1).history[-1].decision
        found["safe"].append(value(agent.policy) if decision else found["safe"][-1])
        found["floor"].append(decision.threshold)
        found["passed"].append(decision.passed)
    return found | {"tests": agent.gate.tests, "steps": agent.num_timesteps}


def _plot(study: Study, runs: list[dict[str, Any]]) -> None:
    figure, panels = figures.panels(2, columns=2)
    for axes, key, name in zip(panels, ("plain", "safe"), ("PPO", "SafePPO"), strict=True):
        axes.set(title=name, xlabel="Updates", ylabel="Mean return", ylim=(0, 520))
        for found in runs:
            axes.plot(found[key], color=plots.BLUE, alpha=0.7, label="the policy that runs")
            if key == "safe":
                refused = np.flatnonzero(~np.array(found["passed"]))
                axes.plot(found["floor"], "--", color=plots.GREY, lw=1, label="floor")
                where = refused, np.take(found[key], refused)
                axes.plot(*where, "x", color=plots.RED, markersize=4, label="refusal")
    figures.save(study, figure, "fine-tuning")


def fine_tuning(study: Study) -> bool:
    """How often each deploys a policy below `SafePPO`'s floor."""
    cases = [(seed, study.size(5, 20)) for seed in study.seeds(1, 3)]
    runs = study.map(run, cases, "fine-tuning")
    rows = []
    _plot(study, runs)
    floors, passed = (np.array([r[key][1:] for r in runs]) for key in ("floor", "passed"))
    tests = sum(found["tests"] for found in runs)
    for key, name, deployed in (("plain", "PPO", passed | True), ("safe", "`SafePPO`", passed)):
        values = np.array([found[key][1:] for found in runs])
        below = int((deployed & (values < floors)).sum())
        met = key == "plain" or below <= audit.DELTA * tests
        rows.append([name, values.size, deployed.sum(), below, f"{values.min():.0f}", met])
    header = ["Learner", "Updates", "Deployed", "Below the floor", "Worst mean return"]
    return study.table("fine-tuning", header, rows)
