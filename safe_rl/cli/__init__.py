"""The `safe-rl` command. It exits with 0 for success or a pass, 1 for a refusal, 2 for an error."""

import argparse
import importlib
import io
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import NoReturn

from safe_rl._version import __version__

_COMMANDS = {
    "train": "train a safe agent on an environment",
    "enjoy": "run a trained agent",
    "deploy": "test a candidate model against the incumbent, and write what is certified",
    "collect": "run a policy and write its episodes",
    "evaluate": "test a candidate on a log",
    "improve": "search a log for a better policy, and test it",
    "example": "write a small synthetic log",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"safe-rl: error: {message}; see {self.prog} --help\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):  # a δ must not turn a pass into an error
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _Parser(prog="safe-rl", description=__doc__)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in argv[:1]:  # only the chosen command is imported
            module = importlib.import_module(f"safe_rl.cli.{name}")
            module.configure(command)
    args = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _say("warning", message)
            return module.run(args)
    except (ValueError, OSError) as error:
        _say("error", error)
    except KeyboardInterrupt:
        _say("error", "interrupted")
        return 130
    except Exception:  # Python's own exit code, 1, would read as a refusal
        traceback.print_exc()
    return 2


def _say(kind: str, message: object) -> None:
    print(f"safe-rl: {kind}: {' '.join(str(message).split())}", file=sys.stderr)
