"""Measure how often each method passes a policy that is just below the threshold."""

import sys

from experiments import audit, faults, trials

PARTS = {"gates": audit.gates, "wholes": audit.wholes, "faults": faults.faults}

if __name__ == "__main__":
    sys.exit(trials.main(__doc__, PARTS, "results/audit"))
