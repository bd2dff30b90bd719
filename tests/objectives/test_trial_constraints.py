"""Ranges, gaps between subgroups, and costs that are discounted or per step."""

import numpy as np
import pandas as pd
import pytest
from stable_baselines3 import DQN

import safe_rl as srl
from safe_rl.agents.deployment import reports
from safe_rl.agents.learning.budgeted.accounts import Account, Charges, Score
from safe_rl.data.subgroups import Group
from safe_rl.gate.mean_floor import MeanFloor
from safe_rl.objectives import constraints

CLICK = srl.ReturnSpec(1, (0, 1))
ROAD = "SafeRL/HazardRoad-v0"


def people(size, seed=0, chances=(0.5, 0.3), **options):
    """An on-policy log, sorted by its rewards. A third of it is F, with the first chance."""
    rng = np.random.default_rng(seed)
    sex = rng.choice(["F", "M", "M"], size)
    reward = 1 * (rng.random(size) < np.where(sex == "F", *chances))
    rows = pd.DataFrame({"sex": sex, "reward": reward, "action_prob": 1.0, "new": 1.0})
    rows = rows.assign(episode=[f"{seed}-{i}" for i in range(size)], age=rng.integers(18, 70, size))
    return srl.read_episodes(rows.sort_values("reward"), spec=CLICK, **options)


def check(limit, data, **options):
    return srl.SafetyGate(-1, constraints=[limit], **options).test("new", data).checks[1]


@pytest.mark.parametrize(
    ("ends", "expected"),
    [
        ({"at_least": 2, "below": 4}, [2, 3]),
        ({"above": 2, "at_most": 4}, [3, 4]),
        ({"below": 2.5}, [1, 2]),
        ({"at_least": 3, "at_most": 3}, [3]),
    ],
)
def test_a_range_holds_its_ends_as_named_and_no_gap(ends, expected):
    ages = np.array([1, 2, 3, 4, np.nan])
    data = srl.Episodes.from_steps(reward=[0] * 5, action_prob=1, columns={"age": ages}, spec=CLICK)
    group = Group.of({"age": ends})
    assert ages[group.members(data)].tolist() == expected
    assert [age for age in ages if group.has_member({"age": age})] == expected


def test_a_range_picks_the_episodes_that_are_bounded():
    data = people(500)
    limit = srl.Constraint("return", at_least=0.1, where={"age": {"at_least": 30, "below": 50}})
    ages = data.columns["age"]
    assert check(limit, data).bound.episodes == ((ages >= 30) & (ages < 50)).sum()
    assert str(limit) == "expected return >= 0.1 where 30 <= age < 50"
    with pytest.raises(ValueError, match="is empty"):
        check(srl.Constraint("return", at_least=0, where={"age": {"above": 99}}), data)
    with pytest.raises(ValueError, match="pass a number"):
        check(srl.Constraint("return", at_least=0, where={"sex": {"above": 9}}), data)


def gap(**limit):
    return srl.Constraint("return", where={"sex": "F"}, minus={"sex": "M"}, **limit)


def test_a_gap_is_bounded_about_as_tightly_as_by_a_z_test():
    data = people(6000)
    rewards = [data.rewards[data.columns["sex"] == sex] for sex in "FM"]
    observed = rewards[0].mean() - rewards[1].mean()
    width = 1.645 * np.sqrt(sum(each.var() / len(each) for each in rewards))
    above = check(gap(at_most=0.25), data)
    assert above.passed
    assert above.value - observed == pytest.approx(width, rel=0.15)
    assert observed - check(gap(at_least=0), data).value == pytest.approx(width, rel=0.15)
    assert not check(gap(at_most=0.19), data).passed


def test_a_gap_just_past_its_limit_seldom_passes_on_a_sorted_log():
    passes = [
        check(gap(at_most=0.1999), people(300, seed), delta=0.2).passed for seed in range(150)
    ]
    assert 0.05 < np.mean(passes) <= 0.2 + 2 * np.sqrt(0.2 * 0.8 / 150)


def test_a_gap_refuses_what_would_make_its_samples_dependent():
    overlapping = srl.Constraint("return", at_most=0.5, where={"sex": "F"}, minus={"age": 30})
    with pytest.raises(ValueError, match="do not overlap"):
        check(overlapping, people(900))
    young_less_old = {"where": {"age": {"below": 40}}, "minus": {"age": {"above": 40}}}
    by_age = people(900, columns={"unit": "age"})
    assert check(srl.Constraint("return", at_most=0.5, **young_less_old), by_age).bound.units == 51
    with pytest.raises(ValueError, match="in both subgroups"):
        check(gap(at_most=0.5), by_age)
    with pytest.raises(ValueError, match="cannot bound the gap"):
        check(gap(at_most=0.5), people(900), bound="betting")


