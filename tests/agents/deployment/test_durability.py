"""The record, under kills, races, failed writes and damage."""

import contextlib
import json
import resource
import shutil
import signal
import sqlite3
import zipfile
from pathlib import Path

import numpy as np
import pytest

import safe_rl as srl
from experiments import durability
from experiments.faults_gate import clicks
from helpers import SIMPLE, V1, baseline_log
from safe_rl.cli import main
from safe_rl.envs.gridworld import towards_goal

BASELINE, BETTER, WORSE = srl.baseline_policy(SIMPLE), towards_goal(0.9), towards_goal(0.5)
LOG = ["--column", "new", "--behavior", "old", "--horizon", 1, "--reward-range", 0, 1]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def _at_once(barrier, results, function, arguments):
    barrier.wait()
    try:
        results.put(function(*arguments))
    except ValueError as error:
        results.put(str(error))


def race(function, *arguments, processes=3):
    """What each process returned, or its ValueError's text."""
    context = durability.PROCESSES
    job = (context.Barrier(processes), results := context.Queue(), function, arguments)
    racers = [context.Process(target=_at_once, args=job) for _ in range(processes)]
    for racer in racers:
        racer.start()
    found = [results.get(timeout=120) for _ in racers]
    for racer in racers:
        racer.join()
    return found


@contextlib.contextmanager
def full_disk(limit=0):
    """No file can be written past `limit` bytes."""
    before, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("relative", [False, True])
def test_killed_servers_lose_no_assignment_and_no_return(tmp_path, relative):
    found = durability.kill_servers(tmp_path, 16, relative)
    assert min(found["assigned"], found["reported"]) > 8
    assert (found["assigned, lost"], found["reported, lost"]) == (0, 0)


def test_racing_servers_keep_every_episode(tmp_path):
    trial = durability.endless_trial(tmp_path / "live")
    race(durability.serve, tmp_path / "live", tmp_path / "receipts", 30)
    assert (sum(map(len, trial.returns.values())), trial.unfinished) == (90, [])
    assert trial.share > 0


def _propose(path, data=None):
    live = srl.SafeDeployment.load(path, SIMPLE)
    decision = live.propose(WORSE, None if data else 100, data=data)
    return decision.data, decision.bound.delta


def test_racing_proposals_get_their_own_episodes_and_their_own_delta(tmp_path):
    live = srl.SafeDeployment(BASELINE, SIMPLE, seed=0, budget="run", path="live")
    data, deltas = zip(*race(_propose, tmp_path / "live"), strict=True)
    assert len(set(data)) == len(live.history) == 3
    assert sorted(deltas) == pytest.approx([0.05 / 12, 0.05 / 6, 0.05 / 2])
    results = race(_propose, tmp_path / "live", baseline_log(100))
    assert sum("already tested" in result for result in results) == 2


def _keep_proposing(path):
    live = srl.SafeDeployment.load(path, SIMPLE)
    while True:
        live.propose(WORSE, 5)


def test_a_killed_proposal_leaves_a_whole_entry_or_none(tmp_path):
    live, rng = srl.SafeDeployment(BASELINE, SIMPLE, -10, path="live"), np.random.default_rng(0)
    for _ in range(5):
        process = durability.PROCESSES.Process(target=_keep_proposing, args=(tmp_path / "live",))
        process.start()
        tests = live.gate.tests
        while live.gate.tests == tests and process.is_alive():
            process.join(0.01)
        process.join(rng.uniform(0, 0.05))
        process.kill()
        process.join()
        again = srl.SafeDeployment.load("live")
        assert tests < again.gate.tests == len(again.history) == len(again.gate.tested)


def _command(*words):
    return main([str(word) for word in words])


def test_commands_that_race_for_a_new_record_test_a_log_once(tmp_path):
    clicks(np.random.default_rng(0), 400, (0.2, 0.8)).to_csv("log.csv", index=False)
    words = ["evaluate", tmp_path / "log.csv", *LOG, "--record", tmp_path / "record"]
    assert sorted(race(_command, *words)) == [0, 2, 2]
    assert srl.SafetyGate(0, record="record").tests == 1


