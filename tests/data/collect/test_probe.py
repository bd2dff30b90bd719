"""Envs with state that outlives a reset are refused, and envs without it are not."""

import contextlib
import functools
import itertools
import random
import threading

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnvWrapper

import safe_rl as srl

SPEC = srl.ReturnSpec(1, (0, 1))
WIDE = srl.ReturnSpec(3, (-200, 200))
EVEN = srl.TabularPolicy.from_probs([[0.5, 0.5]])
NEVER = srl.TabularPolicy.from_probs([[1.0, 0.0]])
ALWAYS = srl.TabularPolicy.from_probs([[0.0, 1.0]])
ROWS = np.random.default_rng(0).random(5000)
REFUSAL = r"keeps state from one episode to the next.*self\.np_random.*probe=False"


class Customers(gym.Env):
    """Action 1 pays a customer's value. This one draws the customer as it should."""

    observation_space = gym.spaces.Discrete(1)
    action_space = gym.spaces.Discrete(2)
    return_spec = SPEC

    def next_value(self):
        return self.np_random.choice(ROWS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.value = float(self.next_value())
        return 0, {}

    def step(self, action):
        return 0, self.value if action else 0.5, True, False, {}


class OwnCursor(Customers):
    at = 0

    def next_value(self):
        self.at += 1
        return ROWS[self.at]


class RestartedBySeed(OwnCursor):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.at = 0
        return super().reset(seed=seed)


class Alternating(OwnCursor):
    def next_value(self):
        self.at += 1
        return self.at % 2


class AdvancedAtTheEnd(OwnCursor):
    def next_value(self):
        return ROWS[self.at]

    def step(self, action):
        self.at += 1
        return super().step(action)


class OnlyAChance(OwnCursor):
    def step(self, action):
        return 0, float(self.np_random.random() < self.value), True, False, {}


class Sorted(OnlyAChance):
    def next_value(self):
        self.at += 1
        return self.at / 2000


class SortedOnTheClass(OnlyAChance):
    def next_value(self):
        SortedOnTheClass.at += 1
        return SortedOnTheClass.at % 2000 / 2000


class Locked(OwnCursor):
    def __init__(self):
        self.lock = threading.Lock()


class ClassCursor(Customers):
    at = 0

    def next_value(self):
        ClassCursor.at += 1
        return ROWS[ClassCursor.at]


cursor = 0


class GlobalCursor(Customers):
    def next_value(self):
        global cursor
        cursor += 1
        return ROWS[cursor]


class FromIterator(Customers):
    def __init__(self, rows):
        self.rows = rows

    def next_value(self):
        return next(self.rows)


class FromQueue(FromIterator):
    def next_value(self):
        return self.rows.pop()


class CursorWrapper(gym.Wrapper):
    at = 0

    def reset(self, **options):
        result = self.env.reset(**options)
        self.at += 1
        self.unwrapped.value = ROWS[self.at]
        return result


def in_a_wrapper():
    return CursorWrapper(Customers())


def own_generator():
    return FromIterator(value for value in ROWS)


KINDS = {
    "factory": lambda make: make,
    "object": lambda make: make(),
    "sync": lambda make: gym.vector.SyncVectorEnv([make] * 2),
    "dummy": lambda make: DummyVecEnv([make] * 2),
    "async": lambda make: gym.vector.AsyncVectorEnv([make] * 2, context="fork"),
    "subproc": lambda make: SubprocVecEnv([make] * 2, start_method="fork"),
}


def collect(kind, make, policy=EVEN, **options):
    env = KINDS[kind](make)
    with contextlib.nullcontext() if callable(env) else contextlib.closing(env):
        return srl.collect(env, policy, 40, spec=SPEC, **{"seed": 0} | options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("make", [OwnCursor, ClassCursor, in_a_wrapper])
def test_a_cursor_is_refused_in_every_kind_of_env(kind, make):
    with pytest.raises(ValueError, match=REFUSAL):
        collect(kind, make)


@pytest.mark.parametrize("kind", ["factory", "object"])
@pytest.mark.parametrize(
    "make",
    [
        RestartedBySeed,
        Alternating,
        AdvancedAtTheEnd,
        OnlyAChance,
        Sorted,
        SortedOnTheClass,
        Locked,
        GlobalCursor,
        own_generator,
        functools.partial(FromIterator, itertools.cycle(ROWS)),
        functools.partial(FromIterator, (value for value in ROWS)),
        functools.partial(FromQueue, ROWS.tolist()),
    ],
)
def test_a_cursor_is_refused_wherever_it_is_kept(kind, make):
    with pytest.raises(ValueError, match=REFUSAL):
        collect(kind, make)


def test_one_such_copy_among_others_and_a_vector_wrapper_are_refused():
    class Scaling(VecEnvWrapper):
        calls = 0

        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            self.calls += 1
            observations, rewards, dones, infos = self.venv.step_wait()
            return observations, rewards * ROWS[self.calls], dones, infos

    for env in (DummyVecEnv([Customers, OwnCursor]), Scaling(DummyVecEnv([Customers] * 2))):
        with pytest.raises(ValueError, match=REFUSAL):
            srl.collect(env, EVEN, 40, spec=SPEC, seed=0)


def test_a_vector_wrapper_that_changes_the_observations_is_probed_with_its_copies():
    def flattened(make):
        return gym.wrappers.vector.FlattenObservation(gym.vector.SyncVectorEnv([make] * 2))

    fair = flattened(Customers)
    policy = srl.LinearPolicy(fair.single_observation_space, fair.single_action_space)
    assert srl.collect(fair, policy, 4, spec=SPEC, seed=0).assumptions == ()
    with pytest.raises(ValueError, match=REFUSAL):
        srl.collect(flattened(OwnCursor), policy, 4, spec=SPEC, seed=0)


def test_state_that_shows_only_in_a_signal_or_in_later_observations():
    class Wearing(gym.Env):
        observation_space = gym.spaces.Box(0, 100, (1,))
        action_space = gym.spaces.Discrete(2)

        def __init__(self, in_cost):
            self.in_cost = in_cost
            self.wear = 0

        def reset(self, *, seed=None, options=None):
            self.wear += 0.1
            return np.zeros(1, "f"), {}

        def step(self, action):
            seen = np.float32([0 if self.in_cost else self.wear])
            return seen, 0.0, False, False, {"cost": self.wear}

    policy = srl.LinearPolicy(Wearing.observation_space, Wearing.action_space)
    options = {"spec": srl.ReturnSpec(3, (0, 1)), "seed": 0}
    assert len(srl.collect(Wearing(in_cost=True), policy, 5, **options)) == 5
    for in_cost, signals in ((True, ["cost"]), (False, [])):
        with pytest.raises(ValueError, match=REFUSAL):
            srl.collect(Wearing(in_cost), policy, 5, signals=signals, **options)


def test_a_candidate_is_probed_on_actions_that_the_incumbent_never_took():
    live = srl.SafeDeployment(NEVER, OwnCursor, 0.1, seed=0)
    assert live.propose(NEVER, 50)
    with pytest.raises(ValueError, match=REFUSAL):
        live.propose(ALWAYS, 50, run_candidate=True)


def test_an_agent_and_a_command_are_refused_too(cli, tmp_path):
    with pytest.raises(ValueError, match=REFUSAL):
        srl.Daedalus(EVEN, OwnCursor, seed=0).learn(total_episodes=100)
    gym.register("OwnCursor-v0", OwnCursor)
    for command in (
        ["collect", "--episodes", 20, "-o", tmp_path / "log.zip"],
        # Several copies would run in step, which another check refuses even without the probe.
        ["train", "--n-episodes", 20, "-f", tmp_path, "-params", "n_envs:1"],
    ):
        code, _, error = cli(*command, "--env", "OwnCursor-v0")
        assert (code, "--no-probe" in error) == (2, True)
        assert cli(*command, "--env", "OwnCursor-v0", "--no-probe")[0] == 0


def test_without_the_probe_the_verdict_says_so():
    data = collect("factory", OwnCursor, probe=False)
    assert "probe=False" in " ".join(srl.SafetyGate(0.1).test(EVEN, data).bound.notes)
    assert collect("factory", Customers).assumptions == ()


def test_an_env_that_no_worker_can_send_is_accepted_with_a_note():
    (note,) = collect("subproc", Locked).assumptions
    assert "could not be probed" in note


class OwnNormals(Customers):
    """A RandomState keeps every second normal value aside, which is state within reach."""

    def __init__(self):
        self.noise = np.random.RandomState(0)

    def next_value(self):
        return 1 / (1 + np.exp(self.noise.normal()))


class Counting(Customers):
    episodes = 0

    def next_value(self):
        self.episodes += 1
        return 0.9 * super().next_value() + 1e-9 * self.episodes


class Entropy(Customers):
    def next_value(self):
        return random.SystemRandom().random()


class RareEntropy(Customers):
    def next_value(self):
        return random.SystemRandom().random() < 0.03


class SeededOutOfReach(Customers):
    """As with a native simulator, only `reset` can seed its stream."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.values = iter(np.random.default_rng(seed).random(1000).tolist())
        return super().reset(seed=seed)

    def next_value(self):
        return next(self.values)


class LockedButFair(Customers):
    def __init__(self):
        self.lock = threading.Lock()


def drawing_generator():
    def values(rng):
        while True:
            yield rng.random()

    return FromIterator(values(np.random.default_rng(0)))


@pytest.mark.parametrize("kind", ["factory", "object"])
@pytest.mark.parametrize(
    "make", [Customers, OwnNormals, Counting, SeededOutOfReach, LockedButFair, drawing_generator]
)
def test_a_fair_env_passes_and_its_episodes_are_those_of_its_seed(kind, make):
    probed = collect(kind, make)
    assert probed.assumptions == ()
    if (kind, make) != ("object", drawing_generator):  # that object is played in, and draws on
        np.testing.assert_array_equal(probed.returns, collect(kind, make, probe=False).returns)


@pytest.mark.parametrize("make", [Entropy, RareEntropy])
def test_noise_out_of_reach_is_not_taken_for_state(make):
    for seed in range(3):
        assert len(collect("factory", make, ALWAYS, seed=seed)) == 40


def test_global_generators_and_a_monitors_file_are_left_alone(tmp_path):
    np.random.normal()  # noqa: NPY002 (this leaves a spare value)
    before = repr(np.random.get_state()), random.getstate()  # noqa: NPY002
    env = Monitor(Customers(), str(tmp_path / "episodes"))
    srl.collect(env, EVEN, 7, seed=0)
    assert (repr(np.random.get_state()), random.getstate()) == before  # noqa: NPY002
    assert len(env.get_episode_rewards()) == 7


def test_an_agent_is_probed_once_and_long_episodes_make_for_fewer_plays():
    steps = []

    class Long(Customers):
        def step(self, action):
            steps.append(action)
            return 0, 0.0, False, False, {}

    spec = srl.ReturnSpec(500, (0, 1))
    agent = srl.Daedalus(EVEN, Long, spec=spec, episodes_per_iteration=5, seed=0)
    agent.learn(total_episodes=10)
    assert len(steps) - agent.num_timesteps == 5 * 500  # one to use a copy, and two pairs


def test_bipedal_walker_passes_though_its_world_outlives_a_reset():
    pytest.importorskip("Box2D")
    make = functools.partial(gym.make, "BipedalWalkerHardcore-v3", max_episode_steps=3)
    assert len(srl.collect(make, srl.baseline_policy(make), 2, spec=WIDE, seed=0)) == 2
