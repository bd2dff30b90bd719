"""A deployment keeps `worst_return` and `probe` in its record."""

import json

import gymnasium as gym
import numpy as np
import pytest

import safe_rl as srl
from experiments.rollbacks import coin

OLD, NEW = coin(0.5), coin(0.8)


class Bandit(gym.Env):
    """Action 1 pays 1, and action 0 nothing. Its range is known to nobody."""

    observation_space = gym.spaces.Discrete(1)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, float(action), True, False, {}


ENV = "KeptSettingsBandit-v0"
gym.register(ENV, Bandit, max_episode_steps=1)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("created_with", [ENV, None])
def test_the_worst_return_survives_a_restart_and_a_copy(created_with):
    live = srl.SafeDeployment(
        OLD, created_with, 0.2, spec="auto", worst_return=-2, seed=0, path="live.db"
    )
    live.save("copy.zip")
    for path in ("live.db", "copy.zip"):
        decision = srl.SafeDeployment.load(path, ENV).propose(NEW, 300)
        assert (decision.passed, decision.exact, decision.bound.clipping.low) == (True, True, -2)
    without = srl.SafeDeployment(OLD, ENV, 0.2, spec="auto", seed=0).propose(NEW, 300)
    assert (without.passed, without.exact) == (True, False)


def test_without_an_env_the_worst_return_applies_to_logs():
    srl.SafeDeployment(OLD, None, 0.2, spec="auto", worst_return=-2, path="live.db")
    live = srl.SafeDeployment.load("live.db")
    other = srl.collect(ENV, OLD, 300, seed=0, spec="auto", worst_return=-1)
    with pytest.raises(ValueError, match="give both the same"):
        live.propose(NEW, data=other)
    data = srl.collect(ENV, OLD, 300, seed=0, spec="auto")
    decision = live.propose(NEW, data=data)
    assert (decision.passed, decision.exact, decision.bound.clipping.low) == (True, True, -2)
    assert np.min(data.returns) == 0
    with pytest.raises(ValueError, match="below worst_return"):
        srl.SafeDeployment(OLD, None, 0.6, worst_return=0.5).propose(NEW, data=data)


def test_a_worst_return_does_not_go_with_a_declared_spec():
    with pytest.raises(ValueError, match="goes with spec='auto'"):
        srl.SafeDeployment(OLD, spec=srl.ReturnSpec(1, (0, 1)), worst_return=0)


def test_skipping_the_probe_is_remembered_and_noted():
    def notes_the_probe(live):
        return any("probe" in note for note in live.propose(NEW, 20).notes)

    srl.SafeDeployment(OLD, ENV, 0.9, spec="auto", probe=False, seed=0, path="live.db")
    assert notes_the_probe(srl.SafeDeployment.load("live.db", ENV))
    assert not notes_the_probe(srl.SafeDeployment.load("live.db", ENV, probe=True))


def test_the_command_takes_both_and_holds_a_record_to_its_worst_return(cli):
    OLD.save("old.zip")
    NEW.save("new.zip")
    line = ["deploy", "--candidate", "new.zip", "--env", ENV, "--rho-minus", 0.2, "--seed", 0]
    line += ["--episodes", 300, "--spec", "auto", "--record", "live.db", "--json"]
    code, out, _ = cli(*line, "--incumbent", "old.zip", "--worst-return", -2, "--no-probe")
    assert (code, json.loads(out)["exact"], "probe" in out) == (0, True, True)
    code, _, err = cli(*line, "--incumbent", "live.db", "--worst-return", -1)
    assert (code, "other settings" in err) == (2, True)
