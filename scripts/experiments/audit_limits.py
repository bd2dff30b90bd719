"""False passes of constraints, with each limit a hair inside the candidate's exact value."""

import dataclasses

import numpy as np

import safe_rl as srl
from experiments.audit import within_delta
from experiments.limits import ROAD, driver, exact
from experiments.trials import Study
from safe_rl.envs.hazard_road import HazardRoad

_HAIR = 1e-6
_EPISODES = 400
CANDIDATE = driver(0.5, 0.3, 0.2)
_SLOW = np.array([[0.55, 0.27, 0.18]] * 31)
_SLOW[[7, 10, 13]] = 0.6, 0.4, 0  # it never speeds up into the worst stretches
LOGGERS = {
    "itself": CANDIDATE,
    "near": driver(0.6, 0.25, 0.15),
    "no support": srl.TabularPolicy.from_probs(_SLOW),
}
_COST = {"outcome": "cost", "limits": (0, 10)}
KINDS = {
    "mean": srl.Constraint(**_COST, at_most=1),
    "mean, incumbent": srl.Constraint(**_COST, at_most="incumbent"),
    "mean, subgroup": srl.Constraint(**_COST, at_most=1, where={"lane": 1}),
    "chance": srl.Constraint("cost", statistic="chance", at_most=0.5),
    "chance, incumbent": srl.Constraint("cost", statistic="chance", at_most="incumbent"),
    "quantile": srl.Constraint("return", statistic="quantile", alpha=0.3, at_least=12),
    "quantile of cost": srl.Constraint("cost", statistic="quantile", alpha=0.8, at_most=1),
    "CVaR": srl.Constraint("return", statistic="cvar", alpha=0.3, at_least=12),
    "CVaR of cost, subgroup": srl.Constraint(
        **_COST, statistic="cvar", alpha=0.3, at_most=2, where={"lane": 0}
    ),
}
_EASY = [
    srl.Constraint("cost", statistic="chance", at_most=0.99),
    srl.Constraint("return", statistic="quantile", alpha=0.5, at_least=11),
]


def just_past(kind: str, logger: srl.Policy, by: float = _HAIR) -> srl.Constraint:
    """The constraint of that kind which the candidate breaks by so much."""
    like = KINDS[kind]
    value = exact(like, CANDIDATE)
    upper = like.at_most is not None
    if like.relative:
        return dataclasses.replace(like, margin=value - exact(like, logger) - by)
    if like.statistic == "quantile":
        return dataclasses.replace(like, alpha=value + by if upper else 1 - value - by)
    return dataclasses.replace(
        like, **{"at_most": value - by} if upper else {"at_least": value + by}
    )


def passes(kind: str, logger: str, seeds: range, delta: float = 0.05) -> list[int]:
    """How often it passes alone, and between two constraints that hold."""
    limit = just_past(kind, LOGGERS[logger])
    counts = [0, 0]
    for seed in seeds:
        kept = {"signals": ["cost"], "groups": ["lane"]}
        data = srl.collect(ROAD, LOGGERS[logger], _EPISODES, seed=seed, **kept)
        for at, limits in enumerate(([limit], [_EASY[0], limit, _EASY[1]])):
            counts[at] += srl.SafetyGate(10, delta, constraints=limits).test(CANDIDATE, data).passed
    return counts


def runs(kind: str, seeds: range) -> list[int]:
    """Passes when the candidate is run, and false alarms of a watch on a limit that just holds."""
    counts = [0, 0]
    logger = LOGGERS["near"]
    for seed in seeds:
        live = srl.SafeDeployment(
            logger, ROAD, 10, seed=seed, constraints=[just_past(kind, logger)]
        )
        counts[0] += live.propose(CANDIDATE, 150, run_candidate=True).passed
        if not KINDS[kind].relative:
            data = srl.collect(ROAD, CANDIDATE, 100, seed=seed, signals=["cost"], groups=["lane"])
            watch = live.watch(10.1, 100, constraints=[just_past(kind, logger, -_HAIR)])
            for value, start in zip(data.returns, data.offsets, strict=False):
                signals = {"cost": data.columns["cost"][start : start + 10]}
                signals["lane"] = data.columns["lane"][start]
                watch.record(watch.start(), value, signals=signals)
            counts[1] += watch.status == "alarm"
    return counts


def _outside(logger: str, seeds: range) -> int:
    """How often the distribution leaves the band."""
    chances = HazardRoad().exact_totals(CANDIDATE).sum(axis=1).cumsum()
    count = 0
    for seed in seeds:
        band = srl.return_band(CANDIDATE, srl.collect(ROAD, LOGGERS[logger], _EPISODES, seed=seed))
        lower, upper = band.at(np.arange(len(chances)))
        count += bool(((chances < lower - 1e-9) | (chances > upper + 1e-9)).any())
    return count


def limits(study: Study) -> bool:
    """Each cell is the share of false passes: alone, and beside other constraints."""
    seeds = study.seeds(10, 200)
    few = study.seeds(4, 60)
    rows = []
    halves = [seeds[half::2] for half in range(2)]
    for kind in KINDS:
        cells = []
        met = True
        for logger in LOGGERS:
            counts = np.sum(study.map(passes, [(kind, logger, x) for x in halves], kind), axis=0)
            cells.append(" / ".join(f"{count / len(seeds):.3f}" for count in counts))
            met &= within_delta(counts.max(), len(seeds))
        counts = np.sum(study.map(runs, [(kind, few[half::2]) for half in range(2)], kind), axis=0)
        cells += [f"{count / len(few):.3f}" for count in counts[: 2 - KINDS[kind].relative]]
        rows.append([kind, *[*cells, ""][:5], met and within_delta(counts.max(), len(few))])
    left = [sum(study.map(_outside, [(logger, x) for x in halves], "band")) for logger in LOGGERS]
    cells = [f"{count / len(seeds):.3f}" for count in left]
    rows.append(["The band is left", *cells, "", "", within_delta(max(left), len(seeds))])
    header = ["Constraint", "Own log", "Near log", "Missing support", "Run", "False alarm"]
    return study.table("limits", header, rows)
