"""rl-zoo run folders, read without importing rl-zoo: it patches Gymnasium when imported."""

import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import yaml

from safe_rl.returns import layers, make_env

Recipe = dict[
    str, Any
]  # "id", "kwargs", and lists of [class path, kwargs] under the two keys below
_WRAPPER_KEYS = ("env_wrapper", "vec_env_wrapper")
_TRUSTED = ("gymnasium.wrappers.", "stable_baselines3.common.", "sb3_contrib.common.wrappers.")
_TRUSTED_ZOO = "rl_zoo3.wrappers."


class _Loader(yaml.SafeLoader):
    """Knows the zoo's OrderedDict tag, and reads other Python tags as inert names and lists."""


def _python_tag(loader: _Loader, suffix: str, node: yaml.Node) -> Any:
    if suffix.startswith("name:"):
        return suffix.removeprefix("name:")
    if not isinstance(node, yaml.SequenceNode):
        return None
    items = loader.construct_sequence(node, deep=True)
    return dict(items[0]) if suffix == "object/apply:collections.OrderedDict" else items


_Loader.add_multi_constructor("tag:yaml.org,2002:python/", _python_tag)


@dataclass(frozen=True)
class Run:
    """What a run folder says about one of its models."""

    model: Path
    statistics: Path | None
    frame_stack: int
    recipe: Recipe


def read_run(path: Path) -> Run | None:
    """The run of a folder, or of a model inside one; None for a zip that stands alone."""
    folder = path if path.is_dir() else path.parent
    configs = sorted(folder.glob("*/config.yml"))
    configs = [file for file in configs if file.with_name("args.yml").exists()]
    if len(configs) != 1:
        if path.is_dir():
            raise ValueError(f"{path} is not an rl-zoo run; pass logs/<algo>/<env>_<id>, or a zip")
        return None
    settings = configs[0].parent
    config, args = (read_yaml(settings / name) for name in ("config.yml", "args.yml"))
    model, statistics = path, settings / "vecnormalize.pkl"
    if path.is_dir():
        model = folder / f"{settings.name}.zip"
    elif (own := folder / f"{path.stem.replace('rl_model', 'rl_model_vecnormalize')}.pkl").exists():
        statistics = own
    if config.get("normalize") and not statistics.exists():
        raise ValueError(
            f"the run normalised observations, but {statistics} is missing; restore it"
        )
    recipe = {
        "id": args.get("env", settings.name),
        "kwargs": (config.get("env_kwargs") or {}) | (args.get("env_kwargs") or {}),
        **{key: wrappers(config.get(key)) for key in _WRAPPER_KEYS},
    }
    statistics_used = statistics if config.get("normalize") else None
    return Run(model, statistics_used, int(config.get("frame_stack") or 1), recipe)


def read_yaml(path: Path) -> dict[str, Any]:
    """A YAML mapping, read without running any code."""
    try:
        return dict(yaml.load(path.read_bytes(), _Loader))
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is damaged, or is not a YAML mapping; correct or restore it"
        ) from error


def wrappers(entry: Any) -> list[list[Any]]:
    """A wrapper entry of the zoo's hyperparameters, as [class path, kwargs] pairs."""
    entries = entry if isinstance(entry, list) else [entry] if entry else []
    pairs: list[Any] = [
        next(iter(item.items())) if isinstance(item, dict) else (item, {}) for item in entries
    ]
    return [[_modern(name), kwargs or {}] for name, kwargs in pairs]


def _modern(name: str) -> str:
    """Where a wrapper lives that an old run names."""
    for old, new in (("gym.", "gymnasium."), ("utils.wrappers.", _TRUSTED_ZOO)):
        if name.startswith(old):
            return new + name.removeprefix(old)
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


def _wrapper_class(name: str) -> type:
    module, _, short = name.rpartition(".")
    try:
        found = getattr(importlib.import_module(module), short)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"the run uses the wrapper {name}; install its package") from error
    if not {"Wrapper", "VecEnvWrapper"} & {kind.__name__ for kind in getattr(found, "__mro__", ())}:
        raise ValueError(f"{name} is not an env wrapper class; correct the run's config.yml")
    return found


def wrap(env: Any, recipe: Recipe | None) -> Any:
    """`env` under those of the recipe's wrappers that it still lacks."""
    if recipe is None:
        return env
    for key in _WRAPPER_KEYS:
        for name, kwargs in recipe[key]:
            kind = _wrapper_class(name)
            if any(isinstance(layer, kind) for layer in layers(env)):
                continue
            if isinstance(env, gym.Env) and key == "vec_env_wrapper":
                from stable_baselines3.common.vec_env import DummyVecEnv

                env = DummyVecEnv([lambda inner=env: inner])  # type: ignore[misc]
            elif not isinstance(env, gym.Env) and key == "env_wrapper":
                if (
                    type(layers(env)[-1]).__name__ == "SubprocVecEnv"
                    and env.env_is_wrapped(kind)[0]
                ):
                    continue
                raise ValueError(f"the policy was trained under {name}; wrap each env in it")
            env = kind(env, **kwargs)
    return env


def make(recipe: Recipe) -> Any:
    """The env of a run, without its normalisation and frame stack: the policy holds those."""
    return wrap(make_env(recipe["id"], **recipe["kwargs"]), recipe)
