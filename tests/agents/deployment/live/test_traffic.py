"""`act` and `reward` of a deployment that logs, on SQLite and on PostgreSQL."""

import os
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from live_helpers import COIN, EVEN, THREE_STEPS, deployed, serve
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

import safe_rl as srl

RULE = srl.from_function(lambda rows: [[1, 0]] * len(rows), labels=["call", "e'mail"])


def play(live, episode, steps):
    return [live.act(0, episode=episode).action for _ in range(steps)]


def test_rewards_join_their_steps_out_of_order_and_from_another_process(place):
    live = deployed(place, THREE_STEPS)
    other = srl.SafeDeployment.load(place)
    actions = [*play(live, "a", 2), *play(other, "a", 1)]
    assert other.reward("a", 0.5, done=True) == "open"
    assert live.reward("a", 0.25, step=0) == "open"
    assert live.reward("a", 0.25, step=0) == "open"
    assert len(live.episodes()) == 0
    assert other.reward("a", -1, step=1) == "settled"
    data = live.episodes()
    assert data.rewards.tolist() == [0.5, -1, 0.5]
    assert data.actions.tolist() == actions
    assert np.exp(data.all_log_probs).tolist() == [[0.5, 0.5]] * 3
    assert f"{data.behaviors[0]:016x}" == EVEN.fingerprint
    assert any("within 3600 seconds" in note for note in data.assumptions)


def test_a_call_that_is_tried_again_with_its_key_counts_once(place):
    live = deployed(place, THREE_STEPS)
    with ThreadPoolExecutor(4) as pool:
        steps = list(pool.map(lambda _: live.act(0, episode=7, key="k"), range(16)))
        list(pool.map(lambda _: live.reward(7, 1, done=True, key="k"), range(16)))
    assert all(step == steps[0] for step in [*steps, live.act(0, episode=7, key="k")])
    assert live.episodes().rewards.tolist() == [1]
    assert live.status()["episodes"]["late_share"] == 0


def test_racing_rewards_all_add_up(place):
    live = deployed(place)
    play(live, "a", 1)
    servers = [srl.SafeDeployment.load(place) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda server: server.reward("a", 1 / 64), servers * 8))
    live.reward("a", 0, done=True)
    assert live.episodes().returns.tolist() == [0.5]


def test_episodes_stop_at_the_first_that_is_unsettled(place, pass_the_wait):
    live = deployed(place, default_reward=0.25)
    for episode in "abc":
        play(live, episode, 1)
    live.reward("c", 1, done=True)
    live.reward("a", 0, done=True)
    assert live.episodes().returns.tolist() == [0]
    pass_the_wait()
    assert live.episodes().returns.tolist() == [0, 0.25, 1]


def test_a_late_reward_is_counted_and_changes_nothing(place, pass_the_wait):
    live = deployed(place)
    for episode in "abcd":
        play(live, episode, 1)
    live.reward("a", 1, done=True)
    assert live.status()["episodes"]["open"] == 3
    pass_the_wait()
    assert live.reward("b", 1, done=True) == "late"
    assert live.episodes().returns.tolist() == [1, 0, 0, 0]
    counts = live.status()["episodes"]
    assert [counts[name] for name in ("open", "settled", "waiting", "needed")] == [0, 4, 4, 96]
    assert (counts["late_share"], counts["never_share"]) == (0.25, 0.5)


def test_without_a_default_an_incomplete_episode_is_the_worst(pass_the_wait):
    live = deployed(None, THREE_STEPS, default_reward=None)
    for episode, steps, done in (("whole", 1, True), ("cut off", 1, False), ("gap", 2, True)):
        play(live, episode, steps)
        live.reward(episode, 1, done=done)
    pass_the_wait()
    assert live.episodes().returns.tolist() == [1, -3, -3]


def test_the_spec_of_the_episodes_does_not_depend_on_whether_any_is_unreported(pass_the_wait):
    live = deployed(None, THREE_STEPS, default_reward=0.0)
    serve(live, 3)
    before = live.episodes().spec
    play(live, "refused", 1)
    with pytest.raises(ValueError, match="reward"):
        live.reward("refused", -5, done=True)
    pass_the_wait()
    assert live.episodes().columns["unreported_return"].any()
    assert live.episodes().spec == before


def test_a_report_that_was_refused_counts_as_the_worst_until_it_is_corrected(pass_the_wait):
    live = deployed(None, THREE_STEPS, default_reward=0.0)
    for episode, wrong in (("left", -5), ("corrected", np.nan), ("too high", 5)):
        play(live, episode, 1)
        with pytest.raises(ValueError, match="reward"):
            live.reward(episode, wrong, done=True)
    live.reward("corrected", -1, done=True)
    for episode, key in (("only closed", None), ("another report", "loss")):
        play(live, episode, 1)
        with pytest.raises(ValueError, match="reward"):
            live.reward(episode, -5, key=key)
        assert live.reward(episode, 0.5 if key else 0, done=True) == "open"
    pass_the_wait()
    assert live.episodes().returns.tolist() == [-3, -1, -3, -3, -3]


