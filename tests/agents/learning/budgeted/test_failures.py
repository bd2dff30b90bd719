"""When the learner or the env fails, the certified policy and the balance stay on disk."""

import shutil

import numpy as np
import pytest
from dials import UNIT, Dial, ScriptedA2C, ScriptedTD3, dials, scripted

import safe_rl as srl
from safe_rl.agents.learning.budgeted import lanes


@pytest.mark.parametrize("kind", [ScriptedA2C, ScriptedTD3])
def test_a_learner_that_turns_nan_never_reaches_the_env(kind):
    env, log = dials()
    model = scripted(env, 0.9, lambda m: np.nan if m.num_timesteps > 50 else None, kind)
    agent = srl.SafeLearner(model, 0.5, spec=UNIT, path="agent", seed=0)
    with pytest.raises(ValueError, match="turned NaN"):
        agent.learn(1000)
    assert np.isfinite(np.concatenate([episode["actions"] for episode in log])).all()
    assert srl.load_policy("agent").fingerprint == agent.policy.fingerprint
    assert srl.SafeLearner.load("agent").episodes.equals(agent.episodes)
    model.script = lambda _: None
    assert agent.learn(50).episodes["return"].iloc[-1] == pytest.approx(0.9, abs=1e-3)


def test_an_episode_in_which_the_env_raises_counts_as_the_worst():
    class Fragile(Dial):
        def step(self, action):
            if action[0] < 0:
                raise OSError("the arm is stuck")
            return super().step(action)

    agent = srl.SafeLearner(scripted(Fragile(), 0.9, lambda _: 0.1), 0.7, spec=UNIT, path="agent")
    with pytest.raises(OSError, match="the arm is stuck"):
        agent.learn(1000)
    last = srl.SafeLearner.load("agent").episodes.iloc[-1]
    assert (last["actor"], last["return"], last["finished"]) == ("learner", 0, False)
    assert last["balance"] == pytest.approx(last["budget"] - 0.7)


def test_an_env_that_never_ends_is_named(monkeypatch):
    monkeypatch.setattr(lanes, "MOST_STEPS", 200)
    agent = srl.SafeLearner(scripted(Dial(lengths=(10**6, 10**6)), 0.9, lambda _: None), spec=UNIT)
    with pytest.raises(ValueError, match="has not ended after 200 steps"):
        agent.learn(1000)


def test_a_return_below_the_declared_worst_is_an_error():
    env, _ = dials()
    agent = srl.SafeLearner(scripted(env, 0.9, lambda _: 0.1), 0.7, worst_return=0.3)
    with pytest.raises(ValueError, match=r"below worst_return=0\.3"):
        agent.learn(1000)


def test_after_a_kill_the_test_stays_spent_and_the_balance_is_empty():
    env, _ = dials()

    def script(model):
        if agent.gate.tests and not agent.history:  # a test is running
            shutil.copy("agent.zip", "killed.zip")
            shutil.copytree("agent.learner", "killed.learner", dirs_exist_ok=True)
        return 0.9

    model = scripted(env, 0.3, script, ScriptedTD3)
    agent = srl.SafeLearner(model, 0.2, spec=UNIT, path="agent", seed=0)
    agent.learn(300)
    resumed = srl.SafeLearner.load(
        "killed", dials()[0], custom_objects={"ScriptedTD3": ScriptedTD3}
    )
    assert (resumed.gate.tests, resumed.history) == (1, [])
    resumed.model.script = lambda _: None
    before = resumed.num_episodes
    assert resumed.learn(20).episodes["actor"][before] == "certified"


def test_a_kill_before_any_test_gives_no_budget_back():
    env, _ = dials()

    def script(model):
        if model.num_timesteps == 40:
            shutil.copy("agent.zip", "killed.zip")
        return 0.0

    model = scripted(env, 0.9, script, ScriptedTD3)
    srl.SafeLearner(model, 0.8, loss_budget=3, spec=UNIT, path="agent").learn(50)
    assert "the balance -0.15 of 3" in srl.SafeLearner.load("killed").summary()


def test_an_episode_that_an_error_cuts_short_is_charged_what_it_had_lost():
    class Falls(Dial):
        def step(self, action):
            if self.episode.get("has_fallen"):
                raise OSError("it broke")
            if action[0] > 0:
                return super().step(action)
            self.episode["has_fallen"] = True
            return super().step(action)[0], -1000.0, False, False, {}

    agent = srl.SafeLearner(scripted(Falls(), 0.9, lambda _: 0.1), 0.5)
    with pytest.raises(OSError, match="it broke"):
        agent.learn(1000)
    assert agent.episodes["return"].iloc[-1] == -1000 > agent.spec.low


def test_names_with_dots_keep_their_own_learners():
    for name, value in (("lr0.001", 0.9), ("lr0.01", 0.5)):
        srl.SafeLearner(scripted(Dial(), value, None)).save(name)
    loaded = srl.SafeLearner.load("lr0.001", Dial(), custom_objects={"ScriptedA2C": ScriptedA2C})
    assert loaded.model.policy.action_net.bias.item() == pytest.approx(0.8)
