"""`safe-rl improve` searches logged episodes for a better policy, and tests it."""

import argparse
from pathlib import Path

from safe_rl.cli import arguments, logs, models, offline
from safe_rl.gate import SafetyGate
from safe_rl.improvement import NAMED_STARTS, find, search_for
from safe_rl.policies.rules.policy import check_export_path
from safe_rl.search import SEARCHES
from safe_rl.search.one_step import rules


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    add = parser.add_argument
    add(
        "--policy",
        type=arguments.model_place,
        default="LinearPolicy",
        help="a policy file to start from, or a class of policy: " + ", ".join(NAMED_STARTS),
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
    add = parser.add_argument_group(f"with --policy {rules.NAME}").add_argument
    add("--depth", type=int, help="the most questions that the rules ask of a row (default: 2)")
    add("--exploration", type=float, help="the share of rows that get a random action (default: 0)")
    add(
        "--export",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="also write the rules to a .sql or .json file; repeat the flag for both",
    )
    offline.add_flags(parser)


def run(args: argparse.Namespace) -> int:
    """Search part of a log for a better policy, and test that policy on the rest."""
    search = search_for(args.policy, args.search, depth=args.depth, exploration=args.exploration)
    for path in args.export:
        if args.policy != rules.NAME:
            raise ValueError(f"only rules export as SQL or JSON; add --policy {rules.NAME}")
        check_export_path(path)

    def prepare(gate: SafetyGate) -> offline.PreparedTest:
        start = args.policy if args.policy in NAMED_STARTS else models.load(args.policy, args)
        data = logs.read(args, [start, *gate.plan().other_policies], may_stream=False)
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
    if args.policy == rules.NAME:
        description = "the rules below, found by a search"
    return offline.run_test(
        args,
        prepare,
        candidates={"Candidate": description},
        output=args.output,
        exports=args.export,
    )
