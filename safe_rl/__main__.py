"""`python -m safe_rl` is `safe-rl`."""

import sys

from safe_rl.cli import main

if __name__ == "__main__":
    sys.exit(main())
