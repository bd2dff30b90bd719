"""`SafePPO` beside plain PPO: the env steps until the running policy reaches a level."""

import importlib.util
import time
import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import safe_rl as srl
from experiments.trials import Study
from safe_rl.data.returns import of_env
from safe_rl.policies.sb3 import zoo
from safe_rl.report import plots
from safe_rl.search.ppo.settings import DEFAULTS

LANDER = "LunarLander-v3"
HOPPER = "Hopper-v5"
INITIAL = {"rho_minus": "initial", "margin": "5%"}
# The level, and the most steps that the default and "initial" should need.
LEVELS = {
    "CartPole-v1": (475, 130_000, None),
    "InvertedPendulum-v5": (950, 200_000, None),
    "Acrobot-v1": (-100, 250_000, None),
    "Pendulum-v1": (-250, 1_000_000, None),
    LANDER: (200, 3_000_000, 1_000_000),
    HOPPER: (1000, None, 1_000_000),
}
_IN_THE_ZOO = {"InvertedPendulum-v5": "InvertedPendulum-v2", HOPPER: "Hopper-v4"}
_ZOO_RUN = 1_000_000  # the most steps that rl-zoo gives PPO on any of these
_GIVE_UP = 3_000_000
_SPACING = 1.07
_EPISODES = 50


def fresh_returns(env: str, policy: Any, episodes: int, seed: int) -> np.ndarray:
    """Raw returns, which no agent sees."""
    with gym.make(env) as made, warnings.catch_warnings(action="ignore"):
        spec = srl.ReturnSpec(of_env(made, "auto").horizon, return_range=(0, 1), clip=True)
        return srl.collect(env, policy, episodes, seed=10**9 + seed, spec=spec, probe=False).returns


class Stopwatch:
    """Measures the running policy each time that the steps have grown by 7%, off the clock."""

    def __init__(self, env: str) -> None:
        self.env = env
        self.level = LEVELS[env][0]
        self._next = 1000.0
        self._began = time.process_time()
        self.result = [np.inf, 0.0]

    def is_over(self, policy: Any, steps: int) -> bool:
        """Whether the mean of 50 fresh episodes reaches the level. Six rule most policies out."""
        if steps < self._next:
            return False
        paused = time.process_time()
        self._next = _SPACING * steps
        few = fresh_returns(self.env, policy, 6, 2 * steps)
        near = few.mean() + 3 * few.std(ddof=1) / np.sqrt(len(few)) >= self.level
        over = (
            near and fresh_returns(self.env, policy, _EPISODES, 2 * steps + 1).mean() >= self.level
        )
        self.result = [steps if over else np.inf, (paused - self._began) / steps]
        self._began += time.process_time() - paused
        return bool(over) or steps > _GIVE_UP


def _one_thread() -> None:
    import torch

    torch.set_num_threads(1)


def safe_steps(env: str, initial: bool, seed: int, tuned: dict | None = None) -> list[float]:
    """The steps to the level, and the processor's seconds a step."""
    _one_thread()
    options = (INITIAL if initial else {}) | (tuned or {})
    agent = srl.SafePPO("MlpPolicy", env, seed=seed, device="cpu", **options)
    watch = Stopwatch(env)
    with warnings.catch_warnings(action="ignore"):
        while not watch.is_over(agent.learn(1).policy, agent.num_timesteps):
            pass
    return watch.result


