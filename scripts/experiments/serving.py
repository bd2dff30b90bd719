"""Models as they are served: comparing them, watching them, and the cost of `predict`."""

import functools
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np

import safe_rl as srl
from experiments import speed
from experiments.audit_live import COIN, FLOOR, OLD, traffic
from experiments.deployment import PENDULUM, checkpoints
from experiments.trials import Study

ACROBOT = "Acrobot-v1"
_GOOD_PAST = 5000
_DROP = 0.5
_TIMED = 64  # episodes a turn: one whole block of the watch
_TURNS = 10


def _value(env: str, file: Path) -> float:
    return float(srl.collect(env, file, 1000, seed=10**9).returns.mean())


def _comparison(env: str, old: Path, new: Path, pairs: int, seed: int) -> list[float]:
    decision = srl.SafeDeployment(old, env, spec="auto", seed=seed).propose(
        new, pairs, run_candidate=True
    )
    return [decision.passed, decision.reason == "looks_worse", decision.bound.episodes]


def comparisons(study: Study) -> bool:
    """Deterministic checkpoints of one run, in both orders."""
    from stable_baselines3 import PPO, SAC

    ppo = functools.partial(PPO, "MlpPolicy", ACROBOT, n_steps=512, seed=0, device="cpu")
    settings = {"learning_rate": 1e-3, "policy_kwargs": {"net_arch": [64, 64]}}
    sac = functools.partial(SAC, "MlpPolicy", PENDULUM, seed=0, device="cpu", **settings)
    rows = []
    seeds = study.seeds(3, 20)
    for env, make, stride, wanted, pairs in (
        (ACROBOT, ppo, 512, [(-95, -91), (-85, -81)], 600),
        (PENDULUM, sac, 100, [(-880, -780), (-200, 0)], 100),
    ):
        files = checkpoints(
            study.out, f"greedy {env}", env, make, stride, wanted, confirm=500, deterministic=True
        )
        values = study.map(_value, [(env, file) for file in files], "true values")
        for old, new in ((0, 1), (1, 0)):
            cases = [(env, files[old], files[new], pairs, seed) for seed in seeds]
            passed, worse, used = np.array(study.map(_comparison, cases, env)).T
            met = passed.mean() >= 0.8 if new else passed.mean() <= 0.05 and worse.mean() >= 0.8
            counts = (f"{flags.sum():.0f} of {len(seeds)}" for flags in (passed, worse))
            sizes = f"{np.median(used):.0f} ({used.min():.0f} to {used.max():.0f})"
            rows.append([env, f"{values[old]:.1f} → {values[new]:.1f}", pairs, *counts, sizes, met])
    header = [
        "Environment",
        "Incumbent → candidate",
        "Most pairs",
        "Passed",
        "Found worse",
        "Pairs run",
    ]
    return study.table("comparisons", header, rows)


def _delay(in_flight: bool, seed: int) -> float:
    """The episodes begun from the drop to the alarm; below 0 for a false alarm."""
    watch = srl.SafeDeployment(OLD, None, spec=COIN).watch(FLOOR)
    begun = 0

    def start() -> tuple[str, float]:
        nonlocal begun
        begun += 1
        return watch.start(), 0.9 if begun <= _GOOD_PAST else _DROP

    reports = traffic(
        start, 2 * _GOOD_PAST, np.random.default_rng(seed), 1 if in_flight else np.nan
    )
    return begun - _GOOD_PAST if any(watch.record(*r) == "alarm" for r in reports) else np.inf


def delays(study: Study) -> bool:
    """How soon the watch catches a drop."""
    rows = []
    for in_flight, name in ((False, "One at a time"), (True, "64 in flight, failures first")):
        found = study.map(_delay, [(in_flight, seed) for seed in study.seeds(3, 20)], name)
        figures = (f"{x:.0f}" for x in (np.median(found), min(found), max(found)))
        rows.append([name, *figures, in_flight or 0 < np.median(found) <= 100])
    return study.table("delays", ["Episodes run", "Median delay", "Least", "Greatest"], rows)


def tickets(study: Study) -> bool:
    """The cost of a watched episode after one ticket was lost, over its cost when none was."""
    clean, after_a_loss = (
        srl.SafeDeployment(OLD, None, spec=COIN).watch(FLOOR, patience=10_000) for _ in range(2)
    )
    after_a_loss.start()

    def report(watch: srl.Watch, episodes: int) -> None:
        for _ in range(episodes):
            watch.record(watch.start(), 1)

    rows = []
    done = 0
    for episodes in study.size([1000], [1000, 9000]):
        for watch in (clean, after_a_loss):
            report(watch, episodes - done)
        timed = (functools.partial(report, watch, _TIMED) for watch in (after_a_loss, clean))
        ours, usual = speed.best_times(*timed, repeats=_TURNS)
        done = episodes + _TIMED * _TURNS
        rows.append([f"{episodes:,}", f"{ours / usual:.2f}×", ours <= 1.2 * usual])
    return study.table("tickets", ["Episodes since the lost ticket", "Time"], rows)


def _predicting(algorithm: str, env_id: str, deterministic: bool, folder: str) -> list:
    import stable_baselines3
    import torch

    torch.set_num_threads(1)
    model = getattr(stable_baselines3, algorithm)("MlpPolicy", env_id, seed=0, device="cpu")
    policy = srl.from_sb3(model, deterministic=deterministic)
    live = srl.SafeDeployment(policy, path=Path(folder, f"{algorithm}{env_id}{deterministic}"))
    observation = gym.make(env_id).reset(seed=0)[0]
    starts = np.zeros(1, dtype=bool)

    def serve(server: srl.SafeDeployment, starts: np.ndarray | None) -> None:
        state = None
        for _ in range(200):
            state = server.predict(observation, state, starts, deterministic)[1]

    calls = (
        functools.partial(serve, *call) for call in ((live, None), (live, starts), (model, starts))
    )
    plain, pinned, theirs = speed.best_times(*calls, repeats=25)
    name = f"{algorithm} on {env_id}, {'deterministic' if deterministic else 'sampling'}"
    return [
        name,
        f"{plain / theirs:.2f}×",
        f"{pinned / theirs:.2f}×",
        max(plain, pinned) <= 1.2 * theirs,
    ]


def predict(study: Study) -> bool:
    """`live.predict` on one observation, with a record on disk, over SB3's own."""
    models = [("PPO", "CartPole-v1", False), ("PPO", PENDULUM, False), ("SAC", PENDULUM, False)]
    models += [(name, env, True) for name, env, _ in models]
    models += [("DQN", "CartPole-v1", True), ("TD3", PENDULUM, True)]
    with tempfile.TemporaryDirectory() as folder:
        rows = [_predicting(*model, folder) for model in models]
    return study.table("predict", ["Model", "Time", "With `episode_start`"], rows)
