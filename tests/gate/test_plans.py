"""A gate's options, and the frozen plan that it makes for each test."""

import dataclasses
import inspect

import pytest

import safe_rl as srl
from experiments.limits import COST, ROAD, driver
from helpers import baseline_log
from safe_rl.envs.gridworld import towards_goal
from safe_rl.gate import GateKeywords, GateOptions, Rung
from safe_rl.gate.floors import Floor

DATA = baseline_log(600)
BETTER = towards_goal(0.85)


def test_the_gate_and_its_keywords_take_exactly_the_declared_options():
    declared = {field.name for field in dataclasses.fields(GateOptions)}
    assert set(inspect.signature(srl.SafetyGate).parameters) == declared | {"record"}
    assert set(GateKeywords.__annotations__) == declared - {"rho_minus", "delta", "seed"}


@pytest.mark.parametrize("options", [GateOptions("best"), GateOptions("incumbent", margin="5%")])
def test_a_floor_that_is_not_measured_tests_nothing_and_costs_nothing(options):
    gate = srl.SafetyGate.from_options(options)
    with pytest.raises(ValueError, match="measured by an agent"):
        gate.test(BETTER, DATA)
    with pytest.raises(ValueError, match="measured by an agent"):
        gate.decline(DATA.spec, "no candidate", looked=True)
    assert gate.delta_spent == 0


def test_gates_at_different_floors_share_one_ledger_and_keep_their_thresholds():
    gate = srl.SafetyGate.from_options(GateOptions("best"))
    low = gate.at(Floor(value=-9.5), DATA.spec)
    high = gate.at(Floor(value=-5.0), DATA.spec)
    assert gate.at(Floor(), DATA.spec).threshold == DATA.spec.low
    decision = low.test(BETTER, DATA)
    assert (decision.passed, decision.rho_minus, decision.threshold) == (True, "best", -9.5)
    assert (gate.tests, high.tests, high.threshold) == (1, 1, -5.0)
    with pytest.raises(ValueError, match="already tested"):
        high.test(BETTER, DATA)


def test_a_test_spends_the_ledgers_delta_whatever_its_plan_says():
    gate = srl.SafetyGate(-9.12, budget="run")
    plan = gate.plan()
    gate.spend()
    decision, _ = gate.examine([Rung(BETTER)], DATA, plan=plan)
    assert (plan.delta, decision.bound.delta) == pytest.approx((0.05 / 2, 0.05 / 6))


def test_an_eased_plan_asks_for_a_step_and_leaves_the_gate_as_it_was():
    gate = srl.SafetyGate(10, constraints=[COST])
    data = srl.collect(ROAD, driver(0.2, 0.3, 0.5), 2000, seed=0, signals=["cost"])
    step = Rung(driver(0.25, 0.3, 0.45))
    decision, _ = gate.examine([step], data, plan=gate.plan().eased([1]))
    assert (decision.reason, decision.deployed, decision.passed) == ("closer_to_limit", True, False)
    assert not gate.plan().compares
