"""Running the candidate: pairs from the same seeds, and a test that stops early."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import yaml
from distributed import LocalCluster
from stable_baselines3 import PPO, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import safe_rl as srl
from experiments import audit, audit_live
from helpers import SIMPLE
from safe_rl import _parallel
from safe_rl.bounds import lower_bound
from safe_rl.data.collect.pairs import Pairs
from safe_rl.data.collect.source import Source
from safe_rl.env_checks import recipes
from safe_rl.envs.gridworld import towards_goal
from safe_rl.gate.sequential import OnPolicyTest

LEFT, RIGHT = (srl.TabularPolicy.from_probs([row]) for row in ([1, 0], [0, 1]))
EVEN, WIDE = srl.TabularPolicy.from_probs([[0.5, 0.5]]), srl.ReturnSpec(9, (0, 2))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Draws(gym.Env):
    """Pays a fresh draw and the action. Action 1 also ends an episode sooner."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)
    fails_at = np.inf

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return 0, {}

    def draw(self):
        return self.np_random.random()

    def step(self, action):
        Draws.fails_at -= 1
        if Draws.fails_at < 0:
            raise RuntimeError("the simulator broke")
        self.steps, draw = self.steps + 1, self.draw()
        return 0, (draw + action) * (self.steps == 1), self.steps >= 3 - action, False, {}


class Global(Draws):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            np.random.seed(seed % 2**32)  # noqa: NPY002
        return super().reset(seed=seed)

    def draw(self):
        return np.random.random()  # noqa: NPY002


def pairs_of(env, policies=(RIGHT, LEFT), episodes=60):
    arms = [(Source(env, policy), policy) for policy in policies]
    pairs = Pairs(arms, WIDE, episodes, seed=0, n_jobs=None, remember=srl.SafetyGate(0).remember)
    blocks = [np.column_stack(block) for block in pairs.blocks(lambda data: data.returns)]
    return np.concatenate(blocks), " ".join(pairs.assumptions)


def paired_test(gate, spec, episodes):
    delta = gate.spend()
    return OnPolicyTest.start(gate.plan(), spec, delta=delta, max_episodes=episodes, paired=True)


def by_arm(outcomes):
    return {"candidate": outcomes[:, :1], "incumbent": outcomes[:, 1:]}


@pytest.mark.parametrize(
    "env",
    [Draws, Draws(), gym.vector.SyncVectorEnv([Draws] * 7), make_vec_env(Draws, 3)],
    ids=["factory", "object", "vector", "VecEnv"],
)
def test_each_pair_shares_its_noise_and_no_other_does(env):
    returns, _ = pairs_of(env)
    assert returns[:, 0] - returns[:, 1] == pytest.approx(np.ones(60), abs=1e-6)
    assert len(np.unique(returns[:, 1])) == 60


def test_noise_that_copies_share_is_not_paired():
    returns, notes = pairs_of(Global)
    assert "seeds of its own" in notes
    assert not set((returns[:, 0] - 1).round(9)) & set(returns[:, 1].round(9))
    assert not Source(gym.make_vec("CartPole-v1", 4)).seeds_each_copy()
    returns, _ = pairs_of(Draws, (EVEN, EVEN))
    assert set((returns[:, 0] - returns[:, 1]).round()) == {-1, 0, 1}  # the actions' coins differ


def test_copies_that_replay_their_noise_are_refused():
    class Listed(Draws):
        def __init__(self):
            self.draw = iter(np.random.default_rng(0).random(999).tolist()).__next__

    live = srl.SafeDeployment(LEFT, Listed, 0.55, spec=WIDE, seed=0)
    with pytest.raises(ValueError, match="not independent"):
        live.propose(LEFT, 500, run_candidate=True)


