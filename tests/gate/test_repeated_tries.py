"""Trying one candidate again and again on fresh episodes."""

import json

import numpy as np
import pytest
from scipy import stats

import safe_rl as srl
from experiments import faults_samples
from helpers import baseline_log
from safe_rl.envs.gridworld import towards_goal


def day(number, rows=300, effect=0.0):
    rng = np.random.default_rng(number)
    log = faults_samples.with_clicks(faults_samples.offers(rng, rows), rng, effect)
    return log.assign(episode=log.episode + 10**6 * number, other=log.new)


def read(number, **options):
    return srl.read_episodes(day(number, **options), spec=faults_samples.COIN, behavior="coin")


def test_later_tries_get_a_shrinking_delta_and_the_verdict_gives_the_total():
    gate = srl.SafetyGate(-9.12)
    decisions = [gate.test(towards_goal(0.7), baseline_log(30, seed)) for seed in range(4)]
    deltas = [0.05, 0.05 / 6, 0.05 / 12, 0.05 / 20]
    assert [d.bound.delta for d in decisions] == pytest.approx(deltas)
    assert (decisions[-1].tries, decisions[-1].tries_delta) == (4, pytest.approx(sum(deltas)))
    assert "try 4" in str(decisions[-1])
    assert "δ = 0.065" in str(decisions[-1])
    assert gate.delta_for(towards_goal(0.7)) == pytest.approx(0.05 / 30)
    assert gate.test(towards_goal(0.8), baseline_log(30, 9)).bound.delta == 0.05


def test_a_column_is_one_candidate_unless_its_id_differs():
    gate = srl.SafetyGate(0.5)
    tries = [
        gate.test("new", read(0)).tries,
        gate.test("New", read(1)).tries,
        gate.test("new", read(2), candidate_id="model-2").tries,
        gate.test("other", read(3), candidate_id="model-2").tries,
    ]
    assert tries == [1, 2, 1, 2]


def test_a_policy_cannot_be_renamed():
    with pytest.raises(ValueError, match="fingerprint"):
        srl.SafetyGate(-9).test(towards_goal(0.7), baseline_log(30), candidate_id="new name")


def test_a_choice_is_a_try_of_each_candidate():
    gate = srl.SafetyGate(0.5)
    gate.select(["new", "other"], read(0))
    assert gate.delta_for("new") == gate.delta_for("other") == pytest.approx(0.05 / 6)
    assert gate.select(["new", "other"], read(1)).bound.delta == pytest.approx(0.05 / 6)


def test_tries_outlive_the_process(tmp_path):
    srl.SafetyGate(0.5, record=tmp_path / "gate.db").test("new", read(0))
    gate = srl.SafetyGate(0.5, record=tmp_path / "gate.db")
    assert srl.SafetyGate.from_state(gate.to_state()).test("new", read(1)).tries == 2
    assert gate.test("new", read(1)).tries == 2


def test_a_further_look_is_no_new_try():
    gate = srl.SafetyGate(-7, bound="betting")
    log = baseline_log(300)
    decisions = [gate.test(towards_goal(0.7), log[:size]) for size in (100, 200, 300)]
    assert [(d.tries, d.bound.delta) for d in decisions] == [(1, 0.05)] * 3


def test_the_episodes_needed_are_those_of_the_next_try():
    data = srl.Episodes.from_steps(
        reward=np.tile([0.0, 1.0], 200),
        action_prob=np.ones(400),
        columns={"new": np.ones(400)},
        spec=faults_samples.COIN,
    )
    needed = srl.SafetyGate(0.48).test("new", data).episodes_needed
    by_a_z_test = (stats.norm.isf(0.05 / 6) * 0.5 / 0.02) ** 2  # 1,691 at the first try's δ
    assert by_a_z_test < needed < 1.3 * by_a_z_test


def test_ten_tries_in_one_gate_err_at_most_one_and_a_half_delta():
    assert faults_samples.passes_in_ten_tries(range(40), one_gate=True) <= 7


def test_a_command_without_a_record_says_that_it_cannot_see_earlier_tries(cli, tmp_path):
    command = ["--column", "new", "--horizon", 1, "--reward-range", 0, 1, "--rho-minus", 0.1]
    for number in range(3):
        day(number).to_csv(tmp_path / f"{number}.csv", index=False)
    assert (
        "cannot see earlier tries"
        in cli("evaluate", tmp_path / "0.csv", *command)[1].split("\n")[0]
    )

    command += ["--record", tmp_path / "gate.db"]
    assert "earlier tries" not in cli("evaluate", tmp_path / "0.csv", *command)[1]
    assert json.loads(cli("evaluate", tmp_path / "1.csv", *command, "--json")[1])["tries"] == 2
    named = cli("evaluate", tmp_path / "2.csv", *command, "--json", "--candidate-id", "v2")[1]
    assert json.loads(named)["tries"] == 1
