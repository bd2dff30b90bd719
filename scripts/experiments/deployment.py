"""Deploying SB3 models that are trained here, from fixed seeds."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import safe_rl as srl
from experiments.trials import Study

CARTPOLE = "CartPole-v1"
PENDULUM = "Pendulum-v1"
_STAGE_RHO = 100


def _value(env: str, policy: srl.Policy, episodes: int) -> float:
    return float(srl.collect(env, policy, episodes, seed=10**9).returns.mean())


def checkpoints(
    folder: Path,
    name: str,
    env: str,
    make: Callable[[], Any],
    stride: int,
    wanted: list,
    confirm: int = 0,
    **options: Any,
) -> list[Path]:
    """Train until each range of values in `wanted` has had a checkpoint; keep the first of each.

    Args:
        confirm: Episodes that measure a checkpoint again, if 64 put it near a range.
    """
    files = [folder / "models" / f"{name}_{index}.zip" for index in range(len(wanted))]
    if all(file.exists() for file in files):
        return files
    import torch

    torch.set_num_threads(1)
    model = make()
    for _ in range(300):
        policy = srl.from_sb3(model.learn(stride, reset_num_timesteps=False), **options)
        returns = srl.collect(env, policy, 64, seed=0).returns
        value = returns.mean()
        error = returns.std() / 8
        missing = (ends for file, ends in zip(files, wanted, strict=True) if not file.exists())
        if confirm and any(low - error <= value <= high + error for low, high in missing):
            value = srl.collect(env, policy, confirm, seed=1).returns.mean()
        for file, (low, high) in zip(files, wanted, strict=True):
            if low <= value <= high and not file.exists():
                policy.save(file)
        if all(file.exists() for file in files):
            return files
    raise RuntimeError(f"{name} never reached all of {wanted}")


def _blend_trial(incumbent: Path, candidate: Path, seed: int) -> list[float]:
    decision = srl.SafeDeployment(incumbent, CARTPOLE, seed=seed).propose(
        candidate, 2000, blend=True
    )
    return [decision.passed, decision.weight]


def _mixture_value(incumbent: Path, candidate: Path, weight: float) -> float:
    return _value(
        CARTPOLE, srl.Mixture(*map(srl.load_policy, (incumbent, candidate)), weight), 1000
    )


def blend(study: Study) -> bool:
    """Two PPO checkpoints on CartPole, in both orders."""
    from stable_baselines3 import PPO

    make = functools.partial(PPO, "MlpPolicy", CARTPOLE, n_steps=512, seed=0, device="cpu")
    early, late = checkpoints(study.out, "ppo", CARTPOLE, make, 512, [(180, 220), (475, 500)])
    seeds = study.seeds(3, 20)
    forward = study.map(_blend_trial, [(early, late, seed) for seed in seeds], "blend")
    swapped = study.map(_blend_trial, [(late, early, seed) for seed in seeds], "blend, swapped")
    passed = [weight for ok, weight in forward if ok]
    weights = sorted({0.0, 1.0, *passed})
    found = study.map(_mixture_value, [(early, late, w) for w in weights], "true values")
    values = dict(zip(weights, found, strict=True))
    gains = [values[weight] - values[0] for weight in passed] or [0]
    good = sum(gain >= 30 for gain in gains)
    false = sum(ok for ok, _ in swapped)
    met = [good >= 0.8 * len(seeds), false <= 0.05 * len(seeds)]
    rows = [
        [
            f"{values[0]:.0f} → {values[1]:.0f}",
            f"{len(passed)} of {len(seeds)}",
            f"median {np.median(gains):.0f}, least {min(gains):.0f}",
            f"{np.median(passed or [0]):g}",
            met[0],
        ],
        [f"{values[1]:.0f} → {values[0]:.0f}", f"{false} of {len(seeds)}", "", "", met[1]],
    ]
    study.table("blend", ["Incumbent → candidate", "Passed", "True gain", "Median weight"], rows)
    return all(met)


def _returns(file: Path) -> np.ndarray:
    return srl.collect(CARTPOLE, file, 2000, seed=0).returns


def _stage_trials(files: list[Path], pools: list[np.ndarray], seeds: range) -> list[list[float]]:
    """Traffic is drawn from each policy's pool of real returns, whose mean is then the truth."""
    policies = [srl.load_policy(file) for file in files]
    results = []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        spec = srl.ReturnSpec.for_env(CARTPOLE)
        trial = srl.SafeDeployment(policies[0], None, _STAGE_RHO, seed=seed, spec=spec).stage(
            policies[1]
        )
        lowest = np.inf
        episodes = 0
        while trial.status == "running" and episodes < 20_000:
            assignment = trial.assign()
            episodes = episodes + 1
            trial.record(assignment, rng.choice(pools[assignment.arm == "candidate"]))
            lowest = min(
                lowest, (1 - trial.share) * pools[0].mean() + trial.share * pools[1].mean()
            )
        results.append(
            [
                trial.status == "promoted",
                trial.status == "withdrawn",
                lowest >= _STAGE_RHO,
                episodes,
            ]
        )
    return results


