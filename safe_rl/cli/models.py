"""The policies and the env that a command's flags name."""

import argparse
import functools
from pathlib import Path
from typing import Any

from safe_rl import _archive
from safe_rl.environment import recipes
from safe_rl.policies import Policy
from safe_rl.policies.sb3 import as_policy, from_sb3


def add_sb3(parser: argparse.ArgumentParser) -> None:
    """How to run deterministic SB3 models."""
    parser.add_argument("--epsilon", type=float, help="run SB3 models ε-greedily (DQN needs it)")
    parser.add_argument("--noise", type=float, help="add Gaussian action noise (TD3, DDPG need it)")


def load(path: str, args: argparse.Namespace, vec_normalize: Path | None = None) -> Policy:
    """A policy from a file or run folder of ours, of SB3 or of rl-recipes."""
    options = {"epsilon": args.epsilon, "noise": args.noise, "vec_normalize": vec_normalize}
    if _archive.kind(_archive.existing(path)) or all(v is None for v in options.values()):
        return as_policy(path)
    return from_sb3(path, **options)


def env_for(args: argparse.Namespace, recipe: recipes.Recipe | None) -> Any:
    """A function that makes the env of `--env`, or else of a zoo run, under that run's wrappers."""
    if not (args.env or recipe):
        raise ValueError("only an rl-zoo run names its own env; pass --env")
    recipe = recipe or {"id": None, "kwargs": {}, "env_wrapper": [], "vec_env_wrapper": []}
    changes = {"id": args.env or recipe["id"], "kwargs": recipe["kwargs"] | (args.env_kwargs or {})}
    return functools.partial(recipes.make, recipe | changes)
