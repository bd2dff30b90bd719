"""`safe-rl train` starts or resumes a training run, and certifies its final policy."""

import argparse
import sys
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from safe_rl import _parallel
from safe_rl.agents.learning.daedalus import Daedalus
from safe_rl.cli import arguments, environments, models, new_run, runs
from safe_rl.cli.hyperparams import FREE_TO_CHANGE, NOT_GIVEN
from safe_rl.cli.journal import Journal, certify
from safe_rl.cli.runs import RunFolder

_CERTIFY_EPISODES = 100  # the default of `agent.certify`


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    runs.add_zoo_flags(parser)
    add = parser.add_argument
    add("-n", "--n-timesteps", type=float, default=NOT_GIVEN, help="how many steps to train for")
    add("--n-episodes", type=float, default=NOT_GIVEN, help="how many episodes to train for")
    add("--seed", type=int, default=NOT_GIVEN, help="the random seed (default: a new one)")
    add("-f", "--log-folder", default="logs", help="the folder of runs (default: logs)")
    add("-conf", "--conf-file", help="a YAML file of hyperparameters by env id")
    add(
        "-params",
        "--hyperparams",
        nargs="+",
        action=arguments.KeyValues,
        metavar="KEY:VALUE",
        help="hyperparameters that override those of the YAML file",
    )
    add(
        "--rho-minus",
        type=arguments.literal,
        help="the mean return that a new policy must reach: a number, incumbent, initial or best",
    )
    add(
        "--margin",
        type=arguments.literal,
        help="how far below incumbent, initial or best a new policy may be, such as 20 or 5%%",
    )
    add(
        "--loss-budget",
        type=arguments.literal,
        help="how far an SB3 algorithm's episodes may fall short of the floor in all, such as 500 "
        "or 300%% (default: two worst episodes more than there are envs)",
    )
    add(
        "--vec-env",
        default="dummy",
        choices=("dummy", "subproc"),
        help="whether an SB3 algorithm's envs run in this process or in subprocesses",
    )
    add("--delta", type=float, help="the chance of a false pass (default: 0.05)")
    arguments.add_constraints(add)
    add("-i", "--trained-agent", help="a saved agent to train further, or a policy to start from")
    add("--resume", type=Path, metavar="RUN", help="finish an interrupted run, with its settings")
    add("-tb", "--tensorboard-log", help="a folder for TensorBoard's logs")
    add("--log-interval", type=int, default=1, help="iterations between TensorBoard records")
    add("--eval-freq", type=int, default=NOT_GIVEN, help="steps between runs of SB3's EvalCallback")
    add("--eval-episodes", type=int, default=5, help="episodes in each of those runs (default: 5)")
    add("--save-freq", type=int, default=NOT_GIVEN, help="steps between extra copies of the agent")
    add(
        "--certify-episodes",
        type=int,
        default=_CERTIFY_EPISODES,
        help="fresh episodes for the bound on the final policy (default: %(default)s)",
    )
    arguments.add_probe(parser)
    arguments.add_parallel(parser)
    add("-uuid", "--uuid", action="store_true", help="add a unique suffix to the run folder")
    models.add_sb3(parser)
    arguments.add_spec(parser)


def run(args: argparse.Namespace) -> int:
    """Start or resume a run, and train to its end.

    A new run is first written to its folder and then loaded from there, so both take one path.
    """
    folder = _open_to_resume(args) if args.resume else new_run.create(args)
    try:
        with FileLock(folder.path / ".lock", timeout=0), _parallel.cluster(args.scheduler):
            agent = _train(folder, args)
    except Timeout as error:
        raise ValueError(
            f"{folder.path} is being trained by another process; stop that first"
        ) from error
    if agent.within_limits:
        return 0
    print("The last policy is not shown to meet every limit; do not deploy it.", file=sys.stderr)
    return 1


def _open_to_resume(args: argparse.Namespace) -> RunFolder:
    """Return the folder of `--resume`. Raise if a flag contradicts the run's own settings."""
    folder = RunFolder.open(args.resume)
    for name in args.typed:
        if name in (*FREE_TO_CHANGE, "resume", "log_folder"):
            continue
        stored = (folder.args.get(name), folder.config.get(name))
        if not any(runs.same_when_stored(getattr(args, name), value) for value in stored):
            raise ValueError(
                f"--resume keeps the run's own settings, so {arguments.flag_name(name)} would be "
                "ignored; leave it out, or start a new run from this one with -i"
            )
    return folder


def _train(folder: RunFolder, args: argparse.Namespace) -> runs.Agent:
    """Train the folder's agent to the end of its run, certify it, and return it."""
    typed = {name: getattr(args, name) for name in args.typed if name in FREE_TO_CHANGE}
    run_args = folder.args | typed
    environments.import_packages(run_args["gym_packages"])
    runs.set_torch_threads(run_args["num_threads"])
    for half_written in folder.path.rglob(".*.tmp"):  # left behind by a kill
        half_written.unlink()
    if run_args.get("algo") in runs.SB3_ALGORITHMS:
        from safe_rl.cli import learner_runs  # it imports PyTorch, which is slow

        return learner_runs.train(folder, run_args, is_resumed=bool(args.resume))
    return _train_own_agent(folder, args, typed)


def _train_own_agent(
    folder: RunFolder, args: argparse.Namespace, typed: dict[str, Any]
) -> Daedalus:
    """Train a `Daedalus` or a `SafePPO`. `typed` holds the flags that override the run's own."""
    from safe_rl.report import plots  # Matplotlib is slow to import

    env = runs.env_factory(folder.args, folder.config)
    run_args = folder.args | typed
    config = folder.config | typed
    verbose = config.get("verbose", 1)
    tensorboard_log = folder.config.get("tensorboard_log")
    if run_args["tensorboard_log"]:
        tensorboard_log = Path(run_args["tensorboard_log"], runs.folder_name(run_args["env"]))
    agent = Daedalus.load(
        folder.checkpoint,
        env,
        probe=config.get("probe"),
        device=config.get("device", run_args["device"]),
        n_jobs=args.n_jobs or folder.config.get("n_jobs"),
        verbose=verbose,
        tensorboard_log=tensorboard_log,
    )
    if verbose:
        print(f"Training in {folder.path}, from episode {agent.num_episodes:,}", flush=True)

    journal = Journal(folder, agent)
    journal.catch_up()
    agent.monitor.listeners.append(journal.record)
    done = runs.progress_of(agent)
    remaining = {key: max(total - done[key], 0) for key, total in run_args["until"].items()}
    callbacks = None
    if folder.args["save_freq"] > 0 or folder.args["eval_freq"] > 0:
        from safe_rl.cli.callbacks import on_agent  # it imports PyTorch, which is slow

        callbacks = on_agent(agent, folder, verbose)
    try:
        agent.learn(
            total_timesteps=remaining.get("n_timesteps"),
            total_episodes=remaining.get("n_episodes"),
            callback=callbacks,
            log_interval=run_args["log_interval"],
            reset_num_timesteps=not args.resume,
            progress_bar=args.progress,
        )
    finally:  # after an error too, since the agent has kept the episodes that had finished
        journal.save_checkpoint()

    # Run folders from the first release do not have this flag.
    certificate = certify(folder, agent, run_args.get("certify_episodes", _CERTIFY_EPISODES))
    if agent.history:
        curve = plots.learning_curve(agent.history, run_args["env"])
        plots.save(curve, folder.path / "learning_curve.png")
    if verbose:
        print(f"Saved {folder.checkpoint}")
        print(f"Certificate of the final policy, from fresh episodes: {certificate}")
    return agent
