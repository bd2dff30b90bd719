"""A gate against a policy or a column that is not the logger."""

import dataclasses
import gc
import json
import weakref

import numpy as np
import pandas as pd
import pytest

import safe_rl as srl
from helpers import SIMPLE, baseline_log
from safe_rl.evaluation.gathering import gather

CLICK = srl.ReturnSpec(1, (0, 1))
ARMS = ["men's", "none", "women's"]
MEANS = {"young": [0.5, 0.2, 0.2], "old": [0.2, 0.2, 0.4]}


def table(size=3000, seed=0):
    """Targeting is worth 0.45, always "men's" 0.35, and the randomiser 0.283."""
    rng = np.random.default_rng(seed)
    age = rng.choice(["young", "old"], size)
    arm = rng.integers(3, size=size)
    reward = 1 * (rng.random(size) < np.array([MEANS[each] for each in age])[np.arange(size), arm])
    rows = pd.DataFrame({"episode": [f"{seed}-{i}" for i in range(size)], "age": age})
    rows = rows.assign(action=np.take(ARMS, arm), reward=reward, treated=1 * (arm != 1))
    return rows.assign(
        new_prob=1 * (arm == np.where(age == "young", 0, 2)), old_prob=1 * (arm == 0)
    )


def read(rows, **options):
    return srl.read_episodes(rows, spec=CLICK, features=["age"], propensities=1 / 3, **options)


def targeting(labels=ARMS):
    young = {"feature": "age", "one_of": ["young"]}
    rules = {"if": young, "then": {"action": "men's"}, "else": {"action": "women's"}}
    return srl.RulePolicy(rules, labels)


MENS = srl.RulePolicy.always("men's", ARMS)


def test_a_deterministic_policy_that_never_ran_is_beaten_and_cannot_beat_back():
    data = read(table())
    decision = srl.SafetyGate(MENS).test(targeting(), data)
    assert (decision.passed, decision.exact, decision.bound.relative) == (True, True, True)
    assert 0.04 < decision.bound.lower < 0.1
    assert decision.bound.steady_estimate == pytest.approx(0.1, abs=0.03)
    assert 'over always "men\'s"' in str(decision)
    assert srl.SafetyGate(targeting()).test(MENS, data).reason == "looks_worse"
    assert srl.SafetyGate(targeting(), margin=0.2).test(MENS, data).passed
    assert not srl.SafetyGate(MENS, margin=-0.11).test(targeting(), data).passed
    assert not srl.SafetyGate(MENS).test(MENS, data).passed


def test_the_order_of_labels_and_the_form_of_a_policy_make_no_difference():
    rows = table()
    for arm, label in enumerate(ARMS):
        rows[f"each_{arm}"] = 1 * (label == "men's")
    data = read(rows, action_labels=ARMS)
    comparators = [
        srl.RulePolicy.always("men's", ARMS[::-1]),
        srl.from_function(lambda rows: [[1]] * len(rows), labels=["men's"]),
        srl.Column("each"),
    ]
    expected = srl.SafetyGate(MENS).test(targeting(), data).bound.lower
    for comparator in comparators:
        for labels in (ARMS, ARMS[::-1], ["women's", "men's"]):
            found = srl.SafetyGate(comparator).test(targeting(labels), data).bound.lower
            assert found == pytest.approx(expected, abs=1e-6)


def test_a_numbered_comparator_keeps_the_logs_numbers_beside_a_labelled_candidate():
    rng = np.random.default_rng(0)
    actions = rng.integers(3, size=900)
    data = srl.Episodes.from_steps(
        obs=0 * actions, action=actions, reward=actions == 0, action_prob=1 / 3, spec=CLICK
    )
    best = srl.TabularPolicy.from_probs([[1, 0, 0]])
    decision = srl.SafetyGate(best).test(srl.RulePolicy.always(2, [2, 1, 0]), data)
    assert decision.bound.steady_estimate == pytest.approx(-1)


