"""Recipes: building the env that a policy was trained in, and putting an env under its wrappers.

A policy from a training run keeps a recipe, so that it is always run and tested as it was trained.
"""

import contextlib
import importlib
import inspect
from typing import Any

import gymnasium as gym
import numpy as np

from safe_rl import _checks
from safe_rl.env_checks import wrappers

Recipe = dict[str, Any]
"""How to build an env, under the keys of rl-zoo's hyperparameters. It is stored with a policy.

"id" and "kwargs" go to `gymnasium.make`. "env_wrapper" lists the wrappers of each copy, and
"vec_env_wrapper" those of the VecEnv, each as an `Entry` and with the innermost first.
"""

Entry = list[Any]
"""One wrapper in a recipe: the path of its class, and a dict of its keyword arguments."""

# A stored recipe may name wrappers from these modules without the user's permission.
_TRUSTED_MODULES = (
    "gymnasium.wrappers.",
    "stable_baselines3.common.",
    "sb3_contrib.common.wrappers.",
    "rl_zoo3.wrappers.",
)
# The modules that older runs of rl-zoo name, each with its present name. They apply in this order.
_MOVED_MODULES = (
    ("gym.", "gymnasium."),
    ("gymnasium.wrappers.time_limit.", "gymnasium.wrappers."),
    ("utils.wrappers.", "rl_zoo3.wrappers."),
)
_BUILT_WITH = (
    "_safe_rl_arguments"  # the attribute in which a wrapper that we built keeps its kwargs
)
_FLOAT32_ROUNDING = 1e-6  # a wrapper may have turned its numeric arguments into float32 arrays


# Reading recipes


def of(env_id: str, config: dict[str, Any]) -> Recipe:
    """Return the recipe that hyperparameters in rl-zoo's form describe."""
    kwargs = config.get("env_kwargs") or {}
    if not (isinstance(kwargs, dict) and all(isinstance(key, str) for key in kwargs)):
        raise ValueError(f"env_kwargs is {kwargs!r}; pass a mapping of arguments to their values")
    return {
        "id": env_id,
        "kwargs": kwargs,
        "env_wrapper": _read_entries(config, "env_wrapper"),
        "vec_env_wrapper": _read_entries(config, "vec_env_wrapper"),
    }


def check_recipe(recipe: Recipe, custom_objects: dict[str, Any]) -> Recipe:
    """Return a stored recipe, unless building it would import code that the user has not named."""
    for path, _ in all_wrappers(recipe):
        name = class_name(path)
        if not path.startswith(_TRUSTED_MODULES) and name not in custom_objects:
            raise ValueError(
                f"the policy's env uses the wrapper {path}; "
                f"pass custom_objects={{{name!r}: {name}}} to allow it"
            )
    return recipe


def all_wrappers(recipe: Recipe | None) -> list[Entry]:
    """Return a recipe's wrappers of both kinds, with the innermost first."""
    return recipe["env_wrapper"] + recipe["vec_env_wrapper"] if recipe else []


def class_name(path: str) -> str:
    """Return the last part of a path such as "gymnasium.wrappers.ClipAction"."""
    return path.rpartition(".")[2]


def describe(entry: Entry) -> str:
    """Return a wrapper as text for a message, such as `TimeLimit(max_episode_steps=8)`."""
    path, kwargs = entry
    arguments = ", ".join(f"{key}={value!r}" for key, value in kwargs.items())
    return f"{class_name(path)}({arguments})" if arguments else class_name(path)


def _read_entries(config: dict[str, Any], key: str) -> list[Entry]:
    """Read `config[key]`: one wrapper or a list, each a class path or `{path: arguments}`."""
    items = config.get(key) or []
    if not isinstance(items, list | tuple):
        items = [items]
    entries: list[Entry] = []
    for item in items:
        if isinstance(item, dict) and len(item) == 1:
            [(path, kwargs)] = item.items()
            kwargs = kwargs or {}
        else:
            path = item
            kwargs = {}
        if not (isinstance(path, str) and "." in path and isinstance(kwargs, dict)):
            raise ValueError(
                f"{key} holds {item!r}; list class paths such as gymnasium.wrappers.ClipAction, "
                "each alone or mapped to its arguments"
            )
        entries.append([_present_path(path), kwargs])
    return entries


