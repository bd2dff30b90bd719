"""The flags and the output of the commands that end in a decision."""

import argparse
import contextlib
import json
from pathlib import Path
from typing import Any

from safe_rl.cli import arguments
from safe_rl.gate import Decision
from safe_rl.policies import Policy
from safe_rl.storage import archive

NO_RECORD = (
    "Without --record, this command cannot see earlier tries of this candidate, and each of them "
    "was another chance of a false pass."
)


def add_gate(parser: argparse.ArgumentParser, *, default: str | None) -> None:
    """The gate's settings, and `--json`."""
    add = parser.add_argument_group("the test").add_argument
    add("--rho-minus", type=arguments.literal, default=default, help="a return, or 'incumbent'")
    add("--delta", type=float, default=0.05, help="the chance of a false pass (default: 0.05)")
    add("--margin", type=float, default=0.0, help="with 'incumbent', the loss that is tolerated")
    arguments.add_constraints(add)
    add("--estimator", default="auto")
    add("--bound", default="gaffke")
    add("--max-ratio", type=float, help="the largest ratio of probabilities, for ch, mpeb and bm")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def gate_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `SafetyGate`, but for its seed."""
    names = ("rho_minus", "delta", "margin", "estimator", "bound", "max_ratio")
    options = {name: getattr(args, name) for name in names}
    return options | {"constraints": arguments.constraints_from(args)}


def check_outputs(outputs: list[Any], record: Path | None, inputs: list[Any]) -> None:
    """Refuse an output that is an input or cannot be written, before any δ is spent."""
    taken = {Path(f"{path}{end}").resolve() for path in inputs if path for end in ("", ".zip")}
    for path in filter(None, [*outputs, record]):
        if Path(path).resolve() in taken or Path(path).is_dir():
            raise ValueError(f"{path} is an input or a folder; write to a file of another name")
        taken.add(Path(path).resolve())
        if path is not record:
            archive.check_writable(path)


class Drafts(contextlib.ExitStack):
    """Outputs are drafted before a decision is committed, and take their names after it.

    So a full disk costs no δ, and no policy appears whose test is not on record.
    """

    def path_for(self, path: Path) -> Path:
        """Where to write what becomes `path` when the block ends well."""
        return self.enter_context(archive.atomic(path))

    def add_policy(self, decision: Decision, path: Path | None) -> None:
        """The certified policy, if there is one and it is wanted."""
        if path is not None and isinstance(decision.policy, Policy):
            decision.policy.save(self.path_for(path))

    def add_report(
        self, decision: Decision, grounds: Any, inputs: dict[str, str], path: Path | None
    ) -> None:
        """The page for sign-off, if it is wanted."""
        if path is not None:
            from safe_rl.report.page import write_report

            write_report(self.path_for(path), decision, grounds, inputs)


def announce(decision: Decision, args: argparse.Namespace, output: Path | None = None) -> int:
    """Print the verdict, and return the exit code."""
    written = output if decision else None
    warning = NO_RECORD if args.record is None else ""
    if args.json:
        extra = {
            "exact": decision.exact,
            "conditional": decision.conditional,
            "condition": decision.condition,
            "warning": warning,
            "advice": decision.advice,
            "output": written and str(written),
        }
        print(json.dumps(decision.to_dict() | extra, indent=2))
    else:
        verdict, *checks = str(decision).split("\n")
        notes = [f"  - {note}" for note in decision.notes]
        print(f"{verdict} {warning}".rstrip(), *checks, *notes, sep="\n")
        if written:
            print(f"Wrote the certified policy to {written}")
    return 0 if decision else 1
