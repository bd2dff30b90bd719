"""Per-decision importance sampling, plain (thesis §3.6) and normalised (§3.7)."""

import numpy as np

from safe_rl.bounds.base import BoundMethod
from safe_rl.data.returns import ReturnSpec
from safe_rl.estimators.base import Estimator
from safe_rl.estimators.models import so_far
from safe_rl.estimators.samples import Samples
from safe_rl.estimators.trace import Trace, capped
from safe_rl.objectives.outcomes import Outcome


def _weighted_steps(spec: ReturnSpec, max_ratio: float) -> float:
    """Σ γᵗ⁻¹·ςᵗ; infinite if it overflows."""
    if max_ratio == np.inf:
        return np.inf
    with np.errstate(over="ignore"):
        return float(max_ratio * np.sum((spec.gamma * max_ratio) ** np.arange(spec.horizon)))


class Normalised(Estimator):
    """NPDIS (3.17), with the ceiling (3.19). Steps after an episode's end enter in closed form."""

    name, exact, needs_support, takes_rounded = "npdis", True, False, True
    by_step = True

    @staticmethod
    def floor(spec: ReturnSpec) -> float:
        """§3.7.1, for any return range."""
        return float(spec.normalise(spec.step_limits[0] * spec.remaining[0]))

    def samples(self, trace: Trace, outcome: Outcome, max_ratio: float = np.inf) -> Samples:
        data, spec, log_weights = trace.data, outcome.spec, trace.final_log_weights
        (least, most), low = spec.step_limits, self.floor(spec)
        terms = np.maximum(outcome.per_step(data) - least, 0)
        terms *= capped(trace.log_weights)
        if spec.gamma < 1:
            terms *= spec.discounts[data.steps]
        padding = -least * spec.remaining[data.lengths] * capped(log_weights)
        values = (np.add.reduceat(terms, data.offsets[:-1]) + padding) / spec.span + low
        high = (most - least) * _weighted_steps(spec, max_ratio) / spec.span + low
        return Samples(values, low, high, log_weights, outcome.normalised(data))

    def lead(self, trace: Trace, outcome: Outcome) -> float:
        """An estimate of E[NPDIS] − E[IS] = E[Σₜ wₜ₋₁·mₜ·(the least outcome possible at t)].

        mₜ is the candidate's chance of an action that the log never takes. IS counts such an
        episode as 0, and NPDIS keeps its earlier rewards.
        """
        data, spec = trace.data, outcome.spec
        if not (trace.uncovered and trace.tables):
            return 0.0
        missing = np.sum(np.exp(trace.table) * (data.all_log_probs == -np.inf), axis=1)
        least = so_far(data, outcome) + spec.step_limits[0] * spec.remaining[data.steps]
        weights = capped(trace.log_weights_at(np.arange(len(least))))
        return float(weights * missing @ spec.normalise(least)) / len(data)


class PerDecision(Estimator):
    """PDIS: each reward times the weight so far. Its limits are (3.15) and (3.16)."""

    name, exact, by_step = "pdis", True, True

    def samples(self, trace: Trace, outcome: Outcome, max_ratio: float = np.inf) -> Samples:
        data, spec = trace.data, outcome.spec
        terms = capped(trace.log_weights) * outcome.discounted(data)
        values = spec.normalise(np.add.reduceat(terms, data.offsets[:-1]))
        steps = _weighted_steps(spec, max_ratio)
        low, high = (float(spec.normalise(r and r * steps)) for r in spec.step_limits)
        return Samples(values, low, high, trace.final_log_weights, outcome.normalised(data))

    def objection(self, bound: BoundMethod) -> str | None:
        if bound.collapses:
            return "CUT needs samples with a floor near the mean, which PDIS lacks; use npdis"
        return super().objection(bound)

    def needs_max_ratio(self, bound: BoundMethod, spec: ReturnSpec) -> bool:
        return bound.needs_ceiling or (bound.needs_floor and spec.step_limits[0] < 0)

    def valid_without_support(self, spec: ReturnSpec) -> bool:
        return spec.step_limits[0] >= 0  # the rewards that it misses could only have added

    def for_forecasts(self, bound: BoundMethod) -> Estimator:
        return NPDIS if bound.needs_floor else self


NPDIS = Normalised()
ESTIMATORS = [PerDecision(), NPDIS]
