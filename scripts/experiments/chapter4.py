"""Figures 4.1 to 4.19: confidence bounds and their error rates."""

import numpy as np

import safe_rl as srl
from experiments import efficiency, figures
from experiments.figures import DEFAULT
from experiments.learning import CAR, GRID, MARKETING, true_value
from experiments.trials import Study
from safe_rl.bounds import lower_bound
from safe_rl.envs import gridworld_policy
from safe_rl.envs.marketing import DigitalMarketing
from safe_rl.report import plots

# Table 4.2, under the thesis's labels.
METHODS = {name: ("npdis", name.lower()) for name in ("CH", "MPeB", "AM", "BM", "CUT", "BCa")}
METHODS |= {"TT": ("npdis", "ttest"), "BEA": ("is", "bea"), "CUT+IS": ("is", "cut")}
METHODS |= {"BCa2": ("cwpdis", "bca"), DEFAULT: ("auto", "gaffke")}
APPROXIMATE = ("BCa", "TT", "BEA", "BCa2")
ON_GAMMA = {"CUT": "cut", "AM": "am", "TT": "ttest", "BCa": "bca", DEFAULT: "gaffke"}
# The bounds' figure, the error rates' figure, the domain and its pair, and the most episodes.
CASES = [
    ("4.3", "4.8", GRID, (1, 2), 3000),
    ("4.4", "4.9", GRID, (2, 3), 3000),
    ("4.5", "4.10", GRID, (4, 5), 1000),
    ("4.6", "4.11", GRID, (3, 2), 3000),
    ("4.7", "4.12", GRID, (4, 3), 1000),
    ("4.14", "4.15", CAR, None, 10_000),
    ("4.16", "4.17", MARKETING, None, 30_000),
]


def _gamma_errors(n: int, seed: int) -> list[float]:
    samples = np.random.default_rng([n, seed]).gamma(2, 50, (100, n))
    return [
        np.mean([lower_bound(x, 0.05, m, seed=seed) > 100 for x in samples])
        for m in ON_GAMMA.values()
    ]


def gamma(study: Study) -> None:
    """Error rates on Gamma(2, 50), and CUT's dependence on its threshold."""
    sizes = [5, 20, 100, 500]
    (figure, axes) = figures.panels(2, 2)
    batches = [
        study.map(_gamma_errors, [(n, s) for s in study.seeds(1, 15)], f"Fig. 4.1, n={n}")
        for n in sizes
    ]
    rates = np.mean(batches, axis=1)
    for name, rate in zip(ON_GAMMA, rates.T, strict=True):
        figures.line(axes[0], sizes, rate, name, list(METHODS), exact=name not in APPROXIMATE)
    axes[0].axhline(0.05, color="grey", linestyle=":")
    axes[0].set(title="Fig. 4.1", xscale="log", xlabel="Samples", ylabel="Error rate")
    study.table(
        "gamma",
        ["Samples", *ON_GAMMA],
        [[n, *r.round(3)] for n, r in zip(sizes, rates, strict=True)],
    )

    thresholds = np.geomspace(1, 1e5, 60)
    rows = []
    for n in (10, 100, 1000, 10_000):
        draws = np.random.default_rng(n).gamma(2, 50, (30, n))
        bounds = np.mean(
            [[lower_bound(x, 0.05, "cut", thresholds=c) for c in thresholds] for x in draws], axis=0
        )
        ours = np.mean([lower_bound(x, 0.05) for x in draws])
        best = thresholds[np.argmax(bounds)]
        axes[1].plot(thresholds, bounds, "--", color="C4")
        axes[1].plot(best, ours, "o", color="black")
        axes[1].annotate(
            f"n = {n:,}", (best, max(bounds)), (6, -9), textcoords="offset points", fontsize=7
        )
        rows.append([n, f"{best:.0f}", f"{max(bounds):.1f}", f"{ours:.1f}"])
    axes[1].set(
        title="Fig. 4.2", xscale="log", ylim=(-10, 110), xlabel="Threshold c", ylabel="Lower bound"
    )
    figures.save(study, figure, "gamma")
    study.table("thresholds", ["Samples", "Best c", "CUT there", DEFAULT], rows)


def _policies(env: str, pair: tuple[int, int] | None) -> tuple[srl.Policy, ...]:
    if env == CAR:
        return srl.baseline_policy(env), efficiency.pumping_policy()
    return efficiency.pair(env) if pair is None else tuple(map(gridworld_policy, pair))


