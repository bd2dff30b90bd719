"""`safe-rl evaluate` tests a candidate policy on logged episodes."""

import argparse

from safe_rl.cli import arguments, logs, models, offline
from safe_rl.gate import Rung, SafetyGate

# This follows the gate's message that the log covers too little of what the candidate does.
_ADVICE_IF_UNCOVERED = (
    "A candidate that stays closer to that one, such as a mixture of the two, needs less."
)


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    candidate = parser.add_mutually_exclusive_group(required=True)
    candidate.add_argument(
        "--policy",
        type=arguments.model_place,
        action="append",
        help="the candidate: a saved policy, an SB3 zip or an rl-zoo run folder; "
        "repeat the flag to choose among several",
    )
    candidate.add_argument(
        "--column",
        action="append",
        help="the candidate, as the log's column of its action probabilities; "
        "repeat the flag to choose among several",
    )
    parser.add_argument(
        "--candidate-id",
        metavar="NAME",
        help="a name for the policy behind --column, under which the record counts its tries",
    )
    offline.add_flags(parser)


def run(args: argparse.Namespace) -> int:
    """Test a candidate on a log, or choose among several candidates with one δ."""
    if args.candidate_id is not None and args.policy:
        raise ValueError("--candidate-id goes with --column; a policy has its fingerprint")

    def prepare(gate: SafetyGate) -> offline.PreparedTest:
        candidates = args.column or [models.load(path, args) for path in args.policy]
        data = logs.read(args, [*candidates, *gate.plan().other_policies], may_stream=True)
        rungs = [Rung(candidate, if_uncovered=_ADVICE_IF_UNCOVERED) for candidate in candidates]
        return lambda: gate.examine(
            rungs, data, n_jobs=args.n_jobs, select=True, candidate_id=args.candidate_id
        )

    names = args.policy or [f"the column {name}" for name in args.column]
    if len(names) == 1:
        labelled = {"Candidate": names[0]}
    else:
        labelled = {f"Candidate {number}": name for number, name in enumerate(names, 1)}
    return offline.run_test(args, prepare, candidates=labelled)
