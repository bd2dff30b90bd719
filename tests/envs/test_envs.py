import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import safe_rl as srl
from helpers import CAR, GRID, MARKETING, SIMPLE, assert_mean, baseline_log
from safe_rl.envs import exact_value, gridworld_policy
from safe_rl.envs.marketing import DigitalMarketing, expected_clicks

ALL = [GRID, SIMPLE, CAR, MARKETING]


@pytest.mark.parametrize("env_id", ALL)
def test_checkers_and_rendering(env_id):
    from stable_baselines3.common.env_checker import check_env as check_sb3

    check_env(gym.make(env_id).unwrapped)
    check_sb3(gym.make(env_id))
    env = gym.make(env_id, render_mode="rgb_array")
    env.reset(seed=0)
    before = env.render()
    env.step(1)
    assert (env.render() != before).any()


@pytest.mark.parametrize("env_id", ALL)
def test_a_vector_of_one_follows_the_plain_env(env_id):
    env, vector = gym.make(env_id), gym.make_vec(env_id, 1)
    np.testing.assert_array_equal(env.reset(seed=3)[0], vector.reset(seed=3)[0][0])
    for action in np.random.default_rng(0).integers(env.action_space.n, size=200):
        plain, batch = env.step(action), vector.step([action])
        for ours, theirs in zip(plain[:4], batch[:4], strict=True):
            np.testing.assert_allclose(ours, theirs[0], atol=1e-6)
        if plain[2] or plain[3]:
            break
    assert [part[0] for part in vector.step([0])[1:4]] == [0, False, False]


def test_gridworld_values_match_the_thesis_and_sampling():
    values = [exact_value(GRID, gridworld_policy(number)) for number in range(1, 6)]
    assert values[:2] == pytest.approx([-72.4127, -2.2], abs=1e-3)
    assert (values[3] + 1000) / 1109 == pytest.approx(0.97, abs=0.005)
    assert values == sorted(values)
    assert gridworld_policy(3).probs[13, [1, 3]] == pytest.approx([0.340, 0.463])
    assert exact_value(SIMPLE, srl.baseline_policy(SIMPLE)) == pytest.approx(-9.12, abs=1e-4)
    assert_mean(baseline_log(5000, env=GRID).returns, values[0])
    spec = srl.ReturnSpec(20, (-10, 10), gamma=0.9)
    policy = gridworld_policy(2)
    assert_mean(
        srl.collect(GRID, policy, 5000, seed=0, spec=spec).returns,
        exact_value(GRID, policy, spec=spec),
    )


def test_mountain_car_holds_gymnasiums_dynamics_for_twenty_steps():
    ours, theirs = gym.make(CAR).unwrapped, gym.make("MountainCar-v0").unwrapped
    ours.reset(seed=0)
    for action in [0, 0, 2, 1]:
        theirs.state = ours.state.copy()
        expected = [theirs.step(action)[0] for _ in range(20)][-1]
        np.testing.assert_allclose(ours.step(action)[0], expected, atol=1e-6)
    assert baseline_log(20_000, env=CAR).returns.mean() == pytest.approx(-28.5, abs=0.5)


def test_marketing_is_calibrated_and_rewards_foresight():
    env = DigitalMarketing()
    policies = [env.targeting(0, 0), env.baseline_policy(), env.reference_policy()]
    rates = [expected_clicks(policy, 40_000) / 10 for policy in policies]
    assert rates == pytest.approx([0.0027, 0.00432, 0.00496], rel=0.02)
    assert_mean(baseline_log(50_000, env=MARKETING).returns, 10 * rates[1])
    # An offer draws more clicks now exactly where 1.5·exp(3·taste) > 1.
    myopic, patient = env.targeting(3000, 1000 * np.log(1.5)), env.targeting(3000, -200)
    assert expected_clicks(patient, 40_000) > 1.01 * expected_clicks(myopic, 40_000)


@pytest.mark.parametrize(
    "env_id",
    [
        *("CartPole-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Pendulum-v1"),
        *("FrozenLake-v1", "Blackjack-v1", "CliffWalking-v1", "Taxi-v4"),
    ],
)
def test_gymnasium_envs_stay_within_their_specs(env_id):
    data = baseline_log(4, env=env_id)
    assert data.spec.low <= data.returns.min() <= data.returns.max() <= data.spec.high


def test_for_env_reads_limits_and_refuses_the_unknown():
    assert srl.ReturnSpec.for_env("CartPole-v1") == srl.ReturnSpec(500, (1, 1))
    nested = gym.wrappers.TimeLimit(gym.make("CartPole-v1", max_episode_steps=20), 99)
    assert srl.ReturnSpec.for_env(nested).horizon == 20
    assert srl.ReturnSpec.for_env(gym.make(SIMPLE, max_episode_steps=5)).return_range == (-5, 0)
    with pytest.raises(ValueError, match=r"TransformReward.*spec=ReturnSpec"):
        srl.ReturnSpec.for_env(gym.wrappers.TransformReward(gym.make(SIMPLE), abs))


@pytest.mark.parametrize(
    "arguments",
    [
        {"horizon": 0},
        {"gamma": 0},
        {"reward_range": (1, 0)},
        {"reward_range": (0, np.inf)},
        {"return_range": (20, 30)},
    ],
)
def test_bad_specs(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        srl.ReturnSpec(**{"horizon": 10, "reward_range": (0, 1)} | arguments)
