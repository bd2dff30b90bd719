"""How far one can safely move towards a given policy."""

import dataclasses

import numpy as np

from safe_rl.data.episodes import Episodes
from safe_rl.estimators.trace import Trace, trace
from safe_rl.policies import Policy
from safe_rl.policies.mixture import towards
from safe_rl.search import ladder
from safe_rl.search.base import Search
from safe_rl.search.goal import Proposal, TestForecast

_WEIGHTS = (0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
_STAGE = (
    "More episodes may cover a mixture. Running the candidate in a simulator (run_candidate=True, "
    "--run-candidate) and a staged rollout need no cover."
)


class Blend(Search):
    """A ladder of mixtures that move from the incumbent to `candidate`."""

    train_fraction = 0.15  # these episodes only order the mixtures and choose their estimators

    def __init__(self, candidate: Policy) -> None:
        self.candidate = candidate

    def propose(
        self, policy: Policy, train: Episodes, goal: TestForecast, seed: int, n_jobs: int | None
    ) -> Proposal:
        sides = towards(policy, self.candidate, 0.5)  # each within the size that a mixture allows
        ends = [trace(side, train) for side in (sides.base, sides.other)]

        def forecast(weight: float) -> Trace:
            def mix(first: np.ndarray, second: np.ndarray) -> np.ndarray:
                return np.logaddexp(first + np.log1p(-weight), second + np.log(weight))

            if weight == 1:
                return ends[1]
            first, second = (end.log_max_ratios for end in ends)
            largest = None if first is None or second is None else mix(first, second)
            tables = [] if largest is None else [mix(*(end.table for end in ends))]
            return Trace(ends[0].data, mix(*(end.log_ratios for end in ends)), largest, tables)

        def build(weight: float) -> Policy:
            return self.candidate if weight == 1 else towards(sides.base, sides.other, weight)

        laid = ladder.lay(_WEIGHTS, forecast, build, goal, climbing=False)
        rungs = [
            dataclasses.replace(rung, weight=weight, if_uncovered=_STAGE)
            for rung, weight in zip(laid.rungs, _WEIGHTS[-len(laid.rungs) :], strict=True)
        ]
        return Proposal(rungs, laid.promising)
