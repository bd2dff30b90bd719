import base64
import json
import pickle
import shutil
import subprocess
import sys
import warnings
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import ARS, QRDQN, TQC, TRPO, MaskablePPO
from sb3_contrib.common.envs import InvalidActionEnvDiscrete, InvalidActionEnvMultiDiscrete
from scipy import stats
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import safe_rl as srl
from helpers import AnySpaces, assert_mean
from safe_rl.estimators.trace import trace
from safe_rl.policies.searchable import searchable

pytestmark = pytest.mark.filterwarnings("ignore:gSDE")
VECTOR, TORQUES = spaces.Box(-1, 1, (3,)), spaces.Box(np.float32([-1, 0]), np.float32([1, 3]))
IMAGE, CHOICE = spaces.Box(0, 255, (36, 36, 1), np.uint8), spaces.Discrete(3)
ON, OFF = (
    {"n_steps": 32, "batch_size": 32},
    {"learning_starts": 40, "buffer_size": 100, "batch_size": 16},
)
KINDS = {
    "PPO": (PPO, VECTOR, CHOICE, ON, {}),
    "PPO clipped": (PPO, VECTOR, TORQUES, ON, {}),
    "PPO gSDE": (PPO, VECTOR, TORQUES, ON | {"use_sde": True}, {}),
    "PPO gSDE squashed": (
        PPO,
        VECTOR,
        TORQUES,
        ON | {"use_sde": True, "policy_kwargs": {"squash_output": True}},
        {},
    ),
    "PPO image": (
        PPO,
        IMAGE,
        CHOICE,
        ON | {"policy_kwargs": {"share_features_extractor": False}},
        {},
    ),
    "PPO Dict": (
        PPO,
        spaces.Dict(image=IMAGE, vector=VECTOR, kind=CHOICE),
        spaces.MultiBinary(2),
        ON,
        {},
    ),
    "A2C": (A2C, CHOICE, spaces.MultiDiscrete([2, 3]), {}, {}),
    "TRPO": (TRPO, VECTOR, spaces.Box(-1, 1, (1,)), ON, {}),
    "SAC": (SAC, VECTOR, TORQUES, OFF, {}),
    "SAC gSDE": (SAC, VECTOR, TORQUES, OFF | {"use_sde": True}, {}),
    "TQC": (TQC, VECTOR, TORQUES, OFF, {}),
    "DQN": (DQN, VECTOR, CHOICE, OFF, {"epsilon": 0.4}),
    "QR-DQN": (QRDQN, VECTOR, CHOICE, OFF, {"epsilon": 0.4}),
    "TD3": (TD3, VECTOR, TORQUES, OFF, {"noise": 0.6}),
    "DDPG": (DDPG, VECTOR, TORQUES, OFF, {"noise": 0.6}),
}


def sb3_actions(model, observation, options, n):
    """What SB3 itself does, one independent step at a time."""
    model.exploration_rate = options.get("epsilon")
    if "noise" in options:
        model.action_noise = NormalActionNoise(np.zeros(2), np.full(2, options["noise"]))
        model._last_obs = observation[None]
        return np.array([model._sample_action(0, model.action_noise)[0][0] for _ in range(n)])
    actions = []
    for _ in range(n):
        if model.use_sde:
            model.policy.reset_noise()
        actions.append(model.predict(observation)[0])
    return np.array(actions)


