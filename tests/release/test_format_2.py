"""Every kind of file that the second release wrote opens whole, and its work can go on."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import safe_rl as srl
from helpers import V2
from release import write_v2 as release

STORED = json.loads((V2 / "stored.json").read_bytes())
RUN = Path("runs/safeppo/CartPole-v1_1")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V2, tmp_path / "v2"))


def assert_holds(now, then):
    """Everything that was there is there still, to within rounding. There may be more."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert_holds(now[key], value)
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_holds(*pair)
    elif isinstance(then, float):
        assert now == pytest.approx(then, rel=1e-6)
    else:
        assert now == then


@pytest.mark.parametrize(
    ("name", "env"), [("SafePPO", release.short_pendulum), ("constrained", release.ROAD)]
)
def test_an_agent_opens_saves_again_and_learns_on(name, env):
    then = STORED["agents"][name]
    srl.Daedalus.load(f"agents/{name}.zip").save("again.zip")
    for path in (f"agents/{name}.zip", "again.zip"):
        agent = srl.Daedalus.load(path, env)
        assert_holds(release.describe_agent(agent), then)
        assert srl.load_policy(path).fingerprint == then["policy"]
    agent.learn(total_episodes=200)
    assert agent.gate.tests > then["gate"][0]


@pytest.mark.parametrize("name", STORED["rows"])
def test_a_row_policy_acts_as_it_did(name):
    own = {"function": release.function_policy()} if name == "function" else None
    srl.load_policy(f"rows/{name}.zip", custom_objects=own).save("again.zip")
    for path in (f"rows/{name}.zip", "again.zip"):
        policy = srl.load_policy(path, custom_objects=own)
        assert_holds(release.describe_row_policy(policy), STORED["rows"][name])


def test_a_row_policy_remembers_the_episodes_that_it_was_fitted_on():
    data = srl.read_episodes(srl.envs.offers_log(600), **release.OFFERS)
    with pytest.raises(ValueError, match="fitted on"):
        srl.SafetyGate(0.001).test(srl.load_policy("rows/linear.zip"), data)


@pytest.mark.parametrize("name", STORED["episodes"])
def test_episodes_open_and_save_again(name):
    srl.Episodes.load(f"episodes/{name}.zip").save("again.zip")
    for path in (f"episodes/{name}.zip", "again.zip"):
        assert_holds(release.describe_episodes(srl.Episodes.load(path)), STORED["episodes"][name])


def test_a_table_has_the_identities_that_it_had():
    stored = srl.Episodes.load("episodes/features.zip")
    read = srl.read_episodes("offers.csv", **release.OFFERS)
    np.testing.assert_array_equal(read.identities, stored.identities)


@pytest.mark.parametrize("path", ["live.db", "deployment.zip"])
def test_a_deployment_goes_on_with_its_trial_its_watch_and_their_open_tickets(path):
    then = dict(STORED["deployment"])
    tickets = then.pop("tickets")
    for _ in range(2):
        live = srl.SafeDeployment.load(path, release.ROAD)
        assert_holds(release.describe_deployment(live), then)

    assert live.record(tickets["watch"], 14, signals={"cost": 1}) == "ok"
    assert live.record(tickets["trial"], 14, signals={"cost": 1}) == "running"
    assert live.status()["watch"]["unreported"] == live.status()["trial"]["unreported"] == 0
    assert live.trial.run(500) == "promoted"
    assert srl.SafeDeployment.load(path).policy.fingerprint == release.driver(0.16).fingerprint
    assert live.rollback().fingerprint == then["status"]["running"]
    assert live.rollback().fingerprint == release.driver(0.1).fingerprint


def test_a_gates_record_remembers_its_episodes_and_its_look(cli):
    code, _, err = cli(*release.EVALUATE.replace("betting", "gaffke").split())
    assert code == 2
    assert "already tested" in err
    again = json.loads(cli(*release.EVALUATE.split())[1])
    assert again["delta_spent"] == STORED["gate"]["delta_spent"] == 0.05
    assert again["bound"]["lower"] == pytest.approx(STORED["gate"]["bound"]["lower"])


def test_a_run_folder_is_enjoyed_and_resumed(cli):
    then = STORED["run"]
    assert_holds(release.describe_agent(srl.SafePPO.load(RUN / "CartPole-v1.zip")), then)
    assert srl.load_policy(RUN / "policies/iteration_4.zip").fingerprint == then["policy"]
    enjoy = ["enjoy", "--algo", "safeppo", "--env", "CartPole-v1", "-f", "runs", "--no-render"]
    assert cli(*enjoy, "--load-best", "-n", 50)[0] == 0

    assert cli("train", "--resume", RUN)[0] == 0
    lines = [json.loads(line) for line in (RUN / "decisions.jsonl").read_text().splitlines()]
    assert_holds(lines, then["history"])


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="SB3 stores Python 3.11's bytecode")
def test_a_model_from_to_sb3_loads_with_its_statistics():
    from stable_baselines3 import PPO

    model = PPO.load("model.zip")
    np.testing.assert_allclose(release.model_actions(model), STORED["model"], rtol=1e-4, atol=1e-7)
