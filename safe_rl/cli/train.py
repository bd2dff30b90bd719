"""`safe-rl train`."""

import argparse
import dataclasses
import math
import sys
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from safe_rl import _checks, _parallel, _random
from safe_rl.agents.learning.daedalus import Daedalus, Daedalus2
from safe_rl.agents.learning.safe_ppo import SafePPO
from safe_rl.cli import arguments, hyperparams, models
from safe_rl.cli.collect import add_probe
from safe_rl.cli.journal import Journal
from safe_rl.cli.runs import RunFolder, env_factory, folder_name
from safe_rl.data.returns import AUTO, ReturnSpec
from safe_rl.env_checks.wrappers import is_vec_env
from safe_rl.policies.sb3 import zoo
from safe_rl.search.ppo.settings import DEFAULTS as PPO_ARGUMENTS
from safe_rl.search.ppo.settings import storable
from safe_rl.storage import archive

Values = dict[str, Any]

_ALGORITHMS = {"daedalus": Daedalus, "daedalus2": Daedalus2, "safeppo": SafePPO}
_SB3_FLAGS = ("deterministic", "epsilon", "noise", "vec_normalize")
# What changes no episode and no policy, and so may differ when an agent goes on.
_FREE = (
    "verbose",
    "progress",
    "n_jobs",
    "scheduler",
    "device",
    "num_threads",
    "tensorboard_log",
    "probe",
)
_CERTIFY_EPISODES = 100  # as in `agent.certify`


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
    add("--rho-minus", type=arguments.literal, help="a return, incumbent, initial or best")
    add("--margin", type=arguments.literal, help="the loss that is tolerated, such as 20 or 5%%")
    add("--delta", type=float, help="the chance of a false pass (default: 0.05)")
    arguments.add_constraints(add)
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
    add(
        "--certify-episodes",
        type=int,
        default=_CERTIFY_EPISODES,
        help=f"fresh episodes for the bound on the final policy (default: {_CERTIFY_EPISODES})",
    )
    add_probe(parser)
    arguments.add_parallel(parser)
    add("-uuid", "--uuid", action="store_true", help="add a unique suffix to the run folder")
    models.add_sb3(parser)
    arguments.add_spec(parser)


def run(args: argparse.Namespace) -> int:
    """Start or resume a run, and bring it to its end."""
    folder = _resume(args) if args.resume else _start(args)
    try:
        with FileLock(folder.path / ".lock", timeout=0), _parallel.cluster(args.scheduler):
            agent = _finish(folder, args)
    except Timeout as error:
        raise ValueError(
            f"{folder.path} is being trained by another process; stop that first"
        ) from error
    if not agent.within_limits:
        print(
            "The last policy is not shown to meet every limit; do not deploy it.", file=sys.stderr
        )
    return 0 if agent.within_limits else 1


def _resume(args: argparse.Namespace) -> RunFolder:
    folder = RunFolder.open(args.resume)
    for name in args.typed:
        if name in (*_FREE, "resume", "log_folder"):
            continue
        kept = (folder.args.get(name), folder.config.get(name))
        if not any(_same(getattr(args, name), value) for value in kept):
            raise ValueError(
                f"--resume keeps the run's own settings, so {_flag(name)} would be ignored; "
                "leave it out, or start a new run from this one with -i"
            )
    return folder


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _same(a: Any, b: Any) -> bool:
    """Equal as a run's files would hold them, where a tuple becomes a list."""
    return yaml.safe_load(yaml.safe_dump(a)) == yaml.safe_load(yaml.safe_dump(b))


def _start(args: argparse.Namespace) -> RunFolder:
    parent = arguments.anchored(args.log_folder) / args.algo
    _checks.count("--eval-episodes", args.eval_episodes)
    _checks.count("--certify-episodes", args.certify_episodes, least=2)
    arguments.import_packages(args.gym_packages + args.env.split(":")[:-1])
    config = hyperparams.gather(args)
    settings = vars(args) | {"seed": _random.resolve(None if args.seed == -1 else args.seed)}
    del settings["typed"]
    options = {key: value for key, value in config.items() if key not in hyperparams.RUN_KEYS}
    if options.get("spec", AUTO) != AUTO:
        try:
            options["spec"] = ReturnSpec(**options["spec"])
        except TypeError as error:
            raise ValueError(
                "spec must be auto, or map horizon and reward_range to their values"
            ) from error
    start = args.trained_agent
    saved = start and archive.kind(archive.existing(start)) == "agent"
    if (saved or not start) and (unused := [name for name in _SB3_FLAGS if name in args.typed]):
        raise ValueError(f"{_flag(unused[0])} goes with -i and an SB3 model; leave it out")
    if start and "policy" in (args.hyperparams or {}):
        raise ValueError("-i and -params policy both name the starting policy; leave one out")
    agent = (_saved_agent if saved else _new_agent)(args, settings, config, options)
    done = {"n_episodes": agent.num_episodes, "n_timesteps": agent.num_timesteps}
    settings["until"] = {k: n + _checks.count(k, config[k]) for k, n in done.items() if k in config}
    return RunFolder.create(parent, settings, config, agent)


