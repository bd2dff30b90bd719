"""`safe-rl evaluate`."""

import argparse
import functools

from safe_rl.cli import judge, logs, models
from safe_rl.gate import Rung, SafetyGate

_MIX = "A candidate that stays closer to that one, such as a mixture of the two, needs less."


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    candidate = parser.add_mutually_exclusive_group(required=True)
    add = functools.partial(candidate.add_argument, action="append")
    add("--policy", help="the candidate: a saved policy, SB3 zip or rl-zoo run; repeat to choose")
    add("--column", help="or the log's column of the candidate's probabilities; repeat to choose")
    parser.add_argument(
        "--candidate-id", metavar="NAME", help="the policy behind --column, for counting its tries"
    )
    judge.configure(parser)


def run(args: argparse.Namespace) -> int:
    """Test a candidate on a log, or choose among several with one δ."""
    if args.candidate_id is not None and args.policy:
        raise ValueError("--candidate-id goes with --column; a policy has its fingerprint")

    def prepare(gate: SafetyGate) -> judge.Test:
        candidates = args.column or [models.load(path, args) for path in args.policy]
        data = logs.read(args, candidates, may_stream=True)
        rungs = [Rung(candidate, if_uncovered=_MIX) for candidate in candidates]
        return lambda: gate.examine(
            rungs, data, n_jobs=args.n_jobs, select=True, candidate_id=args.candidate_id
        )

    names = args.policy or [f"the column {name}" for name in args.column]
    several = {f"Candidate {number}": name for number, name in enumerate(names, 1)}
    return judge.decide(args, prepare, several if len(names) > 1 else {"Candidate": names[0]})
