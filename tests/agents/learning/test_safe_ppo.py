"""SB3's PPO as a search, and `SafePPO`."""

import json
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml
from gymnasium import spaces
from scipy import stats
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import safe_rl as srl
from helpers import SIMPLE, AnySpaces, assert_mean
from safe_rl.agents.learning import iteration
from safe_rl.data.collect import rollout
from safe_rl.policies import Gaussian
from safe_rl.search.ppo import experience, steps

BOX, TWO = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)
IMAGE = spaces.Box(0, 255, (36, 36, 3), np.uint8)
QUICK = {"seed": 0, "n_steps": 128, "batch_size": 64, "n_epochs": 4}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_alike(model, policy, data):
    """SB3's own distribution is the one that was certified."""
    found = model.policy.get_distribution(model.policy.obs_to_tensor(data.observations)[0])
    ours = policy.distribution(data.observations)
    if isinstance(ours, Gaussian):
        assert found.distribution.loc.detach().numpy() == pytest.approx(ours.mean, abs=1e-4)
        assert found.distribution.scale.detach().numpy() == pytest.approx(
            np.exp(ours.log_std), rel=1e-5
        )
    else:
        theirs = found.log_prob(torch.tensor(np.array(data.actions), dtype=torch.float32))
        assert theirs.detach().numpy() == pytest.approx(ours.log_prob(data.actions), abs=1e-4)


def test_an_sb3_script_with_the_name_changed():
    state = torch.get_rng_state()
    model = srl.SafePPO("MlpPolicy", make_vec_env("CartPole-v1", 4), gamma=0.98, seed=0)
    with pytest.warns(UserWarning, match="deterministic"):
        model.learn(
            8000, callback=EvalCallback(make_vec_env("CartPole-v1"), eval_freq=1000, verbose=0)
        )
    assert torch.equal(state, torch.get_rng_state())
    model.save("model")
    loaded = srl.SafePPO.load("model")
    assert type(loaded) is srl.SafePPO
    data = srl.collect("CartPole-v1", loaded, 30, seed=1)
    assert data.returns.mean() > 60
    loaded.to_sb3().save("plain")
    assert_alike(PPO.load("plain"), loaded.policy, data)
    loaded.set_env("CartPole-v1")
    assert loaded.learn(1).num_timesteps > model.num_timesteps


def test_only_the_start_and_certified_policies_ever_run(monkeypatch):
    ran = []
    draw = rollout.draw

    def watched(source, policy, *arguments, **options):
        ran.append(policy)
        return draw(source, policy, *arguments, **options)

    monkeypatch.setattr(rollout, "draw", watched)
    agent = srl.SafePPO("MlpPolicy", SIMPLE, margin=0.2, episodes_per_iteration=60, **QUICK)
    decisions = [r.decision for r in agent.learn(total_episodes=900).history]
    assert {bool(d) for d in decisions if d.tested} == {True, False}
    for before, decision, after in zip(ran, decisions, ran[1:], strict=False):
        assert after.fingerprint == (decision.policy or before).fingerprint
    with pytest.raises(ValueError, match="fitted on"):
        srl.SafetyGate(-10).test(agent.policy, agent._progress.train[:60])


def test_a_checkpoint_goes_on_exactly_with_its_optimiser_and_schedule():
    env = gym.make("Pendulum-v1", max_episode_steps=15)

    def new():
        rate = {"learning_rate": lambda left: 1e-3 + 0 * left}
        kwargs = {"optimizer_class": torch.optim.RMSprop, "activation_fn": torch.nn.ReLU}
        return srl.SafePPO("MlpPolicy", env, policy_kwargs=kwargs, **rate, **QUICK)

    whole = new().learn(1).learn(1)
    whole.save("agent.zip")
    loaded = srl.SafePPO.load("agent.zip", env)
    assert "square_avg" in loaded._progress.memory["optimiser"]["0"]
    ends = [[r.to_dict() for r in agent.learn(1).learn(1).history] for agent in (whole, loaded)]
    assert ends[0] == ends[1]
    assert len({r["policy"] for r in ends[0]}) > 2


