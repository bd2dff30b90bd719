"""The search for how far one can safely move from the incumbent towards a given policy."""

import dataclasses
import functools

import numpy as np

from safe_rl.data.episodes import Episodes
from safe_rl.estimators.trace import Trace, trace
from safe_rl.policies import Policy
from safe_rl.policies.mixture import towards
from safe_rl.search import ladder
from safe_rl.search.base import Search
from safe_rl.search.proposal import Proposal
from safe_rl.search.upcoming import UpcomingTest

# The candidate's shares to try. The grid is arbitrary. It is finer near 0, where the logs of a
# very different incumbent still cover the mixture.
_WEIGHTS = (0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
_IF_UNCOVERED = (
    "More episodes may cover a mixture. Running the candidate in a simulator (run_candidate=True, "
    "--run-candidate) and a staged rollout need no cover."
)


class BlendSearch(Search):
    """A `BlendSearch` proposes mixtures that give `candidate` a growing share of the actions."""

    train_fraction = 0.15  # these episodes only order the mixtures and choose their estimators

    def __init__(self, candidate: Policy) -> None:
        self.candidate = candidate

    def propose(
        self, policy: Policy, train: Episodes, upcoming: UpcomingTest, seed: int, n_jobs: int | None
    ) -> Proposal:
        # Mixing once cuts each side down to the number of parts that a mixture allows.
        halves = towards(policy, self.candidate, 0.5)

        def policy_at(weight: float) -> Policy:
            return self.candidate if weight == 1 else towards(halves.base, halves.other, weight)

        trace_at = functools.partial(
            _mixed_trace, trace(halves.base, train), trace(halves.other, train)
        )
        laid = ladder.lay(
            _WEIGHTS, upcoming, trace_at=trace_at, policy_at=policy_at, only_gains=False
        )
        weights = _WEIGHTS[-len(laid.rungs) :]  # the ladder leaves out only the lowest ones
        rungs = [
            dataclasses.replace(rung, weight=weight, if_uncovered=_IF_UNCOVERED)
            for rung, weight in zip(laid.rungs, weights, strict=True)
        ]
        return Proposal(rungs, promising=laid.promising)


def _mixed_trace(base: Trace, other: Trace, weight: float) -> Trace:
    """Return the trace of (1 − weight)·base + weight·other, without scoring a policy again."""
    if weight == 1:
        return other

    def mix(log_base: np.ndarray, log_other: np.ndarray) -> np.ndarray:
        return np.logaddexp(log_base + np.log1p(-weight), log_other + np.log(weight))

    log_ratios = mix(base.log_ratios, other.log_ratios)
    if base.log_max_ratios is None or other.log_max_ratios is None:
        return Trace(base.data, log_ratios, None, [])
    log_max_ratios = mix(base.log_max_ratios, other.log_max_ratios)
    return Trace(base.data, log_ratios, log_max_ratios, [mix(base.table, other.table)])
