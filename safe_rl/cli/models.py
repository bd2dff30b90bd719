"""The policies and the env that a command's flags name."""

import argparse
import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safe_rl.cli import arguments
from safe_rl.env_checks import recipes
from safe_rl.policies import Policy
from safe_rl.policies.sb3 import as_policy, from_sb3, zoo
from safe_rl.storage import archive


def add_sb3(parser: argparse.ArgumentParser) -> None:
    """How to run SB3 models."""
    add = parser.add_argument
    add("--deterministic", action="store_true", help="run SB3 models by their likeliest action")
    add("--epsilon", type=float, help="run SB3 models ε-greedily (DQN needs it)")
    add("--noise", type=float, help="add Gaussian action noise (TD3, DDPG need it)")
    add(
        "--vec-normalize",
        metavar="PKL",
        help="an SB3 zip's statistics (default: those beside it), or none for raw observations",
    )


def load(path: str, args: argparse.Namespace, vec_normalize: Path | str | None = None) -> Policy:
    """A policy from a file or run folder of ours, of SB3 or of rl-zoo.

    `vec_normalize` is this model's own flag, and goes before `--vec-normalize`.
    """
    statistics = vec_normalize or args.vec_normalize
    if archive.kind(zoo.locate(path)[0]):
        if statistics:
            warnings.warn(f"{path} is a saved policy, and keeps its own statistics", stacklevel=1)
        policy = as_policy(path)
        if args.deterministic and not policy.deterministic:
            warnings.warn(f"{path} is a saved policy, and goes on sampling", stacklevel=1)
        return policy
    raw = statistics and str(statistics).lower() == "none"
    return from_sb3(
        path,
        vec_normalize=False if raw else statistics,
        deterministic=args.deterministic or None,
        epsilon=args.epsilon,
        noise=args.noise,
    )


@dataclass(frozen=True)
class EnvFactory:
    """Makes an env in any process, after importing the packages that register it.

    Attributes:
        recipe: The env's id, arguments and wrappers.
        under: A policy's recipe, whose wrappers are added where the env lacks them.
    """

    recipe: recipes.Recipe
    packages: list[str]
    under: recipes.Recipe | None = None
    folder: str = field(default_factory=os.getcwd)

    def __call__(self, **kwargs: Any) -> Any:
        arguments.import_packages(self.packages + self.recipe["id"].split(":")[:-1], self.folder)
        env = recipes.make(self.recipe | {"kwargs": self.recipe["kwargs"] | kwargs})
        return recipes.wrap(env, self.under)


def recipe_of(*policies: Policy | None) -> recipes.Recipe | None:
    """That of the first policy which has one."""
    return next((policy.env_recipe for policy in policies if policy and policy.env_recipe), None)


def env_for(args: argparse.Namespace, recipe: recipes.Recipe | None) -> EnvFactory:
    """The env of `--env`, or else of a zoo run, under that run's wrappers."""
    own = recipe or recipes.of(args.env, {})
    env_id, kwargs = args.env or own["id"], own["kwargs"] | (args.env_kwargs or {})
    if not env_id:
        raise ValueError("only an rl-zoo run names its own env; pass --env")
    if env_id.rpartition(":")[2] != own["id"].rpartition(":")[2]:  # it may have the wrappers
        return EnvFactory(recipes.of(env_id, {"env_kwargs": kwargs}), args.gym_packages, recipe)
    return EnvFactory(own | {"id": env_id, "kwargs": kwargs}, args.gym_packages)