def test_columns_are_tight_once_the_actions_are_declared():
    gate = lambda: srl.SafetyGate(srl.Column("old_prob"))  # noqa: E731
    rows = table(1200)
    loose = gate().test("new_prob", read(rows))
    tight = gate().test("new_prob", read(rows, action_labels=ARMS))
    assert tight.passed
    assert tight.bound.estimator.startswith("paired")
    assert (tight.bound.estimate - tight.bound.lower) < 0.7 * (
        loose.bound.estimate - loose.bound.lower
    )


def test_an_action_that_the_log_lacks_counts_for_the_comparator_and_against_the_candidate():
    actions = [*ARMS, "phone"]
    data = read(table(), action_labels=actions)
    phone = srl.RulePolicy.always("phone", actions)
    refusal = srl.SafetyGate(phone).test(targeting(actions), data)
    assert refusal.reason == "not_covered"
    assert refusal.bound.estimate == pytest.approx(0.45 - 1, abs=0.04)
    refusal = srl.SafetyGate(srl.RulePolicy.always("none", actions)).test(phone, data)
    assert refusal.bound.estimate == pytest.approx(0 - 0.2, abs=0.04)


def test_several_steps_against_exact_values():
    data = baseline_log(3000)
    good, worse = (
        srl.TabularPolicy.from_probs([[0.25 - lean, 0.25 + lean] * 2] * 16) for lean in (0.12, 0.02)
    )
    gain = srl.envs.exact_value(SIMPLE, good) - srl.envs.exact_value(SIMPLE, worse)
    decision = srl.SafetyGate(worse).test(good, data)
    assert 0 < decision.bound.lower < gain
    assert decision.bound.steady_estimate == pytest.approx(gain, rel=0.2)
    assert not srl.SafetyGate(good).test(worse, data).passed
    assert srl.improve(srl.baseline_policy(SIMPLE), data, worse).passed


@pytest.mark.parametrize("bound", ["betting", "cut", "ttest", "bca"])
def test_other_bounds_compare_too(bound):
    decision = srl.SafetyGate(MENS, bound=bound).test(targeting(), read(table()))
    assert 0 < decision.bound.lower < 0.1


def test_a_further_look_must_keep_its_comparator():
    rows = table()
    gate = lambda other: srl.SafetyGate(other, bound="betting", record="looks.db")  # noqa: E731
    gate(MENS).test(targeting(), read(rows[:500]))
    assert gate(MENS).test(targeting(), read(rows)).delta_spent == 0.05
    with pytest.raises(ValueError, match="already tested"):
        gate(srl.RulePolicy.always("men's", ARMS[::-1])).test(targeting(), read(rows))


def test_constraints_select_and_shards(tmp_path):
    rows = table()
    for day in range(3):
        rows[day::3].to_csv(tmp_path / f"{day}.csv", index=False)
    shards = srl.Shards(tmp_path, spec=CLICK, features=["age"], propensities=1 / 3)
    no_more_mail = srl.Constraint("treated", at_most=MENS, margin=0.05, limits=(0, 1))
    for_the_old = srl.Constraint("return", at_least=srl.Column("old_prob"), where={"age": "old"})
    candidates = [srl.RulePolicy.always("none", ARMS), targeting()]
    whole, sharded = (
        srl.SafetyGate(MENS, constraints=[no_more_mail, for_the_old]).select(candidates, data)
        for data in (read(rows), shards)
    )
    assert (whole.passed, whole.choice) == (True, 1)
    assert [check.value for check in sharded.checks] == pytest.approx(
        [check.value for check in whole.checks]
    )


