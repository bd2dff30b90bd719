"""Policies that are built from a log, whatever its size."""

import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces

import safe_rl as srl
from helpers import SIMPLE, as_steps, assert_mean, baseline_log
from safe_rl.envs import exact_value
from safe_rl.policies.searchable import searchable
from safe_rl.policies.tabular import probability_table
from safe_rl.search import critic, fisher
from safe_rl.search.imitation import NAMED, imitate

COIN = srl.ReturnSpec(1, (0, 1))


def clicks(observations, best, actions=None, chance=0.5):
    """A uniform logger. The best action, and any of its parity, earns 0.7 in place of 0.2."""
    rng, n = np.random.default_rng(0), len(observations)
    actions = rng.integers(round(1 / chance), size=n) if actions is None else actions
    return srl.Episodes.from_steps(
        episode=np.arange(n),
        obs=observations,
        action=actions,
        reward=1.0 * (rng.random(n) < 0.2 + 0.5 * (actions % 2 == best)),
        action_log_prob=np.full(n, np.log(chance)),
        spec=COIN,
        behavior="old",
    )


def with_peak(work):
    """Its result, and the most megabytes that it held."""
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", NAMED)
def test_the_tested_episodes_may_hold_anything_and_shape_nothing(name, tmp_path):
    rng = np.random.default_rng(1)
    visits, actions = rng.geometric(0.2, 3000) - 1.0, rng.integers(2, size=3000)
    usual = clicks(visits, visits > 3, actions)
    tested = ~np.isin(usual.identities[:, 0], usual.split(0.35)[0].identities[:, 0])
    odd = np.flatnonzero(tested)[:4]
    visits[odd[:3]], actions[odd[3]] = [1e9, -1, 2.5], 7
    unusual = clicks(visits, visits > 3, actions)
    first, second = (imitate(name, data.split(0.35)[0]) for data in (usual, unusual))
    assert first.fingerprint == second.fingerprint

    srl.improve(name, unusual, "incumbent").policy.save(tmp_path / "policy")
    policy = srl.load_policy(tmp_path / "policy")
    assert np.exp(policy.log_prob([0, 1, 5, 6], [0, 0, 1, 1])).min() > 0.7
    assert policy.log_prob([0], [7]) == -np.inf
    for wrapped in (policy, srl.Mixture(first, policy)):
        assert wrapped.act(10**6, rng=0).action in (0, 1)
    with pytest.raises(ValueError, match="NaN"):
        policy.act(np.nan)


def test_a_count_teaches_its_neighbours():
    visits = np.random.default_rng(1).integers(3000, size=2000)
    policy = srl.improve("LinearPolicy", clicks(visits, visits > 1300), "incumbent").policy
    every = np.arange(3000)
    assert np.exp(policy.log_prob(every, 1 * (every > 1300))).mean() > 0.85


def test_a_policy_from_a_table_runs_in_an_env_with_states_that_it_never_saw():
    table = srl.Episodes.from_steps(**as_steps(baseline_log(700)))
    policy = srl.improve("TabularPolicy", table, -9.12).policy
    assert policy.observation_space.n < 16
    assert_mean(srl.collect(SIMPLE, policy, 500, seed=0).returns, exact_value(SIMPLE, policy))


def test_a_mixture_takes_the_space_that_covers_both_its_parts():
    two = spaces.Discrete(2)
    small, large = (srl.TabularPolicy(spaces.Discrete(n), two, open_ended=True) for n in (3, 5))
    closed = srl.TabularPolicy(spaces.Discrete(4), two)
    for parts, states in (((small, large), 5), ((large, small), 5), ((large, closed), 4)):
        assert len(probability_table(srl.Mixture(*parts))) == states


