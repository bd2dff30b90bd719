"""Keeping a failure to import the package from reading as a refusal by the `safe-rl` command."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator

ERROR = 2  # the exit code; Python's own for an uncaught exception is 1, which means a refusal


@contextlib.contextmanager
def guarded_import() -> Iterator[None]:
    """Exit with 2 if the block fails as the command starts. Other programs get the error."""
    try:
        yield
    except Exception:
        if not _is_the_command():
            raise
        with contextlib.suppress(Exception):
            traceback.print_exc()
        raise SystemExit(ERROR) from None


def _is_the_command() -> bool:
    """Return whether this process is `safe-rl` or `python -m safe_rl`."""
    program = os.path.splitext(os.path.basename(sys.argv[0]))[0]
    return program == "safe-rl" or (program == "-m" and "safe_rl" in sys.orig_argv)
