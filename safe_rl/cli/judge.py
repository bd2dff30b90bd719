"""What `evaluate` and `improve` share: a log going in, and a decision and a report coming out."""

import argparse
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from filelock import FileLock

from safe_rl import _archive, _parallel
from safe_rl.cli import arguments, logs, models, verdict
from safe_rl.evidence import Evidence
from safe_rl.gate import Decision, SafetyGate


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
    test: Callable[[SafetyGate], tuple[Decision, Evidence]],
    inputs: dict[str, str],
    output: Path | None = None,
) -> int:
    """Run `test` on the gate that the flags describe, and report on it."""
    verdict.check_outputs([output, args.report, args.record], [args.log, args.policy])
    gate = SafetyGate(**verdict.gate_options(args), seed=args.seed)
    with ExitStack() as stack:
        stack.enter_context(_parallel.cluster(args.scheduler))
        if args.record:
            stack.enter_context(FileLock(f"{args.record}.lock"))
        if args.record and args.record.exists():
            past = _archive.load(args.record, {"gate": SafetyGate.from_state})
            gate.tests, gate.delta_spent, gate.tested = past.tests, past.delta_spent, past.tested
        decision, evidence = test(gate)
        if args.record:
            _archive.save(args.record, "gate", gate.to_state())
    if args.report:
        from safe_rl.report.page import write_report

        write_report(args.report, decision, evidence, {"Log": str(args.log)} | inputs)
    return verdict.announce(decision, args, output)
