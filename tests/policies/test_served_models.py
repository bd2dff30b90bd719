"""Every kind of model as it is served: deterministic, recurrent, exported and handed back."""

import copy
import functools

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import ARS, QRDQN, TQC, CrossQ, MaskablePPO, RecurrentPPO
from sb3_contrib.common.envs import InvalidActionEnvDiscrete
from scipy import stats
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import safe_rl as srl
from helpers import SIMPLE, AnySpaces, assert_mean
from safe_rl.estimators.trace import trace

pytestmark = pytest.mark.filterwarnings("ignore:.*gSDE")
VECTOR, TORQUES = spaces.Box(-9, 9, (3,)), spaces.Box(np.float32([-1, 0]), np.float32([1, 0.3]))
IMAGE, CHOICE = spaces.Box(0, 255, (36, 36, 1), np.uint8), spaces.Discrete(3)
OFF = {"buffer_size": 10, "policy_kwargs": {"net_arch": [16]}}
HER = OFF | {"replay_buffer_class": HerReplayBuffer}
LSTM = {"policy_kwargs": {"lstm_hidden_size": 8, "n_lstm_layers": 2}}


def of(observations, actions):
    return functools.partial(AnySpaces, observations, actions)


KINDS = {
    "PPO": (PPO, "MlpPolicy", of(VECTOR, CHOICE), {}),
    "PPO clipped": (PPO, "MlpPolicy", of(VECTOR, TORQUES), {}),
    "PPO gSDE": (PPO, "MlpPolicy", of(VECTOR, TORQUES), {"use_sde": True}),
    "PPO image": (PPO, "CnnPolicy", of(IMAGE, spaces.MultiBinary(2)), {}),
    "A2C": (A2C, "MlpPolicy", of(CHOICE, spaces.MultiDiscrete([2, 3])), {}),
    "DQN": (DQN, "MlpPolicy", of(VECTOR, CHOICE), OFF),
    "QR-DQN": (QRDQN, "MlpPolicy", of(VECTOR, CHOICE), OFF),
    "SAC": (SAC, "MlpPolicy", of(VECTOR, TORQUES), OFF),
    "TQC gSDE": (TQC, "MlpPolicy", of(VECTOR, TORQUES), OFF | {"use_sde": True}),
    "CrossQ": (CrossQ, "MlpPolicy", of(VECTOR, TORQUES), OFF),
    "TD3": (TD3, "MlpPolicy", of(VECTOR, TORQUES), OFF),
    "DDPG": (DDPG, "MlpPolicy", of(VECTOR, TORQUES), OFF),
    "ARS": (ARS, "MlpPolicy", of(VECTOR, TORQUES), {}),
    "ARS linear": (ARS, "LinearPolicy", of(VECTOR, CHOICE), {}),
    "HER": (SAC, "MultiInputPolicy", lambda: BitFlippingEnv(3, continuous=True), HER),
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shaken(model, seed=0):
    """Weights far from their start, as training would leave them."""
    generator = torch.Generator().manual_seed(seed)
    for weight in model.policy.parameters():
        noise = torch.randn(weight.shape, generator=generator)
        weight.data += noise * weight[0].numel() ** -0.5 * (1 if weight.ndim > 1 else 0.02)
    return model


def build(kind, *, normalised=False):
    """A model, 40 raw observations, and the same as the model takes them."""
    algorithm, name, make, settings = KINDS[kind]
    env, space = DummyVecEnv([make]), make().observation_space
    space.seed(0)
    samples = [space.sample() for _ in range(40)]
    raw = gym.vector.utils.concatenate(
        space, samples, gym.vector.utils.create_empty_array(space, 40)
    )
    if normalised:
        env = VecNormalize(env, clip_obs=1.5)
        env.obs_rms.update(raw / 2 + 1)
    model = shaken(algorithm(name, env, seed=0, **copy.deepcopy(settings)))
    return model, raw, env.normalize_obs(raw) if normalised else raw


def run_onnx(policy, observations, **more):
    policy.export("policy.onnx")
    session = onnxruntime.InferenceSession("policy.onnx")
    feeds = observations if isinstance(observations, dict) else {"obs": observations}
    rows = len(next(iter(feeds.values())))
    more["noise"] = np.random.default_rng(1).random((rows, *session.get_inputs()[-1].shape[1:]))
    types = {"tensor(float)": np.float32, "tensor(int64)": np.int64}
    feeds = {
        i.name: np.asarray((feeds | more)[i.name], types.get(i.type)) for i in session.get_inputs()
    }
    return dict(zip((o.name for o in session.get_outputs()), session.run(None, feeds), strict=True))


@pytest.mark.parametrize("kind", KINDS)
def test_deterministic_actions_are_sb3s_to_the_last_bit(kind, recwarn):
    model, raw, _ = build(kind)
    theirs = model.predict(raw, deterministic=True)[0]
    assert len(np.unique(theirs, axis=0)) > 1
    model.save("model")
    srl.from_sb3("model.zip", deterministic=True).save("policy")
    policy = srl.load_policy("policy")
    np.testing.assert_array_equal(policy.predict(raw, deterministic=True)[0], theirs)
    one = {key: x[0] for key, x in raw.items()} if isinstance(raw, dict) else raw[0]
    np.testing.assert_array_equal(policy.predict(one)[0], model.predict(one, deterministic=True)[0])
    assert not [w for w in recwarn if "deterministic" in str(w.message)]
    policy.to_sb3().save("back")
    back = type(policy.to_sb3()).load("back")
    np.testing.assert_array_equal(back.predict(raw, deterministic=True)[0], theirs)
    assert (
        policy.probe().tolist()
        != srl.from_sb3(shaken(model, 1), deterministic=True).probe().tolist()
    )


@pytest.mark.parametrize("kind", ["PPO clipped", "DQN", "CrossQ", "TD3"])
def test_statistics_go_along(kind):
    model, raw, seen = build(kind, normalised=True)
    policy, theirs = (
        srl.from_sb3(model, deterministic=True),
        model.predict(seen, deterministic=True)[0],
    )
    np.testing.assert_array_equal(policy.predict(raw)[0], theirs)
    assert policy.to_sb3().predict(raw, deterministic=True)[0] == pytest.approx(theirs, abs=1e-5)
    assert run_onnx(policy, raw)["action"] == pytest.approx(theirs, abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("A2C", {}),
        ("PPO image", {}),
        ("QR-DQN", {"epsilon": 0.3}),
        ("HER", {}),
        ("ARS", {"noise": 0.3}),
    ],
)
def test_an_export_draws_as_the_policy_does(kind, options):
    model, raw, _ = build(kind)
    policy, rows = srl.from_sb3(model, **options), [0] * 600
    same = {key: x[rows] for key, x in raw.items()} if isinstance(raw, dict) else raw[rows]
    if kind == "PPO image":
        same = same.transpose(0, 3, 1, 2)
    theirs, ours = run_onnx(policy, same)["action"], policy.predict(same, rng=0)[0]
    assert theirs.shape == ours.shape
    for a, b in zip(ours.reshape(600, -1).T, theirs.reshape(600, -1).T, strict=True):
        assert stats.ks_2samp(a.round(5), b.round(5), method="asymp").pvalue > 1e-4
    assert __file__.rpartition("tests")[0].encode() not in open("policy.onnx", "rb").read()  # noqa: SIM115


