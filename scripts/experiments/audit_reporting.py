"""False promotions of a live deployment, when the time of a report depends on its outcome."""

import dataclasses
import time
import warnings
from typing import Any
from unittest import mock

import numpy as np

import safe_rl as srl
from experiments.audit import DELTA, within_delta
from experiments.trials import Study
from safe_rl.estimators.importance import IS
from safe_rl.gate import Rung
from safe_rl.search import SEARCHES
from safe_rl.search.base import Search
from safe_rl.search.proposal import Proposal

_IN_FLIGHT = 64
_WAIT = 100  # ticks of a clock on which one episode begins at each
_NEVER = -1
_STATES = 2


@dataclasses.dataclass(frozen=True)
class Scenario:
    """When each outcome is reported. Action 1 is a hair worse, so every promotion is false.

    Attributes:
        failure_delay: The ticks until a failure is reported.
        success_delay: The ticks until a success is reported.
        lost_after: An action whose successes are never reported.
    """

    failure_delay: int = 0
    success_delay: int = 0
    default_reward: float | None = None
    rho_minus: float | str = 0.5 + 1e-9
    lost_after: int | None = None
    delta: float = DELTA


SCENARIOS = {
    "Failures report first": Scenario(success_delay=_IN_FLIGHT),
    "Failures report last": Scenario(failure_delay=_IN_FLIGHT),
    "Failures never report": Scenario(failure_delay=_NEVER),
    "The same, with `default_reward=0`": Scenario(failure_delay=_NEVER, default_reward=0.0),
    'Against `"incumbent"`, one action\'s successes never report': Scenario(
        rho_minus="incumbent", lost_after=0
    ),
    "Failures last, with δ = 0.6, for many promotions across 64 in flight": Scenario(
        failure_delay=_IN_FLIGHT, delta=0.6
    ),
}


class _Eager(Search):
    """Proposes action 1 a little more often, and always hopes for a pass, so that tests abound."""

    train_fraction = 0.1
    proposes_only_gains = True

    def propose(self, policy: Any, *_: Any) -> Proposal:
        leaning = policy.probs * [1, 1.3]
        candidate = srl.TabularPolicy.from_probs(leaning / leaning.sum(axis=1, keepdims=True))
        return Proposal([Rung(candidate, IS)], promising=True)


def promotions(name: str, seed: int, episodes: int) -> list[int]:
    """Return the iterations, the tests and the promotions of one deployment."""
    scenario = SCENARIOS[name]
    start = srl.TabularPolicy.from_probs([[0.5, 0.5]] * _STATES)
    spec = srl.ReturnSpec(1, (0, 1))
    with mock.patch.dict(SEARCHES, eager=_Eager()):
        agent = srl.Daedalus(
            start, None, scenario.rho_minus, scenario.delta, search="eager", spec=spec, seed=seed
        )
    rng = np.random.default_rng(seed)
    due: dict[int, list[Any]] = {}
    decisions = []
    tick = 0

    def clock() -> float:
        return float(tick)

    with (
        mock.patch.object(time, "time", clock),
        mock.patch.dict(SEARCHES, eager=_Eager()),
        warnings.catch_warnings(action="ignore"),
    ):
        live = agent.deploy(None, wait=_WAIT, default_reward=scenario.default_reward)
        for tick in range(episodes):
            action = live.act(rng.integers(_STATES), episode=tick, rng=rng).action
            success = rng.random() < 0.5 - 1e-9 * action
            delay = scenario.success_delay if success else scenario.failure_delay
            if delay != _NEVER and not (success and action == scenario.lost_after):
                due.setdefault(tick + delay, []).append((tick, success))
            for episode, reward in due.pop(tick, []):
                live.reward(episode, reward, done=True)
            if tick % 20 == 0:
                decisions += live.learn()
    return [len(decisions), sum(each.tested for each in decisions), sum(map(bool, decisions))]


def reporting(study: Study) -> bool:
    """The promotions, which may be at most a share δ of the tests."""
    rows = []
    for name, scenario in SCENARIOS.items():
        cases = [(name, seed, 1200) for seed in study.seeds(2, 30)]
        iterations, tests, passes = np.sum(study.map(promotions, cases, name), axis=0)
        is_met = within_delta(passes, tests, scenario.delta)
        rows.append([name, iterations, tests, passes, is_met])
    return study.table("reporting", ["Scenario", "Iterations", "Tests", "False promotions"], rows)
