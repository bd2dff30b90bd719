"""`learn` of a deployment: promotions, rollbacks, the watch, and racing learners."""

import os
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
from live_helpers import COIN, EVEN, THREE_STEPS, deployed, serve

import safe_rl as srl
from safe_rl.agents.deployment.live import learning, pruning

pytestmark = pytest.mark.filterwarnings("ignore:The agent has stalled")
GOOD = srl.TabularPolicy.from_probs([[0.1, 0.9]])


def promoted(place, **options):
    live = deployed(place, **{"rho_minus": 0.4} | options)
    serve(live, 200)
    assert any(live.learn())
    return live


def test_every_server_follows_a_promotion(place):
    server = deployed(place, rho_minus=0.4)
    serve(server, 99)
    assert srl.SafeDeployment.load(place).learn() == []
    serve(server, 111, seed=1)
    decisions = srl.SafeDeployment.load(place).learn()
    assert len(decisions) == 2
    *_, last = (each for each in decisions if each.passed)
    assert server.policy.fingerprint == last.policy.fingerprint
    assert srl.load_policy(place).fingerprint == last.policy.fingerprint
    assert server.gate.tests == sum(each.tested for each in decisions) == len(server.history)
    assert server.learn() == []
    assert server.status()["episodes"]["last_reason"] == decisions[-1].reason
    with pytest.raises(ValueError, match="already tested"):
        server.propose(GOOD, data=server.episodes())


def test_it_decides_as_the_same_agent_does_through_observe():
    live = deployed(None, rho_minus=0.4, estimator="is")
    agent = srl.Daedalus(EVEN, None, 0.4, spec=COIN, estimator="is", seed=0)
    serve(live, 350)
    ours = live.learn()
    theirs = agent.observe(live.episodes())
    assert [each.to_dict() for each in ours] == [each.to_dict() for each in theirs]


