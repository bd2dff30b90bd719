"""The same as `safe-rl evaluate`."""

from safe_rl.cli import console

if __name__ == "__main__":
    console("evaluate")
