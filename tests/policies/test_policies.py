import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from scipy import sparse, stats

import safe_rl as srl
from helpers import SIMPLE, assert_mean
from safe_rl.policies import Categorical, Gaussian, network
from safe_rl.policies.adjusted import AdjustedPolicy
from safe_rl.policies.blends import blend
from safe_rl.policies.view import View
from safe_rl.search.fisher import ScoreMatrix

BOX = spaces.Box(np.float32([-2, 10]), np.float32([2, 11]))
ACTIONS = [spaces.Discrete(3), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3), BOX]
OBSERVATIONS = spaces.Box(-1, 1, (3,))


def randomised(policy, seed, scale=0.3):
    return policy.moved(np.random.default_rng(seed).normal(0, scale, policy.n_parameters))


class Lever(srl.Policy):
    def __init__(self, chance):
        super().__init__(spaces.Discrete(1), spaces.Discrete(2))
        self.chance = chance

    def distribution(self, observations):
        return Categorical(probs=np.tile([1 - self.chance, self.chance], (len(observations), 1)))


def test_tabular_samples_its_table_and_never_a_zero():
    policy = srl.TabularPolicy.from_probs([[0, 0.2, 0.8, 0], [0.25] * 4])
    actions = policy.predict(np.zeros(20_000, int), rng=0)[0]
    assert set(actions) == {1, 2}
    assert_mean(actions == 1, 0.2)
    assert policy.log_prob([0, 0, 1], [0, 2, 3]) == pytest.approx(
        [-np.inf, np.log(0.8), np.log(0.25)]
    )
    assert randomised(policy, 0).probs[0, 0] == 0
    step = policy.act(1, rng=np.random.default_rng(0))
    assert (type(step.action), step.log_prob) == (int, pytest.approx(np.log(0.25)))


@pytest.mark.parametrize("space", ACTIONS, ids=str)
def test_weights_average_one_and_mixtures_mix_whole_actions(space):
    first, second = (randomised(srl.LinearPolicy(OBSERVATIONS, space), s, 0.15) for s in (1, 2))
    mixture = srl.Mixture(first, second, weight=0.3)
    observations = np.random.default_rng(0).uniform(-1, 1, (30_000, 3))
    step = mixture.act(observations, rng=1)
    assert all(space.contains(action) for action in step.action[:50])
    a, b = (np.exp(p.log_prob(observations, step.action)) for p in (first, second))
    np.testing.assert_allclose(np.exp(step.log_prob), 0.7 * a + 0.3 * b)
    assert_mean(b / np.exp(step.log_prob), 1)


@pytest.mark.parametrize("space", [*ACTIONS, spaces.Discrete(100)], ids=str)
@pytest.mark.parametrize("kind", ["linear", "mlp", "adjusted mixture"])
def test_gradients_match_finite_differences(kind, space):
    policy = randomised(
        (srl.MlpPolicy if kind == "mlp" else srl.LinearPolicy)(OBSERVATIONS, space), 0
    )
    if kind == "adjusted mixture":
        policy = AdjustedPolicy(srl.Mixture(policy, randomised(policy, 1), 0.4))
    rng = np.random.default_rng(2)
    observations, step = rng.uniform(-1, 1, (300, 3)), rng.normal(size=policy.n_parameters)
    actions = policy.predict(observations, rng=rng)[0]
    near = policy.neighbourhood(View(observations))
    push = network.pushforward(near.layers, near.inputs)
    score = near.at().score(actions)
    up, down = (policy.moved(h * step).log_prob(observations, actions) for h in (1e-6, -1e-6))
    np.testing.assert_allclose(
        (score * push(step)).sum(axis=1), (up - down) / 2e-6, atol=2e-3, rtol=1e-3
    )
    slopes, weights = ScoreMatrix(near, score), rng.normal(size=300)
    np.testing.assert_allclose(slopes.times(step), (score * push(step)).sum(axis=1), atol=1e-4)
    assert slopes.summed(weights) @ step == pytest.approx(weights @ slopes.times(step), rel=1e-4)


def test_clipped_edges_are_scored_by_their_tail_mass():
    gaussian = Gaussian(np.full((3, 1), 0.5), np.log(2), spaces.Box(-1, 1, (1,)))
    normal = stats.norm(0.5, 2)
    expected = [normal.logcdf(-1), normal.logpdf(0.25), normal.logsf(1)]
    assert gaussian.log_prob(np.array([-1, 0.25, 1])) == pytest.approx(expected, abs=1e-6)
    with pytest.raises(ValueError, match="outside Box"):
        gaussian.log_prob(np.array([0, 0, 1.5]))


@pytest.mark.parametrize("mean", [0, 5, 7, 8.5, 12, -8])
def test_squashed_weights_average_one_where_tanh_saturates(mean):
    n, space = 100_000, spaces.Box(-2, 3, (1,))
    behavior = Gaussian(np.full((n, 1), mean), np.log(0.6), space, squash=True)
    candidate = Gaussian(np.full((n, 1), mean - 0.3), np.log(0.5), space, squash=True)
    actions = behavior.sample(np.random.default_rng(0))
    assert np.exp(candidate.log_prob(actions) - behavior.log_prob(actions)).mean() == pytest.approx(
        1, abs=0.008
    )


