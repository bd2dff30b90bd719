"""WIS, WPDIS and CWPDIS as estimators. They are biased, so never exact."""

import warnings

import numpy as np

from safe_rl.bounds.base import BoundMethod
from safe_rl.data.returns import ReturnSpec
from safe_rl.estimators import weighted
from safe_rl.estimators.base import Estimator
from safe_rl.estimators.samples import Ratio
from safe_rl.estimators.trace import Trace
from safe_rl.objectives.outcomes import Outcome


class Whole(Estimator):
    """WIS (3.21)."""

    name = "wis"

    def _per_decision(self, trace: Trace, outcome: Outcome) -> weighted.Weighted | None:
        return None

    def samples(self, trace: Trace, outcome: Outcome, max_ratio: float = np.inf) -> Ratio:
        columns = (trace.final_log_weights, outcome.normalised(trace.data))
        steps = self._per_decision(trace, outcome)
        return Ratio(weighted.linearised(*columns), -np.inf, np.inf, *columns, per_decision=steps)

    def estimate(self, trace: Trace, outcome: Outcome) -> float:
        if trace.final_log_weights.max() == -np.inf:
            warnings.warn("no logged episode is possible under this policy", stacklevel=3)
        return super().estimate(trace, outcome)

    def objection(self, bound: BoundMethod) -> str | None:
        if bound.of_statistic is None:
            return "a weighted estimator is biased and has no per-episode samples; use bound='bca'"
        return None


class Consistent(Whole):
    """CWPDIS (3.26)."""

    name, needs_memory, by_step = "cwpdis", True, True

    def _per_decision(self, trace: Trace, outcome: Outcome) -> weighted.Weighted:
        return weighted.Weighted.per_decision(trace, outcome)


class Inconsistent(Estimator):
    """WPDIS (3.25). It tends to the return over Σγᵗ, not to the return."""

    name, by_step = "wpdis", True

    def samples(self, trace: Trace, outcome: Outcome, max_ratio: float = np.inf) -> Ratio:
        raise ValueError("WPDIS gives an estimate only; use cwpdis with bca")

    def estimate(self, trace: Trace, outcome: Outcome) -> float:
        warnings.warn("WPDIS is inconsistent: more data does not make it right", stacklevel=3)
        data, spec = trace.data, outcome.spec
        weights = weighted.relative_weights(trace.log_weights)
        total = weights @ spec.discounts[data.steps]
        total += weights[data.offsets[1:] - 1] @ spec.remaining[data.lengths]
        return float(weights @ outcome.discounted(data) / total) if total else 0.0

    def objection(self, bound: BoundMethod) -> str:
        return "WPDIS is inconsistent, so it bounds nothing; use cwpdis with bca"


WIS, CWPDIS = Whole(), Consistent()
ESTIMATORS = [WIS, Inconsistent(), CWPDIS]


def steadiest(spec: ReturnSpec) -> Estimator:
    """CWPDIS; or WIS, which it comes to for a return that is known only at the episode's end."""
    return CWPDIS if spec.by_step else WIS
