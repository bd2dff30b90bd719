"""What episodes were played under, and whether a policy's recipe asks for anything else.

A bound concerns the env that was logged. Under other wrappers, the policy is worth something else.
"""

import json
from collections import Counter
from typing import Any

from safe_rl.env_checks import recipes, wrappers
from safe_rl.env_checks.recipes import Recipe

# Each wrapper's class, those whose arguments are known as `Name(key=value)`, and the env's own
# arguments as `key=value`.
Conditions = tuple[str, ...]

_LIMIT = "max_episode_steps"
# These only watch, so episodes are the same without them.
_ONLOOKERS = (
    *("Monitor", "VecMonitor", "RecordEpisodeStatistics", "RecordVideo", "VecVideoRecorder"),
    *("OrderEnforcing", "PassiveEnvChecker", "VecCheckNan"),
)
_REMEDY = (
    "so a test here would not be of what runs; log episodes in that env, or to run the model "
    "without it, copy its zip out of the run's folder"
)


def of(env: Any, recipe: Recipe | None) -> Conditions:
    """What holds of every copy of an env, which is under the wrappers of `recipe`."""
    keys = list(recipe["kwargs"]) if recipe else []  # any other argument may be private
    inner = shared(wrappers.by_copy(env, _of_copy, keys)) or ()
    return (*inner, *_of_layers(wrappers.over_copies(env)), *map(_call, _entries(recipe)))


def shared(several: list[Conditions | None]) -> Conditions | None:
    """What holds of each of several envs; None if one of them is unknown."""
    if None in several:
        return None
    common = Counter(several[0])
    for conditions in several[1:]:
        common &= Counter(conditions)
    return tuple(common.elements())


def check(recipe: Recipe | None, logged: Conditions | None, longest: int) -> tuple[str, ...]:
    """Refuse episodes that were not played under a recipe, or return what must be assumed.

    Args:
        recipe: The candidate's.
        logged: The episodes' conditions, if they are known.
        longest: The most steps that one of them has.
    """
    if recipe is None:
        return ()
    entries = _entries(recipe)
    limits = [kwargs.get(_LIMIT) for name, kwargs in entries if _short(name) == "TimeLimit"]
    for limit in filter(None, [*limits, recipe["kwargs"].get(_LIMIT)]):
        if 0 < limit < longest:
            raise ValueError(
                f"the candidate runs under a time limit of {limit:,} steps, and the log has an "
                f"episode of {longest:,}, {_REMEDY}"
            )
    entries = [entry for entry in entries if _short(entry[0]) not in ("TimeLimit", *_ONLOOKERS)]
    if logged is not None:
        _check_wrappers(entries, logged)
    wanted = [*_arguments(recipe["kwargs"]), *map(_call, entries)]
    if unsure := [text for text in wanted if text not in (logged or ())]:
        return (
            f"The log comes from the candidate's own env, with {', '.join(unsure)}: "
            "the episodes do not show that.",
        )
    return ()


def _check_wrappers(entries: list[recipes.Entry], logged: Conditions) -> None:
    absent = Counter(_short(name) for name, _ in entries) - Counter(logged)
    for entry in entries:
        name, call = _short(entry[0]), _call(entry)
        others = [text for text in logged if text.startswith(f"{name}(")]
        if name in absent or (others and call not in others):
            found = "without it" if name in absent else f"under {others[0]}"
            raise ValueError(
                f"the candidate runs under {call}, and these episodes were played {found}, "
                f"{_REMEDY}"
            )


def _of_copy(env: Any, keys: list[str]) -> Conditions:
    *outer, core = wrappers.shell(env)
    made_with = getattr(getattr(core, "spec", None), "kwargs", {})
    return (*_of_layers(outer), *_arguments({k: made_with[k] for k in keys if k in made_with}))


def _of_layers(stack: list[Any]) -> list[str]:
    names = [wrappers.unpatched(type(layer)).__name__ for layer in stack]
    built = zip(names, map(recipes.built_with, stack), strict=True)
    return [*names, *(_call([name, kwargs]) for name, kwargs in built if kwargs is not None)]


def _entries(recipe: Recipe | None) -> list[recipes.Entry]:
    return recipe["env_wrapper"] + recipe["vec_env_wrapper"] if recipe else []


def _arguments(kwargs: dict[str, Any]) -> list[str]:
    """As a file would hold them, where a tuple becomes a list."""
    keys = sorted(kwargs.keys() - {_LIMIT, "render_mode"})
    return [f"{key}={json.dumps(kwargs[key], default=str)}" for key in keys]


def _call(entry: recipes.Entry) -> str:
    return f"{_short(entry[0])}({', '.join(_arguments(entry[1]))})"


def _short(name: str) -> str:
    return name.rpartition(".")[2]
