"""The self-normalised estimators, which divide by the sum of the weights.

They have less variance than plain importance sampling. They are biased, so never exact.
"""

import warnings

import numpy as np

from safe_rl.bounds.base import BoundMethod
from safe_rl.data.returns import ReturnSpec
from safe_rl.estimators import weighted
from safe_rl.estimators.base import Estimator
from safe_rl.estimators.samples import SelfNormalisedSamples
from safe_rl.estimators.trace import Trace
from safe_rl.objectives.outcomes import Outcome


class WeightedImportanceSampling(Estimator):
    """WIS (3.21) is the mean of the episodes' outcomes, weighted by their final weights."""

    name = "wis"

    def _per_decision(self, trace: Trace, outcome: Outcome) -> weighted.SelfNormalisedSum | None:
        return None

    def samples(
        self, trace: Trace, outcome: Outcome, max_ratio: float = np.inf
    ) -> SelfNormalisedSamples:
        outcomes = outcome.normalised(trace.data)
        return SelfNormalisedSamples(
            values=weighted.linearised(trace.final_log_weights, outcomes),
            low=-np.inf,
            high=np.inf,
            log_weights=trace.final_log_weights,
            outcomes=outcomes,
            per_decision=self._per_decision(trace, outcome),
        )

    def estimate(self, trace: Trace, outcome: Outcome) -> float:
        if trace.final_log_weights.max() == -np.inf:
            warnings.warn("no logged episode is possible under this policy", stacklevel=3)
        return super().estimate(trace, outcome)

    def objection(self, bound: BoundMethod) -> str | None:
        if bound.of_statistic is None:
            return "a weighted estimator is biased and has no per-episode samples; use bound='bca'"
        return None


class ConsistentWeightedPerDecision(WeightedImportanceSampling):
    """CWPDIS (3.26) takes a weighted mean of the rewards at each step, and sums those means."""

    name = "cwpdis"
    needs_memory = True
    by_step = True

    def _per_decision(self, trace: Trace, outcome: Outcome) -> weighted.SelfNormalisedSum:
        return weighted.cwpdis(trace, outcome)


class WeightedPerDecision(Estimator):
    """WPDIS (3.25) takes one weighted mean over all steps of all episodes.

    It is inconsistent: it tends to the return divided by Σγᵗ. It is offered only for comparison.
    """

    name = "wpdis"
    by_step = True

    def samples(
        self, trace: Trace, outcome: Outcome, max_ratio: float = np.inf
    ) -> SelfNormalisedSamples:
        raise ValueError("WPDIS gives an estimate only; use cwpdis with bca")

    def estimate(self, trace: Trace, outcome: Outcome) -> float:
        warnings.warn("WPDIS is inconsistent: more data does not make it right", stacklevel=3)
        data = trace.data
        weights = weighted.relative_weights(trace.log_weights)
        total_weight = weights @ outcome.spec.discounts[data.steps]
        # An episode that has ended keeps its final weight up to the horizon.
        total_weight += weights[data.offsets[1:] - 1] @ outcome.spec.remaining[data.lengths]
        return float(weights @ outcome.discounted(data) / total_weight) if total_weight else 0.0

    def objection(self, bound: BoundMethod) -> str:
        return "WPDIS is inconsistent, so it bounds nothing; use cwpdis with bca"


WIS = WeightedImportanceSampling()
CWPDIS = ConsistentWeightedPerDecision()
ESTIMATORS = [WIS, WeightedPerDecision(), CWPDIS]


def steadiest(spec: ReturnSpec) -> Estimator:
    """Return CWPDIS if the return is a plain sum of bounded rewards, and otherwise WIS."""
    return CWPDIS if spec.by_step else WIS
