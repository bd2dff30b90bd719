"""Turning whatever a user passes as a policy into a `Policy`."""

import os
from pathlib import Path

from safe_rl._types import PathLike
from safe_rl.policies.base import Policy, PolicyLike
from safe_rl.policies.rules import RulePolicy
from safe_rl.policies.sb3 import from_sb3, zoo
from safe_rl.policies.storage import load_policy
from safe_rl.storage import archive
from safe_rl.storage.database import Url, is_url


def as_policy(policy: PolicyLike) -> Policy:
    """Return the policy that a policy, an agent, an SB3 model or the path of one stands for."""
    if isinstance(policy, Policy):
        return policy
    running = getattr(policy, "policy", None)
    if isinstance(running, Policy):
        return running
    if isinstance(policy, str | Url) and is_url(policy):
        return load_policy(policy)
    if isinstance(policy, str | os.PathLike):
        return _read(policy)
    if not is_sb3_model(policy):
        raise ValueError(f"got a {type(policy).__name__}; pass a safe_rl Policy or an SB3 model")
    return from_sb3(policy)  # type: ignore[arg-type]


def is_sb3_model(policy: PolicyLike) -> bool:
    """Return whether `policy` is an SB3 model or the path of one, and not one of this package's."""
    if isinstance(policy, str | os.PathLike) and not is_url(policy):
        file, _ = zoo.locate(policy)
        return not (archive.kind(file) or is_rules_file(file))
    return hasattr(policy, "policy_class")


def is_rules_file(path: PathLike) -> bool:
    """Return whether a path is that of rules which were exported as JSON."""
    return Path(path).suffix.lower() == ".json"


def _read(path: PathLike) -> Policy:
    """Return the policy in a file of SB3's or of this package's, or in a run's folder."""
    if is_rules_file(path):
        return RulePolicy.from_json(Path(path).read_text("utf-8-sig"))
    file, run = zoo.locate(path)
    if not archive.kind(file):
        return from_sb3(file)
    policy = load_policy(file)
    # `safe-rl train` keeps the env's arguments and wrappers in the folder, beside the policy.
    if run and not policy.env_recipe and (run.recipe["kwargs"] or run.recipe["env_wrapper"]):
        return policy.with_provenance(env_recipe=run.recipe)
    return policy
