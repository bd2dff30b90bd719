"""Figures. They are built without pyplot, so they need no display and touch no global state.

The numbers in this module, such as sizes and counts of bins, affect only how a figure looks.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from safe_rl.evaluation.band import Band
from safe_rl.evaluation.evidence import Evidence
from safe_rl.evaluation.results import RiskCurve
from safe_rl.gate import Decision
from safe_rl.storage import archive

if TYPE_CHECKING:
    import pandas as pd

BLUE = "#2166ac"
GREEN = "#1b7837"
RED = "#b2182b"
ORANGE = "#e08214"
GREY = "#666666"


def _axes(xlabel: str, ylabel: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return figure, axes


def _label_counts(axes: Axes) -> None:
    """Label the x axis with whole numbers, few enough that millions do not overlap."""
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.locator_params(axis="x", nbins=6, integer=True)


def save(figure: Figure, path: archive.PathLike) -> None:
    """Write a figure atomically, in the format of the path's suffix."""
    with archive.atomic(path) as scratch:
        figure.savefig(scratch, format=Path(path).suffix.lstrip(".") or "png", dpi=130)


def learning_curve(history: Sequence[Any], title: str = "") -> Figure:
    """Plot the mean return of each iteration of `agent.history`, with the floor and verdicts."""
    figure, axes = _axes("Steps", "Mean return of the iteration")
    axes.set_title(title, parse_math=False)
    _label_counts(axes)
    steps = [iteration.timesteps for iteration in history]
    axes.plot(steps, [iteration.mean_return for iteration in history], color=BLUE)
    for verdict, marker, colour in (
        ("passed", "^", GREEN),
        ("nearer a limit", "o", GREY),
        ("refused", "x", RED),
    ):
        marked = [iteration for iteration in history if _verdict(iteration.decision) == verdict]
        if verdict == "nearer a limit" and not marked:
            continue  # most runs have no constraints, so the legend leaves this entry out
        axes.scatter(
            [iteration.timesteps for iteration in marked],
            [iteration.mean_return for iteration in marked],
            marker=marker,
            color=colour,
            label=f"candidate {verdict}",
            zorder=3,
        )
    if history and not history[0].decision.bound.relative:
        floors = [iteration.decision.threshold for iteration in history]
        axes.step(steps, floors, where="post", color=GREY, linestyle="--", label="floor ρ₋")
    axes.legend(frameon=False)
    return figure


def live_curve(points: Sequence[Any]) -> Figure:
    """Plot the iterations of a deployment's agent, with the floor and what changed the policy."""
    figure, axes = _axes("Episodes", "Mean return of the iteration")
    _label_counts(axes)
    episodes = [point.episodes for point in points]
    axes.plot(episodes, [point.mean_return for point in points], ".-", color=BLUE, label="return")
    if points[0].floor is not None:
        floors = [point.floor for point in points]
        axes.step(episodes, floors, where="post", color=GREY, linestyle="--", label="floor ρ₋")
    for mark, marker, colour in (
        ("promotion", "^", GREEN),
        ("rollback", "v", ORANGE),
        ("alarm", "x", RED),
    ):
        marked = [(point.episodes, point.mean_return) for point in points if mark in point.marks]
        if marked:
            x, y = np.transpose(marked)
            axes.scatter(x, y, marker=marker, color=colour, label=mark, zorder=3)
    figure.legend(frameon=False, loc="outside lower center", ncols=5, fontsize="small")
    return figure


def budget_curve(episodes: "pd.DataFrame", title: str = "") -> Figure:
    """Plot a `SafeLearner`'s `episodes`: who played each, the floor, and below them the balance."""
    figure = Figure(figsize=(7, 4.6), layout="constrained")
    returns, balances = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    steps = episodes["steps"].cumsum()
    for actor, colour in (("learner", BLUE), ("trial", ORANGE), ("certified", GREEN)):
        played = episodes["actor"] == actor
        returns.scatter(steps[played], episodes["return"][played], s=7, color=colour, label=actor)
    returns.step(steps, episodes["floor"], color="black", linestyle="--", label="floor ρ₋")
    returns.set_title(title, parse_math=False)
    returns.set(ylabel="Return of the episode")
    balances.step(steps, episodes["budget"], color=GREY, linestyle=":", label="budget")
    balances.plot(steps, episodes["balance"], color=RED, label="balance")
    balances.axhline(0, color="black", linewidth=0.5)
    balances.set(xlabel="Steps", ylabel="Balance")
    _label_counts(balances)
    for axes in (returns, balances):
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.legend(frameon=False, loc="outside lower center", ncols=6, fontsize="small")
    return figure


def _verdict(decision: Decision) -> str | None:
    """Return the learning curve's label for a decision, or None if the decision gets no mark."""
    if not decision.tested or decision.certifies_nothing:
        return None
    if decision.passed:
        return "passed"
    # An agent that breaks a constraint may deploy a step towards its limit without a pass.
    return "nearer a limit" if decision.deployed else "refused"