def test_a_server_follows_another_holders_promotion_and_rollback():
    operator = srl.SafeDeployment(BASELINE, SIMPLE, seed=0, path="live")
    server = srl.SafeDeployment.load("live", SIMPLE)
    assert operator.propose(BETTER, 500)
    assert server.policy.fingerprint == BETTER.fingerprint
    operator.rollback()
    assert server.propose(WORSE, 100).delta_spent == pytest.approx(0.1)
    assert [event.action for event in operator.history] == ["propose", "rollback", "propose"]
    assert operator.history[-1].incumbent == BASELINE.fingerprint


def test_a_proposal_is_void_if_the_incumbent_changes_while_it_collects():
    import gymnasium as gym

    operator = srl.SafeDeployment(BASELINE, SIMPLE, seed=0, path="live")
    assert operator.propose(towards_goal(0.85), 500)

    class Meddling(gym.Wrapper):
        def reset(self, **options):
            if len(operator.history) == 1:
                operator.rollback()
            return super().reset(**options)

    server = srl.SafeDeployment.load("live", Meddling(gym.make(SIMPLE)))
    with pytest.raises(ValueError, match="replaced meanwhile"):
        server.propose(BETTER, 10)
    assert (server.policy.fingerprint, server.gate.tests) == (BASELINE.fingerprint, 1)


@pytest.mark.parametrize("limit", [0, 20_000])
def test_a_failed_write_has_no_effect(limit):
    live, data = srl.SafeDeployment(BASELINE, SIMPLE, -9, seed=0, path="live"), baseline_log(2000)
    for attempt in (lambda: live.propose(BETTER, data=data), lambda: live.stage(BETTER)):
        with full_disk(limit), pytest.raises(OSError, match="nothing took effect"):
            attempt()
        for holder in (live, srl.SafeDeployment.load("live")):
            assert (holder.gate.delta_spent, holder.history, holder.trial) == (0, [], None)
    assert live.policy is BASELINE
    assert live.propose(BETTER, data=data)


def test_a_trial_is_not_promoted_by_a_write_that_failed():
    live = srl.SafeDeployment(BASELINE, SIMPLE, -9, seed=0, path="live")
    trial = live.stage(BETTER)
    while trial.status == "running":
        assignment = trial.assign()
        with full_disk(), pytest.raises(OSError, match="nothing took effect"):
            trial.record(assignment, -6)
        assert (trial.status, live.policy, trial.unfinished) == (
            "running",
            BASELINE,
            [assignment.id],
        )
        trial.record(assignment, -6)
    assert (trial.status, live.policy) == ("promoted", BETTER)


def test_an_output_that_cannot_be_written_costs_nothing(cli):
    log = clicks(np.random.default_rng(0), 400, (0.2, 0.8)).assign(obs=0)
    log.to_csv("log.csv", index=False)
    BASELINE.save("old.zip")
    BETTER.save("new.zip")
    evaluate = ["evaluate", "log.csv", *LOG, "--record", "a", "--report"]
    improve = ["improve", "log.csv", *LOG[2:], "--record", "b", "-o"]
    deploy = ["deploy", "--incumbent", "old.zip", "--candidate", "new.zip", "--env", SIMPLE]
    for words in (evaluate, improve, [*deploy, "--record", "c", "-o"]):
        code, out, err = cli(*words, "log.csv/out")
        assert (code, out, "cannot write" in err) == (2, "", True)
    gate = srl.SafetyGate(0, record="a")
    with full_disk(60_000):  # room for the record, but not for the page
        assert cli(*evaluate, "report.html")[:2] == (2, "")
    assert (gate.tests, list(Path().glob("*report*"))) == (0, [])
    assert (cli(*evaluate, "report.html")[0], gate.tests) == (0, 1)
    assert cli(*improve, "out.zip")[0] == 0
    assert srl.load_policy("b").fingerprint == srl.load_policy("out.zip").fingerprint


def _other_database(path):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.execute("CREATE TABLE customers (name)")


def _cut_record(path):
    srl.SafeDeployment(BASELINE, path=path)
    path.write_bytes(path.read_bytes()[:9000])


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_text("notes"),
        lambda path: path.write_bytes((V1 / "deployment.zip").read_bytes()[:-40]),
        BETTER.save,
        _other_database,
        _cut_record,
    ],
)
def test_a_foreign_or_damaged_file_is_never_overwritten(write):
    write(path := Path("file"))
    before = path.read_bytes()
    for attempt in (
        lambda: srl.SafeDeployment(BASELINE, path=path),
        lambda: srl.SafeDeployment.load(path),
        lambda: srl.SafeDeployment(BASELINE).save(path),
        lambda: srl.SafetyGate(0, record=path),
    ):
        with pytest.raises(ValueError, match=r"damaged|is a saved policy"):
            attempt()
        assert path.read_bytes() == before


