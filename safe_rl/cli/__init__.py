"""The `safe-rl` command. It exits with 0 for success or a pass, 1 for a refusal, 2 for an error."""

import argparse
import contextlib
import importlib
import io
import re
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from safe_rl._startup import ERROR
from safe_rl._version import __version__
from safe_rl.cli import process

_COMMANDS = {
    "train": "train a safe agent on an environment",
    "enjoy": "run a trained agent",
    "deploy": "test a candidate model against the incumbent, and write what is certified",
    "status": "show what a deployment runs, since when and on what evidence",
    "rollback": "put a deployment back on the policy that ran before",
    "collect": "run a policy and write its episodes",
    "evaluate": "test a candidate on a log",
    "improve": "search a log for a better policy, and test it",
    "example": "write a small synthetic log",
}
_INTERRUPTED = 130
_COLOURS = re.compile(r"\x1b\[[0-9;]*m(WARN: )?")  # as Gymnasium dresses its warnings


class _Exit(SystemExit):
    """The parser's own exit. Any other would put somebody else's code in place of a verdict."""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # argparse takes -1e3 for a flag

    def error(self, message: str) -> NoReturn:
        _say("error", f"{message}; see {self.prog} --help")
        self.exit(ERROR)

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        raise _Exit(status)


def console() -> NoReturn:
    """Run the process's command line, and end the process with its exit code."""
    code = main(sys.argv[1:])
    # The user's modules get to run once more, as the interpreter shuts down.
    process.pin_exit_code(code)
    with contextlib.suppress(OSError):
        process.divert_stdout()
    process.drop_unwritable_output()
    sys.exit(code)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    process.pin_exit_code(ERROR)
    try:
        return _run(sys.argv[1:] if argv is None else argv)
    except _Exit:
        raise
    except (ValueError, OSError) as error:
        _say("error", ". ".join([str(error), *getattr(error, "__notes__", ())]))
    except KeyboardInterrupt:
        _say("error", "interrupted")
        return _INTERRUPTED
    except BaseException:  # Python's own exit code, 1, would read as a refusal
        with contextlib.suppress(Exception):
            traceback.print_exc()
    finally:
        process.pin_exit_code(None)
    return ERROR


def _run(argv: Sequence[str]) -> int:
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
    # Without its defaults, a second parse shows which flags were typed.
    blank = argparse.Namespace(**dict.fromkeys(vars(args)))
    typed = commands.choices[args.command].parse_args(argv[1:], blank)
    args.typed = [name for name, value in vars(typed).items() if value is not None]
    output = process.only_our_output if getattr(args, "json", False) else contextlib.nullcontext
    args.committed_code = None  # a command sets its exit code here once it has changed a record
    try:
        with warnings.catch_warnings(), output():
            warnings.showwarning = lambda message, *_: _say("warning", message)
            code = module.run(args)
        process.flush()
    except Exception as error:
        if args.committed_code is None:
            raise
        # An error's exit code would say that nothing happened, and invite doing it again.
        _say("warning", f"this is in the record, but an output could not be written: {error}")
        return args.committed_code
    return code


def _say(kind: str, message: object) -> None:
    with contextlib.suppress(Exception):  # stderr may be closed
        text = " ".join(_COLOURS.sub("", str(message)).split())
        sys.stderr.write(f"safe-rl: {kind}: {text}\n")
