"""Every algorithm of SB3 and sb3-contrib learns behind the budget, and is served in its class."""

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib as contrib
import stable_baselines3 as sb3
import torch
from dials import UNIT, Dial, ScriptedTD3, dials, scripted, set_value
from sb3_contrib.common.envs import InvalidActionEnvDiscrete
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize

import safe_rl as srl
from safe_rl.agents.learning.budgeted.weights import is_untrained


def small(**options):
    return {"policy_kwargs": {"net_arch": [8]}, "seed": 0} | options


def on_policy(**options):
    return small(n_steps=32, **options)


def off_policy():
    return small(buffer_size=2000, learning_starts=50, batch_size=16, train_freq=16)


def pendulums(n_envs=2, **options):
    return make_vec_env("Pendulum-v1", n_envs, env_kwargs={"max_episode_steps": 10}, **options)


def poles(n_envs=2):
    return make_vec_env("CartPole-v1", n_envs)


MODELS = {
    "PPO": lambda: sb3.PPO("MlpPolicy", VecNormalize(pendulums()), n_epochs=1, **on_policy()),
    "PPO with gSDE": lambda: sb3.PPO(
        "MlpPolicy", pendulums(), use_sde=True, n_epochs=1, **on_policy()
    ),
    "PPO on frames": lambda: sb3.PPO(
        "MlpPolicy", VecFrameStack(poles(), 3), n_epochs=1, **on_policy()
    ),
    "A2C": lambda: sb3.A2C("MlpPolicy", "CartPole-v1", **on_policy()),
    "TRPO": lambda: contrib.TRPO("MlpPolicy", poles(), batch_size=64, **on_policy()),
    "MaskablePPO": lambda: contrib.MaskablePPO(
        "MlpPolicy",
        InvalidActionEnvDiscrete(6, 8, n_invalid_actions=3),
        batch_size=32,
        **on_policy(),
    ),
    "RecurrentPPO": lambda: contrib.RecurrentPPO(
        "MlpLstmPolicy",
        poles(),
        **on_policy(n_epochs=1, batch_size=32, policy_kwargs={"lstm_hidden_size": 4}),
    ),
    "SAC": lambda: sb3.SAC("MlpPolicy", VecNormalize(pendulums()), **off_policy()),
    "TD3": lambda: sb3.TD3("MlpPolicy", pendulums(), **off_policy()),
    "DDPG": lambda: sb3.DDPG("MlpPolicy", pendulums(1), **off_policy()),
    "TQC": lambda: contrib.TQC("MlpPolicy", pendulums(), use_sde=True, **off_policy()),
    "CrossQ": lambda: contrib.CrossQ("MlpPolicy", pendulums(), **off_policy()),
    "DQN": lambda: sb3.DQN("MlpPolicy", poles(), **off_policy()),
    "QRDQN": lambda: contrib.QRDQN("MlpPolicy", poles(), **off_policy()),
    "DQN with HER": lambda: sb3.DQN(
        "MultiInputPolicy",
        BitFlippingEnv(4),
        replay_buffer_class=sb3.HerReplayBuffer,
        **off_policy(),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_learns_saves_goes_on_and_is_served_in_its_own_class(name):
    model = MODELS[name]()
    assert is_untrained(model)
    before = torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach().clone()
    agent = srl.SafeLearner(model, seed=0).learn(400)
    assert not torch.equal(before, torch.nn.utils.parameters_to_vector(model.policy.parameters()))
    assert {"learner", "certified"} <= set(agent.episodes["actor"])
    assert model.num_timesteps == agent.num_timesteps >= 400

    served = agent.to_sb3()
    assert type(served) is type(model)
    observation = agent.policy.observation_space.sample()
    masks = {"action_masks": np.arange(6) > 2} if name == "MaskablePPO" else {}
    np.testing.assert_allclose(
        served.predict(observation, **masks)[0],
        agent.policy.predict(observation, **masks)[0],
        atol=1e-5,
    )

    agent.save("agent")
    loaded = srl.SafeLearner.load("agent", MODELS[name]().get_env())
    assert loaded.episodes.equals(agent.episodes)
    assert loaded.learn(100, reset_num_timesteps=False).model.num_timesteps >= 500


def test_envs_in_subprocesses():
    env = VecNormalize(
        pendulums(vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    )
    agent = srl.SafeLearner(sb3.A2C("MlpPolicy", env, **on_policy()), seed=0).learn(400)
    env.close()
    assert agent.episodes["steps"].sum() == 400
    assert agent.spec.low == pytest.approx(-162.7, abs=0.1)
    assert agent.episodes["return"].mean() < -30  # raw, where VecNormalize would give about −10


def test_a_single_env_is_never_copied_and_takes_no_step_that_is_not_listed():
    class Plant(Dial):
        def __reduce_ex__(self, protocol):
            raise AssertionError("copied")

    plant = Plant(lengths=(1, 9))
    agent = srl.SafeLearner(sb3.A2C("MlpPolicy", plant, **small()), path="plant").learn(300)
    assert agent.learn(100).episodes["steps"].tolist() == [len(e["actions"]) for e in plant.log]


def test_a_replay_buffer_gets_the_actions_that_were_taken_whoever_took_them():
    env, log = dials()
    model = scripted(env, 0.9, lambda _: 0.1, ScriptedTD3)
    agent = srl.SafeLearner(model, 0.7, spec=UNIT, seed=0).learn(300)
    taken = np.concatenate([episode["actions"] for episode in log])
    assert set(agent.episodes["actor"][10:]) == {"learner", "certified"}
    np.testing.assert_allclose(model.replay_buffer.actions[:300, 0, 0], taken, atol=1e-6)


@pytest.mark.parametrize("n_envs", [1, 4])
def test_an_on_policy_learner_trains_on_its_own_steps_alone(n_envs):
    env, _ = dials(n_envs, lengths=(2, 5))
    rewards = []

    def script(model):
        rewards.append(model.rollout_buffer.rewards.copy())
        return 0.4

    model = scripted(env, 0.9, script)
    model.gamma = 0.0  # so that SB3 adds no value to the reward of a truncated step
    agent = srl.SafeLearner(model, 0.5, spec=UNIT, seed=0)
    set_value(model, 0.4)
    # A restart would give the learner the certified policy's rewards as its own.
    agent._state.restarts.patience = 10**9
    episodes = agent.learn(1500).episodes
    assert (episodes["actor"] == "certified").mean() > 0.15
    assert set(np.round(rewards, 2).ravel()) == {0, np.float32(0.4)}


def test_weights_that_were_set_by_hand_do_not_count_as_untrained():
    model = sb3.A2C("MlpPolicy", Dial(), **small())
    with torch.no_grad():
        model.policy.action_net.bias += 0.5
    assert not is_untrained(model)


def test_callbacks_and_the_logger_go_on_working():
    class Notes(BaseCallback):
        ends = 0

        def _on_step(self):
            return True

        def _on_training_end(self):
            self.ends += 1

    notes = Notes()
    evaluation = EvalCallback(VecNormalize(pendulums(1)), eval_freq=50, verbose=0)
    model = sb3.A2C("MlpPolicy", VecNormalize(pendulums()), **on_policy())
    model.set_logger(sb3.common.logger.configure("log", ["csv"]))
    srl.SafeLearner(model, seed=0).learn(700, callback=[notes, evaluation])
    assert notes.ends == 1
    assert np.isfinite(evaluation.last_mean_reward)
    with open("log/progress.csv") as file:
        assert {"gate/floor", "budget/balance"} <= set(file.readline().strip().split(","))


def test_predict_takes_what_the_model_s_env_gives():
    env = VecNormalize(pendulums())
    agent = srl.SafeLearner(sb3.A2C("MlpPolicy", env, **on_policy()).learn(200)).learn(100)
    normalised = env.reset()
    expected = agent.policy.predict(env.get_original_obs())[0]
    np.testing.assert_allclose(agent.predict(normalised)[0], expected, atol=1e-5)


def test_short_calls_update_the_learner_and_finish_their_episodes():
    model = sb3.PPO("MlpPolicy", pendulums(1), n_epochs=1, **small(n_steps=64))
    agent = srl.SafeLearner(model, "initial", seed=0)
    for _ in range(4):
        agent.learn(35)
    assert model._n_updates > 1
    assert agent.episodes["steps"].sum() == agent.num_timesteps


def test_a_vec_env_with_a_step_of_its_own_is_refused():
    class Shortcut(VecFrameStack):
        def step(self, actions):
            return self.venv.step(actions)

    with pytest.raises(ValueError, match="bypass the budget"):
        srl.SafeLearner(sb3.A2C("MlpPolicy", Shortcut(poles(), 1), **small()))


def test_a_callback_may_not_play_in_the_training_env():
    env = gym.make("CartPole-v1")
    agent = srl.SafeLearner(sb3.A2C("MlpPolicy", env, **small()))
    with pytest.raises(ValueError, match="an env of its own"):
        agent.learn(100, callback=EvalCallback(env))

    class AtTheEnd(BaseCallback):
        def _on_step(self):
            return True

        def _on_training_end(self):
            self.training_env.reset()

    with pytest.raises(ValueError, match="an env of its own"):
        agent.learn(102, callback=AtTheEnd())


def test_a_wrapper_that_normalises_rewards_inside_the_env_is_refused():
    env = gym.wrappers.NormalizeReward(gym.make("CartPole-v1"))
    with pytest.raises(ValueError, match="NormalizeReward"):
        srl.SafeLearner(sb3.A2C("MlpPolicy", env, **small()))
