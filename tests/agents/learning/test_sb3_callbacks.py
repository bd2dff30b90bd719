"""SB3's callbacks on our agents: what they are told, and what they can change."""

import contextlib
import functools
import io
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from stable_baselines3.common import logger
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import safe_rl as srl


class Stairs(gym.Env):
    """Counts its steps, ends at random or after four, and pays `level` for each."""

    observation_space = gym.spaces.Box(0, 4, (2,))
    action_space = gym.spaces.Discrete(2)
    return_spec = srl.ReturnSpec(4, (0, 9))

    def __init__(self):
        self.level = 1
        self.ended = 0

    def set_level(self, level):
        self.level = level

    def pop_ended(self):
        ended = self.ended
        self.ended = 0
        return ended

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(2, "f"), {"steps": 0}

    def step(self, action):
        self.steps += 1
        ends = self.np_random.random() < 0.3
        self.ended += ends
        info = {"steps": self.steps, "action": int(action)}
        return np.float32([self.steps, action]), float(self.level), ends, self.steps == 4, info


def wrapped():
    return gym.wrappers.TimeLimit(Stairs(), 4)


ENVS = {
    "factory": lambda: wrapped,
    "object": wrapped,
    "VecEnv": lambda: make_vec_env(Stairs, 3),
    "next step": lambda: SyncVectorEnv([wrapped] * 3),
    "same step": lambda: SyncVectorEnv([wrapped] * 3, autoreset_mode=AutoresetMode.SAME_STEP),
    "no autoreset": lambda: SyncVectorEnv([wrapped] * 3, autoreset_mode=AutoresetMode.DISABLED),
    "async": lambda: AsyncVectorEnv([wrapped] * 2, context="fork"),
}


def new_agent(env, rho_minus="incumbent", **options):
    return srl.Daedalus(
        "LinearPolicy", env, rho_minus, episodes_per_iteration=20, seed=0, **options
    )


class Diary(BaseCallback):
    """Keeps every call, and runs `at_start(training_env, number)` as each rollout begins."""

    def __init__(self, at_start=None):
        super().__init__()
        self.at_start = at_start
        self.events = ""
        self.steps = []

    def _on_rollout_start(self):
        if self.at_start:
            self.at_start(self.training_env, self.events.count("("))
        self.events += "("

    def _on_step(self):
        self.events += "."
        self.steps.append(self.locals | {"num_timesteps": self.num_timesteps})
        return True

    def _on_rollout_end(self):
        self.events += ")"


@pytest.mark.parametrize("kind", ENVS)
def test_callbacks_see_the_steps_of_a_vec_env(kind):
    agent = new_agent(ENVS[kind]())
    diary = Diary()
    agent.learn(callback=diary, total_episodes=60)
    n = agent.get_env().num_envs
    assert diary.events.replace(".", "") == "()()()"
    assert ")." not in diary.events
    assert [step["num_timesteps"] for step in diary.steps] == list(
        range(n, n * len(diary.steps) + 1, n)
    )
    assert 0 <= agent.num_timesteps - n * len(diary.steps) <= 4 * (n - 1)
    lengths = np.zeros(n, int)
    for step in diary.steps:
        assert step["actions"].shape == step["rewards"].shape == step["dones"].shape == (n,)
        assert step["new_obs"].shape == (n, 2)
        lengths += 1
        for lane, info in enumerate(step["infos"]):
            reached = [lengths[lane], step["actions"][lane]]
            assert [info["steps"], info["action"]] == reached
            assert ("episode" in info) == step["dones"][lane]
            if step["dones"][lane]:
                assert info["episode"]["r"] == info["episode"]["l"] == lengths[lane]
                assert info["terminal_observation"].tolist() == reached
                lengths[lane] = 0
            else:
                assert step["new_obs"][lane].tolist() == reached


def test_an_episode_cut_at_the_horizon_is_told_as_truncated():
    diary = Diary()
    agent = new_agent(wrapped, spec=srl.ReturnSpec(1, (0, 9)))
    agent.learn(callback=diary, total_episodes=20)
    infos = [step["infos"][0] for step in diary.steps]
    assert [info["terminal_observation"][0] for info in infos] == [1] * 20
    assert 0 < sum(info["TimeLimit.truncated"] for info in infos) < 20


def test_a_callback_changes_no_result():
    plain = new_agent(wrapped).learn(total_episodes=60)
    reader = Diary(lambda env, _: env.env_method("pop_ended"))
    watched = new_agent(wrapped).learn(callback=reader, total_episodes=60)
    assert [r.to_dict() for r in watched.history] == [r.to_dict() for r in plain.history]


def test_save_freq_counts_steps_of_all_the_envs(tmp_path):
    agent = new_agent(make_vec_env(Stairs, 3))
    agent.learn(callback=CheckpointCallback(10, tmp_path), total_episodes=40)
    saved = sorted(int(path.stem.split("_")[2]) for path in Path(tmp_path).iterdir())
    assert saved[:3] == [30, 60, 90]


def by_method(env, number):
    env.env_method("set_level", 1 + number)


def by_attribute(env, number):
    env.set_attr("level", 1 + number)


