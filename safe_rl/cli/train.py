"""`safe-rl train`."""

import argparse
import dataclasses
import inspect
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from safe_rl import _archive, _checks, _parallel, _random, agents
from safe_rl.agents.daedalus import Daedalus, Daedalus2
from safe_rl.cli import arguments
from safe_rl.cli.runs import RunFolder, env_factory, folder_name
from safe_rl.policies.sb3 import zoo
from safe_rl.returns import ReturnSpec

_RUN_KEYS = ("n_episodes", "n_timesteps", "env_kwargs", "env_wrapper")


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    arguments.add_zoo_compatibility(parser)
    arguments.add_env(parser, "CartPole-v1")
    add = parser.add_argument
    add("-n", "--n-timesteps", type=float, default=-1, help="steps to train for")
    add("--n-episodes", type=float, default=-1, help="episodes to train for")
    add("--seed", type=int, default=-1, help="random by default")
    add("-f", "--log-folder", default="logs")
    add("-conf", "--conf-file", help="a YAML file of hyperparameters by env id")
    add("-params", "--hyperparams", nargs="+", action=arguments.KeyValues, metavar="KEY:VALUE")
    add("--rho-minus", type=arguments.literal, help="a return, or 'incumbent'")
    add("--delta", type=float, help="the chance of a false pass (default: 0.05)")
    add("-i", "--trained-agent", help="a saved agent to train further, or a policy to start from")
    add(
        "--resume",
        type=Path,
        metavar="RUN",
        help="finish an interrupted run, with its own settings",
    )
    add("-tb", "--tensorboard-log", help="a folder for TensorBoard")
    add("--log-interval", type=int, default=1, help="iterations between TensorBoard records")
    add("--eval-freq", type=int, default=-1, help="steps between runs of SB3's EvalCallback")
    add("--eval-episodes", type=int, default=5)
    add("--save-freq", type=int, default=-1, help="steps between extra copies of the agent")
    arguments.add_parallel(parser)
    add("-uuid", "--uuid", action="store_true", help="add a unique suffix to the run folder")
    arguments.add_spec(parser)


def run(args: argparse.Namespace) -> int:
    """Start or resume a run, and bring it to its end."""
    folder = RunFolder.open(args.resume) if args.resume else _start(args)
    try:
        with FileLock(folder.path / ".lock", timeout=0), _parallel.cluster(args.scheduler):
            _finish(folder, args)
    except Timeout as error:
        raise ValueError(
            f"{folder.path} is being trained by another process; stop that first"
        ) from error
    return 0


def _hyperparameters(args: argparse.Namespace) -> dict[str, Any]:
    shipped = Path(agents.__file__).with_name("hyperparams")
    files = [shipped / "daedalus.yml", shipped / f"{args.algo}.yml"]
    files = [_archive.existing(args.conf_file)] if args.conf_file else files
    entries = {key: entry for file in files for key, entry in zoo.read_yaml(file).items()}
    entry = entries.get(args.env.rpartition(":")[2], entries.get("default"))
    if not isinstance(entry, dict):
        raise ValueError(f"{files[-1]} has no entry for {args.env}; add one, or one named default")
    config = {key: arguments.literal(value) for key, value in entry.items()}
    lengths = {key: getattr(args, key) for key in _RUN_KEYS[:2] if getattr(args, key) != -1}
    spec = arguments.spec_from(args)
    flags = {
        "rho_minus": args.rho_minus,
        "delta": args.delta,
        "spec": spec and dataclasses.asdict(spec),
    }
    given = (args.hyperparams or {}) | lengths | {k: v for k, v in flags.items() if v is not None}
    if given.keys() & _RUN_KEYS[:2]:
        config = {key: value for key, value in config.items() if key not in _RUN_KEYS[:2]}
    config |= given
    config["env_kwargs"] = (config.get("env_kwargs") or {}) | (args.env_kwargs or {})
    known = [*inspect.signature(Daedalus).parameters, *_RUN_KEYS]
    for key in config:
        _checks.choice("hyperparameter", key, [k for k in known if k not in ("env", "seed")])
    if not config.keys() & _RUN_KEYS[:2]:
        raise ValueError("the run has no length; pass --n-episodes or --n-timesteps")
    return config