def assert_same_distribution(ours, theirs):
    for a, b in zip(ours.reshape(len(ours), -1).T, theirs.reshape(len(theirs), -1).T, strict=True):
        assert stats.ks_2samp(a, b, method="asymp").pvalue > 1e-4


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_model_becomes_a_policy(kind, tmp_path):
    algorithm, observations, actions, settings, options = KINDS[kind]
    env = AnySpaces(observations, actions)
    name = {"PPO image": "CnnPolicy", "PPO Dict": "MultiInputPolicy"}.get(kind, "MlpPolicy")
    model = algorithm(name, AnySpaces(observations, actions), seed=0, **settings).learn(64)
    generator = torch.get_rng_state()
    old = srl.from_sb3(model, **options)
    assert torch.equal(generator, torch.get_rng_state())
    data, frozen = srl.collect(env, old, 400, seed=0), old.probe()
    assert np.abs(trace(old, data).log_ratios).max() < 1e-3

    model.learn(16, reset_num_timesteps=False).save(tmp_path / "model")
    new = srl.from_sb3(tmp_path / "model", **options)
    assert new.fingerprint == srl.from_sb3(model, **options).fingerprint != old.fingerprint
    np.testing.assert_array_equal(old.probe(), frozen)
    start = searchable(new)
    np.testing.assert_allclose(start.probe(), new.probe(), atol=1e-9)
    moved = start.moved(
        np.random.default_rng(0).normal(0, 0.3 / start.n_parameters**0.5, start.n_parameters)
    )
    for candidate in (new, moved):
        assert_mean(np.exp(trace(candidate, data).log_ratios), 1)

    observation = env.reset(seed=1)[0]
    rng = np.random.default_rng(0)
    ours = np.array([new.act(observation, rng=rng).action for _ in range(400)])
    assert_same_distribution(ours, sb3_actions(model, observation, options, 400))
    moved.save(tmp_path / "policy")
    assert srl.load_policy(tmp_path / "policy").fingerprint == moved.fingerprint


@pytest.mark.parametrize(
    "actions", [CHOICE, spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2), TORQUES], ids=str
)
def test_log_probabilities_are_sb3s(actions):
    model = PPO("MlpPolicy", AnySpaces(VECTOR, actions), seed=0, learning_rate=0.01, **ON).learn(64)
    policy, observations = srl.from_sb3(model), np.random.default_rng(0).uniform(-1, 1, (200, 3))
    taken = policy.predict(observations, rng=0)[0]
    theirs = model.policy.evaluate_actions(torch.tensor(observations), torch.tensor(taken).float())[
        1
    ]
    inside = (
        ((taken > TORQUES.low) & (taken < TORQUES.high)).all(1)
        if actions is TORQUES
        else slice(None)
    )
    np.testing.assert_allclose(
        policy.log_prob(observations, taken)[inside], theirs.detach()[inside], atol=1e-4
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: InvalidActionEnvDiscrete(6, ep_length=3, n_invalid_actions=3),
        lambda: InvalidActionEnvMultiDiscrete([3, 4], ep_length=3, n_invalid_actions=1),
    ],
)
def test_maskable_ppo_keeps_to_its_masks(make):
    model = MaskablePPO("MlpPolicy", make(), seed=0, **ON).learn(32)
    old, new = srl.from_sb3(model), srl.from_sb3(model.learn(128))
    data = srl.collect(DummyVecEnv([make] * 4), old, 300, seed=0, spec=srl.ReturnSpec(3, (0, 1)))
    assert data.masks[np.arange(900), data.actions.reshape(900, -1)[:, 0]].all()
    assert_mean(np.exp(trace(new, data).log_ratios), 1)
    batch = {"observation": data.observations[[0] * 1000], "action_masks": data.masks[[0] * 1000]}
    assert_same_distribution(new.predict(**batch, rng=0)[0], model.predict(**batch)[0])
    with pytest.raises(ValueError, match="action_masks"):
        new.predict(data.observations[0])
    with pytest.raises(ValueError, match="allows no action"):
        new.predict(data.observations[0], action_masks=np.zeros_like(data.masks[0]))


