import json
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import pytest
import yaml

import safe_rl as srl
from helpers import CAR, ROOT, SIMPLE, AnySpaces
from safe_rl.env_checks import recipes

SCRIPTS = ROOT / "scripts"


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
        (["-params", "tau:1"], "unknown hyperparameter"),
        (["-params", "learning_rate:1"], "learning_rate is for the learner"),
        (["-params", "delta:__import__('os').getpid()"], "pass a finite number"),
        (["-params", "policy:TabularPolicy"], "use LinearPolicy"),
        (["--algo", "ars"], "choose from"),
        (["--resume", "nowhere"], "not a run folder"),
        (["-i", __file__], "zip"),
        (["-i", "absent.zip"], "does not exist"),
        (["--epsilon", 0.1], "goes with -i"),
        (["-params", "env_wrapper:3"], "list class paths"),
        (["-params", "env_kwargs:3"], "pass a mapping"),
        (["-params", "env_kwargs:{1:2}"], "pass a mapping"),
        (["-params", "verbose:no"], "whole number"),
        (["--eval-episodes", 0], "whole number"),
        (["--gym-packages", "./mine.py"], "not a path"),
        (["-params", "env_wrapper:gymnasium.wrappers.TimeLimit"], "correct the wrapper's entry"),
        (["-params", "keep_test_set:never"], "pass True or False"),
        (["--env", "FrozenLake-v1", "--env-kwargs", "is_slippery:no"], "pass True or False"),
    ],
)
def test_bad_input_is_one_line_and_leaves_nothing(cli, tmp_path, flags, message):
    code, _, err = cli("train", "-f", tmp_path, *flags)
    assert (code, err.count("\n")) == (2, 1)
    assert message in err
    assert not list(tmp_path.iterdir())


RUN = Path("logs/daedalus/SafeRL-SimpleGridworld-v0_1")
AGENT = RUN / "SafeRL-SimpleGridworld-v0.zip"


@pytest.fixture
def train(cli, tmp_path, monkeypatch):
    """A short run in a scratch folder, without its plot."""
    from safe_rl.report import plots

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plots, "learning_curve", lambda *_: None)
    monkeypatch.setattr(plots, "save", lambda *_: None)
    return lambda line="": cli("train", "--env", SIMPLE, "--n-episodes", 10, *line.split())


@pytest.mark.parametrize(("word", "kept"), [("no", False), ("FALSE", False), ("on", True)])
def test_booleans_mean_what_they_say(train, word, kept):
    assert train(f"-params keep_test_set:{word}")[0] == 0
    assert srl.Daedalus.load(AGENT).settings.keep_test_set is kept


def test_negative_numbers_with_exponents(train):
    assert train("--rho-minus -1e1 --horizon 10 --reward-range -2e0 -.5E-1")[0] == 0
    agent = srl.Daedalus.load(AGENT)
    assert (agent.gate.rho_minus, agent.spec.low) == (-10, -20)


def test_exponents_deep_in_a_file(train):
    Path("conf.yml").write_text("default: {spec: {horizon: 10, reward_range: [-2e0, 0]}}")
    assert train("-conf conf.yml")[0] == 0
    assert srl.Daedalus.load(AGENT).spec.low == -20


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("default: {delta: 0.2}\nSafeRL/SimpleGridWorld-v0: {delta: 0.01}", "no registered env"),
        ("default: {delta: 0.2}\nSimpleGridworld: {delta: 0.01}", "no registered env"),
        ("default:\n  delta: 0.01\n  delta: 0.2", "line 3 of conf.yml"),
        ("default:\n\tdelta: 0.01", "line 2 of conf.yml"),
        ("default:\n\tdelta: 0.01", "not tabs"),
        ("", "does not map"),
        (f"{SIMPLE}: {{margin: 1}}\ndelta: 0.01", "delta under no env"),
        (f"{SIMPLE}: {{delta: 0.2}}\nsafe_rl:{SIMPLE}: {{delta: 0.01}}", "keep one"),
    ],
)
def test_a_file_of_settings_is_read_as_meant_or_refused(train, text, message):
    Path("conf.yml").write_text(text)
    code, _, err = train("-conf conf.yml")
    assert (code, message in err) == (2, True)


def test_a_default_entry_serves_envs_that_have_none(train):
    Path("conf.yml").write_text("default: {delta: 0.2}\nSafeRL/Gridworld-v0: {delta: 0.01}")
    assert "its default is used" in train("-conf conf.yml")[2]
    assert srl.Daedalus.load(AGENT).gate.delta == 0.2


