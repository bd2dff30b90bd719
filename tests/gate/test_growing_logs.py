"""The betting bound on logs that grow, are sorted, or come from a logger that learns."""

import numpy as np
import pandas as pd
import pytest

import safe_rl as srl
from experiments.faults_gate import COIN, clicks, learning_log
from helpers import SIMPLE, baseline_log
from safe_rl.envs.gridworld import towards_goal

LOG = clicks(np.random.default_rng(0), 2000, (0.4, 0.6))


def read(frame, **options):
    return srl.read_episodes(frame, spec=COIN, **options)


@pytest.mark.parametrize("in_start_order", [False, True])
def test_a_growing_log_costs_one_delta_across_processes(in_start_order, tmp_path):
    decisions = []
    for size in (100, 100, 500, 2000):
        gate = srl.SafetyGate(0.52, bound="betting", budget="run", record=tmp_path / "record")
        data = read(LOG[:size], in_start_order=in_start_order)
        decisions.append(gate.test("new", data))
        assert decisions[-1].bound.lower == srl.hcope("new", data, 0.025, bound="betting").lower
    assert (decisions[0].passed, decisions[-1].passed, decisions[-1].exact) == (False, True, True)
    assert (gate.tests, gate.delta_spent, len(gate.tested)) == (1, 0.025, 1)


def test_only_the_same_question_on_a_longer_log_is_a_further_look():
    gate = srl.SafetyGate(0.52, bound="betting")
    gate.test("new", read(LOG[:500], in_start_order=True))
    gate = srl.SafetyGate.from_state(gate.to_state())
    for column, data in (
        ("other", read(LOG.assign(other=LOG.new))),
        ("new", read(LOG.assign(new=0.25 + 0.5 * LOG.action))),
        ("new", read(LOG[1:])),
        ("new", read(LOG[::-1], in_start_order=True)),
    ):
        with pytest.raises(ValueError, match="already tested"):
            gate.test(column, data)
    assert gate.test("new", read(LOG)).delta_spent == 0.05
    fixed = srl.SafetyGate(0.52)
    fixed.test("new", read(LOG[:500]))
    with pytest.raises(ValueError, match="already tested"):
        fixed.test("new", read(LOG))


def test_a_policy_may_be_looked_at_again_but_not_changed():
    live, data = srl.SafeDeployment(srl.baseline_policy(SIMPLE), bound="betting"), baseline_log(900)
    assert not live.propose(towards_goal(0.75), data=data[:10])
    with pytest.raises(ValueError, match="already tested"):
        live.propose(towards_goal(0.8), data=data)
    assert live.propose(towards_goal(0.75), data=data).delta_spent == 0.05


def test_without_a_known_order_every_order_gives_one_bound():
    orders = (LOG, LOG.sort_values("reward"), LOG.sort_values("reward", ascending=False))
    found = [srl.hcope("new", read(f.drop(columns="episode")), bound="betting") for f in orders]
    assert len({bound.lower for bound in found}) == 1
    assert 0.5 < found[0].lower < 0.58


def test_the_episodes_asked_for_pass_at_least_half_the_time():
    def test(seed, size):
        log = read(clicks(np.random.default_rng(seed), size, (0.4, 0.6)))
        return srl.SafetyGate(0.52, bound="betting").test("new", log)

    asked = [test(seed, 500) for seed in range(30)]
    needed = int(np.median([d.episodes_needed or (500 if d else 10**9) for d in asked]))
    assert 0.45 <= np.mean([test(seed, needed).passed for seed in range(100, 160)]) <= 0.9


def test_a_search_gets_only_the_beginning_of_a_learning_loggers_log():
    data = learning_log(0)
    decision = srl.improve("TabularPolicy", data, 0.3, bound="betting")
    assert (decision.data, decision.exact) == (data[875:].fingerprint, True)
    unordered = learning_log(0, in_start_order=False)
    assert not srl.improve("TabularPolicy", unordered, 0.3, bound="betting").exact


def test_the_key_of_a_look_is_the_one_that_stored_records_hold():
    """The key hashes the `repr` of outcomes, specs and subgroups, which a renaming would change."""
    columns = {"reward": np.arange(20) % 2, "action_prob": 1.0, "new": 1.0, "cost": 0.0, "lane": 1}
    data = srl.read_episodes(pd.DataFrame(columns), spec=srl.ReturnSpec(1, (0, 1)), behavior="coin")
    limits = [
        srl.Constraint("cost", at_most=1, limits=(0, 2), where={"lane": 1}),
        srl.Constraint("cost", statistic="chance", at_most="incumbent", margin=0.5),
        srl.Constraint("return", statistic="quantile", alpha=0.1, at_least=0),
        srl.Constraint("return", statistic="cvar", alpha=0.5, at_least=0.1),
        srl.Constraint("return", at_most=0.9),
    ]
    gate = srl.SafetyGate(0.2, bound="betting", constraints=limits)
    gate.test("new", data)
    assert list(gate.to_state()["looks"]) == ["846ec6497507acc53c0f446a9c076d30"]