def _new_agent(
    args: argparse.Namespace, settings: Values, config: Values, options: Values
) -> Daedalus:
    policy = options.pop("policy", "MlpPolicy" if args.algo == "safeppo" else "baseline")
    if args.trained_agent:
        config["policy"], policy = args.trained_agent, models.load(args.trained_agent, args)
        if policy.env_recipe and policy.env_recipe["id"] == args.env:
            config["env_kwargs"] = policy.env_recipe["kwargs"] | config["env_kwargs"]
    env = env_factory(settings, config)
    options |= {"device": args.device} if "device" in args.typed else {}
    return _ALGORITHMS[args.algo](policy, env, seed=settings["seed"], **options)


def _saved_agent(
    args: argparse.Namespace, settings: Values, config: Values, options: Values
) -> Daedalus:
    """It keeps its settings, so any that the user gave must be those."""
    env, (path, run) = env_factory(settings, config), zoo.locate(args.trained_agent)
    remedy = "for a change, pass -i one of its policies"
    if run and not _same(run.recipe | {"id": None}, env.recipe | {"id": None}):
        raise ValueError(
            "a saved agent keeps its env's arguments and wrappers, so give those of its run; "
            + remedy
        )
    agent = Daedalus.load(path, env)
    own = agent.gate.to_state()["settings"] | dataclasses.asdict(agent.settings)
    own |= {"spec": agent.spec, "algo": type(agent).__name__.lower()}
    # The shipped files are defaults for new agents, and a file's starting policy gives way to -i.
    in_file = options.keys() - {"policy", "policy_kwargs"} if args.conf_file else set()
    chosen = (in_file | hyperparams.from_flags(args).keys()) - set(_FREE)
    asked = {key: value for key, value in options.items() if key in chosen}
    asked |= {name: settings[name] for name in ("algo", "seed") if name in args.typed}
    if asked.get("spec") == AUTO:  # that is whatever it has measured, or the env's own
        del asked["spec"]
    own["worst_return"] = agent.spec.worst_return
    if not agent.spec.automatic and asked.get("worst_return", math.inf) <= agent.spec.low:
        del asked["worst_return"]  # its limits already say as much
    if "learner_kwargs" in asked or PPO_ARGUMENTS.keys() & chosen:
        kept = agent.settings.learner_kwargs or {}
        given = storable(options["learner_kwargs"])
        given = {
            key: value for key, value in given.items() if key in chosen or "learner_kwargs" in asked
        }
        asked["learner_kwargs"] = kept | given
    for key, value in asked.items():
        if value != own.get(key):
            raise ValueError(f"a saved agent keeps its {key}, {own.get(key)!r}; {remedy}")
    for key in options.keys() - _FREE:
        del config[key]
    settings["seed"] = agent.settings.seed
    return agent


def _finish(folder: RunFolder, args: argparse.Namespace) -> Daedalus:
    from safe_rl.report import plots

    env = env_factory(folder.args, folder.config)
    settings = folder.args | {name: getattr(args, name) for name in args.typed if name in _FREE}
    verbose = args.verbose if "verbose" in args.typed else folder.config.get("verbose", 1)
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
        probe=args.probe if "probe" in args.typed else folder.config.get("probe"),
        device=args.device
        if "device" in args.typed
        else folder.config.get("device", settings["device"]),
        n_jobs=args.n_jobs or folder.config.get("n_jobs"),
        verbose=verbose,
        tensorboard_log=board or folder.config.get("tensorboard_log"),
    )
    if verbose:
        print(f"Training in {folder.path}, from episode {agent.num_episodes:,}", flush=True)
    journal = Journal(folder, agent)
    journal.catch_up()
    agent.monitor.listeners.append(journal.record)
    done = {"n_episodes": agent.num_episodes, "n_timesteps": agent.num_timesteps}
    left = {key: max(total - done[key], 0) for key, total in settings["until"].items()}
    callbacks = _callbacks(folder, dataclasses.replace(env, under=agent.policy.env_recipe), verbose)
    try:
        agent.learn(
            total_timesteps=left.get("n_timesteps"),
            callback=callbacks or None,
            log_interval=settings["log_interval"],
            reset_num_timesteps=not args.resume,
            progress_bar=args.progress,
            total_episodes=left.get("n_episodes"),
        )
    finally:  # after an error too, since the agent has kept the episodes that had finished
        journal.save_checkpoint()
    certificate = journal.certify(settings.get("certify_episodes", _CERTIFY_EPISODES))
    if agent.history:
        curve = plots.learning_curve(agent.history, settings["env"])
        plots.save(curve, folder.path / "learning_curve.png")
    if verbose:
        print(f"Saved {folder.checkpoint}")
        print(f"Certificate of the final policy, from fresh episodes: {certificate}")
    return agent


def _callbacks(folder: RunFolder, env: models.EnvFactory, verbose: int) -> list[Any]:
    settings = folder.args
    if settings["eval_freq"] <= 0 and settings["save_freq"] <= 0:
        return []
    from stable_baselines3.common.monitor import Monitor

    from safe_rl.cli.evaluations import Copies, Evaluations

    callbacks: list[Any] = []
    if settings["save_freq"] > 0:
        callbacks.append(Copies(settings["save_freq"], str(folder.path)))
    if settings["eval_freq"] > 0:
        made = env()
        evaluations = Evaluations(
            made if is_vec_env(made) else Monitor(made),
            folder.path,
            every=settings["eval_freq"],
            episodes=settings["eval_episodes"],
            verbose=verbose,
        )
        callbacks.append(evaluations)
    return callbacks
