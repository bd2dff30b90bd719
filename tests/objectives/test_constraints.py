"""Constraints at the gate, against the hazard road's exact values."""

import dataclasses
import json

import numpy as np
import pytest
from scipy import stats

import safe_rl as srl
from experiments import audit_limits
from experiments.audit_limits import CANDIDATE, KINDS, LOGGERS, just_past
from experiments.limits import COST, ROAD, driver, exact
from helpers import assert_mean
from safe_rl.envs.hazard_road import HazardRoad
from safe_rl.gate.mean_floor import MeanFloor
from safe_rl.objectives.constraints import STATISTICS, Statistic
from safe_rl.objectives.statistics import Reaches, Total, between

KEPT = {"signals": ["cost"], "groups": ["lane"]}
NEAR = LOGGERS["near"]
LOG = srl.collect(ROAD, NEAR, 4000, seed=0, **KEPT)
OWN = srl.collect(ROAD, CANDIDATE, 20_000, seed=1, **KEPT)


def costs(data):
    return np.add.reduceat(data.signals["cost"], data.offsets[:-1])


def judge(*limits, data=LOG, policy=CANDIDATE, **options):
    return srl.SafetyGate(10, constraints=limits, **options).test(policy, data)


def test_the_road_plays_as_its_exact_values_say():
    assert_mean(OWN.returns, srl.envs.exact_value(ROAD, CANDIDATE))
    assert_mean(costs(OWN), srl.envs.exact_cost(ROAD, CANDIDATE))
    assert_mean(costs(OWN)[OWN.observations[::10] == 1], exact(KINDS["mean, subgroup"], CANDIDATE))
    assert np.sort(OWN.returns)[:6000].mean() == pytest.approx(
        exact(KINDS["CVaR"], CANDIDATE), abs=0.05
    )


def test_no_policy_within_the_limit_beats_the_linear_programme():
    best = srl.envs.best_policy(ROAD, at_most=1)
    value, road, rng = srl.envs.exact_value(ROAD, best), HazardRoad(), np.random.default_rng(0)
    assert road.exact_cost(best) == pytest.approx(1)
    tables = (best.probs + 0.1 * rng.random((31, 3)) ** 40 for _ in range(200))
    rivals = [srl.TabularPolicy.from_probs(x / x.sum(axis=1, keepdims=True)) for x in tables]
    within = [road.exact_value(p, road.return_spec) for p in rivals if road.exact_cost(p) <= 1]
    assert value - 0.1 < max(within) <= value


@pytest.mark.parametrize("kind", KINDS)
def test_each_bound_lies_just_on_the_safe_side_of_the_exact_value(kind):
    limit = KINDS[kind]
    truth = exact(limit, CANDIDATE) - limit.relative * exact(limit, NEAR)
    check = judge(limit, delta=0.001).checks[1]
    gap = (truth - check.value) * MeanFloor(limit).sign
    assert 0 < gap < (1.6 if limit.statistic == "cvar" else 0.3 if limit.limits else 0.07)
    assert not judge(just_past(kind, NEAR), delta=0.001)
    assert judge(just_past(kind, NEAR, -1.3 * gap), delta=0.001)


@pytest.mark.parametrize(("kind", "logger"), [("chance", "no support"), ("CVaR", "near")])
def test_a_candidate_just_past_a_limit_passes_at_most_delta_of_the_time(kind, logger):
    counts = audit_limits.passes(kind, logger, range(30), delta=0.2)
    assert stats.binomtest(max(counts), 30, 0.2, "greater").pvalue > 0.01


def test_an_action_that_the_log_lacks_counts_as_the_worst_cost():
    never_fast = srl.collect(ROAD, driver(0.6, 0.4, 0), 3000, seed=2, **KEPT)
    reckless = driver(0.55, 0.35, 0.1)
    check = judge(COST, data=never_fast, policy=reckless).checks[1]
    assert costs(never_fast).mean() < 0.1 < srl.envs.exact_cost(ROAD, reckless) < check.value
    assert (check.passed, check.reason) == (False, "not_covered")


