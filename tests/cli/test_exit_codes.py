"""Exit codes 0 and 1 are verdicts, and stdout holds the command's output alone."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import safe_rl as srl
from safe_rl import cli as commands

MODULE = """
import atexit, os, sys
import gymnasium as gym
import safe_rl as srl

print("importing")

class Moody(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)
    return_spec = srl.ReturnSpec(1, (0, 1))

    def __init__(self, step="", close=""):
        self.on_step, self.on_close = step, close

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        exec(self.on_step)
        return 0, 0.0, True, False, {}

    def close(self):
        exec(self.on_close)

gym.register("Moody-v0", Moody)
"""
DEPLOY = "deploy --incumbent p.zip --candidate p.zip --rho-minus 0.5 --env Moody-v0"
DEPLOY += " --gym-packages moody --episodes"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "moody.py").write_text(MODULE)
    srl.TabularPolicy.from_probs([[0.5, 0.5]]).save("p.zip")
    return tmp_path


def process(*flags, episodes=2):
    """-P leaves the current folder off the path, as the installed command does."""
    line = [sys.executable, "-P", "-m", "safe_rl", *DEPLOY.split(), str(episodes), *flags]
    return subprocess.run(line, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("argument", "code"),
    [
        ("step:pass", 1),
        ("step:sys.exit()", 2),
        ("close:sys.exit(1)", 2),
        ("step:raise GeneratorExit", 2),
        ("step:raise BaseException", 2),
        ("step:raise StopIteration", 2),
        ("step:raise KeyboardInterrupt", 130),
        ("step:import argparse; argparse.ArgumentParser().exit()", 2),
        ("step:{[1]:2}", 2),
    ],
)
def test_whatever_an_env_does(cli, argument, code):
    assert cli(*DEPLOY.split(), 2, "--env-kwargs", argument)[0] == code


@pytest.mark.parametrize("text", ["raise SystemExit(0)", "import nothing_so_named", "1 +"])
def test_whatever_a_module_does(cli, folder, text):
    (folder / "broken.py").write_text(text)
    assert cli(*DEPLOY.split(), 2, "--gym-packages", "broken")[0] == 2


def test_a_command_that_cannot_be_imported(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "safe_rl.cli.evaluate", None)
    assert cli("evaluate", "log.csv")[0] == 2


def test_help_and_version(cli):
    assert cli("--version")[:2] == (0, f"{srl.__version__}\n")
    assert [cli(name, "--help")[0] for name in commands.COMMANDS] == [0] * len(commands.COMMANDS)


def test_leaving_without_an_exception():
    result = process("--env-kwargs", "step:os._exit(0)")
    assert (result.returncode, "os._exit(0)" in result.stderr) == (2, True)


def test_a_worker_that_quits():
    flags = ["--n-jobs", "2", "--env-kwargs", "step:raise GeneratorExit"]
    assert process(*flags, episodes=300).returncode == 2


def test_json_and_the_verdict_survive_noisy_workers_and_exit_handlers(folder):
    handlers = "atexit.register(os._exit, 0)\natexit.register(print, 'bye', flush=True)"
    (folder / "moody.py").write_text(MODULE + handlers)
    noise = "step:print('PRINTED'); os.write(1, b'WRITTEN')"
    result = process("--json", "--n-jobs", "2", "--no-probe", "--env-kwargs", noise, episodes=300)
    assert (result.returncode, json.loads(result.stdout)["passed"]) == (1, False)
    assert (result.stderr.count("PRINTED"), result.stderr.count("WRITTEN")) == (300, 300)


def test_a_verdict_that_cannot_be_printed(cli, monkeypatch, folder):
    with (folder / "out").open("w") as closed:
        monkeypatch.setattr(sys, "stdout", closed)
        monkeypatch.setattr(sys, "stderr", closed)
        assert cli(*DEPLOY.split(), 2, "--env-kwargs", "close:sys.stdout.close()")[0] == 2
        monkeypatch.undo()


def test_files_go_where_they_were_named_when_an_env_changes_folder(cli, folder):
    (folder / "away").mkdir()
    move = f"import os; os.chdir({str(folder / 'away')!r})\n"
    (folder / "roaming.py").write_text(MODULE.replace("Moody-v0", "Roaming-v0") + move)
    env = ["--env", "roaming:Roaming-v0", "--env-kwargs", f"step:{move}"]
    gate = ["--rho-minus", 0, "--record"]
    for line in (
        ["collect", *env, "--policy", "p.zip", "--episodes", 9, "-o", "log.csv"],
        [*DEPLOY.split()[:5], *env, "--episodes", 9, *gate, "live.db", "-o", "out.zip"],
        ["train", *env, "--n-episodes", 5, "--verbose", 0],
        ["evaluate", "log.csv", *env, "--policy", "p.zip", *gate, "gate.db"],
    ):
        os.chdir(folder)
        sys.modules.pop("roaming", None)
        assert cli(*line)[0] == 0, line
    assert {"log.csv", "live.db", "out.zip", "logs", "gate.db"} <= set(os.listdir(folder))
    assert not os.listdir(folder / "away")


def test_warnings_are_plain_lines(cli):
    err = cli(*DEPLOY.split(), 2, "--env-kwargs", "step:gym.logger.warn('careful')")[2]
    assert "safe-rl: warning: careful\n" in err


@pytest.mark.parametrize("as_module", [True, False])
def test_a_failure_to_import_the_package_is_no_refusal(as_module, tmp_path):
    (tmp_path / "gymnasium.py").write_text("raise MemoryError")
    search_path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    script = Path(sys.executable).with_name("safe-rl")
    command = [sys.executable, "-m", "safe_rl"] if as_module else [script]
    done = subprocess.run(
        [*command, "--version"],
        env=os.environ | {"PYTHONPATH": search_path},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr.split()[-1]) == (2, "MemoryError")
