import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
from distributed import Client, LocalCluster, WorkerPlugin

import safe_rl as srl
from experiments.problems import NEAR_BEHAVIOR, NEAR_CANDIDATE
from helpers import GRID
from safe_rl import _parallel

DATA = srl.collect(GRID, NEAR_BEHAVIOR, 4000, seed=0)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "log").mkdir()
    for index in range(8):
        DATA[500 * index : 500 * index + 500].to_frame().to_parquet(
            tmp_path / "log" / f"{index}.parquet"
        )
    (tmp_path / "log" / "_SUCCESS").touch()
    return tmp_path / "log"


def test_shards_give_the_result_in_memory_on_any_number_of_workers(folder):
    serial, parallel = (
        srl.hcope(NEAR_CANDIDATE, srl.Shards(folder, spec=DATA.spec), n_jobs=n) for n in (1, 2)
    )
    assert serial == parallel
    assert serial.estimator.startswith(("stopped", "budgeted"))
    for data in (DATA, srl.read_episodes(folder, spec=DATA.spec)):
        assert serial.lower == pytest.approx(srl.hcope(NEAR_CANDIDATE, data).lower, rel=1e-9)


def test_an_episode_may_span_files_only_in_memory(tmp_path):
    frame = DATA[:50].to_frame().drop(columns="done")
    frame[:3].to_csv(tmp_path / "a.csv", index=False)
    frame[3:].to_csv(tmp_path / "b.csv", index=False)
    assert list(srl.read_episodes(tmp_path, spec=DATA.spec).returns) == list(DATA.returns[:50])
    for name in ("a.csv", "b.csv"):  # without steps, these could as well be two episodes
        pd.read_csv(tmp_path / name).drop(columns="step").to_csv(tmp_path / name, index=False)
    with pytest.raises(ValueError, match="also an id in an earlier file"):
        srl.read_episodes(tmp_path, spec=DATA.spec)
    with pytest.raises(ValueError, match="repeated across shards"):
        srl.hcope(NEAR_CANDIDATE, srl.Shards(tmp_path, spec=DATA.spec), estimator="npdis")


def test_copies_and_oversized_logs_are_refused(folder):
    for read in (srl.Shards, srl.read_episodes):
        with pytest.raises(ValueError, match="past the limit"):
            read(folder, spec=DATA.spec, max_rows=1000)
    shutil.copy(folder / "3.parquet", folder / "3 (copy).parquet")
    with pytest.raises(ValueError, match="is a copy of"):
        srl.Shards(folder, spec=DATA.spec)


def test_a_dask_cluster_that_loses_a_worker_gives_the_serial_result(folder, cli, tmp_path):
    marker = str(tmp_path / "died")

    class DieOnce(WorkerPlugin):
        """The first worker to start its second task dies in the middle of the job."""

        started = 0

        def transition(self, key, start, finish, **_):
            self.started += finish == "executing"
            if self.started == 2 and not os.path.exists(marker):
                Path(marker).touch()
                os._exit(1)

    NEAR_CANDIDATE.save(tmp_path / "p")
    command = [
        "evaluate",
        folder,
        "--env",
        GRID,
        "--policy",
        tmp_path / "p",
        "--rho-minus",
        -30,
        "--json",
    ]
    serial = cli(*command, "--n-jobs", 1)
    settings = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(**settings) as cluster, Client(cluster, set_as_default=False) as client:
        client.register_plugin(DieOnce())
        remote = cli(*command, "--scheduler", cluster.scheduler_address)
        with _parallel.cluster(cluster.scheduler_address):
            rolled = srl.collect(GRID, NEAR_BEHAVIOR, 200, seed=0, n_envs=4)
    assert Path(marker).exists()
    assert (remote[0], json.loads(remote[1])) == (0, json.loads(serial[1]))
    assert list(rolled.returns) == list(
        srl.collect(GRID, NEAR_BEHAVIOR, 200, seed=0, n_envs=4).returns
    )
