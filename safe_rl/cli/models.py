"""Loads the policies that a command's flags name."""

import argparse
import warnings
from pathlib import Path

from safe_rl.policies import Policy
from safe_rl.policies.coercion import as_policy, is_rules_file
from safe_rl.policies.sb3 import from_sb3, zoo
from safe_rl.storage import archive
from safe_rl.storage.database import is_url

SB3_FLAGS = ("deterministic", "epsilon", "noise", "vec_normalize")


def add_sb3(parser: argparse.ArgumentParser) -> None:
    """Add the flags, named in `SB3_FLAGS`, that say how a Stable-Baselines3 model acts."""
    add = parser.add_argument
    add("--deterministic", action="store_true", help="SB3 models take their likeliest action")
    add("--epsilon", type=float, help="SB3 models act ε-greedily with this ε (DQN needs it)")
    add("--noise", type=float, help="add Gaussian noise to the actions (TD3 and DDPG need it)")
    add(
        "--vec-normalize",
        metavar="PKL",
        help="the VecNormalize statistics of an SB3 zip (default: the file beside it), "
        "or 'none' if the model takes raw observations",
    )


def load(path: str, args: argparse.Namespace, vec_normalize: Path | str | None = None) -> Policy:
    """Load a policy from a file or a run folder that this package, SB3 or rl-zoo wrote.

    Args:
        path: The file or folder.
        args: The parsed flags, with those of `add_sb3`.
        vec_normalize: Statistics for this one model, which override `--vec-normalize`.
    """
    statistics = vec_normalize or args.vec_normalize
    is_our_format = is_url(path) or is_rules_file(path) or bool(archive.kind(zoo.locate(path)[0]))
    if is_our_format:
        if statistics:
            warnings.warn(f"{path} is a saved policy, and keeps its own statistics", stacklevel=1)
        policy = as_policy(path)
        if args.deterministic and not policy.deterministic:
            warnings.warn(f"{path} is a saved policy, and goes on sampling", stacklevel=1)
        return policy
    takes_raw_observations = statistics and str(statistics).lower() == "none"
    return from_sb3(
        path,
        vec_normalize=False if takes_raw_observations else statistics,
        deterministic=args.deterministic or None,
        epsilon=args.epsilon,
        noise=args.noise,
    )
