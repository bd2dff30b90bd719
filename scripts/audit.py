"""Measure how often each method passes a policy that is just below the threshold."""

import sys

from experiments import audit, trials

if __name__ == "__main__":
    sys.exit(trials.main(__doc__, {"gates": audit.gates, "wholes": audit.wholes}, "results/audit"))
