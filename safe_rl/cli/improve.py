"""`safe-rl improve` searches logged episodes for a better policy, and tests it."""

import argparse
from pathlib import Path

from safe_rl.cli import arguments, logs, models, offline
from safe_rl.gate import SafetyGate
from safe_rl.improvement import find
from safe_rl.search import SEARCHES, imitation


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    add = parser.add_argument
    add(
        "--policy",
        type=arguments.model_place,
        default="LinearPolicy",
        help="a policy file to start from, or a class to fit to the logged actions: "
        + ", ".join(imitation.NAMED),
    )
    add("--search", default="gradient", choices=SEARCHES, help="how to search (default: gradient)")
    add(
        "--train-fraction",
        type=float,
        help="the share of the log to search on; the rest is kept for the test",
    )
    add(
        "-o",
        "--output",
        type=Path,
        default=Path("certified_policy.zip"),
        help="where to write the policy if it passes (default: %(default)s)",
    )
    offline.add_flags(parser)


def run(args: argparse.Namespace) -> int:
    """Search part of a log for a better policy, and test that policy on the rest."""

    def prepare(gate: SafetyGate) -> offline.PreparedTest:
        start = args.policy if args.policy in imitation.NAMED else models.load(args.policy, args)
        data = logs.read(args, [start], may_stream=False)
        search = SEARCHES[args.search]
        candidates = find(
            search,
            start,
            data,
            gate,
            seed=args.seed,
            train_fraction=args.train_fraction,
            n_jobs=args.n_jobs,
        )
        return lambda: candidates.test(gate)

    description = f"found by a {args.search} search from {args.policy}"
    return offline.run_test(
        args, prepare, candidates={"Candidate": description}, output=args.output
    )
