"""Measure the published figures against their targets."""

import sys

from experiments import efficiency, learning, trials

PARTS = {
    "learning": learning.learning,
    "searches": learning.searches,
    "efficiency": efficiency.efficiency,
}

if __name__ == "__main__":
    sys.exit(trials.main(__doc__, PARTS, "results/benchmark"))
