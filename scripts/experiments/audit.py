"""False-pass rates against exact values. The threshold is always just above the truth."""

from typing import Any

import numpy as np
from scipy import stats

import safe_rl as srl
from experiments.problems import PROBLEMS, TRAPS
from experiments.trials import Study
from safe_rl import search
from safe_rl.estimators import Stopped
from safe_rl.search.upcoming import UpcomingTest

DELTA = 0.05
ABOVE = 1e-9
_BATCH = 50
EXACT: dict[str, dict[str, Any]] = {
    "auto, Gaffke": {},
    "auto, Gaffke, incumbent": {"rho_minus": "incumbent"},
    "NPDIS, Gaffke": {"estimator": "npdis"},
    "IS, Gaffke": {"estimator": "is"},
    "PDIS, Gaffke": {"estimator": "pdis"},
    "stopped, Gaffke": {"estimator": Stopped(cap=4, centre=0.7)},
    "IS, CUT": {"estimator": "is", "bound": "cut"},
    **{
        f"NPDIS, {bound}": {"estimator": "npdis", "bound": bound.lower()}
        for bound in ("betting", "CUT", "CUT+AM", "AM", "CH", "MPeB", "BM")
    },
}
APPROXIMATE: dict[str, dict[str, Any]] = {
    "NPDIS, t-test": {"estimator": "npdis", "bound": "ttest"},
    "NPDIS, BCa": {"estimator": "npdis", "bound": "bca"},
    "WIS, BCa": {"estimator": "wis", "bound": "bca"},
    "CWPDIS, BCa": {"estimator": "cwpdis", "bound": "bca"},
    "IS, BEA": {"estimator": "is", "bound": "bea"},
}
_METHODS = EXACT | APPROXIMATE
_RULED_OUT = ("single behaviour policy", "that one policy", "lack support")


def within_delta(false_passes: int, trials: int, delta: float = DELTA) -> bool:
    """Whether a rate of δ could give this count: a one-sided binomial test at the 0.1% level."""
    return false_passes <= stats.binom.ppf(0.999, trials, delta)


def gate_trials(name: str, methods: list[str], seeds: range) -> np.ndarray:
    """(seeds, methods, 2): whether the gate passed, and the truth less the bound; or NaN."""
    problem = PROBLEMS[name]
    truth = problem.value(problem.candidate)
    gain = truth - problem.value(problem.behaviors[0])
    results = np.full((len(seeds), len(methods), 2), np.nan)
    for row, seed in zip(results, seeds, strict=True):
        data = problem.log(seed)
        for cell, method in zip(row, methods, strict=True):
            relative = "rho_minus" in _METHODS[method]
            level = {"margin": -gain - ABOVE} if relative else {"rho_minus": truth + ABOVE}
            try:
                decision = srl.SafetyGate(**_METHODS[method], **level, seed=seed).test(
                    problem.candidate, data
                )
            except ValueError as error:
                if not any(reason in str(error) for reason in _RULED_OUT):
                    raise
            else:
                cell[:] = decision.passed, (gain if relative else truth) - decision.bound.lower
    return results


def _measure(study: Study, methods: list[str], trials: int) -> dict[str, np.ndarray]:
    batches = [range(start, start + _BATCH) for start in range(0, trials, _BATCH)]
    return {
        name: np.concatenate(study.map(gate_trials, [(name, methods, b) for b in batches], name))
        for name in PROBLEMS
    }


def gates(study: Study) -> bool:
    """Every method on every problem, and the default's gap beside plain NPDIS's."""
    rows = []
    for methods, trials in (
        (EXACT, len(study.seeds(50, 500))),
        (APPROXIMATE, len(study.seeds(50, 200))),
    ):
        results = _measure(study, list(methods), trials)
        for index, method in enumerate(methods):
            counts = np.array([result[:, index, 0].sum() for result in results.values()])
            cells = ["–" if np.isnan(count) else f"{count / trials:.3f}" for count in counts]
            held = within_delta(np.nanmax(counts), trials)
            label = "exact" if methods is EXACT else "approximate"
            rows.append([method, label, trials, *cells, held or methods is APPROXIMATE])
        if methods is EXACT:
            ours, plain = (list(EXACT).index(m) for m in ("auto, Gaffke", "NPDIS, Gaffke"))
            gaps = {n: np.median(r[:, [ours, plain], 1], axis=0) for n, r in results.items()}
    sound = study.table("gates", ["Method", "Label", "Trials", *PROBLEMS], rows)
    rows = [
        [name, f"{a:.3g}", f"{b:.3g}", f"{a / b:.2f}", a <= 1.25 * b]
        for name, (a, b) in gaps.items()
    ]
    return study.table("gaps", ["Problem", "Default", "NPDIS, Gaffke", "Ratio"], rows) and sound


def _leaky_improve(policy: srl.Policy, data: srl.Episodes, rho_minus: float, seed: int) -> bool:
    """What must never be done: search and test on the same episodes, hiding that from the gate."""
    gate = srl.SafetyGate(rho_minus)
    proposal = search.named("gradient").propose(
        policy, data, UpcomingTest.of(gate.plan(), data.spec, data.behaviors), seed, 1
    )
    return gate.examine(proposal.rungs, data)[0].passed


def whole_trials(name: str, procedure: str, seeds: range) -> list[int]:
    """False passes, and the chances that the procedure had to make one."""
    problem, best = TRAPS[name]
    start = problem.behaviors[0]
    rho_minus = best + ABOVE
    outcomes = []
    kind, _, variant = procedure.partition(", ")
    for seed in seeds:
        if kind == "improve":
            outcomes.append(
                srl.improve(start, problem.log(seed), rho_minus, seed=seed, search=variant).passed
            )
        elif kind == "leaky":
            outcomes.append(_leaky_improve(start, problem.log(seed), rho_minus, seed))
        else:
            options = {
                "keep_test_set": variant == "kept test set",
                "seed": seed,
                "spec": problem.spec,
            }
            budget = "run" if variant == "whole run" else "test"
            agent = getattr(srl, kind)(start, problem.env(), rho_minus, budget=budget, **options)
            passes = [record.decision.passed for record in agent.learn(total_episodes=500).history]
            outcomes += [any(passes)] if budget == "run" else passes
    return [sum(outcomes), len(outcomes)]


def wholes(study: Study) -> bool:
    """`improve` and the agents from end to end, and a leaky procedure that the audit must catch."""
    rows = []
    for procedure, trials, expected in (
        ("improve, gradient", 1000, "exact"),
        ("improve, cma", 100, "exact"),
        ("Daedalus, each iteration", 200, "exact"),
        ("Daedalus, whole run", 200, "exact"),
        ("Daedalus, kept test set", 100, "approximate"),
        ("Daedalus2, each iteration", 100, "approximate"),
        ("leaky, tests on its training episodes", 100, "unsound on purpose"),
    ):
        batches = [range(s, s + _BATCH) for s in range(0, len(study.seeds(_BATCH, trials)), _BATCH)]
        counts = [
            np.sum(
                study.map(whole_trials, [(name, procedure, b) for b in batches], procedure), axis=0
            )
            for name in TRAPS
        ]
        held = all(within_delta(*count) for count in counts)
        met = expected == "approximate" or held == (expected == "exact")
        rates = (f"{a / b:.3f}" for a, b in counts)
        rows.append([procedure, expected, counts[0][1], *rates, met])
    return study.table("wholes", ["Procedure", "Label", "Chances", *TRAPS], rows)
