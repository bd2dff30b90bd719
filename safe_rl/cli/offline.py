"""The steps that `evaluate` and `improve` share: test a candidate on a log, and report on it."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from safe_rl import _parallel
from safe_rl.cli import arguments, logs, models, outputs
from safe_rl.evaluation.evidence import Evidence
from safe_rl.gate import Decision, SafetyGate
from safe_rl.objectives.comparators import Column

PreparedTest = Callable[[], tuple[Decision, Evidence]]


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that describe the log, the test and the outputs."""
    logs.add_flags(parser)
    arguments.add_gate(parser)
    models.add_sb3(parser)
    add = parser.add_argument
    against = parser.add_mutually_exclusive_group().add_argument
    against(
        "--against",
        type=arguments.model_place,
        metavar="FILE",
        help="in place of --rho-minus, a policy that the candidate must be no worse than",
    )
    against("--against-column", metavar="NAME", help="such a policy, as a column of the log")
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
    exports: Sequence[Path] = (),
) -> int:
    """Run a test at the gate that the flags describe, write its outputs, and return the exit code.

    Args:
        args: The parsed flags.
        prepare: A function that does the slow work, such as reading the log and searching, and
            returns the test itself. The record is locked only while the test itself runs.
        candidates: Labels and descriptions of the candidates, for the report's table of inputs.
        output: Where to write the policy if it passes.
        exports: Where to write it as SQL or JSON too, if it consists of rules.
    """
    policies = args.policy if isinstance(args.policy, list) else [args.policy]
    outputs.check_paths(
        outputs=[output, args.report, *exports],
        record=args.record,
        inputs=[args.log, args.against, *policies],
    )
    policy_path = arguments.absolute(output)
    export_paths = [path.absolute() for path in exports]
    report_path = arguments.absolute(args.report)
    record_path = arguments.absolute(args.record)
    inputs = {
        "Log": str(args.log),
        **candidates,
        "Record": str(args.record or outputs.NO_RECORD_WARNING),
    }
    if args.against is not None:
        inputs["Comparator"] = str(args.against)
    options = arguments.gate_options_from(args) | {"rho_minus": _rho_minus(args)}
    gate = SafetyGate(**options, seed=args.seed, record=record_path)
    with _parallel.cluster(args.scheduler), outputs.Drafts() as drafts:
        test = prepare(gate)
        with gate.transaction():
            decision, evidence = test()
            drafts.add_policy(decision, policy_path)
            drafts.add_exports(decision, export_paths)
            drafts.add_report(decision, evidence, inputs, report_path)
        if record_path is not None:
            args.committed_code = outputs.exit_code(decision)
    outputs.print_decision(decision, args, output)
    return outputs.exit_code(decision)


def _rho_minus(args: argparse.Namespace) -> Any:
    """Return what the candidate is compared with, by whichever of the three flags was given."""
    if args.against is None and args.against_column is None:
        return args.rho_minus
    if "rho_minus" in args.typed:
        raise ValueError("--against and --against-column take the place of --rho-minus; give one")
    return Column(args.against_column) if args.against is None else models.load(args.against, args)
