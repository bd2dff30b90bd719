"""Measure how often each method passes a policy that is just below the threshold."""

import sys

from experiments import (
    audit,
    audit_floors,
    audit_limits,
    audit_live,
    audit_tables,
    faults,
    faults_samples,
    trials,
)

PARTS = {
    "gates": audit.gates,
    "wholes": audit.wholes,
    "floors": audit_floors.floors,
    "limits": audit_limits.limits,
    "tables": audit_tables.tables,
    "live": audit_live.live,
    "faults": faults.faults,
    "clean": faults_samples.clean,
    "tries": faults_samples.tries,
}

if __name__ == "__main__":
    sys.exit(trials.main(__doc__, PARTS, "results/audit"))
