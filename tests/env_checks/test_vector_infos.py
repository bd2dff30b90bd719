"""Each copy of a Gymnasium vector env keeps its own values, whatever type the first copy's has."""

import contextlib
import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList, RecordEpisodeStatistics

import safe_rl as srl

EVEN = srl.TabularPolicy.from_probs([[0.5, 0.5]])
SPEC = srl.ReturnSpec(2, (0, 1))


class Constant(gym.Env):
    """Two steps long. It reports one value, as its cost and as its group."""

    observation_space = gym.spaces.Discrete(1)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, value):
        self.value = value

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0, {"group": self.value}

    def step(self, action):
        self.steps += 1
        return 0, 0.0, self.steps == 2, False, {"cost": self.value}


def makers(*values):
    return [functools.partial(Constant, value) for value in values]


def collect(env, **options):
    with contextlib.closing(env):
        return srl.collect(env, EVEN, 4, spec=SPEC, seed=0, probe=False, **options)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (0, 0.5),
        (False, 3),
        (True, 0.25),
        (np.uint8(1), 300),
        (np.float32(1), 0.1),
        (np.array([0]), np.array([0.5])),
    ],
)
def test_signals_are_not_cast_to_the_first_copys_type(mode, first, second):
    data = collect(SyncVectorEnv(makers(first, second), autoreset_mode=mode), signals=["cost"])
    expected = np.repeat([float(np.sum(first)), float(np.sum(second))] * 2, 2)
    np.testing.assert_array_equal(data.signals["cost"], expected)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize(
    "build",
    [
        functools.partial(AsyncVectorEnv, context="fork"),
        lambda *args, **kwargs: RecordEpisodeStatistics(SyncVectorEnv(*args, **kwargs)),
        lambda *args, **kwargs: DictInfoToList(SyncVectorEnv(*args, **kwargs)),
    ],
)
def test_so_it_is_in_workers_and_under_wrappers(mode, build):
    data = collect(build(makers(0, 0.5), autoreset_mode=mode), signals=["cost"], groups=["group"])
    assert data.signals["cost"].tolist() == [0, 0, 0.5, 0.5] * 2
    assert data.columns["group"].tolist() == [0, 0, 0.5, 0.5] * 2


def test_a_group_may_be_a_number_in_one_copy_and_text_in_another():
    data = collect(SyncVectorEnv(makers(1, "other")), groups=["group"])
    assert data.columns["group"][::2].tolist() == ["1", "other"] * 2


def test_the_env_is_left_as_it_was():
    env = SyncVectorEnv(makers(0, 0.5))
    srl.collect(env, EVEN, 4, spec=SPEC, signals=["cost"])
    assert "_add_info" not in vars(env)
