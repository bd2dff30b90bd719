"""Makes the env that a command's flags name.

A *recipe* is an env's id, its keyword arguments and its wrappers. A policy that was loaded from a
run folder carries the recipe of the env that it was trained in.
"""

import argparse
import importlib
import os
import sys
from dataclasses import dataclass, field
from typing import Any

from safe_rl.env_checks import recipes
from safe_rl.policies import Policy


def bare_id(env_id: str) -> str:
    """Return an env's id without the package that may prefix it, as in "package:Env-v0"."""
    return env_id.rpartition(":")[2]


def packages_in(env_id: str) -> list[str]:
    """Return the package that prefixes an env's id, in a list that is empty if there is none."""
    return env_id.split(":")[:-1]


def import_packages(names: list[str], folder: str | None = None) -> None:
    """Import packages that are installed or lie in `folder`, by default the current one."""
    folder = folder or os.getcwd()
    if names and folder not in sys.path:
        sys.path.append(folder)
    for name in names:
        if not name or name.startswith("."):
            raise ValueError(f"cannot import {name!r}; name a module, not a path")
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            raise ValueError(
                f"cannot import {name} ({error}); install it, or run from the folder that holds it"
            ) from error


@dataclass(frozen=True)
class EnvFactory:
    """An `EnvFactory` makes an env when it is called, in this process or in a worker.

    Attributes:
        recipe: The env to make.
        packages: The packages to import first, because they register the env.
        policy_recipe: A policy's recipe, whose wrappers are added where the env lacks them.
        folder: Where to look for packages that are not installed.
    """

    recipe: recipes.Recipe
    packages: list[str]
    policy_recipe: recipes.Recipe | None = None
    folder: str = field(default_factory=os.getcwd)

    def __call__(self, **kwargs: Any) -> Any:
        import_packages(self.packages + packages_in(self.recipe["id"]), self.folder)
        env = recipes.make(self.recipe | {"kwargs": self.recipe["kwargs"] | kwargs})
        return recipes.wrap(env, self.policy_recipe)


def first_recipe(*policies: Policy | None) -> recipes.Recipe | None:
    """Return the recipe of the first policy that has one."""
    return next((policy.env_recipe for policy in policies if policy and policy.env_recipe), None)


def factory_from(args: argparse.Namespace, policy_recipe: recipes.Recipe | None) -> EnvFactory:
    """Return a factory for the env of `--env`, or else for the one that a policy was trained in.

    Either way the env gets the wrappers that the policy was trained under.
    """
    recipe = policy_recipe or recipes.of(args.env, {})
    env_id = args.env or recipe["id"]
    if not env_id:
        raise ValueError("only an rl-zoo run names its own env; pass --env")
    kwargs = recipe["kwargs"] | (args.env_kwargs or {})
    if bare_id(env_id) == bare_id(recipe["id"]):
        return EnvFactory(recipe | {"id": env_id, "kwargs": kwargs}, args.gym_packages)
    # Another env may be registered with the wrappers built in, so add only those that it lacks.
    other_recipe = recipes.of(env_id, {"env_kwargs": kwargs})
    return EnvFactory(other_recipe, args.gym_packages, policy_recipe=policy_recipe)
