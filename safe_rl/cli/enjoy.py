"""`safe-rl enjoy` runs an agent that `safe-rl train` saved."""

import argparse
import contextlib
import dataclasses
import importlib.util
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import trange

from safe_rl import _checks, _random
from safe_rl.cli import environments, runs
from safe_rl.cli.runs import RunFolder
from safe_rl.data.collect.drivers import Driver, driver_for
from safe_rl.policies import Policy, load_policy


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    runs.add_zoo_flags(parser)
    add = parser.add_argument
    add("-f", "--folder", type=Path, default="logs", help="the folder of runs (default: logs)")
    add("--exp-id", type=int, default=0, help="the run's number (default: 0, for the latest)")
    add("-n", "--n-timesteps", type=int, default=1000, help="steps to run (default: %(default)s)")
    add("--seed", type=int, default=0, help="the random seed (default: 0)")
    add("--no-render", action="store_true", help="do not show the env in a window")
    add("--load-best", action="store_true", help="run the best agent that --eval-freq found")
    add("--load-checkpoint", type=int, metavar="STEPS", help="run a copy made by --save-freq")
    add("--load-last-checkpoint", action="store_true", help="run the last copy made by --save-freq")
    add("--stochastic", action="store_true", help="ignored: a policy acts as it was certified")
    add(
        "--deterministic",
        action="store_true",
        help="ignored: a policy acts as it was certified",
    )


def run(args: argparse.Namespace) -> int:
    """Run the agent, and print each episode's undiscounted return."""
    folder = _find_run(args)
    environments.import_packages(folder.args["gym_packages"] + args.gym_packages)
    runs.set_torch_threads(args.num_threads)
    policy = load_policy(_model_file(folder, args))
    factory = runs.env_factory(folder.args, folder.config)
    factory = dataclasses.replace(factory, policy_recipe=policy.env_recipe)
    with contextlib.closing(_make_env(factory, args)) as env:
        policy.check_spaces(env.observation_space, env.action_space)
        returns = _play(driver_for(env), policy, args)
    if returns:
        print(f"Mean reward: {np.mean(returns):.2f} +/- {np.std(returns):.2f} (n={len(returns)})")
    else:
        print(f"No episode ended within {args.n_timesteps} steps; raise -n.")
    return 0


def _find_run(args: argparse.Namespace) -> RunFolder:
    parent = args.folder / args.algo
    paths = runs.runs_by_number(parent, args.env)
    number = args.exp_id or max(paths, default=1)
    if number not in paths:
        raise ValueError(f"{parent} has no run {number} of {args.env}; train one, or check -f")
    return RunFolder.open(paths[number])


def _model_file(folder: RunFolder, args: argparse.Namespace) -> Path:
    """Return the file that the `--load-*` flags choose, by default the run's own checkpoint."""
    if args.load_best:
        return folder.path / "best_model.zip"
    steps = args.load_checkpoint
    if args.load_last_checkpoint:
        copies = folder.path.glob("rl_model_*_steps.zip")
        steps = max((int(path.stem.split("_")[2]) for path in copies), default=None)
        if steps is None:
            raise ValueError(f"{folder.path} has no copies made by --save-freq; leave the flag out")
    if steps is None:
        return folder.checkpoint
    return folder.path / f"rl_model_{steps}_steps.zip"


def _make_env(factory: environments.EnvFactory, args: argparse.Namespace) -> Any:
    """Return the env with a window open. If that fails, warn and return the env without one."""
    kwargs = args.env_kwargs or {}
    env = factory(**kwargs)
    if args.no_render or "render_mode" in kwargs:
        return env
    if not {"human", "rgb_array"} & set(env.metadata.get("render_modes", ())):
        cause = f"{args.env} has no human or rgb_array mode"
    elif importlib.util.find_spec("pygame") is None:
        cause = "it needs pygame; run pip install pygame-ce"
    else:
        env.close()
        try:
            env = factory(**kwargs, render_mode="human")
            env.reset()  # most envs open their window here
            return env
        except Exception as error:  # each viewer has errors of its own
            cause = f"{args.env} fails with render_mode='human' ({error.__cause__ or error})"
            env = factory(**kwargs)
    warnings.warn(f"not rendering, since {cause}", stacklevel=1)
    return env


def _play(driver: Driver, policy: Policy, args: argparse.Namespace) -> list[float]:
    """Run the policy for `-n` steps, and return the returns of the episodes that ended."""
    rng = np.random.default_rng(_random.derive(args.seed, "actions"))
    observations = driver.reset(_random.derive(args.seed, "env"))
    only_env = np.arange(1)
    returns = []
    episode_return = 0.0
    state = None
    for _step in trange(_checks.count("-n", args.n_timesteps), disable=not args.progress):
        masks = driver.masks() if policy.needs_masks else None
        actions, state = policy.predict(
            observations, state, deterministic=args.deterministic, action_masks=masks, rng=rng
        )
        observations, rewards, _, _, ended = driver.step(actions, only_env)
        episode_return += float(rewards[0])
        if ended[0]:
            returns.append(episode_return)
            if args.verbose:
                print(f"Episode reward: {episode_return:.2f}")
            episode_return = 0.0
            state = None
    return returns