def _bounds(env: str, pair: tuple[int, int] | None, sizes: list[int], seed: int) -> np.ndarray:
    """(sizes, methods)."""
    behavior, candidate = _policies(env, pair)
    data = srl.collect(env, behavior, sizes[-1], seed=seed)
    # The largest ratio is exact for tables. Elsewhere it is 1 over the least logging probability.
    least = {GRID: None, CAR: 1 / 3, MARKETING: 1 / (1 + np.exp(1.6 * 3.7 + 0.3))}[env]
    options = {"seed": seed, "max_ratio": least and 1 / least}
    return np.array(
        [
            [
                srl.hcope(candidate, part, estimator=e, bound=b, **options).lower
                for e, b in METHODS.values()
            ]
            for part in (data[:n] for n in sizes)
        ]
    )


def bounds(study: Study) -> None:
    """The mean bound and the error rate of each method, on the three domains."""
    (means, mean_axes) = figures.panels(len(CASES))
    (errors, error_axes) = figures.panels(len(CASES))
    mean_rows = []
    error_rows = []
    for (number, error_number, env, pair, most), left, right in zip(
        CASES, mean_axes, error_axes, strict=True
    ):
        sizes = figures.sizes(10, study.size(most // 10, most), 5)
        cases = [(env, pair, sizes, seed) for seed in study.seeds(4, 20)]
        found = np.array(study.map(_bounds, cases, f"Fig. {number}"))
        logged, truth = (true_value(env, policy) for policy in _policies(env, pair))
        for index, name in enumerate(METHODS):
            for axes, y in ((left, found[..., index]), (right, found[..., index] > truth)):
                figures.line(
                    axes, sizes, y.mean(axis=0), name, list(METHODS), exact=name not in APPROXIMATE
                )
        severe = found[..., list(METHODS).index("BCa2")] > max(logged, truth)
        right.plot(sizes, severe.mean(axis=0), "x", color="C9", label="BCa2, severe")
        left.axhline(truth, color="grey", linestyle=":", label="true value")
        right.axhline(0.05, color="grey", linestyle=":", label="δ")
        case = f"π{pair[0]} → π{pair[1]}" if pair else env[7:-3]
        left.set(
            title=f"Fig. {number}: {case}",
            xscale="log",
            xlabel="Episodes",
            ylabel="Mean lower bound",
        )
        right.set(
            title=f"Fig. {error_number}: {case}",
            xscale="log",
            xlabel="Episodes",
            ylabel="Error rate",
        )
        mean_rows.append(
            [case, sizes[-1], f"{truth:.3g}", *(f"{b:.4g}" for b in found[:, -1].mean(axis=0))]
        )
        error_rows.append(
            [case, *(found > truth).mean(axis=(0, 1)).round(2), severe.mean().round(2)]
        )
    figures.save(study, means, "bounds")
    figures.save(study, errors, "error_rates")
    study.table("bounds", ["Mean bound", "Episodes", "Truth", *METHODS], mean_rows)
    study.table("error_rates", ["Error rate over all sizes", *METHODS, "BCa2, severe"], error_rows)


def risk(study: Study) -> None:
    """Figures 4.18 and 4.19: a tenth of the users see the uniform policy."""
    n = study.size(20_000, 100_000)
    (behavior, candidate) = efficiency.pair(MARKETING)
    data = srl.collect(MARKETING, behavior, 9 * n // 10, seed=0)
    data += srl.collect(MARKETING, DigitalMarketing().targeting(0, 0), n // 10, seed=1)
    ours, theirs = (
        srl.risk_curve(candidate, data, **options) for options in efficiency.METHODS.values()
    )
    figure = plots.risk_plot(ours, label="Clicks in 10 visits")
    truth = true_value(MARKETING, candidate)
    (axes,) = figure.axes
    extra = [
        *axes.plot(theirs.lower, 1 - theirs.deltas, "--", color="C4", label="NPDIS with CUT"),
        axes.axvline(truth, color="grey", label="true value"),
    ]
    axes.legend(handles=extra, frameon=False, loc="lower left")
    figures.save(study, figure, "risk")
    at_95 = [srl.hcope(candidate, data, **options).lower for options in efficiency.METHODS.values()]
    row = [f"{value / 10:.5f}" for value in (*at_95, srl.estimate(candidate, data), truth)]
    study.table("risk", [f"{DEFAULT}, 95%", "CUT, 95%", "CWPDIS", "Truth"], [row])
