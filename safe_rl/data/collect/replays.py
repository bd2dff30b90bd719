"""Playing an env from one seed repeatedly, and telling whether two such plays differ."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from safe_rl import _random, _trees
from safe_rl.data.collect import drivers
from safe_rl.data.collect.playing import play
from safe_rl.data.signals import InfoKeys
from safe_rl.env_checks import costs, generators, infos, reach, specimens, wrappers
from safe_rl.policies.base import Policy

# Two real numbers differ materially if they are further apart than this share of their size, plus
# this amount. Both lie well above the rounding of float32, which is a share of 1e-7.
_RELATIVE_TOLERANCE = 1e-4
_ABSOLUTE_TOLERANCE = 1e-6
# The world of this physics engine outlives a reset, and its past decides the order in which it
# solves contacts. In BipedalWalker, one step can then differ by 0.3 in a joint's speed.
_UNREPEATABLE_ENGINE = "Box2D"


@dataclass(frozen=True)
class Replay:
    """A `Replay` records one play from a seed: one episode in each copy of the env, end to end.

    Attributes:
        states: Each part of the observation, with a row for each step and one after the last.
        masks: The allowed actions at each step, or None if the env has no masks.
        outcomes: The reward, each signal and each subgroup's value, with a row for each step.
        actions: The policy's action at each step.
        has_physics: Whether the env runs a physics engine whose steps are not repeatable.
    """

    states: list[np.ndarray]
    masks: np.ndarray | None
    outcomes: list[np.ndarray]
    actions: np.ndarray
    has_physics: bool

    def __len__(self) -> int:
        return len(self.actions)


def differ(first: Replay, second: Replay) -> bool:
    """Return whether two plays from one seed differ by more than numerical noise explains.

    Numerical noise in the state grows from step to step. So a material difference in the state
    counts only if the states were exactly equal until then. In a physics engine it counts only in
    the first observation. Rewards, signals and masks are compared until the states drift apart.
    """
    steps = min(len(first), len(second))
    first_slight = _first_difference(first.states, second.states, steps + 1, exact=True)
    first_material = _first_difference(first.states, second.states, steps + 1)
    if first_material == 0:
        return True
    is_sudden = first_material == first_slight and first_material <= steps
    if is_sudden and not first.has_physics:
        return True

    drifted_at = first_slight if first.has_physics else first_material
    comparable = max(drifted_at - 1, 0)  # the outcome of a step goes with the state after it
    if _first_difference(first.outcomes, second.outcomes, comparable) < comparable:
        return True
    if first.masks is not None:
        other_masks: Any = second.masks
        if not np.array_equal(first.masks[:comparable], other_masks[:comparable]):
            return True
    states_are_equal = first_slight > steps
    return states_are_equal and len(first) != len(second)


def _first_difference(
    first: list[np.ndarray], second: list[np.ndarray], rows: int, *, exact: bool = False
) -> int:
    """Return the first row below `rows` in which two lists of columns differ, or else `rows`."""
    if rows == 0:
        return 0
    relative = 0 if exact else _RELATIVE_TOLERANCE
    absolute = 0 if exact else _ABSOLUTE_TOLERANCE
    differs = np.zeros(rows, dtype=bool)
    for one, other in zip(first, second, strict=True):
        one = one[:rows].reshape(rows, -1)
        other = other[:rows].reshape(rows, -1)
        if one.dtype.kind == other.dtype.kind == "f":
            same = np.isclose(one, other, rtol=relative, atol=absolute, equal_nan=True)
        else:
            same = one == other
        differs |= ~same.all(axis=1)
    return int(differs.argmax()) if differs.any() else rows


class Replayer:
    """A `Replayer` plays one policy so that all the noise that can be found follows from a seed.

    Attributes:
        generators: The random generators that it has reseeded. The caller must give them back.
    """

    def __init__(self, policy: Policy, horizon: int, wanted: InfoKeys) -> None:
        self._policy = policy
        self._horizon = horizon
        self._wanted = wanted
        self._has_physics: dict[type, bool] = {}  # kept by the env's class, since a search is slow
        self.generators = generators.Borrowed()

    def seed_env(self, env: Any, seed: int) -> None:
        """Reset an env with a seed, as a collection does once at its start."""
        env = specimens.without_monitors(env)
        self.generators.reseed(_all_layers(env), seed)
        drivers.driver_for(env).reset(seed)

    def advance(self, env: Any, episodes: int, seed: int) -> None:
        """Play some episodes in each copy of an env, only to move on whatever state it keeps."""
        env = specimens.without_monitors(env)
        driver = drivers.driver_for(env)
        with costs.five_values([env] if isinstance(env, gym.Env) else []):
            play(
                driver,
                self._policy,
                episodes=episodes * driver.size,
                horizon=self._horizon,
                seed=None,
                rng=np.random.default_rng(seed),
                wanted=InfoKeys(),
            )

    def play(self, env: Any, seed: int, *, pass_seed: bool) -> Replay:
        """Reseed every generator that can be found, and play one episode in each copy of an env.

        Args:
            env: The env to play in.
            seed: The seed of those generators, and of the policy's actions.
            pass_seed: Whether the env's `reset` is given the seed as well.
        """
        env = specimens.without_monitors(env)
        self.generators.reseed(_all_layers(env), seed)
        driver = drivers.driver_for(env, restarts=False)
        with costs.five_values([env]) if isinstance(env, gym.Env) else infos.without_casting(env):
            played = play(
                driver,
                self._policy,
                episodes=driver.size,
                horizon=self._horizon,
                seed=seed if pass_seed else None,
                rng=np.random.default_rng(_random.derive(seed, "actions")),
                wanted=self._wanted,
                with_infos=True,
            )
        env_class = type(wrappers.layers(env)[-1])
        if env_class not in self._has_physics:
            self._has_physics[env_class] = _has_physics(env)
        columns = played.columns
        final = played.infos[-1].get(drivers.LAST_OBSERVATION)  # type: ignore[index]
        return Replay(
            states=list(_states(columns["observations"], final)),
            masks=columns["masks"],
            outcomes=[columns["rewards"], *columns["columns"].values()],
            actions=columns["actions"],
            has_physics=self._has_physics[env_class],
        )


def _states(observations: Any, final: Any) -> Iterator[np.ndarray]:
    """Yield each part of the observations, with one more row for the `final` observation."""
    if final is None:  # a VecEnv need not report it
        final = _trees.take(observations, -1)
    for part, final_part in _trees.leaves(observations, final):
        final_row = np.resize(final_part, part[:1].shape).astype(part.dtype)
        yield np.concatenate([part, final_row])


def _all_layers(env: Any) -> list[Any]:
    """Return the env's own wrappers, and then the wrappers and the core of each of its copies."""
    by_copy = wrappers.by_copy(env, wrappers.shell)
    return [*wrappers.shell(env), *(layer for layers in by_copy for layer in layers)]


def _has_physics(env: Any) -> bool:
    """Return whether the env holds any object of the physics engine that is not repeatable."""
    things = (thing for _, thing in reach.walk(_all_layers(env)))
    modules = (str(getattr(type(thing), "__module__", "")) for thing in things)
    return any(module.startswith(_UNREPEATABLE_ENGINE) for module in modules)
