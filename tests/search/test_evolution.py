"""The CMA-ES searches on the thesis's domains, and the forecast that steers them."""

import numpy as np
import pytest

import safe_rl as srl
from experiments.problems import TRAPS
from helpers import SIMPLE, baseline_log
from safe_rl.envs.marketing import expected_clicks
from safe_rl.estimators.per_decision import NPDIS
from safe_rl.estimators.self_normalised import CWPDIS
from safe_rl.estimators.trace import Trace
from safe_rl.search import evolution, forecast
from safe_rl.search.forecast import Forecast, for_return
from safe_rl.search.upcoming import UpcomingTest

CAR, MARKETING = "SafeRL/MountainCarRepeat-v0", "SafeRL/DigitalMarketing-v0"
START = srl.baseline_policy(CAR)
CUT = {"estimator": "npdis", "bound": "cut"}
TTEST = {"estimator": "npdis", "bound": "ttest"}
BCA = {"estimator": "cwpdis", "bound": "bca"}


def car_value(policy):
    return srl.collect(CAR, policy, 300, seed=10**9).returns.mean()


def upcoming_test(data, rho_minus, size, options):
    return UpcomingTest.of(srl.SafetyGate(rho_minus, **options).plan(), data.spec, np.zeros(size))


def with_weights(data, log_weights):
    log_ratios = np.zeros(len(data.rewards))
    log_ratios[data.offsets[:-1]] = log_weights
    return Trace(data, log_ratios)


@pytest.mark.parametrize(
    ("search", "options", "episodes", "least"),
    [
        ("cma", BCA, 200, -10),
        ("cma-kfold", BCA, 200, -12),
        ("cma", TTEST, 900, -15),
        ("cma", CUT, 3000, -18),
    ],
    ids=str,
)
def test_mountain_car_improves(search, options, episodes, least):
    values = []
    for seed in range(3):
        data = srl.collect(CAR, START, episodes, seed=seed)
        decision = srl.improve(START, data, -28.5, seed=seed, search=search, n_jobs=1, **options)
        values.append(car_value(decision.policy) if decision else -28.5)
    assert min(values) >= -28.5
    assert np.median(values) > least


def test_bca_deploys_nothing_worse_from_fifty_episodes():
    logs = [srl.collect(CAR, START, 50, seed=seed) for seed in range(8)]
    decisions = [srl.improve(START, data, -28.5, search="cma", **BCA) for data in logs]
    values = [car_value(decision.policy) for decision in decisions if decision]
    assert len(values) >= 5
    assert min(values) > -28.5


def test_marketing_improves():
    start = srl.baseline_policy(MARKETING)
    logs = (srl.collect(MARKETING, start, 30_000, seed=seed) for seed in range(3))
    decisions = [srl.improve(start, data, 0.0432, search="cma", **TTEST) for data in logs]
    assert np.mean([expected_clicks(d.policy or start, 10_000) for d in decisions]) > 0.045


@pytest.mark.parametrize("search", ["cma", "cma-kfold"])
def test_a_log_without_rewards_is_refused(search):
    start = srl.baseline_policy(MARKETING)
    data = srl.collect(MARKETING, start, 100, seed=0)
    assert not srl.improve(start, data[data.returns == 0], 0.0432, search=search, n_jobs=1)


def test_support_counts_neither_vanished_nor_heaped_weights():
    assert forecast.support(np.zeros(40)) == 40
    assert forecast.support(np.full(40, np.log(0.01))) == pytest.approx(0.4)
    assert forecast.support(np.log([300, 100, 1e-9])) == pytest.approx(1.6)
    assert forecast.support(np.full(3, -np.inf)) == 0


def test_one_lucky_episode_does_not_beat_standing_still():
    data = srl.collect(CAR, START, 40, seed=0)
    check = upcoming_test(data, -28.5, 160, BCA).on_return
    still = forecast.for_return(with_weights(data, 0), CWPDIS, check)
    heaped = np.where(np.arange(40) == data.returns.argmax(), np.log(40), -30)
    for log_weights in (heaped, -3.0 * data.lengths, -np.inf):
        lucky = forecast.for_return(with_weights(data, log_weights), CWPDIS, check)
        assert not lucky.passes
        assert lucky.score < still.score


def test_raising_every_weight_gains_nothing():
    data = srl.collect(CAR, START, 40, seed=0)
    check = upcoming_test(data, -28.5, 160, TTEST).on_return
    plain, raised = (forecast.for_return(with_weights(data, x), NPDIS, check) for x in (0, 2))
    assert (raised.gain, raised.slack) == pytest.approx((plain.gain, plain.slack))


def test_the_standard_error_keeps_a_share_of_the_logs_spread():
    outcomes = np.array([0.0, 0.0, 1.0, 1.0])
    assert forecast.standard_error(np.zeros(4), outcomes, 4) == pytest.approx(0.25)
    agreeing = np.array([-np.inf, -np.inf, 0, 0])
    assert forecast.standard_error(agreeing, outcomes, 2) == pytest.approx(0.25)


def test_cuts_forecast_from_few_samples_matches_the_test():
    few, many = np.tile([0, 0, 0, 3.6], 25), np.tile([0, 0, 0, 3.6], 1000)
    predicted, error = forecast.predicted_cut(few, 0.05, len(many))
    assert predicted == pytest.approx(0.815, abs=0.001)
    assert abs(srl.bounds.lower_bound(many, 0.05, "cut", seed=0) - predicted) < 2 * error


def test_scores_order_candidates():
    best_first = [
        Forecast(0.2, 0.1, 0.02, 9),
        Forecast(0.3, 0.0, 0.02, 9),  # an even chance of 0.3
        Forecast(0.1, 0.1, 0.02, 9),
        Forecast(0.1, -1.0, 0.02, 9),
        Forecast(0.1, -2.0, 0.02, 9),
        Forecast(-0.1, -0.2, 0.02, 9),
        Forecast(-0.1, -0.3, 0.02, 9),
        Forecast(0.9, 0.9, 0.02, 1.5),
        Forecast(0.9, 0.9, 0.02, 0.5),
    ]
    assert (np.diff([each.score for each in best_first]) < 0).all()


def test_held_out_steps_are_pooled_in_the_logs_order(monkeypatch):
    data, seen = baseline_log(40), []

    def own_rows(policy, train, upcoming, job):
        rows = np.flatnonzero(np.repeat(job[0], train.lengths)) * 1e-6
        return [evolution.HeldOutRatios(rows)] * 5

    def record(trace, *rest):
        seen.append(trace.log_ratios)
        return for_return(trace, *rest)

    monkeypatch.setattr(evolution, "_validate", own_rows)
    monkeypatch.setattr(forecast, "for_return", record)
    upcoming = upcoming_test(data, -9.12, 160, CUT)
    evolution.KFoldCMASearch().propose(srl.baseline_policy(SIMPLE), data, upcoming, 0, 1)
    np.testing.assert_array_equal(seen[0], np.arange(len(data.rewards)) * 1e-6)


def test_a_walk_that_saturates_the_policy_stops_there():
    problem, best = TRAPS["all arms equal"]
    start = problem.behaviors[0]
    assert not srl.improve(start, problem.log(45), best + 1e-9, seed=45, search="cma")
