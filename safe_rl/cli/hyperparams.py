"""Gathers the settings of a training run. Flags override `-params`, which overrides YAML files."""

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
from safe_rl.cli.environments import bare_id
from safe_rl.data.returns import AUTO, ReturnSpec
from safe_rl.env_checks import recipes
from safe_rl.objectives import constraints
from safe_rl.policies.sb3 import zoo
from safe_rl.search.ppo.settings import DEFAULTS as PPO_ARGUMENTS
from safe_rl.storage import archive

Config = dict[str, Any]

# These settings change no episode and no policy, so they may differ when an agent trains further.
FREE_TO_CHANGE = (
    "verbose",
    "progress",
    "n_jobs",
    "scheduler",
    "device",
    "num_threads",
    "tensorboard_log",
    "probe",
)
NOT_GIVEN = -1  # rl-zoo's default for a numeric flag

_LENGTH_KEYS = ("n_episodes", "n_timesteps")
_RUN_KEYS = (*_LENGTH_KEYS, "env_kwargs", "env_wrapper")  # every other key is for the agent
_AGENT_PARAMETERS = inspect.signature(Daedalus).parameters
_KNOWN_KEYS = [key for key in (*_AGENT_PARAMETERS, *_RUN_KEYS) if key not in ("env", "seed")]
_INHERITS_ENTRIES_FROM = {"daedalus2": ["daedalus"]}
_NUMBER_WITH_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")
_YAML_BOOLEANS = {"yes": True, "on": True, "no": False, "off": False}
# How alike two env ids must be, by difflib's ratio, for one to count as a misspelling of the other.
# This is a judgement, a little stricter than difflib's default of 0.6.
_MISSPELLING_SIMILARITY = 0.7


def gather(args: argparse.Namespace) -> Config:
    """Return the run's config: the agent's arguments, the run's length, and its env's settings."""
    from_file = from_files(args)
    from_command_line = from_flags(args)
    if from_command_line.keys() & _LENGTH_KEYS:
        # A length in steps replaces the file's length in episodes too, and the other way round.
        from_file = {key: value for key, value in from_file.items() if key not in _LENGTH_KEYS}
    config = from_file | from_command_line

    config["env_kwargs"] = recipes.of(args.env, config)["kwargs"] | (args.env_kwargs or {})
    _move_ppo_arguments_to_learner(config, from_command_line)
    _checked_mapping(config, "policy_kwargs")
    combine_constraints(config, from_file)

    for key, value in config.items():
        _checks.choice("hyperparameter", key, _KNOWN_KEYS)
        if key in _AGENT_PARAMETERS and isinstance(_AGENT_PARAMETERS[key].default, bool):
            config[key] = _checks.flag(key, _YAML_BOOLEANS.get(str(value).lower(), value))
    _checks.count("verbose", config.get("verbose", 0), least=0)
    if not config.keys() & _LENGTH_KEYS:
        raise ValueError("the run has no length; pass --n-episodes or --n-timesteps")
    return config


def combine_constraints(config: Config, from_file: Config) -> None:
    """Add the file's constraints back to the config's, since a flag must never drop one."""
    if "constraints" in config:
        combined = [
            *constraints.checked(from_file.get("constraints")),
            *constraints.checked(config["constraints"]),
        ]
        config["constraints"] = [constraints.to_state(each) for each in dict.fromkeys(combined)]


def agent_options(config: Config) -> dict[str, Any]:
    """Return the part of a config that the agent's constructor takes, with its spec built."""
    options = {key: value for key, value in config.items() if key not in _RUN_KEYS}
    if options.get("spec", AUTO) != AUTO:
        try:
            options["spec"] = ReturnSpec(**options["spec"])
        except TypeError as error:
            raise ValueError(
                "spec must be auto, or map horizon and reward_range to their values"
            ) from error
    return options


