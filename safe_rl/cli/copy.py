"""`safe-rl copy` copies a record, from a file to PostgreSQL or the other way."""

import argparse

from safe_rl.agents.deployment.copying import copy_record
from safe_rl.storage import archive
from safe_rl.storage.database import location


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    parser.add_argument("source", help="a record's file or URL; stop whatever writes to it first")
    parser.add_argument("target", help="a new file, or the URL of a schema that holds no record")


def run(args: argparse.Namespace) -> int:
    """Copy the record, and leave the source as it is."""
    source = archive.existing_location(args.source)
    target = location(args.target)
    copy_record(source, target)
    args.committed_code = 0
    print(f"Copied {source} to {target}. Use only one of them from now on: each spends its own δ.")
    return 0
