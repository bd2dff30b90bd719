"""Estimators with a model, and the search of large tables, against exact values."""

import numpy as np
import pytest
from gymnasium import spaces
from test_estimators import every_episode

import safe_rl as srl
from experiments import audit_tables
from experiments.limits import ROAD, driver
from safe_rl.estimators import doubly_robust as dr
from safe_rl.estimators.importance import IS
from safe_rl.estimators.modelled import Modelled, fit_outcome_model
from safe_rl.estimators.trace import trace
from safe_rl.objectives.outcomes import Return
from safe_rl.search import tables

PROBS = np.array([0.1, 0.7, 0.2])
CANDIDATE = srl.TabularPolicy.from_probs([PROBS])


def test_dr_is_unbiased_with_any_model_and_has_no_variance_with_the_true_one():
    own, own_chances = every_episode(PROBS)
    data, chances = every_episode((0.5, 0.2, 0.3))
    value, scored = own_chances @ own.returns, trace(CANDIDATE, data)
    true, later = np.zeros((4, 3)), 0.0
    for step in reversed(range(4)):
        true[step] = 0.9**step * np.array([-1, 2, 0.5]) + np.array([later, later, 0])
        later = true[step] @ PROBS
    for table in (np.random.default_rng(0).normal(0, 9, (4, 3)), true):
        q, v = table[data.steps, data.actions], table[data.steps] @ PROBS
        errors, first = (
            dr.td_errors(data.discounted_rewards, q=q, v=v, offsets=data.offsets),
            v[data.offsets[:-1]],
        )
        each = [
            dr.doubly_robust(trace(CANDIDATE, data[i]), errors[a:b], first[i : i + 1])
            for i, (a, b) in enumerate(zip(data.offsets, data.offsets[1:], strict=False))
        ]
        assert chances @ each == pytest.approx(value)
    assert each == pytest.approx([value] * len(data))
    assert dr.weighted_doubly_robust(scored, errors, first) == pytest.approx(value)


def test_wdr_without_a_model_is_cwpdis():
    data, _ = every_episode((0.5, 0.2, 0.3))
    found = dr.weighted_doubly_robust(trace(CANDIDATE, data), data.discounted_rewards, np.zeros(1))
    assert found == pytest.approx(srl.estimate(CANDIDATE, data))


def test_fitted_models_bring_both_nearer_to_the_exact_value_than_importance_sampling():
    old, new = driver(0.6, 0.25, 0.15), driver(0.45, 0.3, 0.25)
    logs = [srl.collect(ROAD, old, 600, seed=seed) for seed in range(5)]
    misses = {
        name: np.mean(
            [
                abs(srl.estimate(new, x, estimator=name) - srl.envs.exact_value(ROAD, new))
                for x in logs
            ]
        )
        for name in ("pdis", "dr", "wdr")
    }
    assert max(misses["dr"], misses["wdr"]) < min(misses["pdis"] / 2, 0.25)
    with pytest.raises(ValueError, match="estimate only"):
        srl.hcope(new, logs[0], estimator="dr")


@pytest.mark.parametrize("behavior", [(0.5, 0.2, 0.3), (0.6, 0.4, 0)])
@pytest.mark.parametrize("cap", [1.2, 30])
def test_a_wrong_model_changes_neither_the_mean_nor_the_floor(behavior, cap):
    data, chances = every_episode(behavior)
    scored, outcome = trace(CANDIDATE, data), Return(data.spec)
    fitted = fit_outcome_model(data, outcome)[0]
    for model in (lambda log: 9 * np.sin(fitted.inputs(log).sum(axis=1) * 7), fitted):
        samples = Modelled(cap, model).samples(scored, outcome)
        assert chances @ samples.values == pytest.approx(
            chances @ IS.samples(scored, outcome).values
        )
        assert samples.values.min() >= samples.low - 1e-12


def test_auto_uses_a_model_where_the_context_predicts_the_reward_and_only_on_other_episodes():
    data = audit_tables.contextual(6000, 0, 0.95)
    decision = srl.SafetyGate("incumbent").test("new", data)
    plain = srl.SafetyGate("incumbent", estimator="budgeted").test("new", data).bound
    assert decision.bound.estimator.startswith("modelled")
    assert decision.bound.estimate - decision.bound.lower < 0.7 * (plain.estimate - plain.lower)
    assert decision.bound.episodes == 0.9 * len(data)


def test_temporal_differences_vanish_on_a_chain_without_noise():
    data = srl.Episodes.from_steps(
        episode=np.repeat(np.arange(5000), 3),
        reward=np.tile([0, 0, 1], 5000),
        action_prob=np.ones(15_000),
        spec=srl.ReturnSpec(3, (0, 1), gamma=0.5),
    )
    assert np.abs(tables.errors(data.steps, data, np.ones(15_000))).max() < 1e-3
    assert tables.tilt(np.array([1, 1]), 2, np.array([3.0, 5]), np.ones(2)).tolist() == [0, 0.25]


def test_a_large_table_improves_and_never_takes_an_action_that_was_never_logged():
    rng = np.random.default_rng(0)
    chances, states, actions = rng.random((300, 10)), *rng.integers([[300], [4]], size=(2, 20_000))
    data = srl.Episodes.from_steps(
        obs=states,
        action=3 * actions,
        reward=rng.random(20_000) < chances[states, 3 * actions],
        action_prob=np.full(20_000, 0.25),
        spec=srl.ReturnSpec(1, (0, 1)),
        behavior="v1",
    )
    policy = srl.improve("TabularPolicy", data, "incumbent").policy
    assert policy.action_space == spaces.Discrete(10)
    assert policy.probs[:, np.arange(10) % 3 > 0].max() < 1e-100
    assert (policy.probs * chances).sum(axis=1).mean() > 0.68
