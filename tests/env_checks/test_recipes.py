"""A policy runs under the wrappers that it was trained under."""

import gymnasium as gym
import pytest
from gymnasium.wrappers import ClipReward, TimeLimit
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3.common.vec_env import DummyVecEnv

import safe_rl as srl
from safe_rl.data.collect.source import Source
from safe_rl.env_checks import recipes

CAR, SPEC = "MountainCar-v0", srl.ReturnSpec(200, (-1, 0))  # at random, every step pays −1


class Scale(gym.RewardWrapper):
    def __init__(self, env, factor=0.5):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return self.factor * reward


def limit(steps):
    return {"gymnasium.wrappers.TimeLimit": {"max_episode_steps": steps}}


def scale(**kwargs):
    return {f"{__name__}.Scale": kwargs}


def recipe(*wrappers):
    return recipes.of(CAR, {"env_wrapper": list(wrappers)})


def value(env, *wrappers):
    policy = srl.baseline_policy(CAR)
    policy = policy.with_provenance(env_recipe=recipe(*wrappers))
    return srl.collect(env, policy, 1, seed=0, spec=SPEC).returns[0]


@pytest.mark.parametrize("env", [lambda: CAR, lambda: gym.make(CAR), lambda: lambda: gym.make(CAR)])
def test_every_listed_wrapper_is_applied(env):
    assert value(env(), limit(8)) == -8
    assert value(env(), limit(8), scale(), scale()) == -2
    assert value(env(), scale(factor=0.25), limit(8), scale()) == -1


def test_none_is_applied_twice():
    def whole():
        return Scale(TimeLimit(gym.make(CAR), 8))

    for env in (whole(), DummyVecEnv([whole]), gym.vector.SyncVectorEnv([whole])):
        assert value(env, limit(8), scale(factor=0.5)) == -4
    assert value(whole(), limit(8), scale(), scale()) == -2


def test_an_env_that_cannot_become_the_runs_is_refused():
    for env, wrappers in (
        (Scale(gym.make(CAR), 0.1), [scale()]),
        (Scale(gym.make(CAR)), [scale(factor=0.1)]),
        (Scale(gym.make(CAR)), [limit(8), scale()]),
        (ClipReward(gym.make(CAR), -1, 0), [{"gym.wrappers.ClipReward": {"min_reward": -0.5}}]),
    ):
        with pytest.raises(ValueError, match="other arguments or in another place"):
            value(env, *wrappers)
    mixed = DummyVecEnv([lambda: TimeLimit(gym.make(CAR), 8), lambda: gym.make(CAR)])
    with pytest.raises(ValueError, match=r"TimeLimit\(max_episode_steps=8\); wrap each"):
        value(mixed, limit(8))


def test_a_source_names_the_wrappers_that_it_lacks():
    timed = "sb3_contrib.common.wrappers.TimeFeatureWrapper"
    source = Source(TimeFeatureWrapper(Scale(gym.make(CAR))))
    assert source.lacks(recipe(limit(200), scale(), timed)) == source.lacks(None) == []
    assert source.lacks(recipe(limit(8), scale(), scale(), {timed: {"test_mode": True}})) == [
        "TimeLimit(max_episode_steps=8)",
        "Scale",
        "TimeFeatureWrapper(test_mode=True)",
    ]
    workers = gym.vector.AsyncVectorEnv([lambda: Scale(gym.make(CAR))], context="fork")
    assert Source(workers).lacks(recipe(scale(), limit(8))) == ["TimeLimit(max_episode_steps=8)"]
    workers.close()


def trained_under(*wrappers, **kwargs):
    policy = srl.baseline_policy(CAR)
    return policy.with_provenance(
        env_recipe=recipes.of(CAR, {"env_wrapper": list(wrappers), "env_kwargs": kwargs})
    )


def played_by(policy, env=CAR, seed=0):
    return srl.collect(env, policy, 4, seed=seed, spec=SPEC)


def assumed(policy, data):
    return [note for note in srl.hcope(policy, data).notes if "own env" in note]


@pytest.mark.parametrize(
    ("candidate", "logger", "message"),
    [
        (trained_under(limit(8)), [], "limit of 8 steps, and the log has an episode of 200"),
        (trained_under(max_episode_steps=8), [limit(9)], "limit of 8 steps"),
        (trained_under(scale()), [], r"under Scale\(\), and these episodes were played without"),
        (trained_under(scale(), scale()), [scale()], "played without"),
        (trained_under(scale(factor=0.9)), [scale(factor=0.1)], r"under Scale\(factor=0.1\), so"),
    ],
)
def test_episodes_from_other_wrappers_do_not_test_a_candidate(candidate, logger, message, tmp_path):
    played_by(trained_under(*logger)).save(tmp_path / "log")
    data, gate = srl.Episodes.load(tmp_path / "log"), srl.SafetyGate(-150)
    live = srl.SafeDeployment(srl.baseline_policy(CAR), None, -150)
    for test in (gate.test, srl.hcope, lambda policy, data: live.propose(policy, data=data)):
        with pytest.raises(ValueError, match=message):
            test(candidate, data)
    assert gate.delta_spent == live.gate.delta_spent == 0


def test_wrappers_that_a_log_cannot_show_are_stated():
    candidate = trained_under(limit(8), scale(factor=0.25), goal_velocity=0.01)
    own = played_by(candidate)
    assert assumed(candidate, own) == []
    (note,) = assumed(candidate, srl.read_episodes(own.to_frame(), spec=SPEC))
    assert "with goal_velocity=0.01, Scale(factor=0.25):" in note
    by_hand = Scale(gym.make(CAR, max_episode_steps=8))
    (note,) = assumed(candidate, played_by(trained_under(), by_hand))
    assert "Scale(factor=0.25):" in note
    with pytest.raises(ValueError, match="played without"):
        srl.hcope(candidate, own + played_by(trained_under(limit(8)), seed=1))


def test_a_wrapper_that_only_watches_is_not_asked_of_a_log():
    candidate = trained_under("stable_baselines3.common.monitor.Monitor")
    assert assumed(candidate, played_by(trained_under())) == []


def test_collect_scores_a_candidate_under_its_own_wrappers(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trained_under(limit(8)).save("short.zip")
    trained_under(limit(9)).save("long.zip")
    command = ["collect", "--env", CAR, "--candidate", "short.zip", "--episodes", 3, "-o"]
    assert cli(*command, "a.zip")[0] == 0
    assert set(srl.Episodes.load("a.zip").lengths) == {8}
    code, _, err = cli(*command, "b.zip", "--policy", "long.zip")
    assert (code, "time limit of 8" in err) == (2, True)
