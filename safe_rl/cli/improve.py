"""`safe-rl improve`."""

import argparse
from pathlib import Path

from safe_rl.cli import judge, logs, models
from safe_rl.gate import SafetyGate
from safe_rl.improvement import find
from safe_rl.search import SEARCHES, imitation


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    add = parser.add_argument
    add(
        "--policy",
        default="LinearPolicy",
        help=f"a policy to start from, or a class to fit to the log: {', '.join(imitation.NAMED)}",
    )
    add("--search", default="gradient", choices=SEARCHES)
    add("--train-fraction", type=float, help="the share of the log to search on")
    add("-o", "--output", type=Path, default=Path("certified_policy.zip"), help="written on a pass")
    judge.configure(parser)


def run(args: argparse.Namespace) -> int:
    """Search part of a log for a better policy, and test it on the rest."""

    def prepare(gate: SafetyGate) -> judge.Test:
        start = args.policy if args.policy in imitation.NAMED else models.load(args.policy, args)
        data, search = logs.read(args, [start], may_stream=False), SEARCHES[args.search]
        found = find(search, start, data, gate, args.seed, args.train_fraction, args.n_jobs)
        return lambda: found.test(gate)

    return judge.decide(
        args,
        prepare,
        {"Candidate": f"found by a {args.search} search from {args.policy}"},
        args.output,
    )
