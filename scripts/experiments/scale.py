"""Time and memory as logs grow."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import safe_rl as srl
from experiments import speed
from experiments.trials import Study

# The peak is read inside the process: its parent's accounting would include the parent's own pages.
_MEASURED = """
import re, sys, pathlib
from safe_rl.cli import main
code = main(sys.argv[1:])
status = pathlib.Path("/proc/self/status").read_text()
print(re.search(r"VmHWM:\\s*(\\d+)", status)[1], file=sys.stderr)
sys.exit(code)
"""


def write_shard(path: Path, index: int, episodes: int) -> None:
    """Ten-step episodes whose probabilities, and so whose samples, are all distinct."""
    rng = np.random.default_rng(index)
    rows = 10 * episodes
    chance = rng.uniform(0.3, 0.7, rows)
    action = rng.random(rows) < chance
    columns = {
        "episode": index * episodes + np.arange(rows) // 10,
        "step": np.arange(rows) % 10,
        "action": action.astype(np.int8),
        "reward": (rng.random(rows) < 0.1 + 0.2 * action).astype(np.float32),
        "action_prob": np.where(action, chance, 1 - chance),
        "new_prob": np.where(action, chance + 0.05, 0.95 - chance),
    }
    pd.DataFrame(columns).to_parquet(path, use_dictionary=False)


def _evaluate(folder: Path) -> tuple[float, float, dict]:
    """Seconds, peak gigabytes (Linux only) and the result of `safe-rl evaluate`."""
    flags = [
        "--column",
        "new_prob",
        "--horizon",
        "10",
        "--reward-range",
        "0",
        "1",
        "--rho-minus",
        "2",
        "--n-jobs",
        "1",
        "--json",
    ]
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", _MEASURED, "evaluate", folder, *flags],
        capture_output=True,
        text=True,
        check=True,
    )
    return (
        time.perf_counter() - began,
        int(done.stderr.split()[-1]) * 1024 / 1e9,
        json.loads(done.stdout),
    )


_SCORING = """
import pathlib, re, numpy as np, safe_rl as srl
from stable_baselines3 import SAC
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
policy = srl.from_sb3(SAC("MlpPolicy", "Pendulum-v1", buffer_size=1))
observations, actions = np.ones((1_000_000, 3), np.float32), np.ones((1_000_000, 1), np.float32)
before = peak()
policy.log_prob(observations, actions)
print(peak() - before)
"""


def _scoring_memory() -> list:
    """One hidden layer of 256 floats for all the steps at once would alone take 1 GB."""
    used = int(subprocess.check_output([sys.executable, "-c", _SCORING])) * 1024 / 1e9
    work = "Extra memory to score 1,000,000 steps with SAC"
    return [
        work,
        "1 GB for each layer of one pass",
        f"{used:.2f} GB",
        used < 0.25,
    ]


def scale(study: Study) -> bool:
    """In memory, and from Parquet shards."""
    candidate, large = speed.twenty_step_log(study.size(50_000, 500_000))
    small = large[: len(large) // 10]
    times = speed.best_times(
        lambda: srl.hcope(candidate, large), lambda: srl.hcope(candidate, small), repeats=3
    )
    rows = [
        speed.at_most(
            f"Default bound, {len(large):,} episodes in memory", "a tenth of them", *times, 12
        )
    ]
    size = study.size(5000, 100_000)
    runs = []
    with tempfile.TemporaryDirectory() as scratch:
        for shards in (range(10), range(10, 100)):
            for index in shards:
                write_shard(Path(scratch, f"{index:03}.parquet"), index, size)
            runs.append(_evaluate(Path(scratch)))
    (tenth, _, _), (seconds, peak, result) = runs
    work = f"`evaluate`, {result['bound']['episodes']:,} episodes of 10 steps in 100 shards"
    rows.append(speed.at_most(work, "a tenth of them", seconds, tenth, 12))
    rows.append(["Its peak memory", "", f"{peak:.2f} GB", peak < 2])
    return speed.report(study, "scale", [*rows, _scoring_memory()])
