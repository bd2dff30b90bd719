"""Floors, ranges and batch sizes that an agent sets for itself."""

import dataclasses
import functools
import itertools

import gymnasium as gym
import numpy as np
import pytest

import safe_rl as srl
from helpers import SIMPLE
from safe_rl.agents.learning import pacing
from safe_rl.data.collect import rollout
from safe_rl.gate.floors import Tally

pytestmark = pytest.mark.filterwarnings("ignore:The agent has stalled")


def unknown(env="CartPole-v1", scale=2.0):
    return lambda: gym.wrappers.TransformReward(gym.make(env), lambda reward: scale * reward)


@pytest.fixture
def batches(monkeypatch):
    """The episodes of each iteration."""
    seen, draw = [], rollout.draw
    monkeypatch.setattr(rollout, "draw", lambda *a, **k: seen.append(draw(*a, **k)) or seen[-1])
    return seen


def level(returns):
    return returns.mean() - 2 * returns.std(ddof=1) / np.sqrt(len(returns))


def test_a_tally_pools_one_policys_returns():
    x = np.random.default_rng(0).gamma(2, size=50) + 1e6
    tally = Tally().after(7, x[:20]).after(7, x[20:])
    assert tally.level == pytest.approx(level(x), abs=1e-8)
    assert tally.after(8, x[:5]).level == pytest.approx(level(x[:5]), abs=1e-8)


@pytest.mark.parametrize("margin", [3, "20%"])
def test_initial_is_the_first_level_less_the_margin_for_good(margin, batches):
    agent = srl.Daedalus("LinearPolicy", "CartPole-v1", "initial", margin=margin, seed=0)
    history, first = agent.learn(total_episodes=400).history, batches[0].returns[:35]
    floor = level(first) - (3 if margin == 3 else 0.2 * first.max())
    assert [r.decision.threshold for r in history] == [pytest.approx(floor)] * 4
    assert history[-1].mean_return > 2 * first.mean()
    assert f"The floor 'initial' is {floor:.5g}" in str(history[-1].decision)


def test_floor_and_range_follow_from_earlier_episodes_alone(batches):
    history = srl.SafePPO("MlpPolicy", unknown(), seed=0, n_steps=256).learn(5000).history
    floor, top, own, checked = -np.inf, 0, {}, 0
    for earlier, record in zip(batches, history[1:], strict=False):
        returns = np.append(own.get(earlier.behaviors[0], []), earlier.returns)
        own, top = {earlier.behaviors[0]: returns}, max(top, earlier.returns.max())
        floor = max(floor, level(returns) - 0.1 * top)
        assert record.decision.threshold == pytest.approx(floor)
        clipping = record.decision.bound.clipping
        assert (clipping.low, clipping.high) == pytest.approx((-0.1 * top, 1.1 * top))
        checked += clipping.above > 0
    assert checked
    assert [r.decision.bound.episodes for r in history[1:]] == [len(b) for b in batches[1:]]
    assert len({len(batch) for batch in batches}) > 2


def test_a_waiting_test_episode_moves_neither_floor_nor_range(monkeypatch):
    draw = rollout.draw

    def first_decision(bonus):
        def tampered(*arguments, **options):
            data = draw(*arguments, **options)
            return dataclasses.replace(
                data,
                rewards=data.rewards + bonus * (np.arange(len(data.rewards)) >= data.offsets[35]),
            )

        monkeypatch.setattr(rollout, "draw", tampered)
        agent = srl.Daedalus("LinearPolicy", unknown(), "best", margin="5%", spec="auto", seed=0)
        decision = agent.learn(total_episodes=100).history[0].decision
        return decision.threshold, decision.bound.clipping.high

    assert first_decision(0) == first_decision(50)


