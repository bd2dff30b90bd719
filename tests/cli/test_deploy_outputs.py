"""`safe-rl deploy` with a record: its outputs keep nobody waiting, and its exit code is true."""

import contextlib
import json
import sqlite3
import sys
from pathlib import Path

import pytest

import safe_rl as srl
from helpers import SIMPLE, baseline_log
from safe_rl.envs.gridworld import towards_goal
from safe_rl.report import page

BASELINE, BETTER = srl.baseline_policy(SIMPLE), towards_goal(0.9)
DEPLOY = ["deploy", "--incumbent", "old.zip", "--candidate", "new.zip", "--env", SIMPLE]
DEPLOY += ["--rho-minus", -9.5, "--episodes", 200, "--seed", 0, "--record", "live.db"]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    BASELINE.save("old.zip")
    BETTER.save("new.zip")


@pytest.fixture
def while_drawing(monkeypatch):
    """Call a function at the first drawing of a report, which then holds just the decision."""

    def arrange(function):
        calls = [function]

        def draw(path, decision, grounds, inputs):
            if calls:
                calls.pop()()
            Path(path).write_text(json.dumps(decision.to_dict()))

        monkeypatch.setattr(page, "write_page", draw)

    return arrange


@pytest.mark.parametrize("flags", [[], ["--blend"], ["--run-candidate"]])
def test_others_can_write_while_the_report_is_drawn(cli, while_drawing, flags):
    def take_the_write_lock():
        with contextlib.closing(sqlite3.connect("live.db", timeout=0)) as other:
            other.execute("BEGIN IMMEDIATE")

    while_drawing(take_the_write_lock)
    assert cli(*DEPLOY, *flags, "--report", "report.html")[0] == 0
    live = srl.SafeDeployment.load("live.db")
    (event,) = live.history
    assert Path("report.html").read_text() == json.dumps(event.decision.to_dict())
    assert srl.load_policy("certified_policy.zip").fingerprint == live.policy.fingerprint
    assert live.gate.tests == 1


def test_the_report_shows_the_decision_that_was_committed(cli, while_drawing):
    def test_another_candidate():
        srl.SafeDeployment.load("live.db").propose(towards_goal(0.1), data=baseline_log(5, seed=9))

    while_drawing(test_another_candidate)
    assert cli(*DEPLOY, "--report", "report.html")[0] == 0
    assert json.loads(Path("report.html").read_text())["delta_spent"] == pytest.approx(0.1)


def test_a_report_that_cannot_be_written_costs_nothing(cli, while_drawing):
    def fail():
        raise OSError("No space left on device")

    while_drawing(fail)
    code, out, err = cli(*DEPLOY, "--report", "report.html")
    assert (code, out, "No space" in err) == (2, "", True)
    assert srl.SafeDeployment.load("live.db").gate.tests == 0
    assert not [*Path().glob("*report*"), *Path().glob("*certified*")]


def test_a_pass_on_record_exits_with_0_though_it_cannot_be_printed(cli, monkeypatch):
    with Path("out").open("w") as closed:
        pass
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", closed)
        patch.setattr(closed, "reconfigure", lambda **options: None)
        code, _, err = cli(*DEPLOY)
    assert (code, "is in the record" in err) == (0, True)
    assert srl.load_policy("live.db").fingerprint == BETTER.fingerprint
