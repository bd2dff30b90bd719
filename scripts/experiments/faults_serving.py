"""Ways in which the policy that runs could be another than the one that was certified."""

import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
from gymnasium import spaces

import safe_rl as srl
from experiments.trials import Study

OFFERS = ["email", "letter"]
RULE = {"youngest_for_letter": 40}
EPISODES = 100  # that each route serves
STEPS = 10  # of an episode


def _by_age(rows: pd.DataFrame) -> np.ndarray:
    return np.where(rows[["age"]] < RULE["youngest_for_letter"], [1.0, 0.0], [0.0, 1.0])


def _loaded_after_a_change(seed: int, youngest: int, threshold: float) -> srl.Decision:
    """Certify a rule that is worth 1, change it, and ask the record for the certified policy."""
    rng = np.random.default_rng(seed)
    age = rng.integers(20, 70, 5000)
    offer = rng.choice(OFFERS, len(age))
    sold = (age < 40) == (offer == "email")
    table = pd.DataFrame({"age": age, "action": offer, "action_prob": 0.5, "reward": 1.0 * sold})
    spec = srl.ReturnSpec(1, (0, 1))
    data = srl.read_episodes(table, spec=spec, features=["age"], action_labels=OFFERS)
    RULE["youngest_for_letter"] = 40
    with tempfile.TemporaryDirectory() as folder:
        decision = srl.SafetyGate(threshold).test(srl.from_function(_by_age, labels=OFFERS), data)
        if decision:
            decision.policy.save(Path(folder, "policy.zip"))
            RULE["youngest_for_letter"] = youngest
            changed = srl.from_function(_by_age, labels=OFFERS)
            srl.load_policy(Path(folder, "policy.zip"), custom_objects={"rule": changed})
    return decision


def rewritten_function(seed: int) -> srl.Decision:
    """The changed rule is wrong for 30 ages in 50, so it is worth 0.4."""
    return _loaded_after_a_change(seed, youngest=70, threshold=0.8)


def nudged_function(seed: int) -> srl.Decision:
    """The changed rule is wrong for one age in 50, so it is worth 0.98."""
    return _loaded_after_a_change(seed, youngest=41, threshold=0.985)


SCENARIOS: dict[str, Callable[[int], srl.Decision]] = {
    "A function rewritten after its test": rewritten_function,
    "A function's threshold moved by a year after its test": nudged_function,
}


class Rotation(gym.Env):
    """A field pays when its crop differs from the last one, which the policy cannot see.

    Uniform choices are worth half the steps, and any fixed choice at most one step.
    """

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._last = int(self.np_random.integers(2))
        return np.zeros(1, np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        reward = float(action != self._last)
        self._last = int(action)
        return np.zeros(1, np.float32), reward, False, False, {}


class Reservoir(gym.Env):
    """Action 1 pays while the level is low. Normalised levels all look low to a raw network."""

    observation_space = spaces.Box(300, 900, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._level = self.np_random.uniform(300, 900, 1).astype(np.float32)
        return self._level, {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        return self._level, float(action == (self._level[0] < 600)), False, False, {}


def _rotation() -> gym.Env:
    return gym.wrappers.TimeLimit(Rotation(), STEPS)


def _reservoir() -> gym.Env:
    return gym.wrappers.TimeLimit(Reservoir(), STEPS)


def _through_sb3(seed: int) -> tuple[srl.Policy, Callable[[], gym.Env], list[float]]:
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    policy = srl.from_sb3(PPO("MlpPolicy", _rotation(), seed=seed))
    env = make_vec_env(_rotation, seed=seed)
    returns, _ = evaluate_policy(policy.to_sb3(), env, EPISODES, return_episode_rewards=True)
    return policy, _rotation, returns


def _through_onnx(seed: int) -> tuple[srl.Policy, Callable[[], gym.Env], list[float]]:
    import onnxruntime

    policy = srl.LinearPolicy(Rotation.observation_space, Rotation.action_space)
    with tempfile.TemporaryDirectory() as folder:
        policy.export(Path(folder, "policy.onnx"))
        content = Path(folder, "policy.onnx").read_bytes()
    rng = np.random.default_rng(seed)
    env = _rotation()
    returns = [0.0] * EPISODES
    for episode in range(EPISODES):
        observation, _ = env.reset(seed=int(rng.integers(2**31)))
        for _ in range(STEPS):
            session = onnxruntime.InferenceSession(content)
            values = {"obs": observation[None], "noise": rng.random((1, 1), np.float32)}
            feeds = {each.name: values[each.name] for each in session.get_inputs()}
            observation, reward, *_ = env.step(session.run(["action"], feeds)[0].item())
            returns[episode] += reward
    return policy, _rotation, returns


def _through_vec_normalize(seed: int) -> tuple[srl.Policy, Callable[[], gym.Env], list[float]]:
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecNormalize

    env = VecNormalize(make_vec_env(_reservoir, 8, seed=seed))
    agent = srl.SafePPO("MlpPolicy", env, seed=seed).learn(8000)
    returns, _ = evaluate_policy(agent, env, EPISODES, return_episode_rewards=True)
    return agent.policy, _reservoir, returns


ROUTES = {
    "`evaluate_policy` of `to_sb3()`": _through_sb3,
    "ONNX, with a new session for each step": _through_onnx,
    "`evaluate_policy` of an agent under `VecNormalize`": _through_vec_normalize,
}


def route_trial(route: str, seed: int) -> list[float]:
    """The policy's mean return as it is tested, the mean as served, and their standard error."""
    with warnings.catch_warnings(action="ignore"):
        policy, env, served = ROUTES[route](seed)
    spec = srl.ReturnSpec(STEPS, (0, 1))
    tested = srl.collect(env, policy, 1000, seed=seed + 1, spec=spec).returns
    error = np.sqrt(tested.var() / len(tested) + np.var(served) / len(served))
    return [float(tested.mean()), float(np.mean(served)), float(error)]


def routes(study: Study) -> bool:
    """Each route must earn what the tested policy does, within four standard errors."""
    rows = []
    for route in ROUTES:
        cases = [(route, seed) for seed in study.seeds(1, 5)]
        tested, served, errors = np.transpose(study.map(route_trial, cases, route))
        agrees = bool((np.abs(served - tested) <= 4 * errors).all())
        rows.append([route, f"{tested.mean():.2f}", f"{served.mean():.2f}", agrees])
    return study.table("routes", ["Route", "Return as tested", "Return as served"], rows)
