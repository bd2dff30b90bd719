"""What `evaluate` and `improve` share: a log going in, and a decision and a report coming out."""

import argparse
from collections.abc import Callable
from pathlib import Path

from safe_rl import _parallel
from safe_rl.cli import arguments, logs, models, verdict
from safe_rl.evaluation.evidence import Evidence
from safe_rl.gate import Decision, SafetyGate

Test = Callable[[], tuple[Decision, Evidence]]


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the flags that describe a log, the test and the outputs."""
    logs.configure(parser)
    verdict.add_gate(parser, default="incumbent")
    models.add_sb3(parser)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--report", type=Path, metavar="HTML", help="write a page for sign-off")
    parser.add_argument(
        "--record", type=Path, help="a file that remembers tested episodes across calls"
    )
    arguments.add_parallel(parser)


def decide(
    args: argparse.Namespace,
    prepare: Callable[[SafetyGate], Test],
    inputs: dict[str, str],
    output: Path | None = None,
) -> int:
    """Report on a test at the gate that the flags describe.

    Args:
        prepare: Reads the log and does any search, and returns the test itself. Only that keeps
            other processes out of the record.
    """
    policies = args.policy if isinstance(args.policy, list) else [args.policy]
    verdict.check_outputs([output, args.report], args.record, [args.log, *policies])
    policy, report, record = map(arguments.anchored, (output, args.report, args.record))
    gate = SafetyGate(**verdict.gate_options(args), seed=args.seed, record=record)
    with _parallel.cluster(args.scheduler), verdict.Drafts() as drafts:
        test = prepare(gate)
        inputs = {"Log": str(args.log), **inputs, "Record": str(args.record or verdict.NO_RECORD)}
        with gate._budget.transaction():
            decision, evidence = test()
            drafts.add_policy(decision, policy)
            drafts.add_report(decision, evidence, inputs, report)
        if record is not None:
            args.committed_code = 0 if decision else 1
    return verdict.announce(decision, args, output)
