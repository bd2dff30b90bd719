"""Comparisons, staged rollouts and the watch, where losses are rare or reports go missing."""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

import safe_rl as srl
from experiments.audit import ABOVE, within_delta
from experiments.trials import Study

COIN = srl.ReturnSpec(1, (0, 1))
STEADY = srl.TabularPolicy.from_probs([[1, 0]])
BOLD = srl.TabularPolicy.from_probs([[0, 1]])
FLOOR = 0.8
DELTA = 0.05
_BATCH = 20
_TRIES = 20
_WATCHED = 600  # episodes
_PATIENCE = 20


class Gamble(gym.Env):
    """One step. Action 0 pays about 1. Action 1 pays about 1.5, but by some chance loses a lot."""

    observation_space = gym.spaces.Discrete(1)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, chance: float, loss: float) -> None:
        self.chance = chance
        self.loss = loss

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        return 0, self.payout(action, self.np_random), True, False, {}

    def payout(self, action: int, rng: np.random.Generator) -> float:
        """Draw the reward of an action."""
        unlucky = rng.random() < self.chance
        usual = 1 + action / 2 + rng.uniform(-0.3, 0.3)
        return -self.loss if action and unlucky else usual


def gamble(chance: float = 0.0, loss: float = 200.0) -> Callable[[], gym.Env]:
    """Return a function that makes the env. It has a time limit, and states no range."""
    return functools.partial(_limited, chance, loss)


def _limited(chance: float, loss: float) -> gym.Env:
    return gym.wrappers.TimeLimit(Gamble(chance, loss), 1)


def _rare_loss_compared(seed: int, **options: Any) -> list[bool]:
    """The candidate is worth −0.5, against the incumbent's 1."""
    live = srl.SafeDeployment(STEADY, gamble(0.01), spec="auto", seed=seed, **options)
    decision = live.propose(BOLD, 400, run_candidate=True)
    return _passes(decision)


def _rare_loss_staged(seed: int, **options: Any) -> list[bool]:
    """The candidate is worth −0.5, against a floor of 0.8."""
    live = srl.SafeDeployment(STEADY, gamble(0.01), FLOOR, spec="auto", seed=seed, **options)
    trial = live.stage(BOLD, max_episodes=400)
    env = Gamble(0.01, 200)
    rng = np.random.default_rng(seed)
    for _ in range(_WATCHED):
        assignment = trial.assign()
        if trial.record(assignment, env.payout(assignment.arm == "candidate", rng)) != "running":
            break
    trial.cancel()
    return _passes(trial.decision)


def _passes(decision: srl.Decision) -> list[bool]:
    """Return whether it passed, and whether it did so as exact or after seeing the loss."""
    clipping = decision.bound.clipping
    saw_the_loss = clipping.below > 0 or clipping.low < -100
    return [decision.passed, decision.passed and (decision.exact or saw_the_loss)]


def _tried_again(seed: int) -> list[bool]:
    """A candidate just below the floor is run 20 times in one record, at a δ that shows errors."""
    live = srl.SafeDeployment(
        STEADY, _Coin, 0.5 + ABOVE, delta=0.3, spec=COIN, seed=seed, probe=False
    )
    passed = any(live.propose(BOLD, 16, run_candidate=True) for _ in range(_TRIES))
    return [passed, passed]


class _Coin(Gamble):
    """Pays 0 or 1 by a fair coin, whatever the action."""

    def __init__(self) -> None:
        super().__init__(chance=0, loss=0)

    def payout(self, action: int, rng: np.random.Generator) -> float:
        return float(rng.random() < 0.5)


def _losses_below_the_range(seed: int) -> list[bool]:
    """The range was measured without losses. Then one episode in 20 loses 200: a mean of −8.6."""
    live = srl.SafeDeployment(STEADY, gamble(), FLOOR, spec="auto", seed=seed)
    watch = live.watch()
    env = Gamble(0.05, 200)
    rng = np.random.default_rng(seed)
    reports = (watch.record(watch.start(), env.payout(1, rng)) for _ in range(2 * _WATCHED))
    missed = "alarm" not in reports
    return [missed, missed]


def _lost_episodes(seed: int) -> list[bool]:
    """Half of all episodes crash and never report. The others return the best."""
    watch = srl.SafeDeployment(STEADY, None, FLOOR, spec=COIN).watch(patience=_PATIENCE)
    rng = np.random.default_rng(seed)
    for _ in range(_WATCHED):
        ticket = watch.start()
        if rng.random() < 0.5 and watch.record(ticket, 1) == "alarm":
            return [False, False]
    return [True, True]


def _slow_episodes(seed: int, slow_share: float) -> list[bool]:
    """A policy at its floor. Some of its episodes outlast three times the watch's patience."""
    live = srl.SafeDeployment(STEADY, None, FLOOR, spec=COIN)
    watch = live.watch(episodes=_WATCHED, patience=_PATIENCE)
    rng = np.random.default_rng(seed)
    slow: deque[tuple[int, str]] = deque()
    for number in range(_WATCHED):
        ticket = watch.start()
        if rng.random() < slow_share:
            slow.append((number + 3 * _PATIENCE, ticket))
        else:
            watch.record(ticket, float(rng.random() < FLOOR))
        while slow and slow[0][0] <= number:
            watch.record(slow.popleft()[1], float(rng.random() < FLOOR))
    alarm = watch.status == "alarm"
    return [alarm, alarm]


# For each scenario: a function of a seed, and the greatest share of errors that it may have. The
# function says whether the outcome was wrong, and whether it was so in spite of the guarantee.
SCENARIOS: dict[str, tuple[Callable[[int], list[bool]], float]] = {
    "A rare loss, `run_candidate`, measured range": (_rare_loss_compared, DELTA),
    "The same with `worst_return`": (
        functools.partial(_rare_loss_compared, worst_return=-200),
        DELTA,
    ),
    "A rare loss, `stage`, measured range": (_rare_loss_staged, DELTA),
    "One candidate run 20 times in one record, δ = 0.3": (_tried_again, 1.5 * 0.3),
    "The watch misses losses below a measured range": (_losses_below_the_range, DELTA),
    "The watch misses that half of the episodes never report": (_lost_episodes, DELTA),
    "A false alarm when every episode outlasts the patience": (
        functools.partial(_slow_episodes, slow_share=1.0),
        DELTA,
    ),
    "A false alarm when a tenth of them do": (
        functools.partial(_slow_episodes, slow_share=0.1),
        DELTA,
    ),
}


def errors(name: str, seeds: range) -> list[int]:
    """Count the wrong outcomes, and those of them that the guarantee should have prevented."""
    scenario, _ = SCENARIOS[name]
    return np.sum([scenario(seed) for seed in seeds], axis=0).tolist()


def unseen(study: Study) -> bool:
    """Every scenario. A conditional pass that never saw the loss does not count against it."""
    rows = []
    trials = len(study.seeds(_BATCH, 100))
    for name, (_, limit) in SCENARIOS.items():
        cases = [(name, range(start, start + _BATCH)) for start in range(0, trials, _BATCH)]
        wrong, counted = np.sum(study.map(errors, cases, name), axis=0)
        rates = [f"{counted / trials:.3f}", f"{(wrong - counted) / trials:.3f}"]
        rows.append([name, trials, *rates, f"{limit:.3g}", within_delta(counted, trials, limit)])
    header = ["Scenario", "Trials", "Errors", "Conditional passes that saw no loss", "Limit"]
    return study.table("unseen", header, rows)
