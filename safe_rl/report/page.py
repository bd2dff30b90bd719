"""Writes the report on a decision: one self-contained HTML page, from the template page.html."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from safe_rl.estimators.trace import capped
from safe_rl.evaluation.band import of_own_returns, return_band
from safe_rl.evaluation.evidence import Evidence
from safe_rl.evaluation.off_policy import curve
from safe_rl.gate import Decision
from safe_rl.gate.arm_outcomes import Runs
from safe_rl.report import columns, estimates, plots, templates
from safe_rl.storage import archive

# The figures, and the template's variables that depend on the kind of test, each by name
_Content = tuple[dict[str, Figure], dict[str, Any]]


def write_report(
    path: archive.PathLike,
    decision: Decision,
    evidence: Evidence | Runs,
    inputs: Mapping[str, str],
) -> None:
    """Write the report.

    Args:
        path: The file to write.
        decision: The decision to report on.
        evidence: What the decision rests on: a log, or the candidate's own runs in a simulator.
        inputs: Labels and descriptions of the user's files and columns. They are shown as text.
    """
    if isinstance(evidence, Runs):
        figures, facts = _content_for_runs(decision, evidence)
    else:
        figures, facts = _content_for_log(decision, evidence)
    page = templates.render(
        "page.html",
        figures,
        decision=decision,
        bound=decision.bound,
        **facts,
        confidence=f"{100 * (1 - decision.bound.delta):.6g}%",
        inputs=inputs,
    )
    archive.write_text(path, page)


def _content_for_log(decision: Decision, evidence: Evidence) -> _Content:
    """Return the content of a report on an off-policy test."""
    label = "Gain over the logging policy" if decision.bound.relative else "Expected return"
    threshold = decision.threshold
    in_full = evidence.in_full
    spec = in_full.quantity.outcome.spec
    samples = in_full.by_episode
    returns = spec.low + spec.span * samples.outcomes
    shares = in_full.design.shares(len(samples))
    weighted_returns = {
        "logging policy": (returns, shares),
        "candidate, by reweighting": (returns, shares * capped(samples.log_weights)),
    }
    figures = {
        "risk": plots.risk_plot(curve(evidence), threshold=threshold, label=label),
        "returns": plots.distributions(weighted_returns),
        "growth": plots.bound_by_episodes(in_full, decision.bound.delta, threshold, label),
        "weights": plots.weights(evidence),
        "band": plots.band(return_band(evidence.candidate, evidence.data, decision.bound.delta)),
    }
    if evidence.overlap is not None:
        figures["overlap"] = plots.propensities(evidence.data.first().log_probs)
    return figures, {
        "ran_candidate": False,
        "estimates": estimates.side_by_side(in_full),
        "columns": columns.as_read(evidence.data.first(), decision, evidence.candidate),
        "spec": spec,
        "observed": {"in the log": np.average(returns, weights=shares)},
        "may_look_again": evidence.method.bound.anytime,
        "behaviors": [f"{tag:016x}" if tag else "not declared" for tag in evidence.log.behaviors],
    }


def _content_for_runs(decision: Decision, runs: Runs) -> _Content:
    """Return the content of a report on a test that ran the candidate."""
    label = "Gain over the incumbent" if decision.bound.relative else "Expected return"
    returns = {}
    if runs.returns.shape[1] > 1:
        returns["incumbent"] = runs.returns[:, 1]
    returns["candidate"] = runs.returns[:, 0]
    figures = {
        "returns": plots.distributions({name: (x, None) for name, x in returns.items()}),
        "growth": plots.bounds_over_time(runs.looks, decision.threshold, label),
        "band": plots.band(of_own_returns(returns["candidate"], runs.spec, decision.bound.delta)),
    }
    observed = {f"of the {name}, unclipped": x.mean() for name, x in returns.items()}
    return figures, {"ran_candidate": True, "spec": runs.spec, "observed": observed}
