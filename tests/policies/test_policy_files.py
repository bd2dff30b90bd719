"""What a stored policy can make its reader allocate."""

import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import PPO

import safe_rl as srl
from safe_rl.policies import Categorical
from safe_rl.policies.adjusted import AdjustedPolicy
from safe_rl.storage import archive

FOUR, HUGE = spaces.Discrete(4), 10**8


class Plain(srl.Policy):
    def distribution(self, observations):
        return Categorical(logits=np.zeros((len(observations), self.action_space.n)))


def assert_refused_cheaply(state, path):
    archive.save(path / "policy.zip", "policy", state)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="restore"):
            srl.load_policy(path / "policy.zip", custom_objects={"Plain": Plain})
        assert tracemalloc.get_traced_memory()[1] < 100 * (path / "policy.zip").stat().st_size + 2e7
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", [srl.TabularPolicy, srl.LinearPolicy, srl.MlpPolicy, Plain])
@pytest.mark.parametrize(
    ("side", "space"),
    [(1, ["Discrete", HUGE, 0]), (0, ["MultiBinary", HUGE]), (0, ["Discrete", HUGE, 0])],
)
def test_a_space_that_the_weights_do_not_bear_out(kind, side, space, tmp_path):
    state = kind(FOUR, FOUR).to_state()
    state["spaces"][side] = space
    if kind is srl.TabularPolicy and space[0] == "MultiBinary":
        state["spaces"] = [["Discrete", HUGE, 0]] * 2
    if kind is Plain and space[0] == "Discrete" and not side:  # that alone costs it nothing
        state["state"]["memory"] = HUGE
    assert_refused_cheaply(state, tmp_path)


def test_layers_that_hold_nothing(tmp_path):
    state = srl.MlpPolicy(FOUR, FOUR).to_state()
    state["spaces"][0] = ["MultiBinary", HUGE]
    state["state"]["layers"] = [np.zeros((HUGE + 1, 0)), np.zeros((1, 4))]
    assert_refused_cheaply(state, tmp_path)


def test_a_correction_of_another_shape(tmp_path):
    state = AdjustedPolicy(Plain(FOUR, FOUR)).to_state()
    state["state"]["original"]["spaces"] = [["Discrete", 10**5, 0]] * 2
    state["state"]["original"]["probe"] = np.full(32, -np.log(10**5))
    archive.save(tmp_path / "policy", "policy", state)
    with pytest.raises(ValueError, match="do not fit its spaces"):
        srl.load_policy(tmp_path / "policy", custom_objects={"Plain": Plain})


def test_one_array_named_many_times(tmp_path):
    state, box = Plain(FOUR, FOUR).to_state(), ["Box", np.zeros(10**4), np.ones(10**4)]
    state["spaces"][0] = ["Tuple", [box] * 2000]
    assert_refused_cheaply(state, tmp_path)


@pytest.mark.parametrize("net_arch", [[20_000, 20_000], [1] * 50_000])
def test_a_network_larger_than_its_weights(net_arch, tmp_path):
    state = srl.from_sb3(PPO("MlpPolicy", "CartPole-v1")).to_state()
    state["state"]["network"]["kwargs"]["net_arch"] = net_arch
    archive.save(tmp_path / "policy", "policy", state)
    with pytest.raises(ValueError, match="far more memory"):
        srl.load_policy(tmp_path / "policy")


def test_a_part_that_occurs_many_times_is_built_once_and_keeps_its_marks(tmp_path):
    table = srl.TabularPolicy(spaces.Discrete(10_000), FOUR)
    policy = srl.Mixture(table, table.fitted((np.ones((1, 3), np.uint64),)))
    for _ in range(7):
        policy = srl.Mixture(policy, policy)
    policy.save(tmp_path / "policy")
    loaded = srl.load_policy(tmp_path / "policy")
    assert (loaded.fingerprint, len(loaded.fitted_on)) == (policy.fingerprint, 1)
    assert loaded.base.base is loaded.other.base
