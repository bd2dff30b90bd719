"""Signals and subgroups: from envs of every kind, from tables, and through files."""

import functools

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

import safe_rl as srl
from experiments.limits import COST, ROAD


class Counter(gym.Env):
    """Each step's cost is its observation plus its action. It reuses its info, as some envs do."""

    return_spec = srl.ReturnSpec(4, (0, 1))
    observation_space, action_space = gym.spaces.Discrete(9), gym.spaces.Discrete(2)

    def __init__(self, form=None):
        self.form, self.info = form, {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(4))
        if self.form != "reuses":
            self.info = {}
        self.info.update(town="abcd"[self.state], cost=-1.0)
        return self.state, self.info

    def step(self, action):
        cost, self.state = float(self.state + action), self.state + 1
        ends = bool(self.state >= 4)
        if self.form == "six":
            return self.state, 1.0, cost, ends, False, {}
        if self.form == "last":
            return self.state, 1.0, ends, False, {}, cost
        if self.form == "reuses":
            self.info.update(cost=cost, town="elsewhere")
            return self.state, 1.0, ends, False, self.info
        told = {"nan": {"cost": np.nan}, "gap": {"cost": cost} if ends else {}}
        return self.state, 1.0, ends, False, told.get(self.form, {"cost": cost})


EVEN = srl.TabularPolicy(Counter.observation_space, Counter.action_space)


@pytest.mark.parametrize(
    "env",
    [
        *(functools.partial(Counter, form) for form in (None, "six", "last", "reuses")),
        lambda: gym.make(
            gym.envs.registration.EnvSpec("Six-v0", Counter, max_episode_steps=4), form="six"
        ),
        *(SyncVectorEnv([Counter] * 3, autoreset_mode=mode) for mode in AutoresetMode),
        VecMonitor(DummyVecEnv([Counter] * 3)),
    ],
)
def test_each_step_keeps_its_own_signal_and_each_episode_its_own_group(env):
    data = srl.collect(env, EVEN, 60, seed=0, signals=["cost"], groups=["town"])
    assert (data.signals["cost"] == data.observations + data.actions).all()
    starts = data.observations[data.offsets[:-1]].repeat(data.lengths)
    assert (data.columns["town"] == np.array(list("abcd"))[starts]).all()
    assert list(data.signals) == ["cost"]


@pytest.mark.parametrize(
    ("form", "options", "message"),
    [
        ("nan", {"signals": ["cost"]}, "NaN"),
        ("gap", {"signals": ["cost"]}, "at every step"),
        (None, {"signals": ["costs"]}, r"no signal 'costs'; it has \['cost'\]"),
        (None, {"groups": ["city"]}, "reset has no 'city'"),
        (None, {"signals": ["cost"], "groups": ["cost"]}, "a signal"),
    ],
)
def test_signals_that_are_not_there(form, options, message):
    for env in (Counter(form), SyncVectorEnv([lambda: Counter(form)] * 2)):
        with pytest.raises(ValueError, match=message):
            srl.collect(env, EVEN, 20, seed=0, **options)


def test_signals_survive_slicing_saving_tables_and_shards(tmp_path):
    policy = srl.baseline_policy(ROAD)
    data = srl.collect(ROAD, policy, 90, seed=0, signals=["cost"], groups=["lane"])
    data.save(tmp_path / "all.zip")
    (tmp_path / "days").mkdir()
    data[:50].to_frame().to_csv(tmp_path / "days" / "1.csv", index=False)
    data[50:].to_frame().to_parquet(tmp_path / "days" / "2.parquet")
    logs = [
        data[50:] + data[:50],
        srl.Episodes.load(tmp_path / "all.zip"),
        srl.read_episodes(tmp_path / "days", spec=data.spec, signals=["cost"]),
        srl.Shards(tmp_path / "days", spec=data.spec),
    ]
    limits = [COST, srl.Constraint("cost", statistic="chance", at_most=0.9, where={"lane": 1})]
    by_obs = srl.Constraint("cost", statistic="chance", at_most=0.9, where={"obs": 1})

    def bounds(log, limits):
        return [
            c.value for c in srl.SafetyGate(10, constraints=limits).test(policy, log).checks[1:]
        ]

    for log in logs:
        assert bounds(log, limits) == pytest.approx(bounds(data, [COST, by_obs]))


def table(**changes):
    rng = np.random.default_rng(0)
    country = np.repeat(rng.choice(["DE", "FR", "NA"], 400), 2)
    columns = {"episode": np.repeat(np.arange(400), 2), "click": 1.0 * (country == "DE")}
    columns |= {"age": np.repeat(rng.integers(2, size=400), 2), "Country": country}
    columns |= {"pick": np.arange(800) % 2}
    columns |= {"action_prob": 0.5, "new": 0.5, "complaint": "False"}
    names = {"reward": "click", "action": "pick", "obs": ["age"]}
    frame = pd.DataFrame(columns | changes)
    return srl.read_episodes(frame, spec=srl.ReturnSpec(2, (0, 1)), columns=names)


def check_on(data, outcome="return", **options):
    limit = srl.Constraint(outcome, **options)
    return srl.SafetyGate(0, constraints=[limit]).test("new", data).checks[1]


def test_a_subgroup_is_read_from_the_first_row():
    data = table()
    germans = data.columns["Country"][::2] == "DE"
    check = check_on(data, at_least=1.9, where={"country": "DE"})
    assert (check.passed, check.bound.episodes) == (True, germans.sum())
    assert any("first row" in note for note in check.bound.notes)
    both = check_on(data, at_least=1.9, where={"country": ["DE", "NA"], "age": "1"})
    inside = (data.columns["Country"][::2] != "FR") & (data.observations[::2] == 1)
    assert (both.passed, both.bound.episodes) == (False, inside.sum())
    moved = table(Country=np.tile(["FR", "DE"], 400))
    with pytest.raises(ValueError, match="empty"):
        check_on(moved, at_least=1, where={"country": "DE"})


@pytest.mark.parametrize("column", ["click", "pick", "new", "action_prob"])
def test_a_table_has_no_subgroup_on_what_follows_the_action(column):
    with pytest.raises(ValueError, match="what the policy did"):
        check_on(table(), at_least=1, where={column: 0.5})


@pytest.mark.parametrize("gap", [np.nan, None, "", "n/a"])
def test_a_gap_in_a_signal_is_an_error_that_names_the_row(gap):
    rule = {"statistic": "chance", "at_most": 0.1}
    assert check_on(table(), "complaint", **rule).passed
    with pytest.raises(ValueError, match=r"'complaint' is .* in row 7"):
        check_on(table(complaint=[*[0] * 7, gap, *[0] * 792]), "complaint", **rule)