BOXES = [
    (0, 1, np.float32),
    (-1, 0, np.float32),
    (-1, 3, np.float32),
    (0, 1e-42, np.float32),
    (-1e38, 3e38, np.float32),
    (0, 1, np.float64),
    (0.1, 0.7, np.float64),
    (1000, 1000.001, np.float64),
    (-1e100, 1e100, np.float64),
    (0, 1, np.float16),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("low", "high", "dtype"), BOXES)
def test_weights_average_one_in_any_box(low, high, dtype):
    box, n = spaces.Box(dtype(low), dtype(high), (1,), dtype), 4000
    crossing = np.log(1 / 3) / 2  # where a draw squashed into [-1, 3] gives 0
    squashed = [(m, s, True) for m in (crossing, 17, -17, 52, -52, -400) for s in (-40, -9, 0)]
    width = np.log(min(high - low, 1e38))
    clipped = [(m, width + s, False) for m in (max(low, -1e38), 0) for s in (-120, -16, -8, 0)]

    def gaussian(mean, log_std, squash, moved):
        means = np.full((n, 1), mean + moved * 0.3 * np.exp(log_std))
        return Gaussian(means, log_std - moved * 0.1, box, squash=squash)

    for case, partner in zip(squashed + clipped, (clipped * 4), strict=False):
        alone = [gaussian(*case, moved) for moved in (0, 1)]
        mixed = [blend(first, gaussian(*partner, 0), 0.5) for first in alone]
        for behavior, candidate in (alone, mixed):
            actions = behavior.sample(np.random.default_rng(0)).astype(dtype)
            assert ((actions >= box.low) & (actions <= box.high)).all()
            weights = np.exp(candidate.log_prob(actions) - behavior.log_prob(actions))
            assert weights.mean() == pytest.approx(1, abs=0.02), case
            assert np.isfinite(behavior.score(actions)).all()


def test_an_edge_of_zero_is_sampled_as_finely_as_it_is_scored():
    gaussian = Gaussian(np.full((5000, 1), -20.0), 0.0, spaces.Box(0, 1, (1,)), squash=True)
    actions = gaussian.sample(np.random.default_rng(0))
    assert stats.kstest(np.log(actions[:, 0]) / 2, stats.norm(-20).cdf).pvalue > 0.01
    assert_mean(gaussian.score(actions)[:, 0], 0)


def test_draws_that_are_scored_alike_reach_the_env_alike():
    box = spaces.Box(1e6, 1e6 + 0.01, (1,), np.float64)  # within one float32
    actions = Gaussian([[1e6 - 1], [1e6 + 1]], -5.0, box).sample(np.random.default_rng(0))
    assert actions[0] == actions[1]
    with pytest.raises(ValueError, match="does not fit"):
        srl.Mixture(*(srl.LinearPolicy(BOX, spaces.Box(0, 1, (1,), t)) for t in ("f2", "f4")))


def test_many_actions_are_sampled_by_their_probabilities_in_small_blocks():
    probs = np.zeros(10_000)
    probs[[1, 5000, 9998]] = 0.2, 0.3, 0.5
    policy = srl.TabularPolicy.from_probs([probs])
    step = policy.act(np.zeros(1000, int), rng=0)
    assert set(step.action) == {1, 5000, 9998}
    assert_mean(step.action == 5000, 0.3)
    np.testing.assert_allclose(np.exp(step.log_prob), probs[step.action])
    assert max(rows.stop - rows.start for rows in policy.row_blocks(np.zeros(5000))) < 300


@pytest.mark.parametrize("states", [5, 100])
def test_one_hot_features_dense_or_sparse(states):
    space = spaces.Tuple([spaces.MultiDiscrete([2, states], start=[0, 3]), spaces.Box(0, 4, (1,))])
    features = srl.LinearPolicy(space, spaces.Discrete(2)).features
    found = features((np.array([[1, 7]]), np.array([[3.0]])))
    assert sparse.issparse(found) == (states == 100)
    expected = [0, 1, *np.eye(states)[4], 0.5, 1]
    np.testing.assert_array_equal((found @ np.eye(features.size))[0], expected)


def test_squashed_and_clipped_share_one_measure():
    n, space = 100_000, spaces.Box(-2, 3, (1,))
    clipped = Gaussian(np.zeros((n, 1)), np.log(2), space)
    squashed = Gaussian(np.full((n, 1), 0.3), np.log(0.5), space, squash=True)
    actions = clipped.sample(np.random.default_rng(0))
    assert_mean(np.exp(squashed.log_prob(actions) - clipped.log_prob(actions)), 1)


