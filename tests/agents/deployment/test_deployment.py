import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import safe_rl as srl
from helpers import ROOT, SIMPLE, baseline_log
from safe_rl.envs import exact_value
from safe_rl.envs.gridworld import towards_goal

BASELINE, BETTER, WORSE = srl.baseline_policy(SIMPLE), towards_goal(0.9), towards_goal(0.5)


def test_propose_record_rollback_and_restart(tmp_path):
    live = srl.SafeDeployment(BASELINE, SIMPLE, seed=0, path=tmp_path / "live")
    assert not live.propose(WORSE, episodes=500)
    assert live.policy is BASELINE
    assert live.propose(BETTER, episodes=500).policy is live.policy is BETTER
    again = srl.SafeDeployment.load(tmp_path / "live", SIMPLE)
    first, second = again.history
    assert (first.running, second.running) == (BASELINE.fingerprint, BETTER.fingerprint)
    assert second.decision.to_dict() == live.history[1].decision.to_dict()
    assert second.versions["numpy"] == np.__version__
    second_try = 0.05 / (2 * 3)
    assert again.propose(WORSE, episodes=50).delta_spent == pytest.approx(0.1 + second_try)
    assert (
        again.rollback().fingerprint
        == srl.load_policy(tmp_path / "live").fingerprint
        == BASELINE.fingerprint
    )
    with pytest.raises(ValueError, match="nothing to roll back"):
        again.rollback()
    with pytest.raises(ValueError, match="would be lost"):
        srl.SafeDeployment(BASELINE, path=tmp_path / "live")


def test_logged_data_needs_no_env_and_is_tested_once(tmp_path):
    live, data = srl.SafeDeployment(BASELINE), baseline_log(500)
    assert not live.propose(WORSE, data=data)
    live.save(tmp_path / "live")
    live = srl.SafeDeployment.load(tmp_path / "live")
    with pytest.raises(ValueError, match="already tested"):
        live.propose(BETTER, data=data, blend=True)
    assert live.propose(BETTER, data=baseline_log(500, seed=1))
    with pytest.raises(ValueError, match="not all the incumbent's"):
        live.propose(towards_goal(0.95), data=baseline_log(500, seed=2))


def test_blend_takes_a_certifiable_step_towards_a_distant_candidate():
    env, spec = gym.make("CartPole-v1"), srl.ReturnSpec(100, (0, 1))
    start = srl.baseline_policy(env)
    weights = np.outer([0, 0, 100, 50, 0], [0, 1])
    distant = srl.LinearPolicy(env.observation_space, env.action_space, weights=weights)
    live = srl.SafeDeployment(start, env, seed=0, spec=spec)
    assert live.propose(distant, episodes=500).reason == "not_covered"
    decision = live.propose(distant, episodes=500, blend=True)
    assert 0 < decision.weight == live.policy.weight < 1
    assert srl.collect(env, live, 200, seed=1).returns.mean() > 28  # from 22


def test_serving_threads_see_one_policy_at_a_time():
    first, second = (srl.TabularPolicy.from_probs(np.eye(4)[[action] * 16]) for action in (1, 3))
    live, stop = srl.SafeDeployment(first, SIMPLE, rho_minus=-10, seed=0), threading.Event()

    def serve():
        seen = set()
        while not stop.wait(0.0005):
            seen.add(frozenset(live.predict(np.arange(16))[0].tolist()))
        return seen

    with ThreadPoolExecutor(3) as pool:
        served = [pool.submit(serve) for _ in range(3)]
        for _ in range(20):
            live.propose(second, episodes=5)
            stop.wait(0.003)
            live.rollback()
        stop.set()
    assert set().union(*(future.result() for future in served)) == {frozenset({1}), frozenset({3})}


@pytest.mark.parametrize(("share", "status"), [(0.99, "promoted"), (0.6, "withdrawn")])
def test_stage_keeps_the_traffic_above_the_line(share, status, tmp_path):
    incumbent, candidate = towards_goal(0.93), towards_goal(share)
    values = [exact_value(SIMPLE, policy) for policy in (incumbent, candidate)]
    live = srl.SafeDeployment(incumbent, SIMPLE, rho_minus=-7.8, seed=0, path=tmp_path / "live")
    assert live.stage(candidate).share == 0
    live.trial.run(10)
    live = srl.SafeDeployment.load(tmp_path / "live", SIMPLE)
    trial = live.trial
    with pytest.raises(ValueError, match="rollout is running"):
        live.propose(BETTER, episodes=10)
    while trial.run(1) == "running":
        assert (1 - trial.share) * values[0] + trial.share * values[1] >= -7.8
    assert trial.status == status
    assert live.policy.fingerprint == (candidate if status == "promoted" else incumbent).fingerprint
    assert (live.history[-1].action, live.trial, live.gate.delta_spent) == ("stage", None, 0.05)


