"""The steps that `evaluate` and `improve` share: test a candidate on a log, and report on it."""

import argparse
from collections.abc import Callable
from pathlib import Path

from safe_rl import _parallel
from safe_rl.cli import arguments, logs, models, outputs
from safe_rl.evaluation.evidence import Evidence
from safe_rl.gate import Decision, SafetyGate

PreparedTest = Callable[[], tuple[Decision, Evidence]]


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that describe the log, the test and the outputs."""
    logs.add_flags(parser)
    arguments.add_gate(parser)
    models.add_sb3(parser)
    add = parser.add_argument
    add("--seed", type=int, default=0, help="the random seed (default: 0)")
    add("--report", type=Path, metavar="HTML", help="write a report for whoever signs off")
    add(
        "--record",
        type=arguments.place,
        help="a file or a postgresql:// URL that remembers tested episodes across calls",
    )
    arguments.add_parallel(parser)


def run_test(
    args: argparse.Namespace,
    prepare: Callable[[SafetyGate], PreparedTest],
    *,
    candidates: dict[str, str],
    output: Path | None = None,
) -> int:
    """Run a test at the gate that the flags describe, write its outputs, and return the exit code.

    Args:
        args: The parsed flags.
        prepare: A function that does the slow work, such as reading the log and searching, and
            returns the test itself. The record is locked only while the test itself runs.
        candidates: Labels and descriptions of the candidates, for the report's table of inputs.
        output: Where to write the policy if it passes.
    """
    policies = args.policy if isinstance(args.policy, list) else [args.policy]
    outputs.check_paths(
        outputs=[output, args.report], record=args.record, inputs=[args.log, *policies]
    )
    policy_path = arguments.absolute(output)
    report_path = arguments.absolute(args.report)
    record_path = arguments.absolute(args.record)
    inputs = {
        "Log": str(args.log),
        **candidates,
        "Record": str(args.record or outputs.NO_RECORD_WARNING),
    }
    gate = SafetyGate(**arguments.gate_options_from(args), seed=args.seed, record=record_path)
    with _parallel.cluster(args.scheduler), outputs.Drafts() as drafts:
        test = prepare(gate)
        with gate.transaction():
            decision, evidence = test()
            drafts.add_policy(decision, policy_path)
            drafts.add_report(decision, evidence, inputs, report_path)
        if record_path is not None:
            args.committed_code = outputs.exit_code(decision)
    outputs.print_decision(decision, args, output)
    return outputs.exit_code(decision)
