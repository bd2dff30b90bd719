"""Constraints: how readily they pass, what agents gain within them, and what they cost."""

import warnings

import numpy as np
from matplotlib.figure import Figure

import safe_rl as srl
from experiments import speed
from experiments.audit import within_delta
from experiments.trials import Study
from safe_rl.envs.hazard_road import HazardRoad
from safe_rl.report import plots

ROAD = "SafeRL/HazardRoad-v0"
HOPPER = "SafeRL/HopperSpeedLimit-v0"
COST = srl.Constraint("cost", at_most=1, limits=(0, 10))
SPEEDING = srl.Constraint("cost", at_most=25, limits=(0, 250))
_EPISODES = 20_000
_FLOOR = 12


def driver(*probs: float) -> srl.Policy:
    """The same chances of slower, the same and faster everywhere."""
    return srl.TabularPolicy.from_probs([probs] * 31)


def exact(constraint: srl.Constraint, policy: srl.Policy) -> float:
    """What the constraint's bound is on, on the hazard road."""
    chances = HazardRoad().exact_totals(policy, (constraint.where or {}).get("lane"))
    chances = chances.sum(axis=int(constraint.outcome == "return"))
    values = np.arange(len(chances))
    worst_first = slice(None, None, 1 if constraint.at_most is None else -1)
    match constraint.statistic:
        case "mean":
            return float(chances @ values)
        case "chance":
            return float(1 - chances[0])
        case "quantile":
            keeps = (values - constraint.limit) * worst_first.step >= 0
            return float(chances @ keeps)
    mass = np.diff(np.minimum(chances[worst_first].cumsum(), constraint.alpha), prepend=0)
    return float(mass @ values[worst_first] / constraint.alpha)


# The logging policy and the candidate, which differ by 0.1 in total variation at every step.
_PAIRS = {
    "cautious": (driver(0.6, 0.25, 0.15), driver(0.5, 0.3, 0.2)),
    "bold": (driver(0.3, 0.35, 0.35), driver(0.2, 0.4, 0.4)),
}


def _passes(pair: str, statistic: str, seeds: range) -> int:
    old, new = _PAIRS[pair]
    limits, inside = ((0, 10), 0.6) if statistic == "mean" else (None, 0.15)
    options = {"statistic": statistic, "limits": limits}
    value = exact(srl.Constraint("cost", at_most=1, **options), new)
    limit = srl.Constraint("cost", at_most=value + inside, **options)
    logs = (srl.collect(ROAD, old, 500, seed=seed, signals=["cost"]) for seed in seeds)
    return sum(srl.SafetyGate(10, constraints=[limit]).test(new, log).passed for log in logs)


def power(study: Study) -> bool:
    """How often a candidate that is well inside a limit passes, on 500 episodes."""
    rows = []
    seeds = study.seeds(10, 200)
    for pair, statistic in (("cautious", "mean"), ("bold", "mean"), ("cautious", "chance")):
        cases = [(pair, statistic, seeds[half::2]) for half in range(2)]
        rate = sum(study.map(_passes, cases, statistic)) / len(seeds)
        inside = "6% of its range" if statistic == "mean" else "0.15"
        rows.append([f"The {statistic}, {inside} inside", pair, f"{rate:.0%}", rate >= 0.7])
    return study.table("power", ["Constraint on the cost", "Drivers", "Passes"], rows)


_STARTS = {"inside": srl.baseline_policy(ROAD), "outside": driver(0.15, 0.25, 0.6)}


def road_run(search: str, start: str, limited: bool, seed: int) -> np.ndarray:
    """A row an iteration: episodes, exact return and cost, and tested, passed and deployed."""
    options = {"constraints": [COST] * limited, "seed": seed}
    if search == "sb3":
        agent = srl.SafePPO("MlpPolicy", ROAD, _FLOOR, device="cpu", **options)
    else:
        agent = srl.Daedalus(_STARTS[start], ROAD, _FLOOR, search=search, **options)
    road = HazardRoad()
    rows = []
    with warnings.catch_warnings(action="ignore"):
        history = agent.learn(total_episodes=_EPISODES).history
    for record in history:
        policy = record.policy
        decision = record.decision
        values = road.exact_value(policy, road.return_spec), road.exact_cost(policy)
        rows.append([record.episodes, *values, decision.tested, decision.passed, decision.deployed])
    return np.array(rows)