def test_a_model_that_cannot_become_a_policy_is_refused():
    greedy = DQN("MlpPolicy", "CartPole-v1", buffer_size=1, seed=0)
    observations = np.random.default_rng(0).normal(size=(50, 4))
    step = srl.from_sb3(greedy, epsilon=0).act(observations)
    np.testing.assert_array_equal(step.action, greedy.predict(observations, deterministic=True)[0])
    assert not step.log_prob.any()
    changed = PPO("MlpPolicy", "CartPole-v1", seed=0, policy_kwargs={"ortho_init": False})
    changed.policy.mlp_extractor.policy_net[3] = torch.nn.Sigmoid()
    for model, message in (
        (greedy, "epsilon="),
        (TD3("MlpPolicy", "Pendulum-v1", buffer_size=1), "noise="),
        (changed, "cannot be copied"),
        (__file__, "not an SB3 model"),
    ):
        with pytest.raises(ValueError, match=message):
            srl.from_sb3(model)


class Squares(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, space.shape[0])

    def forward(self, x):
        return x**2


def test_a_custom_extractor_comes_back_only_by_name(tmp_path):
    settings = {
        "features_extractor_class": Squares,
        "activation_fn": torch.nn.ELU,
        "ortho_init": False,
    }
    policy = srl.from_sb3(PPO("MlpPolicy", "CartPole-v1", policy_kwargs=settings))
    policy.save(tmp_path / "p")
    with pytest.raises(ValueError, match="custom_objects"):
        srl.load_policy(tmp_path / "p")
    assert (
        srl.load_policy(tmp_path / "p", custom_objects={"Squares": Squares}).fingerprint
        == policy.fingerprint
    )
    other = type("Squares", (Squares,), {"forward": lambda self, x: x})
    with pytest.raises(ValueError, match="does not act as"):
        srl.load_policy(tmp_path / "p", custom_objects={"Squares": other})


def assert_follows(policy, model, wrapped, raw):
    """Step SB3's wrapped env and a raw twin together, across episodes, comparing probabilities."""
    wrapped.seed(5), raw.seed(5)
    seen, observation, state, done = wrapped.reset(), raw.reset(), None, [True]
    for _ in range(60):
        action, state = policy.predict(observation, state, done, rng=0)
        theirs = model.policy.get_distribution(
            model.policy.obs_to_tensor(seen)[0]
        ).distribution.logits
        np.testing.assert_allclose(policy.at(state).table(), theirs.detach(), atol=1e-5)
        seen, (observation, _, done, _) = wrapped.step(action)[0], raw.step(action)


def test_live_normalisation_and_frame_stack_are_frozen_inside():
    env = VecFrameStack(VecNormalize(make_vec_env("CartPole-v1")), 3)
    model = PPO("MlpPolicy", env, seed=0, learning_rate=0.01, **ON).learn(128)
    policy, env.venv.training = srl.from_sb3(model), False
    assert_follows(policy, model, env, make_vec_env("CartPole-v1"))
    data = srl.collect(env, policy, 10, seed=0)
    assert (data.observations.shape[1:], set(data.rewards)) == ((4,), {1})
    np.testing.assert_allclose(
        policy.log_prob(data.observations, data.actions, steps=data.steps),
        data.log_probs,
        atol=1e-5,
    )
    with pytest.raises(ValueError, match="vec_normalize="):
        srl.collect(env.venv, srl.from_sb3(PPO("MlpPolicy", "CartPole-v1")), 5)


def test_stacked_images():
    def make():
        return DummyVecEnv([lambda: AnySpaces(spaces.Box(0, 255, (36, 36, 3), np.uint8), CHOICE)])

    model = PPO("CnnPolicy", VecFrameStack(make(), 2), seed=0, policy_kwargs={"ortho_init": False})
    assert_follows(srl.from_sb3(model, frame_stack=2), model, VecFrameStack(make(), 2), make())


UNDER_THE_ZOO = """
import sys, gymnasium as gym, rl_zoo3.train, safe_rl as srl
from safe_rl.data.collect.source import Source

for more in ("ppo.yml -f logs --save-freq 256 --env-kwargs max_episode_steps:40", "gate.yml -f b"):
    sys.argv = f"train --algo ppo --env CartPole-v1 --seed 0 --eval-freq -1 -conf {more}".split()
    rl_zoo3.train.train()
env = gym.make("CartPole-v1")
assert type(env).__name__ == "PatchedTimeLimit"
assert srl.ReturnSpec.for_env(env).horizon == 500
assert Source(env).block == 1024
"""


