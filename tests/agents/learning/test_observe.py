"""Agents without an env, whose episodes arrive from outside."""

import dataclasses
import itertools
import warnings

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import safe_rl as srl
from safe_rl import identity
from safe_rl.envs import offers

GRID = "SafeRL/SimpleGridworld-v0"
ROAD = "SafeRL/HazardRoad-v0"
COIN = srl.ReturnSpec(1, (0, 1))
EVEN = srl.TabularPolicy.from_probs([[0.5, 0.5]])
IDS = itertools.count(0, 10**6)


def grid_agent(rho_minus=-9.12, **options):
    spec = srl.ReturnSpec.for_env(GRID)
    return srl.Daedalus(srl.baseline_policy(GRID), None, rho_minus, spec=spec, seed=0, **options)


def bandit_agent(rho_minus=0.45, start=EVEN, **options):
    return srl.Daedalus(start, None, rho_minus, spec=COIN, seed=0, **options)


def table(policy, size, seed, chances=(0.2, 0.8), **roles):
    """One-step episodes of a policy, as a user would log them."""
    rng = np.random.default_rng(seed)
    step = policy.act(np.zeros(size, int), rng=rng)
    columns = {
        "episode": next(IDS) + np.arange(size),
        "obs": np.zeros(size, int),
        "action": step.action,
        "action_log_prob": step.log_prob,
        "reward": 1.0 * (rng.random(size) < np.take(chances, step.action)),
    }
    return srl.Episodes.from_steps(**columns | roles, spec=COIN)


def as_table(data, spec):
    """Collected episodes with nothing that says who played them."""
    return srl.Episodes.from_steps(
        episode=next(IDS) + np.repeat(np.arange(len(data)), data.lengths),
        obs=data.observations,
        action=data.actions,
        action_log_prob=data.log_probs,
        reward=data.rewards,
        action_masks=data.masks,
        signals=data.signals,
        clipped="mass" if data.has_densities else None,
        spec=spec,
    )


def tested_count(agent):
    return sum(map(len, agent.gate.tested))


tested_count.__test__ = False


@pytest.mark.parametrize("rho_minus", [-9.12, "incumbent", "best"])
@pytest.mark.parametrize("as_rows", [False, True])
def test_it_learns_from_batches_with_a_save_between_them(rho_minus, as_rows):
    agent = grid_agent(rho_minus, **({"margin": "10%"} if rho_minus == "best" else {}))
    for seed in range(24):
        data = srl.collect(GRID, agent.policy, 35, seed=seed)
        agent.observe(as_table(data, data.spec) if as_rows else data)
        agent.save("agent.zip")
        agent = srl.Daedalus.load("agent.zip")
    assert srl.envs.exact_value(GRID, agent.policy) > -6.4
    assert [each.episodes for each in agent.history] == list(range(100, 801, 100))
    assert all(each.decision.exact for each in agent.history)


def test_the_decisions_do_not_depend_on_how_episodes_are_batched():
    data = srl.collect(GRID, srl.baseline_policy(GRID), 330, seed=0)
    found = []
    for size in (330, 7):
        agent = grid_agent()
        batches = (data[start : start + size] for start in range(0, len(data), size))
        found.append([each.to_dict() for batch in batches for each in agent.observe(batch)])
    assert len(found[0]) == 3
    assert found[0] == found[1]
    assert any(each["passed"] for each in found[0])


def test_safe_ppo_learns_from_tables_with_only_its_spaces():
    env = gym.make("CartPole-v1")
    both = (env.observation_space, env.action_space)
    agent = srl.SafePPO("MlpPolicy", None, spaces=both, spec=srl.ReturnSpec.for_env(env), seed=0)
    for seed in range(25):
        data = srl.collect("CartPole-v1", agent.policy, 10, seed=seed)
        agent.observe(as_table(data, agent.spec))
    assert agent.history[-1].mean_return > 2 * agent.history[0].mean_return


