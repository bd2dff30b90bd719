"""`safe-rl rollback`."""

import argparse
import json
from pathlib import Path

from safe_rl.agents import status
from safe_rl.agents.deployment import for_operators
from safe_rl.cli import arguments, verdict


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    arguments.add_record(parser)
    add = parser.add_argument
    add("--trial", action="store_true", help="only withdraw the candidate of a staged rollout")
    add("-o", "--output", type=Path, help="also write the policy that then runs")
    add("--json", action="store_true", help="print the status afterwards as JSON")


def run(args: argparse.Namespace) -> int:
    """Go back to the policy that ran before, for every process that serves from the record."""
    path = arguments.record_from(args)
    verdict.check_outputs([args.output], path, [])
    live = for_operators(path, writing=True)
    with verdict.Drafts() as drafts, live._record.transaction():
        trial = live.trial
        if trial and not args.trial:
            raise ValueError("a staged rollout is running; withdraw its candidate with --trial")
        if args.trial and not trial:
            raise ValueError("no staged rollout is running; leave --trial out")
        if trial:
            trial.cancel()
        key = live._state.stack[-1] if trial else live._step_back("")
        if args.output:
            live._record.write_policy(key, drafts.path_for(args.output))
    found = live.status()
    print(json.dumps(found, indent=2) if args.json else status.in_words(found))
    return 0
