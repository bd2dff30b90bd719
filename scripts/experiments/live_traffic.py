"""What a logged `act` costs, and how many steps a second a deployment takes."""

import contextlib
import functools
import itertools
import sqlite3
import tempfile
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import psycopg

import safe_rl as srl
from experiments import postgres
from experiments.live_kills import PROCESSES, new_deployment, reward_of
from experiments.trials import Study
from safe_rl.storage.database import Url

_SECONDS = 4  # of each measurement of throughput
_BARE_ROW = bytes(300)  # about the size of a step


@contextlib.contextmanager
def _bare_insert(place: str) -> Iterator[Callable[[], Any]]:
    """Yield a function that durably inserts one row, into a table with nothing but a key."""
    if place.startswith("postgresql"):
        with psycopg.connect(Url.parse(place).for_driver, autocommit=True) as server:
            server.execute("CREATE TABLE bare (id TEXT PRIMARY KEY, body BYTEA)")
            statement = "INSERT INTO bare VALUES (%s, %s)"
            yield lambda: server.execute(statement, (uuid.uuid4().hex, _BARE_ROW))
        return
    with contextlib.closing(sqlite3.connect(f"{place}.bare", isolation_level=None)) as file:
        file.execute("PRAGMA journal_mode = WAL")
        file.execute("PRAGMA synchronous = FULL")
        file.execute("CREATE TABLE bare (id TEXT PRIMARY KEY, body BLOB)")
        yield lambda: file.execute("INSERT INTO bare VALUES (?, ?)", (uuid.uuid4().hex, _BARE_ROW))


def _median_seconds(*works: Callable[[], Any]) -> list[float]:
    """Time each function, in turns of a hundred calls."""
    times: list[list[float]] = [[] for _ in works]
    for _, (work, own), _ in itertools.product(
        range(20), zip(works, times, strict=True), range(100)
    ):
        began = time.perf_counter()
        work()
        own.append(time.perf_counter() - began)
    return [float(np.median(own)) for own in times]


def _cost_row(name: str, live: srl.SafeDeployment, place: str) -> list[Any]:
    policy = live.policy
    with _bare_insert(place) as insert:
        logged, own, bare = _median_seconds(
            lambda: live.act(0, episode=uuid.uuid4().hex), lambda: policy.act(0), insert
        )
    cells = (f"{1e3 * seconds:.3f} ms" for seconds in (logged, own, bare))
    return [name, *cells, f"{logged / (own + bare):.2f}×", logged <= 2 * (own + bare)]


def _serve(place: str, start: Any, results: Any) -> None:
    """Play steps, each an `act` and a `reward`, and hand back the seconds of each `act`."""
    live = srl.SafeDeployment.load(place)
    times = []
    start.wait()
    end = time.perf_counter() + _SECONDS
    while (began := time.perf_counter()) < end:
        episode = uuid.uuid4().hex
        state = len(times) % 30
        action = live.act(state, episode=episode).action
        times.append(time.perf_counter() - began)
        live.reward(episode, reward_of(state, action), done=True)
    results.put(times)


def _learn(place: str) -> None:
    warnings.simplefilter("ignore")
    live = srl.SafeDeployment.load(place)
    while True:
        if not live.learn():
            time.sleep(0.05)


def _throughput(place: str, processes: int, *, learns: bool = False) -> tuple[float, float]:
    """Return the steps a second of all the processes, and the 99th percentile of `act`."""
    start = PROCESSES.Barrier(processes)
    results = PROCESSES.Queue()
    job = functools.partial(_serve, place, start, results)
    running = [PROCESSES.Process(target=job, daemon=True) for _ in range(processes)]
    if learns:
        running.append(PROCESSES.Process(target=_learn, args=(place,), daemon=True))
    for process in running:
        process.start()
    times = np.concatenate([results.get(timeout=120) for _ in range(processes)])
    for process in running:
        process.kill()
        process.join()
    return len(times) / _SECONDS, float(np.percentile(times, 99))


def _fill(live: srl.SafeDeployment, steps: int) -> None:
    """Add steps as `act` and `reward` would, but many to a commit, so that it takes less long."""
    events = live._live.traffic.events
    live.act(0, episode="model")
    acted = events.latest("model")
    live.reward("model", 0.75, done=True)
    reported = events.latest("model")
    for _ in range(steps // 5000):
        ids = [uuid.uuid4().hex for _ in range(5000)]
        before = events.last_number()
        events.append(*(acted._replace(episode=episode) for episode in ids))
        starts = enumerate(ids, start=before + 1)
        events.append(*(reported._replace(episode=each, start=start) for start, each in starts))


def traffic(study: Study) -> bool:
    """One-step episodes of a table, under random ids, on each database."""
    many = study.size(20_000, 1_000_000)
    costs = []
    rows = []
    with postgres.running() as server, tempfile.TemporaryDirectory() as folder:
        for name, new_place in (
            ("SQLite", lambda: f"{folder}/{uuid.uuid4().hex}.db"),
            ("PostgreSQL", server.new_url),
        ):
            place = new_place()
            costs.append(_cost_row(name, new_deployment(place, wait=3600), place))
            place = new_place()
            live = new_deployment(place, wait=3600, episodes_per_iteration=1000)
            found = {f"{count}": _throughput(place, count) for count in (1, 2, 3, 4)}
            found["1, while `learn` runs"] = _throughput(place, 1, learns=True)
            _fill(live, many)
            found[f"1, after {many:,} steps"] = _throughput(place, 1)
            first_rate, first_slow = found["1"]
            for case, (rate, slow) in found.items():
                is_level = rate >= first_rate / 2 and slow <= 1.5 * first_slow
                is_met = rate >= 1000 if case.isdigit() else is_level
                rows.append([name, case, f"{rate:,.0f}", f"{1e3 * slow:.2f} ms", is_met])
    header = ["Database", "Logged `act`", "The policy's `act`", "A bare insert", "Over their sum"]
    is_cheap = study.table("traffic_cost", header, costs)
    header = ["Database", "Processes", "Steps a second", "99th percentile of `act`"]
    return study.table("traffic", header, rows) and is_cheap
