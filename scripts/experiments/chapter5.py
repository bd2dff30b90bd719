"""Figures 5.2 to 5.7: safe policy improvement, once and repeated."""

import numpy as np

import safe_rl as srl
from experiments import figures
from experiments.figures import DEFAULT
from experiments.learning import BASELINE_VALUES, CAR, MARKETING, SIMPLE, true_value
from experiments.trials import Study

METHODS = {
    f"{name}, {label}": {"estimator": estimator, "bound": name.lower(), "search": search}
    for name, estimator in (("CUT", "npdis"), ("BCa", "cwpdis"))
    for label, search in (("None", "cma"), ("k-fold", "cma-kfold"))
} | {DEFAULT: {}}


def _improve(env: str, method: str, sizes: list[int], seed: int) -> list[float]:
    start = srl.baseline_policy(env)
    data = srl.collect(env, start, sizes[-1], seed=seed)
    decisions = (
        srl.improve(start, data[:n], BASELINE_VALUES[env], seed=seed, **METHODS[method])
        for n in sizes
    )
    return [true_value(env, d.policy) if d else BASELINE_VALUES[env] for d in decisions]


def _iterate(env: str, method: str, sizes: list[int], seed: int) -> list[float]:
    kind = srl.Daedalus if method == DEFAULT else srl.Daedalus2
    agent = kind(
        "baseline",
        env,
        BASELINE_VALUES[env],
        episodes_per_iteration=sizes[0],
        seed=seed,
        **METHODS[method],
    )
    values = [BASELINE_VALUES[env]]
    for record in agent.learn(total_episodes=sizes[-1]).history:
        values.append(true_value(env, record.policy) if record.decision else values[-1])
    return values[1:]


def _draw(study: Study, trial: object, name: str, cases: list[tuple[str, str, list[int]]]) -> None:
    (figure, axes), rows = figures.panels(len(cases)), []
    for panel, (number, env, sizes) in zip(axes, cases, strict=True):
        means = []
        for method in METHODS:
            # k-fold costs twenty searches and marketing has long logs, so they get one trial.
            slow = "k-fold" in method or (env == MARKETING and method != DEFAULT)
            seeds = study.seeds(1, 1) if slow else study.seeds(2, 4)
            values = study.map(
                trial, [(env, method, sizes, s) for s in seeds], f"Fig. {number}, {method}"
            )
            means.append(np.mean(values, axis=0))
            figures.line(panel, sizes, means[-1], method, list(METHODS), exact="BCa" not in method)
        panel.axhline(BASELINE_VALUES[env], color="grey", linestyle=":", label="ρ₋")
        panel.set(title=f"Fig. {number}: {env[7:-3]}", xlabel="Episodes", ylabel="Mean true value")
        shown = range(len(sizes)) if len(sizes) <= 3 else [-1]
        rows += [[env[7:-3], sizes[i], *(f"{mean[i]:.3g}" for mean in means)] for i in shown]
    figures.save(study, figure, name)
    study.table(name, ["Domain", "Episodes", *METHODS], rows)


def spi(study: Study) -> None:
    """One call of `improve` on the baseline's episodes."""
    few, many = study.size(([200], [3000]), ([50, 700], [1000, 10_000]))
    _draw(
        study, _improve, "spi", [("5.2", SIMPLE, few), ("5.3", CAR, few), ("5.4", MARKETING, many)]
    )


def daedalus(study: Study) -> None:
    """The thesis's Daedalus2, beside our Daedalus."""
    few = study.size([100, 200], list(range(100, 701, 100)))
    many = study.size([3000, 6000], [25_000, 50_000])
    _draw(
        study,
        _iterate,
        "daedalus",
        [("5.5", SIMPLE, few), ("5.6", CAR, few), ("5.7", MARKETING, many)],
    )
