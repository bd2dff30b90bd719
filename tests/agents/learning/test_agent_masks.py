"""Agents keep to an env's action masks, whatever they start from."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy

import safe_rl as srl
from helpers import AnySpaces

PAY = [0.0, 0.5, 1.0]
STATES = np.arange(3)
MASKS = ~np.eye(3, dtype=bool)


class Shop(gym.Env):
    """The observation names the action that is forbidden. The best return is 5/6."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(3)
    return_spec = srl.ReturnSpec(1, (0, 1))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sold_out = int(self.np_random.integers(3))
        return self.sold_out, {}

    def action_masks(self):
        return MASKS[self.sold_out]

    def step(self, action):
        assert action != self.sold_out
        return self.sold_out, PAY[action], True, False, {}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def value(policy):
    chances = [np.exp(policy.log_prob(STATES, [a] * 3, action_masks=MASKS)) for a in range(3)]
    return float(np.mean(np.array(chances).T @ PAY))


@pytest.mark.parametrize(
    ("start", "env"),
    [
        (lambda: "MlpPolicy", Shop),
        (lambda: PPO("MlpPolicy", Shop(), seed=0), make_vec_env(Shop, 32)),
        (
            lambda: MaskablePPO("MlpPolicy", Shop(), seed=0),
            gym.vector.SyncVectorEnv([Shop] * 32, autoreset_mode="SameStep"),
        ),
    ],
    ids=["new", "PPO", "MaskablePPO"],
)
def test_safe_ppo_learns_within_the_masks(start, env):
    srl.SafePPO(start(), env, seed=0).learn(2500).save("agent")
    agent = srl.SafePPO.load("agent", env=env).learn(1)
    assert value(agent.policy) > 0.7  # uniform choices give 0.5
    states = STATES.repeat(100)
    assert (agent.predict(states, action_masks=MASKS[states])[0] != states).all()

    agent.to_sb3().save("plain")
    model = MaskablePPO.load("plain")
    assert evaluate_policy(model, make_vec_env(Shop, seed=0), 200)[0] > 0.62
    assert srl.from_sb3("plain").fingerprint == agent.policy.fingerprint
    with pytest.raises(ValueError, match="action_masks"):
        model.predict(0)


@pytest.mark.parametrize(
    ("start", "search"),
    [
        (lambda: "baseline", "gradient"),
        (lambda: "TabularPolicy", "cma"),
        (lambda: "MlpPolicy", "gradient"),
        (lambda: PPO("MlpPolicy", Shop(), seed=0), "gradient"),
        (lambda: srl.TabularPolicy.from_probs([[0.5, 0.3, 0.2]] * 3), "gradient"),
    ],
)
def test_daedalus_learns_within_the_masks(start, search):
    agent = srl.Daedalus(start(), Shop, 0.2, search=search, episodes_per_iteration=300, seed=0)
    first = value(agent.policy)
    assert value(agent.learn(total_episodes=900).policy) > first + 0.05


@pytest.mark.parametrize("actions", [spaces.MultiBinary(2), spaces.MultiDiscrete([2, 2])])
def test_a_network_that_gains_masks_keeps_its_other_probabilities(actions):
    model = PPO("MlpPolicy", AnySpaces(spaces.Discrete(3), actions), seed=0)
    with torch.no_grad():
        model.policy.action_net.weight *= 200
    plain = srl.from_sb3(model)
    expected = srl.policies.masked(plain)
    masks = np.array([[1, 1, 1, 1], [0, 1, 1, 1], [1, 1, 1, 0]], dtype=bool)
    taken = [[0, 1], [1, 0], [1, 0]]
    found = srl.from_sb3(expected.to_sb3()).log_prob(STATES, taken, action_masks=masks)
    assert found == pytest.approx(expected.log_prob(STATES, taken, action_masks=masks), abs=1e-6)


@pytest.mark.parametrize("kind", [EvalCallback, MaskableEvalCallback])
def test_an_evaluation_callback_keeps_to_its_envs_masks(kind):
    options = {"n_eval_episodes": 50, "eval_freq": 20, "deterministic": False, "verbose": 0}
    callback = kind(make_vec_env(Shop, 2), best_model_save_path="best", **options)
    srl.SafePPO("MlpPolicy", Shop, seed=0).learn(1, callback)
    assert 0.25 < callback.last_mean_reward < 0.75  # Shop itself fails at a forbidden action
    assert srl.load_policy("best/best_model.zip").needs_masks


def test_improve_takes_a_step_of_ppo_within_a_logs_masks():
    start = srl.from_sb3(PPO("MlpPolicy", Shop(), seed=0))
    data = srl.collect(Shop, srl.policies.masked(start), 2000, seed=0)
    assert value(srl.improve(start, data, 0.4, search="sb3").policy) > 0.52


def test_what_cannot_keep_to_masks_is_named():
    class Mine(ActorCriticPolicy):
        pass

    with pytest.raises(ValueError, match="MaskableActorCriticPolicy"):
        srl.SafePPO(Mine, Shop)
    agent = srl.SafePPO("MlpPolicy", lambda: AnySpaces(Shop.observation_space, Shop.action_space))
    agent.set_env(Shop)
    with pytest.raises(ValueError, match="trained without them"):
        agent.learn(1)
