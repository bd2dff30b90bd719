"""Envs that have no time limit, and the warning about long episodes."""

import warnings
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import SimpleMultiObsEnv

import safe_rl as srl
from safe_rl.agents.learning import long_episodes
from safe_rl.data.collect import open_ended


class Corridor(gym.Env):
    """An env that truncates itself after `length` steps, or never. Action 1 earns 1."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, length=8, width=1):
        self.length = length
        self.observation_space = gym.spaces.Box(0, 1, (width,))
        self.observation = np.zeros(width, dtype=np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observation, {}

    def step(self, action):
        self.steps += 1
        return self.observation, float(action), False, self.steps == self.length, {}


def safe_ppo(env, **options):
    return srl.SafePPO("MlpPolicy", env, seed=0, n_steps=64, **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: safe_ppo(Corridor),
        lambda: safe_ppo(Corridor()),
        lambda: safe_ppo(make_vec_env(Corridor, 2)),
        lambda: srl.Daedalus("LinearPolicy", Corridor, "initial", margin=1, spec="auto", seed=0),
    ],
)
def test_an_env_that_truncates_itself_is_learnt_and_the_verdict_says_what_is_summed(make):
    agent = make()
    assert agent.spec.horizon == open_ended.HORIZON  # before any episode
    agent.learn(total_episodes=300)
    assert agent.spec.horizon == open_ended.HORIZON
    assert agent.history[-1].mean_return > agent.history[0].mean_return + 0.5
    passed = next(record.decision for record in agent.history if record.decision.passed)
    assert open_ended.WHOLE_EPISODES in passed.bound.notes
    assert open_ended.WHOLE_EPISODES in agent.certify(10).notes


def test_the_dict_env_of_sb3s_examples_needs_no_wrapper():
    agent = srl.SafePPO("MultiInputPolicy", SimpleMultiObsEnv(random_start=False), seed=0)
    assert agent.learn(1).num_episodes > 0


def test_a_time_limit_gives_the_same_returns_and_decisions():
    limited = safe_ppo(lambda: gym.wrappers.TimeLimit(Corridor(), 8)).learn(600)
    free = safe_ppo(Corridor).learn(600)
    assert free.policy.fingerprint == limited.policy.fingerprint


@pytest.mark.parametrize(
    ("constant", "env", "options", "message"),
    [
        ("HORIZON", Corridor(None), {}, "after 299 steps.*TimeLimit$"),
        ("MOST_UNFINISHED_STEPS", lambda: Corridor(None), {}, "after 13 steps.*n_envs"),
        (None, lambda: Corridor(None, 1000), {"max_test_bytes": 10**6}, "after 84.*max_test_bytes"),
    ],
)
def test_an_env_that_never_ends_is_an_error(constant, env, options, message, monkeypatch):
    if constant:
        monkeypatch.setattr(open_ended, constant, 300)
    agent = safe_ppo(env, probe=False, **options)
    with pytest.raises(ValueError, match=f"no time limit.*{message}"):
        agent.learn(1)


def test_a_loaded_agent_goes_on_exactly_and_keeps_no_episode_from_before_an_endless_one(
    tmp_path, monkeypatch
):
    class StopsEnding(Corridor):
        resets = 0

        def reset(self, **options):
            self.resets += 1
            self.length = 8 if self.resets < 4 else None
            return super().reset(**options)

    monkeypatch.setattr(open_ended, "HORIZON", 300)
    agent = safe_ppo(Corridor, probe=False).learn(1)
    agent.save(tmp_path / "agent")
    loaded = srl.SafePPO.load(tmp_path / "agent", StopsEnding())
    with pytest.raises(ValueError, match="has not ended"):
        loaded.learn(1)
    assert loaded.num_episodes == agent.num_episodes
    loaded.set_env(Corridor)
    assert loaded.learn(1).policy.fingerprint == agent.learn(1).policy.fingerprint


def warnings_of(agent, **length):
    with warnings.catch_warnings(record=True, action="always") as caught:
        agent.learn(**length)
    return [str(each.message) for each in caught if "SafeLearner" in str(each.message)]


def test_half_cheetah_is_told_of_safe_learner_early_and_once(tmp_path):
    agent = safe_ppo("HalfCheetah-v5", episodes_per_iteration=5, n_epochs=1, probe=False)
    (warning,) = warnings_of(agent, total_episodes=10)
    assert "about 1,000 steps" in warning
    assert warning in agent.summary()
    agent.save(tmp_path / "agent")
    assert not warnings_of(agent, total_episodes=5)
    assert not warnings_of(srl.SafePPO.load(tmp_path / "agent", "HalfCheetah-v5"), total_episodes=5)


@pytest.mark.parametrize(("length", "count"), [(500, 0), (700, 1)])
def test_daedalus_warns_only_of_long_episodes(length, count):
    agent = srl.Daedalus(
        "LinearPolicy", Corridor(length), spec="auto", episodes_per_iteration=5, probe=False, seed=0
    )
    assert len(warnings_of(agent, total_episodes=15)) == count


def advice_after(lengths, means, rewards=(0.5, 1.0)):
    """Return the advice after iterations of 50 episodes, of these lengths and mean returns."""
    history = [
        SimpleNamespace(episodes=50 * (i + 1), timesteps=50 * sum(lengths[: i + 1]), mean_return=m)
        for i, m in enumerate(means)
    ]
    train = SimpleNamespace(
        rewards=np.array(rewards),
        returns=np.array([700, 1000]),
        lengths=np.array([700, 1000]),
        truncated=np.array([False, True]),
        spec=SimpleNamespace(horizon=1000),
    )
    return long_episodes.advice(SimpleNamespace(history=history, train=train))


def test_episodes_that_become_long_count_only_once_the_return_creeps():
    lengths = [100, *[1000] * 5]
    creeping = [0, 100, 101, 102, 103, 104]
    assert advice_after(lengths, creeping)
    assert not advice_after(lengths[:-1], creeping[:-1])
    assert not advice_after(lengths, [0, 100, 120, 140, 160, 180])
    assert not advice_after(lengths, creeping, rewards=[1.0] * 999 + [0.0])  # it has learnt to last
