"""Protects a command's exit code and its stdout from the envs and modules that run inside it.

A pipeline reads exit code 0 as a pass, and parses the output of `--json`. An env that calls
`os._exit(0)` or prints a line must not be able to change either.
"""

import contextlib
import inspect
import io
import os
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

# File descriptors
_STDOUT = 1
_STDERR = 2

_real_exit = os._exit
_pinned_code_by_pid: dict[int, int] = {}  # a forked worker must keep its own exit codes


def pin_exit_code(code: int | None) -> None:
    """Make `os._exit` end this process with `code`, whatever it is given. None undoes that."""
    if code is None:
        _pinned_code_by_pid.clear()
        os._exit = _real_exit
    else:
        _pinned_code_by_pid[os.getpid()] = code
        os._exit = _exit_with_pinned_code


def _exit_with_pinned_code(status: int) -> NoReturn:
    if os.getpid() in _pinned_code_by_pid:
        with contextlib.suppress(OSError):
            os.write(_STDERR, f"safe-rl: error: a module called os._exit({status})\n".encode())
    _real_exit(_pinned_code_by_pid.get(os.getpid(), status))


class _FilteredStdout:
    """A stand-in for stdout. It keeps what `safe_rl.cli` prints, and sends the rest to stderr."""

    def __init__(self) -> None:
        self.kept = io.StringIO()

    def write(self, text: str) -> int:
        frame = inspect.currentframe()
        caller = frame.f_back if frame else None
        if caller and caller.f_globals.get("__name__", "").startswith("safe_rl.cli."):
            return self.kept.write(text)
        return sys.stderr.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)


def divert_stdout() -> None:
    """Point stdout's file descriptor at stderr. This catches C code and new workers too."""
    os.dup2(_STDERR, _STDOUT)


def drop_unwritable_output() -> None:
    """Discard the buffered output of a stream that fails, or Python would exit with code 120."""
    for stream, descriptor in ((sys.stdout, _STDOUT), (sys.stderr, _STDERR)):
        try:
            if stream is not None and not stream.closed:
                stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


@contextlib.contextmanager
def only_our_output() -> Iterator[None]:
    """Send all output of the block to stderr, except what the command itself prints."""
    filtered = _FilteredStdout()
    original_descriptor = os.dup(_STDOUT)
    flush_stdout()
    divert_stdout()
    try:
        with contextlib.redirect_stdout(filtered):
            yield
        flush_stdout()
    finally:
        os.dup2(original_descriptor, _STDOUT)
        os.close(original_descriptor)
    print(filtered.kept.getvalue(), end="")


def flush_stdout() -> None:
    """Flush stdout, if the process has one."""
    if sys.stdout is not None:
        sys.stdout.flush()
