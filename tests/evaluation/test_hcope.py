import dataclasses

import numpy as np
import pytest

import safe_rl as srl
from experiments.problems import NEAR_BEHAVIOR, NEAR_CANDIDATE
from helpers import CAR, GRID, SIMPLE, as_steps, baseline_log
from safe_rl import identity
from safe_rl.envs import exact_value
from safe_rl.envs.gridworld import towards_goal
from safe_rl.estimators import Stopped
from safe_rl.estimators.trace import trace

CANDIDATE, DATA = towards_goal(0.75), baseline_log(2000)
TRUTH = exact_value(SIMPLE, CANDIDATE)
WEIGHTS = np.exp(trace(CANDIDATE, DATA).final_log_weights)


@pytest.mark.parametrize(
    "bound", ["gaffke", "betting", "cut", "cut+am", "ch", "mpeb", "am", "ttest", "bca"]
)
def test_hcope_is_the_bound_on_the_weighted_returns(bound):
    largest = (CANDIDATE.probs / srl.baseline_policy(SIMPLE).probs).max() ** 10
    expected = srl.bounds.lower_bound(
        WEIGHTS * (DATA.returns + 10) / 4, 0.05, bound, high=largest, seed=0
    )
    found = srl.hcope(CANDIDATE, DATA, estimator="is", bound=bound)
    assert found.lower == pytest.approx(-10 + 4 * expected)
    assert found.exact == (bound not in ("ttest", "bca"))
    assert found.effective_sample_size == pytest.approx(WEIGHTS.sum() ** 2 / (WEIGHTS**2).sum())


def test_bea_is_mpeb_without_the_largest_weights():
    c = np.sort(WEIGHTS)[-5]
    x = np.where(c < WEIGHTS, 0, WEIGHTS) * (DATA.returns + 10) / 4
    found = srl.hcope(CANDIDATE, DATA, bound="bea")
    assert found.lower == pytest.approx(-10 + 4 * srl.bounds.lower_bound(x, 0.05, "mpeb", high=c))
    assert not found.exact


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"estimator": "pdis", "bound": "cut"}, "floor"),
        ({"estimator": "cwpdis"}, "biased"),
        ({"estimator": "wis", "bound": "ttest"}, "biased"),
        ({"estimator": "wpdis", "bound": "bca"}, "inconsistent"),
        ({"estimator": "npdis", "bound": "bea"}, "whole-episode weights"),
        *(({"bound": bound}, "single behaviour policy") for bound in ("am", "bm", "bea", "cut+am")),
        ({"bound": "ch", "max_ratio": 1.01}, "true largest"),
    ],
)
def test_what_the_thesis_rules_out(options, reason):
    with pytest.raises(ValueError, match=reason):
        srl.hcope(CANDIDATE, DATA[:50] + srl.collect(SIMPLE, CANDIDATE, 50, seed=1), **options)


def test_the_largest_ratio_is_never_guessed():
    policy, data = srl.baseline_policy(CAR), baseline_log(20, env=CAR)
    for options in ({"bound": "mpeb"}, {"estimator": "pdis"}):
        with pytest.raises(ValueError, match="max_ratio="):
            srl.hcope(policy, data, **options)
        assert srl.hcope(policy, data, max_ratio=1, **options).lower < data.returns.mean()


def test_missing_support_is_stated():
    data = srl.collect(SIMPLE, srl.TabularPolicy.from_probs([[0, 0.5, 0, 0.5]] * 16), 100, seed=0)
    assert "not valid" in srl.hcope(CANDIDATE, data, bound="bca").notes[0]
    with pytest.warns(UserWarning, match="missing support"):
        srl.estimate(CANDIDATE, data, estimator="pdis")


