"""`python -m safe_rl` is `safe-rl`."""

from safe_rl.cli import console

if __name__ == "__main__":
    console()
