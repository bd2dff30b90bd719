"""Starts a run of `safe-rl train`: builds or loads the agent, and creates the run's folder.

Three mappings describe a run. `run_args` is the command line and `config` is the hyperparameters,
as a `RunFolder` stores them. `options` is the part of `config` that the agent's constructor takes.
"""

import argparse
import dataclasses
import math
from typing import Any

from safe_rl import _checks, _random
from safe_rl.agents.learning.daedalus import Daedalus
from safe_rl.cli import arguments, environments, hyperparams, models, runs
from safe_rl.cli.hyperparams import FREE_TO_CHANGE, NOT_GIVEN, Config
from safe_rl.cli.runs import RunFolder
from safe_rl.data.returns import AUTO
from safe_rl.policies.sb3 import zoo
from safe_rl.search.ppo.settings import DEFAULTS as PPO_ARGUMENTS
from safe_rl.search.ppo.settings import storable
from safe_rl.storage import archive

_FLAGS_FOR_SB3_ALGORITHMS = ("loss_budget", "vec_env")
_HOW_TO_CHANGE_A_SETTING = "for a change, pass -i one of its policies"


def create(args: argparse.Namespace) -> RunFolder:
    """Check the flags, and return a new run folder that holds the agent before its training."""
    parent = arguments.absolute(args.log_folder) / args.algo
    _checks.count("--eval-episodes", args.eval_episodes)
    _checks.count("--certify-episodes", args.certify_episodes, least=2)
    environments.import_packages(args.gym_packages + environments.packages_in(args.env))
    run_args = {name: value for name, value in vars(args).items() if name != "typed"}
    run_args["seed"] = _random.resolve(None if args.seed == NOT_GIVEN else args.seed)
    agent: runs.Agent
    if args.algo in runs.SB3_ALGORITHMS:
        from safe_rl.cli import learner_runs  # it imports PyTorch, which is slow

        agent, config = learner_runs.build(args, run_args)
    else:
        agent, config = _build_or_load(args, run_args)
    run_args["until"] = {
        key: done + _checks.count(key, config[key])
        for key, done in runs.progress_of(agent).items()
        if key in config
    }
    return RunFolder.create(parent, args=run_args, config=config, agent=agent)


def _build_or_load(args: argparse.Namespace, run_args: dict[str, Any]) -> tuple[Daedalus, Config]:
    """Return one of our own agents before its training, and the hyperparameters to store."""
    for name in set(_FLAGS_FOR_SB3_ALGORITHMS).intersection(args.typed):
        raise ValueError(
            f"{arguments.flag_name(name)} goes with an SB3 algorithm, such as --algo ppo"
        )
    config = hyperparams.gather(args)
    options = hyperparams.agent_options(config)

    start = args.trained_agent
    starts_from_agent = bool(start) and archive.kind(archive.existing(start)) == "agent"
    sb3_flags = [name for name in models.SB3_FLAGS if name in args.typed]
    if sb3_flags and (starts_from_agent or not start):
        flag = arguments.flag_name(sb3_flags[0])
        raise ValueError(f"{flag} goes with -i and an SB3 model; leave it out")
    if start and "policy" in (args.hyperparams or {}):
        raise ValueError("-i and -params policy both name the starting policy; leave one out")

    if starts_from_agent:
        agent = _load_agent(args, run_args=run_args, config=config, options=options)
    else:
        agent = _build_agent(args, run_args=run_args, config=config, options=options)
    return agent, config


def _build_agent(
    args: argparse.Namespace, *, run_args: dict[str, Any], config: Config, options: dict[str, Any]
) -> Daedalus:
    """Return a new agent. If `-i` gives its policy, note that policy and its env in `config`."""
    options = dict(options)
    policy = options.pop("policy", "MlpPolicy" if args.algo == "safeppo" else "baseline")
    if args.trained_agent:
        policy = models.load(args.trained_agent, args)
        config["policy"] = args.trained_agent
        if policy.env_recipe and policy.env_recipe["id"] == args.env:
            config["env_kwargs"] = policy.env_recipe["kwargs"] | config["env_kwargs"]
    if "device" in args.typed:
        options["device"] = args.device
    env = runs.env_factory(run_args, config)
    return runs.ALGORITHMS[args.algo](policy, env, seed=run_args["seed"], **options)


def _load_agent(
    args: argparse.Namespace, *, run_args: dict[str, Any], config: Config, options: dict[str, Any]
) -> Daedalus:
    """Return the saved agent of `-i`, and remove from `config` the settings that it brings itself.

    A saved agent keeps its settings. Asking for a different one is an error, because the request
    would otherwise be ignored in silence.
    """
    env = runs.env_factory(run_args, config)
    path, earlier_run = zoo.locate(args.trained_agent)
    ignoring_id = {"id": None}
    if earlier_run and not runs.same_when_stored(
        earlier_run.recipe | ignoring_id, env.recipe | ignoring_id
    ):
        raise ValueError(
            "a saved agent keeps its env's arguments and wrappers, so give those of its run; "
            + _HOW_TO_CHANGE_A_SETTING
        )
    agent = Daedalus.load(path, env)

    saved = _saved_settings(agent)
    requested = _requested_settings(args, agent, run_args=run_args, options=options)
    for key, value in requested.items():
        if value != saved.get(key):
            raise ValueError(
                f"a saved agent keeps its {key}, {saved.get(key)!r}; {_HOW_TO_CHANGE_A_SETTING}"
            )

    for key in options.keys() - FREE_TO_CHANGE:
        del config[key]
    run_args["seed"] = agent.settings.seed
    return agent


def _saved_settings(agent: Daedalus) -> dict[str, Any]:
    """Return an agent's settings, under the names that flags and YAML files give them."""
    return {
        **agent.gate.to_state()["settings"],
        **dataclasses.asdict(agent.settings),
        "spec": agent.spec,
        "worst_return": agent.spec.worst_return,
        "algo": type(agent).__name__.lower(),
    }


def _requested_settings(
    args: argparse.Namespace, agent: Daedalus, *, run_args: dict[str, Any], options: dict[str, Any]
) -> dict[str, Any]:
    """Return the settings that the user asked for, in a form to compare with `_saved_settings`."""
    # The files that ship with the package hold only defaults for new agents, so they request
    # nothing. The user's own file does, but `-i` replaces its starting policy.
    keys = set(hyperparams.from_flags(args))
    if args.conf_file:
        keys |= options.keys() - {"policy", "policy_kwargs"}
    keys -= set(FREE_TO_CHANGE)
    requested = {key: value for key, value in options.items() if key in keys}
    requested |= {name: run_args[name] for name in ("algo", "seed") if name in args.typed}

    if requested.get("spec") == AUTO:  # "auto" accepts whatever spec the agent has
        del requested["spec"]
    if not agent.spec.automatic and requested.get("worst_return", math.inf) <= agent.spec.low:
        del requested["worst_return"]  # the agent's declared range already implies it

    gives_learner_kwargs = "learner_kwargs" in requested
    if gives_learner_kwargs or PPO_ARGUMENTS.keys() & keys:
        given = storable(options["learner_kwargs"])
        if not gives_learner_kwargs:
            given = {key: value for key, value in given.items() if key in keys}
        # An argument of the learner that the user does not mention keeps its saved value.
        requested["learner_kwargs"] = (agent.settings.learner_kwargs or {}) | given
    return requested
