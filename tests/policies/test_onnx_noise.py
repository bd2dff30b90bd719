"""An exported policy works its action out from the noise that it is given."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from scipy import stats
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import FlattenExtractor
from test_served_models import CHOICE, TORQUES, VECTOR, shaken

import safe_rl as srl
from helpers import AnySpaces

EDGES = np.float32([0, 1e-45, 0.5, np.nextafter(np.float32(1), 0), 1])


def exported(policy, folder):
    path = folder / "policy.onnx"
    policy.export(path)
    onnx.checker.check_model(path)
    return onnxruntime.InferenceSession(path)


def actions_of(session, **feeds):
    return session.run(["action"], feeds)[0]


def even_noise(session, rows):
    width = session.get_inputs()[-1].shape[1]
    return stats.qmc.Halton(width, rng=0).random(rows).astype(np.float32)


def test_each_action_takes_its_share_of_the_noise_and_an_impossible_one_none(tmp_path):
    table = srl.TabularPolicy.from_probs([[0, 0.1, 0, 0.3, 0.6, 0]])
    session = exported(srl.policies.masked(table), tmp_path)

    def counts(noise, mask):
        masks = np.tile(np.array(mask, dtype=bool), (len(noise), 1))
        states = np.zeros(len(noise), np.int64)
        actions = actions_of(session, obs=states, action_masks=masks, noise=noise[:, None])
        return np.bincount(actions, minlength=6).tolist()

    grid = (np.arange(100, dtype=np.float32) + 0.5) / 100
    assert counts(grid, [1, 1, 1, 1, 1, 1]) == [0, 10, 0, 30, 60, 0]
    assert counts(grid, [1, 1, 1, 1, 0, 1]) == [0, 25, 0, 75, 0, 0]
    assert counts(grid, [1, 0, 0, 0, 0, 1]) == [50, 0, 0, 0, 0, 50]
    assert counts(EDGES, [1, 1, 1, 1, 1, 1]) == [0, 2, 0, 0, 3, 0]


def test_a_gaussian_is_normal_and_finite_at_the_edges_of_the_noise(tmp_path):
    policy = srl.LinearPolicy(VECTOR, spaces.Box(-np.inf, np.inf, (1,)))
    session = exported(policy, tmp_path)
    rows = np.zeros((4000, 3), np.float32)
    draws = actions_of(session, obs=rows, noise=even_noise(session, 4000))
    deviation = np.exp(policy.distribution(rows).log_std[0, 0])
    assert stats.kstest(draws.ravel(), stats.norm(0, deviation).cdf).statistic < 0.01
    edges = np.stack(np.meshgrid(EDGES, EDGES), axis=-1).reshape(-1, 2)
    assert np.abs(actions_of(session, obs=rows[:25], noise=edges)).max() < 6 * deviation


@pytest.mark.parametrize("actions", [TORQUES, spaces.MultiDiscrete([2, 3])], ids=["Box", "Multi"])
def test_a_mixture_takes_whole_actions_from_one_side(actions, tmp_path):
    sides = [shaken(PPO("MlpPolicy", AnySpaces(VECTOR, actions), seed=0), seed) for seed in (0, 1)]
    policy = srl.Mixture(*map(srl.from_sb3, sides), weight=0.3)
    session = exported(policy, tmp_path)
    rows = np.full((4000, 3), 4, np.float32)
    found = actions_of(session, obs=rows, noise=even_noise(session, 4000))
    expected = policy.predict(rows, rng=0)[0]
    for weights in ([1, 0], [0, 1], [1, 7]):
        both = [(x @ weights).round(5) for x in (found, expected)]
        assert stats.ks_2samp(*both, method="asymp").pvalue > 1e-3


def test_a_key_may_be_named_like_any_other_part_of_the_graph(tmp_path):
    keys = ["action", "linear", "mean", "noise", "obs_action", "probs", "softmax"]
    space = spaces.Dict({key: spaces.Box(-1, 1, (1,)) for key in keys})
    policy = srl.from_sb3(shaken(PPO("MultiInputPolicy", AnySpaces(space, CHOICE), seed=0)))
    session = exported(policy, tmp_path)
    names = ["obs_obs_action", "linear", "mean", "obs_noise", "obs_action", "obs_probs", "softmax"]
    assert [each.name for each in session.get_inputs()] == [*names, "noise"]
    columns = np.random.default_rng(0).uniform(-1, 1, (7, 5, 1)).astype(np.float32)
    feeds = dict(zip(names, columns, strict=True)) | {"noise": even_noise(session, 5)}
    expected = policy.distribution(dict(zip(keys, columns, strict=True))).probs
    assert session.run(["probs"], feeds)[0] == pytest.approx(expected, abs=1e-6)


def test_a_network_that_draws_for_itself_is_refused(tmp_path):
    class Jittery(FlattenExtractor):
        def forward(self, observations):
            return observations + 1e-6 * torch.randn_like(observations)

    options = {"features_extractor_class": Jittery}
    policy = srl.from_sb3(PPO("MlpPolicy", AnySpaces(VECTOR, CHOICE), policy_kwargs=options))
    with pytest.raises(ValueError, match="draws random numbers"):
        policy.export(tmp_path / "policy.onnx")


def test_an_old_torch_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.8.0+cpu")
    with pytest.raises(ValueError, match=r"torch 2\.9 or later, and this is 2\.8"):
        srl.TabularPolicy.from_probs([[0.5, 0.5]]).export(tmp_path / "policy.onnx")
