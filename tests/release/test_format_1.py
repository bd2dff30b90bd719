"""The two promises to users of a release: their files open whole, and their programs still run."""

import dataclasses
import importlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import safe_rl as srl
from helpers import SIMPLE, V1
from release import write
from safe_rl.envs.gridworld import towards_goal

STORED, INTERFACE = (json.loads((V1 / f"{n}.json").read_bytes()) for n in ("stored", "interface"))


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "v1"))


def assert_holds(now, then):
    """Everything that was there is there still. There may be more."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert_holds(now[key], value)
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_holds(*pair)
    else:
        assert now == then


@pytest.mark.parametrize("name", STORED["policies"])
def test_policies(name, tmp_path):
    fingerprint, probe = STORED["policies"][name]
    policy = srl.load_policy(V1 / "policies" / name, custom_objects={"Lean": write.Lean})
    policy.save(tmp_path / "again")
    for loaded in (
        policy,
        srl.load_policy(tmp_path / "again", custom_objects={"Lean": write.Lean}),
    ):
        assert loaded.fingerprint == fingerprint
        np.testing.assert_allclose(loaded.probe(), probe, rtol=1e-4, atol=1e-5)


def test_a_policy_remembers_its_episodes():
    policy, data = (
        srl.load_policy(V1 / "policies/fitted"),
        srl.Episodes.load(V1 / "episodes/collected"),
    )
    with pytest.raises(ValueError, match="fitted on"):
        srl.SafetyGate(-10).test(policy, data)


@pytest.mark.parametrize("name", STORED["episodes"])
def test_episodes(name):
    data = srl.Episodes.load(V1 / "episodes" / name)
    assert [data.fingerprint, data.returns.tolist()] == STORED["episodes"][name]
    if name == "collected":
        again = write.collected()
    else:
        again = srl.read_episodes(V1 / "clicks.csv", spec=data.spec)
    assert again.fingerprint == data.fingerprint
    assert again.split(0.35)[0].fingerprint == data.split(0.35)[0].fingerprint
    with pytest.raises(ValueError, match="repeated"):
        data + again


@pytest.mark.parametrize("name", STORED["agents"])
def test_agents(name):
    agent = srl.Daedalus.load(V1 / name, SIMPLE)
    assert type(agent).__name__ == name
    assert_holds(write.story(agent), STORED["agents"][name])
    tests = agent.gate.tests
    assert agent.gate.next_delta == pytest.approx(0.05 / (tests + 1) / (tests + 2))
    assert agent.learn(total_episodes=60).num_episodes == 180


def test_a_deployment_with_a_running_trial(files):
    then = STORED["deployment"]
    assert srl.load_policy("deployment.zip").fingerprint == then["policy"]
    for _ in range(2):
        live = srl.SafeDeployment.load("deployment.zip", SIMPLE)
        history = [
            dataclasses.asdict(dataclasses.replace(r, decision=None))
            | {"decision": None if r.decision is None else r.decision.to_dict()}
            for r in live.history
        ]
        trial = [live.trial.candidate.fingerprint, live.trial.share, live.trial.lower_bounds]
        now = {"policy": live.policy.fingerprint, "gate": write.memory(live.gate)}
        assert_holds(now | {"history": history, "trial": trial, "open": then["open"]}, then)
    assert live.trial.record(then["open"], -6) == "running"
    live.trial.cancel()
    assert live.rollback().fingerprint == towards_goal(0.6).fingerprint
    with pytest.raises(ValueError, match="already tested"):
        live.propose(towards_goal(0.7), data=write.collected())
    assert len(srl.SafeDeployment.load("deployment.zip").history) == len(history) + 2


def test_a_record_of_the_commands(files, cli):
    line = f"{write.EVALUATE} --record record.zip --json"
    code, _, err = cli(*line.split())
    assert (code, "already tested" in err) == (2, True)
    log = Path("clicks.csv").read_text().splitlines()
    Path("clicks.csv").write_text("\n".join([log[0], *(f"new{row}" for row in log[1:])]))
    assert json.loads(cli(*line.split())[1])["delta_spent"] == pytest.approx(
        STORED["record"] + 0.05
    )


def test_a_run_folder(files, cli):
    run = Path("runs/daedalus/SafeRL-SimpleGridworld-v0_1")
    assert cli("enjoy", "--env", SIMPLE, "-f", "runs", "--no-render")[0] == 0
    assert cli("train", "--resume", run)[0] == 0
    assert_holds(
        write.story(srl.Daedalus.load(run / "SafeRL-SimpleGridworld-v0.zip")), STORED["run"]
    )
    lines = [json.loads(line) for line in (run / "decisions.jsonl").read_text().splitlines()]
    assert_holds(lines, STORED["run"]["history"])
    assert srl.load_policy(run / "policies/iteration_3.zip").fingerprint == STORED["run"]["policy"]


def assert_takes(now, then):
    """Every call that the old parameters allowed means the same to the new ones."""
    positional = [p for p in then if p[1] == "POSITIONAL_OR_KEYWORD"]
    assert [p[:2] for p in now[: len(positional)]] == [p[:2] for p in positional]
    defaults = {name: default for name, _, default in now}
    for name, kind, default in then:
        assert kind.startswith("VAR_") or default in (None, defaults[name]), name
    added = [p for p in now if p[0] not in [name for name, _, _ in then]]
    if not any(kind == "VAR_KEYWORD" for _, kind, _ in then):
        assert all(default or kind.startswith("VAR_") for _, kind, default in added)


@pytest.mark.parametrize("path", INTERFACE["names"])
def test_names_arguments_and_defaults(path):
    module, _, name = path.rpartition(".")
    now = write.describe(getattr(importlib.import_module(module), name))
    then = INTERFACE["names"][path]
    if name != "Trial":  # only `stage` builds one
        assert_takes(now.get("parameters", []), then.get("parameters", []))
    assert set(then.get("fields", ())) <= set(now.get("fields", ()))
    for member, parameters in then.get("members", {}).items():
        assert_takes(now["members"][member] or [], parameters or [])


@pytest.mark.parametrize("command", INTERFACE["flags"])
def test_flags(command):
    now = write.flags(command)
    for flag, then in INTERFACE["flags"][command].items():
        assert (now[flag]["default"], now[flag]["nargs"]) == (then["default"], then["nargs"]), flag
        assert not now[flag]["choices"] or set(then["choices"]) <= set(now[flag]["choices"])


def test_json_keys(files):
    for command, keys in write.json_keys().items():
        assert set(INTERFACE["json"][command]) <= set(keys)
