"""Writes and prints the results of the commands that end in a decision."""

import argparse
import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safe_rl.gate import Decision
from safe_rl.policies import Policy
from safe_rl.policies.rules import RulePolicy
from safe_rl.storage import archive
from safe_rl.storage.database import Location

NO_RECORD_WARNING = (
    "Without --record, this command cannot see earlier tries of this candidate, and each of them "
    "was another chance of a false pass."
)


def check_paths(*, outputs: list[Path | None], record: Location | None, inputs: list[Any]) -> None:
    """Raise if an output would overwrite an input or cannot be written.

    Commands call this before the test, so that such a mistake spends no δ. A path that is None
    stands for a flag that was not given.
    """
    # SB3 lets a model be named without its ".zip".
    in_use = {Path(f"{path}{end}").resolve() for path in inputs if path for end in ("", ".zip")}
    for path in [*outputs, record]:
        if not isinstance(path, Path):
            continue
        if path.resolve() in in_use or path.is_dir():
            raise ValueError(f"{path} is an input or a folder; write to a file of another name")
        in_use.add(path.resolve())
        if path is not record:
            archive.check_writable(path)


class Drafts(contextlib.ExitStack):
    """A `Drafts` block writes outputs under temporary names, and renames them if it ends well.

    A command writes its drafts before it commits its decision, and ends the block afterwards. So a
    full disk spends no δ, and no policy file appears whose test is not in the record.
    """

    def path_for(self, path: Path) -> Path:
        """Return the temporary path that is renamed to `path` at the end of the block."""
        return self.enter_context(archive.atomic(path))

    def add_policy(self, decision: Decision, path: Path | None) -> None:
        """Draft the policy that the decision certifies, if there is one and `path` is given."""
        if path is not None and isinstance(decision.policy, Policy):
            decision.policy.save(self.path_for(path))

    def add_exports(self, decision: Decision, paths: Sequence[Path]) -> None:
        """Draft the rules that the decision certifies, if there are any, as SQL or as JSON."""
        if isinstance(decision.policy, RulePolicy):
            for path in paths:
                self.path_for(path).write_bytes(decision.policy.exported(path))

    def add_report(
        self, decision: Decision, grounds: Any, inputs: dict[str, str], path: Path | None
    ) -> None:
        """Draft the HTML report, if `path` is given. The arguments are those of `write_page`."""
        if path is not None:
            from safe_rl.report.page import write_page  # Matplotlib is slow to import

            write_page(self.path_for(path), decision, grounds, inputs)


def exit_code(decision: Decision) -> int:
    """Return 0 for a pass and 1 for a refusal."""
    return 0 if decision.passed else 1


def print_decision(decision: Decision, args: argparse.Namespace, policy_path: Path | None) -> None:
    """Print the decision as text or, with `--json`, as JSON."""
    written = policy_path if decision.passed else None
    warning = NO_RECORD_WARNING if args.record is None else ""
    if args.json:
        extra_fields: dict[str, Any] = {
            "exact": decision.exact,
            "conditional": decision.conditional,
            "condition": decision.condition,
            "warning": warning,
            "advice": decision.advice,
            "output": str(written) if written else None,
        }
        if isinstance(decision.policy, RulePolicy):
            extra_fields["rules"] = json.loads(decision.policy.to_json())
        print(json.dumps(decision.to_dict() | extra_fields, indent=2))
        return
    verdict, *checks = str(decision).split("\n")
    lines = [f"{verdict} {warning}".rstrip(), *checks]
    lines += [f"  - {note}" for note in decision.notes]
    if isinstance(decision.policy, RulePolicy):
        lines.append(str(decision.policy))
    if written:
        lines.append(f"Wrote the certified policy to {written}")
    print("\n".join(lines))
