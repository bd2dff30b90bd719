"""`safe-rl status` shows which policy a deployment runs, since when and on what evidence."""

import argparse
import json
from pathlib import Path
from typing import Any

from safe_rl.agents.deployment import opening, status
from safe_rl.agents.deployment.live.service import traffic_of
from safe_rl.cli import arguments, outputs


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    arguments.add_record(parser)
    parser.add_argument("--json", action="store_true", help="print the status as JSON")
    parser.add_argument(
        "--report",
        type=Path,
        metavar="HTML",
        help="also write a page with the learning curve, the floor, promotions and alarms",
    )


def run(args: argparse.Namespace) -> int:
    """Print the status, and write any report."""
    record = arguments.record_from(args)
    outputs.check_paths(outputs=[args.report], record=record, inputs=[])
    store = opening.inspect_store(record)
    summary = status.of(store, traffic_of(store))
    if args.report:
        from safe_rl.report.status_page import write_status  # Matplotlib is slow to import

        write_status(args.report, store, summary)
    print_status(summary, as_json=args.json)
    return 0


def print_status(summary: dict[str, Any], *, as_json: bool) -> None:
    """Print a deployment's status, in words or as JSON."""
    print(json.dumps(summary, indent=2) if as_json else status.in_words(summary))
