"""The same as `safe-rl enjoy`."""

from safe_rl.cli import console

if __name__ == "__main__":
    console("enjoy")
