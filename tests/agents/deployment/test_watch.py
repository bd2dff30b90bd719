"""The watch, and the commands for whoever is on call."""

import json
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

import safe_rl as srl
from experiments import audit, audit_live
from experiments.audit_live import COIN, NEW, OLD
from helpers import SIMPLE, V1, assert_mean
from safe_rl.envs.gridworld import towards_goal
from safe_rl.gate import detector

FIRST, SECOND, THIRD = map(towards_goal, (0.6, 0.8, 0.95))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def promoted(**options):
    live = srl.SafeDeployment(FIRST, SIMPLE, seed=0, path="live.db", **options)
    assert live.propose(SECOND, 1000, run_candidate=True)
    return live


def until_alarm(watch, outcome):
    return next(n for n in range(1, 200) if watch.record(watch.start(), outcome) == "alarm")


def test_the_statistic_is_the_recurrence_and_has_mean_t_at_the_floor():
    rng = np.random.default_rng(0)
    x, r = rng.random(50), np.zeros(len(detector.STAKES))
    halfway = detector.log_statistics(detector.AT_REST, x[:20], 0.7)[-1]
    for value in x:
        r = (r + 1) * (1 + detector.STAKES * (0.7 - value) / 0.3)
    assert detector.log_statistics(halfway, x[20:], 0.7)[-1] == pytest.approx(np.log(r))
    ends = [
        detector.log_statistics(detector.AT_REST, rng.random(4) < 0.5, 0.5)[-1] for _ in range(3000)
    ]
    assert_mean(np.exp(ends).mean(axis=1), 4)


def test_the_alarm_sounds_when_the_statistic_reaches_n_over_delta():
    r, count = np.zeros(len(detector.STAKES)), 0
    while r.mean() < 5000 / 0.01:
        r, count = (r + 1) * (1 + detector.STAKES * 0.1 / 0.2), count + 1
    assert (
        until_alarm(srl.SafeDeployment(OLD, spec=COIN).watch(0.8, 5000, delta=0.01), 0.7) == count
    )


@pytest.mark.parametrize("scenario", audit_live.WATCHES)
def test_false_alarms_are_rare(scenario):
    assert audit.within_delta(audit_live.passes(scenario, range(6)), 6)


def test_neither_a_good_past_nor_a_lost_ticket_delays_it():
    fresh, seasoned = (srl.SafeDeployment(OLD, spec=COIN).watch(0.8, patience=50) for _ in range(2))
    lost = seasoned.start()
    for _ in range(1000):
        seasoned.record(seasoned.start(), 1)
    seasoned.record(lost, 0)
    seasoned.start()
    assert until_alarm(seasoned, 0) <= until_alarm(fresh, 0)


def test_it_survives_restarts_and_copies_and_rolls_back_once():
    expected = until_alarm(srl.SafeDeployment(FIRST, SIMPLE).watch(-8), -10)
    live = promoted()
    straggler = live.watch(-8, rollback=True).start()
    for count in range(1, expected + 1):
        ticket = live.watching.start()
        live.save(f"{count}.zip")
        live = srl.SafeDeployment.load(f"{count}.zip" if count == 5 else live.path)
        status = live.watch(-8, rollback=True).record(ticket, -10)
        if status == "alarm":
            break
    assert (status, count >= expected - 1) == ("alarm", True)
    live = srl.SafeDeployment.load(live.path)
    assert (
        live.watching.record(straggler, -10)
        == live.watching.record(live.watching.start(), -6)
        == "alarm"
    )
    assert [event.action for event in live.history] == ["propose", "watch", "alarm", "rollback"]
    assert live.policy.fingerprint == live.history[-1].running == FIRST.fingerprint
    assert live.watch(-8, rollback=True).status == "ok"


def test_an_alarm_with_no_way_back_stays_and_withdraws_a_trial():
    live = srl.SafeDeployment(OLD, spec=COIN, margin=0.1)
    trial, watch = live.stage(NEW), live.watch(0.8, rollback=True)
    assert trial.status == "running"
    until_alarm(watch, 0)
    assert (trial.status, live.policy, live.watch(0.8, rollback=True).status) == (
        "withdrawn",
        OLD,
        "alarm",
    )
    watch.cancel()
    assert live.watching is None
    with pytest.raises(ValueError, match="cancelled"):
        watch.start()