def test_upper_bound_confidence_prediction_and_risk_curve_agree_with_hcope():
    lower, upper = srl.hcope(CANDIDATE, DATA).lower, srl.hcope_upper(CANDIDATE, DATA).upper
    assert TRUTH - 0.3 < lower < upper < TRUTH + 0.3
    assert srl.confidence(CANDIDATE, DATA, lower) == pytest.approx(0.95)
    curve = srl.risk_curve(CANDIDATE, DATA, deltas=[0.01, 0.05, 0.5])
    assert curve.lower[0] < curve.lower[1] == lower < curve.lower[2]
    few, same, many = (
        srl.predicted_bound(CANDIDATE, DATA, episodes=n, estimator="npdis")
        for n in (500, 2000, 8000)
    )
    assert same == pytest.approx(srl.hcope(CANDIDATE, DATA, estimator="npdis").lower, abs=1e-3)
    assert (same - few) / (many - same) == pytest.approx(2, rel=0.1)


def test_auto_stops_weights_where_returns_sit_far_above_their_floor():
    data = srl.collect(GRID, NEAR_BEHAVIOR, 4000, seed=0)
    ours, plain = (
        srl.hcope(NEAR_CANDIDATE, data),
        srl.hcope(NEAR_CANDIDATE, data, estimator="npdis"),
    )
    assert ours.estimator.startswith(("stopped", "budgeted"))
    assert ours.estimate - ours.lower < (plain.estimate - plain.lower) / 2

    # The choice is the same whatever happened in the episodes that are tested.
    position = identity.position(data.identities, 1)
    tested = np.repeat(position > np.sort(position)[399], data.lengths)
    altered = dataclasses.replace(data, rewards=np.where(tested, -5.0, data.rewards))
    assert srl.hcope(NEAR_CANDIDATE, altered).estimator == ours.estimator
    assert ours.episodes == 3600


def test_without_every_actions_probability_nothing_is_stopped():
    data = srl.Episodes.from_steps(**as_steps(srl.collect(GRID, NEAR_BEHAVIOR, 1000, seed=0)))
    found = srl.hcope(NEAR_CANDIDATE, data)
    assert (found.estimator, found.episodes) == ("npdis", 1000)
    with pytest.raises(ValueError, match="every action's probability"):
        srl.hcope(NEAR_CANDIDATE, data, estimator=Stopped(5, 0.9))


def test_a_tight_return_range_lowers_npdis_floor():
    data = srl.Episodes.from_steps(
        episode=np.arange(20),
        reward=np.ones(20),
        action_prob=np.ones(20),
        columns={"same": np.ones(20)},
        spec=srl.ReturnSpec(10, (-1, 1), return_range=(-1, 1)),
    )
    share = 0.05 ** (1 / 20)
    assert srl.hcope("same", data).lower == pytest.approx(-1 + 2 * share)
    assert srl.hcope("same", data, estimator="npdis").lower == pytest.approx(-10 + 11 * share)


@pytest.mark.parametrize(("reward", "exact"), [(-1, False), (1, True)])
def test_pdis_without_support_is_exact_only_if_no_reward_is_negative(reward, exact):
    data = srl.Episodes.from_steps(
        obs=np.zeros(50, int),
        action=np.zeros(50, int),
        reward=np.full(50, reward),
        action_prob=np.ones(50),
        action_probs=np.tile([1, 0], (50, 1)),
        spec=srl.ReturnSpec(1, sorted([0, reward])),
    )
    candidate = srl.TabularPolicy.from_probs([[0.5, 0.5]])
    found = srl.hcope(candidate, data, estimator="pdis", bound="ttest")
    assert ("pdis is not valid" in found.notes[0]) != exact
    if exact:
        assert srl.hcope(candidate, data, estimator="pdis").exact
    else:
        with pytest.raises(ValueError, match="true largest"):
            srl.hcope(candidate, data, estimator="pdis", max_ratio=2)


def test_every_function_takes_the_options_of_hcope():
    options = {"n_jobs": 1, "seed": 1, "estimator": "is", "bound": "betting", "max_ratio": 9}
    lower = srl.hcope(CANDIDATE, DATA, **options).lower
    assert srl.confidence(CANDIDATE, DATA, lower, **options) == pytest.approx(0.95)
    assert srl.predicted_bound(CANDIDATE, DATA, episodes=8000, **options) > lower
    assert srl.hcope_upper(CANDIDATE, DATA, **options).upper > TRUTH