def test_learner_kwargs_reach_ppo_and_a_schedule_follows_the_run():
    options = {"learning_rate": "lin_0.002", "clip_range": 0.1}
    agent = srl.Daedalus("MlpPolicy", SIMPLE, -9.9, search="sb3", learner_kwargs=options, seed=0)
    figures = agent.learn(total_episodes=200).monitor.learner
    assert (figures["train/learning_rate"], figures["train/clip_range"]) == (
        pytest.approx(1e-3),
        0.1,
    )


@pytest.mark.parametrize(
    ("name", "observations", "actions"),
    [
        ("MlpPolicy", spaces.Box(900, 1100, (2, 2)), spaces.Box(0, 2, (2,))),
        ("MlpPolicy", spaces.MultiDiscrete([2, 3]), spaces.MultiDiscrete([2, 3])),
        ("MlpPolicy", spaces.MultiBinary(3), spaces.MultiBinary(2)),
        ("CnnPolicy", IMAGE, TWO),
        ("MultiInputPolicy", spaces.Dict({"a": BOX, "b": TWO}), TWO),
        ("MultiInputPolicy", spaces.Dict({"a": BOX, "b": IMAGE}), TWO),
    ],
    ids=lambda value: str(value)[:14],
)
def test_every_space_that_ppo_takes(name, observations, actions):
    def env():
        return AnySpaces(observations, actions)

    agent = srl.SafePPO(
        name, env, "initial", margin="30%", device="cpu", **QUICK | {"learning_rate": 3e-3}
    )
    data = srl.collect(env, agent.learn(1100), 100, seed=1)
    assert data.returns.mean() > agent.history[0].mean_return + 0.25
    assert_alike(agent.to_sb3(), agent.policy, data)


@pytest.mark.parametrize("env", ["LunarLander-v3", "Hopper-v5"])
def test_box2d_and_mujoco_learn_with_no_range_given(env):
    agent = srl.SafePPO("MlpPolicy", env, seed=0).learn(12_000 if "Lunar" in env else 5000)
    assert agent.history[-1].mean_return > agent.history[0].mean_return + 15
    assert (agent.spec.horizon, agent.spec.automatic) == (1000, True)
    assert "clipped return" in agent.summary()


@pytest.mark.parametrize("kind", [PPO, A2C])
def test_it_starts_from_a_trained_model_with_its_statistics(kind):
    model = kind(
        "MlpPolicy", VecNormalize(make_vec_env("CartPole-v1"), clip_obs=1), n_steps=64, seed=0
    )
    start = srl.from_sb3(model.learn(256))
    agent = srl.SafePPO(model, "CartPole-v1", seed=0).learn(5000)
    assert agent.history[0].policy.fingerprint == start.fingerprint
    data = srl.collect("CartPole-v1", agent, 20, seed=1)
    assert data.returns.mean() > 1.5 * agent.history[0].mean_return
    agent.to_sb3().save("plain")
    assert_alike(PPO.load("plain"), agent.policy, data)
    if kind is PPO:
        code = "import sys; sys.modules['safe_rl'] = None; import stable_baselines3 as sb3; "
        code += "sb3.PPO.load('plain').predict([0] * 4)"
        subprocess.run([sys.executable, "-c", code], check=True)


