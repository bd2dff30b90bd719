"""Keeping a command's exit code and output its own, while other people's code runs inside it."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

_STDOUT, _STDERR = 1, 2
_exit = os._exit
_pinned: dict[int, int] = {}  # by process, since a forked worker has exit codes of its own


def pin_exit_code(code: int | None) -> None:
    """Make `os._exit` end this process with `code`; with None, with what it is given."""
    if code is None:
        _pinned.clear()
    else:
        _pinned[os.getpid()] = code
    os._exit = _pinned_exit if _pinned else _exit


def _pinned_exit(status: int) -> NoReturn:
    if os.getpid() in _pinned:
        with contextlib.suppress(OSError):
            os.write(_STDERR, f"safe-rl: error: a module called os._exit({status})\n".encode())
    _exit(_pinned.get(os.getpid(), status))


class _Sorter:
    """A stdout that keeps what the commands print, and passes the rest to stderr."""

    def __init__(self) -> None:
        self.kept = io.StringIO()

    def write(self, text: str) -> int:
        ours = sys._getframe(1).f_globals.get("__name__", "").startswith("safe_rl.cli.")
        return (self.kept if ours else sys.stderr).write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)


def divert_stdout() -> None:
    """Send to stderr whatever is written to stdout below Python: by C code, or by new workers."""
    os.dup2(_STDERR, _STDOUT)


def drop_unwritable_output() -> None:
    """Discard what is pending for a stream that fails. Python would else exit with 120."""
    for stream, descriptor in ((sys.stdout, _STDOUT), (sys.stderr, _STDERR)):
        try:
            if stream is not None and not stream.closed:
                stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


@contextlib.contextmanager
def only_our_output() -> Iterator[None]:
    """Let nothing but the command's own printing reach stdout."""
    sorter, stdout = _Sorter(), os.dup(_STDOUT)
    flush()
    divert_stdout()
    try:
        with contextlib.redirect_stdout(sorter):
            yield
        flush()
    finally:
        os.dup2(stdout, _STDOUT)
        os.close(stdout)
    print(sorter.kept.getvalue(), end="")


def flush() -> None:
    """Write out what is pending for stdout, if there is one."""
    if sys.stdout is not None:
        sys.stdout.flush()
