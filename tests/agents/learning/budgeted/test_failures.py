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
