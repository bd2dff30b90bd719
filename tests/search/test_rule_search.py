"""The search for rules, and searches under a budget, against trials whose truth is known."""

import itertools

import numpy as np
import pytest

import safe_rl as srl
from experiments import rule_search, trial_logs
from helpers import SIMPLE, baseline_log
from safe_rl.policies.rules import tree
from safe_rl.search.best_action import best_action
from safe_rl.search.one_step.exhaustive import PairTables
from safe_rl.search.one_step.splits import features_of, round_thresholds

ARMS = ["none", "a", "b"]


def trial(lift, size=4000, seed=0, change=lambda table: table, **options):
    """Return a log in which `lift(rows)` is each row's best arm, and a function of true values."""
    rng = np.random.default_rng(seed)

    def chances(rows):
        return 0.2 + 0.4 * (np.asarray(lift(rows))[:, None] == np.arange(3))

    rows = trial_logs.customers(size, rng, features=5)
    table = change(trial_logs.run_trial(rows, chances(rows), ARMS, rng))
    options = {"propensities": 1 / 3, "features": list(rows), **options}
    fresh = trial_logs.customers(5000, rng, features=5)

    def value(policy):
        return (trial_logs.probabilities(policy, fresh, ARMS) * chances(fresh)).sum(axis=1).mean()

    return srl.read_episodes(table, spec=trial_logs.CLICK, **options), value


def test_the_exhaustive_search_finds_what_trying_every_tree_finds():
    rng = np.random.default_rng(0)
    rows = trial_logs.customers(150, rng, features=4)
    table = {
        name: rows[name].fillna("" if name == "region" else np.nan).to_numpy() for name in rows
    }
    scores = rng.normal(size=(2, 150, 3))
    prices = np.array([1, 0.7])
    priced = np.tensordot(prices, scores, 1)
    splits = [feature.splits(3, priced) for feature in features_of(table, [])]
    met = [condition.holds(table) for each in splits for condition in each.conditions]
    by_bins = [bins[each.codes] == 1 for each in splits for bins in each.bins]
    assert np.array_equal(met, by_bins)

    def best_child(rows):
        return max(
            priced[rows & is_met].sum(0).max() + priced[rows & ~is_met].sum(0).max()
            for is_met in met
        )

    found = PairTables(splits, scores, np.arange(150), least_rows=1).best_tree(prices)
    value = priced[np.arange(150), tree.choices(found, table, [0, 1, 2], 150)].sum()
    assert value == pytest.approx(max(best_child(is_met) + best_child(~is_met) for is_met in met))


def test_thresholds_are_round_and_keep_neighbours_apart():
    assert round_thresholds(np.array([0.25, 0.5, 0.75, 0.75]), 9).tolist() == [0.3, 0.5]
    assert round_thresholds(1.7e9 + np.arange(3.0), 9).tolist() == [1.7e9, 1.7e9 + 1]
    assert round_thresholds(np.arange(1000.0) / 7, 4).tolist() == [40, 80, 110]


def test_rules_find_an_interaction_and_stop_there():
    data, value = trial(
        lambda rows: 1 + (rows["is_new"] ^ (rows["region"] == "d'ouest")), size=12_000
    )
    decision = srl.improve("RulePolicy", data, "best_action", depth=3)
    assert (decision.passed, decision.exact) == (True, True)
    assert value(decision.policy) == pytest.approx(0.6)
    assert sorted(decision.policy.features) == ["is_new", "region"]
    with pytest.raises(ValueError, match="fitted on some of these"):
        srl.SafetyGate(0).test(decision.policy, data)


@pytest.mark.parametrize(
    ("lift", "first_line"),
    [
        (lambda rows: 1 + rows["spend"].isna(), "if spend is missing: 'b'"),
        (lambda rows: 1 + ~(rows["spend"] > 150), " or missing: 'b'"),
        (lambda rows: 1 + rows["region"].isna(), "if region is missing: 'b'"),
        (lambda rows: 1 + rows["is_new"], "if is_new is True: 'b'"),
    ],
)
def test_one_question_places_gaps_and_flags(lift, first_line):
    data, value = trial(lift)
    policy = srl.improve("RulePolicy", data, "best_action", depth=1).policy
    assert str(policy).splitlines()[0].endswith(first_line)
    assert value(policy) > 0.59


def test_where_one_action_is_best_the_rules_say_so_and_cannot_beat_it():
    data, _ = trial(lambda rows: np.full(len(rows), 2), behavior="trial")
    assert str(srl.improve("RulePolicy", data, "incumbent").policy) == "always 'b'"
    refusal = srl.improve("RulePolicy", data, "best_action")
    assert not refusal.passed
    assert "over always 'b'" in str(refusal)


def test_exploration_is_part_of_what_is_certified():
    data, value = trial(lambda rows: 1 + rows["is_new"])
    decision = srl.improve("RulePolicy", data, 0.45, exploration=0.3)
    assert value(decision.policy) == pytest.approx(0.7 * 0.6 + 0.3 * (0.2 + 0.4 / 3))
    assert decision.bound.lower < value(decision.policy)


