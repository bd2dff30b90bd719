"""The settings of a training run: from YAML files, then from `-params`, then from flags."""

import argparse
import dataclasses
import difflib
import inspect
import re
import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym

from safe_rl import _checks, agents
from safe_rl.agents.learning.daedalus import Daedalus
from safe_rl.cli import arguments
from safe_rl.data.returns import ReturnSpec
from safe_rl.env_checks import recipes
from safe_rl.objectives import constraints
from safe_rl.policies.sb3 import zoo
from safe_rl.search.ppo.settings import DEFAULTS as PPO_ARGUMENTS
from safe_rl.storage import archive

LENGTHS = ("n_episodes", "n_timesteps")
RUN_KEYS = (*LENGTHS, "env_kwargs", "env_wrapper")
_PARAMETERS = inspect.signature(Daedalus).parameters
_KNOWN = [key for key in (*_PARAMETERS, *RUN_KEYS) if key not in ("env", "seed")]
_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")  # YAML reads 1e-3 as text
_ALSO_READ = {"daedalus2": ["daedalus"]}
_YAML_BOOLEANS = {"yes": True, "on": True, "no": False, "off": False}


def gather(args: argparse.Namespace) -> dict[str, Any]:
    """The agent's arguments, with the run's length and its env's arguments and wrappers."""
    config, given = _from_files(args), from_flags(args)
    if given.keys() & LENGTHS:
        config = {key: value for key, value in config.items() if key not in LENGTHS}
    filed, config = config.get("constraints"), config | given
    config["env_kwargs"] = recipes.of(args.env, config)["kwargs"] | (args.env_kwargs or {})
    if learner := {key: config.pop(key) for key in PPO_ARGUMENTS if key in config}:
        config["learner_kwargs"] = learner | _mapping(config, "learner_kwargs")
        config["learner_kwargs"] |= {key: given[key] for key in learner if key in given}
        config["learner_kwargs"] |= _mapping(given, "learner_kwargs")
    _mapping(config, "policy_kwargs")
    if "constraints" in config:  # a flag adds to the file's limits, and never drops one
        both = (*constraints.checked(filed), *constraints.checked(config["constraints"]))
        config["constraints"] = list(map(constraints.to_state, dict.fromkeys(both)))
    for key, value in config.items():
        _checks.choice("hyperparameter", key, _KNOWN)
        if key in _PARAMETERS and isinstance(_PARAMETERS[key].default, bool):
            config[key] = _checks.flag(key, _YAML_BOOLEANS.get(str(value).lower(), value))
    _checks.count("verbose", config.get("verbose", 0), least=0)
    if not config.keys() & LENGTHS:
        raise ValueError("the run has no length; pass --n-episodes or --n-timesteps")
    return config


def _mapping(config: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(value := config.get(key) or {}, dict):
        raise ValueError(f"{key} is {value!r}; write a mapping of literals, since no code is run")
    return value


def from_flags(args: argparse.Namespace) -> dict[str, Any]:
    """Those that the command line gives."""
    spec, params = arguments.spec_from(args), args.hyperparams or {}
    flags = {key: getattr(args, key) for key in LENGTHS if getattr(args, key) != -1}
    flags |= {"rho_minus": args.rho_minus, "delta": args.delta, "margin": args.margin}
    flags |= {"spec": dataclasses.asdict(spec) if isinstance(spec, ReturnSpec) else spec}
    flags["worst_return"] = args.worst_return
    flags["probe"] = None if args.probe else False
    flags["constraints"] = arguments.constraints_from(args) or None
    return params | {key: value for key, value in flags.items() if value is not None}


def _from_files(args: argparse.Namespace) -> dict[str, Any]:
    shipped = Path(agents.__file__).with_name("hyperparams")
    files = [shipped / f"{algo}.yml" for algo in (*_ALSO_READ.get(args.algo, ()), args.algo)]
    files = [archive.existing(args.conf_file)] if args.conf_file else files
    entries = {str(key): entry for file in files for key, entry in zoo.read_yaml(file).items()}
    env_id = args.env.rpartition(":")[2]
    names = [name for name in entries if name.rpartition(":")[2] == env_id]
    if stray := [name for name in entries if name in (*_KNOWN, *PPO_ARGUMENTS)]:
        raise ValueError(f"{files[-1]} has {stray[0]} under no env; indent it below an env's id")
    if len(names) > 1:
        raise ValueError(f"{files[-1]} has entries for both {names[0]} and {names[1]}; keep one")
    if not names and args.conf_file:
        _check_default(env_id, list(entries), files[-1])
    entry = entries.get(names[0] if names else "default")
    if not isinstance(entry, dict):
        raise ValueError(f"{files[-1]} has no entry for {args.env}; add one, or one named default")
    return {key: _with_numbers(arguments.literal(value)) for key, value in entry.items()}


def _with_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_numbers(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(_with_numbers, value))
    return float(value) if isinstance(value, str) and _EXPONENT.fullmatch(value) else value


def _check_default(env_id: str, names: list[str], file: Path) -> None:
    """An entry that was meant for this env must not give way to the default one."""

    def bare(name: str) -> str:
        return name.rpartition(":")[2].rpartition("/")[2].lower()

    others = [name for name in names if name != "default"]
    unknown = {bare(name): name for name in others if name.rpartition(":")[2] not in gym.registry}
    if close := difflib.get_close_matches(bare(env_id), unknown, n=1, cutoff=0.7):
        raise ValueError(
            f"{file} has no entry for {env_id}, but one for {unknown[close[0]]}, which is no "
            f"registered env; correct that name, or add an entry for {env_id}"
        )
    if others and "default" in names:
        warnings.warn(f"{file} has no entry for {env_id}, so its default is used", stacklevel=1)
