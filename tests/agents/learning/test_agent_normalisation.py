"""Agents under SB3's VecNormalize: on every route, the certified policy is what runs."""

import pickletools
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import CallbackList, EvalCallback, EveryNTimesteps
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization

import safe_rl as srl

pytestmark = pytest.mark.filterwarnings("ignore:deterministic=True", "ignore:Training and eval env")
LEVELS = np.linspace(300, 900, 200, dtype=np.float32)[:, None]


class Tank(gym.Env):
    """Action 1 pays while the level, which lies far beyond VecNormalize's ±10, is low."""

    observation_space = spaces.Box(300, 900, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = self.np_random.uniform(300, 900, 1).astype(np.float32)
        return self.level, {}

    def step(self, action):
        return self.level, float(action == (self.level[0] < 600)), False, False, {}


def tanks(copies=4, keyed=False):
    def make():
        env = gym.wrappers.TimeLimit(Tank(), 2)
        space = spaces.Dict({"level": Tank.observation_space})
        keyed_env = gym.wrappers.TransformObservation(env, lambda x: {"level": x}, space)
        return keyed_env if keyed else env

    return make_vec_env(make, copies, seed=0)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_runs_the_certified_policy(agent, env, levels=LEVELS):
    certified = agent.policy.predict(levels, rng=0)[0]
    assert 0 < certified.mean() < 1
    assert agent.predict(env.normalize_obs(levels), rng=0)[0].tolist() == certified.tolist()


def trained_model(keyed=False):
    """A PPO whose actions depend strongly on the level, under statistics that clip it."""
    env = VecNormalize(tanks(keyed=keyed), clip_obs=1.0)
    name = "MultiInputPolicy" if keyed else "MlpPolicy"
    model = PPO(name, env, n_steps=256, n_epochs=2, seed=0).learn(1024)
    with torch.no_grad():
        model.policy.action_net.weight *= 10
    return model


def test_every_route_of_the_usual_recipe():
    env = VecNormalize(tanks())
    nested = EvalCallback(VecNormalize(tanks()), n_eval_episodes=150, eval_freq=1, verbose=0)
    raw = EvalCallback(tanks(), n_eval_episodes=150, eval_freq=1, verbose=0)
    agent = srl.SafePPO("MlpPolicy", env, margin="20%", seed=0).learn(4000)
    agent.learn(1, [EveryNTimesteps(4400, CallbackList([nested, raw]))])
    assert agent.get_vec_normalize_env() is env
    assert min(nested.last_mean_reward, raw.last_mean_reward) > 1.35  # chance gives 1
    assert evaluate_policy(agent, env, 150)[0] > 1.35
    assert evaluate_policy(agent.to_sb3(), env, 150)[0] > 1.35

    synced = VecNormalize(tanks())
    sync_envs_normalization(env, synced)
    synced.reset()  # it was left training
    assert_runs_the_certified_policy(agent, synced)

    agent.save("agent")
    env.save("statistics.pkl")
    names = [argument for _, argument, _ in pickletools.genops(Path("statistics.pkl").read_bytes())]
    assert not any("safe_rl" in str(name) for name in names)
    restored = VecNormalize.load("statistics.pkl", tanks())
    assert_runs_the_certified_policy(srl.SafePPO.load("agent"), restored)
    for other in (env, restored, VecNormalize(tanks())):
        assert_runs_the_certified_policy(srl.SafePPO.load("agent", env=other).learn(1), other)
    assert srl.SafePPO.load("agent", env=lambda: VecNormalize(tanks())).learn(1).history
    assert srl.SafePPO("agent.zip", VecNormalize(tanks())).learn(1).history


@pytest.mark.parametrize("keyed", [False, True])
def test_a_trained_model_keeps_its_statistics(keyed):
    model = trained_model(keyed)
    env = model.get_env()
    levels = {"level": LEVELS} if keyed else LEVELS
    fingerprint = srl.from_sb3(model).fingerprint
    evaluator = EvalCallback(VecNormalize(tanks(keyed=keyed)), eval_freq=100, verbose=0)
    agent = srl.SafePPO(model, env, seed=0).learn(1500, evaluator)
    evaluate_policy(agent, env, 20)
    assert srl.from_sb3(model).fingerprint == fingerprint

    agent.save("agent")
    env.save("statistics.pkl")
    restored = VecNormalize.load("statistics.pkl", tanks(keyed=keyed))
    for other in (env, evaluator.eval_env, restored):
        assert_runs_the_certified_policy(agent, other, levels)
        assert_runs_the_certified_policy(srl.SafePPO.load("agent"), other, levels)

    fresh = VecNormalize(tanks(keyed=keyed))
    assert_runs_the_certified_policy(srl.SafePPO.load("agent", env=fresh), fresh, levels)
    agent.set_env(tanks(keyed=keyed))
    assert (
        agent.predict(levels, rng=0)[0].tolist() == agent.policy.predict(levels, rng=0)[0].tolist()
    )


def test_a_new_network_leaves_another_models_statistics_as_they_are():
    env = trained_model().get_env()
    before = env.normalize_obs(LEVELS)
    agent = srl.SafePPO("MlpPolicy", env, seed=0).learn(2000)
    np.testing.assert_array_equal(env.normalize_obs(LEVELS), before)
    assert_runs_the_certified_policy(agent, env)


def test_a_policy_that_is_no_network_gets_raw_observations():
    env = VecNormalize(tanks())
    agent = srl.Daedalus("LinearPolicy", env, 0.5, spec="auto", seed=0).learn(total_episodes=400)
    np.testing.assert_array_equal(env.normalize_obs(LEVELS), LEVELS)
    assert_runs_the_certified_policy(agent, env)


def test_a_model_that_has_lost_its_statistics_is_still_refused():
    model = trained_model()
    with pytest.raises(ValueError, match="no statistics"):
        srl.SafePPO(srl.from_sb3(model, vec_normalize=False), model.get_env())
