"""Envs with state that outlives a reset, and the stock envs that the probe for it must pass."""

import contextlib
import functools
import itertools
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np

import safe_rl as srl
from experiments.trials import Study
from safe_rl import Decision
from safe_rl.data.collect.source import Source
from safe_rl.env_checks import limits

NEVER = srl.TabularPolicy.from_probs([[1.0, 0.0]])
ALWAYS = srl.TabularPolicy.from_probs([[0.0, 1.0]])
EVEN = srl.TabularPolicy.from_probs([[0.5, 0.5]])
# The best customers come first. Over all of them an offer is worth 0.45, and no offer 0.5.
CHANCES = np.concatenate([np.linspace(0.9, 0.6, 250), np.linspace(0.6, 0.1, 750)])
_STOCK_FAMILIES = ("classic_control", "toy_text", "box2d", "mujoco")


class Customers(gym.Env):
    """Action 1 makes an offer, which pays with the chance that `next_chance` gives at the reset."""

    observation_space = gym.spaces.Discrete(1)
    action_space = gym.spaces.Discrete(2)
    return_spec = srl.ReturnSpec(1, (0, 1))
    row = -1

    def next_chance(self) -> float:
        self.row += 1
        return CHANCES[self.row % len(CHANCES)]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.chance = self.next_chance()
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        chance = self.chance if action else 0.5
        return 0, float(self.np_random.random() < chance), True, False, {}


class RestartedBySeed(Customers):
    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        if seed is not None:
            self.row = -1
        return super().reset(seed=seed)


class FromIterator(Customers):
    def __init__(self, chances: Iterator[float]) -> None:
        self.chances = chances

    def next_chance(self) -> float:
        return next(self.chances)


def _with_class_cursor() -> type[Customers]:
    class Shared(Customers):
        row = -1

        def next_chance(self) -> float:
            Shared.row += 1
            return CHANCES[Shared.row % len(CHANCES)]

    return Shared


def _compare(env: Any, seed: int) -> Decision:
    return srl.SafeDeployment(NEVER, env, seed=seed).propose(ALWAYS, 200, run_candidate=True)


def _on_a_log(env: Any, seed: int) -> Decision:
    return srl.SafetyGate(0.5).test(ALWAYS, srl.collect(env, EVEN, 200, seed=seed))


def _in_a_vector(seed: int) -> Decision:
    with contextlib.closing(gym.vector.SyncVectorEnv([Customers] * 4)) as env:
        return _on_a_log(env, seed)


def _in_an_iterator(seed: int) -> Decision:
    return _on_a_log(functools.partial(FromIterator, itertools.cycle(CHANCES)), seed)


class Toll(Customers):
    """Costs 0.5 with chance 0.2, and else an integer 0. That is 0.1 on average."""

    def next_chance(self) -> float:
        return 0.5

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        return 0, 1.0, True, False, {"cost": 0.5 if self.np_random.random() < 0.2 else 0}


def _cast_costs(seed: int) -> Decision:
    with contextlib.closing(gym.vector.SyncVectorEnv([Toll] * 8)) as env:
        data = srl.collect(env, EVEN, 400, signals=["cost"], seed=seed, probe=False)
    limit = srl.Constraint("cost", at_most=0.0999, limits=(0, 0.5))
    return srl.SafetyGate(0.5, constraints=[limit]).test(EVEN, data)


SCENARIOS: dict[str, Callable[[int], Decision]] = {
    "An env that walks through a data set": lambda seed: _compare(Customers, seed),
    "The same, as one object that logs episodes": lambda seed: _on_a_log(Customers(), seed),
    "The same, in a vector env": _in_a_vector,
    "The same, sent back to its first row by a seed": lambda seed: _on_a_log(RestartedBySeed, seed),
    "The same, with its position on the class": lambda seed: _on_a_log(_with_class_cursor(), seed),
    "The same, through an iterator that copies share": _in_an_iterator,
    "A vector env whose costs are integers when 0": _cast_costs,
}


def _stock_ids() -> list[str]:
    """The latest version of each env in Gymnasium's own families."""
    latest = {}
    for spec in sorted(gym.registry.values(), key=lambda spec: spec.version or 0):
        family = str(spec.entry_point).removeprefix("gymnasium.envs.")
        if family.startswith(_STOCK_FAMILIES):
            latest[spec.name] = spec.id
    return sorted(latest.values())


def probe_stock_env(env_id: str, seed: int) -> list[float]:
    """Whether the probe refused the env, and the seconds that it took."""

    def make() -> gym.Env:
        return gym.Wrapper(gym.make(env_id))  # under this, no env is exempt from the probe

    with (
        warnings.catch_warnings(action="ignore"),
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),  # MuJoCo writes a log into the current folder
    ):
        source = Source(make() if seed % 2 else make)  # as an object, or as a factory
        policy = _uninformed(source)
        began = time.perf_counter()
        try:
            source.prober.check_once(source, policy, limits.horizon(source.env), seed)
        except ValueError:
            refused = True
        else:
            refused = False
    return [refused, time.perf_counter() - began]


def _uninformed(source: Source) -> srl.Policy:
    return srl.LinearPolicy(source.observation_space, source.action_space)


def stock_envs(study: Study) -> bool:
    """The probe on each stock env under a random policy. It must refuse none."""
    rows = []
    for env_id in _stock_ids():
        # CarRacing draws a picture at each step, and takes as long as all the others together.
        seeds = study.seeds(1, 2) if "CarRacing" in env_id else study.seeds(2, 6)
        trials = np.array(study.map(probe_stock_env, [(env_id, seed) for seed in seeds], env_id))
        refused = int(trials[:, 0].sum())
        seconds = f"{trials[:, 1].mean():.1f}"
        rows.append([env_id, f"{refused} of {len(seeds)}", seconds, refused == 0])
    return study.table("stock_envs", ["Env", "Refused", "Seconds a probe"], rows)
