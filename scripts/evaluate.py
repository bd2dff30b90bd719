"""The same as `safe-rl evaluate`."""

import sys

from safe_rl.cli import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
