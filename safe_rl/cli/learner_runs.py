"""The runs of `safe-rl train` whose `--algo` is one of SB3's. They have a loss budget."""

import argparse
import inspect
import json
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from safe_rl import _checks
from safe_rl.agents.learning.budgeted import files
from safe_rl.agents.learning.budgeted.safe_learner import KIND, SafeLearner
from safe_rl.cli import arguments, callbacks, hyperparams, journal, runs, zoo_models
from safe_rl.cli.hyperparams import Config
from safe_rl.cli.runs import RunFolder
from safe_rl.env_checks import recipes
from safe_rl.policies.sb3 import normalisers, zoo
from safe_rl.policies.sb3.files import read_model, read_pickle
from safe_rl.report import plots
from safe_rl.storage import archive

_AGENT_KEYS = [
    key
    for key in inspect.signature(SafeLearner).parameters
    if key not in ("model", "path", "seed", "verbose")
]
_FLAGS_FOR_OTHER_AGENTS = ("n_episodes", "epsilon", "noise", "n_jobs", "scheduler")
_DEFAULT_STEPS = 100_000
_NORMALISER_SETTINGS = ("norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon")


def build(args: argparse.Namespace, run_args: dict[str, Any]) -> tuple[SafeLearner, Config]:
    """Return the agent before its training, and the hyperparameters to store with it."""
    for name in set(_FLAGS_FOR_OTHER_AGENTS).intersection(args.typed):
        raise ValueError(f"{arguments.flag_name(name)} does not go with --algo {args.algo}")
    if args.vec_normalize and not args.trained_agent:
        raise ValueError("--vec-normalize goes with -i and an SB3 model; leave it out")
    if "log_interval" not in args.typed:
        run_args["log_interval"] = None  # each algorithm has a default of its own
    config = _gather(args)
    if not args.trained_agent:
        env = _make_env(run_args, config)
        model = _new_model(args.algo, config, env, seed=run_args["seed"], device=args.device)
    else:
        file, earlier_run = zoo.locate(args.trained_agent)
        if earlier_run is not None:
            config = _env_settings_of(file) | config
        if archive.kind(file) == KIND:
            return _saved_agent(args, file, run_args, config), config
        model = _trained_model(args, run_args, config)
    options = hyperparams.agent_options({key: config[key] for key in _AGENT_KEYS if key in config})
    return SafeLearner(model, seed=run_args["seed"], **options), config


def _gather(args: argparse.Namespace) -> Config:
    """Return the hyperparameters. Flags override `-params`, which overrides the file of `-conf`."""
    from_file = hyperparams.from_files(args) if args.conf_file else {}
    config = {"n_timesteps": _DEFAULT_STEPS} | from_file | hyperparams.from_flags(args)
    config.pop("probe", None)  # this agent never probes its env
    if args.loss_budget is not None:
        config["loss_budget"] = args.loss_budget
    if args.env_kwargs:
        config["env_kwargs"] = recipes.of(args.env, config)["kwargs"] | args.env_kwargs
    hyperparams.combine_constraints(config, from_file)
    known = ["n_timesteps", *zoo_models.ENV_KEYS, *zoo_models.model_keys(args.algo), *_AGENT_KEYS]
    for key in config:
        _checks.choice("hyperparameter", key, known)
    return config


def _env_settings_of(model_file: Path) -> Config:
    """Return the hyperparameters by which an earlier run built its envs."""
    folder = model_file.parent
    [settings] = {*folder.glob("*/config.yml"), *folder.glob("config.yml")}
    config = zoo.read_yaml(settings)
    _, run = zoo.locate(model_file)
    assert run is not None
    found = {key: arguments.literal(config[key]) for key in zoo_models.ENV_KEYS if key in config}
    return found | {"env_kwargs": run.recipe["kwargs"]}


def _make_env(run_args: dict[str, Any], config: Config) -> VecEnv:
    factory = runs.env_factory(run_args, config)
    return zoo_models.make_env(factory, config, in_subprocesses=run_args["vec_env"] == "subproc")


def _new_model(name: str, config: Config, env: VecEnv, *, seed: int, device: str) -> BaseAlgorithm:
    options = {"policy": zoo_models.default_policy(name, env.observation_space)}
    options |= zoo_models.model_arguments(name, config, env)
    kind: Any = zoo_models.algorithm(name)
    try:
        return kind(env=env, seed=seed % 2**32, device=device, **options)
    except (AssertionError, TypeError) as error:
        raise ValueError(f"cannot build {kind.__name__} for this env: {error}") from error


