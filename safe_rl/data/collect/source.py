"""`Source`: whatever a user passes as an env, made ready for drawing episodes from."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import gymnasium as gym

from safe_rl import _checks
from safe_rl.data.collect import drivers
from safe_rl.data.collect.open_ended import EndingCheck
from safe_rl.data.collect.prober import Prober
from safe_rl.data.returns import ReturnSpec, SpecLike, of_env
from safe_rl.data.signals import InfoKeys
from safe_rl.env_checks import (
    conditions,
    costs,
    drawing,
    independence,
    infos,
    noise,
    recipes,
    wrappers,
)
from safe_rl.policies.base import Policy

# An env from one of these modules, under no other wrappers than those that `gym.make` adds, is
# trusted: all its noise follows its seed, it keeps nothing across a reset, and it is cheap to copy.
_TRUSTED_MODULES = ("gymnasium.envs.classic_control", "gymnasium.envs.toy_text", "safe_rl.envs")
_STANDARD_WRAPPERS = ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker")

# How many copies are stepped together by default. More copies share the cost of each call of the
# policy, but take time and memory to make. These values and the next are choices made for speed,
# and changing any of them changes the episodes that a seed gives.
_COPIES_AS_ARRAYS = 8192  # of our own envs, which step all their copies as one array
_COPIES_OF_TRUSTED = 64
_COPIES_OF_OTHERS = 16
_EPISODES_PER_COPY = 16  # in one block


class Source:
    """A `Source` makes copies of a user's env, and opens them for playing blocks of episodes.

    An id or a factory can make any number of copies. An env object is copied only if it is trusted:
    one of ours, or of Gymnasium's classic control and toy text, under the standard wrappers. Any
    other object may hold state that a copy would lose, so all its episodes are played in it.

    Args:
        env: An env, its id, a function that makes one, a vector env or an SB3 VecEnv.
        policy: The policy that will run. The env is put under the wrappers that it was trained in.
        n_envs: How many copies to step together, if not the default for this kind of env.
        probe: Whether to check that the env keeps no state from one episode to the next.

    Attributes:
        env: One instance of the env, from which to read its spaces and wrappers.
        observation_space: The observation space of one copy.
        action_space: The action space of one copy.
        block: How many episodes one worker plays at a time, or None if the env cannot be copied.
        is_trusted: Whether every copy is of a trusted env, which needs no checks of independence.
        conditions: The env's wrappers and arguments, which its episodes keep.
        wanted: The keys of the env's `info` that its episodes keep.
        ending_check: Set by an agent whose env has no time limit, and so must end its episodes.
        prober: What the probe for state that outlives a reset has found so far.
        kept: The copies that play every block, once `keep_copies` has been called.
    """

    def __init__(
        self, env: Any, policy: Policy | None = None, n_envs: int | None = None, probe: bool = True
    ) -> None:
        self.probe = _checks.flag("probe", probe)
        self.prober = Prober()
        self.wanted = InfoKeys()
        self.ending_check: EndingCheck | None = None
        self.kept: list[gym.Env] = []
        self._recipe = policy.env_recipe if policy else None

        factory = _as_factory(env, self._recipe)
        instance = env if factory is None else factory()
        _check_is_env(instance)
        self._wrapped_env = recipes.wrap(instance, self._recipe)
        self.env = _without_policy_wrappers(self._wrapped_env, policy)
        independence.check_layers(self.env)
        self.conditions = conditions.of(self._wrapped_env, self._recipe)
        prefix = "single_" if isinstance(self.env, gym.vector.VectorEnv) else ""
        self.observation_space = getattr(self.env, f"{prefix}observation_space")
        self.action_space = getattr(self.env, f"{prefix}action_space")

        is_single = isinstance(self.env, gym.Env)
        self.is_trusted = all(wrappers.by_copy(self.env, _is_trusted))
        # Each copy of an env that renders for a human would open a window of its own.
        self._deep_copies = (
            is_single and self.is_trusted and self.env.unwrapped.render_mode != "human"
        )
        self._steps_as_arrays = self._deep_copies and hasattr(self.env.unwrapped, "vectorised")
        self._factory: Callable[[], Any] | None = None
        if self._deep_copies:
            self._factory = functools.partial(drawing.copy_without_screen, self.env)
        elif is_single:
            self._factory = factory

        self._requested_n_envs = n_envs
        self._n_envs = self._default_n_envs() if n_envs is None else _checks.count("n_envs", n_envs)
        self.block = None if self._factory is None else _EPISODES_PER_COPY * self._n_envs
        env_spec = self.env.unwrapped.spec if is_single else None
        self._registry_entry = gym.registry.get(env_spec.id) if env_spec else None

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the instance, which need not be picklable, where a worker can make its own."""
        if self._steps_as_arrays:
            return vars(self)
        return vars(self) | {"env": None, "_wrapped_env": None}

    def spec(self, spec: SpecLike | None, worst_return: float | None = None) -> ReturnSpec:
        """Return the spec that a user's `spec=` and `worst_return=` stand for in this env."""
        return of_env(self.env, spec, worst_return=worst_return)

    def extra(self, recipe: recipes.Recipe | None) -> list[recipes.Entry]:
        """Return the wrappers that a policy's recipe asks for and that this env is not under."""
        return recipes.lacks(self._wrapped_env, recipe)

    def lacks(self, recipe: recipes.Recipe | None) -> list[str]:
        """Return the recipe's wrappers that this env is not under, as text for a message."""
        return [recipes.describe(entry) for entry in self.extra(recipe)]

    def with_separate_copies(self, copies: int = _COPIES_OF_OTHERS) -> "Source":
        """Return a source of the same env that steps a few separate copies, and never one array.

        Args:
            copies: How many copies to step together, unless the user's `n_envs` said how many.
        """
        n_envs = self._requested_n_envs or copies
        other = object.__new__(Source)  # `copy.copy` would lose the env, through `__getstate__`
        vars(other).update(
            vars(self),
            _steps_as_arrays=False,
            _n_envs=n_envs,
            block=None if self.block is None else _EPISODES_PER_COPY * n_envs,
        )
        return other

    @property
    def width(self) -> int:
        """How many episodes run side by side."""
        return self._n_envs if self._factory else getattr(self.env, "num_envs", 1)

    @property
    def factory(self) -> Callable[[], gym.Env] | None:
        """The function that makes each block's copies, if they will not show changes to `env`.

        It is None if the episodes are played in `env`, in deep copies of `env`, or in `kept`.
        """
        return None if self._deep_copies or self.kept else self._factory

    @property
    def runs_in_workers(self) -> bool:
        """Whether other processes can make copies of their own."""
        return self._factory is not None and not self.kept

    def new_copy(self) -> gym.Env:
        """Return a new copy of the env under the policy's wrappers. The caller must close it."""
        if self._factory is None:
            raise ValueError("this env cannot be copied; pass an id or a factory")
        if self._registry_entry:  # a worker has not run the code that registered the env
            gym.registry.setdefault(self._registry_entry.id, self._registry_entry)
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
        """Close any kept copies, and play every episode from now on in `env` itself."""
        for env in self.kept:
            env.close()
        self.kept = []
        self._factory = None
        self.block = None

    def seeds_each_copy(self) -> bool:
        """Return whether a seed gives each copy noise that is unaffected by the other copies."""
        if not wrappers.is_made_of_copies(self.env):
            return self.width == 1
        # Two copies are enough to tell. A block that does not start at 0 skips the check of resets.
        with self.open(range(1, 3), seed=0) as (driver, _):
            copies = list(driver.envs) if isinstance(driver, drivers.Pool) else self.env
            return not any(wrappers.by_process(copies, noise.share_a_generator))

    @contextmanager
    def open(self, block: range, seed: int) -> Iterator[tuple[drivers.Driver, list[str]]]:
        """Yield a driver in which to play the episodes `block`, and a list of assumptions.

        The list is filled when the context ends, with what a result must state about the episodes.
        Copies that were made for this block are then closed. The user's own env never is.
        """
        size = min(len(block), self._n_envs)
        env = self.env  # becomes a list, if plain copies are stepped
        with ExitStack() as stack:
            driver: drivers.Driver
            if isinstance(env, gym.vector.VectorEnv) or wrappers.is_vec_env(env):
                driver = drivers.driver_for(env)
                stack.enter_context(infos.without_casting(env))
            elif self._steps_as_arrays:
                time_limit = wrappers.time_limit(wrappers.shell(env))
                driver = drivers.VectorDriver(env.unwrapped.vectorised(size, time_limit))
            else:
                env = self._copies(size, stack)
                driver = drivers.Pool(env)
                stack.enter_context(costs.five_values(env))

            if self.is_trusted:
                yield driver, []
                return
            independence.check_layers(env)
            with noise.own_noise(env, seed, watch_resets=block.start == 0) as assumptions:
                yield driver, assumptions

    def _copies(self, size: int, stack: ExitStack) -> list[gym.Env]:
        """Return up to `size` plain envs to play a block in. `stack` will close the new ones."""
        if self._factory is None:
            return [self.env]
        if self.kept:
            return self.kept[:size]
        return [stack.enter_context(self.new_copy()) for _ in range(size)]

    def _default_n_envs(self) -> int:
        if self._steps_as_arrays:
            return _COPIES_AS_ARRAYS
        return _COPIES_OF_TRUSTED if self._deep_copies else _COPIES_OF_OTHERS