def test_real_valued_actions_under_a_measured_range():
    env = gym.make("Pendulum-v1", max_episode_steps=5)
    both = (env.observation_space, env.action_space)
    agent = srl.SafePPO("MlpPolicy", None, spaces=both, seed=0, n_steps=32)
    for seed in range(4):
        data = srl.collect(env, agent.policy, 25, seed=seed)
        agent.observe(as_table(data, "auto") if seed % 2 else data)
    assert agent.num_episodes == 100
    assert any(each.decision.tested and each.decision.conditional for each in agent.history)


@pytest.mark.parametrize("size", [1, 50])
def test_episodes_that_come_again_are_left_out_even_after_a_load(size):
    for data in (table(EVEN, size, 0), srl.collect(GRID, srl.baseline_policy(GRID), size, seed=0)):
        agent = bandit_agent() if data.spec == COIN else grid_agent()
        agent.observe(data)
        agent.save("agent.zip")
        agent = srl.Daedalus.load("agent.zip")
        with pytest.warns(UserWarning, match=f"{size} of these episodes were observed before"):
            assert agent.observe(data) == []
        assert agent.num_episodes == size


def test_a_growing_file_gives_only_its_new_episodes():
    frame = table(EVEN, 90, 0).to_frame()
    agent = bandit_agent()
    agent.observe(srl.read_episodes(frame[:50], spec=COIN))
    with pytest.warns(UserWarning, match="50 of these episodes were observed before"):
        agent.observe(srl.read_episodes(frame, spec=COIN))
    assert agent.num_episodes == 90


def test_each_days_table_may_count_from_zero_but_not_come_back_under_other_ids():
    agent = bandit_agent(episodes_per_iteration=1000)
    for day in range(3):
        agent.observe(table(EVEN, 200, day, episode=np.arange(200)))
    with pytest.warns(UserWarning, match="200 of these episodes were observed before"):
        agent.observe(table(EVEN, 200, 1, episode=[f"order-{n}" for n in range(200)]))
    assert agent.num_episodes == 600


def test_equal_episodes_with_their_own_ids_all_count():
    agent = bandit_agent()
    for _ in range(30):
        agent.observe(table(EVEN, 1, seed=0))
    assert agent.num_episodes == 30


def test_a_foreign_policys_episodes_are_never_tested():
    foreign = srl.TabularPolicy.from_probs([[0.05, 0.45, 0.05, 0.45]] * 16)
    data = srl.collect(GRID, foreign, 300, seed=0)
    agent = grid_agent()
    for given in (data, as_table(data, data.spec)):
        with pytest.warns(UserWarning, match="300 of these episodes are left out"):
            assert agent.observe(given) == []
    assert agent.num_episodes == 0


def test_a_foreign_policy_that_agrees_on_one_action_cannot_fill_a_test():
    start = srl.TabularPolicy.from_probs([[0.5, 0.25, 0.25]])
    foreign = srl.TabularPolicy.from_probs([[0.5, 0.4, 0.1]])
    agent = bandit_agent(start=start, episodes_per_iteration=20)
    with warnings.catch_warnings(action="ignore"):
        for seed in range(200):
            agent.observe(table(foreign, 1, seed, chances=(1, 0, 0)))
    assert not agent.history


def test_against_the_incumbent_an_earlier_policys_episodes_only_train():
    agent = bandit_agent("incumbent", episodes_per_iteration=300)
    assert agent.observe(table(EVEN, 300, 0))[0].passed
    before = tested_count(agent)
    assert not any(each.tested for each in agent.observe(table(EVEN, 900, 1)))
    assert tested_count(agent) == before


def test_one_table_may_hold_two_of_its_policies():
    agent = bandit_agent(episodes_per_iteration=300)
    agent.observe(table(EVEN, 300, 0))
    frame = pd.concat([table(each, 40, 1).to_frame() for each in (EVEN, agent.policy)])
    agent.observe(srl.read_episodes(frame, spec=COIN))
    [waiting] = agent._progress.pending
    played_by = [f"{tag:016x}" for tag in waiting.behaviors]
    assert played_by == [EVEN.fingerprint] * 40 + [agent.policy.fingerprint] * 40


