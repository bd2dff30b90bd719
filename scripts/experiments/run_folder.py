"""How the folder of a `safe-rl train` run grows, and how much of an iteration goes on saving."""

import tempfile
import time
from pathlib import Path

import numpy as np

import safe_rl as srl
from experiments.trials import Study
from safe_rl.cli.journal import Journal
from safe_rl.cli.runs import RunFolder

ENV = "CartPole-v1"
EARLY = 20  # iterations
MOST_GROWTH = 12
MOST_SHARE = 0.2


def train(iterations: int, seed: int) -> np.ndarray:
    """For each iteration of a default SafePPO: its seconds, those spent saving, and the bytes."""
    agent = srl.SafePPO("MlpPolicy", ENV, seed=seed)
    rows = []
    with tempfile.TemporaryDirectory() as logs:
        folder = RunFolder.create(Path(logs), {"env": ENV, "uuid": False}, {}, agent)
        journal = Journal(folder, agent)
        for iteration in range(1, iterations + 1):
            began = time.perf_counter()
            agent.learn(total_timesteps=1)  # one whole iteration
            learnt = time.perf_counter()
            journal.record()
            ended = time.perf_counter()
            size = np.nan
            if iteration in (EARLY, iterations):
                agent.save(folder.checkpoint)  # as a run that ends here does
                size = sum(file.stat().st_size for file in folder.path.rglob("*") if file.is_file())
            rows.append([ended - began, ended - learnt, size])
    return np.array(rows)


def run_folder(study: Study) -> bool:
    """The folder early and late in a run, and the share of time spent on saving."""
    iterations = study.size(40, 200)
    (run,) = study.map(train, [(iterations, 0)], "run folder")
    seconds, saving, size = run.T
    growth = size[-1] / size[EARLY - 1]
    rows = [
        [
            f"Folder, from iteration {EARLY} to {iterations}",
            f"{size[EARLY - 1] / 1e6:.1f} → {size[-1] / 1e6:.1f} MB, {growth:.1f} times",
            f"{MOST_GROWTH} times",
            growth <= MOST_GROWTH,
        ]
    ]
    for first in (0, iterations - EARLY):
        stretch = slice(first, first + EARLY)
        share = saving[stretch].sum() / seconds[stretch].sum()
        rows.append(
            [
                f"Saving, in iterations {first + 1} to {first + EARLY}",
                f"{share:.0%} of {seconds[stretch].mean():.2f} s",
                f"{MOST_SHARE:.0%}",
                share <= MOST_SHARE,
            ]
        )
    return study.table("run_folder", [f"SafePPO on {ENV}", "Measured", "At most"], rows)
