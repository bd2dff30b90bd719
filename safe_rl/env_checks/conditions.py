"""The conditions that episodes were played under, and whether a candidate's recipe matches them.

A bound concerns the env that was logged. A candidate that will run under other wrappers, or with
other arguments, may be worth something else there.
"""

import json
from collections import Counter
from typing import Any

from safe_rl.env_checks import recipes, wrappers
from safe_rl.env_checks.recipes import Recipe

Conditions = tuple[str, ...]
"""Facts about an env as text, which is stored with its episodes. There are three forms.

- `Name`, for each wrapper.
- `Name(key=value)`, in addition, for each wrapper whose arguments are known.
- `key=value`, for each argument of the env itself that a recipe names.
"""

_TIME_LIMIT_ARGUMENT = "max_episode_steps"
# These wrappers only watch or check, so episodes are the same without them.
_PASSIVE_WRAPPERS = (
    "Monitor",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "VecCheckNan",
    "VecMonitor",
    "VecVideoRecorder",
)
_REMEDY = (
    "so a test here would not be of what runs; log episodes in that env, or to run the model "
    "without it, copy its zip out of the run's folder"
)


def of(env: Any, recipe: Recipe | None) -> Conditions:
    """Return the conditions of an env that is already under the wrappers of `recipe`."""
    # Only the arguments that the recipe names are stored, because any other may be confidential.
    argument_names = list(recipe["kwargs"]) if recipe else []
    of_copies = shared(wrappers.by_copy(env, _of_copy, argument_names)) or ()
    of_vector_wrappers = _of_wrappers(wrappers.over_copies(env))
    of_recipe = [_as_call(name, kwargs) for name, kwargs in recipes.all_wrappers(recipe)]
    return (*of_copies, *of_vector_wrappers, *of_recipe)


def shared(several: list[Conditions | None]) -> Conditions | None:
    """Return the conditions that several envs all have, or None if those of any are unknown."""
    if None in several:
        return None
    common = Counter(several[0])
    for conditions in several[1:]:
        common &= Counter(conditions)
    return tuple(common.elements())


def check(recipe: Recipe | None, logged: Conditions | None, longest: int) -> tuple[str, ...]:
    """Refuse episodes that were not played as a candidate's recipe asks.

    Args:
        recipe: The candidate's recipe, or None if it has none.
        logged: The episodes' conditions, or None if they are unknown.
        longest: The number of steps in the longest episode.

    Returns:
        What a result must assume, because the episodes show it neither to hold nor to fail.
    """
    if recipe is None:
        return ()
    _check_time_limits(recipe, longest)
    needed = [
        [name, kwargs]
        for name, kwargs in recipes.all_wrappers(recipe)
        if recipes.class_name(name) not in ("TimeLimit", *_PASSIVE_WRAPPERS)
    ]
    if logged is not None:
        _check_wrappers(needed, logged)
    wanted = _as_arguments(recipe["kwargs"]) + [_as_call(name, kwargs) for name, kwargs in needed]
    unconfirmed = [condition for condition in wanted if condition not in (logged or ())]
    if not unconfirmed:
        return ()
    return (
        f"The log comes from the candidate's own env, with {', '.join(unconfirmed)}: "
        "the episodes do not show that.",
    )


def _check_time_limits(recipe: Recipe, longest: int) -> None:
    """Refuse a log with an episode that is longer than a time limit in the recipe allows."""
    time_limits = [
        kwargs.get(_TIME_LIMIT_ARGUMENT)
        for name, kwargs in recipes.all_wrappers(recipe)
        if recipes.class_name(name) == "TimeLimit"
    ]
    time_limits.append(recipe["kwargs"].get(_TIME_LIMIT_ARGUMENT))
    for limit in time_limits:
        if limit and 0 < limit < longest:
            raise ValueError(
                f"the candidate runs under a time limit of {limit:,} steps, and the log has an "
                f"episode of {longest:,}, {_REMEDY}"
            )


def _check_wrappers(needed: list[recipes.Entry], logged: Conditions) -> None:
    """Refuse episodes that lack a needed wrapper, or that are known to have had other arguments."""
    absent = Counter(recipes.class_name(path) for path, _ in needed) - Counter(logged)
    for path, kwargs in needed:
        name = recipes.class_name(path)
        call = _as_call(path, kwargs)
        logged_calls = [condition for condition in logged if condition.startswith(f"{name}(")]
        if name in absent or (logged_calls and call not in logged_calls):
            how = "without it" if name in absent else f"under {logged_calls[0]}"
            raise ValueError(
                f"the candidate runs under {call}, and these episodes were played {how}, {_REMEDY}"
            )


def _of_copy(env: Any, argument_names: list[str]) -> Conditions:
    """Return the conditions of one copy: its wrappers, and the named ones of its arguments."""
    *outer, core = wrappers.shell(env)
    made_with = getattr(getattr(core, "spec", None), "kwargs", {})
    named = {name: made_with[name] for name in argument_names if name in made_with}
    return (*_of_wrappers(outer), *_as_arguments(named))


def _of_wrappers(stack: list[Any]) -> list[str]:
    """Return the wrappers' names, and then the calls of those that were built from a recipe."""
    names = []
    calls = []
    for wrapper in stack:
        name = wrappers.unpatched(type(wrapper)).__name__
        names.append(name)
        kwargs = recipes.built_with(wrapper)
        if kwargs is not None:
            calls.append(_as_call(name, kwargs))
    return names + calls


def _as_call(name: str, kwargs: dict[str, Any]) -> str:
    """Write a wrapper as `Name(key=value)`."""
    return f"{recipes.class_name(name)}({', '.join(_as_arguments(kwargs))})"


def _as_arguments(kwargs: dict[str, Any]) -> list[str]:
    """Write each argument as `key=value`, except the time limit and the render mode.

    Values are written as JSON, so that a tuple matches the list that it becomes in a stored recipe.
    """
    keys = sorted(kwargs.keys() - {_TIME_LIMIT_ARGUMENT, "render_mode"})
    return [f"{key}={json.dumps(kwargs[key], default=str)}" for key in keys]
