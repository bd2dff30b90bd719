"""Whether a rollback reaches every server at once, and what many promotions cost them."""

import gc
import tempfile
import time
import types
import weakref
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import safe_rl as srl
from experiments.durability import PROCESSES
from experiments.trials import Study

_SPEC = srl.ReturnSpec(1, (0, 1))
_SERVERS = 2
_WRITERS = 2  # threads of each server
_CALLS = ("policy", "predict", "act", "assign")  # a server has a thread for each
_MOST_ROLLBACKS = 50
_PATIENCE = 120  # seconds, after which a server is taken to have failed
# For ten times the promotions. `load` has SQLite check the whole file, so it cannot be quite flat.
_MOST_GROWTH = 3


def coin(chance: float) -> srl.Policy:
    """Return a policy with one state, which takes action 1 with this chance."""
    return srl.TabularPolicy.from_probs([[1 - chance, chance]])


def deployment(first: srl.Policy, path: Path | str) -> srl.SafeDeployment:
    """Return a deployment with a floor so low that a few good episodes clear it."""
    return srl.SafeDeployment(first, rho_minus=0.05, spec=_SPEC, seed=0, path=path)


def promote(live: srl.SafeDeployment, policy: srl.Policy) -> srl.Trial:
    """Stage a policy, and report the best return until it is promoted."""
    trial = live.stage(policy)
    while trial.record(trial.assign(), 1.0) == "running":
        pass
    if trial.status != "promoted":
        raise RuntimeError("the policy was not promoted")
    return trial


def _numbered(number: int) -> srl.Policy:
    """Return the policy that always takes this action, so that an action names its policy."""
    return srl.TabularPolicy.from_probs(np.eye(1, _MOST_ROLLBACKS + 1, number))


def _serve(path: Path, shared: Any, results: Any) -> None:
    """Begin episodes in every way that a server can, while other threads report to the watch."""
    live = srl.SafeDeployment.load(path)
    trial = live.trial
    watch = live.watching
    first_actions: dict[str, Callable[[], Any]] = {
        "policy": lambda: live.policy.act(0).action,
        "predict": lambda: live.predict(np.zeros(1, int), episode_start=[True])[0][0],
        "act": lambda: live.act(0).action,
        "assign": lambda: trial.assign().policy.act(0).action,
    }

    def read(call: str) -> Counter:
        counts: Counter = Counter()
        while not shared.stop.value:
            withdrawn = shared.withdrawn.value  # 0 from the start of the next promotion
            number = int(first_actions[call]())
            if withdrawn:
                counts.update({"reads": 1, call: 1, "stale": int(number == withdrawn)})
                with shared.reads.get_lock():
                    shared.reads.value += 1
            time.sleep(0.001)
        return counts

    def write() -> Counter:
        counts: Counter = Counter()
        while not shared.stop.value:
            watch.record(watch.start(), 1.0)
            counts["writes"] += 2
        return counts

    shared.ready.wait()
    shared.ready.wait()  # until the trial is over
    with ThreadPoolExecutor(len(_CALLS) + _WRITERS) as pool:
        jobs = [pool.submit(read, call) for call in _CALLS]
        jobs += [pool.submit(write) for _ in range(_WRITERS)]
    results.put(sum((job.result() for job in jobs), Counter()))


def reads_after_rollbacks(folder: Path, reads: int, rollbacks: int) -> Counter:
    """Promote and roll back beside busy servers, and count the reads of a withdrawn policy.

    A read counts if it begins after a rollback has returned, and before the next promotion begins.
    """
    live = deployment(_numbered(0), folder / "live.db")
    live.watch(0.01)
    trial = live.stage(_numbered(0))  # once it is over, `assign` hands out whatever runs
    shared = types.SimpleNamespace(
        ready=PROCESSES.Barrier(_SERVERS + 1, timeout=_PATIENCE),
        stop=PROCESSES.Value("b", 0, lock=False),
        withdrawn=PROCESSES.Value("i", 0, lock=False),
        reads=PROCESSES.Value("i", 0),
    )
    results = PROCESSES.Queue()
    servers = [
        PROCESSES.Process(target=_serve, args=(live.path, shared, results), daemon=True)
        for _ in range(_SERVERS)
    ]
    for server in servers:
        server.start()
    try:
        shared.ready.wait()
        trial.cancel()
        shared.ready.wait()
        for number in range(1, rollbacks + 1):
            shared.withdrawn.value = 0
            promote(live, _numbered(number))
            time.sleep(0.02)  # so that the servers take it up
            live.rollback()
            shared.withdrawn.value = number
            deadline = time.monotonic() + _PATIENCE
            while shared.reads.value < reads * number / rollbacks and time.monotonic() < deadline:
                time.sleep(0.005)
    finally:
        shared.stop.value = 1
    found = sum((results.get(timeout=_PATIENCE) for _ in servers), Counter())
    for server in servers:
        server.join()
    return found


def rollbacks(study: Study) -> bool:
    """Episodes that begin with a withdrawn policy, in threaded servers beside busy writers."""
    reads = study.size(1000, 10_000)
    count = study.size(10, _MOST_ROLLBACKS)
    with tempfile.TemporaryDirectory() as folder:
        found = reads_after_rollbacks(Path(folder), reads, count)
    header = ["Rollbacks", "Commits beside them", "Reads", *(f"By `{call}`" for call in _CALLS)]
    row = [count, *(f"{found[name]:,}" for name in ("writes", "reads", *_CALLS, "stale"))]
    met = found["stale"] == 0 and found["reads"] >= reads
    return study.table("rollbacks", [*header, "Of a withdrawn policy"], [[*row, met]])


def _promoted(path: Path, promotions: int) -> tuple[srl.SafeDeployment, int]:
    """Return a deployment after so many promotions, and how many of its policies are in memory."""
    live = deployment(coin(0.0), path)
    policies = []
    for number in range(1, promotions + 1):
        policy = coin(number / (promotions + 1))
        policies.append(weakref.ref(policy))
        promote(live, policy)
    del policy
    gc.collect()
    return live, sum(policy() is not None for policy in policies)


def _seconds(path: Path) -> list[float]:
    """Return the CPU time of `load`, of the first `policy_with` the oldest policy, and the next."""
    oldest = coin(0.0).fingerprint
    moments = [time.process_time()]
    server = srl.SafeDeployment.load(path)
    moments.append(time.process_time())
    for _ in range(2):
        server.policy_with(oldest)
        moments.append(time.process_time())
    return list(np.diff(moments))


def promotions(study: Study) -> bool:
    """What a server pays after ten times as many promotions."""
    few = study.size(10, 30)
    with tempfile.TemporaryDirectory() as folder:
        young, kept_early = _promoted(Path(folder, "young.db"), few)
        old, kept_late = _promoted(Path(folder, "old.db"), 10 * few)
        timings = [[_seconds(young.path), _seconds(old.path)] for _ in range(25)]
    names = ("`load`", "`policy_with` the oldest policy, first call", "The same, later calls")
    rows = [
        [name, f"{1e3 * early:.3g} ms", f"{1e3 * late:.3g} ms", late <= _MOST_GROWTH * early]
        for name, early, late in zip(names, *np.median(timings, axis=0), strict=True)
    ]
    rows.append(["Policies in memory", kept_early, kept_late, kept_late <= kept_early])
    header = ["Cost", f"After {few} promotions", f"After {10 * few}"]
    return study.table("promotions", header, rows)