def by_hand(env, number):
    env.envs[0].unwrapped.level = 1 + number


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        *((kind, by_method) for kind in ("factory", "object", "VecEnv", "next step", "async")),
        *((kind, by_attribute) for kind in ("factory", "object", "next step", "async")),
        ("factory", by_hand),
    ],
)
def test_a_curriculum_reaches_every_copy(kind, change):
    agent = new_agent(ENVS[kind]())
    agent.learn(callback=Diary(change), total_episodes=60)
    steps = np.diff([0, *(record.timesteps for record in agent.history)])
    totals = [20 * record.mean_return for record in agent.history]
    assert totals / steps == pytest.approx([1, 2, 3])


def test_a_curriculum_reaches_the_copies_of_a_stock_env():
    def shorten(env, _):
        env.set_attr("x_threshold", 0.0)

    agent = new_agent("CartPole-v1").learn(callback=Diary(shorten), total_episodes=20)
    assert agent.history[0].mean_return == 1


def test_a_curriculum_outlasts_the_call_and_reaches_every_block():
    agent = new_agent(wrapped, n_envs=1, n_jobs=2)
    agent.get_env().env_method("set_level", 3)
    agent.learn(total_episodes=20)
    assert 20 * agent.history[0].mean_return == pytest.approx(3 * agent.num_timesteps)


def evaluates(env, _):
    evaluate_policy(srl.baseline_policy(wrapped), env, 2, deterministic=False, warn=False)


def waiting_episodes(agent):
    """The sizes of the test sets, from the verdicts of an agent that tests at every iteration."""
    return [record.decision.bound.episodes for record in agent.history if record.decision.tested]


@pytest.mark.parametrize("kind", ["factory", "object", "VecEnv", "async"])
@pytest.mark.parametrize(
    ("action", "changes"),
    [
        (lambda env, _: env.env_method("pop_ended"), [False] * 4),
        (lambda env, _: env.env_method("set_level", 1), [False] * 4),
        (lambda env, n: env.env_method("set_level", 1 + (n >= 2)), [False, False, True, False]),
    ],
)
def test_only_a_real_change_counts_as_one(kind, action, changes, monkeypatch):
    assert noticed(new_agent(ENVS[kind]()), action, monkeypatch) == changes


def noticed(agent, action, monkeypatch):
    answers = []
    start = agent.monitor.start_iteration

    @functools.wraps(start)
    def spy(source):
        answers.append(start(source))
        return answers[-1]

    monkeypatch.setattr(agent.monitor, "start_iteration", spy)
    agent.learn(callback=Diary(action), total_episodes=80)
    return answers


def test_an_evaluation_in_the_training_env_is_no_change(monkeypatch):
    agent = new_agent(wrapped)
    assert noticed(agent, evaluates, monkeypatch) == [False] * 4


def test_a_variable_that_shares_an_attributes_name_is_no_change(monkeypatch):
    def count(_, number):
        monkeypatch.setitem(globals(), "steps", number)

    assert noticed(new_agent(wrapped), count, monkeypatch) == [False] * 4


def test_a_setting_that_reset_clears_is_still_a_change(monkeypatch):
    class Pending(Stairs):
        pending = None

        def reset(self, *, seed=None, options=None):
            self.level = self.pending or self.level
            self.pending = None
            return super().reset(seed=seed)

    def ask(env, number):
        if number:
            env.set_attr("pending", 1 + number)

    assert noticed(new_agent(Pending), ask, monkeypatch) == [False, True, True, True]


def test_episodes_of_the_env_as_it_was_do_not_test_a_policy():
    class Shop(gym.Env):
        """Action 1 is the better one, but after a sale ends nothing pays."""

        observation_space = gym.spaces.Discrete(1)
        action_space = gym.spaces.Discrete(2)
        return_spec = srl.ReturnSpec(1, (0, 1))
        pay = 1.0

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return 0, {}

        def step(self, action):
            return 0, self.pay * (0.6 + 0.4 * action), True, False, {}

    def largest_test(action):
        agent = srl.Daedalus(
            "TabularPolicy", Shop, 0.99, episodes_per_iteration=20, keep_test_set=True, seed=0
        )
        agent.learn(callback=Diary(action), total_episodes=100)
        return max(waiting_episodes(agent))

    assert largest_test(None) > 40
    assert largest_test(lambda env, number: env.set_attr("pay", 1 - number / 100)) <= 20


def test_verbose_output_fits_a_windows_console():
    raw = io.BytesIO()
    with contextlib.redirect_stdout(io.TextIOWrapper(raw, encoding="cp1252")) as console:
        srl.Daedalus("baseline", "SafeRL/SimpleGridworld-v0", -9.12, seed=0, verbose=1).learn(
            total_episodes=100
        )
        console.flush()
    assert b"[100 episodes" in raw.getvalue()


@pytest.mark.parametrize(("floor", "logged"), [(-10, 0), (-9.9, 1)])
def test_a_pass_that_certifies_nothing_is_not_logged_as_one(floor, logged, tmp_path):
    agent = srl.Daedalus("baseline", "SafeRL/SimpleGridworld-v0", floor, seed=0)
    agent.set_logger(logger.configure(str(tmp_path), ["json"]))
    agent.learn(total_episodes=100)
    assert agent.history[-1].decision.passed
    assert json.loads((tmp_path / "progress.json").read_text())["gate/passed"] == logged