def test_two_learners_make_each_decision_once(place):
    live = deployed(place, rho_minus=0.4)
    serve(live, 400)
    learners = [srl.SafeDeployment.load(place) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        decisions = [
            each for found in pool.map(lambda one: one.learn(), learners) for each in found
        ]
    assert len(decisions) == 4
    assert live.gate.tests == sum(each.tested for each in decisions)


def test_a_rollback_during_a_search_is_not_overruled(monkeypatch):
    live = deployed("live.db", rho_minus="incumbent", margin=0.05, episodes_per_iteration=400)
    trial = live.stage(srl.TabularPolicy.from_probs([[0.45, 0.55]]))
    while trial.status == "running":
        assignment = trial.assign()
        trial.record(assignment, 1 if assignment.arm == "candidate" else 0.5)
    left = live.policy.fingerprint
    assert left != EVEN.fingerprint
    serve(live, 400, seed=1)  # enough to promote a successor of that policy
    store_agent = learning.agent.to_bytes

    def roll_back_first(saved):
        srl.SafeDeployment.load("live.db").rollback(leave=left)
        return store_agent(saved)

    monkeypatch.setattr(learning.agent, "to_bytes", roll_back_first)
    assert not any(each.tested for each in live.learn())
    assert live.policy.fingerprint == EVEN.fingerprint


def test_the_agent_goes_on_from_a_policy_that_a_trial_promoted(place):
    live = deployed(place, rho_minus=0.4)
    serve(live, 100)
    trial = live.stage(GOOD)
    assert live.learn() == []
    while trial.record(trial.assign(), 1) == "running":
        pass
    serve(live, 300, seed=1)
    assert any(live.learn())
    assert live.policy.log_prob(0, 1) > np.log(0.9)


def test_the_agent_goes_back_and_so_does_the_deployment():
    live = promoted("live.db")
    fallen = live.policy.fingerprint
    serve(live, 100, chances=(0.9, 0.05))
    live.learn()
    assert live.policy.fingerprint != fallen
    assert live.history[-1].action == "rollback"
    assert "below its floor" in live.history[-1].note


def test_safe_ppo_moves_its_floor_in_a_deployment():
    env = gym.make("CartPole-v1")
    both = (env.observation_space, env.action_space)
    agent = srl.SafePPO("MlpPolicy", None, spaces=both, seed=0)
    live = agent.deploy(None, wait=60)
    rng = np.random.default_rng(0)
    for episode in range(150):
        observation, _ = env.reset(seed=episode)
        done = False
        while not done:
            action = live.act(observation, episode=episode, rng=rng).action
            observation, reward, terminated, truncated, _ = env.step(action)
            done = terminated or truncated
            live.reward(episode, reward, done=done)
        live.learn()
    returns = live.episodes().returns
    assert returns[-20:].mean() > 1.4 * returns[:24].mean()
    assert live.gate.threshold > live.history[0].decision.threshold
    assert live.watch().terms.rho_minus == live.gate.threshold


def test_the_first_unreported_episode_starts_a_test_afresh(pass_the_wait):
    live = deployed(None, THREE_STEPS, rho_minus=-1.5, default_reward=None)
    serve(live, 150)
    live.act(0, episode="lost")
    serve(live, 260, seed=1)
    pass_the_wait()
    first, *later = live.learn()
    assert first.passed
    assert later[0].passed
    tested = np.concatenate(live.gate.tested[1:])[:, 0]
    assert not np.isin(live.episodes().identities[:151, 0], tested).any()


def test_the_watch_follows_the_episodes_and_rolls_back(place):
    live = promoted(place)
    fallen = live.policy.fingerprint
    serve(live, 50, chances=(0, 0))  # before the watch, so it does not count
    watch = live.watch(rollback=True)
    serve(live, 150, chances=(0.5, 0.5))
    assert watch.status == "ok"
    assert watch.summary()["started"] == 150
    for _ in range(2000):
        serve(live, 1, chances=(0, 0))
        if live.policy.fingerprint != fallen:
            break
    assert live.policy.fingerprint != fallen
    assert [event.action for event in live.history[-2:]] == ["alarm", "rollback"]
    assert live.status()["last_alarm"] == live.history[-2].time


def test_the_watch_takes_silence_and_missing_signals_as_they_count(pass_the_wait):
    live = deployed(None, rho_minus=0.4)
    watch = live.watch()
    for episode in range(60):
        live.act(0, episode=episode)
    assert watch.status == "ok"
    pass_the_wait()
    assert watch.status == "alarm"

    live = deployed(
        None, rho_minus=0.1, constraints=[srl.Constraint("cost", at_most=1, limits=(0, 9))]
    )
    watch = live.watch()
    serve(live, 30)
    assert watch.status == "alarm"
    assert "breaks the limit" in live.history[-1].note


@pytest.mark.parametrize("command", [["status"], ["export", "-o", "episodes"]])
def test_a_command_sounds_an_alarm_that_is_due(command, cli, pass_the_wait):
    live = deployed("live.db", rho_minus=0.4)
    live.watch()
    for episode in range(60):
        live.act(0, episode=episode)
    pass_the_wait()
    cli(*command, "live.db")
    assert live.history[-1].action == "alarm"


def test_a_watch_opens_its_periods_as_with_tickets():
    live = deployed(None, rho_minus=0.1)
    watch = live.watch(episodes=70)
    serve(live, 200, chances=(1, 1))
    assert (watch.summary()["period"], watch.summary()["started"]) == (3, 60)


def test_a_saved_zip_holds_the_agent_and_the_open_episodes(place):
    live = promoted(place)
    serve(live, 99, seed=1)
    live.act(0, episode="open")
    live.save("copy.zip")
    for each in (live, srl.SafeDeployment.load("copy.zip")):
        assert each.reward("open", 1, done=True) == "settled"
        assert len(each.learn()) == 1
        assert len(each.episodes()) == 300
    assert each.policy.fingerprint == live.policy.fingerprint


def test_pruning_keeps_what_the_agent_needs_and_exports_the_rest(place, cli):
    live = promoted(place)
    serve(live, 50, seed=1)
    before = live.episodes()
    assert live.export("none", older_than=3600, prune=True) == 0
    assert cli("export", place, "-o", "old", "--prune")[1].startswith("Wrote 199 episodes")
    assert live.episodes().identities.tolist() == before.identities[199:].tolist()
    exported = srl.read_episodes("old", spec=COIN)
    assert exported.returns.tolist() == before.returns[:199].tolist()
    with pytest.raises(ValueError, match="already tested"):
        live.propose(GOOD, data=exported)
    serve(live, 50, seed=2)
    with warnings.catch_warnings(action="error"):
        assert len(live.learn()) == 1
    assert live.status()["episodes"]["settled"] == 300


def test_the_commands_learn_and_report(place, cli, tmp_path):
    limit = srl.Constraint("<b>cost", at_most=8, limits=(0, 9))
    live = deployed(place, rho_minus=0.4, constraints=[limit])
    assert cli("learn", place)[:2] == (
        0,
        "Nothing to decide yet; safe-rl status says what waits.\n",
    )
    rng = np.random.default_rng(0)
    for episode in range(300):
        action = live.act(0, episode=episode, rng=rng).action
        live.reward(episode, action, done=True, signals={"<b>cost": 0})
    code, out, _ = cli("learn", place)
    assert (code, "PASSED" in out) == (0, True)
    code, out, _ = cli("status", place, "--report", "status.html")
    assert "0 open, 300 settled" in out
    page = (tmp_path / "status.html").read_text("utf-8")
    assert "promotion" in page
    assert "&lt;b&gt;cost" in page
    assert "<b>" not in page
    assert "sesame" not in page
    assert cli("rollback", place)[0] == 0
    assert live.history[-1].action == "rollback"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"wait": 0}, "pass the seconds"),
        ({"wait": 1, "default_reward": 2}, "outside"),
        ({"wait": 1, "max_open": 0}, "whole number"),
    ],
)
def test_bad_terms_leave_no_file(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        srl.Daedalus(EVEN, None, spec=COIN).deploy("live.db", **options)
    assert not list(tmp_path.iterdir())


def test_an_agent_that_tests_episodes_again_cannot_be_deployed():
    with pytest.raises(ValueError, match="tests each episode once"):
        srl.Daedalus2(EVEN, None, spec=COIN).deploy(None, wait=1)


def test_an_export_loses_no_column_and_keeps_unreported_episodes_so(pass_the_wait):
    rule = srl.from_function(lambda rows: [[1, 0]] * len(rows), labels=["call", "mail"])
    live = deployed(None, THREE_STEPS, start=srl.policies.exploring(rule, 1), default_reward=None)
    for episode in range(30):
        for _ in range(2):
            live.act({"step": "checkout", "age": episode}, episode=episode, unit=episode // 2)
            live.reward(episode, 0.5, signals={"reward": 7})
        if episode:
            live.reward(episode, 0, done=True)
    pass_the_wait()
    assert live.export("out") == 30
    data = srl.read_episodes("out", spec=live.episodes().spec, features=["step_", "age"])
    assert data.returns.tolist() == [-3] + [1] * 29
    assert set(data.observations["step_"]) == {"checkout"}
    assert data.columns["reward_"][-1] == 7
    assert data.columns["unreported_return"].tolist() == [True] * 2 + [False] * 58
    assert len(set(data.identities[:, -1])) == 15


def test_a_watch_refuses_a_subgroup_that_episodes_need_not_name():
    limit = srl.Constraint("return", at_least=0.2, where={"country": "DE"})
    with pytest.raises(ValueError, match="not every episode need have a country"):
        deployed(None, rho_minus=0.4).watch(constraints=[limit])
    live = deployed(None, rho_minus=0.1, constraints=[limit])
    with pytest.raises(ValueError, match="needs this episode's country"):
        live.act(0, episode="a")
    watch = live.watch()
    for episode in range(200):
        country = "DE" if episode % 2 else "FR"
        live.act(0, episode=episode, groups={"country": country})
        live.reward(episode, country == "FR", done=True)
    assert watch.status == "alarm"
    assert not any(live.learn())


def test_exports_add_to_a_folder_and_a_restore_repeats_no_test(monkeypatch):
    monkeypatch.setattr(pruning, "_EPISODES_PER_FILE", 30)
    live = deployed("live.db", rho_minus=0.4)
    shutil.copy("live.db", "backup.db")
    serve(live, 200)
    assert live.export("archive") == 200
    assert any(live.learn())
    assert live.export("archive", prune=True) == 0
    assert len(live.episodes()) == 1

    os.replace("backup.db", "live.db")
    assert live.learn() == []
    serve(live, 100, seed=1)
    assert any(live.learn())
    assert live.export("archive", prune=True) == 99
    assert live.export("archive") == 1
    archived = srl.read_episodes("archive", spec=COIN)
    assert len(set(archived.columns["episode_id"])) == len(archived) == 300


def test_a_watch_takes_the_range_that_the_agent_has_measured():
    live = deployed(None, "auto", rho_minus=0.4)
    with pytest.raises(ValueError, match="has not measured a range"):
        live.watch()
    serve(live, 100)
    live.learn()
    watch = live.watch()
    serve(live, 200, chances=(0, 0))
    assert watch.status == "alarm"
