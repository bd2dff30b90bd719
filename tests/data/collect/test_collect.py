import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import safe_rl as srl
from helpers import SIMPLE, AnySpaces, assert_mean, baseline_log


class Countdown(gym.Env):
    """Counts steps in one reused buffer, and ends at random. The return is the length."""

    observation_space, action_space = gym.spaces.Box(0, 1e6, (1,)), gym.spaces.Discrete(2)

    def __init__(self, ending=0.2):
        self.buffer, self.ending = np.zeros(1, np.float32), ending

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.buffer[:] = 0
        return self.buffer, {}

    def step(self, action):
        self.buffer += 1
        return self.buffer, 1.0, bool(self.np_random.random() < self.ending), False, {}


def vec_env(factories):
    from stable_baselines3.common.vec_env import DummyVecEnv

    return DummyVecEnv(factories)


KINDS = {
    "env": lambda make: make(),
    "factory": lambda make: make,
    "VecEnv": lambda make: vec_env([make] * 64),
    **{
        mode.name: lambda make, mode=mode: gym.vector.SyncVectorEnv(
            [make] * 64, copy=False, autoreset_mode=mode
        )
        for mode in AutoresetMode
    },
}


@pytest.mark.parametrize("kind", KINDS)
def test_episodes_are_whole_unbiased_and_cut_at_the_horizon(kind):
    policy, spec = srl.baseline_policy(Countdown()), srl.ReturnSpec(12, (0, 1))
    logs = [srl.collect(KINDS[kind](Countdown), policy, 100, seed=s, spec=spec) for s in range(12)]
    data = sum(logs[1:], logs[0])
    assert len(data) == 1200
    np.testing.assert_array_equal(data.observations[:, 0], data.steps)
    np.testing.assert_array_equal(data.returns, data.lengths)
    assert data.terminated[data.lengths < 12].all()
    assert (data.terminated | data.truncated).all()
    assert_mean(data.returns, (1 - 0.8**12) / 0.2)
    endless = srl.collect(KINDS[kind](lambda: Countdown(0)), policy, 70, seed=0, spec=spec)
    assert list(endless.returns) == [12] * 70


def test_the_policy_cannot_guess_the_envs_coin():
    class Guess(Countdown):
        def step(self, action):
            return self.buffer, float(action == (self.np_random.random() >= 0.5)), True, False, {}

    policy, spec = srl.baseline_policy(Guess()), srl.ReturnSpec(1, (0, 1))
    assert_mean(srl.collect(Guess(), policy, 500, seed=0, spec=spec).returns, 0.5)


def test_one_seed_gives_one_result_on_any_number_of_workers():
    policy = srl.baseline_policy("CartPole-v1")
    serial, parallel = (
        srl.collect("CartPole-v1", policy, 100, seed=np.int64(5), n_envs=2, n_jobs=n)
        for n in (1, 2)
    )
    np.testing.assert_array_equal(serial.observations, parallel.observations)
    assert len({row.tobytes() for row in serial.observations[serial.offsets[:-1]]}) == 100


def test_changes_made_to_an_env_object_are_kept():
    env = gym.make("CartPole-v1")
    env.unwrapped.theta_threshold_radians = 0
    assert set(srl.collect(env, srl.baseline_policy(env), 30, seed=0).returns) == {1}


def test_subprocess_vector_envs():
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import SubprocVecEnv

    policy = srl.baseline_policy("CartPole-v1")
    forked = make_vec_env(
        "CartPole-v1", 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}
    )
    for env in (gym.make_vec("CartPole-v1", 2, "async"), forked):
        assert_mean(srl.collect(env, policy, 60, seed=0).returns, 22.2)
        env.close()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda r: np.nan), "reward is NaN"),
        (gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda r: 2), "2 is outside"),
        (gym.wrappers.NormalizeObservation(gym.make("CartPole-v1")), "depend on earlier"),
        ("CartPol-v1", "check the id"),
        (3, "pass a Gymnasium env"),
    ],
)
def test_bad_envs(env, message):
    with pytest.raises(ValueError, match=message):
        srl.collect(env, srl.baseline_policy("CartPole-v1"), 3, spec=srl.ReturnSpec(500, (0, 1)))


def test_logged_probabilities_are_the_policys():
    data, policy = baseline_log(50), srl.baseline_policy(SIMPLE)
    np.testing.assert_allclose(
        np.exp(data.log_probs), policy.probs[data.observations, data.actions]
    )
    np.testing.assert_allclose(np.exp(data.all_log_probs), policy.probs[data.observations])


def test_a_time_limit_short_of_the_horizon_is_stated():
    policy, spec = srl.baseline_policy("MountainCar-v0"), srl.ReturnSpec(1000, (-1, 0))
    data = srl.collect("MountainCar-v0", policy, 2, seed=0, spec=spec)
    assert "time limit" in srl.hcope(policy, data).notes[-1]


def test_a_log_of_many_actions_keeps_only_the_one_taken():
    env = AnySpaces(gym.spaces.Discrete(2), gym.spaces.Discrete(10_000))
    policy = srl.baseline_policy(env)
    tracemalloc.start()
    data = srl.collect(lambda: AnySpaces(env.observation_space, env.action_space), policy, 200)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(data.log_probs, -np.log(10_000))
    assert peak < len(data.rewards) * 10_000 * 8 / 4
