"""What a live deployment keeps when its servers, its learners and its database are killed."""

import contextlib
import itertools
import multiprocessing
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import safe_rl as srl
from experiments import postgres
from experiments.trials import Study

PROCESSES = multiprocessing.get_context("fork")  # so that a new process starts at once
_WAIT = 5
_STATES = 30


def new_deployment(place: str | None, wait: float = _WAIT, **options: Any) -> srl.SafeDeployment:
    """Return a deployment with one-step episodes, whose agent has something to learn."""
    start = srl.TabularPolicy.from_probs([[0.5, 0.5]] * _STATES)
    agent = srl.Daedalus(start, None, 0.3, spec=srl.ReturnSpec(1, (0, 1)), seed=0, **options)
    return agent.deploy(place, wait=wait, default_reward=0.0)


def reward_of(state: int, action: Any) -> float:
    """Return a reward that is never 0, and so differs from silence."""
    return 0.75 if action == state % 2 else 0.25


def _again_until_up(call: Callable[[], Any]) -> Any:
    while True:
        with contextlib.suppress(OSError):
            return call()
        time.sleep(0.02)


def _serve(place: str, receipts: Path) -> None:
    """Run episodes, and write down each call that has returned."""
    warnings.simplefilter("ignore")
    live = _again_until_up(lambda: srl.SafeDeployment.load(place))
    file = os.open(receipts, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    for number in itertools.count():
        episode = f"{os.getpid()}-{number}"
        state = number % _STATES
        with contextlib.suppress(OSError):  # the database is down
            action = live.act(state, episode=episode).action
            os.write(file, f"action {episode} {action}\n".encode())
            reward = reward_of(state, action)
            if live.reward(episode, reward, done=True) == "settled":
                os.write(file, f"reward {episode} {reward}\n".encode())
        time.sleep(0.004)


def _learn(place: str, receipts: Path) -> None:
    warnings.simplefilter("ignore")
    live = _again_until_up(lambda: srl.SafeDeployment.load(place))
    while True:
        _again_until_up(live.learn)
        time.sleep(0.01)


def kill_at_random(
    place: str, folder: Path, kills: int, midway: Callable[[], None] = lambda: None
) -> dict[str, int]:
    """Kill two servers and two learners at random, and compare the receipts with the record."""
    live = new_deployment(place, wait=min(_WAIT, kills / 10), episodes_per_iteration=50)
    receipts = folder / "receipts"
    rng = np.random.default_rng(0)

    def started(job: Callable[..., None]) -> Any:
        process = PROCESSES.Process(target=job, args=(place, receipts), daemon=True)
        process.start()
        return process

    jobs = [_serve, _serve, _learn, _learn]
    processes = [started(job) for job in jobs]
    try:
        for kill in range(kills):
            time.sleep(rng.uniform(0, 0.3))
            if kill == kills // 2:
                midway()
            victim = rng.integers(len(jobs))
            if not processes[victim].is_alive():
                raise RuntimeError("a process stopped by itself")
            processes[victim].kill()
            processes[victim].join()
            processes[victim] = started(jobs[victim])
    finally:
        for process in processes:
            process.kill()
            process.join()
    time.sleep(live.status()["episodes"]["wait"])
    with warnings.catch_warnings(action="ignore"):
        live.learn()

    data = live.episodes()
    ids = data.columns["episode_id"].tolist()
    stored = {
        "action": dict(zip(ids, data.actions, strict=True)),
        "reward": dict(zip(ids, data.rewards, strict=True)),
    }
    found = dict.fromkeys(("action", "action, lost", "reward", "reward, lost"), 0)
    for what, episode, value in map(str.split, receipts.read_text().splitlines()):
        found[what] += 1
        found[f"{what}, lost"] += stored[what].get(episode) != float(value)
    tested = np.concatenate(live.gate.tested)[:, 0]
    return found | {"tests": live.gate.tests, "tested twice": len(tested) - len(set(tested))}


def restart(server: postgres.Server) -> None:
    """Crash the server, and start it again."""
    server.crash()
    server.start()


def kills(study: Study) -> bool:
    """On each database. PostgreSQL also crashes halfway, and starts again."""
    count = study.size(20, 200)
    rows = []
    with postgres.running() as server:
        for name in ("SQLite", "PostgreSQL"):
            with tempfile.TemporaryDirectory() as folder:
                if name == "SQLite":
                    found = kill_at_random(f"{folder}/live.db", Path(folder), count)
                else:
                    url = server.new_url()
                    found = kill_at_random(url, Path(folder), count, lambda: restart(server))
            is_whole = not (found["action, lost"] or found["reward, lost"] or found["tested twice"])
            rows.append([name, count, *(f"{each:,}" for each in found.values()), is_whole])
    header = ["Database", "Kills", "Actions", "Lost", "Rewards", "Lost", "Tests", "Tested twice"]
    return study.table("live_kills", header, rows)
