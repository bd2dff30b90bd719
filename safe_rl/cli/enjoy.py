"""`safe-rl enjoy`."""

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
from safe_rl.cli import arguments
from safe_rl.cli.models import EnvFactory
from safe_rl.cli.runs import RunFolder, env_factory, numbered
from safe_rl.data.collect.drivers import Baselines, Driver, Pool
from safe_rl.env_checks.wrappers import is_vec_env
from safe_rl.policies import Policy, load_policy


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    arguments.add_zoo_compatibility(parser)
    arguments.add_env(parser, "CartPole-v1")
    add = parser.add_argument
    add("-f", "--folder", type=Path, default="logs")
    add("--exp-id", type=int, default=0, help="the run's number; 0 is the latest")
    add("-n", "--n-timesteps", type=int, default=1000)
    add("--seed", type=int, default=0)
    add("--no-render", action="store_true")
    add("--load-best", action="store_true", help="the best agent of --eval-freq")
    add("--load-checkpoint", type=int, metavar="STEPS", help="a copy made by --save-freq")
    add("--load-last-checkpoint", action="store_true", help="the last copy made by --save-freq")
    add("--stochastic", action="store_true", help="the default")
    add(
        "--deterministic",
        action="store_true",
        help="ignored: only the sampling policy is certified",
    )


def run(args: argparse.Namespace) -> int:
    """Run the agent, and print each episode's undiscounted return."""
    runs = numbered(args.folder / args.algo, args.env)
    number = args.exp_id or max(runs, default=1)
    if number not in runs:
        raise ValueError(
            f"{args.folder / args.algo} has no run {number} of {args.env}; train one, or check -f"
        )
    folder = RunFolder.open(runs[number])
    arguments.import_packages(folder.args["gym_packages"] + args.gym_packages)
    arguments.set_threads(args.num_threads)
    policy = load_policy(_model(folder, args))
    factory = dataclasses.replace(env_factory(folder.args, folder.config), under=policy.env_recipe)
    with contextlib.closing(_env(factory, args)) as env:
        policy.check_spaces(env.observation_space, env.action_space)
        returns = _play(Baselines(env) if is_vec_env(env) else Pool([env]), policy, args)
    if returns:
        print(f"Mean reward: {np.mean(returns):.2f} +/- {np.std(returns):.2f} (n={len(returns)})")
    else:
        print(f"No episode ended within {args.n_timesteps} steps; raise -n.")
    return 0


def _play(driver: Driver, policy: Policy, args: argparse.Namespace) -> list[float]:
    """The returns of the episodes that end within the steps asked for."""
    rng = np.random.default_rng(_random.derive(args.seed, "actions"))
    observations = driver.reset(_random.derive(args.seed, "env"))
    returns, total, state = [], 0.0, None
    for _step in trange(_checks.count("-n", args.n_timesteps), disable=not args.progress):
        masks = driver.masks() if policy.needs_masks else None
        actions, state = policy.predict(
            observations, state, None, args.deterministic, masks, rng=rng
        )
        observations, rewards, _, _, ended = driver.step(actions, np.arange(1))
        total += float(rewards[0])
        if ended[0]:
            returns.append(total)
            if args.verbose:
                print(f"Episode reward: {total:.2f}")
            total, state = 0.0, None
    return returns


def _env(factory: EnvFactory, args: argparse.Namespace) -> Any:
    """The env in a window if it can be, and else without one."""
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


def _model(folder: RunFolder, args: argparse.Namespace) -> Path:
    if args.load_best:
        return folder.path / "best_model.zip"
    steps = args.load_checkpoint
    if args.load_last_checkpoint:
        copies = folder.path.glob("rl_model_*_steps.zip")
        steps = max((int(path.stem.split("_")[2]) for path in copies), default=None)
        if steps is None:
            raise ValueError(f"{folder.path} has no copies made by --save-freq; leave the flag out")
    return folder.checkpoint if steps is None else folder.path / f"rl_model_{steps}_steps.zip"
