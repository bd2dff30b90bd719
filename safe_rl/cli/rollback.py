"""`safe-rl rollback`."""

import argparse
import json
import warnings
from pathlib import Path

from safe_rl.agents.deployment import status
from safe_rl.agents.deployment.store import Store
from safe_rl.cli import arguments, verdict
from safe_rl.gate.record import Entry
from safe_rl.storage import archive


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    arguments.add_record(parser)
    target = parser.add_mutually_exclusive_group()
    target.add_argument(
        "--leave",
        metavar="FINGERPRINT",
        help="the policy to leave, if it still runs (default: the one that runs now)",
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
    verdict.check_outputs([args.output], path, [])
    store = Store.open(path)
    # The command names what it saw, because that may be replaced while it waits for its turn.
    trial = store.current.trial if args.trial else None
    if args.trial and trial is None:
        raise ValueError("no staged rollout is running; leave --trial out")
    if trial is not None:
        leave = store.record.fingerprint(trial["candidate"])
    else:
        leave = store.fingerprint if args.leave is None else args.leave

    with verdict.Drafts() as drafts:
        with store.record.transaction():
            was_running = store.roll_back(leave) if trial is None else _withdraw(store, trial)
            if args.output:
                running = store.record.shelf.stored(store.record.running_key)
                archive.save(drafts.path_for(args.output), "policy", running)
        args.committed_code = 0

    if not was_running:
        warnings.warn(f"{leave} no longer runs, so what runs now goes on", stacklevel=1)
    found = status.of(store)
    print(json.dumps(found, indent=2) if args.json else status.in_words(found))
    return 0


def _withdraw(store: Store, trial: Entry) -> bool:
    """Withdraw a trial's candidate, even one that has just been promoted. Return whether it ran."""
    if store.is_running(trial):
        store.trial_of(trial).cancel()
        return True
    if not store.was_promoted(trial):
        return False
    return store.roll_back(store.record.fingerprint(trial["candidate"]))