@pytest.mark.parametrize("relative", [True, False])
def test_the_bounds_are_betting_and_gaffke_at_half_of_delta_each(relative):
    x = np.random.default_rng(0).random((200, 2))
    values, low = (x[:, 0] - x[:, 1], -1) if relative else (x[:, 0], 0)
    gate = srl.SafetyGate("incumbent" if relative else 0.52)
    test = paired_test(gate, srl.ReturnSpec(1, (0, 1)), 200).update(by_arm(x[:150]))
    assert test.limits()[0] == pytest.approx(lower_bound(values[:150], 0.025, "betting", low=low))
    bound = test.update(by_arm(x[150:])).conclude(gate, LEFT).bound
    assert bound.lower == pytest.approx(lower_bound(values, 0.025, low=low))
    assert (bound.delta, bound.exact, gate.delta_spent) == (0.05, True, 0.05)


@pytest.mark.parametrize("scenario", audit_live.COMPARISONS)
def test_a_candidate_just_below_the_threshold_rarely_passes(scenario):
    assert audit.within_delta(audit_live.passes(scenario, range(12)), 12)


def test_it_stops_early_either_way_with_one_result_on_any_workers():
    def compare(old, new, n_jobs=None):
        live = srl.SafeDeployment(towards_goal(old), SIMPLE, seed=0, n_jobs=n_jobs)
        return live.propose(towards_goal(new), 5000, run_candidate=True)

    better, worse = compare(0.7, 0.9), compare(0.9, 0.7)
    assert (better.passed, worse.reason) == (True, "looks_worse")
    assert max(better.bound.episodes, worse.bound.episodes) < 200
    gain = np.diff([srl.envs.exact_value(SIMPLE, towards_goal(share)) for share in (0.7, 0.9)])
    assert 0 <= better.bound.lower < gain
    with (
        LocalCluster(n_workers=2, processes=False, dashboard_address=None, protocol="tcp") as dask,
        _parallel.cluster(dask.scheduler_address),
    ):
        assert compare(0.7, 0.9).bound == better.bound
    assert compare(0.7, 0.9, n_jobs=2).bound == better.bound


def test_an_automatic_range_covers_both_and_hides_no_loss():
    def limited():
        return gym.wrappers.TimeLimit(Draws(), 3)

    live = srl.SafeDeployment(LEFT, limited, spec="auto", seed=0, path="live.db")
    clipping = live.propose(RIGHT, 500, run_candidate=True).bound.clipping
    assert (live.policy is RIGHT, clipping.high > 2, clipping.above) == (True, True, 0)
    with pytest.raises(ValueError, match=rf"\[{clipping.low:g}, {clipping.high:g}\]"):
        srl.SafeDeployment.load("live.db").watch(rho_minus=99)
    for odd in ([-1e4, 0], [1, 1e4]):  # the candidate's loss, or the incumbent's win
        gate = srl.SafetyGate("incumbent")
        spec = srl.ReturnSpec(1, seen=(0, 1))
        history = by_arm(spec.normalise(np.array([odd, *[[1.0, 0.0]] * 99]))).copy
        test = paired_test(gate, spec, 100).update(history())
        test = test.covering(min(odd), max(odd), history)
        assert test.conclude(gate, LEFT).reason == "hidden_loss"


def test_an_env_that_fails_in_mid_test_changes_nothing_but_delta(monkeypatch):
    live = srl.SafeDeployment(LEFT, Draws, spec=WIDE, seed=0, path="live.db", probe=False)
    monkeypatch.setattr(Draws, "fails_at", 400)
    with pytest.raises(RuntimeError, match="incumbent runs on"):
        live.propose(RIGHT, 500, run_candidate=True)
    monkeypatch.setattr(Draws, "fails_at", np.inf)
    live = srl.SafeDeployment.load("live.db", Draws)
    assert (live.policy.fingerprint, live.gate.delta_spent) == (LEFT.fingerprint, 0.05)
    assert live.propose(RIGHT, 500, run_candidate=True).delta_spent == 0.05 + 0.05 / 6


def test_bad_input_costs_no_delta():
    env = VecNormalize(make_vec_env("CartPole-v1"))
    live = srl.SafeDeployment(PPO("MlpPolicy", env), env)
    for candidate, options, message in (
        (PPO("MlpPolicy", "Acrobot-v1"), {}, "does not fit"),
        (PPO("MlpPolicy", "CartPole-v1"), {}, "no statistics"),
        (live.policy, {"blend": True}, "not with data= or blend"),
    ):
        with pytest.raises(ValueError, match=message):
            live.propose(candidate, 100, run_candidate=True, **options)
    assert live.gate.delta_spent == 0