def test_on_its_own_episodes_a_chance_gets_the_clopper_pearson_bound():
    limit = srl.Constraint("cost", statistic="chance", at_most=0.6)
    hits = int((costs(OWN[:300]) > 0).sum())
    assert judge(limit, data=OWN[:300]).checks[1].value == pytest.approx(
        stats.beta.ppf(0.95, hits + 1, 300 - hits)
    )


def test_an_event_counts_even_if_its_values_cancel_and_signals_are_not_discounted():
    data = srl.Episodes.from_steps(
        episode=np.repeat(np.arange(50), 2),
        reward=np.ones(100),
        action_prob=np.ones(100),
        columns={"new": np.ones(100)},
        signals={"swerve": np.tile([1, -1], 50), "late": np.tile([0, 4], 50)},
        spec=srl.ReturnSpec(2, (0, 1), gamma=0.5),
    )
    limits = [
        srl.Constraint("swerve", statistic="chance", at_most=0.5),
        srl.Constraint("late", at_most=3, limits=(0, 5)),
    ]
    checks = srl.SafetyGate(0, constraints=limits).test("new", data).checks
    assert [check.bound.weighted_estimate for check in checks] == pytest.approx([1.5, 1, 4])
    assert [check.passed for check in checks] == [True, False, False]


def test_a_pivot_comes_from_episodes_that_are_not_tested():
    return_check, check = judge(KINDS["CVaR"], data=OWN[:1000]).checks
    assert (return_check.bound.episodes, check.bound.episodes) == (1000, 900)


def test_a_refusal_names_the_limit_and_the_episodes_that_would_do():
    tight = dataclasses.replace(KINDS["mean, subgroup"], at_most=0.9)
    decision = judge(COST, tight, data=LOG[:600])
    assert [check.passed for check in decision.checks] == [True, True, False]
    assert (decision.policy, decision.reason) == (None, "too_little_evidence")
    assert "not shown: expected cost <= 0.9 where lane is 1." in str(decision)
    fresh = srl.collect(ROAD, NEAR, 3 * decision.episodes_needed, seed=3, **KEPT)
    assert judge(COST, tight, data=fresh)
    plain = json.loads(json.dumps(decision.to_dict(), allow_nan=False))
    assert plain["checks"][2]["limit"] == 0.9 < plain["checks"][2]["value"]
    assert srl.Decision.from_dict(plain, None) == decision


def test_the_policy_scores_each_step_once_however_many_constraints():
    class Counting(srl.Policy):
        def distribution(self, observations):
            rows.append(len(observations))
            return CANDIDATE.distribution(observations)

    totals = []
    for limits in ([], list(KINDS.values())):
        rows = []
        judge(*limits, policy=Counting(NEAR.observation_space, NEAR.action_space))
        totals.append(sum(rows))
    assert totals[0] == totals[1] < 1.11 * len(LOG.rewards)


