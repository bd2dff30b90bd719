"""A measured range: its label, losses that were seen, and a declared worst return."""

import json

import numpy as np
import pandas as pd
import pytest

import safe_rl as srl
from experiments.faults_samples import crashes
from safe_rl import identity
from safe_rl.data import ranges


def own_log(rewards, first_id=0, **options):
    """The candidate `new` is the logging policy, so that a sample is the return itself."""
    log = pd.DataFrame({"reward": rewards, "action_prob": 1.0, "new": 1.0})
    log["episode"] = first_id + np.arange(len(log))
    return srl.read_episodes(log, spec="auto", **options)


def is_tested(data):
    return identity.position(data.identities) >= data.spec.set_aside


def with_a_tested_loss(loss, **options):
    rewards = np.random.default_rng(0).uniform(1, 2, 1000)
    rewards[is_tested(own_log(rewards)).argmax()] = loss
    return own_log(rewards, **options)


def test_a_pass_states_its_condition_in_the_first_line():
    data = own_log(np.random.default_rng(0).uniform(1, 2, 1000))
    decision = srl.SafetyGate(1).test("new", data)
    assert (decision.passed, decision.exact, decision.conditional) == (True, False, True)
    first_line = str(decision).splitlines()[0]
    assert "exact" not in first_line
    assert f"return less than {data.spec.low:.5g}" in first_line
    assert "0.33% (3/n)" in first_line  # of the 900 episodes that did not set the range
    assert srl.Decision.from_dict(json.loads(json.dumps(decision.to_dict())), "new") == decision


def test_every_result_under_a_measured_range_is_conditional():
    data = own_log(np.random.default_rng(0).uniform(1, 2, 500))
    assert srl.hcope("new", data).label == "conditional"
    assert not srl.hcope_upper("new", data).exact
    assert not srl.risk_curve("new", data).exact
    assert srl.hcope("new", data, bound="ttest").label == "approximate"


def test_the_worst_return_makes_a_pass_exact():
    data = with_a_tested_loss(-50, worst_return=-80)
    decision = srl.SafetyGate(0.5).test("new", data)
    assert (decision.passed, decision.exact, decision.condition) == (True, True, "")
    tested = data.returns[is_tested(data)]
    assert decision.bound.lower == pytest.approx(srl.bounds.lower_bound(tested, 0.05, low=-80))


def test_the_worst_return_does_not_vouch_for_an_upper_bound():
    data = with_a_tested_loss(-50, worst_return=-80)
    limit = srl.Constraint("return", at_most=2.1)
    decision = srl.SafetyGate(0.5, constraints=[limit]).test("new", data)
    assert (decision.passed, decision.exact) == (True, False)
    assert "return more than" in decision.condition


def test_a_return_below_the_worst_is_an_error():
    with pytest.raises(ValueError, match="-50 is below worst_return=-10"):
        with_a_tested_loss(-50, worst_return=-10)


def test_the_worst_return_goes_with_a_measured_range_only():
    with pytest.raises(ValueError, match="goes with spec='auto'"):
        srl.collect(
            "CartPole-v1",
            srl.baseline_policy("CartPole-v1"),
            5,
            worst_return=0,
            spec=srl.ReturnSpec(500, (0, 1)),
        )


def test_a_loss_below_the_range_counts_in_full():
    data = with_a_tested_loss(-500)
    bound = srl.hcope("new", data)
    low = -500 - 0.1 * (data.spec.seen[1] + 500)
    tested = data.returns[is_tested(data)]
    assert bound.lower == pytest.approx(srl.bounds.lower_bound(tested, 0.05, low=low))
    assert bound.weighted_estimate == pytest.approx(tested.mean())
    assert (bound.clipping.below, bound.clipping.assumed_worst) == (1, pytest.approx(low))
    assert srl.SafetyGate(1.3).test("new", data).reason == "hidden_loss"
    assert srl.SafetyGate(0.5).test("new", data).reason == "too_little_evidence"


def test_a_rare_win_of_the_incumbent_counts_in_full():
    log = crashes(0, chance=0)
    data = srl.read_episodes(log, spec="auto", behavior="coin")
    assert srl.SafetyGate("incumbent").test("new", data)
    log.loc[(is_tested(data) & (log.action == 0)).idxmax(), "reward"] = 2000
    data = srl.read_episodes(log, spec="auto", behavior="coin")
    assert srl.SafetyGate("incumbent").test("new", data).bound.lower < 0


def test_a_record_remembers_a_loss(tmp_path):
    clean = own_log(np.random.default_rng(1).uniform(1, 2, 1000), first_id=5000)
    assert srl.SafetyGate(1).test("new", clean)
    srl.SafetyGate(1, record=tmp_path / "gate.db").test("new", with_a_tested_loss(-500))

    gate = srl.SafetyGate(1, record=tmp_path / "gate.db")
    restored = srl.SafetyGate.from_state(gate.to_state())
    for each in (gate, restored):
        decision = each.test("new", clean, candidate_id="another")
        assert not decision
        assert decision.bound.clipping.assumed_worst < -500


def test_a_gate_refuses_a_worst_return_that_it_has_seen_broken():
    gate = srl.SafetyGate(1)
    gate.test("new", with_a_tested_loss(-500))
    rewards = np.random.default_rng(1).uniform(1, 2, 1000)
    with pytest.raises(ValueError, match="-500 is below worst_return"):
        gate.test("new", own_log(rewards, first_id=5000, worst_return=0))


def test_a_worst_return_above_zero_serves_many_tests():
    gate = srl.SafetyGate(1.2)
    for day in range(2):
        rewards = np.random.default_rng(day).uniform(1, 2, 300)
        assert gate.test("new", own_log(rewards, first_id=300 * day, worst_return=1)).exact


def test_improve_counts_a_loss_among_its_training_episodes():
    log = crashes(0, chance=0).assign(obs=0)
    data = srl.read_episodes(log, spec="auto", behavior="coin")
    searched_on = is_tested(data) & (identity.position(data.identities) < 0.35)
    log.loc[(searched_on & (log.action == 0)).idxmax(), "reward"] = -1000
    decision = srl.improve("TabularPolicy", srl.read_episodes(log, spec="auto"), 0.9)
    assert decision.bound.clipping.assumed_worst < -1000


def test_a_loss_too_large_to_measure_is_a_clear_error():
    with pytest.raises(ValueError, match=r"-1e\+300"):
        srl.hcope("new", with_a_tested_loss(-1e300))


def test_joined_logs_leave_out_every_episode_that_set_a_range():
    specs = [srl.ReturnSpec(1, seen=(0, 1), set_aside=share) for share in (0.1, 0.4, 0.2)]
    assert ranges.shared(specs).set_aside == 0.4


def test_a_threshold_that_no_policy_could_miss_does_not_read_as_a_pass():
    data = own_log(np.ones(100), worst_return=0)
    decision = srl.SafetyGate(-1).test("new", data)
    assert decision.certifies_nothing
    assert str(decision).startswith("NOTHING CERTIFIED")
