"""`safe-rl status` shows which policy a deployment runs, since when and on what evidence."""

import argparse
import json

from safe_rl.agents.deployment import opening, status
from safe_rl.agents.deployment.store import Store
from safe_rl.cli import arguments


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    arguments.add_record(parser)
    parser.add_argument("--json", action="store_true", help="print the status as JSON")


def run(args: argparse.Namespace) -> int:
    """Print the status, and change nothing."""
    store = opening.inspect_store(arguments.record_from(args))
    print_status(store, as_json=args.json)
    return 0


def print_status(store: Store, *, as_json: bool) -> None:
    """Print the status of the deployment in `store`, in words or as JSON."""
    summary = status.of(store)
    print(json.dumps(summary, indent=2) if as_json else status.in_words(summary))
