"""The rows that a comparison needs beside a paired z-test, and the power of a planned size."""

import numpy as np
from scipy.special import ndtri

import safe_rl as srl
from experiments import trial_logs
from experiments.trial_logs import CLICK, SPEND, always
from experiments.trials import Study

_Z = ndtri(0.95)
_MOST_ROWS_RATIO = 1.25
_POWER_TOLERANCE = 0.1
# Each case has a rate, a gain and a number of arms.
_COMPARISONS = [
    (0.02, 0.01, 3),
    (0.02, 0.02, 2),
    (0.15, 0.02, 3),
    (0.15, 0.08, 2),
    (0.9, 0.015, 3),
    (0.9, 0.05, 2),
]


def z_score(data: srl.Episodes) -> float:
    """Return the paired z-test's statistic for arm 0 against arm 1, centred on the log's mean."""
    signs = 1.0 * (data.actions == 0) - (data.actions == 1)
    samples = signs * (data.rewards - data.rewards.mean())
    return float(samples.mean() / samples.std(ddof=1) * np.sqrt(len(samples)))


def both_tests(rate: float, gain: float, actions: int, size: int, seeds: range) -> np.ndarray:
    """Return, for each trial, whether the gate passed it and its z-score."""
    means = [rate + gain] + [rate] * (actions - 1)
    results = []
    for seed in seeds:
        data = trial_logs.arms(means, size, seed)
        decision = srl.SafetyGate(always(1, actions)).test(always(0, actions), data)
        results.append((decision.passed, z_score(data)))
    return np.array(results, dtype=float)


def comparators(study: Study) -> bool:
    """Print each test's power at one size, and the ratio of rows that the two powers imply."""
    rows = []
    for rate, gain, actions in _COMPARISONS:
        variance = actions * (rate * (1 - rate) + (rate + gain) * (1 - rate - gain))
        size = int(round(variance * ((_Z + ndtri(0.7)) / gain) ** 2, -1))
        case = (rate, gain, actions, size, study.seeds(50, 1500))
        [results] = study.map(both_tests, [case], f"rate {rate}")
        gate_power = results[:, 0].mean()
        z_power = (results[:, 1] > _Z).mean()
        # A test's rows grow with the square of its two quantiles' sum.
        ratio = ((_Z + ndtri(z_power)) / (_Z + ndtri(gate_power))) ** 2
        figures = [f"{size:,}", f"{gate_power:.2f}", f"{z_power:.2f}", f"{ratio:.2f}×"]
        rows.append([rate, gain, actions, *figures, study.quick or ratio <= _MOST_ROWS_RATIO])
    header = ["Rate", "Gain", "Arms", "Rows", "Gate's power", "z-test's", "Rows needed"]
    return study.table("comparators", header, rows)


# Each case has a spec, a baseline, a gain, a number of arms and a comparator.
_PLANS = {
    "Rare, against the randomiser": (CLICK, 0.01, 0.004, 3, "incumbent"),
    "Rare, against an arm": (CLICK, 0.01, 0.01, 2, "action"),
    "15%, against the randomiser": (CLICK, 0.15, 0.02, 3, "incumbent"),
    "45%, against the randomiser": (CLICK, 0.45, 0.04, 2, "incumbent"),
    "Common, against the randomiser": (CLICK, 0.9, 0.02, 3, "incumbent"),
    "Common, against an arm": (CLICK, 0.5, 0.15, 4, "action"),
    "Spending, from its deviation": (SPEND, 2.0, 1.0, 3, "action"),
    "Spending, from a pilot": (SPEND, 2.0, 0.6, 3, "incumbent"),
}


def planned_power(name: str, seeds: range) -> list[float]:
    """Plan a trial for 80% power, and return its size and the share of such trials that pass."""
    spec, baseline, gain, actions, against = _PLANS[name]
    known: dict = {"spec": spec, "baseline": baseline}
    if name.endswith("pilot"):
        known = {"pilot": trial_logs.arms([baseline] * actions, 20_000, 10**6, spec)}
    elif spec == SPEND:
        known["std"] = trial_logs.arms([baseline] * actions, 10**6, 10**6, spec).rewards.std()
    size = srl.plan(**known, gain=gain, actions=actions, against=against).episodes

    others = baseline - gain / (actions - 1) if against == "incumbent" else baseline
    means = [baseline + gain] + [others] * (actions - 1)
    comparator = against if against == "incumbent" else always(1, actions)
    logs = (trial_logs.arms(means, size, seed, spec) for seed in seeds)
    passes = [srl.SafetyGate(comparator).test(always(0, actions), log).passed for log in logs]
    return [size, float(np.mean(passes))]


def plans(study: Study) -> bool:
    """Print the size that `plan` gives for 80% power, and the power that the gate then has."""
    cases = [(name, study.seeds(20, 400)) for name in _PLANS]
    rows = []
    for name, (size, power) in zip(_PLANS, study.map(planned_power, cases, "plans"), strict=True):
        _, baseline, gain, actions, _ = _PLANS[name]
        is_met = study.quick or abs(power - 0.8) <= _POWER_TOLERANCE
        rows.append([name, baseline, gain, actions, f"{size:,}", f"{power:.2f}", is_met])
    return study.table("plans", ["Outcome", "Baseline", "Gain", "Arms", "Planned", "Power"], rows)
