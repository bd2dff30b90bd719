"""`safe-rl rollback` puts a deployment back on the policy that ran before."""

import argparse
import warnings
from pathlib import Path

from safe_rl.agents.deployment import opening, rollbacks, status
from safe_rl.agents.deployment.live.service import traffic_of
from safe_rl.cli import arguments, outputs
from safe_rl.cli.status import print_status


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    arguments.add_record(parser)
    target = parser.add_mutually_exclusive_group()
    target.add_argument(
        "--leave",
        metavar="FINGERPRINT",
        help="roll back only if this policy still runs, which makes the command safe to repeat",
    )
    target.add_argument(
        "--trial", action="store_true", help="only withdraw the candidate of a staged rollout"
    )
    add = parser.add_argument
    add("-o", "--output", type=Path, help="also write the policy that then runs")
    add("--json", action="store_true", help="print the status afterwards as JSON")


def run(args: argparse.Namespace) -> int:
    """Go back to the policy that ran before, for every process that serves from the record."""
    path = arguments.record_from(args)
    outputs.check_paths(outputs=[args.output], record=path, inputs=[])
    store = opening.open_store(path)
    # The policy to leave is fixed now. Another process may replace it while this one waits for
    # the record's lock, and its replacement must not be rolled back by mistake.
    trial = store.current.trial if args.trial else None
    if args.trial and trial is None:
        raise ValueError("no staged rollout is running; leave --trial out")
    if trial is not None:
        leave = store.candidate_fingerprint(trial)
    elif args.leave is not None:
        leave = args.leave
    else:
        leave = store.fingerprint

    with outputs.Drafts() as drafts:
        with store.record.transaction():
            if trial is None:
                was_running = rollbacks.roll_back(store, leave)
            else:
                was_running = rollbacks.withdraw(store, trial)
            if args.output:
                store.save_running_policy(drafts.path_for(args.output))
        args.committed_code = 0

    if not was_running:
        warnings.warn(f"{leave} no longer runs, so what runs now goes on", stacklevel=1)
    print_status(status.of(store, traffic_of(store)), as_json=args.json)
    return 0