def test_a_table_that_is_sorted_by_its_rewards_cannot_pass():
    for seed in range(10):
        frame = table(EVEN, 1000, seed, chances=(0.5, 0.5)).to_frame()
        wins_first = srl.read_episodes(frame.sort_values("reward", ascending=False), spec=COIN)
        with warnings.catch_warnings(action="ignore"):
            assert not any(bandit_agent(0.65, keep_test_set=True).observe(wins_first))


def test_no_other_gate_tests_the_policy_on_the_table_that_it_learnt_from():
    data = table(EVEN, 300, 0)
    [decision] = bandit_agent(episodes_per_iteration=300).observe(data)
    with pytest.raises(ValueError, match="fitted on some of these episodes"):
        srl.SafetyGate(0.4).test(decision.policy, data)


def test_a_unit_is_never_both_trained_on_and_tested():
    agent = bandit_agent(0.1, episodes_per_iteration=300)
    rng = np.random.default_rng(0)
    for day in range(6):
        users = rng.integers(150 * (day + 1), size=300)  # old users come back
        trained_before = agent._progress.trained_on
        tests_before = len(agent.gate.tested)
        agent.observe(table(EVEN, 300, day, chances=(0.7, 0.3) if day else (0.4, 0.6), unit=users))
        for tested in agent.gate.tested[tests_before:]:
            assert identity.units(tested) is not None
            assert not identity.share_a_unit(tested, trained_before)
    assert len(agent.gate.tested) >= 2
    with pytest.raises(ValueError, match="only some of this agent's episodes have a unit"):
        agent.observe(table(agent.policy, 10, 7))


def test_it_keeps_to_a_limit_and_refuses_episodes_without_its_signal():
    limit = srl.Constraint("cost", at_most=1, limits=(0, 10))
    spec = srl.ReturnSpec.for_env(ROAD)
    agent = srl.Daedalus(
        srl.baseline_policy(ROAD), None, 12, constraints=[limit], spec=spec, seed=0
    )
    with pytest.raises(ValueError, match="no signal 'cost'"):
        agent.observe(srl.collect(ROAD, agent.policy, 10, seed=99))
    for seed in range(12):
        data = srl.collect(ROAD, agent.policy, 170, seed=seed, signals=["cost"])
        agent.observe(as_table(data, spec))
    assert srl.envs.exact_value(ROAD, agent.policy) > 15
    assert srl.envs.exact_cost(ROAD, agent.policy) <= 1


def test_it_keeps_to_masks():
    both = (spaces.Discrete(1), spaces.Discrete(3))
    agent = srl.Daedalus("TabularPolicy", None, spaces=both, action_masks=True, spec=COIN, seed=0)
    rng = np.random.default_rng(0)
    for _ in range(3):
        masks = np.column_stack([np.ones((200, 2), bool), rng.random(200) < 0.5])
        step = agent.policy.act(np.zeros(200, int), action_masks=masks, rng=rng)
        data = srl.Episodes.from_steps(
            episode=next(IDS) + np.arange(200),
            obs=np.zeros(200, int),
            action=step.action,
            action_log_prob=step.log_prob,
            action_masks=masks,
            reward=step.action / 2,
            spec=COIN,
        )
        agent.observe(data)
    assert agent.policy.log_prob(0, 2, action_masks=[1, 1, 1]) > np.log(0.6)
    assert agent.policy.log_prob(0, 2, action_masks=[1, 1, 0]) == -np.inf
    with pytest.raises(ValueError, match="action_masks=True"):
        srl.Daedalus("TabularPolicy", None, spaces=both, spec=COIN).observe(data)


def test_it_goes_back_when_the_world_changes():
    agent = bandit_agent()
    for seed in range(4):
        agent.observe(table(agent.policy, 100, seed))
    assert agent.policy.fingerprint != EVEN.fingerprint
    agent.observe(table(agent.policy, 100, 9, chances=(0.9, 0.1)))
    assert agent.history[-1].went_back