def test_our_own_policies_and_blends_export():
    (model, raw, _), rng = build("PPO", normalised=True), np.random.default_rng(0)
    mlp = srl.MlpPolicy(VECTOR, CHOICE, fourier_order=1)
    blend = srl.Mixture(srl.from_sb3(model), mlp.moved(rng.normal(size=mlp.n_parameters)), 0.3)
    for policy, observations in ((blend, raw), (srl.baseline_policy(SIMPLE), np.arange(16))):
        expected = policy.distribution(observations).probs
        assert run_onnx(policy, observations)["probs"] == pytest.approx(expected, abs=1e-5)
    linear = srl.LinearPolicy(VECTOR, TORQUES, weights=rng.normal(size=(4, 4)))
    found, expected = run_onnx(linear, raw), linear.distribution(raw)
    assert found["mean"] == pytest.approx(expected.mean, abs=1e-5)
    assert found["std"] == pytest.approx(np.exp(expected.log_std), rel=1e-4)


def test_masks_are_an_input_of_the_export():
    model = shaken(
        MaskablePPO("MlpPolicy", InvalidActionEnvDiscrete(4, n_invalid_actions=1), seed=0)
    )
    states, masks = np.arange(4), ~np.eye(4, dtype=bool)[[2, 0, 3, 1]]
    greedy = srl.from_sb3(model, deterministic=True).predict(states, action_masks=masks)[0]
    assert (
        greedy.tolist() == model.predict(states, deterministic=True, action_masks=masks)[0].tolist()
    )
    theirs = model.policy.get_distribution(torch.tensor(states), masks).distribution.probs.detach()
    found = run_onnx(srl.from_sb3(model), states, action_masks=masks)
    assert found["probs"] == pytest.approx(theirs.numpy(), abs=1e-6)


def recurrent(actions, seed=0):
    return shaken(
        RecurrentPPO("MlpLstmPolicy", AnySpaces(VECTOR, actions), seed=0, **copy.deepcopy(LSTM)),
        seed,
    )