@pytest.fixture(scope="module")
def zoo_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zoo")
    (folder / "ppo.yml").write_text(
        "CartPole-v1: {policy: MlpPolicy, n_envs: 1, n_timesteps: 512, n_steps: 128,\n"
        "  normalize: true, frame_stack: 2,\n"
        "  env_wrapper: sb3_contrib.common.wrappers.TimeFeatureWrapper}"
    )
    (folder / "gate.yml").write_text(
        "CartPole-v1: {policy: MlpPolicy, n_timesteps: 64, n_steps: 64, callback: [\n"
        "  safe_rl.SafetyCallback: {eval_env: CartPole-v1, rho_minus: 5, save_path: gated}]}"
    )
    subprocess.run([sys.executable, "-c", UNDER_THE_ZOO], cwd=folder, check=True)
    return folder / "logs" / "ppo" / "CartPole-v1_1"


def test_the_callback_certifies_under_the_zoos_own_trainer(zoo_run):
    certified = srl.load_policy(zoo_run.parents[2] / "gated" / "certified_policy.zip")
    final = srl.from_sb3(zoo_run.parents[2] / "b" / "ppo" / "CartPole-v1_1")
    assert certified.fingerprint == final.fingerprint


def test_an_earlier_model_of_a_run_says_whose_statistics_it_gets(zoo_run, tmp_path):
    run = shutil.copytree(zoo_run, tmp_path / "run")
    shutil.copy(run / "rl_model_256_steps.zip", run / "best_model.zip")
    for name in ("rl_model_256_steps.zip", "best_model.zip"):
        with pytest.warns(UserWarning, match="after 256 steps.*from 513"):
            srl.from_sb3(run / name)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        srl.from_sb3(run / "rl_model_512_steps.zip")
        srl.from_sb3(run / "best_model.zip", vec_normalize=run / "CartPole-v1/vecnormalize.pkl")
    (run / "CartPole-v1.zip").unlink()
    with pytest.raises(ValueError, match=r"no final model.*best_model\.zip"):
        srl.from_sb3(run)


def test_a_run_as_hugging_face_lays_it_out(zoo_run, tmp_path):
    shutil.copytree(zoo_run / "CartPole-v1", tmp_path, dirs_exist_ok=True)
    (tmp_path / "vecnormalize.pkl").rename(tmp_path / "vec_normalize.pkl")
    shutil.copy(zoo_run / "CartPole-v1.zip", tmp_path / "ppo-CartPole-v1.zip")
    expected = srl.from_sb3(zoo_run)
    for path in (tmp_path, tmp_path / "ppo-CartPole-v1.zip"):
        policy = srl.from_sb3(path)
        assert (policy.fingerprint, policy.env_recipe) == (
            expected.fingerprint,
            expected.env_recipe,
        )


def test_a_zoo_run_brings_its_wrappers_stack_and_statistics(zoo_run, tmp_path, monkeypatch):
    from sb3_contrib.common.wrappers import TimeFeatureWrapper

    for name in [name for name in sys.modules if name.startswith("rl_zoo3")]:
        monkeypatch.delitem(
            sys.modules, name
        )  # an earlier test may have unpickled a zoo's schedule

    def raw():
        return DummyVecEnv(
            [lambda: TimeFeatureWrapper(gym.make("CartPole-v1", max_episode_steps=40))]
        )

    srl.from_sb3(zoo_run).save(tmp_path / "p")
    policy = srl.load_policy(tmp_path / "p")
    normalised = VecNormalize.load(zoo_run / "CartPole-v1" / "vecnormalize.pkl", raw())
    normalised.training = False
    assert_follows(
        policy, PPO.load(zoo_run / "CartPole-v1.zip"), VecFrameStack(normalised, 2), raw()
    )
    assert srl.from_sb3(zoo_run / "CartPole-v1.zip").fingerprint == policy.fingerprint
    assert srl.collect("CartPole-v1", policy, 5).spec.horizon == 40
    assert srl.collect(gym.make("CartPole-v1"), policy, 5).observations.shape[1] == 5
    assert srl.Daedalus(policy, "CartPole-v1", seed=0).learn(total_episodes=100).history
    assert "rl_zoo3" not in sys.modules


