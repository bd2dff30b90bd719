"""`safe-rl learn` runs a deployment's agent on the episodes that have settled."""

import argparse
import importlib
import json
from typing import Any

from safe_rl.agents.deployment.safe_deployment import SafeDeployment
from safe_rl.cli import arguments, environments


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    arguments.add_record(parser)
    add = parser.add_argument
    add(
        "--custom-objects",
        metavar="MODULE:NAME",
        help="if the policy holds a function or a class of yours, a dict of those for load_policy",
    )
    add("--json", action="store_true", help="print the decisions as JSON")


def run(args: argparse.Namespace) -> int:
    """Learn, and print each decision. A refusal is ordinary here, so the exit code is still 0."""
    record = arguments.record_from(args)
    custom_objects = _imported(args.custom_objects) if args.custom_objects else None
    live = SafeDeployment.load(record, custom_objects=custom_objects)
    decisions = live.learn()
    args.committed_code = 0
    if args.json:
        print(json.dumps([decision.to_dict() for decision in decisions], indent=2))
    elif decisions:
        print(*decisions, sep="\n")
    else:
        print("Nothing to decide yet; safe-rl status says what waits.")
    return 0


def _imported(reference: str) -> dict[str, Any]:
    """Return the dict that a reference such as "rules:CUSTOM_OBJECTS" names."""
    module, _, name = reference.partition(":")
    environments.import_packages([module])
    found = getattr(importlib.import_module(module), name, None)
    if not isinstance(found, dict):
        raise ValueError(f"{reference} is no dict; name one as MODULE:NAME")
    return found