def test_a_stand_in_is_small_under_a_discount_and_keeps_to_every_limit(pass_the_wait):
    limits = [
        srl.Constraint("return", statistic="cvar", alpha=0.2, at_least=-1, limits=(-2, 2)),
        srl.Constraint("cost", at_most=1, limits=(0, 10)),
        srl.Constraint("cost", statistic="chance", at_most=0.5),
    ]
    spec = srl.ReturnSpec(200, (-1, 1), gamma=0.9)
    live = deployed(None, spec, default_reward=None, constraints=limits, episodes_per_iteration=5)
    play(live, "long", 150)
    for episode in range(5):
        play(live, episode, 1)
        live.reward(episode, 0, signals={"cost": 11})
    pass_the_wait()
    data = live.episodes()
    assert data.returns.tolist() == [-2] * 6
    assert data.rewards.min() == -2
    assert len(live.learn()) == 1


def test_a_missing_signal_is_the_worst_even_with_a_default_reward(pass_the_wait):
    live = deployed(
        None, THREE_STEPS, constraints=[srl.Constraint("cost", at_most=1, limits=(0, 9))]
    )
    for episode, signals in (("told", {"cost": 2}), ("untold", None)):
        play(live, episode, 1)
        live.reward(episode, 0, done=True, signals=signals)
    play(live, "too much", 1)
    with pytest.raises(ValueError, match="outside its declared limits"):
        live.reward("too much", 0, done=True, signals={"cost": 10})
    pass_the_wait()
    assert live.episodes().signals["cost"].tolist() == [2, 9, 9]


def test_steps_past_the_horizon_are_served_and_do_not_count():
    live = deployed(None)
    for reward in (1, 0.5):
        play(live, "a", 1)
        live.reward("a", reward, done=reward < 1)
    assert live.episodes().returns.tolist() == [1]


def test_an_episode_keeps_its_policy_across_a_promotion(place):
    live = deployed(place, THREE_STEPS, rho_minus=-2.5)
    play(live, "old", 1)
    trial = live.stage(srl.TabularPolicy.from_probs([[0, 1]]))
    while trial.record(trial.assign(), 3) == "running":
        pass
    other = srl.SafeDeployment.load(place)
    assert other.act(0, episode="old").log_prob == np.log(0.5)
    assert other.act(0, episode="new").log_prob == 0


@pytest.mark.parametrize("kind", ["frames", "recurrent"])
def test_a_policys_memory_follows_its_episode_from_process_to_process(kind, tmp_path):
    if kind == "frames":
        model = PPO("MlpPolicy", VecFrameStack(make_vec_env("CartPole-v1"), 3), seed=0)
    else:
        small = {"lstm_hidden_size": 8}
        model = RecurrentPPO("MlpLstmPolicy", "CartPole-v1", policy_kwargs=small, seed=0)
    model.policy.action_net.weight.data *= 100
    policy = srl.from_sb3(model, frame_stack=3 if kind == "frames" else 1)
    servers = [deployed("live.db", srl.ReturnSpec(9, (0, 1)), start=policy)]
    servers.append(srl.SafeDeployment.load("live.db"))
    rng = np.random.default_rng(0)
    for step in range(6):
        for episode in "ab":
            servers[step % 2].act(rng.normal(size=4), episode=episode)
            servers[0].reward(episode, 1, done=step == 5)
    data = servers[0].episodes()
    replayed = policy.log_prob(data.observations, data.actions, steps=data.steps)
    assert data.log_probs == pytest.approx(replayed, abs=1e-5)


def test_nested_observations_and_real_valued_actions_come_back_as_they_were(place):
    seen = spaces.Dict(place=spaces.Box(-1, 1, (2,)), gear=spaces.Discrete(3))
    both = (seen, gym.make("Pendulum-v1").action_space)
    agent = srl.SafePPO("MultiInputPolicy", None, spaces=both, spec=COIN, seed=0)
    live = agent.deploy(place, wait=60)
    step = live.act({"place": [0.5, -0.25], "gear": 2}, episode="a", key=0)
    assert live.act({"place": [0, 0], "gear": 0}, episode="a", key=0).action == step.action
    live.reward("a", 1, done=True)
    data = live.episodes()
    assert data.observations["place"].tolist() == [[0.5, -0.25]]
    assert data.actions.tolist() == [step.action.tolist()]
    assert data.log_probs == pytest.approx(live.policy.log_prob(data.observations, data.actions))