def test_deploy_takes_zoo_runs(zoo_run, cli, tmp_path):
    flags = [
        "--incumbent",
        zoo_run,
        "--candidate",
        zoo_run,
        "--episodes",
        60,
        "-o",
        tmp_path / "p.zip",
    ]
    assert cli("deploy", *flags, "--rho-minus", 10)[0] == 0
    assert srl.load_policy(tmp_path / "p.zip").fingerprint == srl.from_sb3(zoo_run).fingerprint


def test_files_saved_under_the_old_gym(tmp_path):
    def aged(value):  # protocol 0 names modules as plain lines
        return pickle.dumps(value, 0).replace(b"cgymnasium.spaces", b"cgym.spaces")

    model = PPO("MlpPolicy", VecNormalize(make_vec_env("Pendulum-v1")), seed=0, **ON).learn(32)
    model.save(tmp_path / "new.zip")
    (tmp_path / "old.pkl").write_bytes(aged(model.get_vec_normalize_env()))
    with (
        zipfile.ZipFile(tmp_path / "new.zip") as new,
        zipfile.ZipFile(tmp_path / "old.zip", "w") as old,
    ):
        data = json.loads(new.read("data"))
        for key in ("observation_space", "action_space"):
            data[key][":serialized:"] = base64.b64encode(aged(getattr(model, key))).decode()
        data["policy_kwargs"] = {"sde_net_arch": None}
        old.writestr("data", json.dumps(data))
        old.writestr("policy.pth", new.read("policy.pth"))
    loaded = srl.from_sb3(tmp_path / "old.zip", vec_normalize=tmp_path / "old.pkl")
    assert loaded.fingerprint == srl.from_sb3(model).fingerprint


class Logged(VecNormalize):
    """A subclass that normalises as its parent does."""

    def describe(self):
        return self.obs_rms.mean


@pytest.mark.parametrize(("algorithm", "settings"), [(PPO, ON), (SAC, OFF)])
def test_statistics_are_found_beside_a_zip(algorithm, settings, tmp_path):
    model = algorithm("MlpPolicy", Logged(make_vec_env("Pendulum-v1")), seed=0, **settings)
    model.learn(32, callback=CheckpointCallback(16, tmp_path, "a_b", save_vecnormalize=True))
    model.save(tmp_path / "final")
    model.env.save(tmp_path / "vec_normalize.pkl")
    assert srl.from_sb3(tmp_path / "final").fingerprint == srl.from_sb3(model).fingerprint
    early = [
        srl.from_sb3(tmp_path / "a_b_16_steps.zip", vec_normalize=statistics).fingerprint
        for statistics in (None, tmp_path / "a_b_vecnormalize_16_steps.pkl", model.env, False)
    ]
    assert early[0] == early[1] not in early[2:]
    model.save(tmp_path / "rival")
    with pytest.raises(ValueError, match="may belong to"):
        srl.from_sb3(tmp_path / "final")
    (tmp_path / "vec_normalize.pkl").unlink()
    for lone in (tmp_path / "final", algorithm.load(tmp_path / "final")):
        with pytest.raises(ValueError, match=r"trained under.*vec_normalize="):
            srl.from_sb3(lone)


