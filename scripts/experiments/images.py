"""The memory that a run on images adds, beside the frames that it keeps."""

import multiprocessing
import resource
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import safe_rl as srl
from experiments.trials import Study
from safe_rl.agents.learning.holding import MAX_TRAIN_BYTES

FRAMES = spaces.Box(0, 255, (4, 84, 84), np.uint8)
FRAME_BYTES = int(np.prod(FRAMES.shape))
MOST_RATIO = 2.0
EPISODES = 24  # of an iteration, as in SafePPO's first


class Screen(gym.Env):
    """Noise on a dark or a bright screen. The action that names the shade pays 1."""

    observation_space = FRAMES
    action_space = spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        return self._next_screen(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        reward = float(action == self._shade)
        return self._next_screen(), reward, False, False, {}

    def _next_screen(self) -> np.ndarray:
        self._shade = int(self.np_random.integers(2))
        return self.np_random.integers(128, size=FRAMES.shape, dtype=np.uint8) + 128 * self._shade


def _peak_bytes() -> int:
    """The most memory that this process has held. Linux counts kilobytes, and macOS bytes."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _added_bytes(length: int, iterations: int) -> list[int]:
    """How far the peak has risen after each iteration, above that of an agent that has not run."""
    agent = srl.SafePPO(
        "CnnPolicy",
        lambda: gym.wrappers.TimeLimit(Screen(), length),
        episodes_per_iteration=EPISODES,
        n_epochs=1,  # further epochs take more time, but no more memory
        device="cpu",
        seed=0,
    )
    before = _peak_bytes()
    added = []
    for _ in range(iterations):
        with warnings.catch_warnings(action="ignore"):
            agent.learn(total_episodes=EPISODES)
        added.append(_peak_bytes() - before)
    return added


def added_bytes(length: int, iterations: int) -> list[int]:
    """The same from a new process, since a process's peak never falls."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_added_bytes, length, iterations).result()


def images(study: Study) -> bool:
    """SafePPO keeps an iteration's frames, and the learner's window of earlier ones."""
    length = 500
    iterations = study.size(2, 3)
    (added,) = study.map(added_bytes, [(length, iterations)], "images")
    batch = EPISODES * length * FRAME_BYTES
    window = min(batch, MAX_TRAIN_BYTES // (length * FRAME_BYTES) * length * FRAME_BYTES)
    rows = []
    for number, rise in enumerate(added, 1):
        kept = batch if number == 1 else batch + window
        sizes = [f"{size / 1e6:,.0f} MB" for size in (kept, rise)]
        rows.append([number, *sizes, f"{rise / kept:.2f}×", rise <= MOST_RATIO * kept])
    return study.table("images", ["Iteration", "Frames kept", "Memory added", "Ratio"], rows)
