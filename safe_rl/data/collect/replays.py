"""Playing an env from a seed again and again, and telling whether two such plays differ."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from safe_rl import _random, _trees
from safe_rl.data.collect import drivers
from safe_rl.data.collect.playing import play
from safe_rl.data.signals import Wanted
from safe_rl.env_checks import costs, generators, infos, reach, specimens, wrappers
from safe_rl.policies.base import Policy

# Real numbers differ materially past this share of their size, plus this amount. Both lie well
# above the rounding of float32, which is a share of 1e-7.
_RELATIVE = 1e-4
_ABSOLUTE = 1e-6
# The world of this engine outlives a reset, and its past decides the order in which it solves
# contacts. In BipedalWalker, one step can then differ by 0.3 in a joint's speed.
_PHYSICS = "Box2D"


@dataclass(frozen=True)
class Replay:
    """One play: a single episode, or one in each copy of a vector env, end to end.

    Attributes:
        states: Each part of the observation, at every step and after the last.
        masks: The allowed actions at every step, if the env has any.
        outcomes: The reward, each signal and each subgroup's value, at every step.
        actions: What the policy did.
        has_physics: Whether the env runs an engine whose steps are not repeatable.
    """

    states: list[np.ndarray]
    masks: np.ndarray | None
    outcomes: list[np.ndarray]
    actions: np.ndarray
    has_physics: bool

    def __len__(self) -> int:
        return len(self.actions)


def differ(first: Replay, second: Replay) -> bool:
    """Whether two plays from one seed differ by more than numerical noise explains.

    Noise in the state grows from step to step. So once the states have drifted apart, by a slight
    difference or in a physics engine, nothing after that counts.
    """
    steps = min(len(first), len(second))
    slight = _first_difference(first.states, second.states, steps + 1, exact=True)
    material = _first_difference(first.states, second.states, steps + 1)
    if material == 0:
        return True
    if first.has_physics:
        comparable = slight
    elif material == slight and material <= steps:
        return True
    else:
        comparable = material
    # The outcome of step t goes with the state after it.
    until = max(comparable - 1, 0)
    if _first_difference(first.outcomes, second.outcomes, until) < until:
        return True
    if first.masks is not None and not np.array_equal(first.masks[:until], second.masks[:until]):  # type: ignore[index]
        return True
    return slight > steps and len(first) != len(second)


def _first_difference(
    first: list[np.ndarray], second: list[np.ndarray], rows: int, *, exact: bool = False
) -> int:
    """The first of so many rows in which some column differs, or else their number."""
    differs = np.zeros(rows, dtype=bool)
    for one, other in zip(first, second, strict=True) if rows else ():
        one = one[:rows].reshape(rows, -1)
        other = other[:rows].reshape(rows, -1)
        if one.dtype.kind == other.dtype.kind == "f":
            relative = 0 if exact else _RELATIVE
            absolute = 0 if exact else _ABSOLUTE
            same = np.isclose(one, other, rtol=relative, atol=absolute, equal_nan=True)
        else:
            same = one == other
        differs |= ~same.all(axis=1)
    return int(differs.argmax()) if differs.any() else rows


class Player:
    """Plays one policy so that all the noise within reach follows from a seed.

    Attributes:
        generators: Those that it has reseeded, for the caller to give back.
    """

    def __init__(self, policy: Policy, horizon: int, wanted: Wanted) -> None:
        self._policy = policy
        self._horizon = horizon
        self._wanted = wanted
        self._has_physics: dict[type, bool] = {}  # by the env's class, since a search is slow
        self.generators = generators.Borrowed()

    def seed_env(self, env: Any, seed: int) -> None:
        """Reset an env with a seed, as a collection does once, at its start."""
        env = specimens.without_onlookers(env)
        self.generators.reseed(_layers(env), seed)
        _driver(env).reset(seed)

    def use(self, env: Any, episodes: int, seed: int) -> None:
        """Play some episodes one after another, only to move the env on."""
        env = specimens.without_onlookers(env)
        driver = drivers.Pool([env]) if isinstance(env, gym.Env) else _driver(env)
        with costs.five_values([env] if isinstance(env, gym.Env) else []):
            play(
                driver,
                self._policy,
                n=episodes * driver.size,
                horizon=self._horizon,
                seed=None,
                rng=np.random.default_rng(seed),
                wanted=Wanted(),
            )

    def play(self, env: Any, seed: int, *, pass_seed: bool) -> Replay:
        """Play with every generator reseeded; with `pass_seed`, `reset` gets the seed as well."""
        env = specimens.without_onlookers(env)
        self.generators.reseed(_layers(env), seed)
        driver = _driver(env)
        with ExitStack() as stack:
            is_plain = isinstance(env, gym.Env)
            stack.enter_context(costs.five_values([env]) if is_plain else infos.uncast(env))
            played = play(
                driver,
                self._policy,
                n=driver.size,
                horizon=self._horizon,
                seed=seed if pass_seed else None,
                rng=np.random.default_rng(_random.derive(seed, "actions")),
                wanted=self._wanted,
                with_infos=True,
            )
        kind = type(wrappers.layers(env)[-1])
        if kind not in self._has_physics:
            self._has_physics[kind] = _has_physics(env)
        columns = played.columns
        last = played.infos[-1].get(drivers.LAST_OBSERVATION)  # type: ignore[index]
        return Replay(
            states=list(_states(columns["observations"], last)),
            masks=columns["masks"],
            outcomes=[columns["rewards"], *columns["columns"].values()],
            actions=columns["actions"],
            has_physics=self._has_physics[kind],
        )


def _states(observations: Any, last: Any) -> Iterator[np.ndarray]:
    """Each part of the observations, with one more row for the state in which the play ended."""
    if last is None:  # a VecEnv need not say
        last = _trees.take(observations, -1)
    for part, final in _trees.leaves(observations, last):
        yield np.concatenate([part, np.resize(final, part[:1].shape).astype(part.dtype)])


def _driver(env: Any) -> drivers.Driver:
    if isinstance(env, gym.Env):
        return drivers.Pool([env], restarts=False)
    return drivers.Baselines(env) if wrappers.is_vec_env(env) else drivers.Vector(env)


def _layers(env: Any) -> list[Any]:
    """Every wrapper and every env in it."""
    in_copies = wrappers.by_copy(env, wrappers.shell)
    return [*wrappers.shell(env), *(layer for layers in in_copies for layer in layers)]


def _has_physics(env: Any) -> bool:
    modules = (getattr(type(thing), "__module__", "") for _, thing in reach.walk(_layers(env)))
    return any(str(module).startswith(_PHYSICS) for module in modules)
