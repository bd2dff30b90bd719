"""Makes the `safe-rl` command report an error, and not a refusal, if the import itself fails."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator

ERROR = 2  # the exit code; Python's own for an uncaught exception is 1, which means a refusal


@contextlib.contextmanager
def guarded_import() -> Iterator[None]:
    """Exit with `ERROR` if the block fails in the `safe-rl` command. Elsewhere, raise as usual."""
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
