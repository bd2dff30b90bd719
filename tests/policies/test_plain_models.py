"""The model from `to_sb3` acts as the certified policy does, however it is called."""

import base64
import json
import pickletools
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from sb3_contrib import TRPO, RecurrentPPO
from scipy import stats
from stable_baselines3 import A2C, DDPG, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from test_served_models import CHOICE, KINDS, build, recurrent

import safe_rl as srl

pytestmark = pytest.mark.filterwarnings("ignore:.*gSDE")
DRAWS = 500


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def assert_same_distribution(found, expected):
    found = np.reshape(found, (DRAWS, -1)).round(5)
    expected = np.reshape(expected, (DRAWS, -1)).round(5)
    assert len(np.unique(expected, axis=0)) > 1
    for ours, theirs in zip(found.T, expected.T, strict=True):
        assert stats.ks_2samp(ours, theirs, method="asymp").pvalue > 1e-4


def reloaded(model):
    model.save("plain")
    return type(model).load("plain")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("PPO", {}),
        ("PPO clipped", {}),
        ("PPO gSDE", {}),
        ("SAC", {}),
        ("TQC gSDE", {}),
        ("DQN", {"epsilon": 0.4}),
        ("QR-DQN", {"epsilon": 0.4}),
    ],
)
def test_a_policy_that_samples_always_does(kind, options):
    model, raw, _ = build(kind, normalised=True)
    policy = srl.from_sb3(model, **options)
    same = raw[[0] * DRAWS]
    expected = policy.predict(same, rng=0)[0]
    plain = policy.to_sb3()
    for served in (plain, reloaded(plain)):
        assert_same_distribution(served.predict(same, deterministic=True)[0], expected)
        assert_same_distribution(served.predict(same)[0], expected)
        assert_same_distribution(served.policy.predict(same, None, None, True)[0], expected)
    one_by_one = [plain.predict(row, deterministic=True)[0] for row in same]
    assert_same_distribution(one_by_one, expected)
    assert srl.from_sb3(plain).fingerprint == policy.fingerprint
    assert srl.from_sb3("plain.zip").fingerprint == policy.fingerprint


def test_forward_and_a_recurrent_network_sample_too():
    model, raw, _ = build("PPO")
    same = raw[[0] * DRAWS]
    policy = srl.from_sb3(model)
    actions = policy.to_sb3().policy(torch.tensor(same), deterministic=True)[0]
    assert_same_distribution(actions.numpy(), policy.predict(same, rng=0)[0])
    policy = srl.from_sb3(recurrent(CHOICE))
    actions = reloaded(policy.to_sb3()).predict(same, deterministic=True)[0]
    assert_same_distribution(actions, policy.predict(same, rng=0)[0])


@pytest.mark.parametrize("kind", ["PPO", "PPO gSDE", "DQN", "SAC", "TD3"])
def test_a_greedy_policy_never_samples(kind):
    model, raw, _ = build(kind)
    policy = srl.from_sb3(model, deterministic=True)
    plain = reloaded(policy.to_sb3())
    np.testing.assert_array_equal(plain.predict(raw)[0], policy.predict(raw)[0])
    np.testing.assert_array_equal(plain.policy.predict(raw)[0], policy.predict(raw)[0])
    assert srl.from_sb3("plain.zip").fingerprint == policy.fingerprint
    assert srl.from_sb3(plain).fingerprint == policy.fingerprint


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_plain_model_trains_on(deterministic):
    make = KINDS["PPO"][2]
    policy = srl.from_sb3(build("PPO", normalised=True)[0], deterministic=deterministic)
    policy.to_sb3().save("plain")
    model = PPO.load("plain", make(), n_steps=64, n_epochs=1).learn(64)
    assert srl.from_sb3(reloaded(model)).fingerprint != policy.fingerprint
    assert not srl.SafePPO("plain.zip", make, seed=0).learn(1).policy.deterministic


def test_statistics_beside_a_plain_model_are_not_applied_again():
    model = build("PPO", normalised=True)[0]
    policy = srl.from_sb3(model)
    policy.to_sb3().save("plain")
    VecNormalize(DummyVecEnv([KINDS["PPO"][2]])).save("vec_normalize.pkl")
    assert srl.from_sb3("plain.zip").fingerprint == policy.fingerprint


def test_it_loads_with_sb3_alone_and_holds_no_bytecode():
    model, raw, _ = build("PPO", normalised=True)
    policy = srl.from_sb3(model)
    policy.to_sb3().save("plain")
    code = (
        "import sys; sys.modules['safe_rl'] = None; import torch, stable_baselines3 as sb3; "
        "sb3.PPO.load('plain').save('again'); torch.manual_seed(0); "
        f"rows = [{raw[0].tolist()}] * {DRAWS}; "
        "print(sb3.PPO.load('again').predict(rows, deterministic=True)[0].tolist())"
    )
    printed = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True).stdout
    assert_same_distribution(json.loads(printed), policy.predict(raw[[0] * DRAWS], rng=0)[0])
    data = json.loads(zipfile.ZipFile("plain.zip").read("data"))
    for key in ("policy_class", "policy_kwargs"):
        pickled = base64.b64decode(data[key][":serialized:"])
        assert "CodeType" not in [argument for _, argument, _ in pickletools.genops(pickled)]


@pytest.mark.parametrize(
    ("algorithm", "env"), [(A2C, "CartPole-v1"), (TRPO, "CartPole-v1"), (DDPG, "Pendulum-v1")]
)
def test_a_network_comes_back_in_the_class_that_is_named(algorithm, env):
    policy = srl.from_sb3(algorithm("MlpPolicy", env), deterministic=True)
    policy.to_sb3(algorithm=algorithm).save("plain.zip")
    assert type(policy.to_sb3(algorithm=algorithm)) is algorithm
    assert srl.from_sb3(algorithm.load("plain.zip")).fingerprint == policy.fingerprint


def test_an_algorithm_that_would_call_the_network_otherwise_is_refused():
    policy = srl.from_sb3(RecurrentPPO("MlpLstmPolicy", "CartPole-v1"))
    with pytest.raises(ValueError, match=r"not a network of A2C.*to get a RecurrentPPO"):
        policy.to_sb3(algorithm=A2C)