def test_a_step_of_no_length_is_the_running_policy(monkeypatch):
    """So the scalings fold into the weights exactly, for a new network and for a trained one."""
    gaps, ladder = [], steps.ladder

    def measuring(policy, update, train, upcoming):
        origin = policy.with_weights(update.origin)
        gaps.append(
            np.abs(
                origin.log_prob(train.observations, train.actions)
                - policy.log_prob(train.observations, train.actions)
            ).max()
        )
        return ladder(policy, update, train, upcoming)

    monkeypatch.setattr(steps, "ladder", measuring)
    agent = srl.SafePPO(
        "MlpPolicy", "CartPole-v1", learning_rate=lambda left: 1e-3 * (left > 0.5), **QUICK
    )
    agent.learn(total_episodes=150)
    assert max(gaps) < 1e-6
    first, last = agent.history[-2].policy, agent.policy
    data = srl.collect("CartPole-v1", first, 5, seed=0)
    assert last.log_prob(data.observations, data.actions) == pytest.approx(data.log_probs, abs=1e-5)


def test_clipped_actions_become_the_draws_that_ppo_expects():
    rng, draw = (
        np.random.default_rng(0),
        Gaussian(np.full((5000, 1), 0.6), 0.0, spaces.Box(-1, 1, (1,))),
    )
    actions = draw.sample(rng)
    raw = experience.unclipped(draw, actions, rng)
    assert raw.clip(-1, 1) == pytest.approx(actions)
    assert stats.kstest(raw.ravel(), stats.norm(0.6).cdf).pvalue > 0.01
    assert_mean(raw.ravel(), 0.6)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize("rate", [1e3, 1e30])
def test_a_learner_that_diverges_does_no_harm(env, rate):
    agent = srl.SafePPO("MlpPolicy", env, learning_rate=rate, target_kl=None, **QUICK)
    for _ in range(3):
        agent.learn(1)
    agent.save("agent.zip")
    data = srl.collect(env, srl.load_policy("agent.zip"), 60, seed=1)
    assert data.returns.mean() > agent.history[-1].decision.threshold
    if rate == 1e30:
        assert "diverged" in str(agent.history[-1].decision)
        assert "lower its learning_rate" in agent.summary()


def test_old_networks_leave_the_history_and_the_running_one_stays(monkeypatch):
    monkeypatch.setattr(iteration, "_HISTORY_BYTES", 120_000)
    agent = srl.SafePPO("MlpPolicy", "CartPole-v1", "initial", **QUICK).learn(3000)
    agent.save("agent.zip")
    loaded = srl.SafePPO.load("agent.zip")
    assert (
        len({r.fingerprint for r in loaded.history if r.policy})
        <= 4
        < len({r.fingerprint for r in loaded.history})
    )
    assert [r.to_dict() for r in loaded.history] == [r.to_dict() for r in agent.history]
    assert loaded.policy.fingerprint == agent.policy.fingerprint


def test_improve_takes_one_step_of_ppo_from_a_log():
    start = srl.from_sb3(PPO("MlpPolicy", SIMPLE, seed=0))
    decision = srl.improve(start, srl.collect(SIMPLE, start, 3000, seed=0), -9.99, search="sb3")
    assert srl.envs.exact_value(SIMPLE, decision.policy) > srl.envs.exact_value(SIMPLE, start)