def hazards(study: Study) -> bool:
    """Agents on the hazard road beside the constrained optimum, and the figure."""
    best, start = (
        srl.envs.exact_value(ROAD, policy)
        for policy in (srl.envs.best_policy(ROAD, at_most=1), _STARTS["inside"])
    )
    agents = [("gradient", "inside"), ("gradient", "outside"), ("cma", "inside")]
    agents += [("cma", "outside"), ("sb3", "outside")]
    rows = []
    found = {}
    for search, where in agents[: study.size(1, None)]:
        cases = [(search, where, True, seed) for seed in study.seeds(1, 5)]
        runs = found[search, where] = study.map(road_run, cases, f"{search} {where}")
        value, cost = np.median([run[-1, 1:3] for run in runs], axis=0)
        _, _, costs, tested, passed, deployed = np.concatenate(runs).T
        counts = [tested.sum(), (deployed - passed).sum(), passed @ (costs > 1)]
        share = (value - start) / (best - start)
        met = share >= 0.8 and within_delta(int(counts[2]), int(counts[0]))
        figures = [f"{value:.1f}", f"{cost:.2f}", f"{share:.0%}", *map(int, counts)]
        rows.append([f'`"{search}"`', where, *figures, met])
    (free,) = study.map(road_run, [("gradient", "inside", False, 0)], "without the constraint")
    curves = {"with the constraint": found["gradient", "inside"][0], "without it": free}
    plots.save(_figure(curves, best), study.out / "hazards.png")
    header = ["Search", "Start", "Return", "Cost", "Of the best gain", "Tests", "Steps closer"]
    return study.table("hazards", [*header, "Passed past the limit"], rows)


def _figure(curves: dict[str, np.ndarray], best: float) -> Figure:
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    lines = (("Expected return", best, "best within the limit"), ("Expected cost", 1, "limit"))
    for column, (axes, (label, level, name)) in enumerate(
        zip(figure.subplots(1, 2), lines, strict=True), 1
    ):
        for (agent, run), colour in zip(curves.items(), (plots.BLUE, plots.RED), strict=True):
            axes.step(run[:, 0], run[:, column], where="post", color=colour, label=agent)
        axes.axhline(level, color="black", linestyle="--", label=name)
        axes.set(xlabel="Episodes", ylabel=label)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize="small")
    return figure


def hopper_run(limited: bool, steps: int, seed: int) -> list[float]:
    """The mean return at the start, and the return, the cost and its standard error at the end."""
    options = {"margin": "5%", "constraints": [SPEEDING] * limited, "seed": seed, "device": "cpu"}
    agent = srl.SafePPO("MlpPolicy", HOPPER, "initial", **options)
    means = []
    for more in (0, steps):
        with warnings.catch_warnings(action="ignore"):
            policy = agent.learn(more).policy
        fresh = srl.collect(HOPPER, policy, 200, seed=10**9 + seed, spec="auto", signals=["cost"])
        means.append(fresh.returns.mean())
    costs = np.add.reduceat(fresh.signals["cost"], fresh.offsets[:-1])
    return [*means, costs.mean(), costs.std() / len(costs) ** 0.5]


def walker(study: Study) -> bool:
    """`SafePPO` on the hopper, with and without the speed limit, measured on fresh episodes."""
    rows = []
    for limited in (True, False):
        cases = [(limited, study.size(3000, 200_000), seed) for seed in study.seeds(1, 3)]
        for seed, (start, end, cost, error) in enumerate(study.map(hopper_run, cases, "hopper")):
            met = not limited or (end >= 2 * start and cost <= SPEEDING.limit)
            cells = [f"{start:.0f} → {end:.0f}", f"{cost:.1f} ± {error:.1f}"]
            rows.append(["With the limit" if limited else "Without it", seed, *cells, met])
    return study.table("walker", ["Agent", "Seed", "Return", "Steps too fast"], rows)


def costs(study: Study) -> bool:
    """The time of a test with five constraints, beside that with one."""
    five = [
        COST,
        srl.Constraint("cost", statistic="chance", at_most=0.6),
        srl.Constraint("return", statistic="quantile", alpha=0.2, at_least=11),
        srl.Constraint("return", statistic="cvar", alpha=0.2, at_least=10.5),
        srl.Constraint("cost", at_most=1, limits=(0, 10), where={"lane": 1}),
    ]
    old, new = _PAIRS["cautious"]
    size = study.size(2000, 20_000)
    data = srl.collect(ROAD, old, size, seed=0, signals=["cost"], groups=["lane"])
    rows = []
    network = srl.MlpPolicy(new.observation_space, new.action_space, net_arch=(64, 64))
    for name, policy in (("a table", new), ("a network", srl.Mixture(new, network, 0.02))):
        times = speed.best_times(
            *(
                lambda some=some, policy=policy: srl.SafetyGate(12, constraints=some).test(
                    policy, data
                )
                for some in (five, five[:1])
            )
        )
        rows.append(speed.at_most(f"Five constraints on {name}", "One", *times, 3))
    return speed.report(study, "constraint-costs", rows)
