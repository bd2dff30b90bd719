"""Lets `python -m safe_rl` run the `safe-rl` command."""

from safe_rl.cli import console

if __name__ == "__main__":
    console()
