"""Writes the report on a decision: one self-contained HTML page, from the template page.html."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from safe_rl.estimators.trace import capped, trace
from safe_rl.evaluation.band import of_own_returns, return_band
from safe_rl.evaluation.evidence import Evidence
from safe_rl.evaluation.off_policy import curve
from safe_rl.gate import Decision
from safe_rl.gate.arm_outcomes import Runs
from safe_rl.objectives.comparators import Comparator, OtherPolicy
from safe_rl.policies.rules import RulePolicy
from safe_rl.report import balance, breakdown, columns, estimates, plots, segments, templates
from safe_rl.storage import archive

# The figures, and the template's variables that depend on the kind of test, each by name
_Content = tuple[dict[str, Figure], dict[str, Any]]


def write_page(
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
        comparator=decision.checks[0].constraint.comparator,
    )
    archive.write_text(path, page)


def _content_for_log(decision: Decision, evidence: Evidence) -> _Content:
    """Return the content of a report on an off-policy test."""
    comparator = evidence.quantity.comparator
    label = "Expected return"
    if comparator.is_policy:
        label = f"Gain over the {'logging policy' if comparator.is_logger else 'comparator'}"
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
        "growth": plots.bound_by_episodes(in_full, decision.bound.delta, threshold, label),
        "weights": plots.weights(evidence),
    }
    if not _is_yes_or_no(returns):
        band = return_band(evidence.candidate, evidence.data, decision.bound.delta)
        figures |= {"returns": plots.distributions(weighted_returns), "band": plots.band(band)}

    scored = trace(evidence.candidate, breakdown.sample_of(evidence))
    by_feature = segments.by_feature(scored.data)
    parts = breakdown.of(in_full, scored, by_feature)
    if len(parts.by_time) > 1:
        figures["time"] = plots.gain_over_time(parts.by_time)
    has_ratio_test = any(each is not None for each in evidence.log.balances)
    logged_mean = float(np.average(returns, weights=shares))
    over_logger = spec.span * (in_full.samples.steady - in_full.samples.logged)
    candidate = evidence.candidate
    if evidence.overlap is not None:
        figures["overlap"] = plots.propensities(evidence.data.first().log_probs)
    return figures, {
        "ran_candidate": False,
        "estimates": estimates.side_by_side(in_full),
        "columns": columns.as_read(evidence.data.first(), decision, evidence.candidate),
        "spec": spec,
        "observed": {"in the log": logged_mean},
        "candidate_name": f"the column {candidate!r}" if isinstance(candidate, str) else None,
        "rules": str(candidate) if isinstance(candidate, RulePolicy) else None,
        "comparator_rules": _rules_of(comparator),
        "period": segments.period_in_words(evidence.design.start_times),
        "log_size": len(evidence.log.identities),
        "candidate_mean": logged_mean + over_logger,
        "over_running": over_logger,
        "breakdown": parts,
        "arms": balance.arms(scored, parts.actions),
        "imbalance": balance.largest_imbalance(scored, parts.actions, by_feature),
        "sample_ratio_p": evidence.log.sample_ratio_p if has_ratio_test else None,
        "may_look_again": evidence.method.bound.anytime,
        "behaviors": [f"{tag:016x}" if tag else "not declared" for tag in evidence.log.behaviors],
    }


def _rules_of(comparator: Comparator) -> str | None:
    """Return the rules of the policy that is compared with, unless its name says it all."""
    policy = comparator.given if isinstance(comparator, OtherPolicy) else None
    return str(policy) if isinstance(policy, RulePolicy) and policy.only_action is None else None


def _is_yes_or_no(returns: np.ndarray) -> bool:
    """Return whether the returns take just two values, so that a mean says all there is to say."""
    return len(np.unique(returns)) <= 2


def _content_for_runs(decision: Decision, runs: Runs) -> _Content:
    """Return the content of a report on a test that ran the candidate."""
    label = "Gain over the incumbent" if decision.bound.relative else "Expected return"
    returns = {}
    if runs.returns.shape[1] > 1:
        returns["incumbent"] = runs.returns[:, 1]
    returns["candidate"] = runs.returns[:, 0]
    figures = {"growth": plots.bounds_over_time(runs.looks, decision.threshold, label)}
    if not _is_yes_or_no(runs.returns):
        band = of_own_returns(returns["candidate"], runs.spec, decision.bound.delta)
        figures["returns"] = plots.distributions({name: (x, None) for name, x in returns.items()})
        figures["band"] = plots.band(band)
    mean = returns["candidate"].mean()
    observed = {f"of the {name}, unclipped": x.mean() for name, x in returns.items()}
    return figures, {
        "ran_candidate": True,
        "spec": runs.spec,
        "observed": observed,
        "candidate_mean": mean,
        "over_running": mean - returns["incumbent"].mean() if "incumbent" in returns else None,
    }