def test_features_are_scaled_or_fourier():
    space = spaces.Box(np.float32([0, -10]), np.float32([4, 10]))
    plain = srl.LinearPolicy(space, spaces.Discrete(2), fourier_order=0).features
    assert plain(np.array([[1, 10]]))[0] == pytest.approx([-0.5, 1, 1])
    fourier = srl.LinearPolicy(space, spaces.Discrete(2), fourier_order=1).features
    assert fourier(np.array([[1, 10]]))[0] == pytest.approx(
        np.cos(np.pi * np.array([0, 1, 0.25, 1.25]))
    )


@pytest.mark.parametrize(
    "policy",
    [
        srl.baseline_policy(SIMPLE),
        randomised(srl.LinearPolicy(OBSERVATIONS, BOX, fourier_order=2, input_range=(-3, 3)), 0),
        randomised(
            srl.MlpPolicy(spaces.Dict(b=BOX, a=spaces.Discrete(3)), ACTIONS[1], net_arch=(4, 5)), 0
        ),
        srl.Mixture(Lever(0.1), randomised(AdjustedPolicy(Lever(0.6)), 0), 0.25),
    ],
    ids=lambda policy: type(policy).__name__,
)
def test_save_and_load(policy, tmp_path):
    policy.save(tmp_path / "policy")
    loaded = srl.load_policy(tmp_path / "policy", custom_objects={"Lever": Lever})
    assert loaded.fingerprint == policy.fingerprint
    np.testing.assert_array_equal(loaded.probe(), policy.probe())


def test_a_custom_class_must_be_named_and_must_match(tmp_path):
    Lever(0.3).save(tmp_path / "p")
    with pytest.raises(ValueError, match="custom_objects"):
        srl.load_policy(tmp_path / "p")
    with pytest.raises(ValueError, match="does not act as"):
        srl.load_policy(tmp_path / "p", custom_objects={"Lever": Lever(0.4)})


def test_policies_are_immutable_and_never_turn_greedy():
    table = np.array([[0.4, 0.6]])
    policy = srl.TabularPolicy.from_probs(table)
    table[0] = [1, 0]
    with pytest.raises(ValueError, match="read-only"):
        policy.layers[0][0, 0] = 0
    with pytest.raises(AttributeError, match="immutable"):
        srl.Mixture(policy, policy).weight = 1
    with pytest.warns(UserWarning, match="deterministic") as caught:
        actions = [policy.predict(0, deterministic=True, rng=seed)[0] for seed in range(300)]
    assert len(caught) == 1
    assert_mean(actions, 0.6)
    assert randomised(policy, 0).fingerprint != policy.fingerprint


@pytest.mark.parametrize(
    "name",
    [
        "fitted_on",
        "env_recipe",
        "memory",
        "needs_masks",
        "deterministic",
        "action_labels",
        "traits",
    ],
)
def test_traits_and_provenance_cannot_be_set(name):
    with pytest.raises(AttributeError):
        setattr(srl.TabularPolicy.from_probs([[0.4, 0.6]]), name, None)


def test_a_copy_takes_other_provenance_under_the_same_fingerprint():
    first, second = (np.full((1, 3), number, np.uint64) for number in (1, 2))
    policy = srl.TabularPolicy.from_probs([[0.4, 0.6]]).fitted((first,))
    copy = policy.with_provenance(fitted_on=(second,)).with_provenance(env_recipe={"id": SIMPLE})
    assert [block[0, 0] for block in copy.fitted_on] == [2]
    assert (copy.env_recipe, copy.fingerprint) == ({"id": SIMPLE}, policy.fingerprint)
    assert (policy.env_recipe, [block[0, 0] for block in policy.fitted_on]) == (None, [1])
    derived = policy.derived_from(copy)
    assert (derived.env_recipe, len(derived.fitted_on)) == ({"id": SIMPLE}, 2)


def test_a_mixture_is_open_ended_only_if_both_sides_are():
    two = spaces.Discrete(2)
    declared = srl.TabularPolicy(two, two)
    open_ended = srl.TabularPolicy(two, two, open_ended=True)
    assert srl.Mixture(open_ended, open_ended).traits.is_open_ended
    assert not srl.Mixture(open_ended, declared).traits.is_open_ended


def test_bad_input_is_refused_with_its_cause():
    policy = srl.baseline_policy(SIMPLE)
    for observations, actions in (([-1, 0], [0, 0]), ([0, 0], [0, 4]), ([0.5, 0], [0, 0])):
        with pytest.raises(ValueError, match="outside the policy's space"):
            policy.log_prob(observations, actions)
    with pytest.raises(ValueError, match="sum to 1"):
        srl.TabularPolicy.from_probs([[0.5, 0.6]])
    with pytest.raises(ValueError, match="numbered from 0"):
        srl.LinearPolicy(BOX, spaces.Discrete(2, start=1))
    with pytest.raises(ValueError, match="does not fit"):
        srl.collect(gym.make("CartPole-v1"), policy, 5)
    with pytest.raises(ValueError, match="NaN"):
        srl.baseline_policy("CartPole-v1").act(np.full(4, np.nan))
