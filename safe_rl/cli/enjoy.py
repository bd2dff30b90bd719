"""`safe-rl enjoy`."""

import argparse
import importlib.util
import warnings
from pathlib import Path

import numpy as np
from tqdm.auto import trange

from safe_rl import _checks, _random
from safe_rl.cli import arguments
from safe_rl.cli.runs import RunFolder, env_factory, numbered
from safe_rl.environment import recipes
from safe_rl.policies import load_policy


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
    policy, kwargs = load_policy(_model(folder, args)), args.env_kwargs or {}
    if not args.no_render and importlib.util.find_spec("pygame") is None:
        warnings.warn("not rendering, which needs pygame; run pip install pygame-ce", stacklevel=1)
    elif not args.no_render:
        kwargs = {"render_mode": "human"} | kwargs
    rng, returns, total, state = (
        np.random.default_rng(_random.derive(args.seed, "actions")),
        [],
        0.0,
        None,
    )
    with recipes.wrap(
        env_factory(folder.args, folder.config, **kwargs)(), policy.env_recipe
    ) as env:
        policy.check_spaces(env.observation_space, env.action_space)
        observation, _ = env.reset(seed=_random.derive(args.seed, "env"))
        for _step in trange(_checks.count("-n", args.n_timesteps), disable=not args.progress):
            masks = env.get_wrapper_attr("action_masks")() if policy.needs_masks else None
            action, state = policy.predict(
                observation, state, None, args.deterministic, masks, rng=rng
            )
            observation, reward, terminated, truncated, _ = env.step(action[()])
            total += float(reward)
            if terminated or truncated:
                returns.append(total)
                if args.verbose:
                    print(f"Episode reward: {total:.2f}")
                (observation, _), total, state = env.reset(), 0.0, None
    if returns:
        print(f"Mean reward: {np.mean(returns):.2f} +/- {np.std(returns):.2f} (n={len(returns)})")
    else:
        print(f"No episode ended within {args.n_timesteps} steps; raise -n.")
    return 0


def _model(folder: RunFolder, args: argparse.Namespace) -> Path:
    if args.load_best:
        return folder.path / "best_model.zip"
    steps = args.load_checkpoint
    if args.load_last_checkpoint:
        copies = folder.path.glob("rl_model_*_steps.zip")
        steps = max((int(path.stem.split("_")[2]) for path in copies), default=None)
    return folder.checkpoint if steps is None else folder.path / f"rl_model_{steps}_steps.zip"