def zoo_run(name, gain, wrapper=None):
    """A CartPole run whose greedy policy balances well, or with a negative gain badly."""
    env = recipes.make(recipes.of("CartPole-v1", {"env_wrapper": wrapper}))
    model = PPO("MlpPolicy", env, policy_kwargs={"net_arch": []})
    model.policy.action_net.weight.data[:] = 0
    model.policy.action_net.weight.data[1, 2:4] = gain
    folder = Path(name, "ppo", "CartPole-v1_1")
    (folder / "CartPole-v1").mkdir(parents=True)
    model.save(folder / "CartPole-v1.zip")
    (folder / "CartPole-v1/args.yml").write_text(yaml.dump({"env": "CartPole-v1", "algo": "ppo"}))
    (folder / "CartPole-v1/config.yml").write_text(yaml.dump({"env_wrapper": wrapper}))
    return folder


def test_each_runs_under_its_own_wrappers(cli):
    old = zoo_run("old", -1)
    new = zoo_run("<new>", 1, "sb3_contrib.common.wrappers.TimeFeatureWrapper")
    flags = ["deploy", "--deterministic", "--run-candidate", "--seed", 0, "--json", "--incumbent"]
    code, out, _ = cli(*flags, old, "--candidate", new, "--record", "live.db", "--report", "r.html")
    decision, page = json.loads(out), Path("r.html").read_text("utf-8")
    assert (code, decision["bound"]["episodes"]) == (0, 16)
    assert "To serve it, add TimeFeatureWrapper" in page
    assert ("&lt;new&gt;" in page, "bound over time" in page, page.count("<img")) == (True, True, 3)
    assert cli(*flags, "live.db", "--candidate", old, "--record", "live.db")[0] == 1
    doubled = zoo_run("x", -1, [{"gymnasium.wrappers.ClipReward": {"min_reward": 2}}])
    code, _, error = cli(*flags, old, "--candidate", doubled)
    assert (code, "may change rewards" in error) == (2, True)


def test_a_log_that_does_not_cover_the_candidate_points_here(cli):
    old, new = zoo_run("old", -1), zoo_run("new", 1)
    flags = ["--incumbent", old, "--candidate", new, "--episodes", 200, "--report", "r.html"]
    code, out, _ = cli("deploy", "--deterministic", *flags)
    assert (code, "--run-candidate" in out) == (1, True)
    assert Path("r.html").read_text("utf-8").count("<img") == 5


def test_the_callback_runs_a_deterministic_learner_against_the_incumbent():
    env = gym.make("Pendulum-v1", max_episode_steps=5)
    model = TD3(
        "MlpPolicy", "Pendulum-v1", learning_starts=5, policy_kwargs={"net_arch": [8]}, seed=0
    )
    options = {"save_path": "gated", "deterministic": True, "margin": 20, "seed": 0}
    with pytest.raises(ValueError, match="run_candidate=True"):
        model.learn(10, callback=srl.SafetyCallback(env, **options))
    model.learn(10, callback=srl.SafetyCallback(env, run_candidate=True, **options))
    observation = np.float32([1, 0, 0])
    action = srl.load_policy("gated/certified_policy.zip").act(observation).action
    assert action == model.predict(observation, deterministic=True)[0]


def test_a_run_cannot_bring_an_easier_env_than_the_incumbents():
    old, new = zoo_run("old", 1), zoo_run("new", 1)
    (new / "CartPole-v1/config.yml").write_text("env_kwargs: {max_episode_steps: 5}")
    shutil.copy(old / "CartPole-v1.zip", "lone.zip")
    for incumbent in (old, "lone.zip"):
        live = srl.SafeDeployment(incumbent, "CartPole-v1", seed=0)
        with pytest.raises(ValueError, match="its arguments"):
            live.propose(new, 20, run_candidate=True)
