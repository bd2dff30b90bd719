"""Our time over a reference's, both measured in this run."""

import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from scipy import stats

import safe_rl as srl
from experiments.learning import CAR, GRID, MARKETING, SIMPLE
from experiments.trials import Study
from safe_rl import _parallel
from safe_rl.envs.gridworld import around_pit
from safe_rl.estimators.trace import trace

HEADER = [
    "Work",
    "Beside",
    "Measured",
]


def best_times(*works: Callable[[], Any], repeats: int = 5) -> list[float]:
    """The least time of each, taking turns so that a busy spell hits them alike."""
    times = np.empty((repeats, len(works)))
    with _parallel.one_thread():
        for row in times:
            for index, work in enumerate(works):
                began = time.perf_counter()
                work()
                row[index] = time.perf_counter() - began
    return times.min(axis=0).tolist()


def at_most(work: str, beside: str, ours: float, theirs: float, target: float) -> list:
    """A row for a target of the kind "at most so many times its time"."""
    return [
        work,
        beside,
        f"{ours / theirs:.2f}× its time",
        ours <= target * theirs,
    ]


def faster(work: str, beside: str, ours: float, theirs: float, target: float) -> list:
    """A row for a target of the kind "at least so many times faster"."""
    return [
        work,
        beside,
        f"{theirs / ours:.1f}× faster",
        theirs >= target * ours,
    ]


def report(study: Study, name: str, rows: list[list]) -> bool:
    """Print the rows; whether every target was met."""
    return study.table(name, HEADER, rows)


def twenty_step_log(episodes: int) -> tuple[srl.Policy, srl.Episodes]:
    """A candidate, and gridworld episodes of about 20 steps."""
    return around_pit(0.56), srl.collect(GRID, around_pit(0.525), episodes, seed=0)


def _bare_t_test(table: np.ndarray, data: srl.Episodes) -> float:
    ratios = np.log(table)[data.observations, data.actions] - data.log_probs
    sums = np.cumsum(ratios)
    starts = data.offsets[:-1]
    weights = np.exp(sums - np.repeat(sums[starts] - ratios[starts], data.lengths))
    x = np.add.reduceat(weights * data.rewards, starts)
    return x.mean() - stats.t.ppf(0.95, len(x) - 1) * x.std(ddof=1) / np.sqrt(len(x))


def _bounds(study: Study) -> list[list]:
    candidate, data = twenty_step_log(study.size(10_000, 100_000))
    times = best_times(
        lambda: srl.hcope(candidate, data), lambda: _bare_t_test(candidate.probs, data)
    )
    work = f"Default bound, {len(data):,} episodes of {data.lengths.mean():.0f} steps"
    x = np.random.default_rng(0).gamma(2, 50, study.size(4000, 20_000))
    many = np.tile(x, 10)
    ours, scipys, larger = best_times(
        lambda: srl.bounds.lower_bound(x, 0.05, "bca", seed=0),
        lambda: stats.bootstrap((x,), np.mean, n_resamples=2000, batch=100, alternative="greater"),
        lambda: srl.bounds.lower_bound(many, 0.05, "bca", seed=0),
        repeats=2,
    )
    return [
        at_most(work, "a bare NumPy PDIS t-test", *times, 2),
        faster(
            f"BCa, {len(x):,} samples",
            "`scipy.stats.bootstrap`, also 2,000 resamples",
            ours,
            scipys,
            5,
        ),
        at_most(f"BCa, {len(many):,} samples", "a tenth of them", larger, ours, 12),
    ]


def _stepping(env: Any, steps: int) -> Callable[[], None]:
    """Step a vector env with ready actions, for as many steps in all."""
    shape = (-(-steps // env.num_envs), env.num_envs)
    actions = np.random.default_rng(0).integers(env.single_action_space.n, size=shape)

    def work() -> None:
        env.reset(seed=0)
        for action in actions:
            env.step(action)

    return work


def _collect_ours(env_id: str, episodes: int) -> list:
    policy = srl.baseline_policy(env_id)
    sync = gym.make_vec(env_id, 64, "sync")
    steps = len(srl.collect(env_id, policy, episodes, seed=0).rewards)
    times = best_times(
        lambda: srl.collect(env_id, policy, episodes, seed=0), _stepping(sync, 6400), repeats=3
    )
    return faster(
        f"`collect`, {env_id}",
        "`SyncVectorEnv` alone, a step",
        times[0] / steps,
        times[1] / 6400,
        30,
    )


def _collect_foreign(size: int, mode: str, episodes: int) -> list:
    env = gym.make_vec("CartPole-v1", size, mode)
    policy = srl.baseline_policy("CartPole-v1")
    steps = len(srl.collect(env, policy, episodes, seed=0).rewards)
    times = best_times(
        lambda: srl.collect(env, policy, episodes, seed=0), _stepping(env, steps), repeats=3
    )
    work = f"`collect`, {size} CartPoles in `{type(env).__name__}`"
    return at_most(work, "stepping it with ready actions", *times, 2)


def _scoring(algorithm: str, env_id: str, episodes: int) -> list:
    import stable_baselines3
    import torch

    torch.set_num_threads(1)
    model = getattr(stable_baselines3, algorithm)("MlpPolicy", env_id, seed=0, device="cpu")
    policy = srl.from_sb3(model)
    data = srl.collect(env_id, policy, episodes, seed=0)
    observations = torch.tensor(data.observations)
    actor = (
        model.actor.get_action_dist_params if algorithm == "SAC" else model.policy.get_distribution
    )
    times = best_times(lambda: trace(policy, data), lambda: torch.no_grad()(actor)(observations))
    work = f"Scoring {len(data.rewards):,} steps, {algorithm} on {env_id}"
    return at_most(work, "one forward pass of the actor", *times, 1.5)


def speed(study: Study) -> bool:
    """Bounds, collection, scoring and import."""
    rows = _bounds(study)
    rows += [_collect_ours(env, study.size(5000, 30_000)) for env in (SIMPLE, GRID, CAR, MARKETING)]
    rows += [_collect_foreign(size, "sync", study.size(500, 2000)) for size in (8, 16, 64)]
    rows += [
        _scoring("PPO", "CartPole-v1", 4000),
        *(_scoring(a, "Pendulum-v1", 400) for a in ("PPO", "SAC")),
    ]
    imports = (
        lambda n=n: subprocess.run([sys.executable, "-c", f"import {n}"], check=True)
        for n in ("safe_rl", "gymnasium")
    )
    rows.append(at_most("`import safe_rl`", "`import gymnasium`", *best_times(*imports), 3))
    return report(study, "speed", rows)


def kfold(study: Study) -> bool:
    """The cost of cross-validation, on one worker."""
    start = srl.baseline_policy(MARKETING)
    episodes = study.size(5000, 100_000)
    data = srl.collect(MARKETING, start, episodes, seed=0)
    srl.improve(start, data[:100], 0.0432, search="cma")  # so that neither pays for imports
    works = (
        lambda s=s: srl.improve(start, data, 0.0432, search=s, n_jobs=1)
        for s in ("cma-kfold", "cma")
    )
    work = f"k-fold `improve`, {episodes:,} marketing episodes"
    return report(
        study,
        "kfold",
        [at_most(work, "the same without k-fold", *best_times(*works, repeats=1), 25)],
    )
