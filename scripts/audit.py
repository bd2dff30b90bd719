"""Measure how often each method passes a policy that is just below the threshold."""

import sys

from experiments import (
    audit,
    audit_budget,
    audit_comparators,
    audit_floors,
    audit_limits,
    audit_live,
    audit_reporting,
    audit_tables,
    faults,
    faults_agents,
    faults_live,
    faults_samples,
    faults_serving,
    faults_state,
    trials,
)

PARTS = {
    "gates": audit.gates,
    "wholes": audit.wholes,
    "floors": audit_floors.floors,
    "budget": audit_budget.budget,
    "limits": audit_limits.limits,
    "tables": audit_tables.tables,
    "comparators": audit_comparators.comparators,
    "live": audit_live.live,
    "reporting": audit_reporting.reporting,
    "faults": faults.faults,
    "clean": faults_samples.clean,
    "stock-envs": faults_state.stock_envs,
    "tries": faults_samples.tries,
    "unseen": faults_live.unseen,
    "going-back": faults_agents.going_back,
    "routes": faults_serving.routes,
}

if __name__ == "__main__":
    sys.exit(trials.main(__doc__, PARTS, "results/audit"))
