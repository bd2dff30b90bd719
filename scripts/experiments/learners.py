"""`SafeLearner` on tasks of real size, beside the plain learner."""

import io
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import safe_rl as srl
from experiments import figures
from experiments.trials import Study
from safe_rl.report import plots

_FRESH_EPISODES = 20
_COST_LIMIT = 25
_COST = srl.Constraint("cost", at_most=_COST_LIMIT, limits=(0, 1000))


def ppo(env_id: str, seed: int, **options: Any) -> BaseAlgorithm:
    """Return PPO with SB3's defaults but for its batches, on one env under VecNormalize."""
    env = VecNormalize(make_vec_env(env_id))
    network = {"log_std_init": -1} if "HalfCheetah" in env_id else {}
    return PPO(
        "MlpPolicy", env, batch_size=128, policy_kwargs=network, seed=seed, device="cpu", **options
    )


def exploring_ppo(env_id: str, seed: int) -> BaseAlgorithm:
    """Return the benchmark's PPO with an entropy bonus, so that it explores once it can stand."""
    return ppo(env_id, seed, ent_coef=0.01)


def sac(env_id: str, seed: int, **options: Any) -> BaseAlgorithm:
    """Return SAC with SB3's defaults."""
    return SAC("MlpPolicy", env_id, buffer_size=200_000, seed=seed, device="cpu", **options)


def zoo_sac(env_id: str, seed: int) -> BaseAlgorithm:
    """Return SAC with rl-zoo's settings for MuJoCo, which begin with 10,000 random steps."""
    return sac(env_id, seed, learning_starts=10_000)


def dqn(env_id: str, seed: int) -> BaseAlgorithm:
    """Return DQN with rl-zoo's settings for CartPole."""
    return DQN(
        "MlpPolicy",
        env_id,
        learning_rate=2.3e-3,
        batch_size=64,
        buffer_size=100_000,
        learning_starts=1000,
        target_update_interval=10,
        train_freq=256,
        gradient_steps=128,
        exploration_fraction=0.16,
        exploration_final_eps=0.04,
        policy_kwargs={"net_arch": [256, 256]},
        seed=seed,
        device="cpu",
    )


@dataclass(frozen=True)
class Task:
    """A learner on an env, with the value that its certified policy should reach."""

    build: Callable[[str, int], BaseAlgorithm]
    env: str
    steps: int
    target: float
    seeds: int = 3
    constraints: tuple[srl.Constraint, ...] = ()


TASKS = {
    "dqn-cartpole": Task(dqn, "CartPole-v1", 100_000, target=400),
    "ppo-halfcheetah": Task(ppo, "HalfCheetah-v5", 500_000, target=2000),
    "ppo-hopper": Task(ppo, "Hopper-v5", 500_000, target=2400),
    "ppo-walker": Task(ppo, "Walker2d-v5", 1_000_000, target=2300),
    "sac-halfcheetah": Task(zoo_sac, "HalfCheetah-v5", 150_000, target=3500, seeds=2),
    "ppo-halfcheetah-limit": Task(
        ppo, "SafeRL/HalfCheetahVelocity-v0", 1_500_000, target=2800, constraints=(_COST,)
    ),
    "ppo-hopper-limit": Task(
        exploring_ppo, "SafeRL/HopperVelocity-v0", 2_000_000, target=1400, constraints=(_COST,)
    ),
}


def fresh_means(env_id: str, policy: srl.Policy) -> tuple[float, float]:
    """Return a policy's mean return and mean cost, on episodes with seeds of their own."""
    env = gym.make(env_id)
    total_return = 0.0
    total_cost = 0.0
    for episode in range(_FRESH_EPISODES):
        observation, _ = env.reset(seed=10**6 + episode)
        has_ended = False
        while not has_ended:
            action, _ = policy.predict(observation)
            observation, reward, terminated, truncated, info = env.step(action)
            total_return += float(reward)
            total_cost += info.get("cost", 0.0)
            has_ended = terminated or truncated
    return total_return / _FRESH_EPISODES, total_cost / _FRESH_EPISODES


def worst_stretch(shortfalls: np.ndarray) -> np.ndarray:
    """Return, for each episode, the largest total shortfall of a stretch that ends with it."""
    totals = np.cumsum(shortfalls)
    return totals - np.minimum.accumulate(np.append(0, totals[:-1]))


def largest_share(shortfalls: pd.Series, budgets: pd.Series, actors: pd.Series) -> float:
    """Return the largest share of its budget that a stretch ending uncertified fell short by."""
    stretches = worst_stretch(shortfalls.to_numpy())
    return float((stretches / budgets)[actors != "certified"].max())


def most_of_budget_used(episodes: pd.DataFrame) -> float:
    """Return the largest share of the loss budget that a stretch ending uncertified used."""
    shortfalls = episodes["floor"] - episodes["return"]
    return largest_share(shortfalls, episodes["budget"], episodes["actor"])


def most_of_cost_budget_used(episodes: pd.DataFrame) -> float:
    """Return the largest share of the cost's budget that a stretch ending uncertified used."""
    excesses = episodes["cost"] - _COST_LIMIT
    return largest_share(excesses, episodes["cost_budget"], episodes["actor"])


