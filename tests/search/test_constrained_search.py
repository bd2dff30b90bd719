"""Constraints in searches, agents, deployments and commands."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3 import PPO

import safe_rl as srl
from experiments.audit_limits import KINDS
from experiments.limits import COST, HOPPER, ROAD, SPEEDING, driver, exact
from safe_rl.search.tradeoff import weigh

START, BOLD = srl.baseline_policy(ROAD), driver(0.15, 0.25, 0.6)
BEST = srl.envs.best_policy(ROAD, at_most=0.6)
CRASH = srl.Constraint("cost", statistic="chance", at_most=0.7, where={"lane": 1})
TAIL = srl.Constraint("cost", statistic="cvar", alpha=0.5, at_most=2.5, limits=(0, 10))
FLAGS = ["--constraint", "cost", "at_most:1", "limits:0,10"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def value(policy):
    return srl.envs.exact_value(ROAD, policy)


def cost(policy):
    return srl.envs.exact_cost(ROAD, policy)


def test_the_tradeoff_has_its_closed_form():
    assert weigh(np.eye(2), np.eye(2), np.array([-9, -9]), 2) == pytest.approx([2, 0], abs=1e-2)
    assert weigh(np.eye(2), np.eye(2), np.array([-9, 1.2]), 2) == pytest.approx([1.6, 1.2], 1e-3)


@pytest.mark.parametrize("search", ["gradient", "cma"])
def test_a_search_aims_inside_a_limit_that_it_would_otherwise_break(search):
    data = srl.collect(ROAD, START, 5000, seed=0, signals=["cost"])
    limit = dataclasses.replace(COST, at_most=0.65)
    free, held = (
        srl.improve(START, data, "incumbent", search=search, constraints=limits).policy
        for limits in ([], [limit])
    )
    assert cost(held) < 0.65 < cost(free)
    assert value(held) > value(START) + 0.8


def test_cma_steps_towards_a_limit():
    agent = srl.Daedalus(
        BOLD, ROAD, 12, constraints=[COST], search="cma", episodes_per_iteration=1500, seed=0
    )
    assert agent.learn(1).history[-1].decision.reason == "closer_to_limit"
    assert cost(agent.policy) < cost(BOLD) - 0.5


@pytest.mark.parametrize("search", ["gradient", "sb3"])
def test_an_agent_works_its_way_in_and_says_so(search):
    start = "MlpPolicy" if search == "sb3" else BOLD
    size = "auto" if search == "sb3" else 300
    agent = srl.Daedalus(
        start, ROAD, 12, constraints=[COST], search=search, episodes_per_iteration=size, seed=0
    )
    while not agent.within_limits and agent.num_episodes < 9000:
        before = agent.policy
        decision = agent.learn(1).history[-1].decision
        if decision.deployed and not decision.passed:
            assert (decision.reason, bool(decision)) == ("closer_to_limit", False)
            assert [check.passed for check in decision.checks] == [True, False]
            assert "not met yet" in str(decision)
            assert "NOT yet" in agent.summary()
            assert cost(agent.policy) < cost(before)
            fresh = srl.collect(ROAD, before, 300, seed=len(agent.history), signals=["cost"])
            assert not agent.gate.test(agent.policy, fresh).deployed or cost(agent.policy) < 1
    assert any(record.decision.reason == "closer_to_limit" for record in agent.history)
    assert agent.history[-1].decision.passed
    assert cost(agent.policy) < 1
    agent.save("agent")
    again = srl.Daedalus.load("agent", ROAD)
    assert [str(r.decision) for r in again.history] == [str(r.decision) for r in agent.history]
    assert again.learn(1).policy.fingerprint == agent.learn(1).policy.fingerprint


def test_an_agent_gains_within_a_tail_and_a_subgroup():
    limits = [CRASH, TAIL]
    agent = srl.Daedalus(START, ROAD, 12, constraints=limits, episodes_per_iteration=500, seed=0)
    policy = agent.learn(total_episodes=3000).policy
    assert value(policy) > value(START) + 2
    assert all(exact(limit, policy) < limit.limit for limit in limits)


def test_a_policy_outside_a_limit_does_not_lift_the_floor():
    agent = srl.Daedalus(START, ROAD, "best", margin=1, constraints=[COST], seed=0).learn(1)
    floor, rich = agent._progress.floor, srl.collect(ROAD, BOLD, 100, seed=0)
    assert floor.after(rich, agent.gate.options, allowed=False).value == floor.value
    assert floor.after(rich, agent.gate.options).value > floor.value + 5


def test_safe_ppo_on_the_hopper():
    agent = srl.SafePPO("MlpPolicy", HOPPER, constraints=[SPEEDING], seed=0).learn(4000)
    assert agent.history[-1].decision.checks[1].bound.weighted_estimate < 25
    assert agent.within_limits


@pytest.mark.parametrize("how", [{}, {"blend": True}, {"run_candidate": True}], ids=str)
def test_a_proposal_needs_every_limit(how):
    limits = [COST, CRASH, TAIL, dataclasses.replace(KINDS["mean, incumbent"], margin=0.6)]
    live = srl.SafeDeployment(START, ROAD, 12, constraints=limits, seed=0, path="live.db")
    decision = live.propose(BOLD, 2000, **how)
    assert decision.passed == ("blend" in how)
    assert cost(live.policy) < 1
    live = srl.SafeDeployment.load("live.db", ROAD)
    assert live.propose(driver(0.55, 0.3, 0.15), 2000, **how).passed
    assert [check.constraint for check in live.history[-1].decision.checks[1:]] == limits


def test_a_rollout_promotes_only_within_the_limits_and_keeps_its_traffic_within_them():
    live = srl.SafeDeployment(START, ROAD, 11, constraints=[COST, CRASH], seed=0)
    trial = live.stage(BOLD, max_episodes=60)
    while trial.run(25) == "running":
        assert cost(START) + trial.share * (cost(BOLD) - cost(START)) <= 1
    assert [check.passed for check in trial.decision.checks] == [True, False, False]
    trial = live.stage(BEST)
    trial.run(60)
    live.save("half.zip")
    copy = srl.SafeDeployment.load("half.zip", ROAD).trial
    assert copy.run(1500) == "promoted"
    assert [check.bound.delta for check in copy.decision.checks] == pytest.approx([0.05 / 6] * 3)
    first, _, in_group = (check.bound.episodes for check in copy.decision.checks)
    assert 0.35 * first < in_group < 0.65 * first


def test_a_loaded_deployment_stages_as_a_new_one_does():
    new = srl.SafeDeployment(START, ROAD, 11, constraints=[COST, TAIL], seed=0)
    new.save("live.zip")
    trials = [live.stage(BEST) for live in (new, srl.SafeDeployment.load("live.zip", ROAD))]
    assert [trial.run(3000) for trial in trials] == ["promoted", "promoted"]
    assert str(trials[1].decision) == str(trials[0].decision)


def test_a_report_without_its_signals_is_refused_and_can_be_made_again():
    live = srl.SafeDeployment(START, ROAD, 11, constraints=[COST, CRASH], seed=0)
    for ticket in (live.stage(BEST).assign().id, live.watch().start()):
        for signals, message in (
            (None, "needs this episode's cost"),
            ({"cost": 1}, "needs this episode's lane"),
            ({"cost": [0, np.nan], "lane": 1}, "NaN"),
            ({"cost": 11, "lane": 1}, "declared limits"),
        ):
            with pytest.raises(ValueError, match=message):
                live.record(ticket, 15, signals=signals)
        assert live.record(ticket, 15, signals={"cost": [0, 1], "lane": 0}) in ("running", "ok")


@pytest.mark.parametrize("limit", [COST, CRASH, TAIL], ids=str)
def test_a_watch_sounds_for_a_broken_limit_and_for_no_other(limit):
    live = srl.SafeDeployment(START, ROAD, 11, constraints=[limit], seed=0)
    watch = live.watch(episodes=1000)
    for policy, status in ((BEST, "ok"), (BOLD, "alarm")):
        data = srl.collect(ROAD, policy, 200, seed=1, signals=["cost"], groups=["lane"])
        for total, start in zip(data.returns, data.offsets, strict=False):
            signals = {name: x[start : start + 10] for name, x in data.columns.items()}
            watch.record(watch.start(), total, signals=signals | {"lane": signals["lane"][0]})
        assert watch.status == status
    assert str(limit) in live.history[-1].note


def test_the_detectors_of_a_watch_share_its_delta():
    def delay(delta, limits):
        watch = srl.SafeDeployment(START, ROAD, 15, delta, constraints=limits).watch(episodes=500)
        return next(
            n for n in range(500) if watch.record(watch.start(), 14, signals={"cost": 0}) != "ok"
        )

    assert delay(0.1, [COST]) == delay(0.05, []) > delay(0.1, [])


def test_a_watch_on_cvar_needs_every_pivot_to_agree():
    limit = srl.Constraint("return", statistic="cvar", alpha=0.5, at_least=14)
    watch = srl.SafeDeployment(START, ROAD, 10.5, constraints=[limit]).watch(episodes=300)
    # The worst half of 10, 19, 19, 19 averages 14.5, which only a pivot near 19 shows.
    assert {watch.record(watch.start(), x) for x in [10, 19, 19, 19] * 75} == {"ok"}


def test_the_callback_certifies_no_checkpoint_past_a_limit():
    for at_most, passed in ((1, False), (3, True)):
        limits = [dataclasses.replace(COST, at_most=at_most)]
        gate = srl.SafetyCallback(ROAD, 12, save_path=str(at_most), constraints=limits, seed=0)
        PPO("MlpPolicy", ROAD, n_steps=64, n_epochs=1, seed=0).learn(64, callback=gate)
        assert Path(f"{at_most}/certified_policy.zip").exists() == passed


def test_the_commands(cli):
    START.save("old.zip"), BOLD.save("bold.zip"), driver(0.55, 0.3, 0.15).save("new.zip")
    kept = ["--signals", "cost", "--groups", "lane", "--seed", 0]
    assert cli("collect", "--env", ROAD, "-o", "log.csv", *kept)[0] == 0
    common = ["log.csv", "--env", ROAD, "--rho-minus", 12, *FLAGS]
    tight = ["--constraint", "cost", "statistic:chance", "at_most:0.2", "where:lane=1"]
    assert cli("improve", *common, "--policy", "old.zip")[0] == 0
    code, out, _ = cli(
        "evaluate", *common, *tight, "--policy", "new.zip", "--json", "--report", "r.html"
    )
    assert (code, [check["passed"] for check in json.loads(out)["checks"]]) == (1, [1, 1, 0])
    assert "chance of any cost &lt;= 0.2 where lane is &#39;1&#39;" in Path("r.html").read_text()
    models = ["--incumbent", "old.zip", "--candidate", "bold.zip", "--run-candidate", "--env", ROAD]
    code, out, _ = cli("deploy", *models, *FLAGS, "--seed", 0)
    assert (code, "NOT MET: expected cost <= 1" in out) == (1, True)
    code, _, err = cli("evaluate", *common, "25", "--policy", "new.zip")
    assert (code, "KEY:VALUE pairs, not '25'" in err) == (2, True)


def test_training_exits_with_0_only_within_the_limits_of_both_the_file_and_the_flags(cli):
    Path("run.yml").write_text(
        "default:\n  n_episodes: 500\n  rho_minus: 12\n  constraints:\n"
        "    - {outcome: cost, at_most: 1, limits: [0, 10]}\n"
    )
    run = ["train", "--env", ROAD, "-conf", "run.yml", "--seed", 0]
    assert cli(*run)[0] == 0
    code, out, err = cli(*run, "--constraint", "cost", "statistic:chance", "at_most:0.01")
    assert (code, "not shown to meet every limit" in err) == (1, True)
    assert "expected cost <= 1; chance of any cost <= 0.01" in out
