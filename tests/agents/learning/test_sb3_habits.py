"""What scripts for SB3's PPO do with a model. Each habit works, or is refused with the way out."""

import io

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import HParam, configure
from stable_baselines3.common.utils import safe_mean

import safe_rl as srl
from helpers import SIMPLE


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    # Or pygame would catch SIGTERM, and workers that later tests fork could not be ended.
    monkeypatch.setenv("SDL_NO_SIGNAL_HANDLERS", "1")


def new(env="CartPole-v1", **options):
    return srl.SafePPO("MlpPolicy", env, **{"seed": 0, "n_steps": 64, "n_epochs": 2} | options)


def records(agent):
    return [record.to_dict() for record in agent.history]


def test_the_attributes_are_those_of_a_ppo_with_the_same_arguments():
    arguments = {
        "learning_rate": 2e-4,
        "n_steps": 64,
        "batch_size": 32,
        "n_epochs": 2,
        "gamma": 0.9,
        "gae_lambda": 0.8,
        "ent_coef": 0.1,
        "target_kl": None,
        "use_sde": False,
        "seed": 3,
    }
    unusable = {"rollout_buffer_class": None, "rollout_buffer_kwargs": {}, "sde_sample_freq": -1}
    env = make_vec_env("CartPole-v1", 3)
    ours = new(env, clip_range=0.3, **arguments, **unusable)
    theirs = PPO("MlpPolicy", env, clip_range=0.3, **arguments, **unusable)
    for name in (*arguments, "n_envs", "device", "env", "vf_coef", "max_grad_norm"):
        assert getattr(ours, name) == getattr(theirs, name), name
    assert (ours.clip_range(1.0), ours.lr_schedule(0.5)) == (0.3, 2e-4)
    assert new(learning_rate=lambda left: left / 100).learning_rate(0.5) == pytest.approx(0.005)


def test_an_agent_without_ppo_has_the_rest():
    agent = srl.Daedalus("baseline", SIMPLE, seed=0).learn(total_episodes=150)
    assert (agent.device.type, agent.n_envs, len(agent.ep_info_buffer)) == ("cpu", 1, 100)
    assert not hasattr(agent, "gamma")


def test_a_callback_logs_hyperparameters_and_reads_the_latest_episodes():
    class Reads(BaseCallback):
        def _on_training_start(self):
            values = {"rate": self.model.learning_rate, "gamma": self.model.gamma}
            self.logger.record("hparams", HParam(values, {"rollout/ep_len_mean": 0}))

        def _on_step(self):
            self.mean = safe_mean([info["r"] for info in self.model.ep_info_buffer])
            return True

    callback = Reads()
    agent = new(tensorboard_log="board").learn(1, callback)
    assert callback.mean == pytest.approx(agent.history[0].mean_return)
    assert sum(info["l"] for info in agent.ep_info_buffer) == agent.num_timesteps


class Target(gym.Env):
    """Three steps. The last says whether its action was 1, which is also its reward."""

    observation_space = gym.spaces.Discrete(1)
    action_space = gym.spaces.Discrete(2)
    return_spec = srl.ReturnSpec(3, (0, 1))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 3
        return 0, {}

    def step(self, action):
        self.left -= 1
        success = bool(action == 1 and not self.left)
        return 0, float(success), not self.left, False, {"is_success": success}


@pytest.mark.parametrize(
    "make",
    [
        Target,
        lambda: Target,
        lambda: make_vec_env(Target, 3),
        lambda: gym.vector.SyncVectorEnv([Target] * 3),
        lambda: gym.vector.SyncVectorEnv([Target] * 3, autoreset_mode="SameStep"),
    ],
)
def test_the_window_holds_the_latest_returns_and_successes(make):
    agent = new(make(), stats_window_size=7)
    agent.set_logger(configure("log", ["csv"]))
    agent.learn(1)
    returns = [info["r"] for info in agent.ep_info_buffer]
    assert (len(returns), set(returns)) == (7, {0, 1})
    assert list(agent.ep_success_buffer) == returns
    logged = pd.read_csv("log/progress.csv").iloc[0]
    assert logged["rollout/ep_rew_mean"] == pytest.approx(np.mean(returns))
    assert logged["rollout/success_rate"] == pytest.approx(np.mean(returns))


@pytest.mark.parametrize("name", ["state_dict", "load_state_dict", "optimizer", "predict_values"])
def test_a_torch_method_of_the_policy_is_refused_with_the_way_out(name):
    agent = new()
    with pytest.raises(AttributeError, match=rf"to_sb3\(\)\.policy\.{name}"):
        getattr(agent.policy, name)
    assert hasattr(agent.to_sb3().policy, name)


def test_parameters_are_a_copy_that_a_plain_ppo_takes():
    agent = new().learn(700)
    data = srl.collect("CartPole-v1", agent, 3, seed=0)
    parameters = agent.get_parameters()
    plain = PPO("MlpPolicy", "CartPole-v1")
    plain.set_parameters(parameters)
    found = srl.from_sb3(plain).log_prob(data.observations, data.actions)
    assert found == pytest.approx(data.log_probs, abs=1e-5)

    parameters["policy"]["action_net.bias"][0] += 5
    with pytest.raises(ValueError, match=r"untested policy.*to_sb3"):
        agent.set_parameters(parameters)
    found = agent.policy.log_prob(data.observations, data.actions)
    assert found == pytest.approx(data.log_probs, abs=1e-5)

    model = agent.to_sb3()  # the way out
    model.set_parameters(parameters)
    assert srl.SafePPO(model, "CartPole-v1").policy.fingerprint != agent.policy.fingerprint


