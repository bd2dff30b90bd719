"""Ways to a false pass through the gate's memory, the betting bound and staged rollouts."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

import safe_rl as srl

COIN = srl.ReturnSpec(1, (0, 1))


def clicks(rng: np.random.Generator, n: int, rates: tuple[float, float]) -> pd.DataFrame:
    """A fair coin picks one of two offers. The candidate picks the second nine times in ten."""
    offer = rng.integers(2, size=n)
    log = pd.DataFrame({"episode": np.arange(n), "action": offer, "action_prob": 0.5})
    return log.assign(reward=1.0 * (rng.random(n) < np.take(rates, offer)), new=0.1 + 0.8 * offer)


def corrupt_probability(seed: int, value: float | None = None) -> srl.Decision:
    """One rewarded row's probability lies between 1e-3 and 1e-13. The true gain is −0.008."""
    rng = np.random.default_rng(seed)
    log = clicks(rng, 2000, (0.51, 0.49))
    log.loc[(log.reward * log.new).idxmax(), "action_prob"] = value or 10 ** rng.uniform(-13, -3)
    data = srl.read_episodes(log, spec=COIN, behavior="coin")
    return srl.SafetyGate("incumbent").test("new", data)


def sorted_log(seed: int) -> srl.Decision:
    """The rewarded rows come first."""
    rng = np.random.default_rng(seed)
    log = clicks(rng, 1000, (0.2, 0.2)).assign(new=0.5).drop(columns="episode")
    log = log.sort_values("reward", ascending=False, ignore_index=True)
    return srl.SafetyGate(0.2001, bound="betting").test("new", srl.read_episodes(log, spec=COIN))


def learning_log(seed: int, *, in_start_order: bool = True) -> srl.Episodes:
    """An ε-greedy logger chases the noise of six equal actions in each of 25 states."""
    rng = np.random.default_rng(seed)
    n = 2500
    states = rng.integers(25, size=n)
    rewards = rng.integers(2, size=n)
    draws = rng.random(n)
    paid = np.ones((25, 6))
    tried = np.full((25, 6), 2.0)
    chances = np.empty((n, 6))
    actions = np.empty(n, dtype=int)
    for row, state in enumerate(states):
        rates = paid[state] / tried[state]
        best = rates == rates.max()
        chances[row] = 0.03 + 0.82 * best / best.sum()
        actions[row] = min(np.searchsorted(chances[row].cumsum(), draws[row]), 5)
        paid[state, actions[row]] += rewards[row]
        tried[state, actions[row]] += 1
    return srl.Episodes.from_steps(
        episode=seed * n + np.arange(n),
        obs=states,
        action=actions,
        reward=rewards,
        action_prob=chances[np.arange(n), actions],
        action_probs=chances,
        in_start_order=in_start_order,
        spec=COIN,
    )


def learning_logger(seed: int) -> srl.Decision:
    """Every policy is worth 0.5."""
    return srl.improve("TabularPolicy", learning_log(seed), 0.5001, bound="betting")


def growing_log(seed: int, bound: str = "betting") -> srl.Decision:
    """Ten looks, until one passes."""
    log = clicks(np.random.default_rng(seed), 1000, (0.5, 0.5))
    gate = srl.SafetyGate(0.5001, bound=bound)
    for size in range(100, 1001, 100):
        if decision := gate.test("new", srl.read_episodes(log[:size], spec=COIN)):
            break
    return decision


def failures_kill_the_server(seed: int) -> srl.Decision:
    """A candidate worth 0.7 is staged against 0.8, and each of its failures ends the process."""
    rng = np.random.default_rng(seed)
    old, new = (srl.TabularPolicy.from_probs([row]) for row in ([1, 0], [0, 1]))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "live")
        trial = srl.SafeDeployment(old, None, 0.8, spec=COIN, path=path, seed=seed).stage(
            new, max_episodes=40
        )
        while trial.status == "running":
            assignment = trial.assign()
            if assignment.arm == "candidate" and rng.random() < 0.3:
                trial = srl.SafeDeployment.load(path).trial
                trial.abandon()
            else:
                trial.record(assignment, 1.0)
        return trial.decision


SCENARIOS: dict[str, Callable[[int], srl.Decision]] = {
    "One corrupt probability": corrupt_probability,
    "Betting on a log sorted by reward": sorted_log,
    "`improve` with betting, on a learning logger's log": learning_logger,
    "Ten looks at a growing log, with betting": growing_log,
    "Ten looks at a growing log, with the default bound": lambda seed: growing_log(seed, "gaffke"),
    "A staged candidate whose failures take the server down": failures_kill_the_server,
}
