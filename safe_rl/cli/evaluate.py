"""`safe-rl evaluate`."""

import argparse

from safe_rl.cli import judge, logs, models
from safe_rl.gate import Rung, SafetyGate

_MIX = "A candidate that stays closer to that one, such as a mixture of the two, needs less."


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    candidate = parser.add_mutually_exclusive_group(required=True)
    candidate.add_argument("--policy", help="the candidate: a saved policy, SB3 zip or rl-zoo run")
    candidate.add_argument("--column", help="or the log's column of the candidate's probabilities")
    judge.configure(parser)


def run(args: argparse.Namespace) -> int:
    """Test a candidate on a log."""

    def prepare(gate: SafetyGate) -> judge.Test:
        candidate = args.column if args.policy is None else models.load(args.policy, args)
        rung, data = Rung(candidate, if_uncovered=_MIX), logs.read(args, may_stream=True)
        return lambda: gate.examine([rung], data, n_jobs=args.n_jobs)

    return judge.decide(args, prepare, {"Candidate": args.policy or f"the column {args.column}"})