def test_ids_and_features_stay_data(place):
    live = deployed(place, start=srl.policies.exploring(RULE, 1))
    nasty = "x'); DROP TABLE events; -- %s ? \\ é"
    step = live.act({nasty: nasty, "$array": 1}, episode=nasty, key=nasty, unit=nasty)
    live.reward(nasty, 1, done=True, signals={nasty: 2}, key=nasty)
    data = live.episodes()
    assert data.observations[nasty].tolist() == data.columns["episode_id"].tolist() == [nasty]
    assert data.action_labels[data.actions[0]] == step.action


def test_a_feature_keeps_its_kind_and_may_be_left_out(place):
    live = deployed(place, start=srl.policies.exploring(RULE, 0.5))
    other = srl.SafeDeployment.load(place, custom_objects={"rule": RULE})
    live.act({"age": 40, "city": "Lyon"}, episode="a")
    with pytest.raises(ValueError, match="age is 'old', and this feature has held numbers"):
        other.act({"age": "old"}, episode="b")
    with pytest.raises(ValueError, match="first episode had no unit"):
        other.act({"age": 1}, episode="b", unit="ann")
    other.act({"age": 1}, episode="b")
    for episode in "ab":
        live.reward(episode, 0, done=True)
    assert live.episodes().observations["city"].tolist() == ["Lyon", ""]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda live: live.reward("nobody", 1), "is unknown"),
        (lambda live: live.act(0, episode="settled"), "takes no more steps"),
        (lambda live: live.reward("open", 1.5), r"outside the declared range \[0, 1\]"),
        (lambda live: live.reward("open", 1, step=1), "count them from 0"),
        (lambda live: live.reward("open", 1, done="no"), "True or False"),
        (lambda live: live.reward("open", 0, signals={"unreported_return": 0}), "rename"),
        (lambda live: live.act([0, 0], episode="new"), "one observation"),
        (lambda live: live.act([[0.5]], episode="new"), "the observations have shape"),
        (lambda live: live.act(0.5, episode="new"), "does not fit"),
        (lambda live: live.act(9, episode="new"), "outside the policy's space"),
        (lambda live: live.act(0, episode="x" * 201), "1 to 200 characters"),
        (lambda live: live.act(0, episode="a\0b"), "printable"),
        (lambda live: live.act(0, episode=1.5), "whole number"),
        (lambda live: live.act(0, episode="new", action_masks=[1, 0]), "action_masks=True"),
        (lambda live: live.act(0, key="k"), "go with episode="),
        (lambda live: srl.SafeDeployment(EVEN).act(0, episode="a"), r"agent\.deploy"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_lost(call, message):
    live = deployed(None)
    play(live, "settled", 1)
    live.reward("settled", 1, done=True)
    play(live, "open", 1)
    with pytest.raises(ValueError, match=message):
        call(live)
    live.reward("open", 0.5, done=True, signals=pd.Series({"a": 1, "b": 2}))
    assert live.episodes().returns.tolist() == [1, 0.5]
    assert live.status()["episodes"]["open"] == 0


def test_open_episodes_are_limited_until_they_settle(place, pass_the_wait):
    live = deployed(place, max_open=3)
    for episode in "abc":
        play(live, episode, 1)
    with pytest.raises(ValueError, match="max_open"):
        play(live, "d", 1)
    pass_the_wait()
    play(live, "d", 1)
    assert len(live.episodes()) == 3


def test_forked_workers_log_beside_their_parent(place):
    live = deployed(place)
    serve(live, 2)
    children = []
    for worker in range(2):
        if child := os.fork():
            children.append(child)
            continue
        try:
            for number in range(20):
                play(live, f"{worker}-{number}", 1)
                live.reward(f"{worker}-{number}", 1, done=True)
        finally:
            os._exit(0)
    serve(live, 20)
    for child in children:
        os.waitpid(child, 0)
    assert len(live.episodes()) == 62


def test_a_record_without_its_episodes_file_is_refused_and_so_is_the_other_way():
    serve(deployed("live.db"), 1)
    os.rename("live.db", "moved.db")
    with pytest.raises(ValueError, match=r"moved\.db\.episodes is missing"):
        srl.SafeDeployment.load("moved.db")
    with pytest.raises(ValueError, match="episodes of another deployment"):
        deployed("live.db")


def test_nothing_is_acknowledged_into_a_file_that_was_replaced():
    live = deployed("live.db")
    serve(live, 1)
    deployed("other.db")
    os.replace("other.db.episodes", "live.db.episodes")
    with pytest.raises(OSError, match="was replaced"):
        serve(live, 1)
