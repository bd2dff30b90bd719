"""Bounds on logs with units, sampling weights, drift or a wrong sample ratio."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import safe_rl as srl
from experiments import faults_samples
from experiments.faults_samples import COIN, compare, offers, thinned, timed, users
from safe_rl import identity
from safe_rl.data import sample_ratio

UNIT = {"columns": {"unit": "user_id"}}
WEIGHT = {"columns": {"weight": "sample_weight"}, "max_weight": 10}


def uneven_users():
    log = users(0, effect=0.2, count=80, rows=20)
    return log[log.index % 20 <= log.user_id % 20]


def test_a_bound_on_units_is_the_bound_on_their_means():
    log = uneven_users()
    data = srl.read_episodes(log, spec=COIN, **UNIT)
    means = (2 * log.new * log.reward).groupby(log.user_id).mean()
    bound = srl.hcope("new", data, estimator="is")
    assert bound.lower == pytest.approx(srl.bounds.lower_bound(means, 0.05))
    assert (bound.episodes, bound.units, bound.exact) == (len(log), 80, True)
    assert srl.estimate("new", data, estimator="is") == pytest.approx(means.mean())
    weights = (2 * log.new).groupby(log.user_id).mean()
    assert srl.estimate("new", data) == pytest.approx(means.sum() / weights.sum())


def test_the_gain_on_units_is_over_their_own_mean_returns():
    log = uneven_users()
    data = srl.read_episodes(log, spec=COIN, behavior="coin", **UNIT)
    gains = ((2 * log.new - 1) * log.reward).groupby(log.user_id).mean()
    bound = srl.SafetyGate("incumbent", estimator="is").test("new", data).bound
    assert bound.lower == pytest.approx(srl.bounds.lower_bound(gains, 0.05, low=-1))


def test_a_unit_may_span_shards(tmp_path):
    log = uneven_users()
    for part in range(3):
        log[log.episode % 3 == part].to_csv(tmp_path / f"{part}.csv", index=False)
    whole = srl.hcope("new", srl.read_episodes(log, spec=COIN, **UNIT), estimator="is")
    sharded = srl.hcope("new", srl.Shards(tmp_path, spec=COIN, **UNIT), estimator="is")
    assert (sharded.units, sharded.lower) == (80, pytest.approx(whole.lower))


def test_a_unit_is_never_on_both_sides_of_a_split():
    data = srl.read_episodes(uneven_users(), spec=COIN, **UNIT)
    first, second = (set(identity.units(part.identities)) for part in data.split(0.4))
    assert len(first) + len(second) == len(first | second) == 80


def test_a_unit_that_was_trained_on_is_not_tested():
    log = users(0, effect=0.3, count=300, rows=10).assign(obs=0)
    earlier = srl.read_episodes(log[log.index % 10 < 5], spec=COIN, **UNIT)
    later = srl.read_episodes(log[log.index % 10 >= 5], spec=COIN, **UNIT)
    policy = srl.improve("TabularPolicy", earlier, 0.4).policy
    with pytest.raises(ValueError, match="their units"):
        srl.SafetyGate(0.4).test(policy, later)
    assert not srl.hcope(policy, later).exact


def test_units_keep_the_error_rate_and_still_show_a_gain():
    false = sum(compare(users(seed, rows=30), **UNIT).passed for seed in range(40))
    true = sum(compare(users(seed, 0.15, 400, 5), **UNIT).passed for seed in range(10))
    assert false <= 5
    assert true >= 8


def test_a_weighted_bound_is_the_largest_threshold_that_passes():
    log = thinned(0)
    data = srl.read_episodes(log, spec=COIN, **WEIGHT)
    lower = srl.hcope("new", data, estimator="is").lower
    samples = 2 * log.new * log.reward

    def bound_on_the_excess(threshold):
        excess = log.sample_weight * (samples - threshold)
        return srl.bounds.lower_bound(excess, 0.05, low=-10 * threshold)

    assert bound_on_the_excess(lower) >= 0 > bound_on_the_excess(lower + 1e-6)
    assert 0.025 < lower < 0.032
    expected = np.average(samples, weights=log.sample_weight)
    assert srl.estimate("new", data, estimator="is") == pytest.approx(expected)
    expected = np.average(log.reward, weights=log.sample_weight * log.new)
    assert srl.estimate("new", data) == pytest.approx(expected)


def test_the_bound_allows_for_a_larger_weight_than_any_that_was_seen():
    def lower(max_weight):
        options = WEIGHT | {"max_weight": max_weight}
        return srl.hcope("new", srl.read_episodes(thinned(0), spec=COIN, **options)).lower

    assert lower(10_000) < 0.8 * lower(10)


def test_equal_weights_change_nothing():
    log = timed(0, 0.2)[:500]
    plain = compare(log)
    weighted = compare(log.assign(sample_weight=10), **WEIGHT)
    assert weighted.bound.lower == pytest.approx(plain.bound.lower, abs=1e-7)


def test_rows_kept_for_their_clicks_do_not_look_like_wrong_probabilities():
    rng = np.random.default_rng(0)
    log = offers(rng, 60_000)
    log["reward"] = 1.0 * (rng.random(len(log)) < 0.01 + 0.06 * log.action)
    log["sample_weight"] = np.where(log.reward == 1, 1, 10)
    decision = compare(log[rng.random(len(log)) < 1 / log.sample_weight], **WEIGHT)
    assert (decision.passed, decision.exact) == (True, True)
    assert 0.015 < decision.bound.lower < 0.024 + 0.003  # the true gain is 0.024
    assert decision.bound.mean_weight == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("bound", ["cut", "bca", "ttest"])
def test_a_bound_that_cannot_allow_for_weights_is_refused(bound):
    with pytest.raises(ValueError, match="sampling weights"):
        srl.hcope("new", srl.read_episodes(thinned(0), spec=COIN, **WEIGHT), bound=bound)


def test_a_gain_that_has_become_a_loss_is_refused_in_any_row_order():
    log = timed(0, -0.2)
    assert compare(log.drop(columns="time"))
    for rows in (log, log.sample(frac=1, random_state=0)):
        decision = compare(rows)
        assert (decision.passed, decision.reason) == (False, "drifting")
        assert "latest episodes" in str(decision)


def test_a_loss_that_has_become_a_gain_is_no_drift():
    assert compare(timed(0, 0.9, effect=-0.1))


def test_drift_is_seen_across_shards(tmp_path):
    log = timed(0, -0.2)
    for name, start in zip("dcba", range(0, 4000, 1000), strict=True):
        log[start : start + 1000].to_csv(tmp_path / f"{name}.csv", index=False)
    shards = srl.Shards(tmp_path, spec=COIN, behavior="coin")
    assert srl.SafetyGate("incumbent").test("new", shards).reason == "drifting"


def test_a_constraint_can_drift_too():
    log = timed(0, 0.2).assign(cost=lambda rows: 1.0 * (rows.index >= 3600))
    limit = srl.Constraint("cost", at_most=0.3, limits=(0, 1))
    data = srl.read_episodes(log, spec=COIN)
    decision = srl.SafetyGate(0.3, constraints=[limit]).test("new", data)
    assert [check.reason for check in decision.checks] == ["passed", "drifting"]


def arms(*sizes, chances):
    action = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    log = pd.DataFrame({"action": action, "action_prob": np.take(chances, action)})
    return log.assign(new=1.0 * (action == 1), reward=0.7)


def test_the_sample_ratio_is_pearsons_test():
    sizes, chances = [520, 260, 220], [0.5, 0.3, 0.2]
    log = arms(*sizes, chances=chances)
    log[["action_prob_0", "action_prob_1", "action_prob_2"]] = chances
    data = srl.read_episodes(log, spec=COIN)
    found = sample_ratio.p_value([sample_ratio.balance(part) for part in data.split(0.5)])
    assert found == pytest.approx(stats.chisquare(sizes, np.multiply(chances, 1000)).pvalue)


@pytest.mark.parametrize("estimator", ["auto", "is"])
def test_a_constant_reward_is_no_gain(estimator):
    data = srl.read_episodes(arms(818, 921, chances=[0.5, 0.5]), spec=COIN, behavior="coin")
    decision = srl.SafetyGate("incumbent", estimator=estimator).test("new", data)
    assert not decision
    assert decision.bound.steady_estimate == pytest.approx(0, abs=1e-12)
    assert any("no rows were dropped" in note for note in decision.notes)


def test_arms_far_from_their_probabilities_are_refused():
    data = srl.read_episodes(arms(1100, 900, chances=[0.5, 0.5]), spec=COIN)
    assert srl.SafetyGate(0.1).test("new", data).reason == "sample_ratio"
    assert not srl.hcope("new", data).exact


def test_the_sample_ratio_is_checked_without_every_actions_probability():
    rng = np.random.default_rng(0)
    chances = rng.dirichlet([9, 9, 9], 6000)
    action = (chances.cumsum(axis=1) < rng.random((6000, 1))).sum(axis=1)
    log = pd.DataFrame({"action": action, "action_prob": chances[np.arange(6000), action]})
    log = log.assign(new=log.action_prob, reward=1.0)
    assert srl.SafetyGate(0.5).test("new", srl.read_episodes(log, spec=COIN))
    kept = log[(action != 2) | (rng.random(6000) < 0.6)]
    assert (
        srl.SafetyGate(0.5).test("new", srl.read_episodes(kept, spec=COIN)).reason == "sample_ratio"
    )


def test_episodes_that_were_collected_here_have_no_sample_ratio():
    data = srl.collect("CartPole-v1", srl.baseline_policy("CartPole-v1"), 10, seed=0)
    assert sample_ratio.balance(data) is None


@pytest.mark.parametrize("name", faults_samples.CLEAN)
def test_clean_logs_are_not_refused(name):
    assert {"drifting", "sample_ratio"}.isdisjoint(faults_samples.reasons(name, range(8)))


def test_the_report_of_a_weighted_log_shows_the_weighted_rate(cli, tmp_path):
    log = thinned(0)
    log.to_csv(tmp_path / "log.csv", index=False)
    code, _, _ = cli(
        *("evaluate", tmp_path / "log.csv", "--column", "new", "--rho-minus", 0.02),
        *("--horizon", 1, "--reward-range", 0, 1, "--report", tmp_path / "report.html"),
        *("--columns", "weight:sample_weight", "--max-weight", 10),
    )
    rate = np.average(log.reward, weights=log.sample_weight)
    assert code == 0
    assert f"in the log</th><td>{rate:.4g}" in (tmp_path / "report.html").read_text()
