"""`safe-rl export` writes a deployment's settled episodes to Parquet, and can remove them."""

import argparse
from pathlib import Path

from safe_rl.agents.deployment import opening
from safe_rl.agents.deployment.live import pruning
from safe_rl.agents.deployment.live.service import required_traffic
from safe_rl.cli import arguments

_SECONDS_A_DAY = 86_400


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    arguments.add_record(parser)
    add = parser.add_argument
    add("-o", "--output", type=Path, required=True, help="the folder for the Parquet files")
    add(
        "--older-than",
        type=float,
        default=0,
        metavar="DAYS",
        help="take only episodes that began at least so many days ago",
    )
    add(
        "--prune",
        action="store_true",
        help="take only episodes that the agent has had, and remove them from the record",
    )


def run(args: argparse.Namespace) -> int:
    """Write the files, and say how many episodes they hold."""
    store = opening.open_store(arguments.record_from(args))
    count = pruning.export(
        store,
        required_traffic(store),
        args.output,
        older_than=args.older_than * _SECONDS_A_DAY,
        prune=args.prune,
    )
    print(f"Wrote {count:,} episodes to {args.output}{', and pruned them' if args.prune else ''}")
    return 0
