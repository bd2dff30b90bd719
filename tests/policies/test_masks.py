import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import safe_rl as srl
from helpers import assert_mean
from safe_rl.policies import masked
from safe_rl.policies.mixture import towards
from safe_rl.policies.searchable import searchable

STATES, COIN = spaces.Discrete(2), srl.ReturnSpec(1, (0, 1))
CHOICES = [spaces.Discrete(3), spaces.MultiDiscrete([2, 3])]


class Stock(gym.Env):
    """The last option pays best, and is sold out at random. Choosing it then is an error."""

    observation_space, return_spec = STATES, COIN

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stocked = self.np_random.random() < 0.7
        return int(self.np_random.integers(2)), {}

    def action_masks(self):
        return np.append(np.ones(4 if self.action_space.shape else 2, bool), self.stocked)

    def step(self, action):
        option = np.ravel(action)[-1]
        assert self.stocked or option < 2
        return 0, [0.0, 0.2, 1.0][option], True, False, {}


def assert_keeps_to_masks_and_learnt(policy, path):
    policy.save(path / "policy")
    policy = srl.load_policy(path / "policy")
    data = srl.collect(Stock(policy.action_space), policy, 300, seed=9)
    assert data.returns.mean() > 0.4  # the uniform policy is worth 0.31
    with pytest.raises(ValueError, match="action_masks"):
        policy.act(0)


def stock_log(space):
    return srl.collect(Stock(space), masked(srl.LinearPolicy(STATES, space)), 800, seed=0)


@pytest.mark.parametrize("space", CHOICES, ids=str)
@pytest.mark.parametrize("search", ["gradient", "cma"])
def test_a_policy_built_by_name_keeps_to_the_logs_masks(search, space, tmp_path):
    data = stock_log(space)
    table = srl.Episodes.from_steps(
        episode=np.arange(len(data)),
        obs=data.observations,
        action=data.actions,
        reward=data.rewards,
        action_log_prob=data.log_probs,
        action_masks=data.masks,
        spec=COIN,
    )
    for log in (data, table):
        policy = srl.improve("LinearPolicy", log, 0.31, search=search).policy
        assert_keeps_to_masks_and_learnt(policy, tmp_path)


def test_a_given_start_keeps_to_the_logs_masks(tmp_path):
    space = spaces.Discrete(3)
    policy = srl.improve(srl.LinearPolicy(STATES, space), stock_log(space), 0.31).policy
    assert_keeps_to_masks_and_learnt(policy, tmp_path)


@pytest.mark.parametrize("space", [*CHOICES, spaces.MultiBinary(2)], ids=str)
def test_any_start_is_searched_within_the_masks(space):
    rng, plain = np.random.default_rng(0), srl.MlpPolicy(STATES, space)
    other = plain.moved(rng.normal(size=plain.n_parameters))
    states = np.zeros(3000, int)
    width = plain.layers[-1].shape[1]
    masks = np.tile(np.arange(width) < width - 1, (3000, 1))
    last = 1 if isinstance(space, spaces.MultiBinary) else 2
    for start in (other, srl.Mixture(masked(plain), other), searchable(srl.Mixture(plain, other))):
        policy = searchable(start, masked=True)
        near = policy.moved(rng.normal(0, 0.03, policy.n_parameters))
        step = policy.act(states, rng=0, action_masks=masks)
        assert (
            near.act(states, rng=0, action_masks=masks).action.reshape(3000, -1)[:, -1].max() < last
        )
        scored = near.log_prob(states, step.action, action_masks=masks)
        assert_mean(np.exp(scored - step.log_prob), 1)


def test_masks_are_not_stacked_up_by_promotions():
    rng, policy = np.random.default_rng(0), srl.LinearPolicy(STATES, CHOICES[0])
    for _ in range(30):
        start = searchable(policy, masked=True)
        policy = towards(start, start.moved(rng.normal(size=start.n_parameters)), 0.4)
    assert str(policy.to_state()).count("'Masked'") <= 8


def test_masking_renormalises_and_never_gets_stuck():
    policy = masked(srl.TabularPolicy.from_probs([[0.1, 0.3, 0.6], [0, 0, 1]]))
    masks = [[True, True, False]] * 2
    assert np.exp(policy.log_prob([0, 1], [1, 1], action_masks=masks)) == pytest.approx([0.75, 0.5])
    assert masked(policy) is policy
    with pytest.raises(ValueError, match="allows no action"):
        policy.act(0, action_masks=[False] * 3)
    with pytest.raises(ValueError, match="pass 3 flags"):
        policy.act(0, action_masks=[True] * 2)
    with pytest.raises(ValueError, match="discrete actions"):
        masked(srl.baseline_policy("Pendulum-v1"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("space", CHOICES, ids=str)
def test_a_policy_without_masks_acts_as_tested_and_says_so(space):
    plain, states = srl.LinearPolicy(STATES, space), np.zeros(50, int)
    masks = np.ones((50, plain.layers[0].shape[1]), bool)
    expected = plain.predict(states, action_masks=masks, rng=0)[0]
    masks[:, -1] = False
    with pytest.warns(UserWarning, match="forbids"):
        np.testing.assert_array_equal(plain.predict(states, action_masks=masks, rng=0)[0], expected)
    with pytest.warns(UserWarning, match="forbids"):
        srl.Mixture(masked(plain), plain).act(states, action_masks=masks, rng=0)
    masked(plain).act(states, action_masks=masks, rng=0)