def test_a_raw_model_leaves_its_neighbours_statistics_alone(tmp_path):
    model = PPO("MlpPolicy", "CartPole-v1", seed=0, **ON).learn(32)
    model.save(tmp_path / "model")
    VecNormalize(make_vec_env("CartPole-v1")).save(tmp_path / "vec_normalize.pkl")
    assert srl.from_sb3(tmp_path / "model").fingerprint == srl.from_sb3(model).fingerprint


def test_the_commands_take_statistics(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = PPO("MlpPolicy", VecNormalize(make_vec_env("CartPole-v1")), seed=0, **ON).learn(32)
    model.save("model")
    model.env.save("kept.pkl")
    collect = ["collect", "--policy", "model.zip", "--env", "CartPole-v1", "--episodes", 50, "-o"]
    code, _, err = cli(*collect, "a.zip")
    assert (code, "--vec-normalize" in err) == (2, True)
    for flag, statistics in (("kept.pkl", model.env), ("none", False)):
        assert cli(*collect, f"{flag}.zip", "--vec-normalize", flag)[0] == 0
        ran = srl.Episodes.load(f"{flag}.zip").behaviors[0]
        assert f"{ran:016x}" == srl.from_sb3(model, vec_normalize=statistics).fingerprint
    flags = ["--policy", "model.zip", "--vec-normalize", "kept.pkl", "--rho-minus", 1]
    assert cli("evaluate", "kept.pkl.zip", *flags)[0] == 0


def test_subclasses_of_vec_normalize():
    class Halved(VecNormalize):
        def normalize_obs(self, obs):
            return super().normalize_obs(obs) / 2

    policy = srl.baseline_policy("CartPole-v1")
    assert set(srl.collect(Logged(make_vec_env("CartPole-v1")), policy, 3).rewards) == {1}
    with pytest.raises(ValueError, match="Halved makes each episode depend"):
        srl.collect(Halved(make_vec_env("CartPole-v1")), policy, 3)
    with pytest.raises(ValueError, match="its own normalize_obs"):
        srl.from_sb3(PPO("MlpPolicy", Halved(make_vec_env("CartPole-v1"))))


@pytest.mark.parametrize("name", ["LinearPolicy", "MlpPolicy"])
@pytest.mark.parametrize(
    ("actions", "options"), [(CHOICE, {"epsilon": 0}), (TORQUES, {"noise": 1e-6})], ids=str
)
def test_ars_acts_as_it_does_itself(name, actions, options, tmp_path):
    model = ARS(name, AnySpaces(VECTOR, actions), n_delta=2, learning_rate=0.3, seed=0).learn(24)
    model.save(tmp_path / "model")
    srl.from_sb3(tmp_path / "model", **options).save(tmp_path / "policy")
    policy, seen = srl.load_policy(tmp_path / "policy"), np.linspace(-1, 1, 60).reshape(20, 3)
    np.testing.assert_allclose(policy.predict(seen)[0], model.predict(seen)[0], atol=1e-4)
    assert searchable(policy).n_parameters


def test_goal_conditioned_models(tmp_path):
    class Goals(AnySpaces):
        def compute_reward(self, achieved, desired, info):
            return np.zeros(len(achieved))

    parts = dict.fromkeys(["observation", "achieved_goal", "desired_goal"], VECTOR)
    env = VecNormalize(DummyVecEnv([lambda: Goals(spaces.Dict(parts), TORQUES)]))
    model = SAC("MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, seed=0, **OFF)
    model.learn(42).save(tmp_path / "model")
    env.save(tmp_path / "vec_normalize.pkl")
    policy = srl.from_sb3(tmp_path / "model")
    assert policy.fingerprint == srl.from_sb3(model).fingerprint
    assert len(srl.collect(env, policy, 5)) == 5
    flat = SAC("MlpPolicy", AnySpaces(spaces.Box(-1, 1, (9,)), TORQUES), buffer_size=1)
    with pytest.raises(ValueError, match="other keys"):
        srl.from_sb3(flat, vec_normalize=env)