def from_flags(args: argparse.Namespace) -> Config:
    """Return the settings that the command line gives, through `-params` or their own flags."""
    spec = arguments.spec_from(args)
    flags = {key: getattr(args, key) for key in _LENGTH_KEYS if getattr(args, key) != NOT_GIVEN}
    flags |= {
        "rho_minus": args.rho_minus,
        "delta": args.delta,
        "margin": args.margin,
        "spec": dataclasses.asdict(spec) if isinstance(spec, ReturnSpec) else spec,
        "worst_return": args.worst_return,
        "probe": None if args.probe else False,
        "constraints": arguments.constraints_from(args) or None,
    }
    given = {key: value for key, value in flags.items() if value is not None}
    return (args.hyperparams or {}) | given


def _move_ppo_arguments_to_learner(config: Config, from_command_line: Config) -> None:
    """Move PPO's arguments, which rl-zoo's files have at the top level, into `learner_kwargs`.

    The command line overrides a file. Within either, `learner_kwargs` overrides the top level.
    """
    top_level = {key: config.pop(key) for key in PPO_ARGUMENTS if key in config}
    if not top_level:
        return
    config["learner_kwargs"] = (
        top_level
        | _checked_mapping(config, "learner_kwargs")
        | {key: from_command_line[key] for key in top_level if key in from_command_line}
        | _checked_mapping(from_command_line, "learner_kwargs")
    )


def _checked_mapping(config: Config, key: str) -> dict[str, Any]:
    """Return the dict under `key`, or an empty one if there is none. Raise for any other type."""
    value = config.get(key) or {}
    if not isinstance(value, dict):
        raise ValueError(f"{key} is {value!r}; write a mapping of literals, since no code is run")
    return value


def from_files(args: argparse.Namespace) -> Config:
    """Return the env's entry in the file of `-conf`, or else in the files that ship with us."""
    if args.conf_file:
        files = [archive.existing(args.conf_file)]
    else:
        folder = Path(agents.__file__).with_name("hyperparams")
        algorithms = [*_INHERITS_ENTRIES_FROM.get(args.algo, ()), args.algo]
        files = [folder / f"{algorithm}.yml" for algorithm in algorithms]
    entries = {str(name): entry for path in files for name, entry in zoo.read_yaml(path).items()}
    file = files[-1]

    unindented = [name for name in entries if name in (*_KNOWN_KEYS, *PPO_ARGUMENTS)]
    if unindented:
        raise ValueError(f"{file} has {unindented[0]} under no env; indent it below an env's id")
    env_id = bare_id(args.env)
    matches = [name for name in entries if bare_id(name) == env_id]
    if len(matches) > 1:
        raise ValueError(f"{file} has entries for both {matches[0]} and {matches[1]}; keep one")
    if not matches and args.conf_file:
        _check_default_is_intended(env_id, list(entries), file)

    entry = entries.get(matches[0] if matches else "default")
    if not isinstance(entry, dict):
        raise ValueError(f"{file} has no entry for {args.env}; add one, or one named default")
    return {key: _parse_exponents(arguments.literal(value)) for key, value in entry.items()}


def _parse_exponents(value: Any) -> Any:
    """Turn strings such as "1e-3", which PyYAML does not read as numbers, into floats."""
    if isinstance(value, dict):
        return {key: _parse_exponents(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_parse_exponents(item) for item in value]
    if isinstance(value, str) and _NUMBER_WITH_EXPONENT.fullmatch(value):
        return float(value)
    return value


def _check_default_is_intended(env_id: str, entry_names: list[str], file: Path) -> None:
    """Raise if an entry looks like a misspelling of `env_id`. Else warn if the default is used."""

    def simplified(name: str) -> str:
        """Return an id in lower case, without its package and its namespace."""
        return bare_id(name).rpartition("/")[2].lower()

    env_names = [name for name in entry_names if name != "default"]
    unregistered = {
        simplified(name): name for name in env_names if bare_id(name) not in gym.registry
    }
    similar = difflib.get_close_matches(
        simplified(env_id), unregistered, n=1, cutoff=_MISSPELLING_SIMILARITY
    )
    if similar:
        raise ValueError(
            f"{file} has no entry for {env_id}, but one for {unregistered[similar[0]]}, which is "
            f"no registered env; correct that name, or add an entry for {env_id}"
        )
    if env_names and "default" in entry_names:
        warnings.warn(f"{file} has no entry for {env_id}, so its default is used", stacklevel=1)