def spaces_env(observations, actions=TWO):
    return lambda: srl.SafePPO("MlpPolicy", lambda: AnySpaces(observations, actions))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (spaces_env(spaces.Tuple([TWO, TWO])), "PPO cannot build.*Tuple"),
        (spaces_env(spaces.Dict({"a": BOX})), "MultiInputPolicy"),
        (spaces_env(spaces.Discrete(3, start=1)), "numbers observations from 0"),
        (spaces_env(BOX, spaces.Box(-np.inf, np.inf, (1,))), "PPO cannot build"),
        (spaces_env(BOX, spaces.Dict({"a": TWO})), "action"),
        (lambda: srl.SafePPO("TabularPolicy", SIMPLE), "TabularPolicy"),
        (lambda: srl.SafePPO(srl.baseline_policy(SIMPLE), SIMPLE), "search='gradient'"),
        (lambda: srl.SafePPO(srl.from_sb3(DQN("MlpPolicy", SIMPLE), epsilon=0.1), SIMPLE), "DQN"),
        (lambda: srl.SafePPO("MlpPolicy", SIMPLE, device="tpu9"), "device 'tpu9'"),
        (lambda: srl.SafePPO("MlpPolicy", SIMPLE, lerning_rate=1), "no option lerning_rate"),
        (lambda: srl.SafePPO("MlpPolicy", SIMPLE, learner_kwargs={"tau": 1}), "argument 'tau'"),
        (lambda: srl.SafePPO("MlpPolicy", SIMPLE, learning_rate=-1), "learning_rate is -1"),
        (lambda: srl.Daedalus("baseline", SIMPLE, learner_kwargs={"gamma": 1}), "search='sb3'"),
        (lambda: srl.baseline_policy(SIMPLE).to_sb3(), "not an SB3 network"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


class GoesBad(gym.Wrapper):
    steps_left = np.inf

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        GoesBad.steps_left -= 1
        return observation, reward if GoesBad.steps_left > 0 else np.nan, *rest


gym.register(
    "GoesBad-v0",
    lambda: GoesBad(gym.make("CartPole-v1")),
    max_episode_steps=500,
    disable_env_checker=True,
)


def test_a_nan_reward_stops_a_run_which_then_resumes(cli, monkeypatch):
    monkeypatch.setattr(GoesBad, "steps_left", 3500)
    train = [
        "train",
        "--algo",
        "safeppo",
        "--env",
        "GoesBad-v0",
        "--seed",
        "0",
        "-n",
        "6000",
        "-params",
        "n_epochs:4",
    ]
    code, _, error = cli(*train)
    assert (code, "reward is NaN" in error) == (2, True)
    run = Path("logs/safeppo/GoesBad-v0_1")
    last = json.loads((run / "decisions.jsonl").read_text().splitlines()[-1])
    assert last["decision"]["passed"]
    assert srl.load_policy(run / "GoesBad-v0.zip").fingerprint == last["policy"]
    monkeypatch.setattr(GoesBad, "steps_left", np.inf)
    assert (cli("train", "--resume", run)[0], cli(*train)[0]) == (0, 0)
    assert (run / "decisions.jsonl").read_text() == Path(
        "logs/safeppo/GoesBad-v0_2/decisions.jsonl"
    ).read_text()


def test_the_commands_with_tensorboard(cli):
    flags = ["--algo", "safeppo", "--env", "CartPole-v1", "--seed", "0", "--device", "cpu"]
    more = "-n 3000 -tb board --rho-minus initial --margin 5% -params learning_rate:lin_0.002"
    code, out, _ = cli("train", *flags, *more.split())
    assert (code, "The floor 'initial' is" in out) == (0, True)
    run = Path("logs/safeppo/CartPole-v1_1")
    agent = srl.SafePPO.load(run / "CartPole-v1.zip")
    board = EventAccumulator(str(next(Path("board").glob("*/SafePPO_1")))).Reload()
    assert {"rollout/ep_rew_mean", "train/approx_kl", "time/fps"} <= set(board.Tags()["scalars"])
    floors = [event.value for event in board.Scalars("gate/floor")]
    assert floors == pytest.approx([r.decision.threshold for r in agent.history])
    assert (run / "learning_curve.png").exists()
    assert cli("enjoy", *flags, "--no-render", "-n", 300)[0] == 0
    again = ["train", *flags, "-i", run / "CartPole-v1.zip", "-n", 1]
    assert [cli(*again, *extra)[0] for extra in ([], ["-params", "gamma:0.5"])] == [0, 2]


def test_every_shipped_entry_makes_an_agent():
    file = Path(srl.agents.__file__).with_name("hyperparams") / "safeppo.yml"
    entries = yaml.safe_load(file.read_text("utf-8"))
    for env, options in entries.items():
        assert options.pop("n_timesteps") > 0
        assert srl.SafePPO(env=SIMPLE if env == "default" else env, **options).gate.options.moves
