"""The same as `safe-rl evaluate`."""

import runpy
import sys

if __name__ == "__main__":
    sys.argv[:1] = ["safe-rl", "evaluate"]
    runpy.run_module("safe_rl", run_name="__main__")
