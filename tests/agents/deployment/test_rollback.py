"""A rollback names the policy to leave, whatever it races with."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import safe_rl as srl
from experiments import rollbacks
from experiments.rollbacks import coin, deployment, promote
from safe_rl.storage.database.sqlite.write_lock import WriteLock

FIRST, GOOD, BAD, NEXT = map(coin, (0.1, 0.2, 0.3, 0.4))


@pytest.fixture
def live(tmp_path, monkeypatch):
    """A deployment that runs BAD, after FIRST and GOOD."""
    monkeypatch.chdir(tmp_path)
    live = deployment(FIRST, "live.db")
    promote(live, GOOD)
    promote(live, BAD)
    return live


@pytest.fixture
def just_before_the_next_write(monkeypatch):
    """Let a rival commit after a call has read the record, and before it gets its turn to write."""
    acquire = WriteLock.acquire

    def arrange(rival):
        def lose_the_race(lock):
            monkeypatch.setattr(WriteLock, "acquire", acquire)
            rival()
            acquire(lock)

        monkeypatch.setattr(WriteLock, "acquire", lose_the_race)

    return arrange


def rollbacks_in(live):
    return sum(event.action == "rollback" for event in live.history)


@pytest.fixture(params=["method", "command"])
def plain_rollback(request, live, cli):
    """A rollback by another holder of the record, which is given no fingerprint."""
    if request.param == "method":
        return srl.SafeDeployment.load("live.db").rollback

    def command():
        assert cli("rollback", "live.db")[0] == 0

    return command


def test_leaving_a_policy_twice_goes_back_once(live):
    assert live.rollback(leave=BAD.fingerprint) is GOOD
    assert live.rollback(leave=BAD.fingerprint) is GOOD
    assert live.rollback(leave=FIRST.fingerprint) is GOOD
    assert rollbacks_in(live) == 1
    assert live.rollback() is FIRST


def test_racing_the_watch_goes_back_once(live, plain_rollback, just_before_the_next_write):
    watch = live.watch(0.8, rollback=True)

    def sound_the_alarm():
        while watch.record(watch.start(), 0.0) != "alarm":
            pass

    just_before_the_next_write(sound_the_alarm)
    plain_rollback()
    assert watch.status == "alarm"
    assert live.policy is GOOD
    assert rollbacks_in(live) == 1


def test_an_alarm_about_a_policy_that_was_left_goes_back_no_further(live):
    watch = live.watch(0.8, rollback=True)
    tickets = [watch.start() for _ in range(30)]
    live.rollback()
    assert {watch.record(ticket, 0.0) for ticket in tickets} == {"ok"}
    assert live.policy is GOOD


def test_racing_a_promotion_leaves_no_way_back_to_the_bad_policy(
    live, plain_rollback, just_before_the_next_write
):
    just_before_the_next_write(lambda: promote(live, NEXT))
    plain_rollback()
    assert live.policy is NEXT
    assert rollbacks_in(live) == 0
    assert live.status()["previous"] == GOOD.fingerprint
    live.save("copy.zip")
    assert srl.SafeDeployment.load("copy.zip").rollback().fingerprint == GOOD.fingerprint
    assert live.rollback() is GOOD


def test_a_policy_that_was_promoted_twice_is_left_for_good(live):
    promote(live, NEXT)
    promote(live, BAD)
    promote(live, BAD)
    assert live.status()["previous"] == NEXT.fingerprint
    assert [live.rollback() for _ in range(3)] == [NEXT, GOOD, FIRST]


def test_withdrawing_a_candidate_that_is_promoted_meanwhile(live, cli, just_before_the_next_write):
    trial = live.stage(NEXT)

    def finish_the_trial():
        while trial.record(trial.assign(), 1.0) == "running":
            pass

    just_before_the_next_write(finish_the_trial)
    assert cli("rollback", "live.db", "--trial")[0] == 0
    assert (trial.status, live.policy) == ("promoted", BAD)


def test_naming_the_candidate_of_a_trial_withdraws_it(live):
    trial = live.stage(NEXT)
    with pytest.raises(ValueError, match="rollout is running"):
        live.rollback(leave=BAD.fingerprint)
    assert live.rollback(leave=NEXT.fingerprint) is BAD
    assert trial.status == "withdrawn"


@pytest.mark.parametrize("slip", [BAD.fingerprint[:8], "", BAD, "kind"])
def test_a_fingerprint_that_was_never_deployed_is_an_error(live, slip):
    with pytest.raises(ValueError, match="no policy with the fingerprint"):
        live.rollback(leave=slip)
    assert live.policy is BAD


def test_the_command_may_be_repeated(live, cli):
    for expected_warnings in (0, 1):
        line = ["rollback", "live.db", "--leave", BAD.fingerprint, "--json", "-o", "now.zip"]
        code, out, err = cli(*line)
        assert (code, json.loads(out)["running"]) == (0, GOOD.fingerprint)
        assert err.count("no longer runs") == expected_warnings
        assert srl.load_policy("now.zip").fingerprint == GOOD.fingerprint
        Path("now.zip").unlink()


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_rollback_whose_output_fails_still_exits_with_0(live, flags):
    reader, writer = os.pipe()
    os.close(reader)
    line = [sys.executable, "-m", "safe_rl", "rollback", "live.db", *flags]
    code = subprocess.run(line, stdout=writer, stderr=writer, check=False).returncode
    os.close(writer)
    assert (code, live.policy) == (0, GOOD)


def test_no_episode_begins_with_a_withdrawn_policy_beside_busy_writers(tmp_path):
    found = rollbacks.reads_after_rollbacks(tmp_path, reads=300, rollbacks=3)
    assert found["reads"] >= 300
    assert found["writes"] > 0
    assert found["stale"] == 0