@pytest.mark.parametrize(
    ("options", "totals"),
    [({"gamma": 0.5}, [1 + 0 + 0.75, 2]), ({"per_step": True}, [4 / 3, 2])],
)
def test_every_route_adds_a_cost_up_alike(options, totals):
    spec = srl.ReturnSpec(3, (0, 1))
    limit = srl.Constraint("cost", at_most=1.9, limits=(0, 2), **options)
    costs = [[1, 0, 3], [2]]
    data = srl.Episodes.from_steps(
        episode=[0, 0, 0, 1],
        reward=[0] * 4,
        action_prob=1,
        signals={"cost": np.concatenate(costs)},
        spec=spec,
    )
    quantity = MeanFloor(limit).quantity(spec)
    assert -quantity.outcome.totals(data) == pytest.approx(totals)
    steps = quantity.outcome.per_step(data)
    assert -np.add.reduceat(steps, [0, 3]) == pytest.approx(totals)
    assert steps[0] == -1  # what comes later must not show in an earlier step
    for values, total in zip(costs, totals, strict=True):
        assert reports.totals([quantity], 0, {"cost": values}, spec) == pytest.approx([total])
        score = Score(spec, [Account(limit, spec, "cost")])
        for value in values:
            score.add(0, {"cost": value}, Charges([1]))
        assert -score.result().outcomes[1] == pytest.approx(total)


def test_agents_take_such_costs_and_refuse_a_gap():
    limit = srl.Constraint("cost", at_most=0.1, limits=(0, 1), per_step=True)
    agent = srl.Daedalus("baseline", ROAD, rho_minus=5, constraints=[limit], seed=0)
    decisions = [each.decision for each in agent.learn(total_episodes=500).history]
    assert any(each.passed for each in decisions)
    assert "cost per step" in str(decisions[-1].checks[1])
    with pytest.raises(ValueError, match="already discounted or divided"):
        agent.deploy(None, wait=1)
    with pytest.raises(ValueError, match="test that on a log"):
        srl.SafeLearner(DQN("MlpPolicy", "CartPole-v1"), constraints=[gap(at_most=0.1)])


def test_the_new_forms_are_stored():
    for limit in (
        gap(at_most=0.1),
        srl.Constraint("cost", at_most=1, limits=(0, 9), gamma=0.9, where={"age": {"below": 3}}),
        srl.Constraint("cost", at_most=srl.Column("old"), limits=(0, 9), per_step=True),
    ):
        assert constraints.from_state(constraints.to_state(limit)) == limit


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"where": {"age": {"from": 1}}}, "unknown end"),
        ({"where": {"age": {"above": 5, "below": 5}}}, "no number has"),
        ({"where": {"age": {"above": 5, "at_least": 5}}}, "one lower end"),
        ({"minus": {"sex": "M"}}, "give the first"),
        ({"where": {"sex": "F"}, "minus": {"cost": 1}}, "a signal"),
        ({"where": {"a": 1}, "minus": {"a": 2}, "at_most": "incumbent"}, "takes a number"),
        ({"where": {"a": 1}, "minus": {"a": 2}, "statistic": "cvar", "alpha": 0.1}, "no minus"),
        ({"gamma": 0.9, "per_step": True}, "either gamma"),
        ({"gamma": 2}, "gamma is 2"),
        ({"gamma": 0.9, "statistic": "chance"}, "any one step"),
    ],
)
def test_a_constraint_that_makes_no_sense_is_refused(options, match):
    with pytest.raises(ValueError, match=match):
        srl.Constraint("cost", **{"at_most": 1, "limits": (0, 9), **options})


@pytest.mark.parametrize("name", ["return", "cost"])
def test_a_sum_is_not_taken_for_a_value_per_step(name):
    spec = srl.ReturnSpec(10, (0, 1))
    limit = srl.Constraint(name, at_least=0.3, limits=(0, 1), per_step=True)
    quantities = [MeanFloor(limit).quantity(spec)]
    with pytest.raises(ValueError, match="report a list"):
        reports.totals(quantities, 0.9, {"cost": 0.9}, spec)
    steps = [0.09] * 10
    assert reports.totals(quantities, steps, {"cost": steps}, spec) == pytest.approx([0.09])


def test_a_limit_that_no_policy_could_break_says_so():
    def text(at_most):
        return str(check(srl.Constraint("age", at_most=at_most, limits=(0, 100)), people(99)))

    assert "certifies nothing" in text(100)
    assert "certifies nothing" not in text(99)


def test_an_unreported_outcome_counts_against_a_gap_on_both_sides():
    rows = people(3000).to_frame()
    data = srl.read_episodes(rows.assign(unreported_return=rows.index % 5 == 0), spec=CLICK)
    found = check(gap(at_least=-0.5), data).bound.estimate
    assert found == pytest.approx(0.8 * 0.5 - (0.8 * 0.3 + 0.2), abs=0.04)
