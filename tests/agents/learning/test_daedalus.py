import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import safe_rl as srl
from helpers import SIMPLE, AnySpaces
from safe_rl.envs import exact_value


def story(agent):
    return [(r.episodes, r.policy.fingerprint, r.decision.to_dict()) for r in agent.history]


def test_it_solves_the_simple_gridworld_through_passes_alone():
    agent = srl.Daedalus("TabularPolicy", SIMPLE, rho_minus=-9.12, seed=0).learn(total_episodes=650)
    assert [r.episodes for r in agent.history] == [100, 200, 300, 400, 500, 600]
    assert agent.num_episodes == 650
    assert exact_value(SIMPLE, agent.policy) > -6.2
    before = srl.baseline_policy(SIMPLE)
    for record in agent.history:
        assert record.decision.exact
        assert record.policy.fingerprint == (record.decision.policy or before).fingerprint
        before = record.policy
    assert agent.gate.delta_spent == pytest.approx(
        0.05 * sum(r.decision.tested for r in agent.history)
    )


@pytest.mark.parametrize("kind", [srl.Daedalus, srl.Daedalus2])
def test_saving_and_loading_changes_nothing(kind, tmp_path):
    whole = kind("LinearPolicy", "CartPole-v1", seed=1).learn(total_episodes=400)
    kind("LinearPolicy", "CartPole-v1", seed=1).learn(total_episodes=100).save(tmp_path / "a")
    resumed = srl.Daedalus.load(tmp_path / "a", env=gym.make("CartPole-v1")).learn(
        total_episodes=300
    )
    assert type(resumed) is kind
    assert story(resumed) == story(whole)
    assert any(record.decision for record in whole.history)


def test_an_error_in_mid_iteration_loses_nothing():
    class Flaky(gym.Wrapper):
        broken = False

        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, np.nan if self.broken else reward, *rest

    env, spec = Flaky(gym.make(SIMPLE)), srl.ReturnSpec.for_env(SIMPLE)
    agent = srl.Daedalus("baseline", env, -9.12, seed=0, spec=spec).learn(total_episodes=100)
    env.broken = True
    with pytest.raises(ValueError, match="NaN"):
        agent.learn(total_episodes=100)
    env.broken = False
    unbroken = srl.Daedalus("baseline", env, -9.12, seed=0, spec=spec).learn(total_episodes=200)
    assert story(agent.learn(total_episodes=100)) == story(unbroken)


def test_kept_test_sets_are_labelled():
    kept = srl.Daedalus("baseline", SIMPLE, -9.12, seed=0, keep_test_set=True).learn(
        total_episodes=200
    )
    assert not any(record.decision.exact for record in kept.history)
    second = srl.Daedalus2("baseline", SIMPLE, -9.12, seed=0).learn(total_episodes=400)
    decisions = [record.decision for record in second.history]
    first_pass = [bool(d) for d in decisions].index(True)
    assert [d.exact for d in decisions] == [i <= first_pass for i in range(4)]
    assert decisions[-1].bound.episodes == 4 * 65


@pytest.mark.parametrize(
    ("estimator", "bound", "search", "size"),
    [("npdis", "cut", "cma", 700), ("cwpdis", "bca", "cma-kfold", 50)],
)
def test_the_thesis_configurations_learn(estimator, bound, search, size):
    options = {"search": search, "estimator": estimator, "bound": bound}
    agent = srl.Daedalus2("baseline", SIMPLE, -9.12, seed=0, episodes_per_iteration=size, **options)
    assert exact_value(SIMPLE, agent.learn(total_episodes=3 * size).policy) > -8.5


def test_daedalus2_pays_for_every_look_at_its_test_set():
    best = srl.TabularPolicy.from_probs(np.eye(4)[[1] * 12 + [3] * 4])  # nothing can beat it
    agent = srl.Daedalus2(best, SIMPLE, -9.12, seed=0, search="cma", budget="run")
    assert not agent.learn(total_episodes=200).history[-1].decision.tested
    assert agent.gate.delta_spent == pytest.approx(0.05 / 2 + 0.05 / 6)


def test_timesteps_stop_between_iterations():
    agent = srl.Daedalus("baseline", SIMPLE, -9.12, seed=0).learn(1000)
    assert agent.num_episodes == 200
    assert agent.history[0].timesteps < 1000 <= agent.num_timesteps


