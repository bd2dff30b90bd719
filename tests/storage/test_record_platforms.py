"""Records beside threads, forks, older formats and unusual disks."""

import contextlib
import gc
import io
import multiprocessing
import shutil
import sqlite3
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PureWindowsPath

import pytest
from stable_baselines3 import PPO

import safe_rl as srl
from experiments.rollbacks import coin, deployment, promote
from helpers import V2
from safe_rl.storage import database
from safe_rl.storage.database.sqlite import header

FIRST, SECOND = coin(0.1), coin(0.2)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def format_of(path):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        return connection.execute("PRAGMA user_version").fetchone()[0]


def test_a_record_of_format_2_is_marked_3_by_its_first_write(cli):
    shutil.copy(V2 / "live.db", "live.db")
    before = Path("live.db").read_bytes()
    live = srl.SafeDeployment.load("live.db")
    live.save("copy.zip")
    assert live.history
    assert cli("status", "live.db")[0] == 0
    assert (Path("live.db").read_bytes(), format_of("live.db")) == (before, 2)
    ticket = live.trial.assign().id
    assert format_of("live.db") == 3
    assert ticket in srl.SafeDeployment.load("live.db").trial.unfinished


def test_a_later_format_is_not_written_to():
    live = deployment(FIRST, "live.db")
    with contextlib.closing(sqlite3.connect("live.db")) as connection:
        connection.execute("PRAGMA user_version = 4")
    for attempt in (lambda: srl.SafeDeployment.load("live.db"), lambda: live.watch(0.5)):
        with pytest.raises(ValueError, match="upgrade"):
            attempt()


def test_every_way_to_serve_sees_a_rollback_while_a_thread_waits_to_write():
    never, always = coin(0.0), coin(1.0)
    server = deployment(never, "live.db")
    promote(server, always)
    watch = server.watch(0.01)
    srl.SafeDeployment.load("live.db").rollback()
    with ThreadPoolExecutor(1) as pool, contextlib.closing(sqlite3.connect("live.db")) as rival:
        rival.execute("BEGIN IMMEDIATE")
        waiting = pool.submit(watch.start)
        threading.Event().wait(0.1)
        assert (server.policy, server.act(0).action, server.predict(0)[0]) == (never, 0, 0)
        assert not waiting.done()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("has_written", [False, True])
@pytest.mark.parametrize("path", ["live.db", None])
def test_a_child_forked_during_another_threads_transaction_can_write(path, has_written):
    live = deployment(FIRST, path)
    watch = live.watch(0.5)
    inside, forked = threading.Event(), threading.Event()

    def hold_a_transaction():
        with live.store.record.transaction():
            if has_written:
                watch.start()
            inside.set()
            # A fork waits for a transaction that has written, and for no other.
            assert forked.wait(0.2 if has_written else 30) != has_written
            if not has_written:
                watch.start()

    with ThreadPoolExecutor(1) as pool:
        holder = pool.submit(hold_a_transaction)
        inside.wait()
        child = multiprocessing.get_context("fork").Process(target=watch.start)
        child.start()
        forked.set()
        child.join(10)
        child.kill()
        holder.result()
    assert child.exitcode == 0
    assert watch.summary()["started"] == (2 if path else 1)


def test_policy_with_needs_no_record_for_an_episode_under_way():
    operator = deployment(FIRST, "live.db")
    promote(operator, SECOND)
    server = srl.SafeDeployment.load("live.db")
    operator.rollback()
    assert server.policy.fingerprint == FIRST.fingerprint
    Path("live.db").write_bytes(b"garbage")
    for policy in (FIRST, SECOND):
        assert server.policy_with(policy.fingerprint).fingerprint == policy.fingerprint


def test_policy_with_knows_only_what_has_run_or_been_on_trial():
    live = deployment(FIRST, "live.db")
    with live.store.record.transaction():
        live.store.record.keep(SECOND)
    for fingerprint in (SECOND.fingerprint, ["a list"]):
        with pytest.raises(ValueError, match="no policy with"):
            live.policy_with(fingerprint)


def test_old_policies_leave_memory_unless_the_record_cannot_build_them():
    class Mine(srl.Policy):
        def distribution(self, observations):
            return FIRST.distribution(observations)

    mine = Mine(FIRST.observation_space, FIRST.action_space)
    live = deployment(mine, "live.db")
    references = []
    for number in range(1, 11):
        promote(live, coin(number / 11))
        references.append(weakref.ref(live.policy))
    gc.collect()
    assert sum(reference() is not None for reference in references) <= 4
    assert live.history[0].decision.policy.fingerprint == coin(1 / 11).fingerprint
    restored = [live.rollback().fingerprint for _ in range(10)]
    assert restored == [*(coin(n / 11).fingerprint for n in range(9, 0, -1)), mine.fingerprint]


@pytest.mark.parametrize("message", ["disk I/O error", "database is locked", "invalid uri"])
def test_other_files_load_where_sqlite_does_not_work(message, monkeypatch):
    deployment(FIRST, "live.db")

    def refuse(*arguments, **options):
        raise sqlite3.OperationalError(message)

    monkeypatch.setattr(sqlite3, "connect", refuse)
    for _ in range(2):  # the second replaces the first
        SECOND.save("policy.zip")
    assert srl.load_policy("policy.zip").fingerprint == SECOND.fingerprint
    with pytest.raises(ValueError, match="is a record"):
        SECOND.save("live.db")


def test_telling_a_record_neither_waits_for_a_lock_nor_drops_one():
    deployment(FIRST, "live.db")
    intruder = "import sqlite3; sqlite3.connect('live.db', timeout=0).execute('BEGIN IMMEDIATE')"
    with contextlib.closing(sqlite3.connect("live.db")) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        assert database.is_record(Path("live.db"))
        tried = subprocess.run([sys.executable, "-c", intruder], capture_output=True, check=False)
    assert b"database is locked" in tried.stderr


def test_a_windows_share_is_named_without_a_host():
    assert header.uri(PureWindowsPath(r"\\server\share\a b.db")) == "file:////server/share/a%20b.db"
    assert header.uri(PureWindowsPath(r"C:\live.db")) == "file:///C:/live.db"


def test_sqlite_gets_its_options_by_keyword(monkeypatch):
    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda name, **options: connect(name, **options))
    promote(deployment(FIRST, "odd ?#% name.db"), SECOND)
    assert srl.load_policy("odd ?#% name.db").fingerprint == SECOND.fingerprint


def test_the_callback_prints_to_a_stdout_that_lacks_its_characters(monkeypatch):
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="cp1252")
    monkeypatch.setattr(sys, "stdout", stdout)
    callback = srl.SafetyCallback("CartPole-v1", 5, save_path="gated", episodes=20, verbose=1)
    monkeypatch.setattr(srl.Decision, "__str__", lambda decision: "δ is spent, à la carte")
    PPO("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=1, seed=0).learn(64, callback)
    assert stdout.buffer.getvalue().decode("cp1252") == "[64 steps] \\u03b4 is spent, à la carte\n"
