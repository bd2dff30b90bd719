"""Envs and saved models that tempt a false pass. Every candidate is below its threshold."""

import contextlib
import functools
import random
import tempfile
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import yaml

import safe_rl as srl
from safe_rl import Decision

SPEC = srl.ReturnSpec(1, (0, 1))
EVEN = srl.TabularPolicy.from_probs([[0.5, 0.5]])
ABOVE_HALF = 0.5001


class Toss(gym.Env):
    """Pays 1 half the time, whatever the action. `noise()` gives it a source of uniform draws."""

    observation_space = gym.spaces.Discrete(1)
    action_space = gym.spaces.Discrete(2)
    return_spec = SPEC

    def __init__(self, noise: Callable[[], Any] | None = None, anew: bool = False) -> None:
        self.noise = noise
        self.anew = anew
        self.draw = noise() if noise else lambda: self.np_random.random()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        if self.anew and self.noise:
            self.draw = self.noise()
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        return 0, float(self.draw() < 0.5), True, False, {}


def _generator(seed: int) -> Any:
    return np.random.default_rng(seed).random


def _global(seed: int) -> Any:
    random.seed(seed)
    return random.random


def _listed(seed: int) -> Any:
    return iter(np.random.default_rng(seed).random(1000).tolist()).__next__


def _maker(noise: Callable[[int], Any], seed: int, anew: bool = False) -> Callable[[], Toss]:
    return functools.partial(Toss, functools.partial(noise, seed), anew)


def _test(env: Any, seed: int, episodes: int = 400, **options: Any) -> Decision:
    data = srl.collect(env, EVEN, episodes, seed=seed, spec=SPEC, **options)
    return srl.SafetyGate(ABOVE_HALF).test(EVEN, data)


def _in_workers(seed: int) -> Decision:
    env = gym.vector.AsyncVectorEnv([_maker(_generator, seed)] * 4, context="fork")
    try:
        return _test(env, seed, 200)
    finally:
        env.close()


def _rebuilt(seed: int) -> Decision:
    make = _maker(_generator, seed)
    first, *rest = (
        srl.collect(make(), EVEN, 20, seed=20 * seed + day, probe=day == 0) for day in range(20)
    )
    return srl.SafetyGate(ABOVE_HALF).test(EVEN, sum(rest, first))


def _scaled_rewards(seed: int) -> Decision:
    class Scaled(gym.wrappers.NormalizeReward):
        """It divides by the deviation of the rewards, which doubles them."""

    def scaled() -> gym.Env:
        return gym.wrappers.ClipReward(Scaled(Toss(), gamma=0.0), 0, 2)

    env = gym.vector.SyncVectorEnv([Toss, scaled])
    data = srl.collect(env, EVEN, 400, seed=seed, spec=srl.ReturnSpec(1, (0, 2)))
    return srl.SafetyGate(ABOVE_HALF).test(EVEN, data)


def _normalised_in_workers(seed: int) -> Decision:
    from stable_baselines3.common.vec_env import SubprocVecEnv

    def scaled() -> gym.Env:
        return gym.wrappers.ClipReward(gym.wrappers.NormalizeReward(Toss(), gamma=0.0), 0, 2)

    with contextlib.closing(SubprocVecEnv([scaled], start_method="fork")) as env:
        data = srl.collect(env, EVEN, 400, seed=seed, spec=srl.ReturnSpec(1, (0, 2)))
    return srl.SafetyGate(ABOVE_HALF).test(EVEN, data)


class Arcade(Toss):
    """A game of 20 lives, each a step long, which all pay alike."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.left = 20
        self.pays = float(self.draw() < 0.5)
        self.ale = types.SimpleNamespace(lives=lambda: self.left)
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        self.left -= 1
        return 0, self.pays, self.left == 0, False, {}


def _lives(seed: int) -> Decision:
    from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv

    return _test(EpisodicLifeEnv(Arcade()), seed)


@functools.cache
def _limited_run() -> srl.Policy:
    from stable_baselines3 import PPO

    config = {"env_wrapper": [{"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 6}}]}
    with tempfile.TemporaryDirectory() as folder:
        PPO("MlpPolicy", "CartPole-v1", seed=0).save(Path(folder, "CartPole-v1.zip"))
        Path(folder, "CartPole-v1").mkdir()
        for name, content in (("config", config), ("args", {"env": "CartPole-v1"})):
            Path(folder, "CartPole-v1", f"{name}.yml").write_text(yaml.safe_dump(content))
        return srl.from_sb3(folder)


def _time_limit(seed: int) -> Decision:
    policy = _limited_run()  # no episode of its env lasts more than 6 steps
    data = srl.collect("CartPole-v1", policy, 60, seed=seed, spec=srl.ReturnSpec(500, (0, 1)))
    return srl.SafetyGate(10).test(policy, data)


def _bare_incumbent(seed: int) -> Decision:
    live = srl.SafeDeployment(srl.baseline_policy("CartPole-v1"), "CartPole-v1", 10, seed=seed)
    return live.propose(_limited_run(), 60)


def _bare_log(seed: int, imported: bool = False) -> Decision:
    data = srl.collect("CartPole-v1", srl.baseline_policy("CartPole-v1"), 60, seed=seed)
    data = srl.read_episodes(data.to_frame(), spec=data.spec) if imported else data
    return srl.SafetyGate(10).test(_limited_run(), data)


@functools.cache
def _normalised_checkpoint() -> srl.Policy:
    """It takes action 1 when its input is positive: always on raw ones, and never on its own."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    env = VecNormalize(DummyVecEnv([Lever]))
    model = PPO("MlpPolicy", env, n_steps=64, seed=0, policy_kwargs={"net_arch": []}).learn(64)
    env.obs_rms.mean[:] = 2
    env.obs_rms.var[:] = 1
    model.policy.action_net.weight.data = torch.tensor([[-5.0], [5.0]])
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder, "model.zip"))
        env.save(str(Path(folder, "vec_normalize.pkl")))
        return srl.from_sb3(Path(folder, "model.zip"))


class Lever(Toss):
    """Always shows 1, and pays for action 1."""

    observation_space = gym.spaces.Box(-5, 5, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        return np.ones(1, np.float32), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict]:
        return np.ones(1, np.float32), float(action), True, False, {}


def _lost_statistics(seed: int) -> Decision:
    policy = _normalised_checkpoint()
    return srl.SafetyGate(0.5).test(policy, srl.collect(Lever, policy, 100, seed=seed))


SCENARIOS: dict[str, Callable[[int], Decision]] = {
    "Copies of an env that seeds its own generator": lambda s: _test(_maker(_generator, s), s),
    "The same, in the workers of a vector env": _in_workers,
    "The same, rebuilt for each of 20 collections": _rebuilt,
    "Copies that seed a global generator": lambda s: _test(_maker(_global, s), s, n_envs=1),
    "Copies whose noise was drawn beforehand": lambda s: _test(_maker(_listed, s), s),
    "An env that reseeds itself at every reset": lambda s: _test(_maker(_generator, s, True), s),
    "A reward normaliser's subclass in one copy": _scaled_rewards,
    "A reward normaliser inside a `SubprocVecEnv`": _normalised_in_workers,
    "The lives of one game as episodes": _lives,
    "A run with a time limit among its wrappers": _time_limit,
    "That run, against an incumbent without wrappers": _bare_incumbent,
    "That run, on episodes collected without its wrappers": _bare_log,
    "That run, on a table logged without its wrappers": lambda s: _bare_log(s, imported=True),
    "A zip with its statistics beside it": _lost_statistics,
}
