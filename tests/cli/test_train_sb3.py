"""`safe-rl train` with SB3's algorithms, rl-zoo's own files and rl-zoo's own runs."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env

import safe_rl as srl
from safe_rl.cli import arguments, runs, zoo_models
from safe_rl.policies.sb3 import zoo

ZOO = Path(importlib.util.find_spec("rl_zoo3").origin).with_name("hyperparams")
SHORT = ["--env", "Pendulum-v1", "--env-kwargs", "max_episode_steps:10", "--seed", 0]
QUICK = ["--certify-episodes", 2]


def test_sac_with_the_zoo_s_file_then_resume_and_enjoy(cli):
    flags = ["--algo", "sac", *SHORT, *QUICK, "-conf", ZOO / "sac.yml", "-n", 300, "-tb", "board"]
    small = ["-params", "buffer_size:1e3", "train_freq:20", "policy_kwargs:dict(net_arch=[8])"]
    code, out, _ = cli("train", *flags, *small, "--save-freq", 100, "--eval-freq", 100)
    assert code == 0
    assert "Certificate of the final policy" in out
    run = Path("logs/sac/Pendulum-v1_1")
    assert pd.read_csv(run / "episodes.csv")["steps"].sum() == 300
    assert (run / "learning_curve.png").exists()
    assert list(Path("board").rglob("events.*"))
    certified = srl.load_policy(run / "Pendulum-v1.zip").fingerprint
    assert srl.load_policy(run / "rl_model_300_steps.zip").fingerprint == certified
    assert json.loads((run / "certificate.json").read_text())["policy"] == certified

    settings = run / "Pendulum-v1/args.yml"  # as if the run had been cut short
    settings.write_text(settings.read_text().replace("n_timesteps: 300\n", "n_timesteps: 400\n"))
    assert cli("train", "--resume", run)[0] == 0
    agent = srl.SafeLearner.load(run / "Pendulum-v1.zip", "Pendulum-v1")
    assert agent.num_timesteps == agent.model.replay_buffer.size() == 400
    assert agent.model.learning_rate == 1e-3

    code, out, _ = cli("enjoy", "--algo", "sac", *SHORT[:2], "--no-render", "-n", 30, "--load-best")
    assert (code, "n=3" in out) == (0, True)
    assert cli("train", "--algo", "sac", *SHORT, *QUICK, "-i", run, "-n", 50)[0] == 0
    assert len(pd.read_csv("logs/sac/Pendulum-v1_2/episodes.csv")) == 45


def test_it_fine_tunes_a_zoo_run_under_its_statistics_and_frames(cli):
    own = ["n_envs:1", "n_steps:64", "n_epochs:1", "normalize:True", "frame_stack:2"]
    train = [sys.executable, "-m", "rl_zoo3.train", "--algo", "ppo", "--env", "CartPole-v1"]
    options = ["-n", "128", "-f", "zoo", "--eval-freq", "-1", "--verbose", "0", "-params", *own]
    subprocess.run([*train, *options], check=True, capture_output=True)
    earlier = "zoo/ppo/CartPole-v1_1"
    flags = ["--algo", "ppo", "-i", earlier, "-n", 300, "--loss-budget", "200%", *QUICK]
    assert cli("train", *flags)[0] == 0
    start = srl.from_sb3(earlier, deterministic=True)
    policy = srl.load_policy("logs/ppo/CartPole-v1_1/CartPole-v1.zip")
    observations = np.random.default_rng(0).normal(size=(200, 4))
    np.testing.assert_array_equal(policy.predict(observations)[0], start.predict(observations)[0])
    assert policy.memory == 2
    assert cli("enjoy", "--algo", "ppo", "--no-render", "-n", 50)[0] == 0


@pytest.mark.parametrize("name", sorted(set(runs.SB3_ALGORITHMS) - {"ppo_mask"}))
def test_every_entry_of_the_zoo_s_files_is_understood(name):
    env = make_vec_env("Pendulum-v1")
    known = {"n_timesteps", "callback", *zoo_models.ENV_KEYS, *zoo_models.model_keys(name)}
    for entry in zoo.read_yaml(ZOO / f"{name}.yml").values():
        assert entry.keys() <= known
        config = {key: arguments.literal(value) for key, value in entry.items()}
        found = zoo_models.model_arguments(name, config, env)
        assert isinstance(found.get("policy_kwargs", {}), dict)
        assert not isinstance(found.get("learning_rate"), str)


def test_an_activation_is_parsed_and_no_code_is_run():
    def parsed(text):
        return zoo_models.model_arguments("ppo", {"policy_kwargs": text}, None)["policy_kwargs"]

    assert parsed("dict(activation_fn=nn.ReLU)") == {"activation_fn": torch.nn.ReLU}
    with pytest.raises(ValueError, match="no code is run"):
        parsed("dict(net_arch=open('made', 'w'))")
    assert not Path("made").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--algo", "sac"], "cannot build SAC for this env"),
        (["--algo", "ppo", "-params", "n_step:5"], "unknown hyperparameter 'n_step'"),
        (["--algo", "ppo", "--n-episodes", 5], "--n-episodes does not go with"),
        (["--algo", "ppo", "--rho-minus", 100, "--loss-budget", 5], "too small for one episode"),
        (["--algo", "safeppo", "--loss-budget", 5], "goes with an SB3 algorithm"),
    ],
)
def test_bad_flags_are_named_and_leave_no_run(cli, flags, message):
    code, _, err = cli("train", *flags)
    assert code == 2
    assert message in err
    assert not list(Path().glob("logs/*/*"))