@pytest.mark.parametrize(
    "changes",
    [
        {"learning_rate": 5e-4, "gamma": 0.9},
        {"custom_objects": {"learning_rate": lambda _: 5e-4, "lr_schedule": None, "gamma": 0.9}},
    ],
)
def test_load_changes_the_learner_for_good(changes):
    new().learn(1).save("agent")
    agent = srl.SafePPO.load("agent", "CartPole-v1", **changes).learn(1)
    assert agent.monitor.learner["train/learning_rate"] == pytest.approx(5e-4)
    agent.save("agent")
    again = srl.SafePPO.load("agent")
    assert (again.lr_schedule(1), again.gamma, again.n_epochs) == (pytest.approx(5e-4), 0.9, 2)


@pytest.mark.parametrize(
    ("changes", "waiting"),
    [({"n_epochs": 2, "seed": 0}, 5), ({"n_epochs": 3}, 0), ({"seed": 1}, 0)],
)
def test_episodes_that_may_have_steered_a_setting_are_not_tested(changes, waiting):
    new().learn(total_episodes=29).save("agent")
    agent = srl.SafePPO.load("agent", **changes)
    assert sum(len(part) for part in agent._progress.pending) == waiting


def test_the_other_arguments_of_save_and_load_change_no_result(capsys):
    agent = new().learn(1)
    agent.save("agent", exclude=["env", "my_notes"], include=["gamma"])
    loaded = srl.SafePPO.load(
        "agent", None, "cpu", print_system_info=True, force_reset=False, stats_window_size=5
    )
    assert "Stable-Baselines3" in capsys.readouterr().out
    assert (loaded.env, loaded.ep_info_buffer.maxlen) == (None, 5)
    loaded.set_env("CartPole-v1", force_reset=False)
    assert records(loaded.learn(1)) == records(agent.learn(1))


def test_set_random_seed_makes_what_follows_repeatable():
    new().learn(1).save("agent")

    def after(seed):
        agent = srl.SafePPO.load("agent", "CartPole-v1")
        agent.set_random_seed(seed)
        actions, _ = agent.predict(np.zeros((40, 4)))
        return actions.tolist(), torch.rand(1).item(), records(agent.learn(1))

    first = after(1)
    assert first == after(1)
    assert all(one != other for one, other in zip(first, after(2), strict=True))


@pytest.mark.parametrize("vectorised", [False, True])
def test_rendering_is_no_change_of_the_env_and_learning_goes_on(vectorised):
    class Renders(BaseCallback):
        def _on_step(self):
            return True

        def _on_rollout_end(self):
            assert self.training_env.render(mode="rgb_array").shape == (400, 600, 3)

    def env():
        if vectorised:
            return make_vec_env("CartPole-v1")
        return gym.make("CartPole-v1", render_mode="rgb_array")

    assert records(new(env()).learn(800, Renders())) == records(new(env()).learn(800))


def test_an_env_with_classes_of_an_extension_can_be_watched():
    assert new("LunarLander-v3").env.num_envs == 1


def saved():
    new().save("agent")
    return "agent"


def plain_zip():
    PPO("MlpPolicy", "CartPole-v1").save("plain")
    return "plain"


@pytest.mark.parametrize(
    ("habit", "message"),
    [
        (lambda: new("Pendulum-v1", use_sde=True), "use_sde.*SafeLearner"),
        (lambda: new(learner_kwargs={"sde_sample_freq": 4}), "sde_sample_freq.*SafeLearner"),
        (lambda: new(rollout_buffer_class=RolloutBuffer), "rollout_buffer_class.*SafeLearner"),
        (lambda: new(stats_window_size=0), "stats_window_size is 0"),
        (lambda: new().save("agent", exclude=["policy"]), r"exclude 'policy'.*policy\.save"),
        (lambda: new().save("agent", include=["env"]), "include 'env'.*file of its own"),
        (lambda: new().save(io.BytesIO()), "BytesIO; pass the name"),
        (lambda: new().env.render(mode="rgb_array"), "render_mode='rgb_array'"),
        (lambda: srl.SafePPO.load(io.BytesIO()), "BytesIO; pass the name"),
        (lambda: srl.SafePPO.load(plain_zip()), r"SafePPO\(path, env\)"),
        (lambda: srl.SafePPO.load(saved(), delta=0.5), "cannot change delta.*new agent"),
        (lambda: srl.SafePPO.load(saved(), policy_kwargs={}), "cannot change policy_kwargs"),
        (lambda: srl.SafePPO.load(saved(), learning_rate=-1), "learning_rate is -1"),
    ],
)
def test_a_call_is_refused_with_the_way_out(habit, message):
    with pytest.raises(ValueError, match=message):
        habit()


@pytest.mark.parametrize(
    ("habit", "message"),
    [
        (lambda agent: setattr(agent, "ent_coef", 0), r"load\(path, env, ent_coef="),
        (lambda agent: setattr(agent, "lr_schedule", None), "learning_rate="),
        (lambda agent: setattr(agent, "env", None), "set_env"),
        (lambda agent: agent.rollout_buffer, "no rollout_buffer.*locals"),
        (lambda agent: agent.train(), "no train.*learn"),
    ],
)
def test_an_attribute_is_refused_with_the_way_out(habit, message):
    with pytest.raises(AttributeError, match=message):
        habit(new())