def test_one_bound_cannot_conclude_a_test_of_several_and_a_gate_keeps_its_constraints():
    gate = srl.SafetyGate(10, constraints=list(KINDS.values()))
    with pytest.raises(ValueError, match="has constraints"):
        gate.conclude(CANDIDATE, srl.hcope(CANDIDATE, LOG, gate.spend()), "looks_worse")
    state = json.loads(json.dumps(gate.to_state()))
    assert srl.SafetyGate.from_state(state).constraints == gate.constraints


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"at_most": 1}, "needs limits"),
        ({"limits": (0, 1)}, "either at_least or at_most"),
        ({"at_most": float("nan"), "limits": (0, 1)}, "finite"),
        ({"at_most": 1, "limits": (0, 9), "margin": 1}, "margin goes with"),
        ({"at_most": 5, "statistic": "chance"}, "write 1% as 0.01"),
        ({"at_most": 1, "statistic": "median"}, "unknown statistic"),
        ({"at_most": 1, "statistic": "quantile"}, "alpha"),
        ({"at_most": 1, "statistic": "quantile", "alpha": 0.1}, "pass alpha=0.9"),
        ({"at_least": "incumbent", "statistic": "quantile", "alpha": 0.1}, "takes a number"),
        ({"at_most": "incumbent", "statistic": "cvar", "alpha": 0.1}, "takes a number"),
        ({"at_most": 0.5, "statistic": "chance", "where": {"action": 1}}, "the action"),
        ({"at_most": 0.5, "statistic": "chance", "where": {"Reward": 1}}, "the reward"),
        ({"at_most": 0.5, "statistic": "chance", "where": {"cost": 0}}, "a signal"),
    ],
)
def test_constraints_that_make_no_sense(options, message):
    with pytest.raises(ValueError, match=message):
        srl.Constraint("cost", **options)


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        (srl.Constraint("cots", at_most=1, limits=(0, 10)), "no signal 'cots'"),
        (srl.Constraint("cost", at_most=1, limits=(0, 2)), "outside its declared limits"),
        (srl.Constraint("cost", at_most=0, limits=(0, 10)), "unreachable"),
        (
            srl.Constraint("return", at_least=11, where={"lane": 7}),
            "lists 7 for .lane., and that subgroup is empty",
        ),
        (srl.Constraint("return", at_least=11, where={"road": 7}), "no column 'road'"),
        (srl.Constraint("return", at_least=11, where={"cost": 0}), "a signal"),
        (srl.Constraint("return", at_least=11, where={"action_prob": 1}), "what the policy did"),
    ],
    ids=str,
)
def test_constraints_that_do_not_fit_the_log_cost_no_delta(limit, message):
    gate = srl.SafetyGate(10, constraints=[limit])
    with pytest.raises(ValueError, match=message):
        gate.test(CANDIDATE, LOG[:500])
    assert gate.delta_spent == 0


def test_cvar_refuses_an_automatic_range():
    data = dataclasses.replace(LOG[:200], spec=srl.ReturnSpec(10, seen=(0, 30)))
    with pytest.raises(ValueError, match="that you declared"):
        judge(KINDS["CVaR"], data=data)
    assert judge(dataclasses.replace(KINDS["CVaR"], limits=(10, 30)), data=data).tested


@pytest.mark.parametrize(
    "slip",
    [
        {"statistic": "cvar", "alpha": 0.95, "at_most": 10},
        {"statistic": "cvar", "alpha": 0.9, "at_least": 1},
        {"statistic": "quantile", "alpha": 0.9, "at_least": 1},
        {"statistic": "quantile", "alpha": 0.1, "at_most": 10},
    ],
)
def test_a_tail_on_the_harmless_side_is_refused_but_a_stored_one_opens(slip):
    with pytest.raises(ValueError, match=f"pass alpha={1 - slip['alpha']:g}"):
        srl.Constraint("return", **slip)
    state = srl.SafetyGate(0).to_state()
    state["settings"]["constraints"] = [{"outcome": "return", **slip}]
    assert srl.SafetyGate.from_state(state).constraints[1].alpha == slip["alpha"]


def test_cvar_refuses_a_total_outside_its_limits_even_if_the_return_is_clipped():
    data = srl.Episodes.from_steps(
        reward=np.ones(200),
        action_prob=np.ones(200),
        columns={"new": np.ones(200)},
        signals={"cost": np.append(np.zeros(199), 1000)},
        spec=srl.ReturnSpec(1, return_range=(0, 2), clip=True),
    )
    limit = srl.Constraint("cost", statistic="cvar", alpha=0.5, at_most=5, limits=(0, 10))
    with pytest.raises(ValueError, match="1000, outside its declared limits"):
        srl.SafetyGate(0.5, constraints=[limit]).test("new", data)


def test_a_new_statistic_needs_only_its_row(monkeypatch):
    def spotless(constraint, spec):
        total = Total(constraint.outcome, unsigned=True)
        return Reaches(between(spec.horizon, 0, 1), total, sign=-1, mark=0)

    row = Statistic(spotless, "chance of no {name}", is_probability=True)
    monkeypatch.setitem(STATISTICS, "spotless", row)
    limit = srl.Constraint("cost", statistic="spotless", at_least=0.1)
    mirror = srl.Constraint("cost", statistic="chance", at_most=0.9)
    _, new, known = judge(limit, mirror, data=OWN[:300]).checks
    assert str(limit) == "chance of no cost >= 0.1"
    assert new.value == pytest.approx(1 - known.value)
