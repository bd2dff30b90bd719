"""Time and memory at ten times the size, for each kind of work that has a size."""

import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import safe_rl as srl
from experiments.trials import Study
from safe_rl import _parallel
from safe_rl.policies.mixture import towards
from safe_rl.policies.searchable import searchable

Work = Callable[[], Any]
COIN = srl.ReturnSpec(1, (0, 1))
MOST_GROWTH = 15


class Shop(gym.Env):
    """One visitor, who buys any item with an odd number."""

    return_spec = COIN

    def __init__(self, items: int) -> None:
        self.observation_space = spaces.Box(-1, 1, (4,))
        self.action_space = spaces.Discrete(items)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 4).astype(np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        return np.zeros(4, np.float32), float(action % 2), True, False, {}


def seconds(work: Work, repeats: int = 3) -> float:
    """The least processor time of a few runs."""
    times = []
    for _ in range(repeats):
        began = time.process_time()
        work()
        times.append(time.process_time() - began)
    return min(times)


def megabytes(work: Work) -> float:
    """The most that Python and NumPy hold at once, beyond the work's inputs."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def _log(observations: np.ndarray, best: np.ndarray, actions: int = 2) -> srl.Episodes:
    """One-step episodes of a logger that leans towards the actions of the best parity."""
    rng = np.random.default_rng(0)
    n = len(observations)
    right = rng.random(n) < 0.6
    return srl.Episodes.from_steps(
        episode=np.arange(n),
        obs=observations,
        action=2 * rng.integers(actions // 2, size=n) + (best ^ ~right),
        action_log_prob=np.log(np.where(right, 0.6, 0.4) / (actions // 2)),
        reward=1.0 * (rng.random(n) < 0.2 + 0.6 * right),
        spec=COIN,
        behavior="old",
    )


def _improving(data: srl.Episodes, start: str = "LinearPolicy") -> Work:
    return lambda: srl.improve(start, data, "incumbent")


def _wide(values: int, episodes: int) -> Work:
    observations = np.random.default_rng(1).normal(size=(episodes, values)).astype(np.float32)
    return _improving(_log(observations, observations[:, 0] > 0))


def _images(episodes: int) -> Work:
    rng = np.random.default_rng(1)
    images = rng.integers(200, size=(episodes, 84, 84, 4), dtype=np.uint8)
    bright = rng.random(episodes) < 0.5
    images[bright, :20] += 50
    return _improving(_log(images, bright))


def _states(states: int, episodes: int, start: str = "LinearPolicy") -> Work:
    observations = np.random.default_rng(1).integers(states, size=episodes)
    return _improving(_log(observations, observations % 2 == 1), start)


def _one_hot(states: int, episodes: int, folder: Path) -> Work:
    observations = np.random.default_rng(1).integers(states, size=episodes)
    data = _log(observations, observations % 2 == 1)

    def work() -> None:
        policy = srl.LinearPolicy(spaces.Discrete(states), spaces.Discrete(2))
        policy.act(observations, rng=0)
        policy.save(folder / "policy.zip")
        srl.improve(srl.load_policy(folder / "policy.zip"), data, 0.4)

    return work


def _predicting(actions: int, *, ours: bool = True) -> Work:
    from stable_baselines3 import PPO

    model = PPO("MlpPolicy", Shop(actions), seed=0, device="cpu")
    predict = (srl.from_sb3(model) if ours else model).predict
    observation = np.zeros(4, np.float32)
    return lambda: [predict(observation) for _ in range(200)]


def _collecting(actions: int, episodes: int) -> Work:
    policy = srl.baseline_policy(Shop(actions))
    return lambda: srl.hcope(policy, srl.collect(lambda: Shop(actions), policy, episodes, seed=0))


def _choosing(actions: int, episodes: int) -> Work:
    observations = np.random.default_rng(1).normal(size=(episodes, 4))
    return _improving(_log(observations, observations[:, 0] > 0, actions))


def _promoted(promotions: int) -> Work:
    """Acting after blends with ever new candidates and steps of a search, in turns."""
    rng = np.random.default_rng(0)
    start = srl.MlpPolicy(spaces.Box(-1, 1, (4,)), spaces.Discrete(2))

    def moved(policy: srl.Policy) -> srl.Policy:
        movable = searchable(policy)
        return movable.moved(rng.normal(0, 0.1, movable.n_parameters))

    policy: srl.Policy = start
    for promotion in range(promotions):
        policy = moved(policy) if promotion % 2 else towards(policy, moved(start), 0.3)
    return lambda: [policy.act(np.zeros(4), rng=rng).action for _ in range(200)]


def _shards(count: int, folder: Path) -> Work:
    """Files of one length in bytes, so that it cannot tell a copy from another shard."""
    rng = np.random.default_rng(0)
    folder = folder / str(count)
    folder.mkdir()
    for index in range(count):
        rows = (f"{10**6 + 50 * index + row},{rng.integers(2)},0.5,0.5\n" for row in range(50))
        (folder / f"{index:04}.csv").write_text("episode,reward,action_prob,new\n" + "".join(rows))
    return lambda: srl.SafetyGate(0.4).test("new", srl.Shards(folder, spec=COIN), n_jobs=1)


def growth(study: Study) -> bool:
    """Whether ten times the size takes at most 15 times the time and memory, and a few limits."""
    n = study.size(2000, 10_000)
    rows = []
    misses = []

    def row(name: str, build: Callable[[int], Work], size: int, beside: str = "") -> list[float]:
        works = build(round(size / 10)), build(size)
        (short, long) = map(seconds, works)
        (little, much) = map(megabytes, works)
        ratios = [f"{long / short:.1f}×", f"{much / little:.1f}×"]
        rows.append([name.format(f"{size:,}"), f"{long:.2f} s", f"{much:,.1f} MB", *ratios, beside])
        limit("the growth of its time", long / short, MOST_GROWTH)
        limit("the growth of its memory", much / little, MOST_GROWTH)
        return [long, much, long / short]

    def limit(what: str, value: float, most: float) -> None:
        if value > most:
            misses.append(f"{rows[-1][0]}: {what} is {value:.3g}, above {most:g}")

    def compare(ours: float, name: str, work: Work, most: float) -> None:
        ratio = ours / seconds(work)
        rows[-1][-1] = f"{ratio:.1f}× the time of {name}"
        limit(f"its time over that of {name}", ratio, most)

    with _parallel.one_thread(), tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        taken = row("`improve`, {} observation values", lambda size: _wide(size, n), 2000)[0]
        limit("its time in seconds", taken, 10)
        held = row("`improve`, {} images of 84×84×4", _images, n)[1]
        rows[-1][-1] = f"{held / (n * 84 * 84 * 4 / 1e6):.1f}× the memory of the images"
        limit("its memory in megabytes", held, 1000)
        taken = row("200 calls of `predict`, {} actions", _predicting, 10_000)[0]
        compare(taken, "SB3's", _predicting(10_000, ours=False), 2)
        row("`collect` and `hcope`, {} actions", lambda size: _collecting(size, n), 10_000)
        row("`improve`, {} actions", lambda size: _choosing(size, n), 10_000)
        name = "`LinearPolicy`, {} states: `act`, `save` and `improve`"
        row(name, lambda size: _one_hot(size, n, folder), 100_000)
        taken = row("`improve`, {} states", lambda size: _states(size, 5 * n), 716)[0]
        compare(taken, "`TabularPolicy`", _states(716, 5 * n, "TabularPolicy"), 4)
        grown = row("200 calls of `act` after {} promotions", _promoted, 50)[2]
        limit("the growth of its time", grown, 3)
        row("A test on {} shards of equal size", lambda size: _shards(size, folder), 600)
    header = [
        "Work",
        "Time",
        "Peak memory",
        "Time over a tenth's",
        "Memory over a tenth's",
        "Beside",
    ]
    study.table("growth", header, rows)
    for miss in misses:
        print(f"Missed. {miss}")
    return not misses
