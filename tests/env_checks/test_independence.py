"""Episodes are independent draws, or the env is refused."""

import functools
import random
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

import safe_rl as srl
from safe_rl.env_checks.independence import check_unrelated

ANY = srl.TabularPolicy.from_probs([[0.5, 0.5]])
SPEC = srl.ReturnSpec(1, (0, 1))


class Lottery(gym.Env):
    """Pays a uniform draw, so two equal returns are one piece of noise counted twice."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)
    return_spec = SPEC

    def __init__(self, source=None):
        self.draw = source(self) if source else lambda: self.np_random.random()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, float(self.draw()), True, False, {}


def in_a_space(_):
    space = gym.spaces.Box(0, 1, (1,), np.float64, seed=1)
    return lambda: space.sample()[0]


def in_a_helper(env):
    env.parts = {"market": [np.random.default_rng(1)]}
    return lambda: env.parts["market"][0].random()


def global_numpy(_):
    np.random.seed(1)  # noqa: NPY002
    return np.random.random


def global_torch(_):
    torch.manual_seed(1)
    return lambda: torch.rand((), dtype=torch.float64)


def drawn_beforehand(_):
    return iter(np.random.default_rng(1).random(1000).tolist()).__next__


SOURCES = {
    "Generator": lambda _: np.random.default_rng(1).random,
    "RandomState": lambda _: np.random.RandomState(1).rand,
    "Random": lambda _: random.Random(1).random,
    "global random": lambda _: random.seed(1) or random.random,
    "space": in_a_space,
    "helper": in_a_helper,
    "global NumPy": global_numpy,
    "global torch": global_torch,
}
LOCAL = {
    "env": lambda makers: makers[0](),
    "factory": lambda makers: makers[0],
    "sync": gym.vector.SyncVectorEnv,
    "dummy": DummyVecEnv,
}
REMOTE = {
    "async": functools.partial(gym.vector.AsyncVectorEnv, context="fork"),
    "subproc": functools.partial(SubprocVecEnv, start_method="fork"),
}
KINDS = LOCAL | REMOTE


@pytest.fixture
def build():
    made = []

    def make(kind, *makers):
        made.append(KINDS[kind](list(makers)))
        return made[-1]

    yield make
    for env in made:
        if not callable(env):
            env.close()


@pytest.mark.parametrize(
    ("kind", "source"),
    [
        *((kind, source) for kind in LOCAL for source in SOURCES),
        *((kind, source) for kind in REMOTE for source in ("Generator", "global NumPy")),
    ],
)
def test_no_noise_is_used_twice_by_copies_blocks_or_collections(kind, source, build):
    make = functools.partial(Lottery, SOURCES[source])
    logs = [srl.collect(build(kind, make, make), ANY, 70, seed=s, n_envs=2) for s in (0, 1)]
    assert len(set((logs[0] + logs[1]).returns)) == 140


def test_workers_make_an_unpicklable_env_that_only_this_process_registered():
    def locked(env):
        env.lock = threading.Lock()
        return np.random.default_rng(1).random

    class Local(gym.Env):  # pickled by value, as a class in a script is
        observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)
        return_spec = SPEC

        def __init__(self):
            self.draw = locked(self)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return 0, {}

        def step(self, action):
            return 0, self.draw(), True, False, {}

    gym.register("Local-v0", Local)
    one, two = (srl.collect("Local-v0", ANY, 70, seed=0, n_envs=2, n_jobs=n) for n in (1, 2))
    assert len(set(two.returns)) == 70
    np.testing.assert_array_equal(one.returns, two.returns)


def test_an_agents_iterations_draw_fresh_noise():
    make = functools.partial(Lottery, SOURCES["Generator"])
    agent = srl.Daedalus(ANY, make, episodes_per_iteration=10, seed=0).learn(total_episodes=30)
    assert len({record.mean_return for record in agent.history}) == 3


def test_a_seeded_env_draws_what_its_seed_says_and_other_generators_stay_put():
    env, seeds = Lottery(), []
    env.spare = np.random.default_rng(5)
    env.reset = reset = lambda seed=None: seeds.append(seed) or Lottery.reset(env, seed=seed)
    before = random.getstate(), torch.get_rng_state().tolist()
    data = srl.collect(env, ANY, 20, seed=0)
    seeds = seeds[-21:]  # the probe's resets come first
    np.testing.assert_array_equal(data.returns, np.random.default_rng(seeds[0]).random(20))
    assert (seeds[1:], env.reset, data.assumptions) == ([None] * 20, reset, ())
    assert env.spare.random() == np.random.default_rng(5).random()
    assert (random.getstate(), torch.get_rng_state().tolist()) == before


@pytest.mark.parametrize("kind", KINDS)
def test_shared_noise_that_is_out_of_reach_is_refused(kind, build):
    make = functools.partial(Lottery, drawn_beforehand)
    if kind == "env":
        assert len(set(srl.collect(make(), ANY, 200, probe=False).returns)) == 200
    else:
        with pytest.raises(ValueError, match="in step"):
            srl.collect(build(kind, make, make), ANY, 200, seed=0, probe=False)


@pytest.mark.parametrize("copies", [2, 16])
@pytest.mark.parametrize("rate", [0.005, 0.5])
def test_independent_episodes_raise_no_alarm_and_copied_ones_do(copies, rate):
    rng, turns = np.random.default_rng(0), np.arange(4000) // copies
    for _ in range(100):
        check_unrelated(1.0 * (rng.random(4000) < rate), turns)
    with pytest.raises(ValueError, match="in step"):
        check_unrelated(
            np.isin(turns, rng.permutation(turns[-1])[: max(5, int(rate * 200))]) * 1.0, turns
        )


class Pinned(Lottery):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=3)


class PinnedUnlessTold(Lottery):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed or 3)


class PartlyPinned(Lottery):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start, self.draw = self.np_random.random(), random.Random(3).random
        return 0, {}


class Levels(Lottery):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.draw = random.Random(int(self.np_random.integers(8))).random
        return 0, {}


@pytest.mark.parametrize(
    ("kind", "make"),
    [*((kind, Pinned) for kind in KINDS), ("env", PinnedUnlessTold), ("factory", PartlyPinned)],
)
def test_an_env_that_replays_its_noise_in_every_episode_is_refused(kind, make, build):
    with pytest.raises(ValueError, match="reseeds itself"):
        srl.collect(build(kind, make, make), ANY, 100, seed=0)


def test_deterministic_envs_and_random_levels_are_not_taken_for_that():
    def constant(_):
        return lambda: 0.25

    assert not srl.collect(lambda: Lottery(constant), ANY, 100).assumptions
    assert "that one draw" in srl.collect(lambda: Pinned(constant), ANY, 100).assumptions[0]
    for seed in range(20):
        assert len(set(srl.collect(Levels, ANY, 100, seed=seed).returns)) > 4


class Scaled(gym.wrappers.NormalizeReward):
    pass


@pytest.mark.parametrize("kind", ["sync", "dummy", *REMOTE])
def test_a_running_normaliser_in_any_copy_is_refused(kind, build):
    def frozen():
        env = Scaled(Lottery(lambda _: lambda: 0.0))
        env.update_running_mean = False
        return env

    with pytest.raises(ValueError, match="Scaled makes each episode depend"):
        srl.collect(build(kind, frozen, lambda: gym.Wrapper(Scaled(Lottery()))), ANY, 4, spec=SPEC)
    assert len(srl.collect(build(kind, frozen, Lottery), ANY, 4, spec=SPEC)) == 4


def test_lives_of_one_game_and_one_env_in_two_places_are_refused():
    with pytest.raises(ValueError, match="terminal_on_life_loss=False"):
        srl.collect(gym.Wrapper(EpisodicLifeEnv(Lottery())), ANY, 4, spec=SPEC)
    only = Lottery()
    for env in (lambda: only, gym.vector.SyncVectorEnv([lambda: only] * 2)):
        with pytest.raises(ValueError, match="again and again"):
            srl.collect(env, ANY, 4)


def test_an_env_may_hold_an_object_of_a_class_without_a_module():
    env = gym.Wrapper(gym.make("CartPole-v1"))
    env.body = eval("type('Body', (), {})", {})()
    assert not hasattr(type(env.body), "__module__")
    data = srl.collect(env, srl.baseline_policy(env), 3, spec=srl.ReturnSpec(500, (0, 1)), seed=0)
    assert len(data) == 3
