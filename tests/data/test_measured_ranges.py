"""Clipped returns, and ranges that `spec="auto"` measures."""

import dataclasses
import json

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from scipy import stats

import safe_rl as srl
from helpers import SIMPLE, as_steps, assert_mean
from safe_rl import identity
from safe_rl.data import ranges
from safe_rl.envs.gridworld import towards_goal
from safe_rl.estimators.trace import trace
from safe_rl.objectives.outcomes import Return

FAIR, SECOND = (srl.TabularPolicy.from_probs([row]) for row in ([0.5, 0.5], [0.1, 0.9]))
UNIT = srl.ReturnSpec(1, return_range=(0, 1), clip=True)


class Lottery(gym.Env):
    """The first action pays 1. The second pays 2, or with some chance loses a lot."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def __init__(self, chance=0.0, loss=-1000.0):
        self.chance, self.loss = chance, loss

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        lost = action and self.np_random.random() < self.chance
        return 0, self.loss if lost else 1.0 + action, True, False, {}


gym.register("Lottery-v0", Lottery, max_episode_steps=1)


def lottery(*terms):
    return lambda: gym.wrappers.TimeLimit(Lottery(*terms), 1)


def table(rewards, **more):
    n = len(rewards)
    return pd.DataFrame(
        {"episode": np.arange(n), "reward": rewards, "action_prob": 0.5, "new": 0.5} | more
    )


def test_the_bound_is_that_of_the_clipped_returns_and_says_so():
    data = srl.read_episodes(table([-7.0] * 30 + [5.0] * 70), spec=UNIT)
    bound = srl.hcope("new", data)
    assert bound.lower == pytest.approx(stats.beta.ppf(0.05, 70, 31))
    assert bound.clipping == srl.Clipping(0, 1, 30, 70, False, pytest.approx(1.4))
    assert str(bound).startswith("clipped return >=")
    assert any("30.0% and 70.0%" in note for note in bound.notes)
    upper = srl.hcope_upper("new", data)
    assert upper.upper == pytest.approx(stats.beta.ppf(0.95, 71, 30))
    assert upper.clipping == srl.risk_curve("new", data).clipping == bound.clipping
    assert srl.estimate("new", data) == pytest.approx(0.7)
    decision = srl.SafetyGate(0.5).test("new", data)
    assert srl.Decision.from_dict(json.loads(json.dumps(decision.to_dict())), "new") == decision


@pytest.mark.parametrize("estimator", ["npdis", "pdis", "cwpdis"])
def test_estimators_that_weigh_each_step_are_refused(estimator):
    spec = srl.ReturnSpec(1, (0, 9), return_range=(0, 1), clip=True)
    data = srl.read_episodes(table([0.0, 5.0] * 9), spec=spec)
    with pytest.raises(ValueError, match="this return is clipped"):
        srl.hcope("new", data, estimator=estimator, bound="bca")


@pytest.mark.parametrize("cap", [1.5, 100])
def test_the_stopped_estimator_never_overrates_a_clipped_return(cap):
    spec, candidate = srl.ReturnSpec(10, return_range=(-9, -7), clip=True), towards_goal(0.8)
    data = srl.collect(SIMPLE, towards_goal(0.7), 40_000, seed=0, spec=spec)
    truth = spec.normalise(srl.collect(SIMPLE, candidate, 400_000, seed=1).returns.clip(-9, -7))
    samples = srl.estimators.Stopped(cap, 0.5).samples(trace(candidate, data), Return(spec))
    assert samples.values.min() >= samples.low
    if cap == 100:
        assert_mean(samples.values, truth.mean())
    else:
        assert samples.values.mean() < truth.mean()


def test_only_clip_lets_a_return_leave_its_range_and_nothing_lets_it_be_nan():
    with pytest.raises(ValueError, match="return of 2 is outside"):
        srl.collect(lottery(), FAIR, 50, spec=dataclasses.replace(UNIT, clip=False))
    with pytest.raises(ValueError, match="reward_range or return_range"):
        srl.ReturnSpec(5, clip=True)
    for bad in (np.nan, -np.inf):
        for spec in (UNIT, "auto"):
            with pytest.raises(ValueError, match="reward is NaN or infinite"):
                srl.collect(lottery(1, bad), FAIR, 50, spec=spec)


def test_a_span_runs_over_running_totals_and_holds_zero():
    steps = {"episode": [0, 0, 0, 1, 1], "reward": [5, -8, 4, 2, 1], "action_prob": [1] * 5}
    data = srl.Episodes.from_steps(**steps, spec=srl.ReturnSpec(3, (-9, 9)))
    assert (ranges.span(data), ranges.span(data[1:])) == ((-3, 5), (0, 3))
    spec = srl.ReturnSpec(3, seen=(-3, 5))
    assert (spec.return_range, spec.clip) == (pytest.approx((-3.8, 5.8)), True)
    assert ranges.widened(spec, (0, 7)).seen == (-3, 7)


def test_auto_keeps_a_known_spec_and_needs_a_time_limit():
    assert srl.collect(SIMPLE, towards_goal(0.7), 5, spec="auto").spec == srl.ReturnSpec.for_env(
        SIMPLE
    )
    with pytest.raises(ValueError, match="no time limit"):
        srl.collect(Lottery, FAIR, 5, spec="auto")
    with pytest.raises(ValueError, match="spec='auto'"):
        srl.collect(lottery(), FAIR, 5)
    with pytest.raises(ValueError, match="found no reward"):
        srl.collect(lottery(1, 0.0), srl.TabularPolicy.from_probs([[0, 1]]), 50, spec="auto")


def test_the_range_of_a_collection_owes_nothing_to_its_own_episodes():
    """Of 200 episodes, one or more lose with chance 0.63; of the 20 for the range, with 0.1."""
    logs = [srl.collect(lottery(0.01), FAIR, 200, seed=s, spec="auto") for s in range(30)]
    assert sum(log.returns.min() < log.spec.low for log in logs) >= 10
    assert {log.spec.seen for log in logs} <= {(0, 2), (-1000, 2)}
    assert sum(logs[1:], logs[0]).spec.seen == ranges.hull(*(log.spec.seen for log in logs))


def test_a_loss_that_an_automatic_range_would_hide_is_a_refusal():
    declared = srl.ReturnSpec(1, return_range=(-0.2, 2.2), clip=True)
    data = srl.collect(lottery(0.01), FAIR, 2000, seed=0, spec=declared)
    automatic = dataclasses.replace(data, spec=srl.ReturnSpec(1, seen=(0, 2)))
    for rho_minus in (1.5, "incumbent"):
        assert srl.SafetyGate(rho_minus).test(SECOND, data).passed  # the user chose that range
        decision = srl.SafetyGate(rho_minus).test(SECOND, automatic)
        assert (decision.passed, decision.reason, decision.policy) == (False, "hidden_loss", None)
        assert "outside the automatic range" in str(decision)
    mild = srl.collect(lottery(0.01, -1.0), FAIR, 2000, seed=0, spec=automatic.spec)
    decision = srl.SafetyGate(1.5).test(SECOND, mild)
    assert (decision.passed, decision.bound.clipping.below > 0) == (True, True)
    assert srl.SafetyGate(5).test(SECOND, mild).reason == "looks_worse"


def test_a_threshold_below_the_range_is_said_to_certify_nothing():
    data = srl.collect(lottery(), FAIR, 100, seed=0, spec="auto")
    low, real = (srl.SafetyGate(rho_minus).test(FAIR, data) for rho_minus in (-5, 1))
    assert (low.certifies_nothing, real.passed, real.certifies_nothing) == (True, True, False)
    assert "certifies nothing" in str(low)


def test_the_episodes_that_set_a_tables_range_are_never_tested(tmp_path):
    log = table(np.random.default_rng(0).gamma(2, size=500))
    data = srl.read_episodes(log, spec="auto")
    aside = identity.position(data.identities) < data.spec.set_aside
    assert (len(data), aside.sum(), data.spec.seen) == (
        500,
        50,
        pytest.approx((0, log.reward[aside].max())),
    )
    rest = log.reward[~aside].clip(upper=data.spec.high)
    data.save(tmp_path / "log.zip")
    bound = srl.hcope("new", srl.read_episodes(tmp_path / "log.zip", spec="auto"))
    assert (bound.episodes, bound.estimate) == (450, pytest.approx(rest.mean()))
    assert srl.hcope("new", data[:300]).episodes == (~aside[:300]).sum()
    with pytest.raises(ValueError, match="fixed before the log began"):
        srl.hcope("new", data, bound="betting")
    with pytest.raises(ValueError, match="no episode column"):
        srl.read_episodes(log.drop(columns="episode").assign(step=0), spec="auto")


def test_shards_share_one_automatic_spec(tmp_path):
    data = srl.collect(SIMPLE, towards_goal(0.9), 400, seed=0)
    short = data.lengths < 8
    for name, part in (("a", data[short]), ("b", data[~short])):
        part.to_frame().to_parquet(tmp_path / f"{name}.parquet")
    shards = srl.Shards(tmp_path, spec="auto")
    assert (shards.spec.horizon, shards.spec.seen) == (10, (-10, 0))
    aside = identity.position(data.identities) < shards.spec.set_aside
    assert srl.hcope(towards_goal(0.9), shards, estimator="is").episodes == (~aside).sum() < 400


@pytest.mark.parametrize("search", ["gradient", "cma"])
def test_searches_improve_a_clipped_return(search):
    start = srl.baseline_policy(SIMPLE)
    steps = as_steps(srl.collect(SIMPLE, start, 3000, seed=0)) | {"spec": "auto"}
    decision = srl.improve(start, srl.Episodes.from_steps(**steps), -9.3, search=search)
    assert decision.bound.clipping.automatic
    assert srl.envs.exact_value(SIMPLE, decision.policy) > -9.1


def test_a_deployment_measures_a_range_for_each_test(tmp_path):
    live = srl.SafeDeployment(FAIR, lottery(), spec="auto", seed=0, path=tmp_path / "live")
    assert live.propose(SECOND, 500).bound.clipping.high == pytest.approx(2.2)
    again = srl.SafeDeployment.load(tmp_path / "live", lottery())
    assert again.history[0].decision.bound.clipping == live.history[0].decision.bound.clipping
    assert not again.propose(FAIR, data=srl.collect(lottery(), SECOND, 300, seed=5, spec="auto"))


@pytest.mark.parametrize(("spec", "status"), [("auto", "withdrawn"), (UNIT, "promoted")])
def test_a_staged_rollout_keeps_count_of_what_it_clips(spec, status):
    live = srl.SafeDeployment(FAIR, lottery(), 0.5, spec=spec, seed=0)
    trial, losses = live.stage(SECOND), [-1e6]
    while trial.status == "running":
        assignment = trial.assign()
        trial.record(assignment, losses.pop() if assignment.arm == "candidate" and losses else 2)
    assert (trial.status, trial.decision.bound.clipping.below) == (status, 1)
    assert trial.decision.reason == ("passed" if spec is UNIT else "hidden_loss")


def test_the_commands_take_auto_and_clip(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FAIR.save("old.zip"), SECOND.save("new.zip")
    env = ["--env", "Lottery-v0", "--seed", 0]
    assert "--spec auto" in cli("collect", *env, "-o", "log.csv")[2]
    assert cli("collect", *env, "--spec", "auto", "-o", "log.csv")[0] == 0
    judge = ["evaluate", "log.csv", "--policy", "new.zip", "--rho-minus", 1.2, "--json"]
    code, out, _ = cli(*judge, "--spec", "auto", "--report", "page.html")
    assert (code, json.loads(out)["bound"]["clipping"]["automatic"]) == (0, True)
    assert "clipped to [-0.2, 2.2]" in (tmp_path / "page.html").read_text("utf-8")
    code, out, _ = cli(*judge, "--horizon", 1, "--return-range", 0, 1.5, "--clip")
    assert (code, json.loads(out)["bound"]["clipping"]["above"] > 400) == (0, True)
    assert cli(*judge, "--spec", "auto", "--horizon", 1)[0] == 0
    assert cli(*judge, "--spec", "auto", "--return-range", 0, 2)[0] == 2
    deploy = ["deploy", *env, "--spec", "auto", "--record", "record", "--candidate", "new.zip"]
    assert [cli(*deploy, "--incumbent", name)[0] for name in ("old.zip", "record")] == [0, 1]
    assert cli("train", *env, "--spec", "auto", "--n-episodes", 300)[0] == 0
    assert srl.Daedalus.load("logs/daedalus/Lottery-v0_1/Lottery-v0.zip").spec.seen == (0, 2)


def test_the_episodes_that_set_the_range_are_not_among_those_returned():
    def env():
        short = gym.make("Pendulum-v1", max_episode_steps=1)
        return gym.wrappers.TransformReward(short, abs)

    data = srl.collect(env, srl.baseline_policy("Pendulum-v1"), 100, spec="auto", seed=0, n_envs=20)
    assert data.spec.seen[1] > 0
    assert not np.isclose(data.returns, data.spec.seen[1], rtol=1e-9).any()
