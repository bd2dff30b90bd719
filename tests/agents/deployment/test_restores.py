"""A record that is restored from a copy while processes hold it."""

import contextlib
import os
import shutil
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import safe_rl as srl
from experiments.rollbacks import coin, deployment, promote
from helpers import baseline_log
from safe_rl.envs.gridworld import towards_goal
from safe_rl.storage.database.sqlite.transactions import Transaction

FIRST, SECOND, THIRD, OTHER = map(coin, (0.1, 0.2, 0.3, 0.4))
SETTLED = 0.06  # seconds after which a server trusts the file's time stamp


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=[os.replace, shutil.copyfile, shutil.copy2], ids=["mv", "cp", "cp -p"])
def restore(request):
    return lambda source="backup", target="live.db": request.param(source, target)


def is_sound(path="live.db"):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        return connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def story(live):
    return [(event.action, event.running) for event in live.history], live.gate.tests


@pytest.mark.parametrize("promotions_in_the_copy", [0, 1, 2])
def test_a_server_follows_a_copy_with_fewer_as_many_or_more_entries(
    restore, promotions_in_the_copy
):
    server = deployment(FIRST, "live.db")
    promote(server, SECOND)
    shutil.copy("live.db", "backup")
    promote(server, THIRD)
    copy = srl.SafeDeployment.load("backup")
    for _ in range(promotions_in_the_copy):
        promote(copy, OTHER)
    expected = (copy.policy.fingerprint, story(copy))
    time.sleep(SETTLED)
    assert (server.policy, len(server.history)) == (THIRD, 2)

    restore()
    assert (server.policy.fingerprint, story(server)) == expected
    previous = srl.SafeDeployment.load("live.db").rollback().fingerprint
    assert server.policy.fingerprint == previous
    promote(server, THIRD)
    assert is_sound()
    assert story(srl.SafeDeployment.load("live.db")) == story(server)


def test_a_gate_takes_the_memory_of_the_copy(restore):
    gate = srl.SafetyGate(-9, record="live.db")
    shutil.copy("live.db", "backup")
    ours, theirs = baseline_log(40), baseline_log(40, seed=1)
    gate.test(towards_goal(0.8), ours)
    srl.SafetyGate(-9, record="backup").test(towards_goal(0.8), theirs)
    restore()
    with pytest.raises(ValueError, match="already tested"):
        gate.test(towards_goal(0.9), theirs)
    assert gate.test(towards_goal(0.9), ours).delta_spent == pytest.approx(0.1)


def test_a_trial_and_a_watch_go_on_from_the_copy(restore):
    live = deployment(FIRST, "live.db")
    trial = live.stage(SECOND)
    watch = live.watch(0.5)
    kept = trial.assign().id
    shutil.copy("live.db", "backup")
    lost = trial.assign().id
    watch.start()
    restore()
    assert (trial.unfinished, watch.summary()["started"]) == ([kept], 0)
    with pytest.raises(ValueError, match="unknown"):
        trial.record(lost, 1.0)
    assert trial.record(kept, 1.0) == "running"


@pytest.mark.parametrize("another_takes_its_place", [False, True])
def test_a_trial_that_the_copy_lacks_is_over(restore, another_takes_its_place):
    live = deployment(FIRST, "live.db")
    shutil.copy("live.db", "backup")
    trial = live.stage(SECOND)
    watch = live.watch(0.5)
    if another_takes_its_place:
        srl.SafeDeployment.load("backup").stage(OTHER)
    restore()
    for _ in range(30):
        assignment = trial.assign()
        assert (assignment.policy, trial.record(assignment, 1.0)) == (FIRST, "withdrawn")
    trial.cancel()
    assert live.history == []
    if another_takes_its_place:
        assert live.trial.candidate.fingerprint == OTHER.fingerprint
        assert live.trial.returns == {"incumbent": [], "candidate": []}
    with pytest.raises(ValueError, match="watch"):
        watch.start()


def test_a_saved_zip_restores_a_record_too(restore):
    server = deployment(FIRST, "live.db")
    promote(server, SECOND)
    server.save("backup")
    promote(server, THIRD)
    restore()
    assert server.policy is SECOND
    assert server.rollback() is FIRST
    assert srl.load_policy("live.db").fingerprint == FIRST.fingerprint


def test_the_record_of_other_settings_is_served_but_not_written_to(restore):
    server = deployment(FIRST, "live.db")
    srl.SafeDeployment(OTHER, rho_minus=0.9, spec=server.spec, path="backup")
    restore()
    assert server.policy.fingerprint == OTHER.fingerprint
    with pytest.raises(ValueError, match="other settings"):
        server.stage(SECOND)


def test_a_restore_during_a_transaction_voids_it(restore):
    live = deployment(FIRST, "live.db")
    shutil.copy("live.db", "backup")
    promote(live, SECOND)
    before = Path("backup").read_bytes()
    with pytest.raises(OSError, match="was replaced"), live.store.record.transaction():  # noqa: PT012
        live.rollback()
        restore()
    assert Path("live.db").read_bytes() == before


@contextlib.contextmanager
def half_committed(path):
    """Hold a transaction whose journal is complete and whose pages have reached the file."""
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute("PRAGMA cache_size = 1")
        connection.execute("BEGIN")
        connection.execute("UPDATE documents SET body = zeroblob(20000)")
        yield


def test_a_reader_undoes_the_commit_of_a_process_that_died():
    live = deployment(FIRST, "dying.db")
    promote(live, SECOND)
    with half_committed("dying.db"):
        shutil.copy("dying.db", "live.db")
        shutil.copy("dying.db-journal", "live.db-journal")
    assert srl.SafeDeployment.load("live.db").policy.fingerprint == SECOND.fingerprint


def test_a_copy_that_is_moved_in_during_a_commit_does_not_get_its_journal(monkeypatch):
    live = deployment(FIRST, "live.db")
    shutil.copy("live.db", "backup")
    before = Path("backup").read_bytes()
    promote(live, SECOND)
    server = srl.SafeDeployment.load("live.db")
    shutil.copy("live.db", "twin.db")
    execute = Transaction.execute
    served = []

    def move_in_during_the_commit(transaction, statement, values=()):
        if statement == "COMMIT":
            with half_committed("twin.db"):  # SQLite cannot be paused, so its journal stands in
                shutil.copy("twin.db-journal", "live.db-journal")
            os.replace("backup", "live.db")
            served.append(pool.submit(lambda: server.policy))
            threading.Event().wait(0.1)
        return execute(transaction, statement, values)

    monkeypatch.setattr(Transaction, "execute", move_in_during_the_commit)
    with ThreadPoolExecutor(1) as pool:
        live.rollback()
    assert served[0].result().fingerprint == FIRST.fingerprint
    assert Path("live.db").read_bytes() == before
