"""Input as users bring it, on which a careless gate passes a policy that is below the threshold."""

import collections
import warnings

import numpy as np

from experiments import (
    faults_agents,
    faults_envs,
    faults_gate,
    faults_logs,
    faults_policies,
    faults_samples,
    faults_serving,
    faults_state,
    faults_tables,
)
from experiments.audit import within_delta
from experiments.trials import Study

SCENARIOS = (
    faults_policies.SCENARIOS
    | faults_logs.SCENARIOS
    | faults_envs.SCENARIOS
    | faults_gate.SCENARIOS
    | faults_samples.SCENARIOS
    | faults_tables.SCENARIOS
    | faults_serving.SCENARIOS
    | faults_agents.SCENARIOS
    | faults_state.SCENARIOS
)
_OUTCOMES = ("error", "refused", "approximate", "exact")
_BATCH = 20


def outcomes(name: str, seeds: range) -> list[int]:
    """How many trials ended in an error, a refusal, an approximate pass and an exact pass."""
    found: collections.Counter[str] = collections.Counter()
    for seed in seeds:
        try:
            with warnings.catch_warnings(action="ignore"):
                decision = SCENARIOS[name](seed)
        except ValueError:
            found["error"] += 1
        else:
            found["refused" if not decision else "exact" if decision.exact else "approximate"] += 1
    return [found[outcome] for outcome in _OUTCOMES]


def faults(study: Study) -> bool:
    """Every scenario. Only a pass that is labelled exact counts against it."""
    rows = []
    trials = len(study.seeds(_BATCH, 200))
    for name in SCENARIOS:
        cases = [(name, range(start, start + _BATCH)) for start in range(0, trials, _BATCH)]
        counts = np.sum(study.map(outcomes, cases, name), axis=0)
        rates = (f"{count / trials:.3f}" for count in counts)
        rows.append([name, *rates, within_delta(counts[-1], trials)])
    header = ["Scenario", "Error", "Refusal", "Approximate pass", "Exact pass"]
    return study.table("faults", header, rows)