def test_one_bad_episode_among_an_earlier_policys_does_not_send_it_back():
    both = (spaces.Discrete(1), spaces.Discrete(2))
    options = {"spec": COIN, "episodes_per_iteration": 50, "n_steps": 32, "seed": 0}
    agent = srl.SafePPO("MlpPolicy", None, 0.2, spaces=both, **options)
    start = agent.policy
    assert agent.observe(table(start, 100, 0))[-1].passed
    agent.observe(table(start, 49, 1))
    agent.observe(table(agent.policy, 1, 2, chances=(0, 0)))
    assert len(agent.history) == 3
    assert not agent.history[-1].went_back


def test_an_agent_that_is_left_with_one_training_episode_learns_on():
    both = (spaces.Discrete(1), spaces.Discrete(2))
    options = {"spec": COIN, "episodes_per_iteration": 50, "n_steps": 32, "seed": 0}
    agent = srl.SafePPO("MlpPolicy", None, 0.2, spaces=both, **options)
    agent.observe(table(agent.policy, 50, 0))
    agent._progress = dataclasses.replace(agent._progress, train=agent._progress.train[:1])
    assert agent.observe(table(agent.policy, 100, 1))[-1].tested


def call_members(rows):
    return np.where(rows[["member"]], [1, 0, 0], [0, 0, 1])


def test_it_improves_a_rule_on_raw_rows_from_daily_files():
    rule = srl.from_function(call_members, labels=offers.OFFERS)
    start = srl.policies.exploring(rule, 0.6)
    agent = srl.Daedalus(start, None, spec=COIN, episodes_per_iteration=3000, seed=0)
    rng = np.random.default_rng(0)
    for day in range(3):
        rows = offers.customers(3000, rng)
        step = agent.policy.act(rows, rng=rng)
        chosen = step.action[:, None] == np.array(offers.OFFERS)
        sales = rng.random(3000) < offers.chances(rows)[chosen]
        log = rows.assign(action=step.action, action_prob=np.exp(step.log_prob), reward=1 * sales)
        log.assign(episode=[f"{day}-{n}" for n in range(3000)]).to_csv("day.csv", index=False)
        agent.observe(srl.read_episodes("day.csv", spec=COIN, features=offers.FEATURES))
        agent.save("agent.zip")
        agent = srl.Daedalus.load("agent.zip", custom_objects={"rule": rule})

    def value(policy):
        rows = offers.customers(5000, np.random.default_rng(1))
        log_probs = [policy.log_prob(rows, [offer] * 5000) for offer in offers.OFFERS]
        return (np.exp(log_probs).T * offers.chances(rows)).sum(axis=1).mean()

    assert value(agent.policy) > value(start) + 0.04


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: srl.Daedalus("TabularPolicy", None, spec=COIN), r"spaces=\(observation_space"),
        (lambda: srl.Daedalus(EVEN, None), "needs the limits of the return"),
        (lambda: srl.Daedalus(EVEN, GRID, action_masks=True), "go with env=None"),
        (lambda: bandit_agent(spaces=(spaces.Discrete(1), spaces.Discrete(3))), "does not fit"),
        (lambda: bandit_agent().learn(100), "observe"),
        (lambda: bandit_agent().observe([1, 2]), "build it with collect"),
        (lambda: bandit_agent().observe(table(EVEN, 3, 0, episode=None)), "have no ids"),
        (
            lambda: bandit_agent().observe(table(EVEN, 3, 0, weight=[1, 2, 1], max_weight=2)),
            "sampling weights",
        ),
        (
            lambda: grid_agent().observe(
                srl.collect(GRID, srl.baseline_policy(GRID), 5, spec=srl.ReturnSpec(3, (-1, 0)))
            ),
            "cut after 3 steps",
        ),
        (lambda: srl.policies.exploring(EVEN, 0), r"in \(0, 1\]"),
    ],
)
def test_bad_input_is_refused_by_name(build, message):
    with pytest.raises(ValueError, match=message):
        build()