def stage(study: Study) -> bool:
    """Greedy DQN checkpoints on CartPole."""
    from stable_baselines3 import DQN

    settings = {"learning_rate": 2e-3, "batch_size": 64, "learning_starts": 1000, "train_freq": 256}
    settings |= {"gradient_steps": 64, "target_update_interval": 10, "exploration_final_eps": 0.1}
    make = functools.partial(DQN, "MlpPolicy", CARTPOLE, seed=0, device="cpu", **settings)
    wanted = [(130, 180), (210, 500), (15, 80)]
    files = checkpoints(study.out, "dqn", CARTPOLE, make, 256, wanted, epsilon=0)
    pools = study.map(_returns, [(file,) for file in files], "returns")
    runs = len(study.seeds(10, 100))
    rows = []
    for index, outcome in ((1, 0), (2, 1)):
        pair = ([files[0], files[index]], [pools[0], pools[index]])
        cases = [(*pair, range(half, runs, 2)) for half in range(2)]
        results = np.concatenate(study.map(_stage_trials, cases, "stage"))
        rates = results[:, :3].mean(axis=0)
        rows.append(
            [
                f"{pools[0].mean():.0f} → {pools[index].mean():.0f}",
                *(f"{rate:.0%}" for rate in rates),
                f"{np.median(results[:, 3]):.0f}",
                rates[outcome] >= 0.95 and rates[2] >= 0.95,
            ]
        )
    header = [
        "Incumbent → candidate",
        "Promoted",
        "Withdrawn",
        f"Traffic always ≥ {_STAGE_RHO}",
        "Median episodes",
    ]
    return study.table("stage", header, rows)


def _pendulum_trial(file: Path, seed: int) -> list[float]:
    """Episodes until the first pass, and the true gain with its standard error."""
    start = srl.load_policy(file)
    agent = srl.Daedalus(start, PENDULUM, episodes_per_iteration=1000, seed=seed)
    while agent.num_episodes < 20_000 and agent.policy is start:
        agent.learn(total_episodes=1000)
    # One seed gives both policies the same starting states, which pairs their returns.
    before, after = (
        srl.collect(PENDULUM, p, 2000, seed=10**9).returns for p in (start, agent.policy)
    )
    gain = after - before
    return [agent.num_episodes, before.mean(), gain.mean(), gain.std() / np.sqrt(len(gain))]


def pendulum(study: Study) -> bool:
    """Daedalus from a half-trained SAC model, until its first pass."""
    from stable_baselines3 import SAC

    settings = {"learning_rate": 1e-3, "policy_kwargs": {"net_arch": [64, 64]}}
    make = functools.partial(SAC, "MlpPolicy", PENDULUM, seed=0, device="cpu", **settings)
    (file,) = checkpoints(study.out, "sac", PENDULUM, make, 200, [(-800, -500)])
    runs = study.map(_pendulum_trial, [(file, seed) for seed in study.seeds(1, 4)], "Pendulum")
    rows = [
        [
            seed,
            f"{start:.0f}",
            f"{episodes:,}",
            f"{gain:.0f} ± {error:.0f}",
            gain > 3 * error,
        ]
        for seed, (episodes, start, gain, error) in enumerate(runs)
    ]
    return study.table(
        "pendulum", ["Seed", "Start", "Episodes to the first pass", "True gain"], rows
    )
