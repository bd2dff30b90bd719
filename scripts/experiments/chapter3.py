"""Figures 3.5 to 3.16: the error of each estimator on the gridworld, in normalised returns."""

import numpy as np

import safe_rl as srl
from experiments import figures
from experiments.learning import GRID
from experiments.trials import Study
from safe_rl.envs import exact_value, gridworld_policy

NAMES = ["IS", "PDIS", "NPDIS", "WIS", "CWPDIS", figures.DEFAULT]
PAIRS = {"3.6": (1, 1), "3.7": (1, 2), "3.8": (2, 3), "3.9": (3, 4), "3.12": (4, 5)}
PAIRS |= {"3.13": (2, 1), "3.14": (3, 2), "3.15": (4, 3), "3.16": (5, 4)}
SPEC = srl.ReturnSpec.for_env(GRID)


def _estimates(behavior: int, candidate: int, sizes: list[int], seed: int) -> np.ndarray:
    """(sizes, estimators), each from the first episodes of one log."""
    data = srl.collect(GRID, gridworld_policy(behavior), sizes[-1], seed=seed)
    policy = gridworld_policy(candidate)
    rows = []
    for part in (data[:n] for n in sizes):
        theirs = [srl.estimate(policy, part, estimator=name.lower()) for name in NAMES[:-1]]
        rows.append([*theirs, srl.hcope(policy, part).estimate])
    return SPEC.normalise(np.array(rows))


def estimators(study: Study) -> None:
    """Mean squared errors, and one long run from π3 to π4."""
    truth = {k: SPEC.normalise(exact_value(GRID, gridworld_policy(k))) for k in range(1, 6)}
    study.table(
        "policies",
        ["Policy", "Normalised value"],
        [[f"π{k}", f"{v:.4f}"] for k, v in truth.items()],
    )
    sizes = figures.sizes(2, study.size(200, 2000), 5)
    rows = []
    figure, axes = figures.panels(len(PAIRS))
    for panel, (number, (behavior, candidate)) in zip(axes, PAIRS.items(), strict=True):
        cases = [(behavior, candidate, sizes, seed) for seed in study.seeds(6, 60)]
        errors = np.mean(
            (np.array(study.map(_estimates, cases, f"Fig. {number}")) - truth[candidate]) ** 2,
            axis=0,
        )
        for name, error in zip(NAMES, errors.T, strict=True):
            figures.line(panel, sizes, error, name, NAMES, exact=False)
        title = f"Fig. {number}: π{behavior} → π{candidate}"
        panel.set(
            title=title, xscale="log", yscale="log", xlabel="Episodes", ylabel="Mean squared error"
        )
        rows.append([title, *(f"{error:.1e}" for error in np.exp(np.log(errors).mean(axis=0)))])
    figures.save(study, figure, "estimator_errors")
    study.table("estimator_errors", ["Geometric mean of the MSE", *NAMES], rows)

    sizes = figures.sizes(10, study.size(5000, 200_000), 25)
    (run,) = study.map(_estimates, [(3, 4, sizes, 0)], "Figs. 3.10, 3.11")
    figure, axes = figures.panels(2, 2)
    for panel, number, shown in zip(axes, ("3.10", "3.11"), ((0, 2, 5), (1, 3, 4)), strict=True):
        for index in shown:
            figures.line(panel, sizes, run[:, index], NAMES[index], NAMES, exact=False)
        panel.axhline(truth[4], color="grey", linestyle=":", label="true value")
        panel.set(
            title=f"Fig. {number}: π3 → π4", xscale="log", xlabel="Episodes", ylabel="Estimate"
        )
    figures.save(study, figure, "estimates")
    study.table("estimates", ["Episodes", *NAMES], [[sizes[-1], *run[-1].round(3)]])
