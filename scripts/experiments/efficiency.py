"""Episodes needed to pass half the time: the default beside the thesis's NPDIS with CUT."""

import functools

import numpy as np

import safe_rl as srl
from experiments.learning import BASELINE_VALUES, CAR, GRID, MARKETING, SIMPLE, true_value
from experiments.problems import NEAR_BEHAVIOR, NEAR_CANDIDATE
from experiments.trials import Study
from safe_rl.envs.gridworld import towards_goal
from safe_rl.envs.marketing import DigitalMarketing
from safe_rl.envs.mountain_car import MountainCarRepeat

METHODS = {"default": {}, "thesis": {"estimator": "npdis", "bound": "cut"}}


@functools.cache
def pair(env: str) -> tuple[srl.Policy, srl.Policy]:
    """The behaviour policy and the candidate of a domain."""
    if env == GRID:
        return NEAR_BEHAVIOR, NEAR_CANDIDATE
    if env == SIMPLE:
        candidate = towards_goal(0.9)
    elif env == MARKETING:
        candidate = DigitalMarketing().reference_policy()
    else:
        candidate = srl.Mixture(srl.baseline_policy(env), pumping_policy(), 0.5)
    return srl.baseline_policy(env), candidate


def pumping_policy() -> srl.Policy:
    """Push the way that the car is moving: about 8 decisions, near the thesis's candidate's 7."""
    car = MountainCarRepeat()
    weights = [[0, 0, 0], [-20, 0, 20], [0, -2, 0]]
    return srl.LinearPolicy(
        car.observation_space, car.action_space, weights=weights, fourier_order=0
    )


def _bounds(env: str, method: str, episodes: int, seeds: range) -> list[float]:
    behavior, candidate = pair(env)
    logs = (srl.collect(env, behavior, episodes, seed=seed) for seed in seeds)
    return [srl.hcope(candidate, data, **METHODS[method]).lower for data in logs]


def episodes_needed(study: Study, env: str, method: str, rho_minus: float) -> float:
    """Where the median bound crosses `rho_minus`, interpolated between sizes a factor √2 apart."""

    @functools.cache
    def margin(rung: int) -> float:
        episodes = round(2 ** (rung / 2))
        trials = len(study.seeds(10, int(np.clip(1_000_000 // episodes, 40, 400))))
        cases = [(env, method, episodes, range(half, trials, 2)) for half in range(2)]
        return (
            np.median(np.concatenate(study.map(_bounds, cases, f"{env} {method} {episodes}")))
            - rho_minus
        )

    rung = 6
    while margin(rung) < 0:
        rung += 4 if rung < 22 else 2
    while margin(rung - 1) >= 0:
        rung -= 1
    return 2 ** ((rung - margin(rung) / (margin(rung) - margin(rung - 1))) / 2)


def efficiency(study: Study) -> bool:
    """The ratio on each domain, with `rho_minus` at the behaviour policy's value."""
    rows = []
    for env, target in ((SIMPLE, 10), (GRID, 30), (CAR, 3), (MARKETING, 3)):
        rho_minus = BASELINE_VALUES.get(env) or true_value(env, pair(env)[0])
        ours, theirs = (episodes_needed(study, env, method, rho_minus) for method in METHODS)
        values = f"{rho_minus:.3g} → {true_value(env, pair(env)[1]):.3g}"
        ratio = theirs / ours
        rows.append(
            [
                env,
                values,
                f"{ours:,.0f}",
                f"{theirs:,.0f}",
                f"{ratio:.1f}",
                ratio >= target,
            ]
        )
    header = [
        "Environment",
        "Behaviour → candidate",
        "Default",
        "NPDIS, CUT",
        "Ratio",
    ]
    return study.table("efficiency", header, rows)