def risk_plot(curve: RiskCurve, *, threshold: float | None = None, label: str = "Return") -> Figure:
    """Plot the confidence in each lower bound: the thesis's risk quantification plot (§4.10.4)."""
    figure, axes = _axes(label, "Confidence that it is at least this")
    axes.plot(curve.lower, 1 - curve.deltas, color=BLUE, label="lower bound")
    axes.axvline(curve.estimate, color=GREEN, linestyle=":", label="self-normalised estimate")
    axes.axvline(curve.behavior_estimate, color=RED, label="logging policy, observed")
    if threshold is not None:
        axes.axvline(threshold, color="black", linestyle="--", label="must reach")
    axes.set_ylim(0, 1.02)
    axes.yaxis.set_major_formatter("{x:.0%}")
    figure.legend(frameon=False, loc="outside upper center", ncols=4, fontsize="small")
    return figure


def bound_by_episodes(evidence: Evidence, delta: float, threshold: float, label: str) -> Figure:
    """Plot the lower bound on ever larger random subsets of the tested episodes."""
    figure, axes = _axes("Episodes" if evidence.design.units is None else "Units", label)
    n = len(evidence.samples)
    order = np.random.default_rng(0).permutation(n)
    smallest = min(max(n // 50, 5), n)
    sizes = np.unique(np.geomspace(smallest, n, 14).round().astype(int))
    parts = (evidence if size == n else evidence.subset(np.sort(order[:size])) for size in sizes)
    axes.plot(sizes, [part.lower(delta) for part in parts], ".-", color=BLUE, label="lower bound")
    axes.axhline(threshold, color="black", linestyle="--", label="must reach")
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.legend(frameon=False, loc="lower right")
    return figure


def gain_over_time(periods: Sequence[Any]) -> Figure:
    """Plot the estimated gain in each period of a log, with its interval."""
    figure, axes = _axes("Start of the period", "Estimated gain")
    gains = [np.nan if period.gain is None else period.gain for period in periods]
    errors = [period.error for period in periods]
    axes.errorbar(range(len(periods)), gains, errors, fmt="o", color=BLUE, capsize=3)
    axes.axhline(0, color="black", linewidth=0.8)
    names = [period.name.replace(" ", "\n") for period in periods]
    axes.set_xticks(range(len(periods)), names, fontsize="small")
    return figure


def bounds_over_time(looks: np.ndarray, threshold: float, label: str) -> Figure:
    """Plot a sequential test's bounds. Each row of `looks` is (episodes, lower, upper)."""
    figure, axes = _axes("Episodes of each policy", label)
    episodes, lower, upper = looks.T
    axes.plot(episodes, upper, ".-", color=GREY, label="upper bound")
    axes.plot(episodes, lower, ".-", color=BLUE, label="lower bound")
    axes.axhline(threshold, color="black", linestyle="--", label="must reach")
    axes.set_xlim(left=0)
    axes.legend(frameon=False)
    return figure


def distributions(returns: Mapping[str, tuple[np.ndarray, np.ndarray | None]]) -> Figure:
    """Plot histograms of the returns of one or two policies.

    `returns` maps each policy's label to its returns and their weights, which may be None. The
    candidate comes last.
    """
    figure, axes = _axes("Return", "Share of episodes")
    edges = np.histogram_bin_edges(np.concatenate([x for x, _ in returns.values()]), 30)
    colours = (RED, BLUE) if len(returns) == 2 else (BLUE,)
    for name, colour in zip(returns, colours, strict=True):
        values, value_weights = returns[name]
        counts, _ = np.histogram(values, edges, weights=value_weights)
        shares = counts / (counts.sum() or 1)
        axes.stairs(shares, edges, fill=True, alpha=0.5, color=colour, label=name)
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.legend(frameon=False)
    return figure


def band(found: Band) -> Figure:
    """Plot the confidence band on the distribution of the candidate's return."""
    figure, axes = _axes("Return", "Share of episodes at or below it")
    edge = 0.05 * (np.ptp(found.points) or 1)
    x = np.concatenate([found.points[:1] - edge, found.points, found.points[-1:] + edge])
    label = f"{100 * (1 - found.delta):.6g}% band"
    lower, upper = found.at(x)
    axes.fill_between(x, lower, upper, step="post", color=BLUE, alpha=0.25, lw=0, label=label)
    axes.plot(found.points, found.estimate, ".", color=BLUE, label="estimate")
    axes.set_ylim(0, 1.02)
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.legend(frameon=False, loc="upper left")
    return figure


def propensities(log_probs: np.ndarray) -> Figure:
    """Plot a histogram of the estimated chances of the logged actions."""
    figure, axes = _axes("Estimated chance of the action that was logged", "Steps")
    counts, edges = np.histogram(np.exp(log_probs), np.linspace(0, 1, 51))
    axes.stairs(counts, edges, fill=True, color=BLUE)
    return figure


def weights(evidence: Evidence) -> Figure:
    """Plot a histogram of the episodes' importance weights, on a logarithmic scale."""
    figure, axes = _axes("Importance weight (the first bar holds all smaller ones)", "Episodes")
    powers = np.clip(evidence.samples.log_weights / np.log(10), -4, 80)
    edges = np.logspace(min(powers.min(), -1), max(powers.max(), 1) + 1e-6, 41)
    counts, _ = np.histogram(np.clip(10**powers, edges[0], None), edges)
    axes.stairs(counts, edges, fill=True, color=BLUE)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    return figure