def test_best_never_falls_and_survives_a_save(tmp_path):
    def new():
        return srl.Daedalus(
            "baseline", SIMPLE, "best", margin="5%", episodes_per_iteration="auto", seed=1
        )

    whole, half = new().learn(4000), new().learn(1500)
    floors = [r.decision.threshold for r in whole.history]
    assert floors == sorted(floors)
    assert floors[0] < -9 < -7.5 < floors[-1]
    half.save(tmp_path / "agent")
    loaded = srl.Daedalus.load(tmp_path / "agent.zip", SIMPLE)
    assert loaded.gate.threshold == half.gate.threshold
    loaded.learn(4000 - loaded.num_timesteps)
    assert [r.to_dict() for r in loaded.history] == [r.to_dict() for r in whole.history]


def test_incumbent_takes_a_margin_in_per_cent():
    agent = srl.Daedalus("baseline", SIMPLE, margin="5%", seed=0).learn(total_episodes=100)
    decision = agent.history[0].decision
    assert (decision.threshold, decision.bound.relative) == (-0.5, True)


def test_a_floor_below_every_return_is_said_to_certify_nothing():
    agent = srl.Daedalus("baseline", SIMPLE, "initial", margin="50%", seed=0)
    decision = agent.learn(total_episodes=100).history[0].decision
    assert (decision.passed, decision.certifies_nothing) == (True, True)
    assert agent.summary().startswith("0 of 1 tests passed")
    assert "1 more deployed a policy but certified nothing" in agent.summary()


def test_there_is_no_floor_until_a_reward_is_seen():
    agent = srl.Daedalus("LinearPolicy", unknown(scale=0), "best", margin="5%", spec="auto", seed=0)
    decisions = [r.decision for r in agent.learn(total_episodes=200).history]
    assert [d.threshold for d in decisions] == [agent.spec.low] * 2
    assert all(d.certifies_nothing for d in decisions if d)


def test_a_stall_is_explained_with_the_way_out():
    agent = srl.Daedalus("TabularPolicy", "Taxi-v4", episodes_per_iteration=10, seed=0)
    with pytest.warns(UserWarning, match="stalled.*'best' or 'initial'") as caught:
        agent.learn(total_episodes=120)
    assert len(caught) == 1
    assert "must prove a gain" in agent.summary()
    assert "stalled" not in srl.Daedalus("baseline", SIMPLE, -9.12, seed=0).learn(2000).summary()


def test_sizes_grow_after_a_refusal_and_with_less_slack():
    policy = srl.baseline_policy(SIMPLE)
    data = srl.collect(SIMPLE, policy, 100, seed=0)
    passed, refused = (srl.SafetyGate(rho).test(policy, data) for rho in (-9.9, -7))
    next_size = functools.partial(pacing.next_size, length=10, least_steps=0)
    assert next_size(40, last=refused, needed=20) > 40 > next_size(40, last=passed, needed=20)
    assert next_size(8, last=passed, needed=0) == 6
    assert next_size(100, last=refused, needed=np.inf, length=1000) == 100
    tally = Tally().after(1, data.returns)
    sizes = [
        pacing.needed_for_floor(tally, floor, data.spec, 0.05) for floor in (-10, -9.8, -9.5, -8)
    ]
    assert all(a < b for a, b in itertools.pairwise(sizes))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: srl.SafetyGate("best"), "measured by Daedalus and SafePPO"),
        (lambda: srl.SafetyGate("incumbent", margin="5%"), "measured by Daedalus and SafePPO"),
        (lambda: srl.Daedalus("baseline", SIMPLE, "bset"), "'initial' or 'best'"),
        (lambda: srl.Daedalus("baseline", SIMPLE, "best", margin="five"), "margin is 'five'"),
        (lambda: srl.Daedalus("baseline", SIMPLE, "best", margin=-1), "at least 0"),
        (lambda: srl.Daedalus("baseline", SIMPLE, -9, margin="5%"), "a margin goes with"),
        (lambda: srl.Daedalus("baseline", SIMPLE, episodes_per_iteration="many"), "episodes_per"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
