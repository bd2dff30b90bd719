"""The same as `safe-rl enjoy`."""

import sys

from safe_rl.cli import main

if __name__ == "__main__":
    sys.exit(main(["enjoy", *sys.argv[1:]]))