def test_going_on_takes_the_same_settings_and_refuses_others(train):
    Path("conf.yml").write_text("default: {delta: 0.1, policy: baseline}")
    Path("other.yml").write_text("default: {delta: 0.01}")
    same = "-conf conf.yml --seed 4 --horizon 10 --reward-range -1 0 -params margin:0.5"
    assert train(same)[0] == 0
    for going_on in (f"--resume {RUN}", f"-i {AGENT}"):
        assert train(f"{going_on} {same} --verbose 0") == (0, "", "")
        for change in (
            *("--seed 5", "--delta 0.05", "--algo daedalus2", "-conf other.yml", "--noise 1"),
            *("--horizon 10 --reward-range -2 0", "-params search:cma", "-params policy:baseline"),
            "--env-kwargs max_episode_steps:5",
        ):
            code, _, err = train(f"{going_on} {change}")
            assert (code, err.count("\n")) == (2, 1), change
    assert len(list(RUN.parent.iterdir())) == 2


def test_resuming_mends_a_line_that_was_cut_short(train, cli):
    assert train("-params episodes_per_iteration:5")[0] == 0
    whole = (RUN / "decisions.jsonl").read_text()
    (RUN / "decisions.jsonl").write_text(whole[:-20])
    assert cli("train", "--resume", RUN)[0] == 0
    assert (RUN / "decisions.jsonl").read_text() == whole


def test_a_runs_wrappers_go_with_its_policy(train, cli):
    limit = "{'gymnasium.wrappers.TimeLimit':{'max_episode_steps':3}}"
    assert train(f"--rho-minus -3 --n-episodes 100 -params env_wrapper:{limit}")[0] == 0
    assert srl.Daedalus.load(AGENT).history[0].mean_return == -3
    assert cli("collect", "--policy", RUN, "--episodes", 5, "-o", "log.zip")[0] == 0
    assert set(srl.Episodes.load("log.zip").lengths) == {3}


def test_a_run_that_starts_from_a_policy_with_vector_wrappers(train, cli):
    monitored = {"vec_env_wrapper": "stable_baselines3.common.vec_env.VecMonitor"}
    policy = srl.TabularPolicy.from_probs([[1, 0, 0, 0]] * 16)  # it never leaves the first column
    policy = policy.with_provenance(env_recipe=recipes.of(SIMPLE, monitored))
    policy.save("start.zip")
    assert train("-i start.zip --eval-freq 50")[0] == 0
    code, out, _ = cli("enjoy", "--env", SIMPLE, "-n", 25, "--no-render", "--load-best")
    assert (code, out.splitlines()[-1]) == (0, "Mean reward: -10.00 +/- 0.00 (n=2)")


def test_enjoy_goes_on_when_the_env_cannot_render(train, cli):
    gym.register("Blind-v0", lambda: AnySpaces(gym.spaces.Discrete(2), gym.spaces.Discrete(2)))
    assert train("--env Blind-v0")[0] == 0
    code, out, err = cli("enjoy", "--env", "Blind-v0", "-n", 6)
    assert (code, "(n=2)" in out, "not rendering" in err) == (0, True, True)
    assert "no copies" in cli("enjoy", "--env", "Blind-v0", "--load-last-checkpoint")[2]


def test_enjoy_goes_on_when_the_window_does_not_open(train, cli):
    class Headless(AnySpaces):
        metadata = {"render_modes": ["human"], "render_fps": 1}  # noqa: RUF012

        def __init__(self, render_mode=None):
            super().__init__(gym.spaces.Discrete(2), gym.spaces.Discrete(2))
            self.render_mode = render_mode

        def reset(self, *, seed=None, options=None):
            if self.render_mode:
                raise gym.error.DependencyNotInstalled("no viewer")
            return super().reset(seed=seed)

    gym.register("Headless-v0", Headless)
    assert train("--env Headless-v0")[0] == 0
    code, out, err = cli("enjoy", "--env", "Headless-v0", "-n", 6)
    assert (code, "(n=2)" in out, "not rendering" in err, "no viewer" in err) == (0, *[True] * 3)


def test_sb3s_stock_callbacks(tmp_path):
    from stable_baselines3.common import callbacks, logger

    agent = srl.Daedalus("baseline", SIMPLE, episodes_per_iteration=10, seed=0)
    agent.set_logger(logger.configure(str(tmp_path), ["json"]))
    stock = [callbacks.LogEveryNTimesteps(40), callbacks.StopTrainingOnMaxEpisodes(20)]
    agent.learn(
        callback=[*stock, callbacks.ProgressBarCallback()], total_episodes=99, log_interval=0
    )
    rows = [json.loads(line) for line in (tmp_path / "progress.json").read_text().splitlines()]
    assert [row["time/total_timesteps"] for row in rows] == [40, 80, 120, 160]
    assert rows[-1]["rollout/ep_rew_mean"] == agent.history[-1].mean_return
    bar = callbacks.ProgressBarCallback()
    agent.learn(30, bar)
    assert bar.pbar.total == 30