def test_units_and_sampling_weights_change_the_estimate_as_they_should():
    rows = table(6000)
    rows["user"] = np.where(rows["age"] == "old", rows.index // 10 + 10**6, rows.index)
    by_unit = srl.SafetyGate(MENS).test(targeting(), read(rows, columns={"unit": "user"}))
    assert by_unit.bound.steady_estimate == pytest.approx(0.2 / 6, abs=0.012)

    kept = rows[(rows["reward"] == 1) | (rows.index % 2 == 0)].drop(columns="user")
    thinned = read(kept.assign(s=2 - kept["reward"]), columns={"weight": "s"}, max_weight=2)
    decision = srl.SafetyGate(MENS).test(targeting(), thinned)
    assert decision.bound.steady_estimate == pytest.approx(0.1, abs=0.025)
    assert 0 < decision.bound.lower < 0.1


def test_an_unreported_outcome_counts_for_the_comparator():
    rows = table()
    is_lost = (rows["age"] == "old") & (rows["action"] == "men's")
    rows = rows.assign(reward=rows["reward"].where(~is_lost, 0), unreported_return=is_lost)
    decision = srl.SafetyGate(MENS).test(targeting(), read(rows))
    assert decision.bound.estimate == pytest.approx((0.4 - 1) / 2, abs=0.04)


@pytest.mark.parametrize("comparator", [MENS, srl.Column("old_prob")])
def test_a_decision_is_stored_with_its_comparator(comparator):
    gate = srl.SafetyGate(comparator, margin=0.01, record="gate.db")
    decision = gate.test(targeting(), read(table()))
    plain = json.loads(json.dumps(decision.to_dict()))
    assert str(srl.Decision.from_dict(plain, decision.policy)) == str(decision)
    assert srl.SafetyGate(0, record="gate.db").tests == 1


def test_a_decision_does_not_keep_its_log_in_memory():
    data = read(table(300))
    decision = srl.SafetyGate(MENS).test(targeting(), data)
    log = weakref.ref(data)
    del data
    gc.collect()
    assert (log(), decision.trail is None) == (None, False)


def test_the_episodes_that_tune_the_estimator_are_not_tested():
    data = read(table(2500))
    decision = srl.SafetyGate(MENS).test(targeting(), data)
    assert decision.bound.episodes == 2500 - 50
    question = decision.trail.question
    is_tested = question.pilot.left_to_test(data.identities)
    changed = dataclasses.replace(data, rewards=np.where(is_tested, 1.0, data.rewards))
    again = srl.SafetyGate(MENS).test(targeting(), changed)
    assert again.bound.estimator == decision.bound.estimator
    [evidence] = gather(targeting(), data, [question], delta=0.05)
    assert evidence.lower(0.05) == decision.bound.lower


@pytest.mark.parametrize(
    ("comparator", "change", "match"),
    [
        (srl.RulePolicy.always("sms", ["sms", "none"]), {}, "cannot compare.*do not match"),
        (srl.Column("absent"), {}, "cannot compare.*no column 'absent'"),
        (srl.Column("old_prob"), {"old_prob": 0.9}, "cannot compare.*sum to 1"),
        (srl.Column("old_prob"), {"old_prob": 0.125}, "sum to 1"),
        (srl.Column("p"), {"p_0": 0.5, "p_1": 0.5, "p_2": 0.5}, "cannot compare.*sum to 1"),
        ("best_action", {}, "only improve"),
    ],
)
def test_a_comparator_that_does_not_fit_is_an_error_and_costs_nothing(comparator, change, match):
    gate = srl.SafetyGate(comparator)
    with pytest.raises(ValueError, match=match):
        gate.test(targeting(), read(table().assign(**change), action_labels=ARMS))
    assert gate.delta_spent == 0


def test_other_misuse_is_refused_by_name():
    data = read(table())
    with pytest.raises(ValueError, match="comparator was fitted"):
        srl.SafetyGate(MENS.fitted((data[:10].identities,))).test(targeting(), data)
    with pytest.raises(ValueError, match="could credit the candidate"):
        srl.SafetyGate(MENS, estimator="pdis").test(targeting(), data)
    limit = srl.Constraint("return", at_least=0, where={"old_prob": 1})
    with pytest.raises(ValueError, match="comparator's probability"):
        srl.SafetyGate(srl.Column("old_prob"), constraints=[limit]).test(targeting(), data)
    three, four = (srl.TabularPolicy.from_probs(np.eye(n)[[0] * 16]) for n in (3, 4))
    with pytest.raises(ValueError, match="give both the same actions"):
        srl.SafetyGate(three).test(four, baseline_log(10))
    for build in (srl.Daedalus, srl.SafeDeployment):
        with pytest.raises(ValueError, match="test that on a log"):
            build(four, SIMPLE, rho_minus=four)


def test_a_refusal_says_how_many_episodes_give_80_per_cent_power():
    refusal = srl.SafetyGate(MENS, margin=-0.09).test(targeting(), read(table(seed=1)))
    assert refusal.episodes_needed < refusal.episodes_for_power
    assert f"{refusal.episodes_for_power:,} would give 80% power" in str(refusal)
    # The normal formula, at the next try's δ of 0.05/6, for a variance of 0.6.
    lead = refusal.bound.steady_estimate - 0.09
    assert refusal.episodes_for_power == pytest.approx(0.6 * ((2.394 + 0.842) / lead) ** 2, rel=0.2)


@pytest.mark.parametrize("labels", [ARMS, None])
def test_a_declared_logger_does_not_renumber_the_columns_of_either_side(labels):
    rows = table().assign(each_0=1, each_1=0, each_2=0)
    if labels is None:
        rows["action"] = rows["action"].map(ARMS.index)
    actions = labels or [0, 1, 2]
    logger = srl.from_function(lambda rows: np.full((len(rows), 3), 1 / 3), labels=actions[::-1])
    data = read(rows, action_labels=labels, behavior=logger)
    nothing = srl.RulePolicy.always(actions[1], actions)
    against_first = srl.SafetyGate(srl.Column("each")).test(nothing, data)
    assert against_first.bound.estimate == pytest.approx(0.2 - 0.35, abs=0.03)
    assert srl.estimate("each", data) == pytest.approx(0.35, abs=0.03)


def test_a_column_that_reveals_the_action_cannot_be_a_feature_too():
    def with_feature(name):
        return srl.read_episodes(table(), spec=CLICK, features=["age", name], propensities=1 / 3)

    with pytest.raises(ValueError, match="'old_prob' is read as a feature"):
        srl.SafetyGate(srl.Column("old_prob")).test(targeting(), with_feature("old_prob"))
    budget = srl.Constraint("treated", at_most=0.5, limits=(0, 1))
    with pytest.raises(ValueError, match="'treated' is a feature"):
        srl.SafetyGate(0, constraints=[budget]).test(targeting(), with_feature("treated"))


def test_columns_add_up_over_a_whole_log_however_it_was_thinned_or_split(tmp_path):
    rows = table(12_000)
    kept = rows[(rows["reward"] == 1) | (rows.index % 20 == 0)]
    weighting = {"columns": {"weight": "s"}, "max_weight": 20, "action_labels": ARMS}
    thinned = read(kept.assign(s=20 - 19 * kept["reward"]), **weighting)
    for number, (_, arm) in enumerate(rows.groupby("action")):
        arm.to_csv(tmp_path / f"{number}.csv", index=False)
    by_arm = srl.Shards(tmp_path, spec=CLICK, propensities=1 / 3, action_labels=ARMS)
    for data in (thinned, by_arm):
        decision = srl.SafetyGate(srl.Column("old_prob")).test("new_prob", data)
        assert decision.bound.estimator.startswith("paired")
        assert 0 < decision.bound.lower < 0.1


def test_a_candidate_with_fewer_labels_leaves_the_comparator_its_masks():
    rows = table().assign(action_mask_0=1, action_mask_1=1, action_mask_2=1)
    data = read(rows, action_labels=ARMS)
    decision = srl.SafetyGate(MENS).test(targeting(["women's", "men's"]), data)
    assert decision.bound.estimate == pytest.approx(0.1, abs=0.03)


def test_the_overlap_of_estimated_probabilities_covers_the_comparator_too():
    rows = table().query("age == 'young' or action != 'none'")
    data = srl.read_episodes(rows, spec=CLICK, features=["age"], propensities="estimate")
    decision = srl.SafetyGate(srl.RulePolicy.always("none", ARMS)).test(targeting(), data)
    assert decision.bound.overlap == pytest.approx((rows["age"] == "young").mean(), abs=0.01)


def test_a_rule_with_a_misspelt_value_is_refused():
    rules = {"if": {"feature": "age", "one_of": ["Young"]}, "then": {"action": "none"}}
    misspelt = srl.RulePolicy(rules | {"else": {"action": "men's"}}, ARMS)
    with pytest.raises(ValueError, match="which the log writes as 'young'"):
        srl.SafetyGate(misspelt).test(targeting(), read(table()))


def test_a_declared_allocation_is_the_incumbent():
    assert srl.SafetyGate("incumbent").test(targeting(), read(table())).passed
