"""The same as `safe-rl train`."""

from safe_rl.cli import console

if __name__ == "__main__":
    console("train")
