"""Envs that raise, or that give numbers too large to work with."""

import functools

import gymnasium as gym
import numpy as np
import pytest

import safe_rl as srl
from safe_rl.data.collect.rollout import draw, run_block
from safe_rl.data.collect.source import Source
from safe_rl.data.signals import InfoKeys

EVEN = srl.TabularPolicy.from_probs([[0.5, 0.5]])
SPEC = srl.ReturnSpec(50, (0, 1))


class Crash(RuntimeError):
    pass


class Fragile(gym.Env):
    """Episodes of random length. A step crashes with chance `risk`, which changes no other draw."""

    observation_space = gym.spaces.Discrete(1)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, risk, finished=None, in_reset=False):
        self.risk = risk
        self.finished = [] if finished is None else finished
        self.in_reset = in_reset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.np_random.random() < self.risk and self.in_reset:
            raise Crash("no licence")
        return 0, {"shift": int(self.np_random.integers(3))}

    def step(self, action):
        crash, end, reward = self.np_random.random(3)
        if crash < self.risk and not self.in_reset:
            raise Crash("no licence")
        if end < 0.4:
            self.finished.append(reward)
        return 0, reward, end < 0.4, False, {"cost": 2 * reward}


def play(env, n_envs, n_jobs=1, **options):
    source = Source(env, n_envs=n_envs, probe=False)
    source.wanted = InfoKeys(["cost"], ["shift"])
    return draw(source, EVEN, 1000, 0, SPEC, n_jobs, **options)


@pytest.mark.parametrize("in_reset", [False, True])
@pytest.mark.parametrize("n_envs", [1, 4, 16])
def test_every_finished_episode_is_handed_over_as_it_was_played(n_envs, in_reset):
    finished = []
    saved = []
    with pytest.raises(Crash, match="no licence"):
        play(lambda: Fragile(0.005, finished, in_reset), n_envs, on_failure=saved.append)
    (data,) = saved
    assert sorted(data.rewards[data.offsets[1:] - 1]) == sorted(finished)
    whole = play(lambda: Fragile(0), n_envs)
    same = whole[np.isin(whole.identities[:, 0], data.identities[:, 0])]
    np.testing.assert_array_equal(data.rewards, same.rewards)
    np.testing.assert_array_equal(data.actions, same.actions)
    np.testing.assert_array_equal(data.columns["shift"], same.columns["shift"])
    np.testing.assert_array_equal(data.signals["cost"], 2 * data.rewards)


def test_a_vector_env_hands_over_its_finished_episodes():
    saved = []
    env = gym.vector.SyncVectorEnv([functools.partial(Fragile, 0.005)] * 3)
    with pytest.raises(Crash):
        play(env, None, on_failure=saved.append)
    assert len(saved[0]) > 3
    assert saved[0].terminated.all()


def test_one_block_hands_over_its_finished_episodes():
    finished = []
    saved = []
    source = Source(lambda: Fragile(0.02, finished), probe=False)
    with pytest.raises(Crash):
        run_block(source, EVEN, 0, SPEC, range(256), on_failure=saved.append)
    assert len(saved[0]) == len(finished)


def test_nothing_is_handed_over_if_nothing_finished_or_the_error_is_ours():
    saved = []
    with pytest.raises(Crash):
        play(lambda: Fragile(1), 4, on_failure=saved.append)
    source = Source(lambda: Fragile(0), probe=False)
    with pytest.raises(ValueError, match="outside the declared range"):
        draw(source, EVEN, 100, 0, srl.ReturnSpec(50, (0, 0.5)), 1, on_failure=saved.append)
    assert saved == []


@pytest.mark.parametrize(("reward", "cost"), [(-1e300, 0.0), (0.0, 1e300)])
def test_a_number_too_large_to_work_with_is_named(reward, cost):
    class Huge(Fragile):
        def step(self, action):
            return 0, reward, True, False, {"cost": cost}

    env = gym.wrappers.TimeLimit(Huge(0), 1)
    with pytest.raises(ValueError, match=r"1e\+300, past the limit"):
        srl.collect(env, EVEN, 10, spec="auto", signals=["cost"])