def test_stage_reads_episodes_in_starting_order():
    trial = srl.SafeDeployment(BASELINE, SIMPLE, rho_minus=-9, seed=0).stage(BETTER, max_episodes=2)
    slow, *quick = (trial.assign() for _ in range(64))
    for assignment in quick:
        trial.record(assignment, [-1] * 6)
    assert (trial.share, trial.lower_bounds["incumbent"]) == (0, -10)
    for assignment, outcome, message in (
        (quick[0], -6, "exactly once"),
        (slow, 3, "outside"),
        (slow, [], "at least one"),
    ):
        with pytest.raises(ValueError, match=message):
            trial.record(assignment, outcome)
    trial.abandon()
    assert trial.share > 0.5
    assert trial.run(100) == "withdrawn"  # two episodes of its own prove nothing
    assert trial.decision.reason == "too_little_evidence"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    model = PPO("MlpPolicy", "CartPole-v1", n_steps=512, seed=0)
    model.learn(512).save(folder / "old.zip")
    model.learn(2048).save(folder / "new.zip")
    return folder


def test_the_readme_example(models, monkeypatch):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    example = next(
        code
        for code in re.findall(r"```python\n(.*?)```", readme, re.S)
        if "SafeDeployment" in code
    )
    monkeypatch.chdir(models)
    names = {}
    exec(example, names)
    assert len(example.strip().splitlines()) == 5
    assert names["decision"].passed
    with pytest.warns(UserWarning, match="deterministic"):
        mean, _ = evaluate_policy(names["live"], make_vec_env("CartPole-v1", 8), 100)
    assert mean > srl.collect("CartPole-v1", "old.zip", 500, seed=0).returns.mean()


def test_the_deployment_page_runs(models, monkeypatch):
    page = (ROOT / "docs" / "deployment.md").read_text(encoding="utf-8")
    monkeypatch.chdir(models)
    names = {}
    for code in re.findall(r"```python\n(.*?)```", page, re.S):
        exec(code, names)
    assert [record.action for record in names["live"].history] == ["propose", "rollback", "watch"]
    assert names["trial"].status == "promoted"
    assert names["policy"].fingerprint == names["gate"].deployment.policy.fingerprint


def test_deploy_exit_codes(models, cli, tmp_path):
    output, record = tmp_path / "out.zip", tmp_path / "record.zip"

    def deploy(incumbent, candidate, *more):
        flags = ["--env", "CartPole-v1", "--episodes", 1000, "--seed", 0, "--blend", "-o", output]
        return cli(
            "deploy",
            "--incumbent",
            models / incumbent,
            "--candidate",
            models / candidate,
            *flags,
            *more,
        )

    code, out, _ = deploy("new.zip", "old.zip")
    assert (code, out[:7], output.exists()) == (1, "REFUSED", False)
    code, out, _ = deploy("old.zip", "new.zip", "--json", "--record", record)
    assert (code, json.loads(out)["candidate"]) == (0, srl.load_policy(output).fingerprint)
    kept = output.read_bytes()
    for arguments in (
        ("old.zip", "none.zip"),
        ("old.zip", "new.zip", "--record", record),
        (output, "new.zip"),
    ):
        code, _, err = deploy(*arguments)
        assert (code, err.count("\n"), output.read_bytes()) == (2, 1, kept)


@pytest.mark.parametrize(("rho_minus", "episodes"), [(25, 100), ("incumbent", 1000)])
def test_the_callback_keeps_the_last_certified_policy(rho_minus, episodes, tmp_path):
    def learner():
        return PPO("MlpPolicy", "CartPole-v1", n_steps=512, seed=0)

    settings = {"save_path": tmp_path, "gate_freq": 1024, "episodes": episodes, "seed": 0}
    callback = srl.SafetyCallback("CartPole-v1", rho_minus, **settings)
    gated = srl.from_sb3(learner().learn(2048, callback))
    history = callback.deployment.history
    assert (len(history), history[-1].candidate) == (3, gated.fingerprint)
    last = [record.decision for record in history if record.decision][-1]
    assert srl.load_policy(tmp_path / "certified_policy.zip").fingerprint == last.policy.fingerprint
    assert (
        gated.fingerprint == srl.from_sb3(learner().learn(2048)).fingerprint
    )  # learning is undisturbed
    with pytest.raises(ValueError, match="other settings"):
        learner().learn(1, srl.SafetyCallback("CartPole-v1", rho_minus, budget="run", **settings))
    model = learner()
    with pytest.raises(ValueError, match="learner's own env"):
        model.learn(1, srl.SafetyCallback(model.get_env(), save_path=tmp_path))


def test_a_users_policy_cannot_change_after_it_has_passed():
    class Table(srl.Policy):
        def distribution(self, observations):
            return srl.policies.Categorical(probs=np.array(self.rows)[observations])

    candidate = Table(BETTER.observation_space, BETTER.action_space)
    candidate.rows = BETTER.probs.tolist()
    live, before = srl.SafeDeployment(BASELINE, SIMPLE, seed=0), candidate.fingerprint
    assert live.propose(candidate, episodes=500)
    candidate.rows[15] = [1, 0, 0, 0]
    assert live.policy.fingerprint == before != candidate.fingerprint