def test_each_period_and_each_policy_gets_a_new_delta_on_record():
    live = promoted()
    watch = live.watch(-8, 40)
    tickets = [watch.start() for _ in range(70)]
    assert live.propose(THIRD, 1000, run_candidate=True)
    assert {watch.record(ticket, -10) for ticket in tickets} == {
        "ok"
    }  # those were another policy's
    notes = [event.note for event in live.history if event.action == "watch"]
    assert [note[:8] for note in notes] == ["Period 1", "Period 2", "Period 3"]
    assert "a new δ of 0.05" in notes[1]
    assert live.history[-1].running == live.policy.fingerprint == THIRD.fingerprint
    until_alarm(watch, -10)
    assert live.policy is THIRD


def test_bad_reports_are_named_and_lose_nothing():
    live = srl.SafeDeployment(OLD, spec=COIN)
    watch = live.watch(0.8)
    used, ticket = watch.start(), watch.start()
    watch.record(used, [1])
    for call, message in (
        (lambda: watch.record(used, 1), "has been used"),
        (lambda: watch.record("made up", 1), "unknown"),
        (lambda: watch.record(ticket, 2), "outside"),
        (lambda: watch.record(ticket, np.nan), "outside"),
        (lambda: watch.record(ticket, "won"), "pass a return"),
        (lambda: live.watch(1), "inside that range"),
        (live.watch, "needs a floor"),
        (lambda: srl.SafeDeployment(OLD).watch(0.5), "spec="),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    assert (watch.record(ticket, 1), watch.summary()["unreported"]) == ("ok", 0)


def test_status_and_rollback(cli):
    live = promoted(margin=0.5)
    live.watch(-8)
    live.stage(THIRD).run(5)
    before = Path("live.db").stat().st_mtime_ns
    status = json.loads(cli("status", "live.db", "--json")[1])
    assert (status["running"], status["previous"]) == (SECOND.fingerprint, FIRST.fingerprint)
    assert (status["since"], status["evidence"]["passed"]) == (live.history[0].time, True)
    assert (status["delta_spent"], status["watch"]["status"]) == (0.1, "ok")
    assert status["trial"]["share"] == live.trial.share
    words = cli("status", "--record", "live.db")[1]
    assert all(
        text in words for text in (SECOND.fingerprint, "PASSED: gain", "of the traffic", "floor -8")
    )
    assert Path("live.db").stat().st_mtime_ns == before
    assert "--trial" in cli("rollback", "live.db")[2]
    assert (cli("rollback", "live.db", "--trial")[0], live.trial, live.policy) == (0, None, SECOND)
    assert cli("rollback", "live.db", "-o", "now.zip")[0] == 0
    assert srl.load_policy("now.zip").fingerprint == live.policy.fingerprint == FIRST.fingerprint
    assert live.policy_with(THIRD.fingerprint) is THIRD
    for arguments in (
        ["rollback", "live.db"],
        ["status", "absent.db"],
        ["status", "now.zip"],
        ["status"],
    ):
        assert cli(*arguments)[0] == 2


def test_the_commands_need_none_of_the_users_classes(cli):
    class Mine(srl.Policy):
        def distribution(self, observations):
            return FIRST.distribution(observations)

    mine = Mine(FIRST.observation_space, FIRST.action_space)
    assert srl.SafeDeployment(mine, SIMPLE, seed=0, path="live.db").propose(
        THIRD, 99, run_candidate=True
    )
    assert json.loads(cli("rollback", "live.db", "--json")[1])["running"] == mine.fingerprint


def test_status_leaves_a_file_of_the_first_release_as_it_is(cli):
    original = V1 / "deployment.zip"
    shutil.copy(original, ".")
    code, out, _ = cli("status", "deployment.zip")
    assert (code, "of the traffic" in out) == (0, True)
    assert Path("deployment.zip").read_bytes() == original.read_bytes()
    assert srl.load_policy(original).fingerprint in out


def test_a_server_sees_a_rollback_at_once_however_quiet_the_record_was():
    live = promoted()
    server = srl.SafeDeployment.load("live.db")
    time.sleep(0.06)
    assert [server.policy.fingerprint for _ in range(2)] == [SECOND.fingerprint] * 2
    live.rollback()
    time.sleep(0.06)
    assert server.policy.fingerprint == FIRST.fingerprint


def test_any_process_can_report_to_a_trial_that_is_over():
    live = promoted(margin=0.5)
    trial = live.stage(THIRD)
    early = trial.assign().id
    trial.cancel()
    late, server = trial.assign().id, srl.SafeDeployment.load("live.db")
    assert server.record(early, -6) == server.record(late, -6) == "withdrawn"
    with pytest.raises(ValueError, match="has been used"):
        server.record(early, -6)
