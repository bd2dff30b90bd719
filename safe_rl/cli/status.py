"""`safe-rl status`."""

import argparse
import json

from safe_rl.agents.deployment import status
from safe_rl.agents.deployment.store import Store
from safe_rl.cli import arguments


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    arguments.add_record(parser)
    parser.add_argument("--json", action="store_true", help="print the status as JSON")


def run(args: argparse.Namespace) -> int:
    """Print the status, and change nothing."""
    found = status.of(Store.inspect(arguments.record_from(args)))
    print(json.dumps(found, indent=2) if args.json else status.in_words(found))
    return 0
