"""The same as `safe-rl train`."""

import sys

from safe_rl.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