def test_few_steps_are_enough_where_the_probabilities_are_logged():
    rng = np.random.default_rng(0)
    logger = srl.LinearPolicy(spaces.Box(-1, 1, (30,)), spaces.Discrete(4))
    logger, seen = (
        logger.moved(rng.normal(0, 0.4, logger.n_parameters)),
        rng.uniform(-1, 1, (800, 30)),
    )
    step = logger.act(seen, rng=rng)
    data = srl.Episodes.from_steps(
        obs=seen, action=step.action, reward=np.zeros(800), action_log_prob=step.log_prob, spec=COIN
    )
    found = imitate("LinearPolicy", data[:400]).log_prob(seen[400:], step.action[400:])
    assert np.mean((found - step.log_prob[400:]) ** 2) < 0.02


def test_images_are_searched_without_a_table_of_their_features():
    rng = np.random.default_rng(1)
    images, bright = (
        rng.integers(200, size=(700, 84, 84, 4), dtype=np.uint8),
        rng.integers(2, size=700),
    )
    images[bright == 1, :20] += 50
    data = clicks(images, bright)
    policy = imitate("LinearPolicy", data)
    near, peak = with_peak(lambda: policy.neighbourhood(data.view(slice(None), 1)))
    assert peak < 5  # as float64 they take 158
    weights, exact = rng.normal(size=(policy.features.size, 2)), policy.features(images[:20])
    np.testing.assert_allclose((near.inputs @ weights)[:20], exact @ weights, atol=1e-2)
    values = rng.normal(size=(700, 1)) * (np.arange(700) < 20)[:, None]
    np.testing.assert_allclose(near.inputs.T @ values, exact.T @ values[:20], atol=1e-4)
    decision, peak = with_peak(lambda: srl.improve(policy, data, 0.45, train_fraction=0.86))
    assert decision.passed
    assert peak < 130
    mixture = searchable(srl.Mixture(policy, decision.policy))
    assert with_peak(lambda: mixture.neighbourhood(data.view(slice(None), 1)).at())[1] < 100


def test_numbers_too_large_to_be_actions_are_refused():
    for states, action, message in ((1, 10**6, "numbered below"), (9000, 90_000, "pairs")):
        with pytest.raises(ValueError, match=message):
            imitate("LinearPolicy", clicks(np.full(4, states), 1, np.full(4, action)))


def test_the_critic_of_wide_observations_finds_their_values():
    rng = np.random.default_rng(0)
    luck = rng.random(1500)
    seen = luck[:, None] * rng.normal(size=2000) + rng.normal(0, 0.3, (1500, 2000)) + 5
    data = srl.Episodes.from_steps(reward=luck, action_prob=np.full(1500, 0.5), spec=COIN)
    found, peak = with_peak(lambda: critic.advantages(seen, data, np.ones(1500), rng))
    assert found.std() < 0.1 * luck.std()
    assert peak < 5  # its Gram matrix would take 128


@pytest.mark.parametrize("kind", [srl.LinearPolicy, srl.MlpPolicy])
def test_many_states_need_no_dense_features(kind):
    states = 1000 * np.random.default_rng(1).integers(20, size=3000)
    options = {"net_arch": [8]} if kind is srl.MlpPolicy else {}
    start = kind(spaces.Discrete(100_000), spaces.Discrete(2), **options)
    assert with_peak(lambda: start.act(states, rng=0))[1] < 2
    decision, peak = with_peak(lambda: srl.improve(start, clicks(states, 1), "incumbent"))
    assert decision.passed
    assert peak < 30 * start.n_parameters * 8 / 1e6


def test_many_actions_are_searched_in_pieces_to_the_same_result(monkeypatch):
    data = clicks(np.random.default_rng(1).normal(size=(3000, 2)), 1, chance=1 / 200)
    start = srl.LinearPolicy(spaces.Box(-9, 9, (2,)), spaces.Discrete(200), fourier_order=0)
    whole = srl.improve(start, data, "incumbent").policy
    monkeypatch.setattr(fisher, "_LARGEST_TABLE", 200 * 300)
    assert len(fisher.pieces(start, data)) == 10
    cut = srl.improve(start, data, "incumbent").policy
    np.testing.assert_allclose(cut.layers[0], whole.layers[0], atol=0.02)
    assert whole.distribution(np.zeros((1, 2))).probs[0, 1::2].sum() > 0.7
