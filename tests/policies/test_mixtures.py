import numpy as np
import pytest
from gymnasium import spaces

import safe_rl as srl
from safe_rl.policies import Categorical, masked, network
from safe_rl.policies.mixture import MOST_COMPONENTS, components, towards
from safe_rl.policies.searchable import searchable
from safe_rl.policies.view import View
from safe_rl.storage import archive

VECTOR, CHOICE, TORQUE = spaces.Box(-1, 1, (3,)), spaces.Discrete(3), spaces.Box(-2, 2, (1,))
SEEN = np.random.default_rng(0).uniform(-1, 1, (40, 3))


class Rule(srl.Policy):
    """Takes one action, always."""

    def __init__(self, action):
        super().__init__(VECTOR, CHOICE)
        self.action = action

    def distribution(self, observations):
        return Categorical(probs=np.eye(3)[[self.action] * len(observations)])


def moved(policy, rng, scale=0.3):
    policy = searchable(policy)
    return policy.moved(rng.normal(0, scale, policy.n_parameters))


def size(policy):
    """How many policies its stored form holds, which is how many act when it does."""
    return archive.encode(policy.to_state())[0].count('"class"')


def chances(policy, observations=SEEN):
    actions = np.arange(len(observations)) % 3 - isinstance(policy.action_space, spaces.Box)
    return np.exp(policy.log_prob(observations, actions))


PROMOTIONS = {
    "a new candidate": lambda now, new, rng, k: towards(now, new, 0.2),
    "k-fold": lambda now, new, rng, k: towards(start := searchable(now), moved(start, rng), 0.4),
    "in turns": lambda now, new, rng, k: moved(now, rng) if k % 2 else towards(now, new, 0.3),
    "its own successor": lambda now, new, rng, k: towards(now, moved(now, rng), 0.5),
}


@pytest.mark.parametrize("how", PROMOTIONS)
@pytest.mark.parametrize(
    "first",
    [srl.LinearPolicy(VECTOR, CHOICE), srl.MlpPolicy(VECTOR, TORQUE, net_arch=[2])],
    ids=str,
)
def test_promotions_keep_a_policy_small(first, how, tmp_path):
    rng, policy = np.random.default_rng(0), first
    for k in range(50):
        policy = PROMOTIONS[how](policy, moved(first, rng), rng, k)
        assert len(list(components(policy))) <= 2 * MOST_COMPONENTS
    assert size(policy) <= 6 * MOST_COMPONENTS + 2
    policy.save(tmp_path / "p")
    loaded = srl.load_policy(tmp_path / "p")
    assert loaded.fingerprint == policy.fingerprint
    np.testing.assert_allclose(chances(loaded), chances(policy))


def test_the_same_candidate_again_and_again_is_mixed_exactly():
    rng = np.random.default_rng(0)
    first, candidate = Rule(0), moved(srl.LinearPolicy(VECTOR, CHOICE), rng)
    policy = first
    for _ in range(50):
        policy = towards(policy, candidate, 0.02)
        assert (type(policy), policy.weight) == (srl.Mixture, 0.02)
    assert size(policy) < 2 * MOST_COMPONENTS + 2
    left = 0.98**50
    expected = left * chances(first) + (1 - left) * chances(candidate)
    np.testing.assert_allclose(chances(policy), expected)


def test_tables_are_mixed_exactly():
    tables = np.random.default_rng(0).dirichlet(np.ones(3), (50, 4))
    policy, expected = srl.TabularPolicy.from_probs(tables[0]), tables[0]
    for table in tables[1:]:
        policy = towards(policy, srl.TabularPolicy.from_probs(table), 0.1)
        expected = 0.9 * expected + 0.1 * table
    np.testing.assert_allclose(policy.distribution(np.arange(4)).probs, expected)
    np.testing.assert_allclose(searchable(policy).probs, expected)


def test_a_small_mixture_is_the_plain_one():
    inner = srl.Mixture(Rule(0), Rule(1), 0.3)
    assert towards(inner, Rule(2), 0.1).fingerprint == srl.Mixture(inner, Rule(2), 0.1).fingerprint


def test_a_dropped_share_goes_to_its_like_and_its_episodes_stay_marked():
    rng, start = np.random.default_rng(0), srl.LinearPolicy(VECTOR, CHOICE)
    kinds = [moved(start, rng, 3) for _ in range(3)]
    policy = exact = kinds[0]
    for k in range(20):
        new = moved(kinds[k % 3], rng, 0.01).fitted((np.full((1, 3), k, np.uint64),))
        policy, exact = towards(policy, new, 0.1), srl.Mixture(exact, new, 0.1)
    np.testing.assert_allclose(chances(policy), chances(exact), atol=0.01)
    assert sorted(block[0, 0] for block in policy.fitted_on) == list(range(20))


@pytest.mark.parametrize("actions", [CHOICE, TORQUE], ids=str)
def test_a_moved_mixture_is_the_mixture_of_its_moved_components(actions):
    rng = np.random.default_rng(0)
    parts = [moved(kind(VECTOR, actions), rng) for kind in (srl.LinearPolicy, srl.MlpPolicy)]
    mixture = srl.Mixture(srl.Mixture(*parts, 0.3), parts[0], 0.2)
    np.testing.assert_allclose(chances(searchable(mixture)), chances(mixture))
    policy = moved(srl.Mixture(moved(mixture, rng), parts[1]), rng)
    flat = sum(share * chances(part) for part, share in components(policy))
    np.testing.assert_allclose(flat, chances(policy))

    taken, step = policy.predict(SEEN, rng=0)[0], rng.normal(size=policy.n_parameters)
    near = policy.neighbourhood(View(SEEN))
    slope = (near.at().score(taken) * network.pushforward(near.layers, near.inputs)(step)).sum(1)
    up, down = (policy.moved(h * step).log_prob(SEEN, taken) for h in (1e-6, -1e-6))
    np.testing.assert_allclose(slope, (up - down) / 2e-6, atol=1e-4)


def test_a_search_can_choose_between_deterministic_components():
    policy = searchable(srl.Mixture(Rule(0), Rule(1)))
    step = np.zeros((4, 3))
    step[-1, 1] = np.log(3)
    assert np.exp(policy.moved(step.ravel()).log_prob(SEEN[0], 1)) == pytest.approx(0.75)


@pytest.mark.parametrize("second", [Rule(0), Rule(1), srl.LinearPolicy(VECTOR, CHOICE)], ids=str)
def test_whatever_is_built_from_a_fitted_mixture_is_marked_with_its_episodes(second):
    episodes, rng = np.ones((1, 3), np.uint64), np.random.default_rng(0)
    mixture = srl.Mixture(Rule(0), second).fitted((episodes,))
    wrapped = masked(moved(second, rng)).fitted((episodes,))
    for policy in (masked(mixture), moved(mixture, rng), moved(wrapped, rng)):
        assert any(block is episodes for block in policy.fitted_on)
