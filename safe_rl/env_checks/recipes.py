"""Building the env that a run was trained in, and telling whether an env is that one."""

import contextlib
import importlib
import inspect
from typing import Any

import gymnasium as gym
import numpy as np

from safe_rl import _checks
from safe_rl.env_checks import wrappers

Recipe = dict[str, Any]  # "id", "kwargs", and entries under "env_wrapper" and "vec_env_wrapper"
Entry = list[Any]  # a wrapper's class path, and its keyword arguments

_TRUSTED = ("gymnasium.wrappers.", "stable_baselines3.common.", "sb3_contrib.common.wrappers.")
_TRUSTED_ZOO = "rl_zoo3.wrappers."
_MOVED = (
    ("gym.", "gymnasium."),
    ("gymnasium.wrappers.time_limit.", "gymnasium.wrappers."),
    ("utils.wrappers.", _TRUSTED_ZOO),
)
_BUILT_WITH = "_safe_rl_arguments"


def make_env(env_id: str, **kwargs: Any) -> gym.Env:
    """`gymnasium.make`, with an unknown id or argument as a one-line ValueError."""
    try:
        env = gym.make(env_id, **kwargs)
    except (gym.error.Error, ModuleNotFoundError, TypeError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise ValueError(
            f"cannot make the env {env_id!r} ({cause}); check the id and its arguments, "
            "or name the package that registers it, as in 'package:Env-v0'"
        ) from error
    for name, value in kwargs.items():  # is_slippery="no" would turn it on
        if isinstance(value, str) and isinstance(_defaults(type(env.unwrapped)).get(name), bool):
            _checks.flag(f"the env's {name}", value)
    return env


def of(env_id: str, config: dict[str, Any]) -> Recipe:
    """The recipe in hyperparameters of rl-zoo's form."""
    kwargs = config.get("env_kwargs") or {}
    if not (isinstance(kwargs, dict) and all(isinstance(key, str) for key in kwargs)):
        raise ValueError(f"env_kwargs is {kwargs!r}; pass a mapping of arguments to their values")
    listed = {key: _entries(key, config.get(key)) for key in ("env_wrapper", "vec_env_wrapper")}
    return {"id": env_id, "kwargs": kwargs, **listed}


def _entries(key: str, value: Any) -> list[Entry]:
    entries: list[Entry] = []
    for item in value if isinstance(value, list | tuple) else [value] if value else []:
        single = isinstance(item, dict) and len(item) == 1
        name, kwargs = next(iter(item.items())) if single else (item, {})
        if not (isinstance(name, str) and "." in name and isinstance(kwargs or {}, dict)):
            raise ValueError(
                f"{key} holds {item!r}; list class paths such as gymnasium.wrappers.ClipAction, "
                "each alone or mapped to its arguments"
            )
        entries.append([_modern(name), kwargs or {}])
    return entries


def _modern(name: str) -> str:
    """Where a wrapper lives that an old run names."""
    for old, new in _MOVED:
        if name.startswith(old):
            name = new + name.removeprefix(old)
    return name


def check_recipe(recipe: Recipe, custom_objects: dict[str, Any]) -> Recipe:
    """Refuse a stored recipe that would import code which the user has not named."""
    for name, _ in recipe["env_wrapper"] + recipe["vec_env_wrapper"]:
        short = name.rpartition(".")[2]
        if not name.startswith((*_TRUSTED, _TRUSTED_ZOO)) and short not in custom_objects:
            raise ValueError(
                f"the policy's env uses the wrapper {name}; "
                f"pass custom_objects={{{short!r}: {short}}} to allow it"
            )
    return recipe


def make(recipe: Recipe) -> Any:
    """The env of a run, without its normalisation and frame stack: the policy holds those."""
    env = _apply(make_env(recipe["id"], **recipe["kwargs"]), recipe["env_wrapper"])
    return _apply_to_vector(env, recipe["vec_env_wrapper"])


def wrap(env: Any, recipe: Recipe | None) -> Any:
    """`env` under those of the recipe's wrappers that it still lacks."""
    if recipe is None:
        return env
    for remaining in wrappers.by_copy(env, _remaining_in_copy, recipe["env_wrapper"]):
        if remaining and not isinstance(env, gym.Env):
            raise ValueError(
                f"the policy was trained under {describe(remaining[0])}; wrap each env in it, "
                "or pass an id or a factory of plain envs"
            )
        env = _apply(env, remaining)
    return _apply_to_vector(env, _remaining(wrappers.over_copies(env), recipe["vec_env_wrapper"]))


def lacks(env: Any, recipe: Recipe | None) -> list[Entry]:
    """The recipe's wrappers, with their arguments, that the env or a copy of it is not under."""
    if recipe is None:
        return []
    inner = max(wrappers.by_copy(env, _absent_in_copy, recipe["env_wrapper"]), key=len)
    outer = _absent(wrappers.over_copies(env), recipe["vec_env_wrapper"])
    return inner + outer


def built_with(layer: Any) -> dict[str, Any] | None:
    """The arguments of a wrapper that was built from a recipe."""
    return vars(layer).get(_BUILT_WITH)


def describe(entry: Entry) -> str:
    """A wrapper as it would be called."""
    name, kwargs = entry
    arguments = ", ".join(f"{key}={value!r}" for key, value in kwargs.items())
    return name.rpartition(".")[2] + (f"({arguments})" if arguments else "")


def _apply(env: Any, entries: list[Entry]) -> Any:
    for name, kwargs in entries:
        try:
            env = wrapper_class(name)(env, **kwargs)
        except (TypeError, AssertionError) as error:
            raise ValueError(
                f"cannot put the env under {describe([name, kwargs])} ({error}); "
                "correct the wrapper's entry"
            ) from error
        vars(env)[_BUILT_WITH] = kwargs
    return env


def _apply_to_vector(env: Any, entries: list[Entry]) -> Any:
    if entries and isinstance(env, gym.Env):
        from stable_baselines3.common.vec_env import DummyVecEnv

        env = DummyVecEnv([lambda inner=env: inner])  # type: ignore[misc]
    return _apply(env, entries)


def wrapper_class(name: str) -> type:
    """The class at that path."""
    module, _, short = _modern(name).rpartition(".")
    try:
        found = getattr(importlib.import_module(module), short)
    except (ImportError, AttributeError) as error:
        raise ValueError(
            f"cannot import the wrapper {name}; check its name, or install its package"
        ) from error
    if not {"Wrapper", "VecEnvWrapper"} & {kind.__name__ for kind in getattr(found, "__mro__", ())}:
        raise ValueError(f"{name} is not an env wrapper class; correct the run's config.yml")
    return found


def _places(stack: list[Any], entries: list[Entry]) -> list[int | None]:
    """For each entry its index among the wrappers, if it has one inside those of later entries."""
    places: list[int | None] = []
    end = len(stack)
    for entry in entries:
        place = next((i for i in reversed(range(end)) if _is_entry(stack[i], entry)), None)
        places.append(place)
        end = end if place is None else place
    return places


def _absent(stack: list[Any], entries: list[Entry]) -> list[Entry]:
    return [e for e, place in zip(entries, _places(stack, entries), strict=True) if place is None]


def _remaining(stack: list[Any], entries: list[Entry]) -> list[Entry]:
    """The entries from the first absent one on, if putting them on top gives the run's env."""
    places = _places(stack, entries)
    done = [*places, None].index(None)
    spare = [layer for index, layer in enumerate(stack) if index not in places[:done]]
    for entry in entries[done:]:
        kind = wrappers.unpatched(wrapper_class(entry[0]))
        # Two time limits make the tighter one. Any other wrapper would act twice.
        if kind.__name__ != "TimeLimit" and any(isinstance(layer, kind) for layer in spare):
            raise ValueError(
                f"the policy was trained under {describe(entry)}, and the env has that wrapper "
                "with other arguments or in another place; pass the env without it, or its id"
            )
    return entries[done:]


def _absent_in_copy(env: Any, entries: list[Entry]) -> list[Entry]:
    return _absent(wrappers.shell(env)[:-1], entries)


def _remaining_in_copy(env: Any, entries: list[Entry]) -> list[Entry]:
    return _remaining(wrappers.shell(env)[:-1], entries)


def _is_entry(layer: Any, entry: Entry) -> bool:
    kind, given = wrappers.unpatched(wrapper_class(entry[0])), entry[1]
    own = wrappers.unpatched(type(layer))
    if (own.__module__, own.__name__) != (kind.__module__, kind.__name__):
        return False
    defaults, state = _defaults(kind), vars(layer)
    wanted = defaults | given
    if _BUILT_WITH in state:
        built = defaults | state[_BUILT_WITH]
        return built.keys() == wanted.keys() and all(_same(built[k], wanted[k]) for k in built)
    # Gymnasium's wrappers record their arguments. Most others keep each under its own name.
    kept = {name.lstrip("_"): value for name, value in state.items()}
    kept |= state.get("_saved_kwargs", {})
    if kind.__name__ == "TimeFeatureWrapper":  # the env's time limit overrides its argument
        del wanted["max_steps"]
    return all(
        _same(kept[name], value) or (value is None and name not in given)
        if name in kept
        else name not in given or any(_same(held, value) for held in kept.values())
        for name, value in wanted.items()
    )


def _defaults(kind: type) -> dict[str, Any]:
    parameters = inspect.signature(kind.__init__).parameters.values()  # type: ignore[misc]
    return {p.name: p.default for p in parameters if p.default is not p.empty}


def _same(a: Any, b: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError):  # numbers may have been made float32 arrays
        return bool(np.allclose(a, b, rtol=1e-6, atol=0))
    return np.array_equal(np.array(a, dtype=object), np.array(b, dtype=object))
