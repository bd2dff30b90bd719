import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

import safe_rl as srl
from helpers import CAR, SIMPLE

SCRIPTS = Path(__file__).parents[1] / "scripts"


def test_train_then_enjoy(cli, tmp_path):
    common = ["--algo", "daedalus", "--env", SIMPLE, "-f", tmp_path]
    code, out, _ = cli(
        "train",
        *common,
        "--seed",
        0,
        "-params",
        "delta:1e-2",
        "--save-freq",
        2000,
        "--eval-freq",
        2000,
    )
    run = tmp_path / "daedalus" / "SafeRL-SimpleGridworld-v0_1"
    decisions = [json.loads(line) for line in (run / "decisions.jsonl").read_text().splitlines()]
    assert (code, len(decisions), out.count(" episodes, mean ")) == (0, 7, 7)
    assert (
        yaml.safe_load((run / "SafeRL-SimpleGridworld-v0" / "config.yml").read_text())["delta"]
        == 0.01
    )
    assert (
        srl.load_policy(run / "policies" / "iteration_7.zip").fingerprint == decisions[-1]["policy"]
    )
    assert (run / "learning_curve.png").read_bytes().startswith(b"\x89PNG")
    for flags in (
        ["--no-render"],
        ["--no-render", "--load-best"],
        ["--load-last-checkpoint", "-n", 7],
    ):
        code, out, _ = cli("enjoy", *common, *flags)
        assert code == 0
        assert "Mean reward: -6." in out
    assert (
        cli("train", *common, "-i", run / "SafeRL-SimpleGridworld-v0.zip", "--n-episodes", 100)[0]
        == 0
    )
    assert (
        len(
            run.with_name("SafeRL-SimpleGridworld-v0_2")
            .joinpath("decisions.jsonl")
            .read_text()
            .splitlines()
        )
        == 8
    )


def test_a_run_killed_again_and_again_ends_as_an_unbroken_one(cli, tmp_path):
    start = ["--env", CAR, "--seed", "3", "--n-episodes", "2000", "--verbose", "0", "-f"]
    assert cli("train", *start, tmp_path / "whole")[0] == 0
    whole, broken = (
        tmp_path / name / "daedalus" / "SafeRL-MountainCarRepeat-v0_1"
        for name in ("whole", "broken")
    )
    command = [*start, tmp_path / "broken"]
    for iteration, delay in ((1, 0.0), (4, 0.013), (8, 0.05)):
        process = subprocess.Popen([sys.executable, SCRIPTS / "train.py", *command])
        while not (broken / "policies" / f"iteration_{iteration}.zip").exists():
            assert process.poll() is None
            time.sleep(0.002)
        time.sleep(delay)
        process.kill()
        process.wait()
        command = ["--resume", broken]
    assert not (broken / "learning_curve.png").exists()
    assert cli("train", *command)[0] == 0
    assert (broken / "decisions.jsonl").read_text() == (whole / "decisions.jsonl").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--env", "Nope-v0"], "check the id"),
        (["--delta", 2], "in (0, 1)"),
        (["--rho-minus", 9999], "unreachable"),
        (["-params", "learning_rate:1"], "unknown hyperparameter"),
        (["-params", "delta:__import__('os').getpid()"], "pass a finite number"),
        (["-params", "policy:TabularPolicy"], "use LinearPolicy"),
        (["--algo", "ppo"], "choose from"),
        (["--resume", "nowhere"], "not a run folder"),
        (["-i", __file__], "zip"),
    ],
)
def test_bad_input_is_one_line_and_leaves_nothing(cli, tmp_path, flags, message):
    code, _, err = cli("train", "-f", tmp_path, *flags)
    assert (code, err.count("\n")) == (2, 1)
    assert message in err
    assert not list(tmp_path.iterdir())