def zoo_ppo(env: str, seed: int) -> tuple[Any, int]:
    """PPO with rl-zoo's settings, and the length of the run that its schedules span."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.utils import LinearSchedule
    from stable_baselines3.common.vec_env import VecNormalize
    from torch import nn

    file = Path(importlib.util.find_spec("rl_zoo3").origin).with_name("hyperparams") / "ppo.yml"
    options = zoo.read_yaml(file)[_IN_THE_ZOO.get(env, env)]
    envs = make_vec_env(env, options.pop("n_envs"), seed)
    total = int(options.pop("n_timesteps"))
    if options.pop("normalize", False):
        envs = VecNormalize(envs, gamma=options["gamma"])
    for key, value in options.items():
        if key == "policy_kwargs":
            options[key] = eval(value, {"nn": nn})  # as rl-zoo reads its own file
        elif str(value).startswith("lin_"):
            options[key] = LinearSchedule(float(value[4:]), 0, 1)
    return PPO(env=envs, seed=seed, device="cpu", **options), total


def ppo_steps(env: str, seed: int) -> list[float]:
    """The same for plain PPO."""
    from stable_baselines3.common.callbacks import BaseCallback

    class Until(BaseCallback):
        def _on_rollout_start(self) -> None:
            self.over = watch.is_over(self.model, self.model.num_timesteps)

        def _on_step(self) -> bool:
            return not self.over

    _one_thread()
    model, total = zoo_ppo(env, seed)
    watch = Stopwatch(env)
    model.learn(total, Until())
    return watch.result


def _plain_runs(study: Study, env: str, seeds: range) -> np.ndarray:
    """Once most seeds have not reached the level, the others could not change the median."""
    for some in (seeds[: len(seeds) // 2 + 1], seeds):
        runs = np.array(study.map(ppo_steps, [(env, seed) for seed in some], f"{env} PPO"))
        if np.isinf(runs[:, 0]).all():
            break
    return runs


def levels(study: Study) -> bool:
    """The medians over seeds, and their ratios to PPO's."""
    rows = []
    ratios = []
    costs = []
    for env, (level, most, most_initial) in list(LEVELS.items())[: study.size(1, None)]:
        seeds = study.seeds(1, 5)
        few = study.seeds(1, 3) if env == LANDER else seeds  # these take over a million steps
        plain = _plain_runs(study, env, few)
        row = [env, level, _steps(plain)]
        met = True
        ratio = []
        plain = np.minimum(plain, _ZOO_RUN)  # PPO gets the benefit of the doubt
        for initial, limit in ((False, most), (True, most_initial)):
            if env == HOPPER and not initial:
                row.append("")
                continue
            cases = [(env, initial, seed) for seed in (seeds if initial else few)]
            runs = np.array(study.map(safe_steps, cases, env))
            row.append(_steps(runs))
            ratio.append(np.median(runs, axis=0) / np.median(plain, axis=0))
            met &= np.median(runs[:, 0]) <= (limit or np.inf)
        rows.append([*row, f"{ratio[0][1]:.2f}×", met and ratio[0][1] <= 1.5])
        if env != HOPPER:
            ratios.append([steps for steps, _ in ratio])
            costs.append(ratio[0][1])
    default, initial = np.exp(np.log(ratios).mean(axis=0))
    cost = np.exp(np.log(costs).mean())
    met = default <= 4 and initial <= 2
    cells = (f"{mean:.2f}×" for mean in (default, initial, cost))
    rows.append(["Geometric mean over PPO's, without Hopper", "", "", *cells, met])
    header = ["Environment", "Level", "PPO", "`SafePPO`", '`"initial"`, 5%', "Time a step"]
    return study.table("levels", header, rows)


def tuned(study: Study) -> bool:
    """The YAML entries that tune the learner, which must reach the level within their run."""
    rows = []
    for env, entry in zoo.read_yaml(
        Path(srl.agents.__file__).with_name("hyperparams") / "safeppo.yml"
    ).items():
        if options := {key: value for key, value in entry.items() if key in DEFAULTS}:
            given = options | {key: entry[key] for key in INITIAL if key in entry}
            runs = np.array(
                study.map(safe_steps, [(env, False, s, given) for s in study.seeds(1, 3)], env)
            )
            settings = ", ".join(f"`{key}={value}`" for key, value in options.items())
            rows.append(
                [env, settings, _steps(runs), np.median(runs[:, 0]) <= entry["n_timesteps"]]
            )
    return study.table("tuned", ["Environment", "Settings", "`SafePPO`"], rows)


def curve(study: Study) -> None:
    """The README's example, and its figure."""
    _one_thread()
    agent = srl.SafePPO("MlpPolicy", "CartPole-v1", seed=0).learn(study.size(5000, 100_000))
    plots.save(
        plots.learning_curve(agent.history, "SafePPO on CartPole-v1"), study.out / "safeppo.png"
    )
    print(agent.summary())


def _steps(runs: np.ndarray) -> str:
    low, middle, high = np.sort(runs[:, 0])[[0, len(runs) // 2, -1]] / 1000
    if np.isinf(low):
        return "not reached"
    return f"{middle:,.0f} ({low:,.0f} to {high:,.0f})".replace("inf", "not reached")
