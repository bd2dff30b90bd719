"""What a record keeps through kills, and what long histories cost."""

import multiprocessing
import os
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

import safe_rl as srl
from experiments.learning import BASELINE_VALUES, CAR, SIMPLE
from experiments.trials import Study
from safe_rl import _parallel

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["safe_rl.agents.deployment.safe_deployment", __name__])
_OLD, _NEW = (srl.TabularPolicy.from_probs([row]) for row in ([1, 0], [0, 1]))


def endless_trial(path: Path | None, relative: bool = False) -> srl.Trial:
    """A rollout that `outcome` never settles, since its candidate is worth just the threshold."""
    level = {"margin": 0.4} if relative else {"rho_minus": 0.5}
    live = srl.SafeDeployment(_OLD, spec=srl.ReturnSpec(1, (0, 1)), path=path, seed=0, **level)
    return live.stage(_NEW, max_episodes=10**9, max_share=0.5)


def outcome(ticket: str, arm: str) -> float:
    """A return by which the episode can be recognised."""
    return (0.9 if arm == "incumbent" else 0.5) + (int(ticket[:8], 16) / 2**32 - 0.5) / 1000


def serve(path: Path, receipts: Path, episodes: int) -> None:
    """Run episodes, and write down each call that has returned."""
    trial = srl.SafeDeployment.load(path).trial
    file = os.open(receipts, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    for _ in range(episodes):
        assignment = trial.assign()
        os.write(file, f"assigned {assignment.id} {assignment.arm}\n".encode())
        trial.record(assignment, outcome(assignment.id, assignment.arm))
        os.write(file, f"reported {assignment.id} {assignment.arm}\n".encode())


def kill_servers(folder: Path, kills: int, relative: bool = False) -> dict[str, int]:
    """Kill two racing servers at random moments, and compare their receipts with the record."""
    path = folder / "live.db"
    receipts = folder / "receipts"
    rng = np.random.default_rng(0)
    trial = endless_trial(path, relative)
    receipts.touch()
    for _ in range(kills // 2):
        size = receipts.stat().st_size
        job = (path, receipts, 10**9)
        servers = [PROCESSES.Process(target=serve, args=job, daemon=True) for _ in range(2)]
        for server in servers:
            server.start()
        while receipts.stat().st_size == size and all(s.is_alive() for s in servers):
            time.sleep(0.002)
        for server in servers:
            time.sleep(rng.uniform(0, 0.1))
            if not server.is_alive():
                raise RuntimeError("a server stopped by itself")
            server.kill()
            server.join()
    trial = srl.SafeDeployment.load(path).trial
    returns = {arm: set(x) for arm, x in trial.returns.items()}
    unfinished = set(trial.unfinished)
    found = dict.fromkeys(("assigned", "reported", "assigned, lost", "reported, lost"), 0)
    for what, ticket, arm in map(str.split, receipts.read_text().splitlines()):
        kept = outcome(ticket, arm) in returns[arm] or (what == "assigned" and ticket in unfinished)
        found[what] += 1
        found[f"{what}, lost"] += not kept
    return found


def kills(study: Study) -> bool:
    """Servers of a staged rollout, killed."""
    count = study.size(20, 200)
    with tempfile.TemporaryDirectory() as folder:
        found = kill_servers(Path(folder), count)
    names = ("assigned", "assigned, lost", "reported", "reported, lost")
    header = ["Kills", "Assignments", "Lost", "Reported returns", "Lost"]
    none_lost = not any(found[name] for name in names[1::2])
    return study.table("kills", header, [[count, *(f"{found[n]:,}" for n in names), none_lost]])


def _play(trial: srl.Trial, episodes: int) -> float:
    began = time.perf_counter()
    for _ in range(episodes):
        assignment = trial.assign()
        trial.record(assignment, outcome(assignment.id, assignment.arm))
    return time.perf_counter() - began


def _recording(folder: Path, many: int, durable: bool) -> float:
    """Median time for the 200 episodes after `many`, over that for the 200 after 100."""
    old = endless_trial(folder / "old.db" if durable else None)
    ratios = []
    with old._record.transaction():  # only so that getting there takes one commit
        _play(old, many)
    for repeat in range(7):
        young = endless_trial(folder / f"{repeat}.db" if durable else None)
        _play(young, 100)
        ratios.append(_play(old, 200) / _play(young, 200))
    return float(np.median(ratios))


def _iterations(env: str, relative: bool, seed: int) -> list[float]:
    """Seconds an iteration around the 20th and the 200th, and the checkpoint's size at both."""
    rho_minus = "incumbent" if relative else BASELINE_VALUES[env]
    agent = srl.Daedalus("baseline", env, rho_minus, seed=seed)
    seconds = []
    sizes = []
    with tempfile.TemporaryDirectory() as folder, _parallel.one_thread():
        warnings.filterwarnings("ignore", "The agent has stalled")  # at the optimum
        for iteration in range(1, 206):
            began = time.process_time()
            agent.learn(total_episodes=100)
            seconds.append(time.process_time() - began)
            if iteration in (20, 200):
                agent.save(Path(folder, "agent.zip"))
                sizes.append(Path(folder, "agent.zip").stat().st_size)
    return [np.mean(seconds[15:25]), np.mean(seconds[195:205]), *sizes]


def histories(study: Study) -> bool:
    """The cost of a step late in a long history, over its cost early on."""
    rows = []
    many = study.size(5000, 100_000)
    for durable, where in ((True, "on disk"), (False, "in memory")):
        with tempfile.TemporaryDirectory() as folder:
            ratio = _recording(Path(folder), many, durable)
        work = f"Assigning and recording an episode, {where}"
        met = ratio <= 1.1  # a tenth is the noise of such timings
        rows.append([work, f"after {many:,} and 100", f"{ratio:.2f}×", "", met])
    for env, relative in ((SIMPLE, False), (SIMPLE, True), (CAR, False), (CAR, True)):
        cases = [(env, relative, seed) for seed in study.seeds(1, 4)]
        early, late, small, large = np.mean(study.map(_iterations, cases, env), axis=0)
        work = f"A `Daedalus` iteration, {env}, " + ('`"incumbent"`' if relative else "a number")
        met = late <= 1.5 * early and large <= 15 * small
        rows.append([work, "at 200 and 20", f"{late / early:.2f}×", f"{large / small:.1f}×", met])
    return study.table("histories", ["Work", "Compared", "Time", "Checkpoint"], rows)
