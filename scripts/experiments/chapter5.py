"""Figures 5.2 to 5.7: safe policy improvement, once and repeated."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

import safe_rl as srl
from experiments import figures
from experiments.figures import DEFAULT
from experiments.learning import BASELINE_VALUES, CAR, MARKETING, SIMPLE, true_value
from experiments.trials import Study

METHODS = {
    "CUT": {"estimator": "npdis", "bound": "cut", "search": "cma"},
    "CUT, k-fold": {"estimator": "npdis", "bound": "cut", "search": "cma-kfold"},
    "t-test": {"estimator": "npdis", "bound": "ttest", "search": "cma"},
    "BCa": {"estimator": "cwpdis", "bound": "bca", "search": "cma"},
    "BCa, k-fold": {"estimator": "cwpdis", "bound": "bca", "search": "cma-kfold"},
    DEFAULT: {},
}
_MOST_FOR_KFOLD = 10_000  # episodes

# The horizon at which the uniform policy is worth about the published start of 0.26, if the
# thesis's optimum of 5 decisions is worth 1.
SHORT_CAR = f"{CAR}, horizon 25"
_SHORT = srl.ReturnSpec(25, (-1, 0))
_OPTIMUM = -5
BASELINES = BASELINE_VALUES | {SHORT_CAR: -19.6}
# Thomas, Theocharous and Ghavamzadeh, "High Confidence Policy Improvement" (ICML 2015), figure 3,
# read by eye.
PUBLISHED = {
    200: {"CUT": 0.26, "t-test": 0.55, "BCa": 0.66},
    900: {"CUT": 0.35, "t-test": 0.98, "BCa": 0.98},
}

Results = dict[str, np.ndarray]  # by method: (trials, sizes, 3), as `_outcome` gives them


def _normalised(value: Any, horizon: int) -> Any:
    return (value + horizon) / (_OPTIMUM + horizon)


def _outcome(domain: str, decision: srl.Decision, standing: float) -> list[float]:
    """The true value of what runs after a decision, whether it passed, and whether wrongly."""
    if not decision:
        return [standing, False, False]
    if domain == SHORT_CAR:
        value = srl.collect(CAR, decision.policy, 4000, seed=10**9, spec=_SHORT).returns.mean()
    else:
        value = true_value(domain, decision.policy)
    return [float(value), True, bool(value < BASELINES[domain])]


def _improve(domain: str, method: str, sizes: list[int], seed: int) -> list[list[float]]:
    env, spec = (CAR, _SHORT) if domain == SHORT_CAR else (domain, None)
    start = srl.baseline_policy(env)
    rho_minus = BASELINES[domain]
    data = srl.collect(env, start, sizes[-1], seed=seed, spec=spec)
    decisions = (
        srl.improve(start, data[:n], rho_minus, seed=seed, n_jobs=1, **METHODS[method])
        for n in sizes
    )
    return [_outcome(domain, decision, rho_minus) for decision in decisions]


def _iterate(env: str, method: str, sizes: list[int], seed: int) -> list[list[float]]:
    kind = srl.Daedalus if method == DEFAULT else srl.Daedalus2
    settings = METHODS[method]
    agent = kind(
        "baseline", env, BASELINES[env], episodes_per_iteration=sizes[0], seed=seed, **settings
    )
    outcomes = [[BASELINES[env]]]
    for record in agent.learn(total_episodes=sizes[-1]).history:
        outcomes.append(_outcome(env, record.decision, outcomes[-1][0]))
    return outcomes[1:]


def _run(
    study: Study, trial: Callable[..., Any], domain: str, sizes: list[int], methods: Sequence[str]
) -> Results:
    results = {}
    for method in methods:
        kept = [n for n in sizes if "k-fold" not in method or n <= _MOST_FOR_KFOLD]
        if kept:
            cases = [(domain, method, kept, seed) for seed in study.seeds(2, 20)]
            results[method] = np.array(study.map(trial, cases, f"{domain} {method}"), dtype=float)
    return results


def _name(domain: str) -> str:
    return domain.removeprefix("SafeRL/").replace("-v0", "")


def _plot(panel: Axes, number: str, domain: str, sizes: list[int], results: Results) -> None:
    for method, found in results.items():
        means = found[..., 0].mean(axis=0)
        exact = method.startswith("CUT")
        figures.line(panel, sizes[: len(means)], means, method, list(METHODS), exact=exact)
    panel.axhline(BASELINES[domain], color="grey", linestyle=":", label="ρ₋")
    panel.set(title=f"Fig. {number}: {_name(domain)}", xlabel="Episodes", ylabel="Mean true value")


def _cell(found: np.ndarray | None, index: int) -> str:
    """The mean value, and how many trials have changed their policy."""
    if found is None or index >= found.shape[1]:
        return "not run"
    values = found[:, index, 0]
    return f"{values.mean():.3g} ({int(found[:, index, 1].sum())})"


def _report(
    study: Study,
    name: str,
    methods: Sequence[str],
    results: dict[str, Results],
    rows: list[tuple[str, int, int]],
) -> None:
    """Tables of the values at each (domain, episodes, index), and of the passes that were wrong."""
    values = [
        [_name(domain), f"{n:,}", *(_cell(results[domain].get(m), index) for m in methods)]
        for domain, n, index in rows
    ]
    study.table(name, ["Domain", "Episodes", *methods], values)
    errors = []
    for domain, by_method in results.items():
        counts = {m: f"{x[..., 2].sum():.0f} of {x[..., 2].size}" for m, x in by_method.items()}
        errors.append([_name(domain), *(counts.get(m, "not run") for m in methods)])
    study.table(f"{name}_errors", ["Deployed below ρ₋", *methods], errors)


def _compare(study: Study, sizes: dict[str, list[int]], results: dict[str, Results]) -> None:
    """Normalised returns on mountain car, with their standard errors, beside the published ones."""
    rows = []
    for n, published in PUBLISHED.items():
        for method in METHODS if n in sizes[CAR] else ():
            row = [n, method, published.get(method, "")]
            for domain, horizon in ((SHORT_CAR, _SHORT.horizon), (CAR, 100)):
                x = _normalised(results[domain][method][:, sizes[domain].index(n), 0], horizon)
                row.append(f"{x.mean():.2f} ± {x.std(ddof=1) / np.sqrt(len(x)):.2f}")
            rows.append(row)
    header = ["Episodes", "Method", "Published", "Horizon 25", "Horizon 100"]
    study.table("spi_published", header, rows)


def spi(study: Study) -> None:
    """One call of `improve` on the baseline's episodes."""
    numbers = {SIMPLE: "5.2", CAR: "5.3", SHORT_CAR: "5.3", MARKETING: "5.4"}
    sizes = {
        SIMPLE: study.size([200], [50, 200, 700]),
        CAR: study.size([200], [50, 200, 900, 2000]),
        SHORT_CAR: study.size([200], [50, 200, 500, 900]),
        MARKETING: study.size([3000], [1000, 5000, 20_000, 80_000]),
    }
    results = {domain: _run(study, _improve, domain, sizes[domain], METHODS) for domain in sizes}
    figure, axes = figures.panels(len(sizes), columns=2)
    panels = dict(zip(sizes, axes, strict=True))
    for domain, panel in panels.items():
        _plot(panel, numbers[domain], domain, sizes[domain], results[domain])
    for n, published in PUBLISHED.items():
        for method, value in published.items():
            colour = f"C{list(METHODS).index(method)}"
            worth = value * (_OPTIMUM + _SHORT.horizon)
            panels[SHORT_CAR].plot(n, worth - _SHORT.horizon, "x", color=colour, markersize=8)
    figures.save(study, figure, "spi")
    rows = [(domain, n, index) for domain in sizes for index, n in enumerate(sizes[domain])]
    _report(study, "spi", list(METHODS), results, rows)
    _compare(study, sizes, results)


def daedalus(study: Study) -> None:
    """The thesis's Daedalus2, beside our Daedalus."""
    few = study.size([100, 200], list(range(100, 701, 100)))
    sizes = {SIMPLE: few, CAR: few, MARKETING: study.size([3000, 6000], [25_000, 50_000])}
    methods = [method for method in METHODS if method != "t-test"]
    results = {domain: _run(study, _iterate, domain, sizes[domain], methods) for domain in sizes}
    figure, axes = figures.panels(len(sizes))
    for panel, number, domain in zip(axes, ("5.5", "5.6", "5.7"), sizes, strict=True):
        _plot(panel, number, domain, sizes[domain], results[domain])
        for found in results[domain].values():  # count the trials with a pass so far
            found[..., 1] = np.maximum.accumulate(found[..., 1], axis=1)
    figures.save(study, figure, "daedalus")
    rows = [(domain, sizes[domain][-1], len(sizes[domain]) - 1) for domain in sizes]
    _report(study, "daedalus", methods, results, rows)