def _present_path(path: str) -> str:
    """Return where a wrapper lives today, given the path that an older run names."""
    for old, new in _MOVED_MODULES:
        if path.startswith(old):
            path = new + path.removeprefix(old)
    return path


# Building envs


def make_env(env_id: str, **kwargs: Any) -> gym.Env:
    """Call `gymnasium.make`, and report an unknown id or argument as a one-line ValueError."""
    try:
        env = gym.make(env_id, **kwargs)
    except (gym.error.Error, ModuleNotFoundError, TypeError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise ValueError(
            f"cannot make the env {env_id!r} ({cause}); check the id and its arguments, "
            "or name the package that registers it, as in 'package:Env-v0'"
        ) from error
    # Any text counts as true, so is_slippery="no" would turn that option on.
    for name, value in kwargs.items():
        if isinstance(value, str) and isinstance(_defaults(type(env.unwrapped)).get(name), bool):
            _checks.flag(f"the env's {name}", value)
    return env


def make(recipe: Recipe) -> Any:
    """Build a recipe's env. It has no normalisation or frame stack, as the policy holds those."""
    env = make_env(recipe["id"], **recipe["kwargs"])
    env = _apply(env, recipe["env_wrapper"])
    return _apply_to_vec_env(env, recipe["vec_env_wrapper"])


def wrap(env: Any, recipe: Recipe | None) -> Any:
    """Put an env under those of the recipe's wrappers that it still lacks."""
    if recipe is None:
        return env
    for remaining in wrappers.by_copy(env, _remaining_in_copy, recipe["env_wrapper"]):
        if remaining and not isinstance(env, gym.Env):
            raise ValueError(
                f"the policy was trained under {describe(remaining[0])}; wrap each env in it, "
                "or pass an id or a factory of plain envs"
            )
        env = _apply(env, remaining)
    remaining = _remaining(wrappers.over_copies(env), recipe["vec_env_wrapper"])
    return _apply_to_vec_env(env, remaining)


def wrapper_class(path: str) -> type:
    """Import the wrapper class at a path such as "gymnasium.wrappers.ClipAction"."""
    module, _, name = _present_path(path).rpartition(".")
    try:
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise ValueError(
            f"cannot import the wrapper {path}; check its name, or install its package"
        ) from error
    base_names = {cls.__name__ for cls in getattr(found, "__mro__", ())}
    if base_names.isdisjoint({"Wrapper", "VecEnvWrapper"}):
        raise ValueError(f"{path} is not an env wrapper class; correct the run's config.yml")
    return found


def built_with(wrapper: Any) -> dict[str, Any] | None:
    """Return the arguments of a wrapper that was built from a recipe, and None for any other."""
    return vars(wrapper).get(_BUILT_WITH)


def _apply(env: Any, entries: list[Entry]) -> Any:
    """Put an env under each of the wrappers in turn."""
    for path, kwargs in entries:
        try:
            env = wrapper_class(path)(env, **kwargs)
        except (TypeError, AssertionError) as error:
            raise ValueError(
                f"cannot put the env under {describe([path, kwargs])} ({error}); "
                "correct the wrapper's entry"
            ) from error
        vars(env)[_BUILT_WITH] = kwargs
    return env


def _apply_to_vec_env(env: Any, entries: list[Entry]) -> Any:
    """Put an env under VecEnv wrappers. If there are any, a plain env first becomes a VecEnv."""
    if entries and isinstance(env, gym.Env):
        from stable_baselines3.common.vec_env import DummyVecEnv  # imports torch, which is slow

        env = DummyVecEnv([lambda inner=env: inner])  # type: ignore[misc]
    return _apply(env, entries)


# Comparing an env's wrappers with a recipe's. A `stack` lists wrappers from the outside in.


def lacks(env: Any, recipe: Recipe | None) -> list[Entry]:
    """Return the recipe's wrappers that the env, or some copy of it, is not under."""
    if recipe is None:
        return []
    in_copies = max(wrappers.by_copy(env, _absent_in_copy, recipe["env_wrapper"]), key=len)
    over_copies = _absent(wrappers.over_copies(env), recipe["vec_env_wrapper"])
    return in_copies + over_copies


def _absent_in_copy(env: Any, entries: list[Entry]) -> list[Entry]:
    return _absent(wrappers.shell(env)[:-1], entries)


def _remaining_in_copy(env: Any, entries: list[Entry]) -> list[Entry]:
    return _remaining(wrappers.shell(env)[:-1], entries)


def _absent(stack: list[Any], entries: list[Entry]) -> list[Entry]:
    """Return the entries that have no matching wrapper in the right place in the stack."""
    indices = _find_in_order(stack, entries)
    return [entry for entry, index in zip(entries, indices, strict=True) if index is None]


def _remaining(stack: list[Any], entries: list[Entry]) -> list[Entry]:
    """Return the entries from the first absent one on, which must be put on top of the stack.

    Raises:
        ValueError: If the stack already has one of those wrappers, so that it would act twice.
    """
    indices = _find_in_order(stack, entries)
    n_present = indices.index(None) if None in indices else len(indices)
    unmatched = [wrapper for index, wrapper in enumerate(stack) if index not in indices[:n_present]]
    remaining = entries[n_present:]
    for entry in remaining:
        path, _ = entry
        cls = wrappers.unpatched(wrapper_class(path))
        # A second time limit does no harm, since two of them act as the tighter one.
        if cls.__name__ != "TimeLimit" and any(isinstance(wrapper, cls) for wrapper in unmatched):
            raise ValueError(
                f"the policy was trained under {describe(entry)}, and the env has that wrapper "
                "with other arguments or in another place; pass the env without it, or its id"
            )
    return remaining


def _find_in_order(stack: list[Any], entries: list[Entry]) -> list[int | None]:
    """Return the index in the stack of each entry's wrapper, or None for an entry that has none.

    Order matters: a wrapper counts only if it lies outside those of all the earlier entries.
    """
    indices: list[int | None] = []
    end = len(stack)
    for entry in entries:
        index = next((i for i in reversed(range(end)) if _matches(stack[i], entry)), None)
        indices.append(index)
        if index is not None:
            end = index
    return indices


def _matches(wrapper: Any, entry: Entry) -> bool:
    """Return whether a wrapper has the class of an entry and, as far as we can tell, its kwargs."""
    path, given = entry
    cls = wrappers.unpatched(wrapper_class(path))
    own_cls = wrappers.unpatched(type(wrapper))
    if (own_cls.__module__, own_cls.__name__) != (cls.__module__, cls.__name__):
        return False
    defaults = _defaults(cls)
    wanted = defaults | given
    own_kwargs = built_with(wrapper)
    if own_kwargs is not None:
        built = defaults | own_kwargs
        return built.keys() == wanted.keys() and all(
            _are_equal(built[name], wanted[name]) for name in built
        )

    # The user built this wrapper, so its arguments must be inferred from its attributes.
    # Gymnasium's wrappers record their arguments. Most others keep each under its own name.
    attributes = {name.lstrip("_"): value for name, value in vars(wrapper).items()}
    attributes |= vars(wrapper).get("_saved_kwargs", {})
    if cls.__name__ == "TimeFeatureWrapper":  # the env's time limit overrides this argument
        del wanted["max_steps"]
    return all(
        _shows_argument(attributes, name, value, is_default=name not in given)
        for name, value in wanted.items()
    )


def _shows_argument(attributes: dict[str, Any], name: str, value: Any, *, is_default: bool) -> bool:
    """Return whether a wrapper's attributes are consistent with its argument `name=value`."""
    if name in attributes:
        # A wrapper often replaces a default of None by a value that it works out.
        return _are_equal(attributes[name], value) or (is_default and value is None)
    # The argument may be kept under another name. A default is given the benefit of the doubt.
    return is_default or any(_are_equal(held, value) for held in attributes.values())


def _defaults(cls: type) -> dict[str, Any]:
    """Return the default arguments of a class's constructor, by name."""
    parameters = inspect.signature(cls.__init__).parameters.values()  # type: ignore[misc]
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def _are_equal(a: Any, b: Any) -> bool:
    """Return whether two arguments are equal: numbers up to rounding, and anything else exactly."""
    with contextlib.suppress(TypeError, ValueError):
        return bool(np.allclose(a, b, rtol=_FLOAT32_ROUNDING, atol=0))
    return np.array_equal(np.array(a, dtype=object), np.array(b, dtype=object))