def test_nothing_else_is_written_over_a_record():
    srl.SafeDeployment(BASELINE, path="live").save("live")
    for save in (BETTER.save, srl.SafeDeployment(BETTER).save):
        with pytest.raises(ValueError, match="is a record"):
            save("live")
    with pytest.raises(ValueError, match="record of a deployment"):
        srl.SafetyGate(0, record="live")
    assert srl.load_policy("live").fingerprint == BASELINE.fingerprint


def test_a_gate_that_has_passed_nothing_stands_for_no_policy():
    srl.SafetyGate(0, record="gate")
    with pytest.raises(ValueError, match="no policy has passed"):
        srl.load_policy("gate")


def test_damage_anywhere_is_reported_or_harmless():
    def story():
        live = srl.SafeDeployment.load("copy")
        tested = [block.tolist() for block in live.gate.tested]
        return repr(live.history), live.gate.delta_spent, tested, live.trial.to_state()

    live = srl.SafeDeployment(BASELINE, SIMPLE, -9.8, seed=0, path="live")
    live.propose(BETTER, 100)
    live.stage(WORSE).run(12)
    whole, reported = Path(shutil.copy("live", "copy")).read_bytes(), 0
    expected = story()
    for at in np.flatnonzero(np.frombuffer(whole, np.uint8))[::97]:
        Path("copy").write_bytes(whole[:at] + bytes([whole[at] ^ 0x11]) + whole[at + 1 :])
        try:
            assert story() == expected
        except ValueError as error:
            reported += 1
            assert "damaged" in str(error) or "upgrade" in str(error)  # noqa: PT017
    assert reported > 50


def test_save_gives_one_portable_file(tmp_path):
    live = srl.SafeDeployment(BASELINE, SIMPLE, -9.8, seed=0, path="live")
    assert live.propose(BETTER, data=baseline_log(300))
    live.stage(WORSE).run(8)
    ticket = live.trial.assign().id
    live.save("elsewhere/copy.zip")
    assert [file.name for file in Path("elsewhere").iterdir()] == ["copy.zip"]
    assert zipfile.is_zipfile("elsewhere/copy.zip")
    copy = srl.SafeDeployment.load("elsewhere/copy.zip", SIMPLE)
    for holder in (live, copy):
        holder.trial.record(ticket, -7)
        holder.trial.run(30)
        holder.trial.cancel()
    assert copy.history[-1].decision.to_dict() == live.history[-1].decision.to_dict()
    assert len(srl.SafeDeployment.load("elsewhere/copy.zip").history) == 2


def _assign(path):
    return srl.SafeDeployment.load(path).trial.assign().id


def test_racing_processes_migrate_a_zip_once_and_keep_the_original(tmp_path):
    shutil.copy(V1 / "deployment.zip", "live.zip")
    tickets = race(_assign, tmp_path / "live.zip")
    waiting = json.loads((V1 / "stored.json").read_bytes())["deployment"]["open"]
    assert set(srl.SafeDeployment.load("live.zip").trial.unfinished) == {waiting, *tickets}
    (original,) = Path().glob("*.original")
    assert original.read_bytes() == (V1 / "deployment.zip").read_bytes()


def test_a_migration_that_fails_leaves_the_zip():
    shutil.copy(V1 / "record.zip", "record.zip")
    with full_disk(10_000), pytest.raises(OSError, match="nothing took effect"):
        srl.SafetyGate(0, record="record.zip")
    assert Path("record.zip").read_bytes() == (V1 / "record.zip").read_bytes()
    assert srl.SafetyGate(0, record="record.zip").delta_spent == 0.05


def test_a_zip_that_unpacks_to_far_more_than_its_size_is_refused():
    srl.TabularPolicy.from_probs(np.full((600_000, 4), 0.25)).save("plain")
    with zipfile.ZipFile("plain") as plain, zipfile.ZipFile("packed", "w", 8) as packed:
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    with pytest.raises(ValueError, match="unpacks to 19 MB"):
        srl.load_policy("packed")
