"""Error rates of what reads episodes as they come: comparisons, staged rollouts and the watch."""

import heapq
from collections.abc import Callable
from typing import Any

import numpy as np

import safe_rl as srl
from experiments.audit import ABOVE, within_delta
from experiments.audit_floors import Arms, limited
from experiments.trials import Study

COIN = srl.ReturnSpec(1, (0, 1))
OLD, NEW = (srl.TabularPolicy.from_probs([row] * 4) for row in ([1, 0], [0, 1]))
FLOOR = 0.8
_PERIOD = 1000
_IN_FLIGHT = 64
_BATCH = 20
_TAIL = "long lower tail"


def _compared(seed: int, relative: bool, automatic: bool) -> bool:
    """Just below the threshold by the raw return; or, with an automatic range, by the clipped."""
    arms = Arms(_TAIL)
    spec = "auto" if automatic else srl.ReturnSpec(3, (-8, 1))

    def propose(low: float, high: float, episodes: int) -> srl.Decision:
        old, new = (arms.value(policy, low, high) for policy in (OLD, NEW))
        level = {"margin": old - new - ABOVE} if relative else {"rho_minus": new + ABOVE}
        live = srl.SafeDeployment(OLD, lambda: limited(_TAIL), spec=spec, seed=seed, **level)
        return live.propose(NEW, episodes, run_candidate=True)

    # One seed gives one range, so a first test shows which the second will have.
    clipping = propose(-np.inf, np.inf, 80).bound.clipping if automatic else None
    return propose(*((clipping.low, clipping.high) if clipping else (-np.inf, np.inf)), 400).passed


def traffic(
    start: Callable[[], tuple[Any, float]], episodes: int, rng: np.random.Generator, slow: float
) -> Any:
    """Yields (ticket, 0 or 1) as episodes finish. Those that end in `slow` outlast 64 others."""
    running: list[tuple[float, int, Any, float]] = []
    for number in range(episodes):
        ticket, chance = start()
        outcome = float(rng.random() < chance)
        heapq.heappush(running, (number + _IN_FLIGHT * (outcome == slow), number, ticket, outcome))
        while running and running[0][0] <= number:
            yield heapq.heappop(running)[2:]
    yield from (entry[2:] for entry in sorted(running))


def _staged(seed: int, failures: str) -> bool:
    """The candidate is worth a hair less than the incumbent's 0.7 less the margin."""
    live = srl.SafeDeployment(OLD, None, margin=0.2 - ABOVE, spec=COIN, seed=seed)
    trial = live.stage(NEW, max_episodes=300)

    def start() -> tuple[srl.Assignment, float]:
        assignment = trial.assign()
        return assignment, 0.5 if assignment.arm == "candidate" else 0.7

    slow = 0 if failures == "late" else np.nan
    for assignment, outcome in traffic(start, 800, np.random.default_rng(seed), slow):
        # Losing the candidate's failures and the incumbent's successes flatters it the most.
        lost = failures == "never" and outcome == (assignment.arm == "incumbent")
        status = trial.abandon(assignment) if lost else trial.record(assignment, outcome)
        if status != "running":
            break
    return trial.status == "promoted"


def _watched(seed: int, slow: float) -> bool:
    watch = srl.SafeDeployment(OLD, None, spec=COIN).watch(FLOOR, _PERIOD)
    reports = traffic(lambda: (watch.start(), FLOOR), _PERIOD, np.random.default_rng(seed), slow)
    return any(watch.record(*report) == "alarm" for report in reports)


COMPARISONS: dict[str, Callable[[int], bool]] = {
    "Running the candidate, against a number": lambda s: _compared(s, False, False),
    'Running both, against `"incumbent"`': lambda s: _compared(s, True, False),
    'The same with `spec="auto"`': lambda s: _compared(s, True, True),
}
ROLLOUTS: dict[str, Callable[[int], bool]] = {
    'A staged rollout against `"incumbent"`': lambda s: _staged(s, "on time"),
    "The same, when failures report late": lambda s: _staged(s, "late"),
    "The same, when its failures and the incumbent's successes never report": lambda s: _staged(
        s, "never"
    ),
}
WATCHES: dict[str, Callable[[int], bool]] = {
    "The watch, on a policy at its floor": lambda s: _watched(s, np.nan),
    "The same, with 64 in flight and failures first": lambda s: _watched(s, 1),
}
SCENARIOS = COMPARISONS | ROLLOUTS | WATCHES


def passes(name: str, seeds: range) -> int:
    """The false passes, or the false alarms."""
    return sum(map(SCENARIOS[name], seeds))


def live(study: Study) -> bool:
    """Every scenario."""
    rows = []
    trials = len(study.seeds(_BATCH, 100))
    for name in SCENARIOS:
        cases = [(name, range(start, start + _BATCH)) for start in range(0, trials, _BATCH)]
        count = sum(study.map(passes, cases, name))
        rows.append([name, trials, f"{count / trials:.3f}", within_delta(count, trials)])
    return study.table("live", ["Procedure", "Trials", "Errors"], rows)
