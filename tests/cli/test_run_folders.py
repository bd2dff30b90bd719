"""What `safe-rl train` keeps: its certificate, its evaluations, and all decisions after a kill."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import safe_rl as srl
from helpers import SIMPLE
from safe_rl.cli import journal

RUN = Path("logs/daedalus/SafeRL-SimpleGridworld-v0_1")
AGENT = RUN / "SafeRL-SimpleGridworld-v0.zip"
TRAIN = ("train", "--env", SIMPLE, "--seed", 0, "--n-episodes", 300)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Runs go to a scratch folder, and draw no plot."""
    from safe_rl.report import plots

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plots, "learning_curve", lambda *_: None)
    monkeypatch.setattr(plots, "save", lambda *_: None)


def lines_of(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def killed_after(iterations, cli, monkeypatch, *flags):
    """Leave the run's folder as it stood when an iteration had just been recorded."""
    record = journal.Journal.record
    recorded = []

    def record_and_copy(self):
        record(self)
        recorded.append(None)
        if len(recorded) == iterations:
            shutil.copytree("logs", "at_the_kill")

    with monkeypatch.context() as patch:
        patch.setattr(journal, "_WORK_PER_SAVE", 1e9)  # only the first iteration is checkpointed
        patch.setattr(journal.Journal, "record", record_and_copy)
        assert cli(*flags)[0] == 0
    Path("logs").rename("unbroken")
    Path("at_the_kill").rename("logs")


def test_a_run_ends_with_one_certificate(cli):
    code, out, _ = cli(*TRAIN, "--certify-episodes", 150)
    kept = json.loads((RUN / "certificate.json").read_text())
    policy = srl.load_policy(AGENT)
    assert (code, kept["policy"], kept["bound"]["episodes"]) == (0, policy.fingerprint, 150)
    assert kept["text"] in out.splitlines()[-1]
    assert -0.5 < kept["bound"]["lower"] - srl.envs.exact_value(SIMPLE, policy) < 0
    assert kept["text"] in cli("train", "--resume", RUN)[1]
    assert json.loads((RUN / "certificate.json").read_text()) == kept


def test_decisions_since_the_last_checkpoint_are_on_disk_and_come_again(cli, monkeypatch):
    killed_after(3, cli, monkeypatch, *TRAIN)
    assert len(srl.Daedalus.load(AGENT).history) == 1
    lines = lines_of(RUN / "decisions.jsonl")
    assert srl.load_policy(RUN / "policies/iteration_3.zip").fingerprint == lines[2]["policy"]
    assert cli("train", "--resume", RUN, "--verbose", 0) == (0, "", "")
    assert lines_of(RUN / "decisions.jsonl") == lines
    assert not (RUN / "superseded.jsonl").exists()


class Drifting(gym.Env):
    """Its seeds give other episodes once `offset` is changed, as with noise out of reach."""

    observation_space = gym.spaces.Discrete(1)
    action_space = gym.spaces.Discrete(2)
    return_spec = srl.ReturnSpec(1, (0, 1))
    offset = 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, (action + (self.np_random.random() + self.offset) % 1) / 2, True, False, {}


def test_a_run_that_goes_another_way_keeps_the_first_decisions_and_their_delta(cli, monkeypatch):
    gym.register("Drifting-v0", Drifting)
    run = Path("logs/daedalus/Drifting-v0_1")
    flags = ("--env", "Drifting-v0", "--rho-minus", 0.1, "-params", "keep_test_set:true")
    killed_after(3, cli, monkeypatch, *TRAIN, *flags)
    before = lines_of(run / "decisions.jsonl")
    monkeypatch.setattr(Drifting, "offset", 0.5)
    code, _, err = cli("train", "--resume", run)
    assert (code, "superseded.jsonl" in err) == (0, True)
    assert lines_of(run / "superseded.jsonl") == before[1:]
    agent = srl.Daedalus.load(run / "Drifting-v0.zip")
    assert agent.gate.tests == 5
    assert agent.gate.delta_spent == pytest.approx(before[-1]["decision"]["delta_spent"] + 2 * 0.05)
    for line, record in zip(lines_of(run / "decisions.jsonl"), agent.history, strict=True):
        saved = srl.load_policy(run / f"policies/iteration_{line['iteration']}.zip")
        assert saved.fingerprint == line["policy"] == record.fingerprint


def test_under_one_delta_for_the_run_every_test_is_checkpointed(cli, monkeypatch):
    killed_after(3, cli, monkeypatch, *TRAIN, "-params", "budget:run", "keep_test_set:true")
    assert srl.Daedalus.load(AGENT).gate.tests == 3


def test_resuming_keeps_the_evaluations_and_a_better_model(cli, monkeypatch):
    killed_after(3, cli, monkeypatch, *TRAIN, "--eval-freq", 300, "--save-freq", 500)
    with np.load(RUN / "evaluations.npz") as file:
        before = dict(file)
    before["results"][0] = 0  # better than any policy can do
    np.savez(RUN / "evaluations.npz", **before)
    best = (RUN / "best_model.zip").read_bytes()
    assert cli("train", "--resume", RUN)[0] == 0
    with np.load(RUN / "evaluations.npz") as after:
        steps = srl.Daedalus.load(AGENT).num_timesteps
        assert after["timesteps"].tolist() == list(range(300, steps + 1, 300))
        assert len(after["results"]) > len(before["results"])
        np.testing.assert_array_equal(after["results"][: len(before["results"])], before["results"])
    assert (RUN / "best_model.zip").read_bytes() == best
    copies = {int(path.stem.split("_")[2]) for path in RUN.glob("rl_model_*")}
    assert copies == set(range(500, steps + 1, 500))


def test_a_best_model_is_scored_again_if_its_evaluations_are_damaged(cli, monkeypatch):
    killed_after(2, cli, monkeypatch, *TRAIN, "--eval-freq", 300)
    (RUN / "evaluations.npz").write_bytes(b"PK\x03\x04")
    shortest = srl.TabularPolicy.from_probs(np.eye(4)[shortest_path()])
    shortest.save(RUN / "best_model.zip")
    code, _, err = cli("train", "--resume", RUN)
    assert (code, "damaged" in err) == (0, True)
    assert srl.load_policy(RUN / "best_model.zip").fingerprint == shortest.fingerprint


def shortest_path():
    """For each cell, an action that the baseline favours: those move towards the goal."""
    baseline = srl.baseline_policy(SIMPLE)
    cells = np.arange(16)
    return np.argmax([baseline.log_prob(cells, np.full(16, action)) for action in range(4)], axis=0)


class Unbounded(Drifting):
    return_spec = None


gym.register("Unbounded-v0", Unbounded, max_episode_steps=1)


@pytest.mark.parametrize("where", ["flag", "file"])
def test_a_worst_return_makes_the_certificate_exact(cli, where):
    Path("conf.yml").write_text("default: {spec: auto, worst_return: -1, probe: no}")
    flags = ("-conf", "conf.yml") if where == "file" else ("--worst-return", -1, "--no-probe")
    assert cli("train", "--env", "Unbounded-v0", "--n-episodes", 100, *flags)[0] == 0
    run = Path("logs/daedalus/Unbounded-v0_1")
    bound = json.loads((run / "certificate.json").read_text())["bound"]
    assert bound["exact"]
    assert "probe=False" in " ".join(bound["notes"])
    again = ("train", "--env", "Unbounded-v0", "--n-episodes", 0, "-i", run / "Unbounded-v0.zip")
    assert "keeps its worst_return" in cli(*again, "--worst-return", -2)[2]


def test_collect_takes_a_worst_return(cli):
    command = ("collect", "--env", "Unbounded-v0", "--episodes", 20, "--worst-return")
    assert cli(*command, -1, "-o", "log.zip")[0] == 0
    spec = srl.Episodes.load("log.zip").spec
    assert (spec.low, spec.high > 0.9) == (-1, True)
    assert cli(*command, 0.5, "-o", "other.zip")[0] == 2


def test_evaluations_keep_to_the_envs_masks(cli):
    class Masked(Drifting):
        def action_masks(self):
            return np.array([True, False])

    gym.register("MaskedDrifting-v0", Masked)
    policy = srl.policies.masked(srl.TabularPolicy.from_probs([[0.1, 0.9]]))
    policy.save("start.zip")
    flags = ("--env", "MaskedDrifting-v0", "-i", "start.zip", "--eval-freq", 20)
    assert cli("train", "--n-episodes", 40, *flags)[0] == 0
    with np.load("logs/daedalus/MaskedDrifting-v0_1/evaluations.npz") as file:
        assert file["results"].shape == (2, 5)
        assert file["results"].max() < 0.5  # the forbidden action pays more