def test_what_cannot_go_elsewhere_is_named(tmp_path):
    class Mine(srl.Policy):
        def distribution(self, observations):
            return srl.policies.Categorical(logits=observations)

    stacked = srl.from_sb3(PPO("MlpPolicy", "CartPole-v1"), frame_stack=2)
    for policy, name in (
        (srl.from_sb3(recurrent(CHOICE)), "recurrent"),
        (stacked, "stacks frames"),
        (Mine(VECTOR, CHOICE), "Mine"),
    ):
        with pytest.raises(ValueError, match=name):
            policy.export("policy.onnx")
    assert not list(tmp_path.iterdir())
    noisy = srl.from_sb3(build("TD3")[0], noise=0.1)
    ars = srl.from_sb3(build("ARS", normalised=True)[0], deterministic=True)
    for policy, name in ((stacked, "stack frames"), (noisy, "noise"), (ars, "ARSPolicy")):
        with pytest.raises(ValueError, match=name):
            policy.to_sb3()


@pytest.mark.parametrize("actions", [CHOICE, TORQUES], ids=["Discrete", "Box"])
def test_a_recurrent_state_is_carried_as_in_sb3(actions):
    model, rng = recurrent(actions), np.random.default_rng(0)
    srl.from_sb3(model, deterministic=True).save("policy")
    policy = srl.load_policy("policy")
    servers = [model, policy, srl.SafeDeployment(policy), policy.to_sb3()]
    states, forgetful = [None] * 4, []
    for _ in range(30):
        batch, starts = rng.uniform(-3, 3, (5, 3)).astype(np.float32), rng.random(5) < 0.2
        pairs = zip(servers, states, strict=True)
        found, states = zip(
            *(s.predict(batch, state, starts, True) for s, state in pairs), strict=True
        )
        assert np.array(found[1:]) == pytest.approx(np.array([found[0]] * 3), abs=1e-6)
        forgetful.append(np.array_equal(policy.predict(batch)[0], found[0]))
    assert not all(forgetful)


def test_a_recurrent_state_is_replayed_to_score_a_log():
    old, new = (srl.from_sb3(recurrent(CHOICE, seed)) for seed in (0, 1))
    blend = srl.Mixture(old, new, 0.5)
    data = srl.collect(lambda: AnySpaces(VECTOR, CHOICE), blend, 3000, seed=0)
    assert len(blend.row_blocks(data.observations)) > 1  # one of them begins inside an episode
    assert np.abs(trace(blend, data).log_ratios).max() < 1e-5
    assert_mean(np.exp(trace(new, data).final_log_weights), 1)
    network, ratios = new.to_sb3().policy, trace(new, data).log_ratios
    starts, empty = torch.tensor(data.steps[:30] == 0).float(), torch.zeros(2, 1, 8)
    theirs = network.get_distribution(torch.tensor(data.observations[:30]), (empty, empty), starts)[
        0
    ]
    expected = theirs.log_prob(torch.tensor(data.actions[:30])).detach().numpy()
    assert ratios[:30] + data.log_probs[:30] == pytest.approx(expected, abs=1e-5)
    assert srl.improve(new, data, 0.1).policy.act(data.observations[0]).state is not None
    with pytest.raises(ValueError, match="whole episodes"):
        new.log_prob(data.observations, data.actions)
    with pytest.raises(ValueError, match="PPO cannot train"):
        srl.SafePPO(new, lambda: AnySpaces(VECTOR, CHOICE))


def test_logs_cannot_judge_a_deterministic_continuous_policy():
    model, env = build("SAC")[0], of(VECTOR, TORQUES)
    point, noisy = srl.from_sb3(model, deterministic=True), srl.from_sb3(model)
    own, other = (srl.collect(env, policy, 50, seed=0) for policy in (point, noisy))
    assert srl.estimate(point, own, estimator="is") == pytest.approx(own.returns.mean())
    many = srl.collect(env, point, 200, seed=1)
    assert srl.SafetyGate(many.returns.mean() - 0.3).test(point, many)
    own.to_frame().to_csv("log.csv", index=False)
    table, live = srl.read_episodes("log.csv", spec=own.spec), srl.SafeDeployment(noisy, env)
    for attempt in (
        lambda: srl.hcope(point, other),
        lambda: srl.hcope(noisy, own),
        lambda: srl.hcope(noisy, table),
        lambda: srl.improve(point, own, 0.1),
        lambda: srl.Mixture(point, noisy),
        lambda: live.propose(point, 50),
        lambda: live.propose(point, data=other, blend=True),
    ):
        with pytest.raises(ValueError, match=r"run_candidate=True.*stage"):
            attempt()
    assert live.gate.delta_spent == 0
    with pytest.raises(ValueError, match="one or the other"):
        srl.from_sb3(model, deterministic=True, noise=0.1)