def _start(args: argparse.Namespace) -> RunFolder:
    arguments.import_packages(args.gym_packages)
    config = _hyperparameters(args)
    settings = vars(args) | {"seed": _random.resolve(None if args.seed == -1 else args.seed)}
    agent = _agent(args, settings, config)
    done = {"n_episodes": agent.num_episodes, "n_timesteps": agent.num_timesteps}
    settings["until"] = {k: n + _checks.count(k, config[k]) for k, n in done.items() if k in config}
    return RunFolder.create(settings, config, agent)


def _agent(args: argparse.Namespace, settings: dict[str, Any], config: dict[str, Any]) -> Daedalus:
    env = env_factory(settings, config)
    options = {key: value for key, value in config.items() if key not in _RUN_KEYS}
    if args.trained_agent and _archive.kind(_archive.existing(args.trained_agent)) == "agent":
        if args.rho_minus is not None or args.delta is not None or args.hyperparams:
            raise ValueError(
                "a saved agent keeps its settings; to change them, pass -i one of its policies"
            )
        agent = Daedalus.load(args.trained_agent, env)
        for key in options:
            del config[key]
        settings["seed"] = agent.settings.seed
        return agent
    if args.trained_agent:
        options["policy"] = config["policy"] = args.trained_agent
    if "spec" in options:
        try:
            options["spec"] = ReturnSpec(**options["spec"])
        except TypeError as error:
            raise ValueError("spec must map horizon and reward_range to their values") from error
    kind = Daedalus2 if args.algo == "daedalus2" else Daedalus
    return kind(options.pop("policy", "baseline"), env, seed=settings["seed"], **options)


def _finish(folder: RunFolder, args: argparse.Namespace) -> None:
    from safe_rl.report import plots

    settings, env = folder.args, env_factory(folder.args, folder.config)
    arguments.import_packages(settings["gym_packages"])
    arguments.set_threads(settings["num_threads"])
    for leftover in folder.path.rglob(".*.tmp"):
        leftover.unlink()
    board = settings["tensorboard_log"] and Path(
        settings["tensorboard_log"], folder_name(settings["env"])
    )
    agent = Daedalus.load(
        folder.checkpoint,
        env,
        n_jobs=args.n_jobs or folder.config.get("n_jobs"),
        verbose=args.verbose,
        tensorboard_log=board or folder.config.get("tensorboard_log"),
    )
    if args.verbose:
        print(f"Training in {folder.path}, from episode {agent.num_episodes:,}", flush=True)
    folder.record(agent)
    agent.monitor.listeners.append(lambda: folder.record(agent))
    done = {"n_episodes": agent.num_episodes, "n_timesteps": agent.num_timesteps}
    left = {key: max(total - done[key], 0) for key, total in settings["until"].items()}
    agent.learn(
        left.get("n_timesteps"),
        _callbacks(folder, env) or None,
        settings["log_interval"],
        reset_num_timesteps=not args.resume,
        progress_bar=args.progress,
        total_episodes=left.get("n_episodes"),
    )
    curve = folder.path / "learning_curve.png"
    plots.save(plots.learning_curve(agent.history, settings["env"]), curve)
    if args.verbose:
        passes = sum(record.decision.passed for record in agent.history)
        print(f"{passes} of {agent.gate.tests} tests passed; δ spent: {agent.gate.delta_spent:.3g}")
        print(f"Saved {folder.checkpoint} and {curve}")


def _callbacks(folder: RunFolder, env: Any) -> list[Any]:
    settings, path = folder.args, str(folder.path)
    if settings["eval_freq"] <= 0 and settings["save_freq"] <= 0:
        return []
    from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
    from stable_baselines3.common.monitor import Monitor

    callbacks: list[Any] = []
    if settings["save_freq"] > 0:
        callbacks.append(CheckpointCallback(settings["save_freq"], path))
    if settings["eval_freq"] > 0:
        evaluation = EvalCallback(
            Monitor(env()),
            n_eval_episodes=settings["eval_episodes"],
            eval_freq=settings["eval_freq"],
            log_path=path,
            best_model_save_path=path,
            deterministic=False,
            verbose=settings["verbose"],
        )
        callbacks.append(evaluation)
    return callbacks
