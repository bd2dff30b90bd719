"""The `safe-rl` command. It exits with 0 for success or a pass, 1 for a refusal, 2 for an error.

Each subcommand is the module of the same name in this package, and has two functions:
`configure(parser)` adds its flags, and `run(args)` does its work and returns the exit code.
Besides the flags, `args` has two attributes:

- `args.typed` lists the flags that the user typed, as opposed to those left at their defaults.
- `args.committed_code` is None until the subcommand has changed a record. The subcommand then
  sets it to its exit code, which a later failure to write an output can no longer change.
"""

import argparse
import contextlib
import importlib
import io
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from safe_rl._startup import ERROR
from safe_rl._version import __version__
from safe_rl.cli import process
from safe_rl.storage.database.locations import hiding_urls

COMMANDS = {
    "train": "train a safe agent on an environment",
    "enjoy": "run a trained agent",
    "deploy": "test a candidate model against the one that runs now, and write it if it passes",
    "status": "show which policy a deployment runs, since when and on what evidence",
    "rollback": "put a deployment back on the policy that ran before",
    "learn": "run a deployment's agent on the live episodes that have settled",
    "export": "write a deployment's live episodes to Parquet, and prune them",
    "copy": "copy a record, between files and PostgreSQL",
    "collect": "run a policy and write its episodes to a file",
    "plan": "say how many episodes a test needs, or the least gain that a size can show",
    "evaluate": "test a candidate policy on logged episodes",
    "improve": "search logged episodes for a better policy, and test it",
    "example": "write a small synthetic log to try the other commands on",
}
_DESCRIPTION = (
    "Train, test and deploy policies behind a safety test. "
    "The exit code is 0 for success or a pass, 1 for a refusal and 2 for an error."
)
_INTERRUPTED = 130  # the shell's exit code for Ctrl-C: 128 plus the number of SIGINT
_GYMNASIUM_DECORATION = re.compile(r"\x1b\[[0-9;]*m(WARN: )?")  # its warnings' colours and prefix


class _ParserExit(SystemExit):
    """An exit that our own parser asked for, after `--help` or a mistake in the flags.

    `main` lets only this kind of `SystemExit` through. If an env could call `sys.exit(0)`, its
    exit code would read as a pass.
    """


class _Parser(argparse.ArgumentParser):
    """A parser that reports a mistake in one line, and accepts numbers such as -1e3."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # argparse takes -1e3 for a flag

    def error(self, message: str) -> NoReturn:
        _print_message("error", f"{message}; see {self.prog} --help")
        self.exit(ERROR)

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        raise _ParserExit(status)


def console() -> NoReturn:
    """Run the process's command line, and end the process with its exit code."""
    code = main(sys.argv[1:])
    # The user's modules can still print or exit while the interpreter shuts down.
    process.pin_exit_code(code)
    with contextlib.suppress(OSError):
        process.divert_stdout()
    process.drop_unwritable_output()
    sys.exit(code)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    process.pin_exit_code(ERROR)
    try:
        return _parse_and_run(sys.argv[1:] if argv is None else argv)
    except _ParserExit:
        raise
    except (ValueError, OSError) as error:
        _print_message("error", ". ".join([str(error), *getattr(error, "__notes__", ())]))
    except KeyboardInterrupt:
        _print_message("error", "interrupted")
        return _INTERRUPTED
    except BaseException:  # Python's own exit code, 1, would read as a refusal
        with contextlib.suppress(Exception):
            traceback.print_exc()
    finally:
        process.pin_exit_code(None)
    return ERROR


def _parse_and_run(argv: Sequence[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A console that cannot encode "δ" must not turn a pass into an error.
        sys.stdout.reconfigure(errors="backslashreplace")
    run, args = _parse(argv)
    wants_json = getattr(args, "json", False)
    stdout_guard = process.only_our_output if wants_json else contextlib.nullcontext
    try:
        with warnings.catch_warnings(), stdout_guard():
            warnings.showwarning = lambda message, *_: _print_message("warning", message)
            code = run(args)
        process.flush_stdout()
    except Exception as error:
        if args.committed_code is None:
            raise
        # An error's exit code would say that nothing happened, and invite a second run.
        _print_message(
            "warning", f"the result is in the record, but an output could not be written: {error}"
        )
        return args.committed_code
    return code


def _parse(argv: Sequence[str]) -> tuple[Callable[[argparse.Namespace], int], argparse.Namespace]:
    """Return the `run` function of the subcommand that `argv` names, and its arguments."""
    parser = _Parser(prog="safe-rl", description=_DESCRIPTION)
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(
            name, help=summary, description=summary, allow_abbrev=False
        )
        if name in argv[:1]:  # importing only the chosen subcommand keeps the start quick
            module = importlib.import_module(f"safe_rl.cli.{name}")
            module.configure(subparser)
    args = parser.parse_args(argv)

    # argparse sets no default for an attribute that exists already. So after a second parse into
    # a namespace full of None, only the flags that the user typed have a value.
    all_none = argparse.Namespace(**dict.fromkeys(vars(args)))
    typed = subparsers.choices[args.command].parse_args(argv[1:], all_none)
    args.typed = [name for name, value in vars(typed).items() if value is not None]
    args.committed_code = None
    return module.run, args


def _print_message(kind: str, message: object) -> None:
    """Write an error or a warning to stderr, as one line."""
    with contextlib.suppress(Exception):  # stderr may be closed
        text = " ".join(_GYMNASIUM_DECORATION.sub("", str(message)).split())
        text = hiding_urls(text)
        sys.stderr.write(f"safe-rl: {kind}: {text}\n")
