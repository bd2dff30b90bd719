"""From whatever a user calls an env to something that episodes can be drawn from."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import gymnasium as gym

from safe_rl import _checks
from safe_rl.data.collect import drivers
from safe_rl.data.collect.probing import Prober
from safe_rl.data.returns import ReturnSpec, SpecLike, of_env
from safe_rl.data.signals import Wanted
from safe_rl.env_checks import conditions, costs, independence, infos, recipes, wrappers
from safe_rl.env_checks.wrappers import is_vec_env as is_vec_env
from safe_rl.policies.base import Policy

_PLAIN = ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker")
_LIGHT = ("gymnasium.envs.classic_control", "gymnasium.envs.toy_text", "safe_rl.envs")
_FEW = 16


class Source:
    """An env, id, factory, vector env or VecEnv, and how many copies of it can run at once.

    An env object is copied only if it is one of ours, or of Gymnasium's classic control and toy
    text, under the standard wrappers. Any other may hold state that a copy would lose.

    Attributes:
        env: One instance, to read spaces and wrappers from.
        block: How many episodes one worker runs at a time; None if the env cannot be copied.
        known: Whether it is such an env or a vector of them, whose noise follows the seed.
        conditions: Its wrappers and arguments, which its episodes keep.
        wanted: What they keep of its `info`.
        probe: Whether to check that the env keeps no state from one episode to the next.
        prober: What that check has found so far.
        kept: The copies that play every block, once `keep_copies` has been called.
    """

    def __init__(
        self, env: Any, policy: Policy | None = None, n_envs: int | None = None, probe: bool = True
    ) -> None:
        self.probe = _checks.flag("probe", probe)
        self.prober = Prober()
        recipe = policy.env_recipe if policy else None
        self._factory: Callable[[], Any] | None = None
        if isinstance(env, str) and recipe and recipe["id"] == env:
            env = functools.partial(recipes.make, recipe)
        elif isinstance(env, str):
            env = functools.partial(recipes.make_env, env)
        if callable(env):
            self._factory, env = env, env()
        if not (isinstance(env, gym.Env | gym.vector.VectorEnv) or is_vec_env(env)):
            raise ValueError(
                f"env is a {type(env).__name__}; pass a Gymnasium env, an id, a function that "
                "makes one, a vector env or an SB3 VecEnv"
            )
        self._recipe, self._whole = recipe, recipes.wrap(env, recipe)
        self.env = _raw(self._whole, policy)
        independence.check_layers(self.env)
        self.conditions = conditions.of(self._whole, recipe)
        plain = isinstance(self.env, gym.Env)
        prefix = "single_" if isinstance(self.env, gym.vector.VectorEnv) else ""
        self.observation_space = getattr(self.env, f"{prefix}observation_space")
        self.action_space = getattr(self.env, f"{prefix}action_space")

        self.known = all(wrappers.by_copy(self.env, _is_light))
        light = plain and self.known and self.env.unwrapped.render_mode != "human"
        self._native = light and hasattr(self.env.unwrapped, "vectorised")
        if light:
            self._factory = functools.partial(copy.deepcopy, self.env)
        elif not plain:
            self._factory = None
        self._copies_own_env = light
        self.kept: list[gym.Env] = []
        self._asked, self.wanted = n_envs, Wanted()
        usual = 8192 if self._native else 64 if light else 16
        self._n_envs = usual if n_envs is None else _checks.count("n_envs", n_envs)
        self.block = None if self._factory is None else 16 * self._n_envs
        made_as = self.env.unwrapped.spec if plain else None
        self._registered = gym.registry.get(made_as.id) if made_as else None

    def __getstate__(self) -> dict[str, Any]:
        """A worker makes its own envs, so the instance need not be picklable."""
        return vars(self) if self._native else vars(self) | {"env": None, "_whole": None}

    def spec(self, spec: SpecLike | None, worst_return: float | None = None) -> ReturnSpec:
        """The declared spec, or else the env's own, or else an automatic one if that is asked."""
        return of_env(self.env, spec, worst_return=worst_return)

    def lacks(self, recipe: recipes.Recipe | None) -> list[str]:
        """The wrappers of a policy's recipe, with their arguments, that the env is not under."""
        return [recipes.describe(entry) for entry in self.extra(recipe)]

    def extra(self, recipe: recipes.Recipe | None) -> list[recipes.Entry]:
        """The same, as the recipe has them."""
        return recipes.lacks(self._whole, recipe)

    def plain(self, copies: int = _FEW) -> "Source":
        """The same env, stepped as few separate copies, unless `n_envs` said how many."""
        other, size = object.__new__(Source), self._asked or copies
        changes = {"_native": False, "_n_envs": size, "block": self.block and 16 * size}
        vars(other).update(vars(self) | changes)
        return other

    @property
    def width(self) -> int:
        """How many episodes run side by side."""
        return self._n_envs if self._factory else getattr(self.env, "num_envs", 1)

    @property
    def factory(self) -> Callable[[], gym.Env] | None:
        """What makes a new copy for each block, if the copies do not follow from `env` itself."""
        return None if self._copies_own_env or self.kept else self._factory

    @property
    def runs_in_workers(self) -> bool:
        """Whether other processes can make copies of their own."""
        return self._factory is not None and not self.kept

    def new_copy(self) -> gym.Env:
        """A new copy under the policy's wrappers, for the caller to close."""
        if self._factory is None:
            raise ValueError("this env cannot be copied; pass an id or a factory")
        if self._registered:  # a worker has not run the code that registered it
            gym.registry.setdefault(self._registered.id, self._registered)
        return recipes.wrap(self._factory(), self._recipe)

    def keep_copies(self) -> list[gym.Env]:
        """Play every block from now on in the same copies, so that changes made to them last.

        Returns:
            The copies that a change to `env` alone would not reach.
        """
        if self.factory is not None:
            self.kept = [self.new_copy() for _ in range(self._n_envs)]
        return self.kept

    def drop_copies(self) -> None:
        """Play every episode from now on in `env` itself."""
        for env in self.kept:
            env.close()
        self.kept = []
        self._factory = None
        self.block = None

    def seeds_each_copy(self) -> bool:
        """Whether a seed gives each copy noise that does not depend on what the others do."""
        if not wrappers.is_made_of_copies(self.env):
            return self.width == 1
        with self.open(range(1, 3), 0) as (driver, _):
            copies = list(driver.envs) if isinstance(driver, drivers.Pool) else self.env
            return not any(wrappers.by_process(copies, independence.reset_together))

    @contextmanager
    def open(self, block: range, seed: int) -> Iterator[tuple[drivers.Driver, list[str]]]:
        """A driver for those episodes, and a list that afterwards holds what to state of them.

        Only envs made here are closed afterwards.
        """
        size, env = min(len(block), self._n_envs), self.env
        with ExitStack() as stack:
            driver: drivers.Driver
            if isinstance(env, gym.vector.VectorEnv):
                driver = drivers.Vector(env)
            elif is_vec_env(env):
                driver = drivers.Baselines(env)
            elif self._native:
                limit = wrappers.time_limit(wrappers.shell(env))
                driver = drivers.Vector(env.unwrapped.vectorised(size, limit))
            else:
                env = self._copies(size, stack)
                driver = drivers.Pool(env)
                stack.enter_context(costs.five_values(env))
            if not isinstance(driver, drivers.Pool):
                stack.enter_context(infos.uncast(env))
            if self.known:
                yield driver, []
            else:
                independence.check_layers(env)
                with independence.own_noise(env, seed, watch=block.start == 0) as assumptions:
                    yield driver, assumptions

    def _copies(self, size: int, stack: ExitStack) -> list[gym.Env]:
        if self._factory is None:
            return [self.env]
        return self.kept[:size] or [stack.enter_context(self.new_copy()) for _ in range(size)]


def _is_light(env: Any) -> bool:
    *outer, core = wrappers.shell(env)
    kinds = (wrappers.unpatched(type(wrapper)) for wrapper in outer)
    return type(core).__module__.startswith(_LIGHT) and all(
        kind.__name__ in _PLAIN and kind.__module__.startswith("gymnasium.") for kind in kinds
    )


def _raw(env: Any, policy: Policy | None) -> Any:
    """Take off the wrappers whose work a policy does itself."""
    transparent = ["VecMonitor", "VecCheckNan", "VecTransposeImage", "VecNormalize"]
    transparent += ["VecFrameStack"] * bool(policy and policy.memory > 1)
    inner = env
    while (name := wrappers.library_name(inner)) in transparent:
        wrapper, inner = inner, inner.venv
        if name == "VecNormalize" and wrapper.norm_obs and policy and policy._lacks_statistics:
            raise ValueError(
                "the env normalises observations, but the policy holds no statistics; "
                "build it with from_sb3(model, vec_normalize=...)"
            )
        if name in ("VecNormalize", "VecFrameStack"):
            env = inner
    return env
