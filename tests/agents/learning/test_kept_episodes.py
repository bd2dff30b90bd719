"""What an agent holds and stores: pending episodes, its training window, marks and networks."""

import dataclasses
import io
import itertools
import sys

import gymnasium as gym
import numpy as np
import pytest
from test_going_back import QUICK, World, coin

import safe_rl as srl
from helpers import SIMPLE, baseline_log
from safe_rl import identity
from safe_rl.agents.learning import holding, lineage
from safe_rl.identity.runs import as_identities, as_runs
from safe_rl.search import named

pytestmark = pytest.mark.filterwarnings("ignore:The agent has stalled")


def test_single_episodes_wait_for_a_whole_iteration_also_across_a_save():
    agent = srl.Daedalus("baseline", SIMPLE, -9.12, episodes_per_iteration=40, seed=0)
    for count in range(1, 86):
        assert agent.learn(total_episodes=1).num_episodes == count
        if count == 25:
            agent.save("agent.zip")
    assert [record.episodes for record in agent.history] == [40, 80]
    assert "has 5 of its 40 episodes" in agent.summary()
    loaded = srl.Daedalus.load("agent.zip", SIMPLE)
    for _ in range(60):
        loaded.learn(total_episodes=1)
    assert [r.to_dict() for r in loaded.history] == [r.to_dict() for r in agent.history]
    assert loaded.num_timesteps == agent.num_timesteps > agent.history[-1].timesteps


def test_pending_episodes_of_a_replaced_env_test_nothing():
    agent = srl.Daedalus(coin(0.5), World(slow=50), 0.9, spec="auto", seed=0)
    agent.learn(total_episodes=60).set_env(World())
    record = agent.learn(1).history[0]
    assert (record.episodes, record.mean_return < 1.5) == (160, True)


def test_an_interrupted_search_loses_no_episode(monkeypatch):
    whole, broken = (srl.Daedalus("baseline", SIMPLE, -9.12, seed=0) for _ in range(2))
    with monkeypatch.context() as patch:
        patch.setattr(type(named("gradient")), "propose", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            broken.learn(1)
    assert (broken.num_episodes, broken.history) == (100, [])
    assert broken.learn(1).history[0].to_dict() == whole.learn(1).history[0].to_dict()


def test_verbose_output_survives_a_narrow_encoding(monkeypatch):
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="cp1252")
    monkeypatch.setattr(sys, "stdout", stdout)
    srl.Daedalus("baseline", SIMPLE, -9.12, seed=0, verbose=1).learn(1)
    assert b"tests passed" in stdout.buffer.getvalue()


def test_a_stretch_is_the_slice_without_a_copy():
    data = baseline_log(30)
    view, copy = holding.stretch(data, 7, 19), data[7:19]
    for name in ("offsets", "observations", "returns", "identities", "log_probs", "terminated"):
        np.testing.assert_array_equal(getattr(view, name), getattr(copy, name))
    assert np.shares_memory(view.observations, data.observations)


def window(rewards):
    """The training window of one-step episodes with these rewards, at 100 an iteration."""
    spec = srl.ReturnSpec(1, (-300, 300))
    data = srl.collect(
        gym.make(SIMPLE), srl.baseline_policy(SIMPLE), len(rewards), spec=spec, seed=0
    )
    data = dataclasses.replace(data, rewards=np.array(rewards, dtype=float))
    settings = srl.Daedalus("baseline", SIMPLE, seed=0).settings
    parts = [data[:-100], data[-100:]]
    return holding.training_window(parts, settings, named("gradient"), size=100, waited=0)


@pytest.mark.parametrize(("usual", "rare"), [(0, 1), (1.5, -200)])
def test_the_window_reaches_back_for_rare_returns(usual, rare):
    rewards = np.where(np.arange(15_000) % 20 == 0, rare, usual)
    kept = window(rewards)
    assert (len(kept), (kept.returns == rare).sum()) == (
        20 * holding._RARE_KEPT,
        holding._RARE_KEPT,
    )


def test_the_window_stays_short_where_nothing_is_rare():
    rng = np.random.default_rng(0)
    slips = np.where(np.arange(3000) % 20 == 0, -10, -6)
    for rewards in (rng.normal(size=3000), rng.integers(2, size=3000), slips):
        assert len(window(rewards)) == 1000


def test_the_reach_for_rare_returns_is_bounded(monkeypatch):
    monkeypatch.setattr(holding, "_MAX_RARE_STEPS", 2000)
    assert len(window(np.arange(5000) % 500 == 0)) == 2000


def test_observations_are_capped_in_bytes(monkeypatch):
    monkeypatch.setattr(holding, "MAX_TRAIN_BYTES", 8 * 300)  # a step's observation is 8 bytes
    options = {"spec": "auto", "max_test_bytes": 8 * 200, "seed": 0}
    agent = srl.Daedalus(coin(0.5), World(fast=1.0), 1.5, **options).learn(total_episodes=1200)
    assert agent._progress.train.observations.nbytes == 8 * 300
    assert 8 * 150 < agent._progress.test.observations.nbytes <= 8 * 200
    assert "max_test_bytes" in agent.summary()
    paced = srl.Daedalus(coin(0.5), World(fast=1.0), 1.5, episodes_per_iteration="auto", **options)
    assert np.diff([r.episodes for r in paced.learn(total_episodes=1200).history]).max() == 200


def test_runs_of_labels_stand_for_exactly_their_episodes():
    first, second = baseline_log(50), baseline_log(50, seed=1)
    some = identity.join([first.identities[:20], first.identities[30:], second.identities[:1]])
    runs = as_runs(some)
    assert runs[:, 1].tolist() == [20, 20, 1]
    np.testing.assert_array_equal(as_identities(runs), some[:, :3])
    assert [identity.overlap(data.identities, [runs]) for data in (first, second)] == [40, 1]


def test_a_lineage_of_networks_grows_with_the_logarithm_of_its_length():
    agent = srl.SafePPO("MlpPolicy", World(), 0.5, seed=0, **QUICK).learn(1).learn(1)
    decision = agent.history[-1].decision
    tenures = agent._progress.lineage[:1]
    for _ in range(1000):
        tenures = lineage.extended(tenures, agent.policy, decision)
    depths = [tenure.depth for tenure in tenures]
    assert depths[0] == 0
    assert depths[-12:] == list(range(989, 1001))
    assert 16 <= len(depths) <= 20


def test_marks_take_a_few_bytes_an_iteration():
    agent = srl.Daedalus("baseline", SIMPLE, -9.12, seed=0).learn(total_episodes=500)
    assert 0 < sum(block.nbytes for block in agent.policy.fitted_on) <= 5 * 2 * 16


@pytest.mark.parametrize("n_envs", [1, 10])
def test_an_env_that_raises_loses_no_finished_episode(n_envs):
    steps = itertools.count(1)

    def unplugged(reward):
        if next(steps) == 71:
            raise OSError("the press is unplugged")
        return reward

    def env():
        return gym.wrappers.TransformReward(World()(), unplugged)

    agent = srl.Daedalus(coin(0.5), env, 0.9, spec="auto", n_envs=n_envs, probe=False, seed=0)
    with pytest.raises(OSError, match="unplugged"):
        agent.learn(1)
    assert (agent.num_episodes, agent.history) == (70, [])
    # Only episodes that ran one at a time are a fair sample, and so count towards the iteration.
    assert agent.learn(1).history[0].episodes == (100 if n_envs == 1 else 170)
    assert agent.history[0].decision.bound.episodes == 65