def test_the_best_action_is_weighted_and_comes_from_training_rows_alone():
    """Action 1 looks best in a plain mean, as it is mostly given where every action pays."""
    rng = np.random.default_rng(0)
    is_easy = rng.random(4000) < 0.5
    chance_of_1 = np.where(is_easy, 0.9, 0.1)
    actions = 1 * (rng.random(4000) < chance_of_1)
    data = srl.Episodes.from_steps(
        obs=1 * is_easy,
        action=actions,
        reward=0.6 * is_easy + 0.2 * (actions == 0),
        action_prob=np.where(actions, chance_of_1, 1 - chance_of_1),
        spec=trial_logs.CLICK,
    )
    assert best_action(data).only_action == 0
    comparator = srl.improve("TabularPolicy", data, "best_action").checks[0].constraint.limit
    assert np.array_equal(comparator.fitted_on[0], data.split(0.35)[0].identities)


@pytest.mark.parametrize("policy", ["RulePolicy", "LinearPolicy"])
def test_a_budget_goes_to_the_most_gain_for_each_unit_of_cost(policy):
    """Arm b gains more than arm a, but costs four times as much."""
    rng = np.random.default_rng(0)
    rows = trial_logs.customers(6000, rng, features=4)
    lifts = np.tile([0, 0.3, 0.4], (len(rows), 1))
    table = trial_logs.run_trial(rows, 0.1 + lifts, ARMS, rng)
    table["cost"] = table["action"].map({"none": 0, "a": 1, "b": 4})
    data = srl.read_episodes(table, spec=trial_logs.CLICK, features=list(rows), propensities=1 / 3)
    budget = srl.Constraint("cost", at_most=0.8, limits=(0, 4))
    found = srl.improve(policy, data, 0.2, constraints=[budget]).policy
    shares = trial_logs.probabilities(found, rows, ARMS).mean(axis=0)
    assert 0.6 < shares @ [0, 1, 4] < 0.8
    assert shares[2] < 0.03


@pytest.mark.parametrize("policy", ["RulePolicy", "LinearPolicy"])
def test_under_a_budget_the_search_passes_and_beats_treating_at_random(policy):
    for seed in range(2):
        _, passed, share, gain, at_random = rule_search.budget_trial(
            "Gain in one segment", policy, seed
        )
        assert passed
        assert 0.22 < share < 0.3
        assert gain > 1.7 * at_random


@pytest.mark.parametrize("policy", ["RulePolicy", "LinearPolicy", "TabularPolicy"])
def test_a_search_keeps_to_a_gap(policy):
    data, _ = trial(lambda rows: 1 * rows["is_new"], features=["is_new", "region"], size=6000)
    groups = {"where": {"is_new": True}, "minus": {"is_new": False}}
    parity = srl.Constraint("treated", at_most=0.5, limits=(0, 1), **groups)
    found = srl.improve(policy, data, 0.35, constraints=[parity]).policy
    rows = data.to_frame()
    treated = 1 - trial_logs.probabilities(found, rows, ARMS)[:, 0]
    assert 0.1 < treated[rows["is_new"]].mean() - treated[~rows["is_new"]].mean() < 0.5


@pytest.mark.parametrize("size", [8, 60])
def test_a_tiny_log_with_useless_features_is_refused_without_a_crash(size):
    def useless(table):
        return table.assign(x0=1.5, x1=np.nan, region="one")

    data, _ = trial(lambda rows: np.zeros(len(rows)), size=size, change=useless)
    budget = srl.Constraint("treated", at_most=0.3, limits=(0, 1))
    for policy, limits in itertools.product(("RulePolicy", "LinearPolicy"), ([], [budget])):
        assert not srl.improve(policy, data, 0.9, constraints=limits).passed


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"depth": 9}, "at most 4"),
        ({"exploration": 1}, "share below 1"),
        ({"search": "cma"}, "search of its own"),
        ({"policy": "LinearPolicy", "depth": 2}, "goes with 'RulePolicy'"),
        ({"data": baseline_log(50, env=SIMPLE)}, "episodes of one step"),
    ],
)
def test_options_that_rules_cannot_take_are_refused(options, match):
    data, _ = trial(lambda rows: rows["is_new"], size=50)
    with pytest.raises(ValueError, match=match):
        srl.improve(**{"policy": "RulePolicy", "data": data, "rho_minus": 0.1, **options})


@pytest.mark.parametrize("policy", ["TabularPolicy", "LinearPolicy", "MlpPolicy"])
def test_a_budget_is_kept_on_numbered_states_too(policy):
    rng = np.random.default_rng(0)
    lifts = np.linspace(0, 0.3, 12)
    states = rng.integers(12, size=8000)
    actions = rng.integers(2, size=8000)
    data = srl.Episodes.from_steps(
        obs=states,
        action=actions,
        reward=rng.random(8000) < 0.1 + actions * lifts[states],
        action_prob=0.5,
        signals={"treated": actions},
        spec=trial_logs.CLICK,
    )
    budget = srl.Constraint("treated", at_most=0.3, limits=(0, 1))
    found = srl.improve(policy, data, 0.1, constraints=[budget]).policy
    treated = np.exp(found.log_prob(np.arange(12), [1] * 12))
    assert 0.22 < treated.mean() < 0.3
    assert treated @ lifts > 1.3 * treated.sum() * lifts.mean()