def guarded(name: str, seed: int, steps: int) -> dict[str, Any]:
    """Train behind the default budget, and measure the certified policy."""
    torch.set_num_threads(1)
    task = TASKS[name]
    agent = srl.SafeLearner(task.build(task.env, seed), constraints=task.constraints, seed=seed)
    began = time.process_time()
    agent.learn(steps)
    seconds = time.process_time() - began
    value, cost = fresh_means(task.env, agent.policy)
    episodes = {column: np.array(values.tolist()) for column, values in agent.episodes.items()}
    return {
        "value": value,
        "cost": cost,
        "seconds_a_step": seconds / agent.num_timesteps,
        "episodes": episodes,
        "decisions": [str(record) for record in agent.history],
    }


def plain(name: str, seed: int, steps: int) -> dict[str, float]:
    """Train the same model with no budget and no constraint, and measure its last policy."""
    torch.set_num_threads(1)
    task = TASKS[name]
    model = task.build(task.env, seed)
    began = time.process_time()
    model.learn(steps)
    seconds = time.process_time() - began
    value, cost = fresh_means(task.env, srl.from_sb3(model, deterministic=True))
    return {"value": value, "cost": cost, "seconds_a_step": seconds / model.num_timesteps}


def measure(name: str, study: Study) -> bool:
    """Print one task's row: the certified policy over its seeds, beside the plain learner."""
    task = TASKS[name]
    steps = study.size(task.steps // 20, task.steps)
    runs = study.map(guarded, [(name, seed, steps) for seed in study.seeds(1, task.seeds)], name)
    [alone] = study.map(plain, [(name, 0, steps)], f"{name}, plain")
    tables = [pd.DataFrame(run["episodes"]) for run in runs]
    plots.save(plots.budget_curve(tables[0], task.env), study.out / f"{name}.png")
    values = [run["value"] for run in runs]
    shares = [table["steps"][table["actor"] == "learner"].sum() / steps for table in tables]
    used = max(map(most_of_budget_used, tables))
    time_ratio = np.median([run["seconds_a_step"] for run in runs]) / alone["seconds_a_step"]
    row = {
        "Env": task.env,
        "Steps": f"{steps:,}",
        "Certified": f"{np.median(values):,.0f} ({min(values):,.0f} to {max(values):,.0f})",
        "Plain": f"{alone['value']:,.0f}",
        "Learner's steps": f"{np.median(shares):.0%}",
        "Time a step": f"{time_ratio:.2f}×",
        "Worst stretch": f"{used:.0%}",
    }
    if task.constraints:
        cost_used = max(map(most_of_cost_budget_used, tables))
        used = max(used, cost_used)
        row["Worst stretch of cost"] = f"{cost_used:.0%}"
        row["Cost"] = f"{np.median([run['cost'] for run in runs]):.1f}"
        row["Cost in training"] = f"{np.median([table['cost'].mean() for table in tables]):.1f}"
    is_met = used <= 1 and (study.quick or np.median(values) >= task.target)
    return study.table(name, list(row), [[*row.values(), is_met]])


_COLLAPSE_ENV = "InvertedDoublePendulum-v5"
_LEARNING_RATE = 1e-3


def collapse_run(seed: int, training_steps: int, steps: int) -> dict[str, Any]:
    """Fine-tune a good SAC model with an empty buffer and ten times its learning rate, twice."""
    torch.set_num_threads(1)
    network = {"policy_kwargs": {"net_arch": [64, 64]}}
    saved = io.BytesIO()
    good = sac(_COLLAPSE_ENV, seed, learning_rate=_LEARNING_RATE, **network)
    good.learn(training_steps).save(saved)

    def reckless() -> BaseAlgorithm:
        options = {"learning_rate": 10 * _LEARNING_RATE, "seed": seed + 1, "device": "cpu"}
        return SAC.load(io.BytesIO(saved.getvalue()), gym.make(_COLLAPSE_ENV), **options)

    alone = reckless().learn(steps)
    agent = srl.SafeLearner(reckless(), seed=seed).learn(steps)
    monitor = alone.get_env().envs[0]
    episodes = {column: np.array(values.tolist()) for column, values in agent.episodes.items()}
    return {"plain": np.array(monitor.get_episode_rewards()), "guarded": episodes}


def collapse(study: Study) -> bool:
    """Plot both runs, and print the worst stretch of each below the guarded run's first floor."""
    [run] = study.map(collapse_run, [study.size((0, 2000, 2000), (0, 20_000, 30_000))], "collapse")
    episodes = pd.DataFrame(run["guarded"])
    floor = episodes["floor"][0]
    figure, panels = figures.panels(2, columns=2)
    rows = []
    series = {"SAC": run["plain"], "SafeLearner": episodes["return"].to_numpy()}
    everything = np.concatenate(list(series.values()))
    room = 0.05 * np.ptp(everything)
    for axes, (name, returns) in zip(panels, series.items(), strict=True):
        stretch = worst_stretch(floor - returns).max()
        rows.append([name, f"{returns.mean():,.0f}", f"{stretch:,.0f}"])
        axes.set(
            xlabel="Episodes",
            ylabel="Return",
            ylim=(everything.min() - room, everything.max() + room),
        )
        axes.set_title(f"{name}: worst stretch {stretch:,.0f} short")
        axes.plot(returns, ".", color=plots.BLUE, label="uncertified")
        axes.axhline(floor, color=plots.GREY, linestyle="--", label="first floor")
    certified = episodes["return"][episodes["actor"] == "certified"]
    panels[1].plot(certified, ".", color=plots.GREEN, label="certified")
    figures.save(study, figure, "collapse")
    rows[-1].append(most_of_budget_used(episodes) <= 1)
    return study.table("collapse", ["Learner", "Mean return", "Worst stretch"], rows)