def _as_factory(env: Any, recipe: recipes.Recipe | None) -> Callable[[], Any] | None:
    """Return a function that makes the env, or None if `env` is an env object."""
    if not isinstance(env, str):
        return env if callable(env) else None
    if recipe and recipe["id"] == env:
        return functools.partial(recipes.make, recipe)
    return functools.partial(recipes.make_env, env)


def _check_is_env(env: object) -> None:
    if not (isinstance(env, gym.Env | gym.vector.VectorEnv) or wrappers.is_vec_env(env)):
        raise ValueError(
            f"env is a {type(env).__name__}; pass a Gymnasium env, an id, a function that "
            "makes one, a vector env or an SB3 VecEnv"
        )


def _is_trusted(env: Any) -> bool:
    """Return whether one copy is from `_TRUSTED_MODULES`, and has only the standard wrappers."""
    *outer, core = wrappers.shell(env)
    classes = (wrappers.unpatched(type(wrapper)) for wrapper in outer)
    return type(core).__module__.startswith(_TRUSTED_MODULES) and all(
        cls.__name__ in _STANDARD_WRAPPERS and cls.__module__.startswith("gymnasium.")
        for cls in classes
    )


def _without_policy_wrappers(env: Any, policy: Policy | None) -> Any:
    """Take off the VecEnv wrappers whose work a policy does itself, and any that lie above them.

    A policy holds its own observation statistics, and stacks its own frames. The search for such
    wrappers goes only through wrappers that can be taken off without changing the episodes.
    """
    done_by_policy = ["VecNormalize"]
    if policy and policy.memory > 1:
        done_by_policy.append("VecFrameStack")
    removable = ["VecMonitor", "VecCheckNan", "VecTransposeImage", *done_by_policy]

    layer = env
    while (name := wrappers.library_name(layer)) in removable:
        normalises = name == "VecNormalize" and layer.norm_obs
        if normalises and policy and policy.traits.lacks_statistics:
            raise ValueError(
                "the env normalises observations, but the policy holds no statistics; "
                "build it with from_sb3(model, vec_normalize=...)"
            )
        layer = layer.venv
        if name in done_by_policy:
            env = layer
    return env