BOX = spaces.Box(-1, 1, (2,))


@pytest.mark.parametrize(
    ("policy", "observations", "actions"),
    [
        ("LinearPolicy", spaces.Discrete(3), spaces.Box(0, 5, (2,))),
        ("LinearPolicy", spaces.Tuple([spaces.Discrete(2), BOX]), spaces.MultiDiscrete([2, 3])),
        ("MlpPolicy", spaces.Dict(a=BOX, b=spaces.MultiBinary(2)), spaces.MultiBinary(2)),
        ("MlpPolicy", BOX, spaces.Box(-2, 2, (1,))),
        ("MlpPolicy", spaces.MultiDiscrete([2, 2]), spaces.Discrete(3)),
    ],
    ids=str,
)
def test_any_spaces(policy, observations, actions):
    env = AnySpaces(observations, actions)
    agent = srl.Daedalus(policy, env, seed=0, episodes_per_iteration=400).learn(total_episodes=1200)
    assert srl.collect(env, agent, 300, seed=1).returns.mean() > 1.8  # it starts at 1.5
    assert actions.contains(agent.predict(observations.sample())[0])


def test_sb3_callbacks_logger_and_vec_env(tmp_path):
    from stable_baselines3.common.callbacks import (
        CheckpointCallback,
        EvalCallback,
        StopTrainingOnMaxEpisodes,
    )
    from stable_baselines3.common.env_util import make_vec_env
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    agent = srl.Daedalus(
        "baseline", make_vec_env(SIMPLE, 4), -9.12, seed=0, tensorboard_log=tmp_path / "tb"
    )
    evaluation = EvalCallback(
        make_vec_env(SIMPLE), eval_freq=125, best_model_save_path=tmp_path, deterministic=False
    )
    agent.learn(
        10**6, [evaluation, CheckpointCallback(250, tmp_path), StopTrainingOnMaxEpisodes(75)]
    )
    assert agent.num_episodes in (300, 400)  # the callback counts 75 for each of 4 envs
    assert evaluation.best_mean_reward > -7
    assert srl.Daedalus.load(tmp_path / "best_model.zip").history
    assert srl.Daedalus.load(tmp_path / "rl_model_1000_steps.zip").num_episodes == 200
    events = EventAccumulator(str(tmp_path / "tb" / "Daedalus_1")).Reload()
    assert {"gate/passed", "rollout/ep_rew_mean", "eval/mean_reward"} <= set(
        events.Tags()["scalars"]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"policy": "CnnPolicy"}, "choose from"),
        ({"policy": "TabularPolicy"}, "use LinearPolicy"),
        ({"rho_minus": 501}, "unreachable"),
        ({"episodes_per_iteration": 1}, "at least 5"),
        ({"policy_kwargs": {"depth": 2}}, "policy_kwargs"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        srl.Daedalus(**{"policy": "LinearPolicy", "env": "CartPole-v1"} | arguments)


def test_a_gate_that_is_held_stays_current():
    agent = srl.Daedalus("baseline", SIMPLE, -9.12, seed=0)
    gate = agent.gate
    assert agent.learn(total_episodes=300).history[-1].decision.delta_spent == gate.delta_spent > 0


def test_a_long_run_keeps_bounded_sets_and_few_marks(tmp_path):
    def run(iterations):
        return agent.learn(total_episodes=20 * iterations)._progress

    options = {"seed": 0, "episodes_per_iteration": 20, "max_test_episodes": 300}
    agent = srl.Daedalus("baseline", SIMPLE, "incumbent", **options)
    run(45)
    agent.save(tmp_path / "agent")
    now = run(45)
    assert (len(now.train) <= 700, len(now.test) <= 300) == (True, True)
    assert max(record.decision.bound.episodes for record in agent.history) <= 300
    assert max(len(now.trained_on), len(agent.policy.fitted_on)) <= 8
    resumed = srl.Daedalus.load(tmp_path / "agent", SIMPLE).learn(total_episodes=900)
    assert story(resumed) == story(agent)


def test_episodes_of_a_replaced_env_test_nothing():
    agent = srl.Daedalus("baseline", SIMPLE, -6.5, seed=0).learn(total_episodes=100)
    assert len(agent._progress.test) == 65
    agent.set_env(SIMPLE)
    assert len(agent.learn(total_episodes=100)._progress.test) == 65