def _trained_model(
    args: argparse.Namespace, run_args: dict[str, Any], config: Config
) -> BaseAlgorithm:
    """Load the SB3 model of `-i` with its statistics and any replay buffer, and note its env."""
    file, earlier_run = zoo.locate(args.trained_agent)
    if archive.kind(file):
        raise ValueError(
            f"{file} holds no SB3 learner; pass -i an SB3 zip, an rl-zoo run, or a run of "
            f"--algo {args.algo}"
        )
    if args.vec_normalize is None:
        saved = normalisers.of_saved(file, read_model(file, {})[0], earlier_run)
    elif args.vec_normalize.lower() == "none":
        saved = None
    else:
        saved = read_pickle(archive.existing(args.vec_normalize))
    config["normalize"] = bool(saved) and {key: vars(saved)[key] for key in _NORMALISER_SETTINGS}
    env = _make_env(run_args, config)
    if saved is not None:
        files.copy_statistics(saved, env)
    options = zoo_models.model_arguments(args.algo, config, env)
    for key in ("policy", "policy_kwargs"):  # the network is the trained one, as in rl-zoo
        options.pop(key, None)
    kind = zoo_models.algorithm(args.algo)
    try:
        model = kind.load(file, env, args.device, seed=run_args["seed"] % 2**32, **options)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is not a model of --algo {args.algo} ({error})") from error
    replay_buffer = file.with_name("replay_buffer.pkl")
    if isinstance(model, OffPolicyAlgorithm) and earlier_run and replay_buffer.exists():
        model.load_replay_buffer(replay_buffer)
    return model


def _saved_agent(
    args: argparse.Namespace, file: Path, run_args: dict[str, Any], config: Config
) -> SafeLearner:
    """Load the agent of `-i`, which keeps its balance, its floor and all its settings."""
    for key in sorted(config.keys() - {"n_timesteps", *zoo_models.ENV_KEYS}):
        raise ValueError(
            f"a saved agent keeps its {key}; for a change, pass -i the learner's own zip in "
            f"{files.folder_of(file)}"
        )
    agent = SafeLearner.load(file, _make_env(run_args, config), device=args.device)
    if type(agent.model) is not zoo_models.algorithm(args.algo):
        raise ValueError(f"{file} holds a {type(agent.model).__name__}, not --algo {args.algo}")
    return agent


def train(folder: RunFolder, run_args: dict[str, Any], *, is_resumed: bool) -> SafeLearner:
    """Train the folder's agent to the end of its run, certify it, and return it."""
    env = _make_env(run_args, folder.config)
    verbose = run_args["verbose"]
    agent = SafeLearner.load(
        folder.checkpoint, env, device=run_args["device"], keep_saving=True, verbose=verbose
    )
    agent.model.verbose = max(verbose - 1, 0)  # SB3's own tables need --verbose 2
    board = run_args["tensorboard_log"]
    agent.model.tensorboard_log = board and str(Path(board, runs.folder_name(run_args["env"])))
    if verbose:
        print(f"Training in {folder.path}, from step {agent.num_timesteps:,}", flush=True)
    remaining = run_args["until"]["n_timesteps"] - agent.num_timesteps
    try:
        if remaining > 0:
            agent.learn(
                remaining,
                callback=callbacks.on_certified_policy(agent, folder, verbose),
                log_interval=run_args["log_interval"],
                reset_num_timesteps=not is_resumed,
                progress_bar=run_args["progress"],
            )
        certificate = journal.certify(folder, agent, run_args["certify_episodes"])
    finally:
        _write_records(folder, agent)
        env.close()
    if verbose:
        print(f"Saved {folder.checkpoint}")
        print(f"Certificate of the final policy, from fresh episodes: {certificate}")
    return agent


def _write_records(folder: RunFolder, agent: SafeLearner) -> None:
    """Write what the checkpoint holds in forms that people and other programs can read."""
    episodes = agent.episodes
    lines = [json.dumps(record.to_dict()) + "\n" for record in agent.history]
    archive.write_text(folder.path / "decisions.jsonl", "".join(lines))
    archive.write_text(folder.path / "episodes.csv", episodes.to_csv(index=False))
    curve = plots.budget_curve(episodes, folder.args["env"])
    plots.save(curve, folder.path / "learning_curve.png")
