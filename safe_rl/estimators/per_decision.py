"""Per-decision importance sampling, which weighs each reward by the actions up to that reward."""

import numpy as np

from safe_rl.bounds.base import BoundMethod
from safe_rl.data.returns import ReturnSpec
from safe_rl.estimators.base import Estimator
from safe_rl.estimators.models import earned_before
from safe_rl.estimators.samples import Samples
from safe_rl.estimators.trace import Trace, capped
from safe_rl.objectives.outcomes import Outcome


def _largest_weight_sum(spec: ReturnSpec, max_ratio: float) -> float:
    """Return Σₜ γᵗ⁻¹·ςᵗ, the largest possible sum of an episode's discounted weights.

    ς is `max_ratio`. The result is infinite if it overflows.
    """
    if max_ratio == np.inf:
        return np.inf
    with np.errstate(over="ignore"):
        return float(max_ratio * np.sum((spec.gamma * max_ratio) ** np.arange(spec.horizon)))


class PerDecision(Estimator):
    """PDIS (thesis §3.6) multiplies each reward by the episode's weight at that step."""

    name = "pdis"
    exact = True
    by_step = True

    def samples(self, trace: Trace, outcome: Outcome, max_ratio: float = np.inf) -> Samples:
        data = trace.data
        spec = outcome.spec
        weighted_rewards = capped(trace.log_weights) * outcome.discounted(data)
        weight_sum = _largest_weight_sum(spec, max_ratio)

        def limit(reward: float) -> float:
            """Return the sample of an episode with this reward and ratio ς at every step."""
            total = reward * weight_sum if reward else 0.0  # 0·∞ would be NaN
            return float(spec.normalise(total))

        least_reward, greatest_reward = spec.step_limits
        return Samples(
            values=spec.normalise(np.add.reduceat(weighted_rewards, data.offsets[:-1])),
            low=limit(least_reward),  # these two limits are (3.15) and (3.16)
            high=limit(greatest_reward),
            log_weights=trace.final_log_weights,
            outcomes=outcome.normalised(data),
        )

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


class NormalisedPerDecision(Estimator):
    """NPDIS (3.17) is PDIS on rewards that are shifted so that none is negative.

    The shift gives the samples a floor that does not depend on the weights.
    """

    name = "npdis"
    exact = True
    needs_support = False
    takes_rounded = True
    by_step = True

    @staticmethod
    def floor(spec: ReturnSpec) -> float:
        """Return the least sample possible, which is the worst reward at every step (§3.7.1).

        This is below 0 if the declared range of returns is tighter than the rewards imply.
        """
        return float(spec.normalise(spec.step_limits[0] * spec.remaining[0]))

    def samples(self, trace: Trace, outcome: Outcome, max_ratio: float = np.inf) -> Samples:
        data = trace.data
        spec = outcome.spec
        least_reward, greatest_reward = spec.step_limits
        terms = np.maximum(outcome.per_step(data) - least_reward, 0)
        terms *= capped(trace.log_weights)
        if spec.gamma < 1:
            terms *= spec.discounts[data.steps]
        # After its end, an episode goes on to the horizon with its final weight and a reward of 0.
        # That reward is shifted too, and leaving it out would bias the estimate.
        after_end = -least_reward * spec.remaining[data.lengths] * capped(trace.final_log_weights)
        totals = np.add.reduceat(terms, data.offsets[:-1]) + after_end
        largest_total = (greatest_reward - least_reward) * _largest_weight_sum(spec, max_ratio)
        floor = self.floor(spec)
        return Samples(
            values=totals / spec.span + floor,
            low=floor,
            high=largest_total / spec.span + floor,  # (3.19)
            log_weights=trace.final_log_weights,
            outcomes=outcome.normalised(data),
        )

    def lead_over_is(self, trace: Trace, outcome: Outcome) -> float:
        """Estimate E[NPDIS] − E[IS], which is 0 unless the candidate takes actions the log lacks.

        IS counts an episode with such an action as 0, and NPDIS keeps its earlier rewards. So the
        difference is E[Σₜ wₜ₋₁·mₜ·(the least outcome still possible at t)], where mₜ is the
        candidate's chance of such an action at step t.
        """
        if not (trace.uncovered and trace.tables):
            return 0.0
        data = trace.data
        spec = outcome.spec
        missing_chance = np.sum(np.exp(trace.table) * (data.all_log_probs == -np.inf), axis=1)
        least = earned_before(data, outcome) + spec.step_limits[0] * spec.remaining[data.steps]
        weights = capped(trace.log_weights_before(np.arange(len(least))))
        return float(weights * missing_chance @ spec.normalise(least)) / len(data)


NPDIS = NormalisedPerDecision()
ESTIMATORS = [PerDecision(), NPDIS]
